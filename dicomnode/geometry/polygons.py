"""Closed polygons in one plane, to and from pixels. Nested polygons alternate solid and hole."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from skimage import measure

from dicomnode.errors import Refusal
from dicomnode.geometry.grid import cell_edges

SCANLINES = 4  # for each row of pixels; along a scanline the coverage is exact
MOST_STRIPS = 4000
MOST_CROSSINGS = 2_000_000  # in one plane: 250 for each scanline of the largest ROI


def _crossings(polygons: Sequence[np.ndarray], lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The scanline and the x of each crossing, in order: they enter and leave in turn."""
    start = np.concatenate(polygons)
    end = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons])

    # An edge owns the scanlines from its lower end up to but not including its upper end, so every
    # scanline is crossed an even number of times.
    first, last = np.sort(np.searchsorted(lines, [start[:, 1], end[:, 1]]), axis=0)
    counts = last - first
    if counts.sum() > MOST_CROSSINGS:
        raise Refusal("An ROI's contours zigzag across it far more often than any outline does. Leave that ROI out.")
    edge = np.repeat(np.arange(len(start)), counts)
    line = first[edge] + np.arange(len(edge)) - np.repeat(np.cumsum(counts) - counts, counts)
    a, b = start[edge], end[edge]
    crossing = a[:, 0] + (lines[line] - a[:, 1]) / (b[:, 1] - a[:, 1]) * (b[:, 0] - a[:, 0])
    order = np.lexsort((crossing, line))
    return line[order], crossing[order]


def area(polygons: Sequence[np.ndarray]) -> float:
    """By the even-odd rule. Between the heights of two vertices the width is linear, unless edges cross."""
    corners = np.unique(np.concatenate(polygons)[:, 1])
    few = len(corners) <= MOST_STRIPS
    heights = np.union1d(np.linspace(corners[0], corners[-1], 50 if few else MOST_STRIPS), corners if few else [])
    line, x = _crossings(polygons, (heights[1:] + heights[:-1]) / 2)
    return float((x[1::2] - x[::2]) @ np.diff(heights)[line[::2]])


def coverage(polygons: Sequence[np.ndarray], x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The share of each pixel that lies inside, shaped (y, x), by the even-odd rule."""
    rows = cell_edges(y)
    lines = (rows[:-1, None] + np.diff(rows)[:, None] * (np.arange(SCANLINES) + 0.5) / SCANLINES).ravel()
    line, crossing = _crossings(polygons, lines)
    column = np.interp(crossing, cell_edges(x), np.arange(len(x) + 1))
    entering = np.resize([1.0, -1.0], len(line)) / SCANLINES
    whole, part = np.divmod(column, 1)
    width = len(x) + 2
    cell = line // SCANLINES * width + whole.astype(int)
    steps = np.bincount(np.r_[cell, cell + 1], np.r_[entering * (1 - part), entering * part], len(y) * width)
    return steps.reshape(len(y), width).cumsum(1)[:, :-2].clip(0, 1)


def depth(covered: np.ndarray) -> np.ndarray:
    """Distance to the outline in pixels, positive inside, from the coverage of square pixels."""
    inside = covered >= 0.5
    if not inside.any():
        return np.where(covered > 1e-6, covered - 0.5, -np.inf)
    whole = np.where(
        inside, ndimage.distance_transform_edt(inside) - 0.5, 0.5 - ndimage.distance_transform_edt(~inside)
    )
    return np.where(np.abs(covered - 0.5) < 0.5 - 1e-6, covered - 0.5, whole)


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
