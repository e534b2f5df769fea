"""A CT after its patient has moved: lung keeps its mass, and solid tissue its HU."""

import numpy as np
from torch import Tensor

from dicomnode.geometry.body import AIR_HU
from dicomnode.geometry.grid import EVERYWHERE, Window
from dicomnode.geometry.masks import grown
from dicomnode.geometry.sampling import refine
from dicomnode.geometry.scatter import put, take, take_between
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.motion.anatomy import Thorax

PARENCHYMA_HU, SOLID_HU = -700.0, -400.0  # between these, a voxel is partly vessel or wall, which does not dilute
SHARP_MM = 1.6  # coarser voxels are refined by a cubic, since linear interpolation would blur them
LEVELS = np.arange(-1100.0, 300.0, 4.0)
SLICES = 16  # that are warped at once


class Scanned:
    def __init__(self, ct: Volume, thorax: Thorax) -> None:
        self.ct, self.thorax = ct, thorax
        window = ct.grid.window(*thorax.grid.bounds)
        assert window is not None
        self._window, patient = window, ct[window]
        values, grid = refine(patient.values[None], patient.grid, SHARP_MM)
        self._sharp = Volume(values[0], grid)
        self._lungs, self._around = (
            Volume.from_numpy(grown(thorax.lungs, rounds), thorax.grid, ct.device) for rounds in (1, 2)
        )
        self._box, self._near = self._voxels_of(self._around)
        self._before = take(ct[self._box].values[None], self._near)[0]

    def moved(self, slide: Tensor, backward: DisplacementField, jacobian: Volume) -> Volume:
        """Given the slide at the thorax's nodes, the whole map back to the CT, and the Jacobian of the map from it."""
        coarse, values = self.thorax.grid, self.ct.values.clone()
        for start in range(self._window[0].start, self._window[0].stop, SLICES):
            window = slice(start, min(start + SLICES, self._window[0].stop)), *self._window[1:]
            values[window] = backward.pull(self._sharp, self.ct.grid[window]).values

        box, near = self._voxels_of(backward.pull(self._around, coarse))
        voxels, room = self.ct.grid[box], 2 * coarse.spacing
        nodes = coarse[coarse.window(voxels.low - room, voxels.high + room) or EVERYWHERE]
        shrinkage, in_lungs = (
            self._at(backward.pull(volume, nodes), box, near)
            for volume in (Volume(1 / jacobian.values, coarse), self._lungs)
        )
        # Only tissue that is in the scan before and after can be compared.
        before = self._before[self._stays(Volume(slide, coarse), self._box, self._near)]
        shown = self._stays(Volume(backward.vectors[2], backward.grid), box, near)
        lungs = values[box].contiguous()[None]
        (hu,) = take(lungs, near)
        after = _sharpened(hu, _shares_below(hu, shrinkage * shown), _shares_below(before))
        hu = _with_mass(_diluted(after, shrinkage.sub_(1).mul_(in_lungs)), shown, _lung_mass(before))
        values[box] = put(hu[None], near, lungs)[0]
        return Volume(values, self.ct.grid)

    def _voxels_of(self, mask: Volume) -> tuple[Window, Tensor]:
        """The CT's window around a mask, and the places in that of the voxels that are mostly in it."""
        inside, step = (mask.values > 0).cpu().numpy(), mask.grid.spacing
        low, high = mask.grid.box_of(inside) if inside.any() else mask.grid.bounds
        low, high = np.maximum(low - step, mask.grid.bounds[0]), np.minimum(high + step, mask.grid.bounds[1])
        box = self.ct.grid.window(low, high) or self._window
        return box, (mask.resampled_to(self.ct.grid[box]).values > 0.5).flatten().nonzero()[:, 0]

    def _at(self, volume: Volume, box: Window, places: Tensor) -> Tensor:
        return take(volume.resampled_to(self.ct.grid[box]).values[None], places)[0]

    def _stays(self, rise: Volume, box: Window, places: Tensor) -> Tensor:
        grid, (low, high) = self.ct.grid[box], self.ct.grid.bounds
        height = rise.resampled_to(grid).values
        (height,) = take(height.add_(height.new_tensor(grid.z)[:, None, None])[None], places)
        return (height >= low[2]) & (height <= high[2])


def _sharpened(hu: Tensor, shares: np.ndarray, true_shares: np.ndarray) -> Tensor:
    """With the CT's own histogram again: interpolation smears vessels and pleura into the lung."""
    change = (np.interp(shares, true_shares, LEVELS) - LEVELS) * np.interp(
        LEVELS, [-1050, -1000, -100, 0], [0, 1, 1, 0]
    )
    index = (hu - LEVELS[0]).div_(LEVELS[1] - LEVELS[0]).clamp_(0, len(LEVELS) - 1)
    return take_between(hu.new_tensor(np.r_[change, 0])[None], index.long(), 1, index.frac())[0].add_(hu)


def _with_mass(hu: Tensor, counted: Tensor, mass: float) -> Tensor:
    """Vessels and pleura are stretched with the lung, which makes a little tissue. The parenchyma gives it back."""
    # No change within the bounds makes lung solid, so the mass is linear in it.
    part = hu.masked_fill(~counted, SOLID_HU)
    found, rate = _lung_mass(part), float(_parenchyma(part).sum())
    return _diluted(hu, min(max((mass - found) / rate, -0.15), 0.15) if rate else 0.0)


def _shares_below(hu: Tensor, weights: Tensor | None = None) -> np.ndarray:
    """Of the voxels, at each of the levels. It always rises, so that it can be inverted."""
    above = (hu - LEVELS[0]).div_(LEVELS[1] - LEVELS[0]).add_(1.001).clamp_(0, len(LEVELS)).short()
    counts = above.cpu().bincount(None if weights is None else weights.cpu().double(), len(LEVELS) + 1).numpy() + 1e-6
    return np.asarray(np.cumsum(counts)[:-1] / counts.sum())


def _diluted(hu: Tensor, change: Tensor | float) -> Tensor:
    """The parenchyma's density times 1 + change."""
    return _parenchyma(hu).mul_(change).add_(hu)


def _parenchyma(hu: Tensor) -> Tensor:
    """Its density in each voxel."""
    return (SOLID_HU - hu).div_(SOLID_HU - PARENCHYMA_HU).clamp_(0, 1).mul_((hu - AIR_HU).clamp_(min=0))


def _lung_mass(hu: Tensor) -> float:
    return float((hu - AIR_HU).clamp_(min=0).mul_(hu < SOLID_HU).sum())
