"""The difference between the model and the patient, which no sampler of the model can show.

    error = a * (a posterior sample less the mode) + b * (a smooth field) + c * (a smooth field along z)

The last term is for sliding, which is mostly craniocaudal and which the mesh smooths over. The logarithms
of a, b and c are linear in the clues at each node. Their weights are fitted to known errors.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from dicomnode.geometry.noise import SmoothNoise
from dicomnode.registration.mesh import Mesh

CORRELATION_MM = 15.0
EVERYWHERE = 0.4  # the share of the second term's variance that is one shift of the whole image
LARGEST = (3.0, 4.0, 6.0)


@dataclass(frozen=True, eq=False)
class Discrepancy:
    weights: Tensor  # (clue, 3)
    offsets: Tensor  # (3,)
    limits: Tensor  # (2, clue): the range that the weights were fitted on, beyond which they are not followed
    shared: Tensor  # the correlation between the errors of two CBCTs of one course

    def sizes(self, clues: Tensor) -> Tensor:
        """a, and b and c in mm, shaped (..., 3)."""
        low, high = self.limits.to(clues.device)
        exponents = clues.clamp(low, high) @ self.weights.to(clues.device) + self.offsets.to(clues.device)
        return exponents.minimum(clues.new_tensor(LARGEST).log()).exp()

    def errors(self, mesh: Mesh, deviations: Tensor, clues: Tensor, generator: torch.Generator) -> Tensor:
        """One for each of (sample, node, 3) deviations."""
        count, noise = len(deviations), SmoothNoise(mesh.nodes, CORRELATION_MM, mesh.device)
        local, sliding = (noise.draw(count, generator).flatten(2).mT for _ in range(2))
        whole = torch.randn(count, 1, 3, generator=generator).to(mesh.device)
        a, b, c = self.sizes(clues).T[..., None]
        anywhere = (1 - EVERYWHERE) ** 0.5 * local + EVERYWHERE**0.5 * whole
        return a * deviations + b * anywhere + c * sliding * sliding.new_tensor([0, 0, 1])
