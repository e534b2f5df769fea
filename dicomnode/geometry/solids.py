"""The solid that a stack of contours stands for.

Between two contours the outline is interpolated by their distance maps, and then moved in or out until its area
follows a cubic through the contours' areas. Distance maps alone would thin every convex or oblique shape.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from dicomnode.geometry import polygons
from dicomnode.geometry.depth_maps import depth_of, ending, with_area
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.threads import remembered
from dicomnode.geometry.volume import Volume

CAP_MM = 0.002  # over this distance a flat end goes from inside to outside
PIXELS_FOR_THIN, PIXELS_FOR_LAYERS, MOST_PIXELS = 3e6, 12e6, 60e6  # over all contoured planes


@dataclass(frozen=True, eq=False)
class Plane:
    z: float
    polygons: tuple[np.ndarray, ...]  # each (n, 2), the first point not repeated

    @remembered
    def area(self) -> float:
        return polygons.area(self.polygons)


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

    @remembered
    def area(self) -> float:
        return float(self.covered.sum())

    @remembered
    def depth(self) -> np.ndarray:
        """Grows slowly past `reach`, so that a hole or a branch with nothing like it nearby still has its say."""
        return depth_of(self.covered, float(self.reach))

    def split(self, other: _Section, near: float) -> _Split:
        pieces = ending(self.covered > 1e-6, other.depth > -near)
        holes = ending(self.covered < 1 - 1e-6, other.depth < near)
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
    values = np.empty((keep.sum(), *outside.shape), np.float32)
    for plane, (_, layer) in zip(values, compress(layers, keep), strict=True):
        np.multiply(layer.clip(-reach, reach, out=plane), pixel, out=plane)
    return Solid(Volume.from_numpy(values, Grid(flat.x, flat.y, z[keep], frame)), volume * pixel**2 / 1000)


def _pixels(planes: Sequence[Plane], frame: str) -> Grid:
    """About 110 across, and finer where the contours are thin or small for their box, as walls and seeds are."""
    outlines = [outline for plane in planes for outline in plane.polygons]
    corners = np.concatenate(outlines)
    low, high = np.r_[corners.min(0), 0], np.r_[corners.max(0), 0]
    box = float(np.prod((high - low)[:2]))
    perimeter = np.hypot(*(corners - np.concatenate([part for o in outlines for part in (o[-1:], o[:-1])])).T).sum()
    width = 2 * sum(plane.area for plane in planes) / perimeter
    for_thin = max(width / 6, np.sqrt(box * len(planes) / PIXELS_FOR_THIN))
    pixel = max(np.clip(min(np.sqrt(box) / 110, for_thin), 0.1, 1.0), np.sqrt(box * len(planes) / MOST_PIXELS))
    pixel = max(pixel, (high - low).max() / 2000)
    return Grid.covering(low - 3 * pixel, high + 3 * pixel, pixel, frame)


def _stretches(run: Run, flat: Grid, reach: float, roomy: bool) -> Iterator[tuple[Layers, float]]:
    """Upward, the layers of each cap and of each step from one contour to the next, with its pixels times mm."""
    z, pixel = np.array([plane.z for plane in run.planes]), float(flat.spacing[0])
    areas = np.array([plane.area for plane in run.planes]) / pixel**2
    slopes, raster = _slopes(z, areas), polygons.Raster(flat.x, flat.y)
    sections = (_Section(p.z, raster.coverage(p.polygons), reach) for p in run.planes)
    below = next(sections)
    layers, swept = _cap(below, run.bottom, areas[0], slopes[0])
    yield [*layers[::-1], (below.z, below.depth)], swept
    for k, above in enumerate(sections):
        step = above.z - below.z
        cubic = _Cubic(*areas[k : k + 2].tolist(), *(step * slopes[k : k + 2]).tolist())
        layers = _between(below, above, cubic.at, min(step / pixel, reach), roomy)
        yield [*layers, (above.z, above.depth)], step * cubic.mean
        below = above
    yield _cap(below, run.top, areas[-1], slopes[-1])


class _Cubic(NamedTuple):
    """Hermite's, from 0 to 1."""

    start: float
    end: float
    start_slope: float
    end_slope: float

    def at(self, t: float) -> float:
        straight = self.end - self.start
        return self.start + t * (
            straight + (1 - t) * ((1 - t) * (self.start_slope - straight) - t * (self.end_slope - straight))
        )

    @property
    def mean(self) -> float:
        return (self.start + self.end) / 2 + (self.start_slope - self.end_slope) / 12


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
        (section.z + outward * along, with_area(section.depth, section.area * (1 - closing * along / area), *bounds))
        for along in (0.6 * length, length - CAP_MM)
    ]
    return layers, length * max(area - closing * length / 2, 0)


def _between(below: _Section, above: _Section, area: Callable[[float], float], near: float, roomy: bool) -> Layers:
    """A piece or a hole with none `near` it on the next slice is joined to nothing there, and ends half way."""
    lower, upper = below.split(above, near), above.split(below, near)
    low, high, apart = lower.rest, upper.rest, any((*lower[1:], *upper[1:]))
    shared = float(np.minimum(low.covered, high.covered).sum())
    changed = shared < 0.45 * (low.area + high.area)
    # Where the two outlines agree, neither may move to make up for a change elsewhere. But a thin structure
    # that runs obliquely passes through space that is in neither.
    floor = np.minimum(low.depth, high.depth)
    ceiling = np.maximum(low.depth, high.depth) + np.float32(0 if shared > min(low.area, high.area) / 2 else near)
    layers = []
    for share in (0.12, 0.3, 0.5, 0.7, 0.88) if roomy and changed and not apart else (0.5,):
        z = below.z + share * (above.z - below.z)
        wanted = (low.area + high.area) / 2 if apart else area(share)
        layers.append((z, with_area((1 - share) * low.depth + share * high.depth, wanted, floor, ceiling)))
    if not apart:
        return layers
    ((z, middle),) = layers
    return [(z - CAP_MM, lower.put_back(middle)), (z + CAP_MM, upper.put_back(middle))]
