"""From motion that a model knows in part of the patient to motion of the whole.

The abdomen follows the diaphragm and the lungs slide on the chest wall, which moves only in the axial
plane. The spine and the couch stay still.
"""

import numpy as np

from dicomnode.errors import Refusal
from dicomnode.geometry.distances import distance_to, nearest_in
from dicomnode.geometry.masks import grown
from dicomnode.geometry.volume import Volume
from dicomnode.motion.anatomy import Thorax
from dicomnode.motion.population import excursion_mm
from dicomnode.motion.sliding import limit_strain

ABDOMEN_FADE_MM = 160.0  # beyond what is known, over which the diaphragm's push dies away
BELLY_SHARE = 0.2  # the abdominal wall's rise, as a share of the descent behind it
STEEPEST = 0.55  # strain along z: no breath squeezes or stretches tissue by more


class Continuation:
    def __init__(self, thorax: Thorax, known: np.ndarray) -> None:
        self._thorax, self._known, grid = thorax, known, thorax.grid
        step = self._step = float(grid.spacing[0])
        beyond, self._nearest = nearest_in(known, step)
        self._away = _ramp(beyond, 25.0)
        self._fade = np.exp(-((beyond / ABDOMEN_FADE_MM) ** 2), dtype=np.float32)

        low, high = grid.box_of(thorax.lungs)
        belly = _ramp((low[2] + high[2]) / 2 - grid.z, 120.0)[:, None, None] * _ramp(high[1] - grid.y, 200.0)[:, None]
        self._belly = BELLY_SHARE * belly * _ramp(beyond, 60.0)

        # The patient lies on the back or the front: either way, the wall is still where the couch holds it.
        still = thorax.spine | thorax.support | ((grid.y > high[1] + 5)[:, None] & thorax.body)
        free = _ramp(distance_to(still, grid.spacing), 30.0) * (1 - _ramp(distance_to(thorax.body, grid.spacing), 25.0))
        self._swells = self._blurred(free, step) * ~still
        sliding = (2 * self._blurred(grown(thorax.cavity), 0.8 * step) - 1).clip(0, 1)
        self._slides = np.maximum(sliding, thorax.lungs) * ~(thorax.spine | thorax.support)

    @property
    def mobility(self) -> np.ndarray:
        """(3, z, y, x): the share of the known tissue's motion along each axis that is passed on."""
        shares = np.stack([self._swells, self._swells, self._slides], dtype=np.float32)
        return np.multiply(shares, self._fade, out=shares)

    def __call__(self, known: np.ndarray, diaphragm_mm: float | None) -> np.ndarray:
        """The (3, z, y, x) displacement from that of the n known voxels, (n, 3), scaled to an excursion if given."""
        vectors = np.zeros((3, *self._known.shape), np.float32)
        vectors[:, self._known] = known.T
        for axis in vectors:
            spread = axis.take(self._nearest)
            near, far = self._blurred(spread, 4.0), self._blurred(spread, 18.0)
            far -= near
            np.add(near, np.multiply(far, self._away, out=far), out=axis)
        vectors *= self._fade
        vectors[1] += self._belly * vectors[2].clip(max=0)
        vectors[:2] *= self._swells
        vectors[2] *= self._slides
        own_mm = excursion_mm(vectors[2][self._thorax.lungs])
        if diaphragm_mm == 0 or (diaphragm_mm is None and not known.any()):
            return np.zeros_like(vectors)
        if not own_mm > 0:
            raise Refusal("The motion model moves no part of these lungs down. Choose another model, or train longer.")
        wanted_mm = diaphragm_mm or own_mm
        vectors *= wanted_mm / own_mm
        vectors[2] = self._within_strain(vectors[2], wanted_mm)
        return vectors

    def _blurred(self, values: np.ndarray, sigma_mm: float) -> np.ndarray:
        return Volume.from_numpy(values, self._thorax.grid).resampled_to(self._thorax.grid, sigma_mm).numpy()

    def _within_strain(self, along_z: np.ndarray, diaphragm_mm: float) -> np.ndarray:
        """Sliding is shear and cannot fold tissue. Motion toward something still, along z, can."""
        scale = 1.0
        for _ in range(12):
            limited = limit_strain(along_z * scale, 0, STEEPEST * self._step)
            achieved = excursion_mm(limited[self._thorax.lungs])
            if abs(achieved - diaphragm_mm) <= 0.005 * diaphragm_mm:
                return limited
            scale *= diaphragm_mm / max(achieved, 0.1 * diaphragm_mm)
        raise Refusal(f"These lungs have no room to move {diaphragm_mm:g} mm. Choose a smaller excursion.")


def _ramp(distance: np.ndarray, length_mm: float) -> np.ndarray:
    return np.sin(np.pi / 2 * (distance / length_mm).clip(0, 1), dtype=np.float32) ** 2
