"""Another system's registration: a displacement field between two matrices, which need not be defined everywhere."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dicomnode.geometry.distances import nearest_in
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.transforms import DisplacementField, RigidTransform
from dicomnode.geometry.volume import Volume

MOST_MISS_MM = 0.1  # of an inverse


@dataclass(frozen=True, eq=False)
class Deformation:
    """Takes p to after(field(before(p))). The field's space has the axes of its grid, however that is turned.

    A point whose image is unknown goes to NaN, and NaN goes to NaN. `after` may also scale and shear.
    """

    before: RigidTransform
    field: DisplacementField
    defined: Volume
    after: RigidTransform

    @classmethod
    def of(
        cls, vectors: np.ndarray, spacing: np.ndarray, placed: np.ndarray, pre: np.ndarray, post: RigidTransform
    ) -> Deformation:
        """x goes to post(pre x + D(x)). D's (z, y, x, 3) vectors are on a grid that the matrix `placed` positions."""
        grid, onward = Grid.regular(0, spacing, vectors.shape[2::-1], "field"), pre @ placed
        defined = np.isfinite(vectors).all(-1)
        if not defined.all():  # the search for an inverse may pass through what is undefined
            vectors = vectors.reshape(-1, 3)[nearest_in(defined)[1]]
        local = vectors @ np.linalg.inv(onward[:3, :3]).T.astype(np.float32)
        return cls(
            RigidTransform(np.linalg.inv(placed), post.from_frame, "field"),
            DisplacementField(torch.from_numpy(local).movedim(-1, 0).contiguous(), grid, "field"),
            Volume.from_numpy(defined, grid),
            RigidTransform(post.matrix @ onward, "field", post.to_frame),
        )

    def __call__(self, points: Tensor) -> Tensor:
        start = self.before(points.cpu())
        found = self.after(self.field(start.nan_to_num()))
        return found.masked_fill_(~self._is_defined(start)[..., None], torch.nan).to(points.device)

    def backward(self, points: Tensor) -> Tensor:
        wanted = self.after.inverse()(points.cpu())
        start, _ = self.field.nearest_preimage(wanted.nan_to_num())
        known = self._is_defined(start) & ((self.field(start) - wanted).norm(dim=-1) < MOST_MISS_MM)
        return self.before.inverse()(start).masked_fill_(~known[..., None], torch.nan).to(points.device)

    def _is_defined(self, points: Tensor) -> Tensor:
        return self.field.grid.contains(points) & (self.defined.sample(points.nan_to_num()) > 0.5)
