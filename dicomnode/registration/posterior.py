"""What a registration knows: the most likely deformation, and samples around it."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from dicomnode.geometry.grid import Grid
from dicomnode.geometry.sampling import resample
from dicomnode.geometry.transforms import DisplacementField, RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.registration.mesh import Mesh

# The stated prior for anatomy that no image shows: smooth, with this deviation along each axis.
UNSEEN_MM = 3.0
UNSEEN_CORRELATION_MM = 40.0


@dataclass(frozen=True, eq=False)
class Posterior:
    """Displacements take planning tissue to where it lay when treated, still in the planning frame.

    `to_scan`, the inverse of the couch match, then takes it to the scan's own frame.
    """

    mesh: Mesh
    mode: Tensor  # (node, 3)
    samples: Tensor  # (sample, node, 3)
    imaged: Volume  # 1 in the field of view, fading to 0 beyond it, where the couch match is all we know
    to_scan: RigidTransform
    correlation: float  # local, between the scan and the deformed CT

    def field(self, grid: Grid) -> DisplacementField:
        """The most likely displacement."""
        points = grid.points(self.mesh.device)
        vectors = torch.stack([self.mesh.interpolate(self.mode, plane.view(-1, 3)) for plane in points])
        vectors = vectors.view(points.shape).movedim(-1, 0) * self.imaged.resampled_to(grid).values
        return DisplacementField(vectors.contiguous(), grid, grid.frame)

    def deviation(self, number: int) -> Tensor:
        """A sample less the mode, as a (3, z, y, x) tensor on the mesh's nodes."""
        return (self.samples[number] - self.mode).T.reshape(3, *self.mesh.nodes.shape)

    def locate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Where (n, 3) planning points lie in the scan's frame, and the (n, 3, 3) covariance in mm^2."""
        imaged = self.imaged.sample(points)[:, None]
        centres = self.to_scan(points + imaged * self.mesh.interpolate(self.mode, points))
        rotation = points.new_tensor(self.to_scan.matrix[:3, :3])
        covariance = points.new_zeros(len(points), 3, 3)
        for drawn in self.samples:
            offset = (imaged * self.mesh.interpolate(drawn - self.mode, points)) @ rotation.T
            covariance += offset[:, :, None] * offset[:, None, :] / len(self.samples)
        unseen = (1 - imaged**2)[..., None] * UNSEEN_MM**2 * torch.eye(3, device=points.device)
        return centres, covariance + unseen


def draw_unseen(grid: Grid, generator: torch.Generator, device: torch.device) -> Tensor:
    """A smooth random (3, z, y, x) displacement with unit deviation along each axis."""
    sigma = UNSEEN_CORRELATION_MM / 2**0.5
    lattice = Grid.covering(grid.low - 3 * sigma, grid.high + 3 * sigma, sigma / 2, grid.frame)
    noise = torch.randn(3, *lattice.shape, generator=generator).to(device)
    # Blurring white noise by two lattice steps leaves a variance of (4 sqrt(pi))^-3.
    return resample(noise, lattice, grid, sigma) * (4 * torch.pi**0.5) ** 1.5
