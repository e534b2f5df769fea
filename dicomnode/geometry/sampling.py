"""Linear interpolation and Gaussian smoothing of (channel, z, y, x) tensors on a grid."""

import itertools
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.interpolate import CubicSpline
from torch import Tensor
from torch.nn import functional

from dicomnode.geometry import trilinear
from dicomnode.geometry.banded import Band
from dicomnode.geometry.compiled import compiles
from dicomnode.geometry.grid import Grid, cell_edges, require_frame

MOST_REFINED_VOXELS = 64e6


def sample(values: Tensor, grid: Grid, points: Tensor, outside: float | None = None) -> Tensor:
    """Values at (..., 3) points, shaped (..., channel). Beyond the outermost voxels: `outside`, or the border's."""
    if values.shape[1:] != grid.shape:
        raise ValueError(f"values of shape {tuple(values.shape)} on a grid of {grid.shape}")
    if compiles(values, points):
        out = values.new_empty(len(values), points.numel() // 3)
        given = values.flatten(1), grid.lookup, *trilinear.flat(points), outside is not None, float(outside or 0)
        trilinear.sample(trilinear.parts(out.shape[1]), *given, out)
        return out.T.view(*points.shape[:-1], len(values))
    found = _sampled_in_torch(values, grid, points)
    return found if outside is None else torch.where(grid.contains(points)[..., None], found, outside)


def _sampled_in_torch(values: Tensor, grid: Grid, points: Tensor) -> Tensor:
    index = grid.index(points.reshape(-1, 3))
    count = len(index)
    unit = index.mul_(index.new_tensor([2 / max(n - 1, 1) for n in grid.shape[::-1]])).sub_(1)
    # On the CPU, 3D grid_sample runs one thread for each item of the batch.
    batch = torch.get_num_threads() if values.is_cpu else 1
    if count % batch:
        unit = functional.pad(unit.T, (0, -count % batch)).T
    found = functional.grid_sample(
        values.expand(batch, *values.shape),
        unit.reshape(batch, 1, 1, len(unit) // batch, 3),
        padding_mode="border",
        align_corners=True,
    )
    flat = found[:, :, 0, 0].transpose(0, 1).reshape(len(values), len(unit)).T
    return flat[:count].reshape(*points.shape[:-1], len(values))


def resample(values: Tensor, grid: Grid, to: Grid, blur_mm: ArrayLike = 0.0) -> Tensor:
    """Values on another grid of the same frame, after a Gaussian of `blur_mm` (sigma; x, y, z)."""
    x, y, z = bands(grid, to, blur_mm, True)
    if x.columns * y.columns > 0.5 * len(grid.x) * len(grid.y):  # a part of each plane would have to be copied
        x, y, _ = bands(grid, to, blur_mm, False)
    return _apply_all((x, y, z), values[:, z.used, y.used, x.used])


class Resampling:
    """`resample` with its transpose, which an optimiser needs for gradients."""

    def __init__(self, grid: Grid, to: Grid, blur_mm: ArrayLike = 0.0) -> None:
        self._along = bands(grid, to, blur_mm, False)

    def __call__(self, values: Tensor) -> Tensor:
        return _apply_all(self._along, values)

    def transposed(self, values: Tensor) -> Tensor:
        return _apply_all([band.transposed for band in self._along], values)


def refine(values: Tensor, grid: Grid, spacing_mm: float) -> tuple[Tensor, Grid]:
    """Values on a grid with up to three more nodes in each cell, from a cubic spline that may not overshoot."""
    axes, coarse = list(grid.axes), max(int((grid.spacing > spacing_mm).sum()), 1)
    most_parts = min(int((MOST_REFINED_VOXELS / values.numel()) ** (1 / coarse)), 4)
    for k, axis in enumerate(grid.axes):
        parts = min(int(np.ceil(grid.spacing[k] / spacing_mm)), most_parts)
        if parts > 1 and len(axis) > 1:
            axes[k] = np.interp(np.arange((len(axis) - 1) * parts + 1) / parts, np.arange(len(axis)), axis)
            weights = CubicSpline(axis, np.eye(len(axis)))(axes[k])
            smooth = Band.of(weights * (np.abs(weights) > 1e-8))(values, k)
            # As (..., node, ...) and (..., cell, part, ...), so that no bound is repeated in memory.
            nodes, found = values.movedim(3 - k, 0), smooth.movedim(3 - k, 0)
            least, most = nodes[:-1].minimum(nodes[1:]), nodes[:-1].maximum(nodes[1:])
            found[::parts] = nodes
            for part in range(1, parts):
                found[part::parts].clamp_(least, most)
            values = smooth
    return values, Grid(axes[0], axes[1], axes[2], grid.frame)


def gradient(values: Tensor, grid: Grid) -> Tensor:
    """Central differences per mm, shaped (channel, 3, z, y, x) with the derivatives in x, y, z order."""
    return torch.stack([derivative(values, grid, k) for k in range(3)], dim=1)


def derivative(values: Tensor, grid: Grid, axis: int) -> Tensor:
    """Along x (0), y (1) or z (2)."""
    return _differences(grid.axes[axis].astype(float).tobytes())(values, axis)


@lru_cache(32)
def _differences(centres: bytes) -> Band:
    axis = np.frombuffer(centres)
    return Band.of(np.asarray(np.gradient(np.eye(len(axis)), axis, axis=0)))


def bands(grid: Grid, to: Grid, blur_mm: ArrayLike, cropped: bool) -> list[Band]:
    require_frame(grid.frame, to.frame)
    rows = zip(grid.axes, to.axes, np.broadcast_to(blur_mm, 3).tolist(), strict=True)
    return [_band(*(axis.astype(float).tobytes() for axis in axes), sigma, cropped) for *axes, sigma in rows]


def _apply_all(along: Sequence[Band], values: Tensor) -> Tensor:
    def cost(order: tuple[int, ...]) -> float:
        sizes = np.cumprod([len(along[k].starts) / along[k].columns for k in order])
        return float(sizes @ [along[k].cost(k) for k in order])

    if not (needed := [k for k in range(3) if not along[k].is_identity]):
        return values.clone()
    for k in min(itertools.permutations(needed), key=cost):
        values = along[k](values, k)
    return values


@lru_cache(256)
def _band(source_bytes: bytes, target_bytes: bytes, sigma: float, cropped: bool) -> Band:
    source, target = np.frombuffer(source_bytes), np.frombuffer(target_bytes)
    below, share = among(target, source)
    above, share = np.minimum(below + 1, len(source) - 1), share[:, None]
    if sigma > 0:
        distance = np.abs(source[:, None] - source) / sigma
        near = distance < 4
        kernel = np.exp(-0.5 * distance**2, out=np.zeros_like(distance), where=near) * np.diff(cell_edges(source))
        kernel /= kernel.sum(1, keepdims=True)
    else:
        kernel = np.eye(len(source), dtype=np.float32)
    return Band.of((1 - share) * kernel[below] + share * kernel[above], cropped)


def among(target: np.ndarray, source: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each position, the cell of an axis that holds it or is nearest, and the share of the way through that."""
    index = np.interp(target, source, np.arange(len(source)))
    below = np.minimum(index.astype(int), max(len(source) - 2, 0))
    return below, index - below
