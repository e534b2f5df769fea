"""Registration by local correlation and isotropic total variation (Vishnevskiy et al., IEEE TMI 2017).

A jump in the field costs no more than a ramp of the same height, so the lung can slide without a mask.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dicomnode.geometry.body import AIR_HU
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.sampling import Resampling, gradient, resample
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.registration.lbfgs import minimise
from dicomnode.registration.warping import coefficients, warp

WEIGHT = 0.25  # of the variation, against a correlation of 1
WINDOW_MM, WINDOW_VOXELS = 2.1, 0.7  # the correlation's Gaussian: the larger of the two
NODE_MM, NODE_VOXELS = 4.0, 1.5
PYRAMID, COARSEST_MM = 0.7, 12.0
SMOOTH_STRAIN = 0.15  # a strain below this costs its square, so that the lung's swelling is no staircase
EDGE = 20.0  # a step of so much contrast from voxel to voxel halves the cost of a jump
COARSE_MM = 3.0, 5.0
TISSUE = 125.0  # the contrast of -150 HU
NOISE_FACTOR = 6.0  # times the variance of the most even tissue
LEAST_JACOBIAN = 0.05


def register_tv(
    fixed: Volume,
    moving: Volume,
    voxels: Grid,
    scanned_mm: np.ndarray,
    seen: Volume | None = None,
    steps: int = 80,
    progress: Callable[[float], None] = lambda share: None,
) -> DisplacementField:
    """From fixed to moving, both in HU and in one frame, compared on even `voxels` where `seen` is 1.

    `scanned_mm` is the spacing that the images came with.
    """
    # Coarse voxels hit a vessel in one image and miss it in the other, so they are smoothed and trusted less.
    coarse = float(np.interp(np.cbrt(scanned_mm.prod()), COARSE_MM, (0, 1)))
    fixed, moving = (_contrast(side).resampled_to(side.grid, 0.5 * coarse * scanned_mm) for side in (fixed, moving))
    grids, voxel_mm = [voxels], float(np.cbrt(voxels.spacing.prod()))
    while voxel_mm < COARSEST_MM:
        voxel_mm /= PYRAMID
        grids.insert(0, Grid.covering(voxels.low, voxels.high, np.maximum(voxels.spacing, voxel_mm), voxels.frame))
    work = np.cumsum([0, *(np.prod(g.shape) for g in grids)])
    field = DisplacementField(fixed.values.new_zeros(3, *grids[0].shape), grids[0], voxels.frame)
    for grid, done in zip(grids, work, strict=False):
        progress(done / work[-1])
        level = Level(fixed, moving, grid, seen, WEIGHT * (1 + coarse))
        vectors = minimise(level.cost, field.resampled_to(level.nodes).vectors.contiguous(), steps, grid.spacing.min())
        field = DisplacementField(vectors, level.nodes, voxels.frame)
    return unfolded(field)


def _contrast(image: Volume) -> Volume:
    """The logarithm of density, so that a lung's faint vessels count beside a rib. One unit is 5 HU in lung."""
    return Volume(110 * torch.log1p((image.values.clamp(AIR_HU, 1000) - AIR_HU) / 400), image.grid)


