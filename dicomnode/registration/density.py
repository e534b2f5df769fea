"""The posterior density of Risholm et al., and samples of it."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dicomnode.choices import Sampler
from dicomnode.registration.cholesky import Cholesky
from dicomnode.registration.convergence import AIMED_RHAT, Convergence
from dicomnode.registration.mesh import Mesh
from dicomnode.registration.mode import Mode
from dicomnode.registration.observations import Observations
from dicomnode.registration.samplers import CHAINS, Chains, hamiltonian, random_walk

# Of each chain: the draws between two looks at its convergence, and the most. The walk's are the paper's 400,000 steps.
DRAWS = {"hmc": (8, 200), "random-walk": (250, 5000)}
LEAST_DRAWS = 32
REGIONS = 4  # along each axis


@dataclass(frozen=True, eq=False)
class Density:
    """The posterior of the node displacements, with the temperatures and slow fields that were found at the mode."""

    mode: Mode
    observations: Observations

    @classmethod
    def at(cls, mode: Mode, generator: torch.Generator) -> Density:
        return cls(mode, Observations(mode, generator))

    def __call__(self, displacement: Tensor) -> tuple[Tensor, Tensor]:
        (mismatch, pull), (elastic, push) = self.observations(displacement), self.mode.prior(displacement)
        return mismatch + elastic, pull + push

    @cached_property
    def factor(self) -> Cholesky:
        prior = self.mode.prior
        return Cholesky(prior.mesh, self.observations.hessian() + prior.hessian(self.mode.displacement), prior.coupling)

    def chains(self, sampler: Sampler, generator: torch.Generator) -> Chains:
        if sampler == "hmc":
            return hamiltonian(self, self.mode.displacement, self.factor, generator)
        return random_walk(self, self.mode.displacement, self.mode.points.mesh, generator)

    def sample(self, sampler: Sampler, count: int, generator: torch.Generator) -> tuple[Tensor, Convergence | None]:
        """(count, node, 3) displacements. Chains run on until they have converged, or have had their most draws."""
        if sampler == "laplace":
            return self.mode.displacement + self.factor.draw(count, generator), None
        chains, regions = self.chains(sampler, generator), _regions(self.mode.points.mesh)
        (between, most), least = DRAWS[sampler], max(LEAST_DRAWS, math.ceil(count / CHAINS))
        kept: list[Tensor] = []
        means, every = [], 1
        for number, displacement in enumerate(itertools.islice(chains, max(most, least)), 1):
            means.append((regions @ displacement).flatten(1).cpu().numpy())
            if number % every == 0:
                kept.append(displacement.clone())
            if len(kept) == 2 * least:
                kept, every = kept[1::2], 2 * every
            if number >= least and number % between == 0:
                convergence = Convergence.of(np.array(means))
                if convergence.reached(AIMED_RHAT):
                    break
        drawn = torch.cat(kept)
        return drawn[torch.randperm(len(drawn), generator=generator)[:count]], convergence


def _regions(mesh: Mesh) -> Tensor:
    """The matrix that takes the mean over each of some blocks of the solid's nodes. Convergence is judged on these."""
    index = np.indices(mesh.nodes.shape).reshape(3, -1).T * REGIONS // mesh.nodes.shape
    block = np.where(mesh.free, index @ REGIONS ** np.arange(3), -1)
    members = torch.from_numpy(block == np.unique(block[mesh.free])[:, None]).float().to(mesh.device)
    return members / members.sum(1, keepdim=True)
