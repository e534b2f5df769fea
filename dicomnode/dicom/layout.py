"""How a stack of axial frames was stored, and the way between that and our (z, y, x) arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dicomnode.geometry.grid import Grid


@dataclass(frozen=True)
class Layout:
    """The in-plane part of an axial image's geometry, as DICOM gives it."""

    corner: Sequence[float]  # ImagePositionPatient
    orientation: Sequence[float]  # along a row, then down a column
    spacing: Sequence[float]  # between rows, then between columns
    size: Sequence[int]  # rows, columns

    @property
    def _transposed(self) -> bool:
        return abs(self.orientation[1]) > 0.5

    @property
    def _signs(self) -> tuple[int, int]:
        """Whether the patient coordinate rises (1) or falls (-1) with the row and the column number."""
        return round(sum(self.orientation[3:5])), round(sum(self.orientation[:2]))

    def grid(self, z: np.ndarray, frame: str) -> Grid:
        starts = self.corner[:2] if self._transposed else self.corner[1::-1]
        down, across = (
            np.sort(start + sign * step * np.arange(count))
            for start, sign, step, count in zip(starts, self._signs, self.spacing, self.size, strict=True)
        )
        return Grid(down, across, z, frame) if self._transposed else Grid(across, down, z, frame)

    def to_patient(self, frames: np.ndarray) -> np.ndarray:
        upright = frames[..., :: self._signs[0], :: self._signs[1]]
        return upright.swapaxes(-1, -2) if self._transposed else upright

    def to_stored(self, values: np.ndarray) -> np.ndarray:
        upright = values.swapaxes(-1, -2) if self._transposed else values
        return upright[..., :: self._signs[0], :: self._signs[1]]