class Level:
    """The cost of a field on one step of the pyramid."""

    def __init__(self, fixed: Volume, moving: Volume, grid: Grid, seen: Volume | None, weight: float) -> None:
        voxel_mm = float(np.cbrt(grid.spacing.prod()))
        self.nodes = Grid.covering(grid.low, grid.high, max(NODE_MM, NODE_VOXELS * voxel_mm), grid.frame)
        self._to_voxels = Resampling(self.nodes, grid)
        self._spacing = fixed.values.new_tensor(grid.spacing).view(3, 1, 1, 1)
        self._fixed, moved = (side.reduced_to(grid).values for side in (fixed, moving))
        self._knots = coefficients(moved)

        # Windows that lie closer than their own width would repeat each other.
        window = np.maximum(WINDOW_MM, WINDOW_VOXELS * grid.spacing)
        centres = Grid.covering(grid.low, grid.high, np.maximum(grid.spacing, window), grid.frame)
        self._local = Resampling(grid, centres, window)
        self._mean, square = self._local(torch.stack([self._fixed, self._fixed**2]))
        variance = _variance(self._mean, square, 0.0)
        self._noise = _noise(variance[self._mean > TISSUE])
        self._gain = (variance + self._noise).rsqrt() * float(centres.spacing.prod() / self.nodes.spacing.prod())
        if seen:
            self._gain *= (2 * seen.resampled_to(centres, window).values - 1).clamp(min=0) ** 4

        # Organs slide at their edges.
        slope = gradient(fixed.resampled_to(grid, 0.5 * grid.spacing).values[None], grid)[0].square_().sum(0).sqrt_()
        half = self.nodes.spacing[0] / 2
        cells = Grid(self.nodes.x + half, self.nodes.y + half, self.nodes.z + half, grid.frame)
        self._stiffness = weight / (1 + (resample(slope[None], grid, cells, half)[0] * voxel_mm / EDGE) ** 2)

    def cost(self, vectors: Tensor) -> tuple[float, Tensor]:
        """With its gradient, which is written out because autograd takes several times as long."""
        moved, slopes = warp(self._knots, self._to_voxels(vectors / self._spacing))
        mean, square, product = (self._local(v[None])[0] for v in (moved, moved**2, moved * self._fixed))
        variance = _variance(mean, square, self._noise)
        by_product = self._gain * variance.rsqrt()
        # With the noise in the covariance too, the most that can be reached is 1, where the windows are equal.
        correlation = (product - mean * self._mean + self._noise) * by_product
        by_square = correlation / variance
        parts = by_product * self._mean - by_square * mean, by_square, by_product
        a, b, c = (self._local.transposed(part[None])[0] for part in parts)
        force = self._to_voxels.transposed(slopes.mul_(a.addcmul_(b, moved).addcmul_(c, self._fixed, value=-1)))
        variation, pull = self._variation(vectors / float(self.nodes.spacing[0]))
        return variation - float(correlation.sum(dtype=torch.float64)), pull.addcdiv_(force, self._spacing)

    def _variation(self, in_nodes: Tensor) -> tuple[float, Tensor]:
        strains = [in_nodes.diff(dim=axis) for axis in (1, 2, 3)]
        norm, pull = torch.full_like(in_nodes[0], SMOOTH_STRAIN**2), torch.zeros_like(in_nodes)
        for axis, strain in enumerate(strains):
            norm.narrow(axis, 0, strain.shape[axis + 1]).add_(strain.square().sum(0))
        rate = self._stiffness / norm.sqrt_() / float(self.nodes.spacing[0])
        for axis, strain in enumerate(strains):
            count = strain.shape[axis + 1]
            strain *= rate.narrow(axis, 0, count)
            pull.narrow(axis + 1, 1, count).add_(strain)
            pull.narrow(axis + 1, 0, count).sub_(strain)
        return float((norm * self._stiffness).sum(dtype=torch.float64)), pull


def _variance(mean: Tensor, square: Tensor, noise: float = 1.0) -> Tensor:
    return (square - mean**2).clamp_(min=0).add_(noise)


def _noise(in_tissue: Tensor) -> float:
    """A variance to add to each window's, so that an even organ has no say: its noise would be matched instead."""
    return max(1.0, NOISE_FACTOR * float(np.percentile(in_tissue.cpu().numpy(), 15))) if len(in_tissue) else 1.0


def unfolded(field: DisplacementField) -> DisplacementField:
    """Smoothed around each fold, further and further out, until none is left."""
    for attempt in range(400):
        folds = (field.jacobian().values < LEAST_JACOBIAN).float()
        if not folds.any():
            break
        reach = 1 + attempt // 20
        near = functional.max_pool3d(folds[None], 2 * reach + 1, 1, reach)
        smooth = resample(field.vectors, field.grid, field.grid, 0.6 * reach * field.grid.spacing)
        field = DisplacementField(field.vectors.lerp(smooth, near), field.grid, field.to_frame)
    return field


def local_correlation(fixed: Volume, moved: Volume, seen: Volume) -> float:
    """The mean over the places that are seen and have some contrast. All three are on one grid."""
    a, b, grid = _contrast(fixed).values, _contrast(moved).values, fixed.grid
    centres = Grid.covering(grid.low, grid.high, 6.0, grid.frame)
    a, b, aa, bb, ab, weight = resample(torch.stack([a, b, a * a, b * b, a * b, seen.values]), grid, centres, 5.0)
    judged = (weight > 0.9) & (_variance(a, aa) > 4)
    return float(((ab - a * b) * (_variance(a, aa) * _variance(b, bb)).rsqrt())[judged].mean().nan_to_num())
