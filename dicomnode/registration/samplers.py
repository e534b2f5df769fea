"""Markov chains over node displacements. All chains move together, as one batch on the device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from dicomnode.registration.cholesky import Cholesky
from dicomnode.registration.mesh import Mesh

Energy = Callable[[Tensor], tuple[Tensor, Tensor]]  # (chain, node, 3) to the negative log density and its gradient
Chains = Iterator[Tensor]  # every chain's displacement, draw after draw

CHAINS = 8
WARM_UP, MOST_STEPS, ACCEPTANCE = 10, 16, 0.75
DIVERGENT = 20.0  # a change of energy that only a failed trajectory makes
WALK_CORRELATION_MM, WALK_ACCEPTANCE, WALK_THINNING = 50.0, 0.25, 10


def hamiltonian(energy: Energy, mode: Tensor, factor: Cholesky, generator: torch.Generator) -> Chains:
    """Hamiltonian Monte Carlo with the Hessian as its mass matrix, from the Laplace approximation's draws.

    In whitened coordinates the Gaussian part of the motion is a rotation, which is followed exactly; only the
    rest of the force is applied in kicks (Shahbaba et al., 2014). A quarter turn would give independent draws.
    """

    def evaluate(white: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        displacement = mode + factor.unwhiten(white)
        value, gradient = energy(displacement)
        return displacement, value, factor.whiten_gradient(gradient) - white

    white = factor.noise(CHAINS, generator)
    displacement, value, rest = evaluate(white)
    while (folded := ~value.isfinite() & white.any(1)).any():
        white[folded] *= 0.7
        displacement, value, rest = evaluate(white)
    step = 0.4
    for iteration in itertools.count():
        warming = iteration < WARM_UP
        steps = min(math.ceil(math.pi / 2 / step), MOST_STEPS)
        angle = min(math.pi / 2 / steps, step) * (0.85 + 0.3 * torch.rand(CHAINS, 1, generator=generator))
        angle, momentum = angle.to(white.device), factor.noise(CHAINS, generator)
        before, position, force = value + _kinetic(momentum), white, rest
        for _ in range(steps):
            momentum = momentum - angle / 2 * force
            position, momentum = (
                angle.cos() * position + angle.sin() * momentum,
                angle.cos() * momentum - angle.sin() * position,
            )
            reached, there, force = evaluate(position)
            momentum = momentum - angle / 2 * force
        change = (there + _kinetic(momentum) - before).nan_to_num(torch.inf)
        taken = _metropolis(change, generator)
        white[taken], rest[taken] = position[taken], force[taken]
        displacement, value = torch.where(taken[:, None, None], reached, displacement), torch.where(taken, there, value)
        if warming:
            chance = float((-change).exp().clamp(max=1).mean())
            # A chain that started against the barrier would never leave it, so it starts again beside another.
            stuck, best = change > DIVERGENT, change.argmin()
            white[stuck], rest[stuck], value[stuck] = white[best].clone(), rest[best].clone(), value[best].clone()
            displacement[stuck] = displacement[best].clone()
            step = min(max(step * math.exp((chance - ACCEPTANCE) * 3 / (3 + iteration)), 0.01), math.pi / 4)
        else:
            yield displacement


def random_walk(energy: Energy, mode: Tensor, mesh: Mesh, generator: torch.Generator) -> Chains:
    """The paper's sampler: Metropolis with a proposal whose covariance falls as exp(-distance / 50 mm).

    Its size is tuned first, to the paper's acceptance of a quarter.
    """
    free = torch.from_numpy(mesh.free).to(mesh.device)
    nodes = mesh.nodes.points(mesh.device).view(-1, 3)[free].double()
    root = torch.linalg.cholesky((-torch.cdist(nodes, nodes) / WALK_CORRELATION_MM).exp()).float()
    displacement = mode.repeat(CHAINS, 1, 1)
    value, size_mm = energy(displacement)[0], 0.01
    for iteration in itertools.count():
        noise = torch.randn(len(root), CHAINS * 3, generator=generator).to(mesh.device)
        proposed = displacement.clone()
        proposed[:, free] += size_mm * (root @ noise).view(-1, CHAINS, 3).transpose(0, 1)
        there = energy(proposed)[0]
        taken = _metropolis(there - value, generator)
        displacement, value = (
            torch.where(taken[:, None, None], proposed, displacement),
            torch.where(taken, there, value),
        )
        if iteration < 1000:
            size_mm *= math.exp(0.05 * (float(taken.float().mean()) - WALK_ACCEPTANCE))
        elif iteration % WALK_THINNING == 0:
            yield displacement


def _kinetic(momentum: Tensor) -> Tensor:
    return momentum.square().sum(1, dtype=torch.float64) / 2


def _metropolis(change: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(len(change), generator=generator).log().to(change.device) < -change
