"""Trilinear interpolation as CPU kernels: at points, through a field, and back through one.

An image is (channel, voxel). A point's coordinates are `strides[1]` apart in a flat array, and points `strides[0]`.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32, uintp
from torch import Tensor

from dicomnode.geometry.compiled import Share, inlined, parallel, parts_of

BLOCK = 512  # points that are located together, which vectorises, and then read


class Axis(NamedTuple):
    first: float32
    per_mm: float32  # 0 if the voxels are uneven
    last_index: float32
    low_face: float32
    high_face: float32
    centres: np.ndarray


Axes = tuple[Axis, Axis, Axis]


def parts(points: int) -> int:
    return parts_of(points, BLOCK)


def flat(points: Tensor) -> tuple[Tensor, tuple[int, int]]:
    """(..., 3) points with their strides. Where each coordinate is one block, they are not copied."""
    if (blocks := points.movedim(-1, 0)).is_contiguous():
        return blocks.view(-1), (1, points.numel() // 3)
    return points.reshape(-1), (3, 1)


@inlined
def clamped(index: Any, last: Any) -> tuple[Any, Any]:
    """The voxel below, which has another above it if there are two, and the share of the way there. NaN is 0."""
    index = index if index > 0 else float32(0)
    index = index if index < last else last
    below = min(np.floor(index), max(last - float32(1), float32(0)))
    return np.int32(below), index - below


@inlined
def _searched(position: Any, centres: np.ndarray, below: int) -> tuple[Any, Any]:
    """Along an uneven axis. `below` is a guess."""
    if not centres[uintp(below)] <= position < centres[uintp(below + 1)]:
        below, span = 0, len(centres) - 1
        while span > 1:
            half = span >> 1
            below += half if centres[uintp(below + half)] <= position else 0
            span -= half
    start = centres[uintp(below)]
    return below, clamped((position - start) / (centres[uintp(below + 1)] - start), float32(1))[1]


@inlined
def locate(axes: Axes, positions: np.ndarray, count: int, voxels: np.ndarray) -> None:
    """The first of (3, BLOCK) positions become shares of their cells, and `voxels` their cells' first corners."""
    for p in range(count):
        voxels[p] = 0
    for k in (2, 1, 0):
        axis, along = axes[k], positions[k]
        size = np.int32(len(axis.centres))
        if axis.per_mm:
            for p in range(count):
                below, along[p] = clamped((along[p] - axis.first) * axis.per_mm, axis.last_index)
                voxels[p] = voxels[p] * size + below
        else:
            guess = 0
            for p in range(count):
                guess, along[p] = _searched(along[p], axis.centres, guess)
                voxels[p] = voxels[p] * size + guess


@inlined
def contain(axes: Axes, positions: np.ndarray, count: int, inside: np.ndarray) -> None:
    x, y, z = axes
    for p in range(count):
        u, v, w = positions[0, p], positions[1, p], positions[2, p]
        in_plane = (u >= x.low_face) & (u <= x.high_face) & (v >= y.low_face) & (v <= y.high_face)
        inside[p] = in_plane & (w >= z.low_face) & (w <= z.high_face)


@inlined
def steps_of(axes: Axes) -> tuple[Any, Any, Any]:
    """From a voxel to its neighbours. Along an axis of one voxel, that is its own."""
    width, height, depth = len(axes[0].centres), len(axes[1].centres), len(axes[2].centres)
    return uintp(width > 1), uintp(width * (height > 1)), uintp(width * height * (depth > 1))


@inlined
def read(image: np.ndarray, axes: Axes, shares: np.ndarray, voxels: np.ndarray, count: int, out: np.ndarray) -> None:
    """One channel, at what `locate` found."""
    right, down, up = steps_of(axes)
    for p in range(count):
        at, x, y, z = uintp(voxels[p]), shares[0, p], shares[1, p], shares[2, p]
        a, b, c, d = image[at], image[at + down], image[at + up], image[at + down + up]
        a, b = a + x * (image[at + right] - a), b + x * (image[at + down + right] - b)
        c, d = c + x * (image[at + up + right] - c), d + x * (image[at + down + up + right] - d)
        a, c = a + y * (b - a), c + y * (d - c)
        out[p] = a + z * (c - a)


@inlined
def _starts(share: Share) -> range:
    return range(share[0] * BLOCK, share[1] * BLOCK, share[2] * BLOCK)


@inlined
def _load(points: np.ndarray, strides: tuple[int, int], start: int, count: int, positions: np.ndarray) -> None:
    for k in range(3):
        for p in range(count):
            positions[k, p] = points[uintp((start + p) * strides[0] + k * strides[1])]


@inlined
def _mask(inside: np.ndarray, count: int, outside: Any, out: np.ndarray) -> None:
    for p in range(count):
        out[p] = out[p] if inside[p] else outside


@parallel
def contains(share: Share, axes: Axes, points: np.ndarray, strides: tuple[int, int], inside: np.ndarray) -> None:
    positions = np.empty((3, BLOCK), float32)
    for start in _starts(share):
        count = min(BLOCK, len(inside) - start)
        _load(points, strides, start, count, positions)
        contain(axes, positions, count, inside[start:])


