"""A breathing patient: the CT and its structures at any point of the cycle."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dicomnode.geometry.grid import EVERYWHERE, Grid
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.threads import remembered
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.motion.anatomy import Thorax
from dicomnode.motion.cycle import State
from dicomnode.motion.density import Scanned
from dicomnode.motion.sliding import Move, SlidingMotion

EXHALE, INHALE = State(0.0, 0.0), State(1.0, 1.0)


@dataclass(frozen=True, eq=False)
class Phase:
    """The patient in one state."""

    scan: Scanned
    move: Move

    @remembered
    def forward(self) -> DisplacementField:
        return self.move.forward()

    @remembered
    def backward(self) -> DisplacementField:
        return self.move.backward(self.scan.thorax.grid)

    def image(self) -> Volume:
        if not any(self.move.vectors.aminmax()):
            return self.scan.ct
        return self.scan.moved(self.move.vectors[2], self.backward, self.move.jacobian())

    def structures(self, structures: Iterable[Structure]) -> list[Structure]:
        """Couch, bolus and isocentre stay where they were drawn."""
        grid = self.scan.ct.grid
        return [
            s.propagated(self.move, self.backward, grid) if s.is_anatomy else s.on_slices(grid.z) for s in structures
        ]


@dataclass(frozen=True, eq=False)
class Breathing:
    ct: Volume
    thorax: Thorax
    motion: SlidingMotion
    ct_state: State

    @cached_property
    def _scan(self) -> Scanned:
        return Scanned(self.ct, self.thorax)

    def move(self, state: State, near: Grid | None = None) -> Move:
        return self.motion.between(self.ct_state, state, near)

    def at(self, state: State) -> Phase:
        return Phase(self._scan, self.move(state))

    def forward(self, state: State, nodes: Grid | None = None) -> DisplacementField:
        """On the thorax's grid, or on a part of it."""
        field = self.move(state, nodes).forward()
        return field.resampled_to(nodes) if nodes else field

    def breath(self, nodes: Grid | None = None) -> DisplacementField:
        """The change from end-exhale to end-inhale."""
        inhale = self.forward(INHALE, nodes)
        inhale.vectors.sub_(self.forward(EXHALE, nodes).vectors)
        return inhale

    def envelopes(
        self, named: Mapping[Structure, Structure], reach: tuple[float, float], states: Sequence[State]
    ) -> list[Structure]:
        """Everywhere that each target may go: at those states, and at each tenth of a breath within the reach."""
        steps = [*np.arange(np.ceil(10 * reach[0]), 10 * reach[1]) / 10, *reach]
        ends = [State(step, step) for step in (*reach, sum(reach) / 2)]
        deepest: dict[Structure, Volume] = {}
        for target in named:
            path = torch.stack([self.moved(end, self.ct.values.new_tensor(target.vertices())) for end in ends])
            if grid := target.contouring_grid(self.ct.grid, torch.cat([path - 3, path + 3])):  # room for hysteresis
                deepest[target] = Volume(self.ct.values.new_full(grid.shape, -1.0), grid)
        for state in {*states, *(State(step, step) for step in steps)} if deepest else ():
            for target, depth in deepest.items():
                # The phases' own fields, on the same nodes, so that the envelope holds their contours.
                window = self.thorax.grid.window(depth.grid.low - 10, depth.grid.high + 10) or EVERYWHERE
                backward = self.move(state, nodes := self.thorax.grid[window]).backward(nodes)
                depth.values.clamp_(min=target.depth_on(depth.grid, backward).values)
        return [roi.outlining(deepest[t], 0.0, self.ct.grid.z) if t in deepest else roi for t, roi in named.items()]

    def travel_mm(self, points: Tensor) -> Tensor:
        """The (x, y, z) motion of points of the CT, from end-exhale to end-inhale."""
        return self.moved(INHALE, points) - self.moved(EXHALE, points)

    def moved(self, state: State, points: Tensor) -> Tensor:
        """Where (n, 3) points of the CT are in a state."""
        low, high = (ends.double().cpu().numpy() for ends in points.aminmax(dim=0)) if len(points) else np.zeros((2, 3))
        return self.move(state, Grid.covering(low, high, high - low + 1, self.ct.grid.frame))(points)
