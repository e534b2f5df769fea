"""A lattice of cubes, each cut into six tetrahedra along its diagonal (Kuhn's triangulation)."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dicomnode.geometry.grid import Grid

# A cube's corner is numbered by its bits: 1 for x, 2 for y, 4 for z.
CORNERS = [(corner & 1, corner >> 1 & 1, corner >> 2) for corner in range(8)]


def barycentric(local: Tensor) -> tuple[Tensor, Tensor]:
    """For (n, 3) positions in the unit cube, the four corners of each one's tetrahedron and their weights."""
    ordered, axes = local.sort(dim=1, descending=True)
    corners = torch.cat([torch.zeros_like(axes[:, :1]), (1 << axes).cumsum(1)], dim=1)
    ends = torch.ones_like(ordered[:, :1])
    return corners, -torch.cat([ends, ordered, 0 * ends], dim=1).diff(dim=1)


@dataclass(frozen=True, eq=False)
class Mesh:
    """Displacements on it are shaped (node, 3), nodes in the grid's (z, y, x) order."""

    nodes: Grid  # with one even spacing
    device: torch.device

    @property
    def size_mm(self) -> float:
        return float(self.nodes.spacing[0])

    @property
    def count(self) -> int:
        return int(np.prod(self.nodes.shape))

    @cached_property
    def cells(self) -> Tensor:
        """The eight nodes of each cube."""
        ids = torch.arange(self.count, device=self.device).view(self.nodes.shape)
        nz, ny, nx = (n - 1 for n in ids.shape)
        return torch.stack([ids[z : z + nz, y : y + ny, x : x + nx].flatten() for x, y, z in CORNERS], dim=1)

    @cached_property
    def shape_gradients(self) -> Tensor:
        """The gradient of each corner's weight in each tetrahedron, shaped (6, 8, 3)."""
        gradients = torch.zeros(6, 8, 3, device=self.device)
        for tetrahedron, axes in enumerate(itertools.permutations(range(3))):
            corner = 0
            for axis in axes:
                gradients[tetrahedron, corner, axis] = -1
                corner += 1 << axis
                gradients[tetrahedron, corner, axis] = 1
        return gradients / self.size_mm

    def deformation_gradients(self, displacement: Tensor) -> Tensor:
        """F = I + du/dx, shaped (cell, 6, 3, 3)."""
        strain = torch.einsum("cai,taj->ctij", displacement[self.cells], self.shape_gradients)
        return strain + torch.eye(3, device=self.device)

    def volume_ratios(self, displacement: Tensor) -> Tensor:
        a, b, c = self.deformation_gradients(displacement).unbind(-1)
        return (a * torch.linalg.cross(b, c)).sum(-1)

    def sum_at_nodes(self, by_corner: Tensor) -> Tensor:
        """(cell, 8, 3) contributions added up at their nodes."""
        total = by_corner.new_zeros(self.count, 3)
        return total.index_put_((self.cells.flatten(),), by_corner.flatten(0, 1), accumulate=True)

    def interpolate(self, displacement: Tensor, points: Tensor) -> Tensor:
        """(..., node, 3) displacements at (n, 3) points. Beyond the mesh, those of its surface."""
        cubes = points.new_tensor(self.nodes.shape[::-1]) - 1
        index = self.nodes.index(points).clamp(torch.zeros_like(cubes), cubes)
        cube = index.floor().minimum(cubes - 1)
        corners, weights = barycentric(index - cube)
        x, y, z = cube.long().unbind(1)
        nodes = self.cells[((z * int(cubes[1]) + y) * int(cubes[0]) + x)[:, None], corners]
        return (displacement[..., nodes, :] * weights[..., None]).sum(-2)

    def without_folds(self, start: Tensor, step: Tensor, least_ratio: float = 0.1) -> Tensor:
        """The step, shortened at the nodes of any element that it would crush, and only there."""
        step = step.clone()
        floor = (self.volume_ratios(start) * 0.999).clamp(max=least_ratio)
        for attempt in itertools.count():
            crushed = (self.volume_ratios(start + step) < floor).any(1)
            if not crushed.any():
                break
            step[self.cells[crushed].unique()] *= 0.6 if attempt < 12 else 0.0
        return step


@dataclass(frozen=True, eq=False)
class Quadrature:
    """The same k x k x k image points in every cube, so that sums over them are matrix products."""

    mesh: Mesh
    k: int

    @cached_property
    def grid(self) -> Grid:
        step, nodes = self.mesh.size_mm / self.k, self.mesh.nodes
        return Grid.regular(nodes.low + step / 2, step, (np.array(nodes.shape[::-1]) - 1) * self.k, nodes.frame)

    @cached_property
    def weights(self) -> Tensor:
        """Of each corner at each point of a cube, shaped (k^3, 8)."""
        local = Grid.regular(0.5 / self.k, 1 / self.k, self.k, "").points(self.mesh.device).view(-1, 3)
        corners, weights = barycentric(local)
        return local.new_zeros(len(local), 8).scatter_(1, corners, weights)

    def at_points(self, displacement: Tensor) -> Tensor:
        """Node displacements at the image points, shaped (z, y, x, 3)."""
        by_cell = self.weights @ displacement[self.mesh.cells]
        cubes = [n - 1 for n in self.mesh.nodes.shape]
        blocks = by_cell.view(*cubes, self.k, self.k, self.k, 3).permute(0, 3, 1, 4, 2, 5, 6)
        return blocks.reshape(*self.grid.shape, 3)

    def by_cell(self, values: Tensor) -> Tensor:
        """(z, y, x, channel) values regrouped as (cell, k^3, channel)."""
        nz, ny, nx = (n - 1 for n in self.mesh.nodes.shape)
        blocks = values.view(nz, self.k, ny, self.k, nx, self.k, -1).permute(0, 2, 4, 1, 3, 5, 6)
        return blocks.reshape(nz * ny * nx, self.k**3, -1)

    def gradient(self, at_points: Tensor) -> Tensor:
        return self.mesh.sum_at_nodes(self.weights.T @ self.by_cell(at_points))

    def hessian(self, slopes: Tensor) -> Tensor:
        """The sum of outer products of (z, y, x, 3) slopes, as (cell, 8, 3, 8, 3) element matrices."""
        s = self.by_cell(slopes)
        pairs = self.weights[:, :, None] * self.weights[:, None, :]
        return torch.einsum("pab,cpij->caibj", pairs, s[..., None] * s[..., None, :])
