"""Breathing as a slide along z and then a swelling within the axial planes, neither of which can fold tissue.

Added together, the two would fold it where the slide is sheared. One after the other, their Jacobians multiply.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dicomnode.geometry import inverse
from dicomnode.geometry.compiled import Share, compiles, parallel
from dicomnode.geometry.grid import EVERYWHERE, Grid
from dicomnode.geometry.sampling import derivative, sample
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.trilinear import clamped
from dicomnode.geometry.volume import Volume
from dicomnode.motion.cycle import State

# The slide's Jacobian is at least 1 - 0.75, and the swelling's (1 - 0.4)^2 - 0.4^2.
MOST_SLIDE_STRAIN, MOST_SWELL_STRAIN = 0.75, 0.4
# For x, y and z: its limit, and along which axes of the arrays.
STRAINS, ALONG = np.array([MOST_SWELL_STRAIN, MOST_SWELL_STRAIN, MOST_SLIDE_STRAIN]), ((1, 2), (1, 2), (0,))


@dataclass(frozen=True, eq=False)
class Move:
    """From one state to another."""

    vectors: Tensor  # (3, z, y, x): the swelling along x and y, and the slide
    grid: Grid

    def __call__(self, points: Tensor) -> Tensor:
        moved = points.clone()
        moved[..., 2:] += sample(self.vectors[2:], self.grid, moved)
        moved[..., :2] += sample(self.vectors[:2], self.grid, moved)
        return moved

    def forward(self) -> DisplacementField:
        whole = self.vectors.new_empty(self.vectors.shape)
        whole[2] = self.vectors[2]
        self._after_the_slide(self.vectors[:2], whole[:2])
        return DisplacementField(whole, self.grid, self.grid.frame)

    def backward(self, grid: Grid) -> DisplacementField:
        points = inverse.preimage(self.vectors[:2], self.grid, grid.points(self.vectors.device))
        points = inverse.preimage(self.vectors[2:], self.grid, points, 2)
        return DisplacementField.from_positions(points, grid, grid.frame)

    def jacobian(self) -> Volume:
        (xx, xy), (yx, yy) = ([derivative(v[None], self.grid, k) for k in (0, 1)] for v in self.vectors[:2])
        swelling = xx.add_(1).mul_(yy.add_(1)).addcmul_(xy, yx, value=-1)
        self._after_the_slide(swelling, xy)
        return Volume(derivative(self.vectors[2:], self.grid, 2).add_(1).mul_(xy)[0], self.grid)

    def _after_the_slide(self, values: Tensor, out: Tensor) -> None:
        """(channel, z, y, x) values where it takes each node, which is on that node's own line along z."""
        slide, step, last = self.vectors[2], float(self.grid.spacing[2]), len(self.grid.z) - 1
        if compiles(values):
            _slid(last + 1, values.flatten(2), slide.flatten(1), step, out.flatten(2))
            return
        index = (slide / step + torch.arange(last + 1, device=slide.device)[:, None, None]).clamp_(0, last)
        below, above = (values.gather(1, end.long().expand_as(values)) for end in (index.floor(), index.ceil()))
        torch.lerp(below, above, index.frac(), out=out)


@parallel
def _slid(share: Share, values: np.ndarray, slide: np.ndarray, step: np.float32, out: np.ndarray) -> None:
    last = len(slide) - 1
    for z in range(share[0], share[1], share[2]):
        for place in range(slide.shape[1]):
            below, t = clamped(np.float32(z) + slide[z, place] / step, np.float32(last))
            for channel in range(len(values)):
                lower, upper = (
                    values[channel, np.uintp(below), place],
                    values[channel, np.uintp(min(below + 1, last)), place],
                )
                out[channel, z, place] = lower + t * (upper - lower)


