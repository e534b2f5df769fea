"""Telling the patient from the air, the couch and the immobilisation."""

import numpy as np
from scipy import ndimage

from dicomnode.errors import Refusal
from dicomnode.geometry.volume import Volume

AIR_HU = -1000.0
SKIN_HU = -400.0


def fill_slices(mask: np.ndarray) -> np.ndarray:
    return np.stack([ndimage.binary_fill_holes(plane) for plane in mask])


def component_sizes(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The labels of a mask's connected parts, and the voxels in each (none in label 0)."""
    labels, _ = ndimage.label(mask)
    return labels, np.bincount(labels[mask], minlength=1)


def distance_to(mask: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Millimetres from each voxel of an even grid to the nearest voxel of the mask."""
    if not mask.any():
        return np.full(mask.shape, np.inf)
    return np.asarray(ndimage.distance_transform_edt(~mask, sampling=spacing[::-1]))


def find_body(ct: Volume) -> np.ndarray:
    """The patient with their lungs and gas, on an even grid of 2 to 4 mm."""
    solid = ct.numpy() > SKIN_HU
    # Couch tops and masks are thin shells: an opening removes them, and parts them from the skin.
    cross = ndimage.generate_binary_structure(2, 1)[None]
    rounds = max(1, round(5 / ct.grid.spacing[0]))
    labels, sizes = component_sizes(ndimage.binary_opening(solid, cross, rounds))
    if not sizes.any():
        raise Refusal(
            f"The image shows no patient: nothing in it is denser than {SKIN_HU:.0f} HU. "
            "Check that its values are Hounsfield units."
        )
    limbs = (sizes > 0.1 * sizes.max())[labels]
    # Growing back within the solid restores thin parts of the patient, such as ears and a lean chest wall.
    body = ndimage.binary_dilation(limbs, cross, 1, mask=solid)
    cavities = fill_slices(ndimage.binary_dilation(limbs, cross, 3 * rounds, mask=solid))
    cavities = ndimage.binary_opening(cavities, cross, 2 * rounds)
    return fill_slices(body | cavities)
