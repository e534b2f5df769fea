"""Linear interpolation and Gaussian smoothing of (channel, z, y, x) tensors on a grid."""

import itertools

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.interpolate import CubicSpline
from torch import Tensor
from torch.nn import functional

from dicomnode.geometry.grid import Grid, cell_edges, require_frame

MOST_REFINED_VOXELS = 64e6


def sample(values: Tensor, grid: Grid, points: Tensor) -> Tensor:
    """Values at (..., 3) points, shaped (..., channel). Beyond the grid, the border's value."""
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


class Interpolation:
    """`sample` for hundreds of channels at once, which is quick only where each node's channels lie together."""

    def __init__(self, grid: Grid, points: Tensor) -> None:
        last = points.new_tensor(grid.shape[::-1]) - 1
        index = grid.index(points).clamp(min=0).minimum(last)[:, None]
        corners = index.floor().minimum(last - 1) + points.new_tensor([*itertools.product((0, 1), repeat=3)])
        x, y, z = corners.long().unbind(-1)
        self._nodes = ((z * grid.shape[1] + y) * grid.shape[2] + x).contiguous()
        self._weights = (1 - (index - corners).abs()).prod(-1).contiguous()

    @staticmethod
    def table(values: Tensor) -> Tensor:
        return values.flatten(1).T.contiguous()

    def __call__(self, table: Tensor, part: slice = slice(None)) -> Tensor:
        """Shaped (point, channel)."""
        return functional.embedding_bag(self._nodes[part], table, mode="sum", per_sample_weights=self._weights[part])


def resample(values: Tensor, grid: Grid, to: Grid, blur_mm: ArrayLike = 0.0) -> Tensor:
    """Values on another grid of the same frame, after a Gaussian of `blur_mm` (sigma; x, y, z)."""
    matrices = _matrices(grid, to, blur_mm)
    x, y, z = (_used_columns(matrix) for matrix in matrices)
    along = [values.new_tensor(matrix[:, used]) for matrix, used in zip(matrices, (x, y, z), strict=True)]
    return _apply_all(along, values[:, z, y, x])


def touched(mask: Tensor, grid: Grid, cells: Grid) -> Tensor:
    """Which voxels of `cells` come within one node of a node that is set in a (z, y, x) mask."""
    require_frame(grid.frame, cells.frame)
    along = []
    for source, target in zip(grid.axes, cells.axes, strict=True):
        faces, beside = cell_edges(target)[:, None], np.pad(source, 1, mode="edge")
        along.append(torch.tensor((beside[:-2] <= faces[1:]) & (beside[2:] >= faces[:-1]), device=mask.device).float())
    return _apply_all(along, mask[None].float())[0] > 0


class Resampling:
    """`resample` for an optimiser, which needs it many times and needs its transpose for gradients."""

    def __init__(self, grid: Grid, to: Grid, device: torch.device, blur_mm: ArrayLike = 0.0) -> None:
        self._along = [torch.tensor(m, dtype=torch.float32, device=device) for m in _matrices(grid, to, blur_mm)]

    def __call__(self, values: Tensor) -> Tensor:
        return _apply_all(self._along, values)

    def transposed(self, values: Tensor) -> Tensor:
        return _apply_all([matrix.T for matrix in self._along], values)


def refine(values: Tensor, grid: Grid, spacing_mm: float) -> tuple[Tensor, Grid]:
    """Values on a grid with up to three more nodes in each cell, from a cubic spline that may not overshoot."""
    axes, coarse = list(grid.axes), max(int((grid.spacing > spacing_mm).sum()), 1)
    most_parts = min(int((MOST_REFINED_VOXELS / values.numel()) ** (1 / coarse)), 4)
    for k, axis in enumerate(grid.axes):
        parts = min(int(np.ceil(grid.spacing[k] / spacing_mm)), most_parts)
        if parts > 1 and len(axis) > 1:
            index = np.arange((len(axis) - 1) * parts + 1) / parts
            axes[k] = np.interp(index, np.arange(len(axis)), axis)
            smooth = _apply(values.new_tensor(CubicSpline(axis, np.eye(len(axis)))(axes[k])), values, k)
            ends = (values.new_tensor(end, dtype=torch.long) for end in (np.floor(index), np.ceil(index)))
            below, above = (values.index_select(3 - k, end) for end in ends)
            values = smooth.clamp_(below.minimum(above), below.maximum(above))
    return values, Grid(axes[0], axes[1], axes[2], grid.frame)


def gradient(values: Tensor, grid: Grid) -> Tensor:
    """Central differences per mm, shaped (channel, 3, z, y, x) with the derivatives in x, y, z order."""
    matrices = [values.new_tensor(np.gradient(np.eye(len(axis)), axis, axis=0)) for axis in grid.axes]
    return torch.stack([_apply(matrix, values, k) for k, matrix in enumerate(matrices)], dim=1)


def _matrices(grid: Grid, to: Grid, blur_mm: ArrayLike) -> list[np.ndarray]:
    require_frame(grid.frame, to.frame)
    return [_axis_matrix(*row) for row in zip(grid.axes, to.axes, np.broadcast_to(blur_mm, 3), strict=True)]


def _apply_all(along: list[Tensor], values: Tensor) -> Tensor:
    # The axis that shrinks most goes first, so that later products are small.
    for k in sorted(range(3), key=lambda k: along[k].shape[0] / along[k].shape[1]):
        values = _apply(along[k], values, k)
    return values


def _apply(matrix: Tensor, values: Tensor, axis: int) -> Tensor:
    """Along x (0), y (1) or z (2)."""
    if axis == 2:
        return (matrix @ values.flatten(2)).unflatten(2, values.shape[2:])
    return matrix @ values if axis == 1 else values @ matrix.T


def _used_columns(matrix: np.ndarray) -> slice:
    used = np.flatnonzero(matrix.any(0))
    return slice(used[0], used[-1] + 1)


def _axis_matrix(source: np.ndarray, target: np.ndarray, sigma: float) -> np.ndarray:
    index = np.interp(target, source, np.arange(len(source)))
    matrix = np.maximum(1 - np.abs(index[:, None] - np.arange(len(source))), 0)
    if sigma > 0:
        distance = np.abs(source[:, None] - source) / sigma
        kernel = np.exp(-0.5 * np.minimum(distance, 4) ** 2) * (distance < 4) * np.diff(cell_edges(source))
        matrix = matrix @ (kernel / kernel.sum(1, keepdims=True))
    return matrix
