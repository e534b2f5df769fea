"""The Cholesky factor of a mesh's Hessian.

A node is coupled only to its own plane of nodes and the two beside it, so the matrix is block
tridiagonal and the work is a few dense products a plane, on any device.
"""

import numpy as np
import torch
from torch import Tensor
from torch.linalg import solve_triangular

from dicomnode.registration.mesh import Mesh


class Cholesky:
    """H = L L', where H is the sum of (cell, 8, 3, 8, 3) element matrices plus a constant diagonal."""

    def __init__(self, mesh: Mesh, elements: Tensor, diagonal: float) -> None:
        # Planes across the longest axis make the smallest blocks.
        ids = torch.arange(mesh.count, device=mesh.device).view(mesh.nodes.shape)
        ids = ids.movedim(int(np.argmax(mesh.nodes.shape)), 0)
        self._order, self._rank = ids.flatten(), ids.flatten().argsort()
        planes, size = len(ids), 3 * ids[0].numel()

        unknown = (3 * self._rank[mesh.cells][..., None] + torch.arange(3, device=mesh.device)).flatten(1)
        plane, place = unknown // size, unknown % size
        below = plane[:, :, None] - plane[:, None, :]
        target = ((2 * plane[:, None, :] + below) * size + place[:, :, None]) * size + place[:, None, :]
        blocks = torch.zeros(planes, 2, size, size, device=mesh.device)
        lower = below >= 0
        blocks.view(-1).index_add_(0, target[lower], elements.reshape(-1, 24, 24)[lower])

        self._diagonal, self._below = blocks.unbind(1)
        for k, block in enumerate(self._diagonal):
            block.diagonal().add_(diagonal)
            if k:
                block.addmm_(self._below[k - 1], self._below[k - 1].T, alpha=-1)
            block.copy_(torch.linalg.cholesky(block))
            self._below[k] = solve_triangular(block.T, self._below[k], upper=True, left=False)

    def solve(self, vector: Tensor) -> Tensor:
        """H^-1 times a (node, 3) vector."""
        blocks = vector[self._order].view(len(self._diagonal), -1, 1)
        for k, block in enumerate(self._diagonal):
            if k:
                blocks[k] -= self._below[k - 1] @ blocks[k - 1]
            blocks[k] = solve_triangular(block, blocks[k], upper=False)
        return self._back_substitute(blocks)[0]

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Samples of the Gaussian with covariance H^-1, shaped (count, node, 3)."""
        noise = torch.randn(*self._diagonal.shape[:2], count, generator=generator)
        return self._back_substitute(noise.to(self._diagonal.device))

    def _back_substitute(self, blocks: Tensor) -> Tensor:
        for k in reversed(range(len(blocks))):
            if k + 1 < len(blocks):
                blocks[k] -= self._below[k].T @ blocks[k + 1]
            blocks[k] = solve_triangular(self._diagonal[k].T, blocks[k], upper=True)
        return blocks.view(len(self._order), 3, -1)[self._rank].permute(2, 0, 1).contiguous()
