"""The difference between the model and the patient, which no sampler of the model can show.

    error = a * (a posterior sample less the mode) + b * s + c * (s along z) + d * (s along the pull)

Each s is a smooth random field. The third term is for sliding, which is mostly craniocaudal and which the
mesh smooths over. The pull is the step that the images alone would take from the mode: where the prior held
the deformation back, the truth lies that way. The logarithms of a to d are linear in the clues at each node,
with weights that are fitted to known errors.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from dicomnode.geometry.noise import SmoothNoise
from dicomnode.registration.mesh import Mesh

CORRELATION_MM = 15.0
EVERYWHERE = 0.4  # the share of the second term's variance that is one shift of the whole image
PULL_MM = 10.0
LARGEST = (3.0, 4.0, 6.0, 8.0)


@dataclass(frozen=True, eq=False)
class Discrepancy:
    weights: Tensor  # (clue, 4)
    offsets: Tensor  # (4,)
    limits: Tensor  # (2, clue): the range that the weights were fitted on, beyond which they are not followed
    shared: Tensor  # the correlation between the errors of two CBCTs of one course

    def sizes(self, clues: Tensor) -> Tensor:
        """a to d, shaped (..., 4)."""
        low, high = self.limits.to(clues.device)
        exponents = clues.clamp(low, high) @ self.weights.to(clues.device) + self.offsets.to(clues.device)
        return exponents.minimum(clues.new_tensor(LARGEST).log()).exp()

    def errors(self, mesh: Mesh, deviations: Tensor, pull: Tensor, clues: Tensor, generator: torch.Generator) -> Tensor:
        """One for each of (sample, node, 3) deviations."""
        count, noise = len(deviations), SmoothNoise(mesh.nodes, CORRELATION_MM, mesh.device)
        local, sliding, pulled = (noise.draw(count, generator).flatten(2).mT for _ in range(3))
        whole = torch.randn(count, 1, 3, generator=generator).to(mesh.device)
        a, b, c, d = self.sizes(clues).T[..., None]
        anywhere = (1 - EVERYWHERE) ** 0.5 * local + EVERYWHERE**0.5 * whole
        pulled = torch.einsum("nij,snj->sni", along(mesh, pull), pulled)
        return a * deviations + b * anywhere + c * sliding * sliding.new_tensor([0, 0, 1]) + d * pulled


def along(mesh: Mesh, pull: Tensor) -> Tensor:
    """At each node, the square root of the mean outer product of the pulls nearby."""
    spread = mesh.smoothed((pull[:, :, None] * pull[:, None]).flatten(1), PULL_MM).view(-1, 3, 3)
    values, vectors = torch.linalg.eigh(spread.double())
    return ((vectors * values.clamp(min=0).sqrt()[:, None]) @ vectors.mT).float()
