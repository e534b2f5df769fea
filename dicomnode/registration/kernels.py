"""The sampler's two hot loops, compiled for the CPU. Each has a plain torch twin, which other devices run.

Displacements are (chain, node, 3). Each chain is one thread's, so no sum depends on the number of threads.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

Constants = tuple[Any, ...]
# Without the flags that let the compiler assume finite numbers: a fold's energy is infinite.
compiled = numba.njit(error_model="numpy", fastmath={"contract", "reassoc", "arcp", "afn"})


def parallel(function: Callable[..., None]) -> Callable[..., None]:
    kernel = numba.njit(parallel=True)(function)
    with suppress(RuntimeError):  # a service user may have no folder to write to, and then compiles each time
        kernel.enable_caching()
    return kernel


def share_threads() -> None:
    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    torch.set_num_threads(threads)  # the two share an OpenMP pool, which numba resizes when it starts


def run(kernel: Callable[..., None], displacement: Tensor, *constants: Tensor | float) -> tuple[Tensor, Tensor]:
    """A kernel's energies and gradients."""
    share_threads()
    energy, gradient = torch.zeros(len(displacement), dtype=torch.float64), torch.zeros(displacement.shape)
    plain = tuple(v.contiguous().numpy() if isinstance(v, Tensor) else np.float32(v) for v in constants)
    kernel(displacement.contiguous().numpy(), plain, energy.numpy(), gradient.numpy())
    return energy, gradient


@parallel
def elastic(u: np.ndarray, constants: Constants, energy: np.ndarray, gradient: np.ndarray) -> None:
    for chain in numba.prange(len(u)):
        energy[chain] = _elastic(u[chain], gradient[chain], constants)


@parallel
def mismatch(u: np.ndarray, constants: Constants, energy: np.ndarray, gradient: np.ndarray) -> None:
    for chain in numba.prange(len(u)):
        energy[chain] = _mismatch(u[chain], gradient[chain], constants)


@compiled
def _elastic(v: np.ndarray, g: np.ndarray, constants: Constants) -> float:
    edges, mu, lame, size_mm, crushed, barrier = constants
    total = 0.0
    for t in range(len(edges)):
        x0, y0, z0 = edges[t, 0, 0], edges[t, 1, 0], edges[t, 2, 0]
        x1, y1, z1 = edges[t, 0, 1], edges[t, 1, 1], edges[t, 2, 1]
        # The columns of F.
        a0, a1, a2 = _column(v, x0, x1, size_mm)
        b0, b1, b2 = _column(v, y0, y1, size_mm)
        c0, c1, c2 = _column(v, z0, z1, size_mm)
        a0, b1, c2 = a0 + 1.0, b1 + 1.0, c2 + 1.0
        n0, n1, n2 = b1 * c2 - b2 * c1, b2 * c0 - b0 * c2, b0 * c1 - b1 * c0
        ratio = a0 * n0 + a1 * n1 + a2 * n2
        if not ratio > 0:
            total = np.inf
            continue
        aa, bb = (a0 * a0 + a1 * a1 + a2 * a2 - 1) / 2, (b0 * b0 + b1 * b1 + b2 * b2 - 1) / 2
        cc, ab = (c0 * c0 + c1 * c1 + c2 * c2 - 1) / 2, (a0 * b0 + a1 * b1 + a2 * b2) / 2
        ac, bc = (a0 * c0 + a1 * c1 + a2 * c2) / 2, (b0 * c0 + b1 * c1 + b2 * c2) / 2
        trace = aa + bb + cc
        total += mu[t] * (aa * aa + bb * bb + cc * cc + 2 * (ab * ab + ac * ac + bc * bc) + lame / 2 * trace**2)
        aa, bb, cc = aa + lame / 2 * trace, bb + lame / 2 * trace, cc + lame / 2 * trace
        a, b, c, k = (a0, a1, a2), (b0, b1, b2), (c0, c1, c2), 2 * mu[t] / size_mm
        for i in range(3):
            _pull(g, x0, x1, i, k * (a[i] * aa + b[i] * ab + c[i] * ac))
            _pull(g, y0, y1, i, k * (a[i] * ab + b[i] * bb + c[i] * bc))
            _pull(g, z0, z1, i, k * (a[i] * ac + b[i] * bc + c[i] * cc))
        if ratio < crushed:
            depth = np.log(ratio / crushed)
            total += barrier / 2 * depth**2
            k = barrier * depth / ratio / size_mm
            for i in range(3):
                j, m = (i + 1) % 3, (i + 2) % 3
                _pull(g, x0, x1, i, k * (b[j] * c[m] - b[m] * c[j]))
                _pull(g, y0, y1, i, k * (c[j] * a[m] - c[m] * a[j]))
                _pull(g, z0, z1, i, k * (a[j] * b[m] - a[m] * b[j]))
    return total


