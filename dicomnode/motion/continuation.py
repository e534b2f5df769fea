"""From motion inside the lungs to motion of the whole patient.

The abdomen follows the diaphragm and the lungs slide on the chest wall, which moves only in the axial
plane. The spine and the couch stay still.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

from dicomnode.errors import Refusal
from dicomnode.geometry.body import distance_to
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.motion.anatomy import Thorax
from dicomnode.motion.population import excursion_mm

ABDOMEN_FADE_MM = 160.0  # below the lungs, over which the diaphragm's push dies away
BELLY_SHARE = 0.2  # the abdominal wall's rise, as a share of the descent behind it
STEEPEST = 0.55  # strain along z: no tissue is squeezed or stretched by more


@dataclass(frozen=True, eq=False)
class SlidingMotion:
    """A slide along z, and then a swelling within the axial planes.

    Added together, the two would fold tissue where the slide is sheared. One after the other, their
    Jacobians multiply, and each is positive.
    """

    slide: DisplacementField
    swell: DisplacementField

    def forward(self, breaths: float) -> DisplacementField:
        return self.slide.scaled(breaths).then(self.swell.scaled(breaths))

    def backward(self, breaths: float, grid: Grid) -> DisplacementField:
        slid = self.swell.scaled(breaths).preimage(grid.points(self.slide.device))
        return DisplacementField.from_positions(self.slide.scaled(breaths).preimage(slid), grid, grid.frame)

    def jacobian(self, breaths: float) -> Volume:
        slide = self.slide.scaled(breaths)
        swelling = slide.pull(self.swell.scaled(breaths).jacobian(), slide.grid)
        return Volume(slide.jacobian().values * swelling.values, slide.grid)


def continue_motion(thorax: Thorax, in_lungs: np.ndarray, diaphragm_mm: float, device: torch.device) -> SlidingMotion:
    """`in_lungs` is the (n, 3) displacement per mm of excursion at the voxels of the lung mask."""
    grid, lungs = thorax.grid, thorax.lungs
    step = float(grid.spacing[0])

    def blurred(values: np.ndarray, sigma_mm: float) -> np.ndarray:
        return np.asarray(ndimage.gaussian_filter(values, sigma_mm / step, output=np.float32, truncate=3))

    def ramp(distance: np.ndarray, length_mm: float) -> np.ndarray:
        return np.sin(np.pi / 2 * (distance / length_mm).clip(0, 1)) ** 2

    vectors = np.zeros((3, *grid.shape), np.float32)
    vectors[:, lungs] = in_lungs.T
    from_lungs, nearest = ndimage.distance_transform_edt(~lungs, sampling=step, return_indices=True)
    away = ramp(from_lungs, 25.0)
    for axis in vectors:
        spread = axis[tuple(nearest)]
        axis[:] = (1 - away) * blurred(spread, 4.0) + away * blurred(spread, 18.0)
    vectors *= np.exp(-((from_lungs / ABDOMEN_FADE_MM) ** 2))

    low, high = grid.box_of(lungs)
    belly = ramp((low[2] + high[2]) / 2 - grid.z, 120.0)[:, None, None] * ramp(high[1] - grid.y, 200.0)[:, None]
    vectors[1] += BELLY_SHARE * belly * ramp(from_lungs, 60.0) * vectors[2].clip(max=0)

    # The patient lies on the back or the front: either way, the wall is still where the couch holds it.
    still = thorax.spine | thorax.support | ((grid.y > high[1] + 5)[:, None] & thorax.body)
    free = ramp(distance_to(still, grid.spacing), 30.0) * (1 - ramp(distance_to(thorax.body, grid.spacing), 25.0))
    vectors[:2] *= blurred(free, step) * ~still * diaphragm_mm
    sliding = (2 * blurred(ndimage.binary_dilation(thorax.cavity).astype(np.float32), 0.8 * step) - 1).clip(0, 1)
    vectors[2] *= np.maximum(sliding, lungs) * ~(thorax.spine | thorax.support)

    slide = np.zeros_like(vectors)
    slide[2] = _scaled_to(vectors[2], lungs, diaphragm_mm, STEEPEST * step)
    vectors[2] = 0
    fields = (DisplacementField(torch.from_numpy(v).to(device), grid, grid.frame) for v in (slide, vectors))
    return SlidingMotion(*fields)


def _scaled_to(along_z: np.ndarray, lungs: np.ndarray, diaphragm_mm: float, most_per_slice: float) -> np.ndarray:
    scale = diaphragm_mm
    for _ in range(12):
        limited = _limit_strain(along_z * scale, most_per_slice)
        achieved = excursion_mm(limited[lungs])
        if abs(achieved - diaphragm_mm) <= 0.005 * diaphragm_mm:
            return limited
        scale *= diaphragm_mm / max(achieved, 0.1 * diaphragm_mm)
    raise Refusal(f"These lungs have no room to move {diaphragm_mm:g} mm. Choose a smaller excursion.")


def _limit_strain(along_z: np.ndarray, most_per_slice: float) -> np.ndarray:
    """Lessens the motion in each column until neighbours differ by no more than the limit.

    Sliding is shear and cannot fold tissue. Motion toward something still, along z, can.
    """
    parts = np.stack([along_z.clip(min=0), (-along_z).clip(min=0)], axis=1)
    for ordered in (parts, parts[::-1]):
        for k in range(1, len(ordered)):
            np.minimum(ordered[k], ordered[k - 1] + most_per_slice, out=ordered[k])
    return np.asarray(parts[:, 0] - parts[:, 1])
