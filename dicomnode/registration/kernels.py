"""The mesh's hot loops, compiled for the CPU. Each has a plain torch twin, which other devices run.

Displacements are (chain, node, 3). `elastic` and `mismatch` give energies and their gradients.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dicomnode.geometry.compiled import Share, inlined, parallel, serial
from dicomnode.geometry.lanes import WIDTH, all_below, every, load, store

Constants = tuple[Any, ...]
PARTS = 4  # of the image points, whatever the number of threads. Each has its own sums


def elastic(displacement: Tensor, *constants: Tensor | float) -> tuple[Tensor, Tensor]:
    energy, gradient = torch.zeros(len(displacement), dtype=torch.float64), torch.zeros(displacement.shape)
    _elastic_chains(len(displacement), displacement, energy, gradient, *constants)
    return energy, gradient


def mismatch(displacement: Tensor, *constants: Tensor | float) -> tuple[Tensor, Tensor]:
    """The sum of (gain * (value - image(voxel - u)))^2 / 2, with `terms` (value, gain)."""
    chains, nodes, _ = displacement.shape
    padded = torch.cat([displacement, displacement.new_zeros(-chains % WIDTH, nodes, 3)])
    lanes = padded.view(-1, WIDTH, 3 * nodes).mT
    energy, gradient = torch.zeros(len(lanes), PARTS, WIDTH).double(), torch.zeros(len(lanes), PARTS, 3 * nodes, WIDTH)
    _mismatch(len(lanes) * PARTS, lanes, energy, gradient, *constants)
    return energy.sum(1).flatten()[:chains], gradient.sum(1).mT.reshape(-1, nodes, 3)[:chains]


@parallel
def _elastic_chains(share: Share, u: np.ndarray, energy: np.ndarray, gradient: np.ndarray, *constants: Any) -> None:
    for chain in range(share[0], share[1], share[2]):
        energy[chain] = _elastic(u[chain], gradient[chain], constants)


@inlined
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


@serial
def volume_ratios(v: np.ndarray, edges: np.ndarray, size_mm: np.float32, out: np.ndarray) -> None:
    for t in range(len(edges)):
        a0, a1, a2 = _column(v, edges[t, 0, 0], edges[t, 0, 1], size_mm)
        b0, b1, b2 = _column(v, edges[t, 1, 0], edges[t, 1, 1], size_mm)
        c0, c1, c2 = _column(v, edges[t, 2, 0], edges[t, 2, 1], size_mm)
        a0, b1, c2 = a0 + 1.0, b1 + 1.0, c2 + 1.0
        out[t] = a0 * (b1 * c2 - b2 * c1) + a1 * (b2 * c0 - b0 * c2) + a2 * (b0 * c1 - b1 * c0)


@parallel
def interpolate(share: Share, u: np.ndarray, cubes: Constants, shares: Constants, out: np.ndarray) -> None:
    """(z, y, x, 3) values in the tetrahedra. Each axis of the voxels has its cubes, and its shares of them."""
    flat, up, down = u.ravel(), 3 * u.shape[1] * u.shape[2], 3 * u.shape[2]
    for z in range(share[0], share[1], share[2]):
        for y in range(out.shape[2]):
            # A tetrahedron's corners are reached by a step along each axis, the furthest gone first.
            early, late = (shares[2][z], up), (shares[1][y], down)
            early, late = (early, late) if early[0] >= late[0] else (late, early)
            for x in range(out.shape[3]):
                own, at = (shares[0][x], 3), cubes[2][z] * up + cubes[1][y] * down + 3 * cubes[0][x]
                a, b, c = (
                    (own, early, late)
                    if own[0] >= early[0]
                    else (early, own, late)
                    if own[0] >= late[0]
                    else (early, late, own)
                )
                for k in range(3):
                    p, q = flat[np.uintp(at + k)], flat[np.uintp(at + k + a[1])]
                    r, s = flat[np.uintp(at + k + a[1] + b[1])], flat[np.uintp(at + k + up + down + 3)]
                    out[k, z, y, x] = p + a[0] * (q - p) + b[0] * (r - q) + c[0] * (s - r)


@inlined
def _column(v: np.ndarray, low: int, high: int, size_mm: float) -> tuple[float, float, float]:
    per_mm = 1.0 / size_mm
    return (v[high, 0] - v[low, 0]) * per_mm, (v[high, 1] - v[low, 1]) * per_mm, (v[high, 2] - v[low, 2]) * per_mm


@inlined
def _pull(g: np.ndarray, low: int, high: int, component: int, force: float) -> None:
    g[high, component] += force
    g[low, component] -= force


@parallel
def _mismatch(share: Share, u: np.ndarray, energy: np.ndarray, gradient: np.ndarray, *constants: Any) -> None:
    nodes, shares, voxels, terms, image, spacing_mm = constants
    (depth, height, width), flat, own = image.shape, image.ravel(), np.empty((4, WIDTH), np.float32)
    for part in range(share[0], share[1], share[2]):
        group, k = part // PARTS, part % PARTS
        v, g, total = u[group], gradient[group, k], np.zeros(WIDTH)
        for p in range(k * len(nodes) // PARTS, (k + 1) * len(nodes) // PARTS):
            x = y = z = every(0)
            for corner in range(4):
                at, weight = 3 * nodes[p, corner], shares[p, corner] / spacing_mm
                x, y, z = x - weight * load(v, at), y - weight * load(v, at + 1), z - weight * load(v, at + 2)
            i, j, m = voxels[p, 0], voxels[p, 1], voxels[p, 2]
            # Mostly, all chains are still in the point's own voxel, and so read the same ones.
            is_inner = 1 < i < width - 2 and 1 < j < height - 2 and 1 < m < depth - 2
            if is_inner and all_below(x * x, 0.25) and all_below(y * y, 0.25) and all_below(z * z, 0.25):
                first = (int(m - 1) * height + int(j - 1)) * width + int(i - 1)
                value, sx, sy, sz = _around(flat, height, width, first, x, y, z)
            else:
                store(own, 0, x + i)
                store(own, 1, y + j)
                store(own, 2, z + m)
                for c in range(WIDTH):
                    found = spline(flat, depth, height, width, own[0, c], own[1, c], own[2, c])
                    own[3, c], own[0, c], own[1, c], own[2, c] = found
                value, sx, sy, sz = load(own, 3), load(own, 0), load(own, 1), load(own, 2)
            residual = terms[p, 1] * (terms[p, 0] - value)
            store(own, 0, residual * residual)
            for c in range(WIDTH):
                total[c] += own[0, c]
            for corner in range(4):
                at, force = 3 * nodes[p, corner], shares[p, corner] * terms[p, 1] / spacing_mm * residual
                store(g, at, load(g, at) + force * sx)
                store(g, at + 1, load(g, at + 1) + force * sy)
                store(g, at + 2, load(g, at + 2) + force * sz)
        for c in range(WIDTH):
            energy[group, k, c] = total[c] / 2


@inlined
def spline(flat: np.ndarray, depth: int, height: int, width: int, x: Any, y: Any, z: Any) -> tuple[Any, Any, Any, Any]:
    """A quadratic B-spline's value, and its slopes along x, y and z."""
    (i, x), (j, y), (k, z) = _nearest(x, width), _nearest(y, height), _nearest(z, depth)
    return _around(flat, height, width, ((k - 1) * height + j - 1) * width + i - 1, x, y, z)


