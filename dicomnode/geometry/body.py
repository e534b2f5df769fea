"""Telling the patient from the air, the couch and the immobilisation."""

import numpy as np

from dicomnode.errors import Refusal
from dicomnode.geometry.masks import AXIAL, component_sizes, fill_slices, grown, opened
from dicomnode.geometry.volume import Volume

AIR_HU = -1000.0
SKIN_HU = -400.0


def find_body(ct: Volume) -> np.ndarray:
    """The patient with their lungs and gas, on an even grid of 2 to 4 mm."""
    solid = ct.numpy() > SKIN_HU
    # Couch tops and masks are thin shells: an opening removes them, and parts them from the skin.
    rounds = max(1, round(5 / ct.grid.spacing[0]))
    labels, sizes = component_sizes(opened(solid, rounds, AXIAL))
    if not sizes.any():
        raise Refusal(
            f"The image shows no patient: nothing in it is denser than {SKIN_HU:.0f} HU. "
            "Check that its values are Hounsfield units."
        )
    limbs = (sizes > 0.1 * sizes.max())[labels]
    # Growing back within the solid restores thin parts of the patient, such as ears and a lean chest wall.
    body = grown(limbs, 1, AXIAL, solid)
    cavities = fill_slices(grown(limbs, 3 * rounds, AXIAL, solid))
    cavities = opened(cavities, 2 * rounds, AXIAL)
    return fill_slices(body | cavities)
