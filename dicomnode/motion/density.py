"""A CT after its patient has moved: lung keeps its mass, and solid tissue its HU."""

import numpy as np
from scipy import ndimage, optimize
from torch import Tensor

from dicomnode.geometry.body import AIR_HU
from dicomnode.geometry.sampling import refine
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.motion.anatomy import Thorax

PARENCHYMA_HU, SOLID_HU = -700.0, -400.0  # between these, a voxel is partly vessel or wall, which does not dilute
SHARP_MM = 1.6  # coarser voxels are refined by a cubic, since linear interpolation would blur them
LEVELS = np.arange(-1100.0, 300.0, 4.0)


class Scanned:
    def __init__(self, ct: Volume, thorax: Thorax) -> None:
        self.ct, self.thorax = ct, thorax
        window = ct.grid.window(*thorax.grid.bounds)
        assert window is not None
        self._window, patient = window, ct[window]
        values, grid = refine(patient.values[None], patient.grid, SHARP_MM)
        self._sharp = Volume(values[0], grid)
        self._lungs, self._around = (
            Volume.from_numpy(ndimage.binary_dilation(thorax.lungs, iterations=rounds), thorax.grid, ct.device)
            for rounds in (1, 2)
        )
        self._near = self._around.resampled_to(patient.grid).values > 0.5

    def moved(self, slide: DisplacementField, backward: DisplacementField, jacobian: Volume) -> Volume:
        """Given the motion along z, the whole map back to the CT, and the Jacobian of the map from it."""
        grid, coarse = self.ct.grid[self._window], self.thorax.grid

        def carried(volume: Volume) -> Tensor:
            return backward.pull(volume, coarse).resampled_to(grid).values

        hu, near = backward.pull(self._sharp, grid).values, carried(self._around) > 0.5
        shrinkage, in_lungs = (carried(v)[near] for v in (Volume(1 / jacobian.values, coarse), self._lungs))
        # Only tissue that is in the scan before and after can be compared.
        before, shown = self.ct.values[self._window][self._near & self._stays(slide)], self._stays(backward)[near]
        after = _sharpened(hu[near], _shares_below(hu[near], shrinkage * shown), _shares_below(before))
        hu[near] = _with_mass(_diluted(after, (shrinkage - 1) * in_lungs), shown, _lung_mass(before))
        values = self.ct.values.clone()
        values[self._window] = hu
        return Volume(values, self.ct.grid)

    def _stays(self, field: DisplacementField) -> Tensor:
        grid = self.ct.grid[self._window]
        height = Volume(field.vectors[2], field.grid).resampled_to(grid).values
        height += height.new_tensor(grid.z)[:, None, None]
        low, high = self.ct.grid.bounds
        return (height >= low[2]) & (height <= high[2])


def _sharpened(hu: Tensor, shares: np.ndarray, true_shares: np.ndarray) -> Tensor:
    """With the CT's own histogram again: interpolation smears vessels and pleura into the lung."""
    change = (np.interp(shares, true_shares, LEVELS) - LEVELS) * np.interp(
        LEVELS, [-1050, -1000, -100, 0], [0, 1, 1, 0]
    )
    return hu + hu.new_tensor(np.interp(hu.cpu().numpy(), LEVELS, change))


def _with_mass(hu: Tensor, counted: Tensor, mass: float) -> Tensor:
    """Vessels and pleura are stretched with the lung, which makes a little tissue. The parenchyma gives it back."""
    part = hu[counted]

    def excess(change: float) -> float:
        return abs(_lung_mass(_diluted(part, change)) - mass)

    return _diluted(hu, optimize.minimize_scalar(excess, bounds=(-0.15, 0.15), options={"xatol": 1e-3}).x)


def _shares_below(hu: Tensor, weights: Tensor | None = None) -> np.ndarray:
    """Of the voxels, at each of the levels. It always rises, so that it can be inverted."""
    above = ((hu - LEVELS[0]) / (LEVELS[1] - LEVELS[0])).add(1.001).clamp_(0, len(LEVELS)).long()
    counts = above.cpu().bincount(None if weights is None else weights.cpu().double(), len(LEVELS) + 1).numpy() + 1e-6
    return np.asarray(np.cumsum(counts)[:-1] / counts.sum())


def _diluted(hu: Tensor, change: Tensor | float) -> Tensor:
    """The parenchyma's density times 1 + change."""
    share = ((SOLID_HU - hu) / (SOLID_HU - PARENCHYMA_HU)).clamp_(0, 1)
    return hu.addcmul(share.mul_(change), (hu - AIR_HU).clamp_(min=0))


def _lung_mass(hu: Tensor) -> float:
    return float(((hu - AIR_HU).clamp_(min=0) * (hu < SOLID_HU)).sum())
