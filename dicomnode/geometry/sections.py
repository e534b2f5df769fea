"""Planes through the patient, with rows and columns as a radiologist looks at them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from skimage import measure
from torch import Tensor

from dicomnode.geometry.grid import Grid
from dicomnode.geometry.volume import Volume

Plane = Literal["axial", "coronal", "sagittal"]
PLANES: tuple[Plane, ...] = get_args(Plane)
CUTS: dict[Plane, int] = {"axial": 2, "coronal": 1, "sagittal": 0}  # the axis that each is at right angles to
# The patient's side at the picture's left, right, top and bottom.
SIDES: dict[Plane, str] = {"axial": "RLAP", "coronal": "RLSI", "sagittal": "APSI"}


@dataclass(frozen=True, eq=False)
class Section:
    plane: Plane
    grid: Grid  # one voxel thick, with square pixels

    @classmethod
    def through(cls, plane: Plane, point: np.ndarray, box: Grid, step_mm: float) -> Section:
        axes = list(Grid.covering(box.low, box.high, step_mm, box.frame).axes)
        axes[CUTS[plane]] = np.array([point[CUTS[plane]]], float)
        return cls(plane, Grid(axes[0], axes[1], axes[2], box.frame))

    @property
    def across(self) -> np.ndarray:
        """Each column's coordinate."""
        return self.grid.y if self.plane == "sagittal" else self.grid.x

    @property
    def down(self) -> np.ndarray:
        """Each row's coordinate."""
        return self.grid.y if self.plane == "axial" else self.grid.z[::-1]

    @property
    def step_mm(self) -> float:
        return float(self.across[1] - self.across[0])

    @property
    def position_mm(self) -> float:
        return float(self.grid.low[CUTS[self.plane]])

    def points(self, device: torch.device | str = "cpu") -> Tensor:
        """Shaped (row, column, 3)."""
        points = self.grid.points(device).squeeze(2 - CUTS[self.plane])
        return (points if self.plane == "axial" else points.flip(0)).contiguous()

    def values(self, volume: Volume, outside: float = np.nan, at: Tensor | None = None) -> np.ndarray:
        """`at` has, for each pixel, the point to read in place of its own."""
        points = self.points() if at is None else at
        return volume.sample(points.to(volume.device), outside).cpu().numpy()


def outline(*images: np.ndarray, level: float = 0.0) -> np.ndarray:
    """Where they cross a level, as (column, row) points. A row of NaN ends each line."""
    crossed = (image for image in images if (image > level).any())
    lines = [line[:, ::-1] for image in crossed for line in measure.find_contours(image, level)]
    ended = (np.r_[line, np.full((1, 2), np.nan)] for line in lines)
    return np.concatenate([np.empty((0, 2)), *ended]).astype(np.float32)


def lines_of(points: np.ndarray) -> list[np.ndarray]:
    """Of an `outline`."""
    return [line[:-1] for line in np.split(points, np.flatnonzero(np.isnan(points[:, 0])) + 1)[:-1]]
