"""CPU kernels on the panels of a banded Cholesky factor, which lie in one array from their `offsets`.

A panel has COLUMNS columns, and rows in eights. torch's BLAS takes twice as long for these on AMD's processors.
"""

import numpy as np
import torch

from dicomnode.geometry import lanes
from dicomnode.geometry.compiled import Share, called, inlined, parallel, serial
from dicomnode.geometry.lanes import WIDTH, every, load, store

COLUMNS = 192
WIDE = 32 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8  # eight rows of such sums stay in registers
load_wide, every_wide = lanes.of_width(WIDE)
GROUP = 48  # rows in each part of a kernel


@serial
def invert(square: np.ndarray) -> bool:
    """A symmetric square, given by its lower half, becomes the inverse of its factor. False if it has none.

    The steps of Gauss's elimination, done to the identity too, give that inverse. It grows where the zeros arise.
    """
    across, rows, pivot = COLUMNS // WIDE, _square(), _square()
    for i in range(COLUMNS):
        for j in range(COLUMNS):
            rows[i * COLUMNS + j] = square[max(i, j), min(i, j)]
    for j in range(COLUMNS):
        diagonal = rows[j * COLUMNS + j]
        if not diagonal > 0:
            return False
        rows[j * COLUMNS + j], root = 1, np.float32(1) / np.sqrt(diagonal)
        for k in range(COLUMNS):
            value = root * rows[j * COLUMNS + k]
            pivot[k] = value if abs(value) > np.float32(1e-15) else np.float32(0)  # subnormals are far slower
            square[j, k] = pivot[k] if k <= j else np.float32(0)
        for i in range(j + 1, COLUMNS):
            rows[i * COLUMNS + j] = 0
        for i in range(j + 1, COLUMNS):
            for k in range(across):
                store(rows, i * across + k, load_wide(rows, i * across + k) - pivot[i] * load_wide(pivot, k))
    return True


@parallel
def scale(share: Share, panel: np.ndarray) -> None:
    """The rows below the square at the top, times its transpose."""
    turned, rows = _square(), np.empty((GROUP, COLUMNS), np.float32)
    _turn(panel, 1, turned)
    for group in range(share[0], share[1], share[2]):
        own = panel[COLUMNS + group * GROUP :][:GROUP]
        for k in range(len(own) * COLUMNS // WIDE):
            store(rows, k, load_wide(own, k))
            store(own, k, every_wide(0))
        _add_product(rows[: len(own)], turned, own)


@parallel
def eliminate(share: Share, stored: np.ndarray, offsets: np.ndarray, k: int) -> None:
    """From each later panel that it reaches, the outer products of the rows of the k-th."""
    turned, panel = _square(), stored[offsets[k] : offsets[k + 1]].reshape(-1, COLUMNS)
    for part in range(share[0], share[1], share[2]):
        # There and back, since each later panel has less work.
        step = 1 + (part ^ 1 if part & 2 and part | 1 < share[1] else part)
        rest, later = panel[step * COLUMNS :], stored[offsets[k + step] : offsets[k + step + 1]].reshape(-1, COLUMNS)
        _turn(rest, -1, turned)
        _add_product(rest, turned, later)


@called
def _square() -> np.ndarray:
    """Room for one, on a line of the cache."""
    room = np.empty(COLUMNS**2 + 16, np.float32)
    return room[(64 - np.intp(room.ctypes.data) % 64) // 4 :][: COLUMNS**2]


@inlined
def _turn(rows: np.ndarray, sign: int, turned: np.ndarray) -> None:
    """The transpose of the first square, in strips. Rows that are missing count as zeros."""
    for row in range(COLUMNS):
        given, factor = rows[min(row, len(rows) - 1)], np.float32(sign * (row < len(rows)))
        strip = turned[row // WIDE * WIDE * COLUMNS + row % WIDE :]
        for column in range(COLUMNS):
            strip[column * WIDE] = factor * given[column]


@inlined
def _add_product(rows: np.ndarray, turned: np.ndarray, out: np.ndarray) -> None:
    across = COLUMNS // WIDE
    for strip in range(across):
        for row in range(0, len(rows), 8):
            a = b = c = d = e = f = g = h = every_wide(0)
            m = rows[row:]
            for k in range(COLUMNS):
                x = load_wide(turned, strip * COLUMNS + k)
                a, b, c, d = a + m[0, k] * x, b + m[1, k] * x, c + m[2, k] * x, d + m[3, k] * x
                e, f, g, h = e + m[4, k] * x, f + m[5, k] * x, g + m[6, k] * x, h + m[7, k] * x
            for k, total in enumerate((a, b, c, d, e, f, g, h)):
                at = (row + k) * across + strip
                store(out, at, load_wide(out, at) + total)


@parallel
def solve(share: Share, stored: np.ndarray, offsets: np.ndarray, transposed: bool, out: np.ndarray) -> None:
    """In place, on (group, unknown, WIDTH) values. It reads the factor once for each group, in order."""
    own = np.empty((COLUMNS, WIDTH), np.float32)
    for group in range(share[0], share[1], share[2]):
        for step in range(len(offsets) - 1):
            k = len(offsets) - 2 - step if transposed else step
            inverse, below = (
                stored[offsets[k] : offsets[k] + COLUMNS**2],
                stored[offsets[k] + COLUMNS**2 : offsets[k + 1]],
            )
            here, later = out[group, k * COLUMNS :], out[group, (k + 1) * COLUMNS :]
            for column in range(COLUMNS):
                store(own, column, load(here, column))
                store(here, column, every(0))
            if transposed:
                _add_transposed(below, later, -1, own)
                _add_transposed(inverse, own, 1, here)
            else:
                _add(inverse, own, 1, here)
                _add(below, here, -1, later)


@inlined
def _add(matrix: np.ndarray, given: np.ndarray, sign: int, out: np.ndarray) -> None:
    """The product with a flat matrix, whose rows come in eights."""
    for row in range(0, len(matrix) // COLUMNS, 8):
        a = b = c = d = e = f = g = h = every(0)
        for column in range(COLUMNS):
            x, at, n = load(given, column), np.uintp(row * COLUMNS + column), np.uintp(COLUMNS)
            a, b, c = a + matrix[at] * x, b + matrix[at + n] * x, c + matrix[at + n + n] * x
            at += n + n + n
            d, e, f = d + matrix[at] * x, e + matrix[at + n] * x, f + matrix[at + n + n] * x
            at += n + n + n
            g, h = g + matrix[at] * x, h + matrix[at + n] * x
        for k, total in enumerate((a, b, c, d, e, f, g, h)):
            store(out, row + k, load(out, row + k) + sign * total)


@inlined
def _add_transposed(matrix: np.ndarray, given: np.ndarray, sign: int, out: np.ndarray) -> None:
    for row in range(0, len(matrix) // COLUMNS, 4):
        a, b = sign * load(given, row), sign * load(given, row + 1)
        c, d = sign * load(given, row + 2), sign * load(given, row + 3)
        for column in range(COLUMNS):
            at, n = np.uintp(row * COLUMNS + column), np.uintp(COLUMNS)
            total = load(out, column) + matrix[at] * a + matrix[at + n] * b
            store(out, column, total + matrix[at + n + n] * c + matrix[at + n + n + n] * d)
