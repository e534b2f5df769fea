"""The solid that a stack of contours stands for.

Between two contours the outline is interpolated by their distance maps, and then moved in or out until its area
follows a cubic through the contours' areas. Distance maps alone would thin every convex or oblique shape.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.interpolate import CubicHermiteSpline
from scipy.optimize import brentq

from dicomnode.geometry import polygons
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.volume import Volume

CAP_MM = 0.002  # over this distance a flat end goes from inside to outside
PIXELS_FOR_THIN, PIXELS_FOR_LAYERS, MOST_PIXELS = 3e6, 12e6, 60e6  # over all contoured planes


@dataclass(frozen=True, eq=False)
class Plane:
    z: float
    polygons: tuple[np.ndarray, ...]  # each (n, 2), the first point not repeated


class Run(NamedTuple):
    """Contours on consecutive slices, between two ends half a slice further out."""

    bottom: float
    planes: list[Plane]
    top: float


class Solid(NamedTuple):
    depth: Volume
    volume_cc: float


Layers = list[tuple[float, np.ndarray]]  # each one's z and depths


@dataclass(frozen=True, eq=False)
class _Section:
    """Lengths are in pixels."""

    z: float
    covered: np.ndarray
    reach: float

    @cached_property
    def area(self) -> float:
        return float(self.covered.sum())

    @cached_property
    def depth(self) -> np.ndarray:
        """Grows slowly past `reach`, so that a hole or a branch with nothing like it nearby still has its say."""
        exact = polygons.depth(self.covered).clip(-1e4).astype(np.float32)
        return 0.9 * exact.clip(-self.reach, self.reach) + 0.1 * exact

    def split(self, other: _Section, near: float) -> _Split:
        pieces = _ending(self.covered > 1e-6, other.depth > -near)
        holes = _ending(self.covered < 1 - 1e-6, other.depth < near)
        if pieces is None and holes is None:
            return _Split(self, None, None)
        solid = 0 if pieces is None else self.covered * pieces
        void = 0 if holes is None else (1 - self.covered) * holes
        return _Split(
            replace(self, covered=self.covered - solid + void),
            *(replace(self, covered=part) if isinstance(part, np.ndarray) else None for part in (solid, void)),
        )


class _Split(NamedTuple):
    """What goes on into the next section, and the pieces and the holes that end before it."""

    rest: _Section
    pieces: _Section | None
    holes: _Section | None

    def put_back(self, depth: np.ndarray) -> np.ndarray:
        depth = np.minimum(depth, -self.holes.depth) if self.holes else depth
        return np.maximum(depth, self.pieces.depth) if self.pieces else depth


def _ending(regions: np.ndarray, going_on: np.ndarray) -> np.ndarray | None:
    """The connected regions that have no pixel in `going_on`."""
    labels, count = ndimage.label(regions, np.ones((3, 3)))
    ends = np.bincount(labels[going_on], minlength=count + 1) == 0
    ends[0] = False
    return ends[labels] if ends.any() else None


def solid_of(runs: Sequence[Run], slice_mm: float, frame: str) -> Solid:
    flat = _pixels([plane for run in runs for plane in run.planes], frame)
    pixel = float(flat.spacing[0])
    reach = max(2 * slice_mm / pixel, 2)
    outside = np.full(flat.shape[1:], -reach, np.float32)
    roomy = outside.size * sum(len(run.planes) for run in runs) < PIXELS_FOR_LAYERS
    layers: Layers = []
    volume = 0.0
    for run in runs:
        layers.append((run.bottom - CAP_MM, outside))
        for found, swept in _stretches(run, flat, reach, roomy):
            layers += found
            volume += swept
        layers.append((run.top + CAP_MM, outside))
    z = np.array([height for height, _ in layers])
    keep = np.r_[True, z[1:] > np.maximum.accumulate(z)[:-1] + CAP_MM / 2]  # two caps can meet
    values = np.stack([layer for (_, layer), kept in zip(layers, keep, strict=True) if kept])
    values.clip(-reach, reach, out=values)
    values *= pixel
    return Solid(Volume.from_numpy(values, Grid(flat.x, flat.y, z[keep], frame)), volume * pixel**2 / 1000)


def _pixels(planes: Sequence[Plane], frame: str) -> Grid:
    """About 110 across, and finer where the contours are thin or small for their box, as walls and seeds are."""
    outlines = [outline for plane in planes for outline in plane.polygons]
    corners = np.concatenate(outlines)
    low, high = np.r_[corners.min(0), 0], np.r_[corners.max(0), 0]
    box = float(np.prod((high - low)[:2]))
    perimeter = sum(np.hypot(*(outline - np.roll(outline, 1, axis=0)).T).sum() for outline in outlines)
    width = 2 * sum(polygons.area(plane.polygons) for plane in planes) / perimeter
    for_thin = max(width / 6, np.sqrt(box * len(planes) / PIXELS_FOR_THIN))
    pixel = max(np.clip(min(np.sqrt(box) / 110, for_thin), 0.1, 1.0), np.sqrt(box * len(planes) / MOST_PIXELS))
    pixel = max(pixel, (high - low).max() / 2000)
    return Grid.covering(low - 3 * pixel, high + 3 * pixel, pixel, frame)


def _stretches(run: Run, flat: Grid, reach: float, roomy: bool) -> Iterator[tuple[Layers, float]]:
    """Upward, the layers of each cap and of each step from one contour to the next, with its pixels times mm."""
    z, pixel = np.array([plane.z for plane in run.planes]), float(flat.spacing[0])
    areas = np.array([polygons.area(plane.polygons) for plane in run.planes]) / pixel**2
    slopes = _slopes(z, areas)
    sections = (_Section(p.z, polygons.coverage(p.polygons, flat.x, flat.y), reach) for p in run.planes)
    below = next(sections)
    layers, swept = _cap(below, run.bottom, areas[0], slopes[0])
    yield [*layers[::-1], (below.z, below.depth)], swept
    for k, above in enumerate(sections):
        cubic = CubicHermiteSpline(z[k : k + 2], areas[k : k + 2], slopes[k : k + 2])
        layers = _between(below, above, cubic, min((above.z - below.z) / pixel, reach), roomy)
        yield [*layers, (above.z, above.depth)], float(cubic.integrate(below.z, above.z))
        below = above
    yield _cap(below, run.top, areas[-1], slopes[-1])


def _slopes(z: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Of the parabola through each area and its neighbours, which is exact for ellipsoids and cones.

    They are limited as Fritsch and Carlson do, so that no area overshoots and a step in a prism bends nothing.
    """
    if len(z) < 3:
        return np.zeros(len(z))
    secants = np.diff(areas) / np.diff(z)
    before, after = np.r_[secants[1], secants], np.r_[secants, secants[-2]]
    limit = 3 * np.minimum(np.abs(before), np.abs(after)) * (before * after > 0)
    return (np.gradient(areas, z, edge_order=2) * np.sign(before)).clip(0, limit) * np.sign(before)


