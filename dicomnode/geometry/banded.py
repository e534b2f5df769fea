"""Matrices whose rows each have a short run of weights, applied along an axis as CPU kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import torch
from numpy import uintp
from torch import Tensor

from dicomnode.geometry.compiled import Share, compiles, inlined, parallel, parts_of
from dicomnode.geometry.lanes import of_width, store
from dicomnode.geometry.scatter import put

WIDE, TILE = 64, 1024  # values along a row that stay in the registers, and in the cache
ROWS = 64  # for each part of a kernel along x
load, every = of_width(WIDE)
# A kernel takes as long for each weight as a matrix product for this many columns: along x, y and z.
SLOWER = 40, 3, 3


@dataclass(frozen=True, eq=False)
class Band:
    starts: np.ndarray
    weights: np.ndarray  # (row, tap)
    columns: int
    used: slice  # of the matrix that it was made from; `starts` and `columns` count from there

    @classmethod
    def of(cls, matrix: np.ndarray, cropped: bool = False) -> Band:
        """If `cropped`, without the columns of zeros at either end."""
        set_columns = np.flatnonzero(matrix.any(0))
        used = slice(int(set_columns[0]), int(set_columns[-1]) + 1) if cropped else slice(0, matrix.shape[1])
        matrix = matrix[:, used]
        given, columns = matrix != 0, matrix.shape[1]
        first, end = given.argmax(1), columns - given[:, ::-1].argmax(1)
        taps = int(((end - first) * given.any(1)).max(initial=1))
        starts = first.clip(max=columns - taps)
        weights = np.take_along_axis(matrix, starts[:, None] + np.arange(taps), 1)
        return cls(starts, np.ascontiguousarray(weights, np.float32), columns, used)

    @cached_property
    def matrix(self) -> Tensor:
        dense = np.zeros((len(self.starts), self.columns), np.float32)
        np.put_along_axis(dense, self.starts[:, None] + np.arange(self.weights.shape[1]), self.weights, 1)
        return torch.from_numpy(dense)

    @cached_property
    def transposed(self) -> Band:
        return Band.of(self.matrix.numpy().T)

    @cached_property
    def is_identity(self) -> bool:
        return np.array_equal(self.starts, np.arange(self.columns)) and bool((self.weights == 1).all())

    @cached_property
    def _on(self) -> Callable[[torch.device, torch.dtype], Tensor]:
        """The matrix, which goes to a GPU only once."""
        return cache(self.matrix.to)

    def cost(self, axis: int) -> float:
        """For each value that it gives, in columns of a matrix product. Writing the value costs some too."""
        return 0 if self.is_identity else 25 + min(self.columns, self.weights.shape[1] * SLOWER[axis])

    def __call__(self, values: Tensor, axis: int) -> Tensor:
        """(channel, z, y, x) values along x (0), y (1) or z (2)."""
        if values.ndim != 4 or values.shape[3 - axis] != self.columns:
            raise ValueError(f"values of shape {tuple(values.shape)} for {self.columns} along {'xyz'[axis]}")
        length = int(np.prod(values.shape[4 - axis :]))
        is_quicker = self.weights.shape[1] * SLOWER[axis] < self.columns and (length >= WIDE or not axis)
        if compiles(values) and is_quicker:
            out = values.new_empty(*values.shape[: 3 - axis], len(self.starts), *values.shape[4 - axis :])
            if axis:
                given, found = values.reshape(-1, self.columns, length), out.view(-1, len(self.starts), length)
                _across(len(given) * max(length // TILE, 1), given, self.starts, self.weights, found)
            else:
                given, found = values.reshape(-1, self.columns), out.view(-1, len(self.starts))
                _along(parts_of(len(given), ROWS), given, self.starts, self.weights, found)
            return out
        matrix = self._on(values.device, values.dtype)
        if axis == 2:
            return (matrix @ values.flatten(2)).unflatten(2, values.shape[2:])
        return matrix @ values if axis == 1 else values @ matrix.T

    def of_sparse(self, channels: Sequence[Tensor], places: Tensor, shape: tuple[int, int, int]) -> Tensor:
        """Along y, of volumes that are zero but for their values at ascending places. The volumes are never made."""
        (depth, height, width), first = shape, channels[0]
        if not (compiles(first) and width >= WIDE and height == self.columns):
            return self(put(torch.stack([*channels]), places, first.new_zeros(len(channels), *shape)), 1)
        out = first.new_empty(len(channels), depth, len(self.starts), width)
        firsts = np.searchsorted(places.numpy(), height * width * np.arange(depth + 1))
        for values, found in zip(channels, out, strict=True):
            _down_planes(depth, values, places, firsts, height * width, self.starts, self.weights, found)
        return out


@parallel
def _across(share: Share, given: np.ndarray, starts: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Along the middle one of three axes."""
    length = given.shape[2]
    tiles = max(length // TILE, 1)
    for part in range(share[0], share[1], share[2]):
        block, tile = part // tiles, part % tiles
        end = length if tile == tiles - 1 else (tile + 1) * TILE
        _combine(given[block].ravel(), tile * TILE, end, starts, weights, out[block])


@parallel
def _down_planes(
    share: Share,
    values: np.ndarray,
    places: np.ndarray,
    firsts: np.ndarray,
    size: int,
    starts: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> None:
    plane = np.empty(size, np.float32)
    for z in range(share[0], share[1], share[2]):
        plane.fill(0)
        own, given = places[firsts[z] : firsts[z + 1]], values[firsts[z] :]
        for k in range(len(own)):
            plane[uintp(own[k] - z * size)] = given[k]
        _combine(plane, 0, out.shape[2], starts, weights, out[z])


@inlined
def _combine(rows: np.ndarray, begin: int, end: int, starts: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Some columns of flat rows, which are as long as those of `out`."""
    length = out.shape[1]
    for row in range(len(starts)):
        total, w = out[row], weights[row]
        for start in range(begin, end, WIDE):
            first = min(start, end - WIDE)  # the last ones overlap
            at, found = starts[row] * length + first, every(0)
            for tap in range(len(w)):
                found += w[tap] * load(rows[uintp(at + tap * length) :], 0)
            store(total[first:], 0, found)


@parallel
def _along(share: Share, given: np.ndarray, starts: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Along the last of two axes."""
    taps = weights.shape[1]
    for part in range(share[0], share[1], share[2]):
        for row in range(part * ROWS, min((part + 1) * ROWS, len(given))):
            line, found = given[row], out[row]
            if taps == 2:
                for k in range(len(starts)):
                    at = uintp(starts[k])
                    found[k] = weights[k, 0] * line[at] + weights[k, 1] * line[at + uintp(1)]
                continue
            for k in range(len(starts)):
                at, total = uintp(starts[k]), np.float32(0)
                for tap in range(uintp(taps)):
                    total += weights[k, tap] * line[at + tap]
                found[k] = total
