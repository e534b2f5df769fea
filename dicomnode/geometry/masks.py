"""Morphology of (z, y, x) masks, as scipy's but by whole shifted arrays, which is many times as quick.

An element is a voxel with its two neighbours along each of some axes. Nothing beyond a mask's faces is set.
"""

import numpy as np
from scipy import ndimage

SOLID, AXIAL = (0, 1, 2), (1, 2)
Axes = tuple[int, ...]


def grown(mask: np.ndarray, rounds: int = 1, axes: Axes = SOLID, within: np.ndarray | None = None) -> np.ndarray:
    for _ in range(rounds):
        wider = mask.copy()
        for axis in axes:
            to, of = np.moveaxis(wider, axis, 0), np.moveaxis(mask, axis, 0)
            to[1:] |= of[:-1]
            to[:-1] |= of[1:]
        mask = wider if within is None else mask | (wider & within)
    return mask


def shrunk(mask: np.ndarray, rounds: int = 1, axes: Axes = SOLID) -> np.ndarray:
    mask = ~grown(~mask, rounds, axes)
    for axis in axes:
        ends = np.moveaxis(mask, axis, 0)
        ends[:rounds] = ends[-rounds:] = False
    return mask


def opened(mask: np.ndarray, rounds: int = 1, axes: Axes = SOLID) -> np.ndarray:
    return grown(shrunk(mask, rounds, axes), rounds, axes)


def closed(mask: np.ndarray, rounds: int = 1, axes: Axes = SOLID) -> np.ndarray:
    return shrunk(grown(mask, rounds, axes), rounds, axes)


def shrunk_by_squares(mask: np.ndarray, rounds: int = 1) -> np.ndarray:
    """By 3 x 3 in the axial plane."""
    return shrunk(shrunk(mask, rounds, (1,)), rounds, (2,))


def opened_by_squares(mask: np.ndarray, rounds: int = 1) -> np.ndarray:
    return grown(grown(shrunk_by_squares(mask, rounds), rounds, (1,)), rounds, (2,))


def fill_slices(mask: np.ndarray) -> np.ndarray:
    """Without the holes in each axial plane."""
    filled = mask.copy()
    for plane in filled:
        y, x = plane.any(1), plane.any(0)
        if y.any():
            box = plane[y.argmax() : len(y) - y[::-1].argmax(), x.argmax() : len(x) - x[::-1].argmax()]
            gaps = np.ones((box.shape[0] + 2, box.shape[1] + 2), bool)
            gaps[1:-1, 1:-1] = ~box
            box[:] = ndimage.label(gaps, _CROSS)[0][1:-1, 1:-1] != 1
    return filled


def component_sizes(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The labels of a mask's connected parts, and the voxels in each (none in label 0)."""
    labels, _ = ndimage.label(mask)
    return labels, np.bincount(labels[mask], minlength=1)


_CROSS = ndimage.generate_binary_structure(2, 1)
