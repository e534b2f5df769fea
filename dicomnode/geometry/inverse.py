"""The points that a displacement takes to given ones."""

import numpy as np
import torch
from torch import Tensor

from dicomnode.geometry import trilinear
from dicomnode.geometry.compiled import compiles
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.sampling import sample


def nearest_preimage(
    vectors: Tensor, grid: Grid, points: Tensor, tolerance_mm: float = 0.01, first: int = 0
) -> tuple[Tensor, float]:
    """With the largest distance by which one still misses. The vectors have the components from the `first` on.

    A fixed-point iteration. Damping the later steps lets it converge where tissue is stretched
    to more than twice its length, or sheared as at the pleura.
    """
    if compiles(vectors, points) and vectors.shape[1:] == grid.shape and first + len(vectors) <= 3:
        out = points.new_empty(3, points.numel() // 3)
        missed_mm = np.zeros(trilinear.parts(out.shape[1]), np.float32)
        given = vectors.flatten(1), first, grid.lookup, *trilinear.flat(points), float(tolerance_mm)
        trilinear.preimage(len(missed_mm), *given, out, missed_mm)
        return out.T.view(points.shape), float(missed_mm.max(initial=0))

    def moves(starts: Tensor) -> Tensor:
        return torch.nn.functional.pad(sample(vectors, grid, starts), (first, 3 - first - len(vectors)))

    targets = points.reshape(-1, 3)
    error = moves(targets)
    found, active = targets - error, (error.abs().amax(1) > tolerance_mm).nonzero()[:, 0]
    for step in range(trilinear.MOST_STEPS):
        error = found[active] - targets[active] + moves(found[active])
        unsettled = error.abs().amax(1) > tolerance_mm
        active, error = active[unsettled], error[unsettled]
        if not len(active):
            break
        found[active] -= error * float(trilinear.damping.py_func(step))
    return found.reshape(points.shape), float(error.abs().max()) if len(active) else 0.0


def preimage(vectors: Tensor, grid: Grid, points: Tensor, first: int = 0) -> Tensor:
    found, error_mm = nearest_preimage(vectors, grid, points, first=first)
    if error_mm > grid.spacing.min() / 2:
        raise ArithmeticError(f"the field has no inverse: {error_mm:.1f} mm of error remain")
    return found
