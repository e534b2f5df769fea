"""Breathing as a slide along z and then a swelling within the axial planes, neither of which can fold tissue.

Added together, the two would fold it where the slide is sheared. One after the other, their Jacobians multiply.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dicomnode.geometry.grid import Grid
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.motion.cycle import State

# The slide's Jacobian is at least 1 - 0.75, and the swelling's (1 - 0.4)^2 - 0.4^2.
MOST_SLIDE_STRAIN, MOST_SWELL_STRAIN = 0.75, 0.4


@dataclass(frozen=True, eq=False)
class Move:
    """From one state to another."""

    slide: DisplacementField
    swell: DisplacementField

    def __call__(self, points: Tensor) -> Tensor:
        return self.swell(self.slide(points))

    def forward(self) -> DisplacementField:
        return self.slide.then(self.swell)

    def backward(self, grid: Grid) -> DisplacementField:
        slid = self.swell.preimage(grid.points(self.slide.device))
        return DisplacementField.from_positions(self.slide.preimage(slid), grid, grid.frame)

    def jacobian(self) -> Volume:
        grid, step = self.slide.grid, float(self.slide.grid.spacing[0])
        (xx, yx), (xy, yy) = torch.gradient(self.swell.vectors[:2], spacing=step, dim=(3, 2))
        (zz,) = torch.gradient(self.slide.vectors[2], spacing=step, dim=0)
        return Volume((1 + zz) * Volume((1 + xx) * (1 + yy) - xy * yx, grid).sample(self.slide.positions()), grid)


@dataclass(frozen=True, eq=False)
class SlidingMotion:
    """The (3, z, y, x) displacement of a whole breath in and, where paths are not straight, of its first half."""

    grid: Grid
    device: torch.device
    whole: np.ndarray
    half: np.ndarray | None = None
    mobility: np.ndarray | None = None  # as `Continuation` gives it

    def between(self, start: State, end: State) -> Move:
        x, y, z = (self._along(k, end[k < 2]) - self._along(k, start[k < 2]) for k in range(3))
        step = float(self.grid.spacing[0])
        x, y = (limit_strain(limit_strain(v, 1, MOST_SWELL_STRAIN * step), 2, MOST_SWELL_STRAIN * step) for v in (x, y))
        z, still = limit_strain(z, 0, MOST_SLIDE_STRAIN * step), np.zeros_like(z)
        slide, swell = (torch.from_numpy(np.stack(v)).to(self.device) for v in ((still, still, z), (x, y, still)))
        return Move(*(DisplacementField(vectors, self.grid, self.grid.frame) for vectors in (slide, swell)))

    def _along(self, axis: int, state: float) -> np.ndarray:
        """A parabola through the three known positions, and a straight line beyond the breath's ends."""
        straight = np.float32(state) * self.whole[axis]
        if self.half is None or not 0 < state < 1:
            return np.asarray(straight)
        return np.asarray(straight + np.float32(4 * state * (1 - state)) * (self.half[axis] - self.whole[axis] / 2))


def limit_strain(values: np.ndarray, axis: int, most_per_voxel: float) -> np.ndarray:
    """Lessens a displacement until neighbours along the axis differ by no more than the limit.

    What is still stays still, and limits that held along other axes still hold.
    """
    if np.abs(np.diff(values, axis=axis)).max() <= most_per_voxel:
        return values
    lines = np.moveaxis(values, axis, 0)
    lines = _under(lines.clip(min=0), most_per_voxel) - _under((-lines).clip(min=0), most_per_voxel)
    # Where the sign changes, the step can still be twice the limit.
    return np.moveaxis((_under(lines, most_per_voxel) - _under(-lines, most_per_voxel)) / 2, 0, axis)


def _under(lines: np.ndarray, slope: float) -> np.ndarray:
    """The highest values that are nowhere above these, and nowhere steeper along the first axis."""
    found = lines.copy()
    for ordered in (found, found[::-1]):
        for k in range(1, len(ordered)):
            np.minimum(ordered[k], ordered[k - 1] + slope, out=ordered[k])
    return found