@numba.njit(inline="always")
def _column(v: np.ndarray, low: int, high: int, size_mm: float) -> tuple[float, float, float]:
    per_mm = 1.0 / size_mm
    return (v[high, 0] - v[low, 0]) * per_mm, (v[high, 1] - v[low, 1]) * per_mm, (v[high, 2] - v[low, 2]) * per_mm


@numba.njit(inline="always")
def _pull(g: np.ndarray, low: int, high: int, component: int, force: float) -> None:
    g[high, component] += force
    g[low, component] -= force


@compiled
def _mismatch(v: np.ndarray, g: np.ndarray, constants: Constants) -> float:
    """The sum of (gain * (value - image(voxel - u)))^2 / 2, with `terms` (value, gain)."""
    nodes, shares, voxels, terms, image, spacing_mm = constants
    depth, height, width = image.shape
    flat, total = image.ravel(), 0.0
    for p in range(len(nodes)):
        x, y, z = voxels[p, 0], voxels[p, 1], voxels[p, 2]
        for corner in range(4):
            node, share = np.uint32(nodes[p, corner]), shares[p, corner] / spacing_mm
            x, y, z = x - share * v[node, 0], y - share * v[node, 1], z - share * v[node, 2]
        value, sx, sy, sz = spline(flat, depth, height, width, x, y, z)
        residual = terms[p, 1] * (terms[p, 0] - value)
        total += residual * residual / 2
        force = residual * terms[p, 1] / spacing_mm
        for corner in range(4):
            node, share = np.uint32(nodes[p, corner]), shares[p, corner] * force
            g[node, 0] += share * sx
            g[node, 1] += share * sy
            g[node, 2] += share * sz
    return total


@numba.njit(inline="always")
def spline(
    flat: np.ndarray, depth: int, height: int, width: int, x: np.float32, y: np.float32, z: np.float32
) -> tuple[np.float32, np.float32, np.float32, np.float32]:
    """A quadratic B-spline's value, and its slopes along x, y and z."""
    i, wx, dx = _weights(x, width)
    j, wy, dy = _weights(y, height)
    k, wz, dz = _weights(z, depth)
    value = sx = sy = sz = np.float32(0)
    for a in range(3):
        plane = along_x = along_y = np.float32(0)
        for b in range(3):
            at = ((k + a) * height + j + b) * width + i
            left, middle, right = flat[np.uint64(at)], flat[np.uint64(at + 1)], flat[np.uint64(at + 2)]
            row = wx[0] * left + wx[1] * middle + wx[2] * right
            plane, along_y = plane + wy[b] * row, along_y + dy[b] * row
            along_x += wy[b] * (dx[0] * left + dx[1] * middle + dx[2] * right)
        value, sz = value + wz[a] * plane, sz + dz[a] * plane
        sx, sy = sx + wz[a] * along_x, sy + wz[a] * along_y
    return value, sx, sy, sz


Three = tuple[np.float32, np.float32, np.float32]


@numba.njit(inline="always")
def _weights(position: np.float32, count: int) -> tuple[int, Three, Three]:
    """The first of the three voxels of a quadratic B-spline, their weights, and the weights' derivatives."""
    half = np.float32(0.5)
    position = min(position, np.float32(count - 2)) if position > 1 else np.float32(1)
    nearest = int(position + half)
    t = position - np.float32(nearest)
    below, above = half - t, half + t
    return nearest - 1, (half * below * below, np.float32(0.75) - t * t, half * above * above), (-below, -t - t, above)
