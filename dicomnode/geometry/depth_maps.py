"""CPU kernels on one plane: the depth below an outline, and outlines between two. Lengths are in pixels."""

import numpy as np
from numpy import float32, uintp

from dicomnode.geometry.compiled import called, inlined, serial
from dicomnode.geometry.distances import lowest

FAR = float32(1e4)


@serial
def depth_of(covered: np.ndarray, reach: float32) -> np.ndarray:
    """Positive inside, from each pixel's coverage. Past `reach` it grows at a tenth of the rate."""
    height, width = covered.shape
    depth = _along_columns(covered)
    squares, keys, sites, found = np.empty(width), np.empty(width), np.empty(width, np.intp), np.empty(width, np.intp)
    for y in range(height):
        shares, row, start = covered[y], depth[y], 0
        while start < width:
            inside, end = shares[start] >= 0.5, start + 1
            while end < width and (shares[uintp(end)] >= 0.5) == inside:
                end += 1
            # No pixel beyond the two that end this run is nearer than they are.
            first, last = max(start - 1, 0), min(end + 1, width)
            squares[first] = squares[last - 1] = 0.0
            for x in range(uintp(start), uintp(end)):
                squares[x] = row[x] * row[x] if row[x] < FAR else np.inf
            if lowest(squares, first, last, 1.0, keys, sites, found):
                for x in range(uintp(start), uintp(end)):
                    row[x] = squares[uintp(found[x])] + (np.intp(x) - found[x]) ** 2
            else:
                for x in range(uintp(start), uintp(end)):
                    row[x] = FAR * FAR
            start = end
        for x in range(width):
            partly, whole = shares[x] - float32(0.5), np.sqrt(row[x]) - float32(0.5)
            exact = partly if abs(partly) < float32(0.5 - 1e-6) else whole if partly >= 0 else -whole
            row[x] = float32(0.9) * min(max(exact, -reach), reach) + float32(0.1) * exact
    return depth


@called
def _along_columns(covered: np.ndarray) -> np.ndarray:
    """The distance to the nearest pixel on the outline's other side, or `FAR` and more."""
    steps, half, one = np.full(covered.shape, FAR), float32(0.5), float32(1)
    for k in range(2 * len(covered) - 2):
        y, before = (k + 1, k) if k < len(covered) - 1 else (2 * len(covered) - 3 - k, 2 * len(covered) - 2 - k)
        own, other, row, passed = covered[y], covered[before], steps[y], steps[before]
        for x in range(len(row)):
            row[x] = min(row[x], passed[x] + one if (own[x] >= half) == (other[x] >= half) else one)
    return steps


@serial
def ending(regions: np.ndarray, going_on: np.ndarray) -> np.ndarray | None:
    """The regions of a mask, joined also at corners, that have no pixel in `going_on`. They are followed as runs."""
    height, width = regions.shape
    runs = np.empty((height * (width // 2 + 1) + 1, 4), np.int32)  # root, row, start and end
    runs[0, 0], count, above = 0, 1, 1  # the first is the root of all that go on
    for y in range(height):
        row, onward, first, x = regions[y], going_on[y], count, 0
        while True:
            while x < width and not row[uintp(x)]:
                x += 1
            if x == width:
                break
            start, goes_on = x, False
            while x < width and row[uintp(x)]:
                goes_on |= onward[uintp(x)]
                x += 1
            runs[count, 0], runs[count, 1], runs[count, 2], runs[count, 3] = 0 if goes_on else count, y, start, x
            while above < first and runs[above, 3] < start:
                above += 1
            for other in range(above, first):
                if runs[other, 2] > x:
                    break
                a, b = _root(runs, other), _root(runs, count)
                runs[max(a, b), 0] = min(a, b)
            count += 1
        above = first
    ended = 0
    for run in range(1, count):
        ended += _root(runs, run) > 0
    if not ended:
        return None
    found = np.zeros(regions.shape, np.bool_)
    for run in range(1, count):
        if _root(runs, run):
            for x in range(runs[run, 2], runs[run, 3]):
                found[runs[run, 1], x] = True
    return found


@inlined
def _root(runs: np.ndarray, run: int) -> int:
    while runs[run, 0] != run:
        runs[run, 0] = runs[runs[run, 0], 0]
        run = runs[run, 0]
    return run


def with_area(depth: np.ndarray, area: float, floor: np.ndarray, ceiling: np.ndarray) -> np.ndarray:
    """Raised or lowered, within bounds, until that many pixels are inside, counting shares on the outline."""
    return _with_area(depth.ravel(), np.float64(area), floor.ravel(), ceiling.ravel()).reshape(depth.shape)


@serial
def _with_area(depth: np.ndarray, area: float, floor: np.ndarray, ceiling: np.ndarray) -> np.ndarray:
    out, least, most = np.empty_like(depth), np.empty_like(depth), np.empty_like(depth)
    half, zero, one, free, span = float32(0.5), float32(0), float32(1), 0, 0.0
    for k in range(len(depth)):
        area -= floor[k] >= half
    for k in range(len(depth)):
        if (floor[k] < half) & (ceiling[k] > -half):
            out[free], least[free], most[free] = (
                half + depth[k],
                max(half + floor[k], zero),
                min(half + ceiling[k], one),
            )
            free, span = free + 1, max(span, abs(half + depth[k]))
    low, high = -span - 1, span + 1
    while high - low > 2e-4 + 1e-6 * abs(low):
        level, inside = float32((low + high) / 2), 0.0
        for k in range(free):
            inside += min(max(out[k] - level, least[k]), most[k])
        low, high = (np.float64(level), high) if inside >= area else (low, np.float64(level))
    level = float32((low + high) / 2)
    for k in range(len(depth)):
        out[k] = min(max(depth[k] - level, floor[k]), ceiling[k])
    return out
