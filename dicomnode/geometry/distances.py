"""Exact Euclidean distances, by lower envelopes of parabolas (Felzenszwalb and Huttenlocher, 2012)."""

import numpy as np
from numpy import uintp
from numpy.typing import ArrayLike

from dicomnode.geometry.compiled import Share, inlined, parallel, parts_of

LINES = 16  # that lie side by side in memory, and so are one thread's


def distance_to(mask: np.ndarray, spacing: ArrayLike) -> np.ndarray:
    """Millimetres from each voxel of an even grid to the nearest voxel of the mask. `spacing` is (x, y, z)."""
    return _transform(mask, spacing, np.empty(0, np.int32))


def nearest_in(mask: np.ndarray, spacing: ArrayLike = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """That distance, and the flat index of that voxel. Of an empty mask: infinity, and the voxel's own."""
    nearest = np.arange(mask.size, dtype=np.int32)
    return _transform(mask, spacing, nearest), nearest.reshape(mask.shape)


def _transform(mask: np.ndarray, spacing: ArrayLike, nearest: np.ndarray) -> np.ndarray:
    squares = np.where(np.ascontiguousarray(mask), np.float32(0), np.float32(np.inf))
    for axis, step in enumerate(np.broadcast_to(np.asarray(spacing, float), 3)[::-1]):
        count, stride = mask.shape[axis], int(np.prod(mask.shape[axis + 1 :]))
        _spread(parts_of(mask.size // count, LINES), squares.reshape(-1), nearest, count, stride, float(step) ** 2)
    return np.sqrt(squares, out=squares)


@parallel
def _spread(share: Share, squares: np.ndarray, nearest: np.ndarray, count: int, stride: int, scale: np.float32) -> None:
    """Along one axis, in place."""
    line, keys, sites, found = np.empty(count), np.empty(count), np.empty(count, np.intp), np.empty(count, np.intp)
    owners = np.empty(count, np.int32)
    for part in range(share[0], share[1], share[2]):
        for number in range(part * LINES, min((part + 1) * LINES, len(squares) // count)):
            start = number // stride * stride * count + number % stride
            for k in range(count):
                line[k] = squares[uintp(start + k * stride)]
            if not lowest(line, 0, count, np.float64(scale), keys, sites, found):
                continue
            for k in range(count):
                squares[uintp(start + k * stride)] = line[uintp(found[k])] + scale * (k - found[k]) ** 2
            if len(nearest):
                for k in range(count):
                    owners[k] = nearest[uintp(start + found[k] * stride)]
                for k in range(count):
                    nearest[uintp(start + k * stride)] = owners[k]


@inlined
def lowest(
    heights: np.ndarray, first: int, end: int, scale: float, keys: np.ndarray, sites: np.ndarray, found: np.ndarray
) -> bool:
    """For each k of a range, the j with the least heights[j] + scale (k - j)^2. False if all are infinite."""
    top = -1
    for j in range(first, end):
        if heights[uintp(j)] < np.inf:
            key = heights[uintp(j)] + scale * j * j
            while top > 0:
                at, before = uintp(top), uintp(top - 1)
                if (key - keys[at]) * (sites[at] - sites[before]) > (keys[at] - keys[before]) * (j - sites[at]):
                    break
                top -= 1
            top += 1
            keys[uintp(top)], sites[uintp(top)] = key, j
    if top < 0:
        return False
    at = uintp(0)
    for k in range(first, end):
        after = at + uintp(1)
        while at < uintp(top) and keys[after] - keys[at] < 2 * scale * k * (sites[after] - sites[at]):
            at, after = after, after + uintp(1)
        found[uintp(k)] = sites[at]
    return True
