"""A scalar image that carries its grid."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dicomnode.geometry.grid import Grid, Window
from dicomnode.geometry.sampling import resample, sample

SLICES = 16


@dataclass(frozen=True, eq=False)
class Volume:
    values: Tensor  # (z, y, x), float32
    grid: Grid

    def __post_init__(self) -> None:
        if self.values.shape != self.grid.shape:
            raise ValueError(f"values of shape {tuple(self.values.shape)} on a grid of {self.grid.shape}")

    @classmethod
    def from_numpy(cls, values: np.ndarray, grid: Grid, device: torch.device | str = "cpu") -> Volume:
        return cls(torch.from_numpy(np.ascontiguousarray(values, np.float32)).to(device), grid)

    @property
    def device(self) -> torch.device:
        return self.values.device

    def to(self, device: torch.device | str) -> Volume:
        return Volume(self.values.to(device), self.grid)

    def numpy(self) -> np.ndarray:
        return self.values.cpu().numpy()

    def sample(self, points: Tensor, outside: float | Tensor | None = None) -> Tensor:
        """Values at (..., 3) points. Beyond the outermost voxels: `outside`, or else the border's value."""
        if isinstance(outside, Tensor):
            return torch.where(self.grid.contains(points), self.sample(points), outside)
        return sample(self.values[None], self.grid, points, outside)[..., 0]

    def resampled_to(self, grid: Grid, blur_mm: ArrayLike = 0.0) -> Volume:
        """On another grid of the same frame; beyond our own grid the border's value continues."""
        return Volume(resample(self.values[None], self.grid, grid, blur_mm)[0], grid)

    def reduced_to(self, grid: Grid) -> Volume:
        """On an even grid, smoothed where it would otherwise alias."""
        return self.resampled_to(grid, self._against_aliasing(grid))

    def coarsened(self, spacing_mm: ArrayLike, limits: tuple[float, float] | None = None) -> Volume:
        """Whole, with one spacing or one for each of (x, y, z). The values are first clamped to the `limits`."""
        grid = Grid.covering(self.grid.low, self.grid.high, spacing_mm, self.grid.frame)
        if limits is None:
            return self.reduced_to(grid)
        # A few slices at a time, so that no copy of the whole is made.
        planes, blur_mm = replace(grid, z=self.grid.z), self._against_aliasing(grid)
        flat, in_plane = (replace(each, z=np.zeros(1)) for each in (self.grid, grid))
        values = self.values.new_empty(planes.shape)
        for part, out in zip(self.values.split(SLICES), values.split(SLICES), strict=True):
            out.copy_(resample(part.clamp(*limits)[:, None], flat, in_plane, blur_mm * [1, 1, 0])[:, 0])
        return Volume(values, planes).resampled_to(grid, blur_mm * [0, 0, 1])

    def _against_aliasing(self, grid: Grid) -> np.ndarray:
        return 0.4 * np.sqrt(np.maximum(grid.spacing**2 - self.grid.spacing**2, 0))

    def __getitem__(self, window: Window) -> Volume:
        return Volume(self.values[window], self.grid[window])
