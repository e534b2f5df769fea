"""The prior: a St Venant-Kirchhoff solid, weakly tethered to where the couch match puts it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dicomnode.registration.mesh import Mesh


@dataclass(frozen=True, eq=False)
class ElasticPrior:
    """Energy density mu |E|^2 + lambda/2 tr(E)^2, with Green's strain E = (F'F - I) / 2.

    Moduli are already divided by the temperature, so the energy is a negative log density.
    """

    mesh: Mesh
    shear_per_mm3: Tensor  # mu in each cube
    poisson: float
    tether_per_mm5: float

    @property
    def _mu(self) -> Tensor:
        return self.shear_per_mm3 * self.mesh.size_mm**3 / 6

    @property
    def _lambda_over_mu(self) -> float:
        return 2 * self.poisson / (1 - 2 * self.poisson)

    @property
    def tether(self) -> float:
        """The spring constant at each node."""
        return self.tether_per_mm5 * self.mesh.size_mm**3

    def _strain(self, displacement: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        f = self.mesh.deformation_gradients(displacement)
        green = ((f[..., None] * f[..., None, :]).sum(-3) - torch.eye(3, device=f.device)) / 2
        return f, green, green.diagonal(dim1=-2, dim2=-1).sum(-1)

    def energy(self, displacement: Tensor) -> float:
        if self.mesh.volume_ratios(displacement).min() <= 0:
            return float("inf")
        _, green, trace = self._strain(displacement)
        density = green.square().sum((-2, -1)) + self._lambda_over_mu / 2 * trace.square()
        elastic = (density.sum(1) * self._mu).sum(dtype=torch.float64)
        return float(elastic + self.tether / 2 * displacement.square().sum(dtype=torch.float64))

    def gradient(self, displacement: Tensor) -> Tensor:
        f, green, trace = self._strain(displacement)
        piola = 2 * f @ green + self._lambda_over_mu * trace[..., None, None] * f
        forces = torch.einsum("ctij,taj->cai", piola, self.mesh.shape_gradients) * self._mu[:, None, None]
        return self.mesh.sum_at_nodes(forces) + self.tether * displacement

    def hessian(self, displacement: Tensor) -> Tensor:
        """Gauss-Newton element matrices, shaped (cell, 8, 3, 8, 3), without the tether."""
        f, shape = self.mesh.deformation_gradients(displacement), self.mesh.shape_gradients
        pushed = torch.einsum("ctij,taj->ctai", f, shape)
        outer = torch.einsum("ctai,ctbj->caibj", pushed, pushed)
        metric = torch.einsum("ctij,tab->caibj", f @ f.mT, shape @ shape.mT)
        total = self._lambda_over_mu * outer + outer.transpose(1, 3) + metric
        return total * self._mu.view(-1, 1, 1, 1, 1)
