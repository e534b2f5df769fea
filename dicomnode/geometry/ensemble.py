"""Many sampled displacement fields at once, shaped (sample, 3, z, y, x).

They are quick to work with where the samples of a node lie together in memory, as in all that is returned here.
"""

import itertools

import numpy as np
import torch
from torch import Tensor

from dicomnode.geometry.compiled import Share, compiles, parallel, parts_of
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.sampling import bands

POINTS = 64  # in each part of the kernel


def by_node(fields: Tensor) -> Tensor:
    """The same values, laid out so."""
    return fields.movedim(0, -1).contiguous().movedim(-1, 0)


def resampled(fields: Tensor, grid: Grid, to: Grid) -> Tensor:
    x, y, z = bands(grid, to, 0.0, True)
    values = fields.movedim(0, -1)[:, z.used, y.used, x.used]
    values = x(values.flatten(0, 1), 1).unflatten(0, (3, -1))
    return z(y(values.flatten(3), 1), 2).unflatten(3, (len(to.x), -1)).movedim(-1, 0)


class Displacing:
    """Trilinear weights of (n, 3) points on the fields' grid."""

    def __init__(self, grid: Grid, points: Tensor) -> None:
        if min(grid.shape) < 2 or not points.isfinite().all():
            raise ValueError("fields need two nodes along each axis, and points must be finite")
        self._shape = (3, *grid.shape)
        last = points.new_tensor(grid.shape[::-1]) - 1
        index = grid.index(points).clamp(min=0).minimum(last)
        first = index.floor().minimum(last - 1)
        strides = points.new_tensor([1, grid.shape[2], grid.shape[1] * grid.shape[2]]).long()
        corners = strides.new_tensor([*itertools.product((0, 1), repeat=3)])
        self._nodes = (first.long() * strides).sum(1, keepdim=True) + (corners * strides).sum(1)
        x, y, z = torch.stack([1 - (index - first), index - first], dim=-1).unbind(1)
        self._weights = (x[:, :, None, None] * y[:, None, :, None] * z[:, None, None]).flatten(1).contiguous()

    def __call__(self, fields: Tensor, starts: Tensor, part: slice = slice(None)) -> Tensor:
        """A start for each point of the part, plus each field at the point: (point, sample, 3)."""
        if fields.shape[1:] != self._shape:
            raise ValueError(f"fields of shape {tuple(fields.shape)} on a grid of {self._shape[1:]}")
        table, nodes, weights = fields.movedim(0, -1).flatten(1, 3), self._nodes[part], self._weights[part]
        if compiles(table, starts):
            out = starts.new_empty(3, len(nodes), len(fields))
            _displace(parts_of(len(nodes), POINTS), table, nodes, weights, starts.reshape(len(nodes), 3), out)
            return out.movedim(0, -1)
        sums = [torch.nn.functional.embedding_bag(nodes, t, mode="sum", per_sample_weights=weights) for t in table]
        return torch.stack(sums).movedim(0, -1).add_(starts[:, None])


@parallel
def _displace(
    share: Share, table: np.ndarray, nodes: np.ndarray, weights: np.ndarray, starts: np.ndarray, out: np.ndarray
) -> None:
    for part in range(share[0], share[1], share[2]):
        for p in range(part * POINTS, min((part + 1) * POINTS, len(nodes))):
            n, w = nodes[p], weights[p]
            for k in range(3):
                t, found = table[k], out[k, p]
                a, b, c, d, e, f, g, h = t[n[0]], t[n[1]], t[n[2]], t[n[3]], t[n[4]], t[n[5]], t[n[6]], t[n[7]]
                wa, wb, wc, wd, we, wf, wg, wh, start = w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], starts[p, k]
                for s in range(len(found)):
                    near = wa * a[s] + wb * b[s] + wc * c[s] + wd * d[s]
                    found[s] = start + (near + we * e[s] + wf * f[s] + wg * g[s] + wh * h[s])
