"""The Cholesky factor of a mesh's Hessian.

A node is coupled only to its own layer of nodes and the two on either side, so the matrix is banded. Oblique layers
have the fewest nodes. The band is kept as panels of columns, each down to the last row that it reaches, and the work is
dense products of those, on any device.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from dicomnode.geometry.compiled import compiles, parts_of
from dicomnode.geometry.lanes import WIDTH
from dicomnode.registration import panels
from dicomnode.registration.mesh import Mesh

CUDA_COLUMNS = 768  # of a panel: fewer and larger products, since each has a fixed cost
MOST_IN_LANES = 4 * WIDTH  # vectors. For more, matrix products are quicker
_STEPS = np.array([*itertools.product(range(-2, 3), repeat=3)])
# To the nodes that one is coupled to: by bending, and along a cube's diagonal.
NEIGHBOURS = np.r_[_STEPS[np.abs(_STEPS).sum(1) <= 2], [(1, 1, 1), (-1, -1, -1)]]
ACROSS = [step for step in _STEPS[len(_STEPS) // 2 + 1 :] if np.abs(NEIGHBOURS @ step).max() == 2]


@dataclass(frozen=True, eq=False)
class _Layout:
    order: Tensor  # of the solid's nodes among the unknowns
    unknown: np.ndarray  # (node, 3)
    columns: int
    offsets: np.ndarray  # of each (row, column) panel in the storage, and of its end
    lower: Tensor  # the entries of the element matrices that are stored
    places: Tensor  # and where

    @staticmethod
    @lru_cache(1)
    def of(mesh: Mesh) -> _Layout:
        free = np.argwhere(mesh.free.reshape(mesh.nodes.shape))
        layers = min(
            (free @ across - (free @ across).min() for across in ACROSS), key=lambda k: (np.bincount(k) ** 3).sum()
        )
        by_layer = np.argsort(layers, kind="stable")
        order, size, unknown = np.flatnonzero(mesh.free)[by_layer], 3 * len(free), np.zeros((mesh.count, 3), int)
        unknown[order] = np.arange(size).reshape(-1, 3)

        ends = np.pad(unknown[:, 2].reshape(mesh.nodes.shape) + 1, 2)
        reach = np.maximum.accumulate(ends[tuple((free[by_layer] + NEIGHBOURS[:, None] + 2).T)].max(1)).repeat(3)
        columns = panels.COLUMNS if mesh.device.type == "cpu" else CUDA_COLUMNS
        ends = columns * np.arange(1, parts_of(size, columns) + 1)
        heights = np.maximum(-(-reach[ends.clip(max=size) - 1] // WIDTH) * WIDTH, ends) - ends + columns
        offsets = np.r_[0, (heights * columns).cumsum()]

        corners = unknown[mesh.cells.cpu().numpy()].reshape(-1, 24)
        # The corners of every cube come in one order. Two share a tetrahedron if one has all the other's bits.
        bits = np.arange(24) // 3
        a, b = np.nonzero(
            (corners[0, :, None] >= corners[0]) & ((bits[:, None] & bits) == np.minimum.outer(bits, bits))
        )
        places = _place(corners[:, a], corners[:, b], columns, offsets).ravel()
        nodes, lower, where = (torch.from_numpy(v).to(mesh.device) for v in (order, 24 * a + b, places))
        return _Layout(nodes, unknown, columns, offsets, lower, where)


def _place(rows: np.ndarray, columns: np.ndarray, width: int, offsets: np.ndarray) -> np.ndarray:
    panel, within = np.divmod(np.arange(width * (len(offsets) - 1)), width)
    return np.asarray(rows * width + (offsets[panel] - panel * width**2 + within)[columns])


class Cholesky:
    """H = L L', over the nodes of the solid.

    H is the sum of (cell, 8, 3, 8, 3) element matrices and of a (node, node) matrix that acts on each
    component alike, and couples only `NEIGHBOURS`. Displacements are (..., node, 3). Whitened vectors, L' u,
    are (..., unknown).
    """

    _stored: Tensor

    def __init__(self, mesh: Mesh, elements: Tensor, coupling: sparse.sparray, old: Cholesky | None = None) -> None:
        """An `old` factor on the same mesh gives up its memory."""
        layout = self._layout = _Layout.of(mesh)
        self._count, self.size, width = mesh.count, 3 * len(layout.order), layout.columns
        self._padded = width * (len(layout.offsets) - 1)
        stored = self._stored = old._stored.zero_() if old else torch.zeros(int(layout.offsets[-1]), device=mesh.device)
        stored.index_add_(0, layout.places, elements.reshape(-1, 24 * 24)[:, layout.lower].flatten())
        pairs, spare = sparse.coo_array(coupling), np.arange(self.size, self._padded)
        kept = (layout.unknown[pairs.row, 0] >= layout.unknown[pairs.col, 0]) & (pairs.data != 0)
        rows, columns = (np.r_[layout.unknown[nodes[kept]].ravel(), spare] for nodes in (pairs.row, pairs.col))
        values = stored.new_tensor(np.r_[pairs.data[kept].repeat(3), np.ones(len(spare))])
        stored.index_add_(0, torch.from_numpy(_place(rows, columns, width, layout.offsets)).to(mesh.device), values)

        # Each panel becomes the inverse of L's block on the diagonal, above L's own rows below that.
        identity = torch.eye(width, device=mesh.device)
        self._panels = [part.view(-1, width) for part in stored.split(np.diff(layout.offsets).tolist())]
        for k, panel in enumerate(self._panels):
            if compiles(stored):
                if not panels.invert(panel[:width]):
                    raise torch.linalg.LinAlgError("the Hessian is not positive definite")
                panels.scale(parts_of(len(panel) - width, panels.GROUP), panel)
                panels.eliminate(parts_of(len(panel) - width, width), stored, layout.offsets, k)
                continue
            root = torch.linalg.cholesky(panel[:width])
            panel[:width] = inverse = torch.linalg.solve_triangular(root, identity, upper=False)
            panel[width:] = panel[width:] @ inverse.T
            for later, first in zip(self._panels[k + 1 :], range(width, len(panel), width), strict=False):
                rest = panel[first:]
                later[: len(rest), : len(rest)].addmm_(rest, rest[:width].T, alpha=-1)

    def whiten_gradient(self, gradient: Tensor) -> Tensor:
        """L^-1 g: the gradient with respect to the whitened vector."""
        white = self._solved(gradient[..., self._layout.order, :].reshape(-1, self.size), False)
        return white.view(*gradient.shape[:-2], self.size)

    def unwhiten(self, white: Tensor) -> Tensor:
        """L'^-1 z, which has the covariance H^-1 if z is white noise."""
        values = self._solved(white.reshape(-1, self.size), True)
        displacement = values.new_zeros(len(values), self._count, 3)
        displacement[:, self._layout.order] = values.view(len(values), -1, 3)
        return displacement.view(*white.shape[:-1], self._count, 3)

    def _solved(self, given: Tensor, transposed: bool) -> Tensor:
        count, width = len(given), self._layout.columns
        if compiles(given) and count <= MOST_IN_LANES:
            lanes = torch.nn.functional.pad(given, (0, self._padded - self.size, 0, -count % WIDTH))
            lanes = lanes.view(-1, WIDTH, self._padded).mT.contiguous()
            panels.solve(len(lanes), self._stored, self._layout.offsets, transposed, lanes)
            return lanes.mT.flatten(0, 1)[:count, : self.size].contiguous()
        values, order = torch.nn.functional.pad(given, (0, self._padded - self.size)), [*enumerate(self._panels)]
        for k, panel in reversed(order) if transposed else order:
            own, below = values[:, k * width :][:, : len(panel)].tensor_split([width], 1)
            if transposed:
                own.copy_(torch.addmm(own, below, panel[width:], alpha=-1) @ panel[:width])
            else:
                below.addmm_(own.copy_(own @ panel[:width].T), panel[width:].T, alpha=-1)
        return values[:, : self.size].contiguous()

    def solve(self, gradient: Tensor) -> Tensor:
        return self.unwhiten(self.whiten_gradient(gradient))

    def noise(self, count: int, generator: torch.Generator) -> Tensor:
        return torch.randn(count, self.size, generator=generator).to(self._stored.device)

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Samples of the Gaussian with covariance H^-1."""
        return self.unwhiten(self.noise(count, generator))