@dataclass(frozen=True, eq=False)
class SlidingMotion:
    """The (3, z, y, x) displacement of a whole breath in and, where paths are not straight, of its first half."""

    grid: Grid
    device: torch.device
    whole: np.ndarray
    half: np.ndarray | None = None
    mobility: np.ndarray | None = None  # as `Continuation` gives it

    def between(self, start: State, end: State, near: Grid | None = None) -> Move:
        """A parabola through the three known positions, and a straight line beyond the breath's ends.

        If it is needed only `near` some voxels, at its start or at its end, the move may have no other nodes.
        """
        before, after = (
            np.array([[s, 4 * s * (1 - s) * (0 < s < 1)] for s in (t.wall, t.wall, t.diaphragm)]) for t in (start, end)
        )
        factors, step = (after - before)[:, : len(self._terms)], float(self.grid.spacing[0])
        reach, steepest = ((np.abs(factors) * bound).sum(1) for bound in self._bounds)
        strained = steepest > step * STRAINS
        # A limit lessens the displacement only so far from where it is exceeded.
        spread = 3 * strained * reach / STRAINS
        room = reach + 2 * step + [spread[:2].max(), spread[:2].max(), spread[2]]
        window = (near and self.grid.window(near.low - room, near.high + room)) or EVERYWHERE
        vectors = torch.empty(3, *self.grid[window].shape, device=self.device)
        for k, out in enumerate(vectors):
            torch.mul(self._terms[0][k][window], factors[k, 0], out=out)
            for term, factor in zip(self._terms[1:], factors[k, 1:], strict=True):
                out.add_(term[k][window], alpha=factor)
            for axis in ALONG[k] if strained[k] else ():
                out.copy_(torch.from_numpy(limit_strain(out.cpu().numpy(), axis, float(STRAINS[k]) * step)))
        return Move(vectors, self.grid[window])

    def nodes_around(self, low: np.ndarray, high: np.ndarray) -> Grid:
        """A box's, with those from which any breath can bring tissue into it."""
        room = 2 * self._bounds[0].sum(1) + 3 * self.grid.spacing
        return self.grid[self.grid.window(low - room, high + room) or EVERYWHERE]

    @cached_property
    def _terms(self) -> list[Tensor]:
        """The whole breath and, if its paths bend, by how much at their middle."""
        bends = [] if self.half is None else [self.half - self.whole / 2]
        return [torch.from_numpy(np.asarray(term, np.float32)).to(self.device) for term in (self.whole, *bends)]

    @cached_property
    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Of each component of each term: its largest size, and its largest step along an axis that has a limit."""

        def largest(values: Tensor) -> float:
            return max(abs(float(end)) for end in values.aminmax())

        sizes = [[largest(term[k]) for term in self._terms] for k in range(3)]
        steps = [[max(largest(term[k].diff(dim=axis)) for axis in ALONG[k]) for term in self._terms] for k in range(3)]
        return np.array(sizes), np.array(steps)


def limit_strain(values: np.ndarray, axis: int, most_per_voxel: float) -> np.ndarray:
    """Lessens a displacement until neighbours along the axis differ by no more than the limit.

    What is still stays still, and limits that held along other axes still hold.
    """
    steps = np.diff(values, axis=axis)
    steep = (np.abs(steps, out=steps) > most_per_voxel).any(axis)
    if not steep.any():
        return values
    found = values.copy()
    lines = np.moveaxis(values, axis, 0)[:, steep]
    lines = _under(lines.clip(min=0), most_per_voxel) - _under((-lines).clip(min=0), most_per_voxel)
    # Where the sign changes, the step can still be twice the limit.
    np.moveaxis(found, axis, 0)[:, steep] = (_under(lines, most_per_voxel) - _under(-lines, most_per_voxel)) / 2
    return found


def _under(lines: np.ndarray, slope: float) -> np.ndarray:
    """The highest values that are nowhere above these, and nowhere steeper along the first axis."""
    found = lines.copy()
    for ordered in (found, found[::-1]):
        for k in range(1, len(ordered)):
            np.minimum(ordered[k], ordered[k - 1] + slope, out=ordered[k])
    return found
