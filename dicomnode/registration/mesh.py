"""A lattice of cubes, each cut into six tetrahedra along its diagonal (Kuhn's triangulation)."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dicomnode.geometry.compiled import compiles
from dicomnode.geometry.distances import nearest_in
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.sampling import among, resample
from dicomnode.geometry.scatter import put, take
from dicomnode.registration import kernels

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
    """Displacements on it are shaped (node, 3), nodes in the grid's (z, y, x) order.

    Only the cubes of the `solid` are elements, and only their nodes are unknowns.
    """

    nodes: Grid  # with one even spacing
    device: torch.device
    solid: np.ndarray | None = None  # (z, y, x) over the cubes; without it, all of them

    @property
    def size_mm(self) -> float:
        return float(self.nodes.spacing[0])

    @property
    def count(self) -> int:
        return int(np.prod(self.nodes.shape))

    @cached_property
    def lattice(self) -> Tensor:
        """The eight nodes of every cube."""
        ids = torch.arange(self.count, device=self.device).view(self.nodes.shape)
        nz, ny, nx = (n - 1 for n in ids.shape)
        return torch.stack([ids[z : z + nz, y : y + ny, x : x + nx].flatten() for x, y, z in CORNERS], dim=1)

    @cached_property
    def cubes(self) -> Tensor:
        """The numbers of the solid's cubes."""
        every = torch.arange(len(self.lattice), device=self.device)
        return every if self.solid is None else every[torch.from_numpy(self.solid.ravel()).to(self.device)]

    @cached_property
    def cells(self) -> Tensor:
        """The eight nodes of each cube of the solid."""
        return self.lattice[self.cubes]

    @cached_property
    def cubes_at_nodes(self) -> Tensor:
        return torch.bincount(self.cells.flatten(), minlength=self.count).float()

    @cached_property
    def free(self) -> np.ndarray:
        """Whether each node is the solid's."""
        return (self.cubes_at_nodes > 0).cpu().numpy()

    @cached_property
    def _nearest_free(self) -> Tensor:
        return torch.from_numpy(nearest_in(self.free.reshape(self.nodes.shape))[1].ravel()).to(self.device, torch.long)

    def filled(self, values: Tensor) -> Tensor:
        """(..., node, channel) values, continued from the solid to the nodes beyond it."""
        return values[..., self._nearest_free, :]

    def continued(self, displacement: Tensor) -> Tensor:
        """`filled`, and relaxed beyond the solid, where the steps between nearest nodes could fold."""
        inside = torch.from_numpy(self.free).to(self.device).view(self.nodes.shape)
        values = self.filled(displacement).T.reshape(3, *self.nodes.shape)
        for _ in range(10):
            values = torch.where(inside, values, resample(values, self.nodes, self.nodes, 0.7 * self.size_mm))
        return values.flatten(1).T.contiguous()

    @cached_property
    def edges(self) -> Tensor:
        """Each tetrahedron has one edge along each axis: their lower and upper nodes, shaped (n, 3, 2)."""
        ends = torch.stack([self.shape_gradients.argmin(1), self.shape_gradients.argmax(1)], dim=-1)
        return self.cells[:, ends].flatten(0, 1).int()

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
        """F = I + du/dx, shaped (..., cell, 6, 3, 3)."""
        strain = torch.einsum("...cai,taj->...ctij", displacement[..., self.cells, :], self.shape_gradients)
        return strain + torch.eye(3, device=self.device)

    def volume_ratios(self, displacement: Tensor) -> Tensor:
        """Shaped (..., cell, 6)."""
        if compiles(displacement) and displacement.shape == (self.count, 3):
            kernels.volume_ratios(displacement, self.edges, self.size_mm, ratios := torch.empty(len(self.edges)))
            return ratios.view(-1, 6)
        a, b, c = self.deformation_gradients(displacement).unbind(-1)
        return (a * torch.linalg.cross(b, c)).sum(-1)

    def sum_at_nodes(self, by_corner: Tensor) -> Tensor:
        """(..., cell, 8, channel) contributions added up at their nodes."""
        total = by_corner.new_zeros(*by_corner.shape[:-3], self.count, by_corner.shape[-1])
        return total.index_add_(-2, self.cells.flatten(), by_corner.flatten(-3, -2))

    def mean_at_nodes(self, by_cube: Tensor) -> Tensor:
        return self.sum_at_nodes(by_cube[:, None, None].expand(-1, 8, 1))[:, 0] / self.cubes_at_nodes.clamp(min=1)

    def smoothed(self, values: Tensor, sigma_mm: float) -> Tensor:
        """Gaussian means of (node, channel) values, over the solid's nodes alone."""
        weighted = torch.cat([values, torch.ones_like(values[:, :1])], dim=1) * (self.cubes_at_nodes > 0)[:, None]
        sums = resample(weighted.T.reshape(-1, *self.nodes.shape), self.nodes, self.nodes, sigma_mm).flatten(1).T
        return sums[:, :-1] / (sums[:, -1:] + 1e-9)

    def locate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The four nodes around each of (n, 3) points, and their weights. Beyond the lattice, its surface's."""
        cubes = points.new_tensor(self.nodes.shape[::-1]) - 1
        index = self.nodes.index(points).clamp(torch.zeros_like(cubes), cubes)
        cube = index.floor().minimum(cubes - 1)
        corners, weights = barycentric(index - cube)
        x, y, z = cube.long().unbind(1)
        return self.lattice[((z * int(cubes[1]) + y) * int(cubes[0]) + x)[:, None], corners], weights

    def interpolate(self, displacement: Tensor, points: Tensor) -> Tensor:
        """(..., node, 3) displacements at (n, 3) points."""
        nodes, weights = self.locate(points)
        return (displacement[..., nodes, :] * weights[..., None]).sum(-2)

    def on_grid(self, displacement: Tensor, grid: Grid) -> Tensor:
        """(node, 3) displacements at its voxels, shaped (3, z, y, x)."""
        if not compiles(displacement):
            return (
                self.interpolate(displacement, grid.points(self.device).reshape(-1, 3))
                .T.reshape(3, *grid.shape)
                .contiguous()
            )
        out, (cubes, shares) = torch.empty(3, *grid.shape), zip(*map(among, grid.axes, self.nodes.axes), strict=True)
        singles = tuple(share.astype(np.float32) for share in shares)
        kernels.interpolate(len(grid.z), displacement.reshape(*self.nodes.shape, 3), cubes, singles, out)
        return out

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

    def by_cell(self, values: Tensor) -> Tensor:
        """(z, y, x, channel) values regrouped as (cell, k^3, channel), in the solid."""
        nz, ny, nx = (n - 1 for n in self.mesh.nodes.shape)
        blocks = values.view(nz, self.k, ny, self.k, nx, self.k, -1).permute(0, 2, 4, 1, 3, 5, 6)
        return blocks.reshape(nz * ny * nx, self.k**3, -1)[self.mesh.cubes]

    def in_solid(self) -> Tensor:
        solid = torch.zeros([n - 1 for n in self.mesh.nodes.shape], dtype=torch.bool, device=self.mesh.device)
        solid.view(-1)[self.mesh.cubes] = True
        return solid.repeat_interleave(self.k, 0).repeat_interleave(self.k, 1).repeat_interleave(self.k, 2)


