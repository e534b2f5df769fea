"""An image and its slope at displaced voxels: compiled for the CPU, with a plain torch twin for other devices.

The interpolation is a quadratic B-spline. A linear one has a kink at each voxel, where an optimiser stalls.
"""

import itertools

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from dicomnode.geometry.compiled import Share, compiles, inlined, parallel
from dicomnode.registration.kernels import spline


def coefficients(image: Tensor) -> Tensor:
    """Of the spline that passes through the voxels, with a rim of one."""
    padded = np.pad(image.cpu().numpy(), 1, "edge")
    return torch.from_numpy(ndimage.spline_filter(padded, 2, np.float32, "nearest")).to(image.device)


def warp(knots: Tensor, shifts: Tensor) -> tuple[Tensor, Tensor]:
    """The spline at each voxel plus its (3, z, y, x) shift in voxels, and its derivatives by that shift."""
    if not compiles(knots, shifts):
        return warp_in_torch(knots, shifts)
    values, slopes = torch.empty(shifts.shape[1:]), torch.empty(shifts.shape)
    _warp(len(values), knots, shifts, values, slopes)
    return values, slopes


def warp_in_torch(knots: Tensor, shifts: Tensor) -> tuple[Tensor, Tensor]:
    voxels = torch.meshgrid(*(torch.arange(n, device=knots.device) + 1 for n in shifts.shape[1:]), indexing="ij")
    weights, rates, middle = [], [], torch.zeros_like(voxels[0])
    for voxel, shift, count in zip(voxels, shifts.flip(0), knots.shape, strict=True):
        held = (voxel + shift).clamp(1, count - 2)
        t, inside = held - held.round(), held == voxel + shift
        middle = middle * count + held.round().long()
        weights.append(((0.5 - t) ** 2 / 2, 0.75 - t**2, (0.5 + t) ** 2 / 2))
        rates.append(((t - 0.5) * inside, -2 * t * inside, (t + 0.5) * inside))
    (wz, wy, wx), (dz, dy, dx), found = weights, rates, shifts.new_zeros(4, *shifts.shape[1:])
    for a, b in itertools.product(range(3), repeat=2):
        row = [knots.take(middle + ((a - 1) * knots.shape[1] + b - 1) * knots.shape[2] + c) for c in (-1, 0, 1)]
        value, slope = (row[0] * w[0] + row[1] * w[1] + row[2] * w[2] for w in (wx, dx))
        found += torch.stack(
            [wz[a] * wy[b] * value, wz[a] * wy[b] * slope, wz[a] * dy[b] * value, dz[a] * wy[b] * value]
        )
    return found[0], found[1:]


@parallel
def _warp(share: Share, knots: np.ndarray, shifts: np.ndarray, values: np.ndarray, slopes: np.ndarray) -> None:
    for z in range(share[0], share[1], share[2]):
        _warp_slice(knots.ravel(), knots.shape, shifts, values, slopes, z)


@inlined
def _warp_slice(
    flat: np.ndarray, shape: tuple[int, ...], shifts: np.ndarray, values: np.ndarray, slopes: np.ndarray, z: int
) -> None:
    depth, height, width = shape
    for y in range(height - 2):
        for x in range(width - 2):
            u = np.float32(x + 1) + shifts[0, z, y, x]
            v = np.float32(y + 1) + shifts[1, z, y, x]
            w = np.float32(z + 1) + shifts[2, z, y, x]
            values[z, y, x], su, sv, sw = spline(flat, depth, height, width, u, v, w)
            slopes[0, z, y, x] = su if 1 <= u <= width - 2 else 0
            slopes[1, z, y, x] = sv if 1 <= v <= height - 2 else 0
            slopes[2, z, y, x] = sw if 1 <= w <= depth - 2 else 0
