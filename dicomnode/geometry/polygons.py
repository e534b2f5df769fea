"""Closed polygons in one plane, to and from pixels. Nested polygons alternate solid and hole."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from skimage import measure

from dicomnode.errors import Refusal
from dicomnode.geometry.compiled import inlined, serial
from dicomnode.geometry.grid import cell_edges

SCANLINES = 4  # for each row of pixels; along a scanline the coverage is exact
MOST_STRIPS = 4000
MOST_CROSSINGS = 2_000_000  # in one plane: 250 for each scanline of the largest ROI


def _crossings(polygons: Sequence[np.ndarray], lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each scanline's crossings begin, and their x in order: they enter and leave in turn."""
    corners, ends = np.concatenate(polygons, dtype=float), np.array([*accumulate(map(len, polygons))])
    starts, crossings = _cross(np.ascontiguousarray(corners), ends, lines, MOST_CROSSINGS)
    if starts[-1] > MOST_CROSSINGS:
        raise Refusal("An ROI's contours zigzag across it far more often than any outline does. Leave that ROI out.")
    return starts, crossings


@serial
def _cross(corners: np.ndarray, ends: np.ndarray, lines: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    # An edge owns the scanlines from its lower end up to but not including its upper end, so every
    # scanline is crossed an even number of times.
    above, after = np.empty(len(corners), np.intp), np.empty(len(corners), np.intp)
    first = 0
    for end in ends:
        for k in range(first, end):
            above[k], after[k] = _count_below(lines, corners[k, 1]), k + 1 if k + 1 < end else first
        first = end
    starts = np.zeros(len(lines) + 2, np.intp)
    for k in range(len(corners)):
        starts[min(above[k], above[after[k]]) + 1] += 1
        starts[max(above[k], above[after[k]]) + 1] -= 1
    edges = 0
    for line in range(1, len(starts)):
        edges += starts[line]
        starts[line] = starts[line - 1] + edges
    crossings, filled = np.empty(starts[-1] if starts[-1] <= most else 0), starts.copy()
    if not len(crossings):
        return starts, crossings
    for k in range(len(corners)):
        a, b = corners[k], corners[after[k]]
        for line in range(min(above[k], above[after[k]]), max(above[k], above[after[k]])):
            crossings[filled[line]] = a[0] + (lines[line] - a[1]) / (b[1] - a[1]) * (b[0] - a[0])
            filled[line] += 1
    for line in range(len(lines)):
        _sort(crossings[starts[line] : starts[line + 1]])
    return starts, crossings


@inlined
def _count_below(ascending: np.ndarray, value: float) -> int:
    count, span = 0, len(ascending)
    while span > 1:
        half = span >> 1
        count += half if ascending[count + half - 1] < value else 0
        span -= half
    return count + (span > 0 and ascending[count] < value)


@inlined
def _sort(values: np.ndarray) -> None:
    """Shell's. Most scanlines have two crossings, for which numba's own sort is slow."""
    gap = len(values)
    while gap > 1:
        gap = max(gap * 5 // 11, 1)
        for k in range(gap, len(values)):
            value, to = values[k], k
            while to >= gap and values[to - gap] > value:
                values[to] = values[to - gap]
                to -= gap
            values[to] = value


def area(polygons: Sequence[np.ndarray]) -> float:
    """By the even-odd rule. Between the heights of two vertices the width is linear, unless edges cross."""
    corners = np.unique(np.concatenate(polygons)[:, 1])
    few = len(corners) <= MOST_STRIPS
    heights = corners[0] + (corners[-1] - corners[0]) / (count := 49 if few else MOST_STRIPS - 1) * np.arange(count + 1)
    heights = np.sort(np.concatenate([heights, corners])) if few else heights
    starts, x = _crossings(polygons, (heights[1:] + heights[:-1]) / 2)
    return float((x[1::2] - x[::2]) @ np.repeat(heights[1:] - heights[:-1], (starts[1:-1] - starts[:-2]) // 2))


class Raster:
    """Pixels with these centres."""

    def __init__(self, x: np.ndarray, y: np.ndarray) -> None:
        rows, self._columns = cell_edges(y), cell_edges(x)
        self._lines = (rows[:-1, None] + np.diff(rows)[:, None] * (np.arange(SCANLINES) + 0.5) / SCANLINES).ravel()

    def coverage(self, polygons: Sequence[np.ndarray]) -> np.ndarray:
        """The share of each pixel that lies inside, shaped (y, x), by the even-odd rule."""
        covered = np.zeros((len(self._lines) // SCANLINES, len(self._columns) - 1), np.float32)
        _cover(*_crossings(polygons, self._lines), self._columns, covered)
        return covered


@serial
def _cover(starts: np.ndarray, crossings: np.ndarray, edges: np.ndarray, covered: np.ndarray) -> None:
    width = covered.shape[1]
    steps = np.zeros(width + 2)
    for row in range(len(covered)):
        first, last = width, 0
        for k in range(starts[SCANLINES * row], starts[SCANLINES * (row + 1)]):
            column = min(max(_count_below(edges, crossings[k]) - 1, 0), width - 1)
            part = min(max((crossings[k] - edges[column]) / (edges[column + 1] - edges[column]), 0.0), 1.0)
            entering = (1 - 2 * (k & 1)) / SCANLINES
            steps[column] += entering * (1 - part)
            steps[column + 1] += entering * part
            first, last = min(first, column), max(last, column + 1)
        total = 0.0
        for column in range(first, min(last, width)):
            total += steps[column]
            covered[row, column], steps[column] = min(max(total, 0.0), 1.0), 0.0
        steps[last] = 0.0


def outlines(values: np.ndarray, x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    """Polygons around where a (y, x) image is positive, closed along the image's border."""
    positive = values > 0
    if not positive.any():
        return []
    rows, columns = (np.flatnonzero(positive.any(axis))[[0, -1]] for axis in (1, 0))
    padded = np.pad(values, 1, mode="edge")
    for border in (np.s_[[0, -1], :], np.s_[:, [0, -1]]):
        padded[border] = -np.abs(padded[border])
    crop = padded[rows[0] : rows[1] + 3, columns[0] : columns[1] + 3]
    xs, ys = (np.r_[2 * cell_edges(c)[0] - c[0], c, 2 * cell_edges(c)[-1] - c[-1]] for c in (x, y))
    polygons = []
    for path in measure.find_contours(crop, 0.0, fully_connected="high"):
        row, column = (path[:-1] + np.array([rows[0], columns[0]])).T
        if len(row) >= 3:
            across, down = np.interp(column, np.arange(len(xs)), xs), np.interp(row, np.arange(len(ys)), ys)
            polygons.append(np.column_stack([across, down]))
    return polygons
