"""A CT after its patient has moved: lung keeps its mass, and solid tissue its HU."""

from scipy import ndimage, optimize
from torch import Tensor

from dicomnode.geometry.body import AIR_HU
from dicomnode.geometry.sampling import refine
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.motion.anatomy import Thorax

LUNG_HU, SOLID_HU = -400.0, -100.0  # between these, the density correction fades out
SHARP_MM = 1.6  # linear interpolation between coarser voxels would blur every phase but the input


class Scanned:
    def __init__(self, ct: Volume, thorax: Thorax) -> None:
        self.ct, self.thorax = ct, thorax
        window = ct.grid.window(*thorax.grid.bounds)
        assert window is not None
        self._window, patient = window, ct[window]
        values, grid = refine(patient.values[None], patient.grid, SHARP_MM)
        self._sharp = Volume(values[0], grid)
        self._lungs, self._around = (
            Volume.from_numpy(mask, thorax.grid, ct.device)
            for mask in (thorax.lungs, ndimage.binary_dilation(thorax.lungs, iterations=2))
        )
        self._mass = _lung_mass(patient.values[self._around.resampled_to(patient.grid).values > 0.5])

    def moved(self, backward: DisplacementField, jacobian: Volume) -> Volume:
        """Given the map back to the CT, and the Jacobian of the map from it."""
        grid, coarse = self.ct.grid[self._window], self.thorax.grid
        growth = Volume((1 / jacobian.values - 1) * self._lungs.values, coarse)
        change, around = (backward.pull(v, coarse).resampled_to(grid).values for v in (growth, self._around))
        hu, near = backward.pull(self._sharp, grid).values, around > 0.5
        hu[near] = self._with_mass_kept(_diluted(hu[near], change[near], LUNG_HU, SOLID_HU))
        values = self.ct.values.clone()
        values[self._window] = hu
        return Volume(values, self.ct.grid)

    def _with_mass_kept(self, hu: Tensor) -> Tensor:
        """Voxels that mix lung with vessel or pleura are stretched too, which makes tissue. All lung gives it back."""

        def excess(change: float) -> float:
            return abs(_lung_mass(_diluted(hu, change, -850.0, -250.0)) - self._mass)

        found = optimize.minimize_scalar(excess, bounds=(-0.25, 0.25), options={"xatol": 1e-3})
        return _diluted(hu, found.x, -850.0, -250.0)


def _diluted(hu: Tensor, change: Tensor | float, whole_hu: float, none_hu: float) -> Tensor:
    """Density times 1 + change, with less and less of the change between two values."""
    share = ((none_hu - hu) / (none_hu - whole_hu)).clamp_(0, 1)
    return hu.addcmul(share.mul_(change), (hu - AIR_HU).clamp_(min=0))


def _lung_mass(hu: Tensor) -> float:
    return float(((hu - AIR_HU).clamp_(min=0) * (hu < LUNG_HU)).sum())
