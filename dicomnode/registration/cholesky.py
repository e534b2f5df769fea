"""The Cholesky factor of a mesh's Hessian.

A node is coupled only to its own plane of nodes and the two on either side, so the matrix is block
banded and the work is a few dense products a plane, on any device.
"""

from __future__ import annotations

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from dicomnode.registration.mesh import Mesh


class Cholesky:
    """H = L L', over the nodes of the solid.

    H is the sum of (cell, 8, 3, 8, 3) element matrices and of a (node, node) matrix that acts on each
    component alike. Displacements are (..., node, 3). Whitened vectors, L' u, are (..., unknown).
    """

    def __init__(self, mesh: Mesh, elements: Tensor, coupling: sparse.sparray) -> None:
        # Planes across the axis that makes the cheapest blocks.
        free = mesh.free.reshape(mesh.nodes.shape)
        axis = int(np.argmin([(np.moveaxis(free, k, 0).sum((1, 2)) ** 3).sum() for k in range(3)]))
        ids, free = (np.moveaxis(v, axis, 0) for v in (np.arange(mesh.count).reshape(free.shape), free))
        order, sizes = ids[free], 3 * free.sum((1, 2))
        self._order, self._count, self.size = torch.from_numpy(order).to(mesh.device), mesh.count, int(sizes.sum())

        # Each plane's rows are stored from the first column of two planes before to their own last one.
        ends = sizes.cumsum()
        starts, firsts = ends - sizes, np.r_[0, 0, ends - sizes][: len(sizes)]
        offsets = np.r_[0, (sizes * (ends - firsts)).cumsum()]
        plane = np.repeat(np.arange(len(sizes)), sizes)
        row_offset = offsets[plane] + (np.arange(self.size) - starts[plane]) * (ends - firsts)[plane] - firsts[plane]
        unknown = np.zeros((mesh.count, 3), int)
        unknown[order] = np.arange(self.size).reshape(-1, 3)
        stored = torch.zeros(int(offsets[-1]), device=mesh.device)

        def add(rows: np.ndarray, columns: np.ndarray, values: Tensor) -> None:
            where = torch.from_numpy((row_offset[rows] + columns).ravel()).to(mesh.device)
            lower = torch.from_numpy((rows >= columns).ravel()).to(mesh.device)
            stored.index_put_((where[lower],), values.flatten()[lower], accumulate=True)

        corners, pairs = unknown[mesh.cells.cpu().numpy()].reshape(-1, 24), sparse.coo_array(coupling)
        add(corners[:, :, None], corners[:, None, :], elements)
        add(unknown[pairs.row], unknown[pairs.col], stored.new_tensor(pairs.data).repeat_interleave(3))

        # For each plane: its unknowns, those before it that it touches, L's block on these, and its own inverted.
        self._planes: list[tuple[slice, slice, Tensor, Tensor]] = []
        for k in np.flatnonzero(sizes):
            first, start, end = int(firsts[k]), int(starts[k]), int(ends[k])
            rows = stored[offsets[k] : offsets[k + 1]].view(end - start, end - first)
            left, own = rows[:, : start - first], rows[:, start - first :]
            for earlier, before, their_left, inverse in (p for p in self._planes if p[0].start >= first):
                done, block = left[:, : earlier.start - first], left[:, earlier.start - first : earlier.stop - first]
                block.copy_(torch.addmm(block, done, their_left[:, first - before.start :].T, alpha=-1) @ inverse.T)
            root = torch.linalg.cholesky(torch.addmm(own, left, left.T, alpha=-1))
            own.copy_(torch.linalg.solve_triangular(root, torch.eye(len(root), device=mesh.device), upper=False))
            own.masked_fill_(own.abs() < 1e-15, 0)  # subnormal numbers are a hundred times slower
            self._planes.append((slice(start, end), slice(first, start), left, own))

    def whiten_gradient(self, gradient: Tensor) -> Tensor:
        """L^-1 g: the gradient with respect to the whitened vector."""
        white = gradient[..., self._order, :].reshape(-1, self.size)
        for own, before, left, inverse in self._planes:
            white[:, own] = (white[:, own] - white[:, before] @ left.T) @ inverse.T
        return white.view(*gradient.shape[:-2], self.size)

    def unwhiten(self, white: Tensor) -> Tensor:
        """L'^-1 z, which has the covariance H^-1 if z is white noise."""
        values = white.reshape(-1, self.size).clone()
        for own, before, left, inverse in reversed(self._planes):
            values[:, own] = values[:, own] @ inverse
            values[:, before] -= values[:, own] @ left
        displacement = values.new_zeros(len(values), self._count, 3)
        displacement[:, self._order] = values.view(len(values), -1, 3)
        return displacement.view(*white.shape[:-1], self._count, 3)

    def solve(self, gradient: Tensor) -> Tensor:
        return self.unwhiten(self.whiten_gradient(gradient))

    def noise(self, count: int, generator: torch.Generator) -> Tensor:
        return torch.randn(count, self.size, generator=generator).to(self._order.device)

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Samples of the Gaussian with covariance H^-1."""
        return self.unwhiten(self.noise(count, generator))
