"""A breathing patient: the CT and its structures at any point of the cycle.

A *state* is how far the patient has breathed in: 0 at end-exhale and 1 at end-inhale.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from dicomnode.errors import Refusal
from dicomnode.geometry.body import AIR_HU
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.motion.anatomy import Thorax

PARENCHYMA_HU, SOLID_HU = -400.0, -100.0  # between these, the density correction fades out


def state_at(phase_percent: float) -> float:
    """A sinusoidal cycle, with end-inhale at 0% and end-exhale at 50%."""
    return round(float(np.cos(np.pi * phase_percent / 100) ** 2), 9)


class Motion(Protocol):
    """What a motion model gives for one CT. `breaths` is the change of state, from -1 to 1."""

    def forward(self, breaths: float) -> DisplacementField: ...

    def backward(self, breaths: float, grid: Grid) -> DisplacementField: ...

    def jacobian(self, breaths: float) -> Volume: ...


@dataclass(frozen=True, eq=False)
class Breathing:
    ct: Volume
    thorax: Thorax
    motion: Motion
    ct_state: float
    state_is_known: bool = True
    _forwards: dict[float, DisplacementField] = field(default_factory=dict)
    _backwards: dict[float, DisplacementField] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if min(float(self.motion.jacobian(state - self.ct_state).values.min()) for state in self._reach) <= 0:
            raise Refusal("This much motion would fold the patient's tissue. Choose a smaller excursion.")

    @property
    def _reach(self) -> tuple[float, float]:
        """The states that the patient may pass. A CT of unknown state may have caught either end of a breath."""
        return (0.0, 1.0) if self.state_is_known else (self.ct_state - 1, self.ct_state + 1)

    def forward(self, state: float) -> DisplacementField:
        """From the CT to that state."""
        if state not in self._forwards:
            self._forwards[state] = self.motion.forward(state - self.ct_state)
        return self._forwards[state]

    def backward(self, state: float) -> DisplacementField:
        if state not in self._backwards:
            self._backwards[state] = self.motion.backward(state - self.ct_state, self.thorax.grid)
        return self._backwards[state]

    @cached_property
    def _lungs(self) -> Volume:
        return Volume.from_numpy(self.thorax.lungs, self.thorax.grid, self.ct.device)

    def image(self, state: float) -> Volume:
        """Lung keeps its mass, so its density goes inversely with its volume; solid tissue keeps its HU."""
        values = self.ct.values.clone()
        window = self.ct.grid.window(*self.thorax.grid.bounds)
        if state == self.ct_state or window is None:
            return Volume(values, self.ct.grid)
        grid, backward = self.ct.grid[window], self.backward(state)
        moved = backward.pull(self.ct, grid).values
        growth = (1 / self.motion.jacobian(state - self.ct_state).values - 1) * self._lungs.values
        change = backward.pull(Volume(growth, self.thorax.grid), self.thorax.grid).resampled_to(grid).values
        change *= ((SOLID_HU - moved) / (SOLID_HU - PARENCHYMA_HU)).clamp_(0, 1)
        values[window] = moved.addcmul_(change, (moved - AIR_HU).clamp_(min=0))
        return Volume(values, self.ct.grid)

    def structures(self, structures: Iterable[Structure], state: float) -> list[Structure]:
        """Couch, bolus and isocentre stay where they were drawn."""
        forward, backward = self.forward(state), self.backward(state)
        grid = self.ct.grid
        return [s.propagated(forward, backward, grid) if s.is_anatomy else s.on_slices(grid.z) for s in structures]

    def envelope(self, target: Structure, named: Structure, states: Sequence[float]) -> Structure:
        """Everywhere that the target may go: at those states and in steps of a tenth of a breath."""
        least, most = self._reach
        states = sorted({*states, *np.arange(least, most + 0.05, 0.1).round(9).tolist()})
        vertices = self.ct.values.new_tensor(target.vertices())
        path = torch.stack([self.forward(state)(vertices) for state in (least, self.ct_state, most)])
        grid = target.contouring_grid(self.ct.grid, path)
        if grid is None:
            return named
        # The phases' own fields, on the same nodes, so that the envelope holds their contours.
        local = self.thorax.grid[self.thorax.grid.window(grid.low - 10, grid.high + 10) or np.s_[:, :, :]]
        depths = [target.depth_on(grid, self.motion.backward(s - self.ct_state, local)).values for s in states]
        return named.outlining(Volume(torch.stack(depths).amax(0), grid), 0.0, self.ct.grid.z)

    def travel_mm(self, points: Tensor) -> Tensor:
        """The (x, y, z) motion of points of the CT, from end-exhale to end-inhale."""
        return self.forward(1.0)(points) - self.forward(0.0)(points)
