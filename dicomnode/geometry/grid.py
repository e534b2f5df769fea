"""Where the voxels are."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dicomnode.geometry import trilinear
from dicomnode.geometry.compiled import compiles
from dicomnode.geometry.trilinear import Axes, Axis

Window = tuple[slice, slice, slice]  # (z, y, x)
EVERYWHERE: Window = slice(None), slice(None), slice(None)


def require_frame(expected: str, received: str) -> None:
    if expected != received:
        raise ValueError(f"expected frame of reference {expected!r}, received {received!r}")


def cell_edges(centres: np.ndarray) -> np.ndarray:
    """The n + 1 boundaries of n voxels: halfway between centres, and as far again at the ends."""
    if len(centres) == 1:
        return centres[0] + np.array([-0.5, 0.5])
    middles = (centres[1:] + centres[:-1]) / 2
    return np.concatenate([[2 * centres[0] - middles[0]], middles, [2 * centres[-1] - middles[-1]]])


def _step(axis: np.ndarray) -> float:
    return float(axis[-1] - axis[0]) / (len(axis) - 1) if len(axis) > 1 else 1.0


def _is_even(axis: np.ndarray) -> bool:
    return bool(np.abs(axis - axis[0] - _step(axis) * np.arange(len(axis))).max() <= 1e-3)


@dataclass(frozen=True, eq=False)
class Grid:
    """Voxel centres along the patient's axes, ascending, in a frame of reference.

    Any axis may be uneven. How a scanner stored the voxels (prone, feet first, decubitus) is undone
    on reading, so nothing computed on a grid can depend on it.
    """

    x: np.ndarray
    y: np.ndarray
    z: np.ndarray
    frame: str

    def __post_init__(self) -> None:
        for name, axis in zip("xyz", self.axes, strict=True):
            if not len(axis) or not np.isfinite(axis).all() or (np.diff(axis) <= 0).any():
                raise ValueError(f"a grid's {name} positions must be finite and ascending")

    @classmethod
    def regular(cls, origin: ArrayLike, spacing: ArrayLike, size: ArrayLike, frame: str) -> Grid:
        """Origin, spacing and size are each (x, y, z), or one number for all three."""
        rows = zip(*(np.broadcast_to(value, 3) for value in (origin, spacing, size)), strict=True)
        x, y, z = (float(start) + float(step) * np.arange(int(count)) for start, step, count in rows)
        return cls(x, y, z, frame)

    @classmethod
    def covering(cls, low: np.ndarray, high: np.ndarray, spacing: ArrayLike, frame: str) -> Grid:
        """The smallest even grid, centred on a box, whose voxel centres span it."""
        step = np.broadcast_to(np.asarray(spacing, float), 3)
        cells = np.maximum(np.ceil((high - low) / step - 1e-6), 1)
        return cls.regular((low + high - cells * step) / 2, step, cells + 1, frame)

    @property
    def axes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.x, self.y, self.z

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.z), len(self.y), len(self.x)

    @property
    def low(self) -> np.ndarray:
        return np.array([axis[0] for axis in self.axes])

    @property
    def high(self) -> np.ndarray:
        return np.array([axis[-1] for axis in self.axes])

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The outer faces of the outermost voxels."""
        low, high, _ = self._measures.T.copy()
        return low, high

    @property
    def spacing(self) -> np.ndarray:
        """The median step along (x, y, z)."""
        return self._measures[:, 2].copy()

    @cached_property
    def _measures(self) -> np.ndarray:
        return np.array([[edges[0], edges[-1], np.median(np.diff(edges))] for edges in map(cell_edges, self.axes)])

    @cached_property
    def lookup(self) -> Axes:
        """What a kernel needs to find a point's voxel."""
        x, y, z = (
            Axis._make(
                [
                    *map(np.float32, (axis[0], _is_even(axis) / _step(axis), len(axis) - 1, *faces)),
                    axis.astype(np.float32),
                ]
            )
            for axis, *faces in zip(self.axes, *self.bounds, strict=True)
        )
        return x, y, z

    def same_as(self, other: Grid) -> bool:
        return (
            self.frame == other.frame
            and self.shape == other.shape
            and all(np.abs(a - b).max() < 0.01 for a, b in zip(self.axes, other.axes, strict=True))
        )

    def points(self, device: torch.device | str = "cpu") -> Tensor:
        """Voxel centres, shaped (z, y, x, 3). In memory each coordinate is one block, which vectorises."""
        x, y, z = (torch.tensor(axis, dtype=torch.float32, device=device) for axis in self.axes)
        points = x.new_empty(3, *self.shape)
        points[0], points[1], points[2] = x, y[:, None], z[:, None, None]
        return points.movedim(0, -1)

    def centres_of(self, mask: np.ndarray) -> np.ndarray:
        """(n, 3): those of the voxels that are set."""
        z, y, x = np.unravel_index(np.flatnonzero(mask), self.shape)
        return np.stack([self.x[x], self.y[y], self.z[z]], dtype=np.float32).T

    def index(self, points: Tensor) -> Tensor:
        """The continuous (x, y, z) index of each point, continued linearly beyond the grid."""
        index = (points - points.new_tensor(self.low)).div_(points.new_tensor([*map(_step, self.axes)]))
        for k, axis in enumerate(self.axes):
            if not _is_even(axis):
                centres, position = points.new_tensor(axis), points[..., k].contiguous()
                below = (torch.searchsorted(centres, position) - 1).clamp_(0, len(axis) - 2)
                index[..., k] = below + (position - centres[below]) / centres.diff()[below]
        return index

    def contains(self, points: Tensor) -> Tensor:
        if compiles(points):
            inside = torch.empty(points.shape[:-1], dtype=torch.bool)
            trilinear.contains(trilinear.parts(inside.numel()), self.lookup, *trilinear.flat(points), inside.view(-1))
            return inside
        low, high = self.bounds
        x, y, z = ((c >= a) & (c <= b) for c, a, b in zip(points.unbind(-1), low, high, strict=True))
        return x & y & z

    def window(self, low: np.ndarray, high: np.ndarray) -> Window | None:
        """The voxels whose centres lie in a box; None if there is none."""
        x, y, z = (
            slice(int(np.searchsorted(axis, a)), int(np.searchsorted(axis, b, "right")))
            for axis, a, b in zip(self.axes, low, high, strict=True)
        )
        return (z, y, x) if all(part.stop > part.start for part in (x, y, z)) else None

    def box_of(self, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest (x, y, z) centre of the voxels set in a mask that is not empty."""
        silhouette = np.asarray(mask.any(0))
        seen = silhouette.any(0), silhouette.any(1), mask.any((1, 2))
        low, high = np.array([axis[on][[0, -1]] for axis, on in zip(self.axes, seen, strict=True)]).T
        return low, high

    def __getitem__(self, window: Window) -> Grid:
        return Grid(self.x[window[2]], self.y[window[1]], self.z[window[0]], self.frame)