class Sites:
    """Some points of a quadrature, in its solid. Values at them are shaped (channel, site)."""

    def __init__(self, points: Quadrature, voxels: Tensor) -> None:
        self._mesh, self._weights, device = points.mesh, points.weights, points.mesh.device
        numbers = torch.arange(int(np.prod(points.grid.shape)), dtype=torch.int32, device=device)
        by_cell = points.by_cell(numbers.view(*points.grid.shape, 1)).flatten()
        numbers[by_cell] = torch.arange(len(by_cell), dtype=torch.int32, device=device)
        self._places = numbers[voxels].long()
        self._by_cell = torch.zeros(3, len(self._mesh.cells), len(self._weights), device=device)

    def at(self, displacement: Tensor) -> Tensor:
        """Of (node, 3) displacements."""
        return take(displacement.T[:, self._mesh.cells] @ self._weights.T, self._places)

    def gradient(self, force: Tensor) -> Tensor:
        return self._mesh.sum_at_nodes((put(force, self._places, self._by_cell) @ self._weights).movedim(0, -1))

    def hessian(self, slopes: Tensor) -> Tensor:
        """The sum of the slopes' outer products, as (cell, 8, 3, 8, 3) element matrices."""
        by_cell, pairs = put(slopes, self._places, self._by_cell), self._weights[:, :, None] * self._weights[:, None]
        found = slopes.new_empty(by_cell.shape[1], 8, 3, 8, 3)
        for i, j in itertools.combinations_with_replacement(range(3), 2):
            found[:, :, i, :, j] = found[:, :, j, :, i] = ((by_cell[i] * by_cell[j]) @ pairs.flatten(1)).view(-1, 8, 8)
        return found
