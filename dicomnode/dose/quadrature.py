"""The points at which an ROI's dose is read.

Each cell of a lattice gives one point, anywhere in it. The cells' centres would read the same few doses
wherever a gradient runs along an axis, and the DVH would be a staircase.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dicomnode.geometry.compiled import serial
from dicomnode.geometry.grid import Grid, cell_edges
from dicomnode.geometry.scatter import kept
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.volume import Volume

POINTS, COARSEST_MM = 120_000, 2.0
MOST_BLOCKS, MOST_CELLS = 200_000, 12_000_000
TAIL_CELLS, TAIL_MM = 1000, 0.5  # the hottest and the coldest cells are divided: D0.03cc then has 240 points
EXTREMES = 1000
AT_ONCE = 500_000


class Placement(NamedTuple):
    """The maps between an ROI's frame and a dose's. They give NaN where they are undefined."""

    to_dose: Callable[[Tensor], Tensor]
    from_dose: Callable[[Tensor], Tensor]


def weighted_points(structure: Structure, dose: Volume, placement: Placement | None = None) -> tuple[Tensor, Tensor]:
    """(n, 3) points in the dose's frame, and their shares of the volume. They are the same on every run."""

    def placed(points: Tensor) -> Tensor:
        return torch.cat([placement.to_dose(part) for part in points.split(AT_ONCE)]) if placement else points

    solid, generator = structure.solid.to(dose.device), torch.Generator().manual_seed(0)
    cells, step = _cells(structure.solid, structure.volume_cc, dose.device)
    levels = [(cells, step)]
    if step > TAIL_MM:
        near = torch.cat([solid.sample(part, -step) > -step for part in cells.split(AT_ONCE)])
        in_tail, parts = torch.zeros_like(near), int(min(np.ceil(step / TAIL_MM), 4))
        in_tail[near.nonzero()[_tails(placed(kept(cells, near)), dose, TAIL_CELLS), 0]] = True
        levels = [(kept(cells, ~in_tail), step), (_divided(cells[in_tail], step, parts), step / parts)]

    found, weights = [], []
    for centres, size in levels:
        for part in centres.split(AT_ONCE):
            points = part + torch.rand(part.shape, generator=generator).to(part.device).sub_(0.5).mul_(size)
            found.append(placed(kept(points, solid.sample(points, -1.0) > 0)))
            weights.append(points.new_full([len(found[-1])], size**3, dtype=torch.float64))
    vertices = placed(solid.values.new_tensor(structure.vertices()))
    if not any(map(len, found)):  # thinner than its pixels everywhere
        return vertices, vertices.new_full([len(vertices)], 1 / len(vertices), dtype=torch.float64)
    # For Dmin and Dmax, with no weight: an interpolated dose peaks on the ROI's surface or at its own nodes.
    around = torch.cat([vertices, *(points[::20] for points in found)])
    peaks = torch.cat([vertices, _nodes_inside(solid, dose.grid, around, placement)])
    found.append(peaks[_tails(peaks, dose, EXTREMES)])
    shares = torch.cat([*weights, weights[0].new_zeros(len(found[-1]))])
    return torch.cat(found), shares / shares.sum()


def _cells(solid: Volume, volume_cc: float, device: torch.device) -> tuple[Tensor, float]:
    """The centres and the edge of cubes that cover the solid, and little of the empty space in its box."""
    low, high = solid.grid.low, solid.grid.high
    step = float(np.clip(np.cbrt(1000 * volume_cc / POINTS), 0.02, COARSEST_MM))
    least_block = max(np.cbrt(np.prod(high - low) / MOST_BLOCKS), (high - low).max() / 1000)
    parts = int(np.ceil(least_block / step))
    block = parts * step
    blocks = Grid.covering(low, high, block, solid.grid.frame)
    centres = _touching(solid, blocks).to(device)
    parts = int(np.clip(np.cbrt(MOST_CELLS / max(len(centres), 1)), 1, parts))
    return _divided(centres, block, parts), block / parts


def _touching(solid: Volume, blocks: Grid) -> Tensor:
    """The centres of the blocks that come within one node of a node inside."""
    spans = []
    for nodes, centres in zip(solid.grid.axes, blocks.axes, strict=True):
        faces, beside = cell_edges(centres), np.pad(nodes, 1, mode="edge")
        spans.append(np.stack([beside[2:].searchsorted(faces[:-1]), beside[:-2].searchsorted(faces[1:], "right")]))
    touched = np.zeros(blocks.shape, bool)
    _any_inside(solid.values, *spans, touched)
    return torch.from_numpy(blocks.centres_of(touched)).contiguous()


@serial
def _any_inside(depth: np.ndarray, x: np.ndarray, y: np.ndarray, z: np.ndarray, out: np.ndarray) -> None:
    """Each axis has the first node and the end of each of its blocks."""
    row = np.empty(depth.shape[2], np.bool_)
    for k in range(z.shape[1]):
        for j in range(y.shape[1]):
            row[:] = False
            for plane in range(z[0, k], z[1, k]):
                for line in range(y[0, j], y[1, j]):
                    for i in range(len(row)):
                        row[i] |= depth[plane, line, i] > 0
            for i in range(x.shape[1]):
                for node in range(x[0, i], x[1, i]):
                    out[k, j, i] |= row[node]


def _divided(centres: Tensor, size: float, parts: int) -> Tensor:
    along = (torch.arange(parts, device=centres.device) - (parts - 1) / 2) * size / parts
    return (centres[:, None] + torch.cartesian_prod(along, along, along)).reshape(-1, 3)


def _nodes_inside(solid: Volume, grid: Grid, around: Tensor, placement: Placement | None) -> Tensor:
    """The dose grid's, among those near the ROI's points."""
    around = around[grid.contains(around)]
    low, high = (ends.cpu().numpy() for ends in around.aminmax(dim=0)) if len(around) else (grid.high, grid.low)
    window = grid.window(low - grid.spacing, high + grid.spacing)
    nodes = grid[window].points(solid.device).reshape(-1, 3) if window else around
    back = placement.from_dose if placement else torch.clone
    return torch.cat([kept(part, solid.sample(back(part).nan_to_num(1e6), -1.0) > 0) for part in nodes.split(AT_ONCE)])


def _tails(points: Tensor, dose: Volume, count: int) -> Tensor:
    """The indices of the hottest and the coldest in the dose grid."""
    known = dose.grid.contains(points).nonzero()[:, 0]
    gray, count = torch.cat([dose.sample(part) for part in points.split(AT_ONCE)])[known], min(count, len(known))
    return known[torch.cat([gray.topk(count).indices, gray.topk(count, largest=False).indices])]
