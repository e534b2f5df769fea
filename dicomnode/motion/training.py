"""One step of training, with the compound loss of Cao et al. or one of its ablations."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from dicomnode.choices import Loss
from dicomnode.geometry.sampling import sample
from dicomnode.motion.augmentation import Cubes
from dicomnode.motion.network import Discriminator, Generator

L1_WEIGHT = 100.0  # per mm of the field, or per 1000 HU of the image
RATE, DISCRIMINATOR_RATE = 1e-3, 2e-4


class Trainer:
    def __init__(self, generator: Generator, loss: Loss, device: torch.device) -> None:
        self.generator, self._terms = generator, loss.split("+")
        self._networks: dict[str, nn.Module] = {"generator": generator}
        if loss.endswith("gan"):
            self._networks["discriminator"] = Discriminator(generator.width, "joint-gan" in self._terms)
        self._optimisers = {
            name: torch.optim.Adam(network.to(device).parameters(), betas=(0.5, 0.999), fused=True)
            for name, network in self._networks.items()
        }

    def step(self, cubes: Cubes, amplitude_mm: float, done: float) -> float:
        """`done` is the share of the training that is over. Returns the field's mean error in mm."""
        field, loss = self.generator(cubes.noisy, amplitude_mm), cubes.exhale.new_zeros(())
        if "field" in self._terms:
            loss = loss + L1_WEIGHT * functional.l1_loss(field, cubes.field)
        if self._terms != ["field"]:
            phase = _warped(cubes, field)
        if "image" in self._terms:
            loss = loss + L1_WEIGHT * functional.l1_loss(phase, cubes.phase) / 1000
        if judge := self._networks.get("discriminator"):
            fake = judge(cubes.exhale, phase, field)
            mistakes = functional.softplus(fake) + functional.softplus(-judge(*cubes[:3]))
            mistakes.mean().div(2).backward(inputs=list(judge.parameters()), retain_graph=True)
            loss = loss + functional.softplus(-fake).mean()
        loss.backward(inputs=list(self.generator.parameters()))
        for optimiser, rate in zip(self._optimisers.values(), (RATE, DISCRIMINATOR_RATE), strict=False):
            optimiser.param_groups[0]["lr"] = rate * min(done / 0.02 + 0.05, (1 - done) / 0.7, 1)
            optimiser.step()
            optimiser.zero_grad()
        return float((field.detach() - cubes.field).square().sum(0).sqrt().mean())

    def state(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for name, network in self._networks.items():
            found |= {f"{name}/{key}": value for key, value in network.state_dict().items()}
            for index, moments in self._optimisers[name].state_dict()["state"].items():
                found |= {f"{name} Adam {index}/{key}": value for key, value in moments.items()}
        return found

    def restore(self, state: Mapping[str, Tensor]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {key.split("/")[1]: value for key, value in state.items() if key.startswith(f"{prefix}/")}

        for name, network in self._networks.items():
            network.load_state_dict(under(name))
            moments = {index: under(f"{name} Adam {index}") for index, _ in enumerate(network.parameters())}
            self._optimisers[name].load_state_dict(self._optimisers[name].state_dict() | {"state": moments})


def _warped(cubes: Cubes, field: Tensor) -> Tensor:
    """The field says where tissue goes, and an image needs where it came from: one fixed-point step inverts it."""
    points = cubes.grid.points(field.device)
    back = sample(field, cubes.grid, points - field.detach().movedim(0, -1))
    return sample(cubes.exhale[None], cubes.grid, points - back)[..., 0]