@inlined
def _nearest(position: np.float32, count: int) -> tuple[int, np.float32]:
    """The voxel, which is not the outermost, and the way from it."""
    position = min(position, np.float32(count - 2)) if position > 1 else np.float32(1)
    nearest = int(position + np.float32(0.5))
    return nearest, position - np.float32(nearest)


@inlined
def _around(flat: np.ndarray, height: int, width: int, first: int, x: Any, y: Any, z: Any) -> tuple[Any, Any, Any, Any]:
    """Of the 27 voxels from the `first`, at offsets from the middle one that are numbers or lanes."""
    (wx, dx), (wy, dy), (wz, dz) = _weights(x), _weights(y), _weights(z)
    value = sx = sy = sz = zero = x - x
    for a in range(3):
        plane = along_x = along_y = zero
        for b in range(3):
            at = first + (a * height + b) * width
            left, middle, right = flat[np.uint64(at)], flat[np.uint64(at + 1)], flat[np.uint64(at + 2)]
            row = wx[0] * left + wx[1] * middle + wx[2] * right
            plane, along_y = plane + wy[b] * row, along_y + dy[b] * row
            along_x += wy[b] * (dx[0] * left + dx[1] * middle + dx[2] * right)
        value, sz = value + wz[a] * plane, sz + dz[a] * plane
        sx, sy = sx + wz[a] * along_x, sy + wz[a] * along_y
    return value, sx, sy, sz


@inlined
def _weights(t: Any) -> tuple[tuple[Any, Any, Any], tuple[Any, Any, Any]]:
    """Of three voxels, and the weights' derivatives."""
    half = np.float32(0.5)
    below, above = t - half, t + half
    return (half * below * below, np.float32(0.75) - t * t, half * above * above), (below, np.float32(-2) * t, above)