@parallel
def sample(
    share: Share,
    image: np.ndarray,
    axes: Axes,
    points: np.ndarray,
    strides: tuple[int, int],
    bounded: bool,
    outside: float32,
    out: np.ndarray,
) -> None:
    """`out` is (channel, point). If `bounded`, points beyond the outermost voxels get `outside`."""
    positions, voxels, inside = np.empty((3, BLOCK), float32), np.empty(BLOCK, np.int32), np.empty(BLOCK, np.bool_)
    for start in _starts(share):
        count = min(BLOCK, out.shape[1] - start)
        _load(points, strides, start, count, positions)
        if bounded:
            contain(axes, positions, count, inside)
        locate(axes, positions, count, voxels)
        for channel in range(len(image)):
            read(image[channel], axes, positions, voxels, count, out[channel, start:])
            if bounded:
                _mask(inside, count, outside, out[channel, start:])


@parallel
def pull(
    share: Share,
    image: np.ndarray,
    axes: Axes,
    vectors: np.ndarray,
    cells: tuple[np.ndarray, np.ndarray, np.ndarray],
    shares: tuple[np.ndarray, np.ndarray, np.ndarray],
    centres: tuple[np.ndarray, np.ndarray, np.ndarray],
    bounded: bool,
    outside: float32,
    out: np.ndarray,
) -> None:
    """Planes of (channel, z, y, x) voxels, each read at its centre plus its vector.

    `cells` and `shares` place the centres among the nodes of the (3, z, y, x) vectors, along x, y and z.
    """
    positions, voxels, inside = np.empty((3, BLOCK), float32), np.empty(BLOCK, np.int32), np.empty(BLOCK, np.bool_)
    first, last, columns = cells[1][0], min(cells[1][-1] + 1, vectors.shape[2] - 1), out.shape[3]
    rows = np.empty((3, last - first + 1, columns), float32)
    for z in range(share[0], share[1], share[2]):
        below, above = cells[2][z], min(cells[2][z] + 1, vectors.shape[1] - 1)
        for k in range(3):
            for y in range(first, last + 1):
                _row(vectors[k, below, y], vectors[k, above, y], shares[2][z], cells[0], shares[0], rows[k, y - first])
        for y in range(out.shape[2]):
            before, after, s = cells[1][y] - first, min(cells[1][y] + 1, last) - first, shares[1][y]
            for start in range(0, columns, BLOCK):
                count, across = min(BLOCK, columns - start), centres[0][start:]
                for k in range(3):
                    near, far = rows[k, before, start:], rows[k, after, start:]
                    level = centres[1][y] if k == 1 else centres[2][z]
                    for p in range(count):
                        positions[k, p] = (level if k else across[p]) + (near[p] + s * (far[p] - near[p]))
                if bounded:
                    contain(axes, positions, count, inside)
                locate(axes, positions, count, voxels)
                for channel in range(len(image)):
                    read(image[channel], axes, positions, voxels, count, out[channel, z, y, start:])
                    if bounded:
                        _mask(inside, count, outside, out[channel, z, y, start:])


@inlined
def _row(lower: np.ndarray, upper: np.ndarray, t: Any, cells: np.ndarray, shares: np.ndarray, out: np.ndarray) -> None:
    for x in range(len(out)):
        left = uintp(cells[x])
        right = left + uintp(len(lower) > 1)
        a, b = lower[left] + t * (upper[left] - lower[left]), lower[right] + t * (upper[right] - lower[right])
        out[x] = a + shares[x] * (b - a)


MOST_STEPS = 200


@inlined
def damping(step: int) -> float32:
    return float32(1.0 if step < 4 else 0.5 if step < 30 else 0.2)


@parallel
def preimage(
    share: Share,
    vectors: np.ndarray,
    first: int,
    axes: Axes,
    points: np.ndarray,
    strides: tuple[int, int],
    tolerance_mm: float32,
    out: np.ndarray,
    missed_mm: np.ndarray,
) -> None:
    """As `inverse.nearest_preimage` has it. `out` is (3, point), and `missed_mm` is by block."""
    targets, positions, moves = (
        np.empty((3, BLOCK), float32),
        np.empty((3, BLOCK), float32),
        np.zeros((3, BLOCK), float32),
    )
    voxels, active = np.empty(BLOCK, np.int32), np.empty(BLOCK, np.uintp)
    for start in _starts(share):
        count = min(BLOCK, out.shape[1] - start)
        _load(points, strides, start, count, targets)
        _load(points, strides, start, count, positions)
        x, y, z = out[0, start:], out[1, start:], out[2, start:]
        for p in range(count):
            active[p], x[p], y[p], z[p] = p, targets[0, p], targets[1, p], targets[2, p]
        worst = float32(0)
        for step in range(-1, MOST_STEPS):
            locate(axes, positions, count, voxels)
            for k in range(len(vectors)):
                read(vectors[k], axes, positions, voxels, count, moves[first + k])
            left, rate, worst = 0, damping(step), float32(0)
            for n in range(count):
                p = active[n]
                a, b = x[p] - targets[0, p] + moves[0, n], y[p] - targets[1, p] + moves[1, n]
                c = z[p] - targets[2, p] + moves[2, n]
                error = max(abs(a), abs(b), abs(c))
                if error > tolerance_mm or step < 0:
                    x[p], y[p], z[p] = x[p] - rate * a, y[p] - rate * b, z[p] - rate * c
                if error > tolerance_mm:
                    active[left], positions[0, left], positions[1, left], positions[2, left] = p, x[p], y[p], z[p]
                    left, worst = left + 1, max(worst, error)
            if not (count := left):
                break
        missed_mm[start // BLOCK] = worst
