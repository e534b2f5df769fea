"""What a registration knows: the most likely deformation, and samples around it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dicomnode.geometry.grid import Grid
from dicomnode.geometry.transforms import DisplacementField, RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.registration.mesh import Mesh

FADE_MM = 30.0
# The stated prior for anatomy that no image shows: smooth, with this deviation along each axis.
UNSEEN_MM = 2.5
UNSEEN_CORRELATION_MM = 40.0


def unseen_variance(imaged: Tensor) -> Tensor:
    """The share of that prior's variance that is left when the edge's displacement is faded by `imaged`."""
    correlation = imaged.clamp(0, 1) ** (FADE_MM**2 / (2 * UNSEEN_CORRELATION_MM**2))
    return (1 + imaged**2 - 2 * imaged * correlation).clamp(min=0)


@dataclass(frozen=True, eq=False)
class Posterior:
    """Displacements take planning tissue to where it lay when treated, still in the planning frame.

    `to_scan`, the inverse of the couch match, then takes it to the scan's own frame.
    """

    mesh: Mesh
    mode: Tensor  # (node, 3), continued to the nodes beyond the solid
    samples: Tensor  # (sample, node, 3), with the model's discrepancy. Quickest with the axes reversed in memory
    imaged: Volume  # 1 in the field of view, fading to 0 beyond it, where the couch match is all we know
    to_scan: RigidTransform

    def field(self, grid: Grid) -> DisplacementField:
        """The most likely displacement."""
        return DisplacementField(
            self.mesh.on_grid(self.mode, grid).mul_(self.imaged.resampled_to(grid).values), grid, grid.frame
        )

    def deviations(self) -> Tensor:
        """The samples less the mode, shaped (sample, 3, z, y, x) on the mesh's nodes."""
        by_node = self.samples.permute(2, 1, 0).contiguous() - self.mode.T.contiguous()[..., None]
        return by_node.view(3, *self.mesh.nodes.shape, -1).movedim(-1, 0)

    def locate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Where (n, 3) planning points lie in the scan's frame, and the (n, 3, 3) covariance in mm^2."""
        imaged = self.imaged.sample(points)[:, None]
        centres = self.to_scan(points + imaged * self.mesh.interpolate(self.mode, points))
        turned = (self.samples - self.mode) @ points.new_tensor(self.to_scan.matrix[:3, :3]).T
        offsets = (self.mesh.interpolate(turned, part) for part in points.split(2000))
        covariance = torch.cat([torch.einsum("spi,spj->pij", offset, offset) for offset in offsets]) / len(turned)
        unseen = unseen_variance(imaged[..., None]) * UNSEEN_MM**2 * torch.eye(3, device=points.device)
        return centres, imaged[..., None] ** 2 * covariance + unseen


@dataclass(frozen=True, eq=False)
class Fields(Sequence[DisplacementField]):
    """The most likely displacements, each made when it is asked for: a course's would fill the memory."""

    posteriors: Sequence[Posterior]
    grid: Grid

    def __len__(self) -> int:
        return len(self.posteriors)

    def __getitem__(self, number: Any) -> Any:
        return self.posteriors[number].field(self.grid)