def _cap(section: _Section, end: float, area: float, slope: float) -> tuple[Layers, float]:
    """Outward from the last contour. It is flat, unless the contours were closing: then they go on doing so."""
    outward, length = np.sign(end - section.z), abs(end - section.z)
    closing = max(-slope * outward, 0.0)
    if closing * length < 1e-3 * area or not area:
        return [(end - outward * CAP_MM, section.depth)], area * length
    length = min(length, max(area / closing, 10 * CAP_MM))
    bounds = np.full_like(section.depth, -np.inf), section.depth
    layers = [
        (section.z + outward * along, _with_area(section.depth, section.area * (1 - closing * along / area), *bounds))
        for along in (0.6 * length, length - CAP_MM)
    ]
    return layers, length * max(area - closing * length / 2, 0)


def _between(below: _Section, above: _Section, area: CubicHermiteSpline, near: float, roomy: bool) -> Layers:
    """A piece or a hole with none `near` it on the next slice is joined to nothing there, and ends half way."""
    lower, upper = below.split(above, near), above.split(below, near)
    low, high, apart = lower.rest, upper.rest, any((*lower[1:], *upper[1:]))
    shared = float(np.minimum(low.covered, high.covered).sum())
    changed = shared < 0.45 * (low.area + high.area)
    # Where the two outlines agree, neither may move to make up for a change elsewhere. But a thin structure
    # that runs obliquely passes through space that is in neither.
    floor = np.minimum(low.depth, high.depth)
    ceiling = np.maximum(low.depth, high.depth) + (0 if shared > min(low.area, high.area) / 2 else near)
    layers = []
    for share in (0.12, 0.3, 0.5, 0.7, 0.88) if roomy and changed and not apart else (0.5,):
        z = below.z + share * (above.z - below.z)
        wanted = (low.area + high.area) / 2 if apart else float(area(z))
        layers.append((z, _with_area((1 - share) * low.depth + share * high.depth, wanted, floor, ceiling)))
    if not apart:
        return layers
    ((z, middle),) = layers
    return [(z - CAP_MM, lower.put_back(middle)), (z + CAP_MM, upper.put_back(middle))]


def _with_area(depth: np.ndarray, area: float, floor: np.ndarray, ceiling: np.ndarray) -> np.ndarray:
    """Raised or lowered, within bounds, until that many pixels are inside, counting shares on the outline."""
    free = (floor < 0.5) & (ceiling > -0.5)
    own, (least, most) = 0.5 + depth[free], ((0.5 + bound[free]).clip(0, 1) for bound in (floor, ceiling))
    wanted, span = area - np.count_nonzero(floor >= 0.5), float(np.abs(own).max(initial=0)) + 1

    def excess(level: float) -> float:
        return float(np.minimum(np.maximum(own - level, least), most).sum()) - wanted

    level = span if excess(span) >= 0 else -span if excess(-span) <= 0 else brentq(excess, -span, span, xtol=2e-3)
    return np.clip(depth - np.float32(level), floor, ceiling)
