"""Maps between spaces. Each says from which frame of reference to which it takes a point."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from dicomnode.geometry import inverse, trilinear
from dicomnode.geometry.compiled import compiles
from dicomnode.geometry.grid import Grid, require_frame
from dicomnode.geometry.sampling import among, gradient, resample, sample
from dicomnode.geometry.volume import Volume

AT_ONCE = 8_000_000  # voxels whose positions are in a device's memory


@dataclass(frozen=True, eq=False)
class RigidTransform:
    matrix: np.ndarray  # 4 x 4, acting on column vectors
    from_frame: str
    to_frame: str

    @classmethod
    def identity(cls, from_frame: str, to_frame: str) -> RigidTransform:
        return cls(np.eye(4), from_frame, to_frame)

    def __call__(self, points: Tensor) -> Tensor:
        matrix = points.new_tensor(self.matrix)
        if (blocks := points.movedim(-1, 0)).is_contiguous():  # as `Grid.points` has them
            return torch.addmm(matrix[:3, 3:], matrix[:3, :3], blocks.reshape(3, -1)).view(blocks.shape).movedim(0, -1)
        return (points @ matrix[:3, :3].T).add_(matrix[:3, 3])

    def inverse(self) -> RigidTransform:
        return RigidTransform(np.linalg.inv(self.matrix), self.to_frame, self.from_frame)

    def then(self, following: RigidTransform) -> RigidTransform:
        require_frame(self.to_frame, following.from_frame)
        return RigidTransform(following.matrix @ self.matrix, self.from_frame, following.to_frame)

    def box(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The box that holds the image of a box."""
        corners = np.array(list(itertools.product(*zip(low, high, strict=True))))
        moved = corners @ self.matrix[:3, :3].T + self.matrix[:3, 3]
        return moved.min(0), moved.max(0)


class Motion(Protocol):
    """A map of points that is given by vectors on a grid."""

    @property
    def vectors(self) -> Tensor: ...

    @property
    def grid(self) -> Grid: ...

    def __call__(self, points: Tensor) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class DisplacementField:
    """Takes the point p of `grid.frame` to p + vectors(p) in `to_frame`.

    Vectors are millimetres whatever the grid. Beyond the grid the border's vector continues.
    """

    vectors: Tensor  # (3, z, y, x), components in x, y, z order
    grid: Grid
    to_frame: str

    def __post_init__(self) -> None:
        if self.vectors.shape != (3, *self.grid.shape):
            raise ValueError(f"vectors of shape {tuple(self.vectors.shape)} on a grid of {self.grid.shape}")

    @classmethod
    def from_positions(cls, positions: Tensor, grid: Grid, to_frame: str) -> DisplacementField:
        """The field that takes each voxel centre to its (z, y, x, 3) position."""
        return cls(grid.points(positions.device).neg_().add_(positions).movedim(-1, 0), grid, to_frame)

    @property
    def device(self) -> torch.device:
        return self.vectors.device

    def __call__(self, points: Tensor) -> Tensor:
        return points + sample(self.vectors, self.grid, points)

    def positions(self) -> Tensor:
        """Where each voxel centre goes, shaped (z, y, x, 3)."""
        return self.grid.points(self.device).add_(self.vectors.movedim(0, -1))

    def scaled(self, factor: float) -> DisplacementField:
        return DisplacementField(self.vectors * factor, self.grid, self.to_frame)

    def resampled_to(self, grid: Grid) -> DisplacementField:
        return DisplacementField(resample(self.vectors, self.grid, grid), grid, self.to_frame)

    def then(self, following: DisplacementField | RigidTransform) -> DisplacementField:
        """The composition: first this field, then the other map."""
        start = following.grid.frame if isinstance(following, DisplacementField) else following.from_frame
        require_frame(self.to_frame, start)
        if isinstance(following, DisplacementField):
            onward = self.pull_all(following.vectors, following.grid, self.grid)
            return DisplacementField(onward.add_(self.vectors), self.grid, following.to_frame)
        return DisplacementField.from_positions(following(self.positions()), self.grid, following.to_frame)

    def preimage(self, points: Tensor) -> Tensor:
        """The points that this field takes to the given ones."""
        return inverse.preimage(self.vectors, self.grid, points)

    def approximate_preimage(self, points: Tensor) -> Tensor:
        """Good enough for a contour or a picture, also where the field slides and has no inverse."""
        return self.nearest_preimage(points, 0.05)[0]

    def nearest_preimage(self, points: Tensor, tolerance_mm: float = 0.01) -> tuple[Tensor, float]:
        """With the largest distance by which one still misses."""
        return inverse.nearest_preimage(self.vectors, self.grid, points, tolerance_mm)

    def inverse(self, grid: Grid) -> DisplacementField:
        """The inverse map, on a grid in `to_frame`."""
        require_frame(self.to_frame, grid.frame)
        positions = self.preimage(grid.points(self.device))
        return DisplacementField.from_positions(positions, grid, self.grid.frame)

    def jacobian(self) -> Volume:
        """The determinant: the factor by which the map changes volume. It folds where this is negative."""
        a, b, c = gradient(self.vectors, self.grid) + torch.eye(3, device=self.device).view(3, 3, 1, 1, 1)
        x, y, z = (a[k] * (b[k - 2] * c[k - 1] - b[k - 1] * c[k - 2]) for k in range(3))
        return Volume(x + y + z, self.grid)

    def pull(self, volume: Volume, grid: Grid, outside: float | None = None) -> Volume:
        """A volume of `to_frame`, seen from a grid of our own frame: out(p) = volume(self(p))."""
        return Volume(self.pull_all(volume.values[None], volume.grid, grid, outside)[0], grid)

    def pull_all(self, values: Tensor, given: Grid, grid: Grid, outside: float | None = None) -> Tensor:
        """The same for (channel, z, y, x) values on the grid `given`."""
        require_frame(self.to_frame, given.frame)
        require_frame(self.grid.frame, grid.frame)
        out = values.new_empty(len(values), *grid.shape)
        if compiles(self.vectors, values) and values.shape[1:] == given.shape:
            cells, shares = zip(*map(among, grid.axes, self.grid.axes), strict=True)
            singles = (tuple(axis.astype(np.float32) for axis in axes) for axes in (shares, grid.axes))
            beyond = outside is not None, float(outside or 0)
            trilinear.pull(len(grid.z), values.flatten(1), given.lookup, self.vectors, cells, *singles, *beyond, out)
            return out
        slab = max(1, AT_ONCE // (len(grid.x) * len(grid.y)))
        for start in range(0, len(grid.z), slab):
            positions = self.resampled_to(grid[start : start + slab, :, :]).positions()
            out[:, start : start + slab] = sample(values, given, positions, outside).movedim(-1, 0)
        return out
