"""Where the planning anatomy's tissue is through one breathing cycle, whether that was predicted or measured."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from dicomnode.geometry.grid import Grid
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.motion.breathing import Breathing
from dicomnode.motion.cycle import Cycle

STEP_MM, INSTANTS = 3.0, (12, 40)  # the diaphragm's longest step between two instants, and the limits of their number
SMEARS = 6
STILL_MM, LEAST_STILL = 2.0, 0.05  # tissue that moves less does not breathe; the share of the body that must not
NOISE_MM = 0.03  # a breath with this root mean square over the body is none
GATE = 0.35  # of a breath: a sinusoid's phases from 30% to 70%


@dataclass(frozen=True, eq=False)
class Orbit:
    """A state is 0 at end-exhale and 1 at end-inhale. All fields are on one grid."""

    fields: tuple[DisplacementField, ...]  # from the planning anatomy to each instant
    shares: np.ndarray  # of the time
    states: np.ndarray
    own_state: float  # of the planning anatomy
    breath: DisplacementField  # the change from end-exhale to end-inhale

    @classmethod
    def predicted(cls, breathing: Breathing, cycle: Cycle, diaphragm_mm: float, nodes: Grid | None = None) -> Orbit:
        """Finely enough in time for any dose edge, however few phases are written. By default for all the thorax."""
        count = int(np.clip(2 * np.ceil(np.pi / 2 * diaphragm_mm / STEP_MM), *INSTANTS))
        instants = Counter(cycle.state_at(100 * k / count) for k in range(count))
        fields = tuple(breathing.forward(state, nodes) for state in instants)
        shares, states = np.array([*instants.values()]) / count, np.array([state.diaphragm for state in instants])
        return cls(fields, shares, states, breathing.ct_state.diaphragm, breathing.breath(nodes))

    @classmethod
    def measured(cls, fields: Sequence[DisplacementField], percents: Sequence[float], body: Volume) -> Orbit:
        """The ends are the two phases that are furthest apart, whatever their percentages. End-exhale is the higher."""
        weight = body.resampled_to(fields[0].grid).values
        pairs = itertools.combinations([field.vectors for field in fields], 2)
        ends = max(pairs, key=lambda pair: float(((pair[0] - pair[1]) ** 2 * weight).sum()))
        inhale, exhale = sorted(ends, key=lambda vectors: float((vectors[2] * weight).sum()))
        whole = inhale - exhale

        def along(vectors: Tensor | float) -> float:
            return float(((vectors - exhale) * whole * weight).sum())

        power, shares = along(inhale) + 1e-9, time_shares(percents)
        states = np.array([along(field.vectors) / power for field in fields])
        # Where nothing breathes, the planning anatomy's state would be one noise over another. It is then the mean.
        doubt = NOISE_MM**2 * float(weight.sum())
        own_state = (along(0.0) + doubt * float(shares @ states)) / (power + doubt)
        return cls(tuple(fields), shares, states, own_state, replace(fields[0], vectors=whole))

    @property
    def grid(self) -> Grid:
        return self.breath.grid

    @property
    def mean_state(self) -> float:
        return float(self.shares @ self.states)

    @cached_property
    def mean(self) -> DisplacementField:
        """To the mid-position: each point's mean over time."""
        total = torch.zeros_like(self.breath.vectors)
        for field, share in zip(self.fields, self.shares, strict=True):
            total.add_(field.vectors, alpha=share)
        return replace(self.breath, vectors=total)

    def at(self, points: Tensor) -> Tensor:
        """Where (n, 3) points are, shaped (instant, n, 3)."""
        return torch.stack([field(points) for field in self.fields])

    def travel_mm(self, points: Tensor) -> Tensor:
        """From end-exhale to end-inhale."""
        points = points.to(self.breath.device)
        return self.breath(points) - points

    def centred(self) -> Orbit:
        """For a planning anatomy that is the mid-position itself."""
        fields = tuple(replace(field, vectors=field.vectors - self.mean.vectors) for field in self.fields)
        return replace(self, fields=fields, own_state=self.mean_state)

    def gated(self, end: float) -> Orbit:
        """The part of the cycle around the state at one of its ends."""
        away = np.abs(self.states - end)
        kept = np.flatnonzero(away <= GATE)
        if len(np.unique(away[kept].round(1))) < 2:  # too few phases to show it: a sinusoid's, on a straight line
            steps = (1 - 2 * end) * np.sin(np.arcsin(GATE**0.5) * np.array([1, 3, 5]) / 6) ** 2
            start = self.fields[away.argmin()]
            fields = tuple(replace(start, vectors=start.vectors + float(step) * self.breath.vectors) for step in steps)
            return replace(self, fields=fields, shares=np.full(3, 1 / 3), states=self.states[away.argmin()] + steps)
        shares = self.shares[kept] / self.shares[kept].sum()
        return replace(self, fields=tuple(self.fields[k] for k in kept), shares=shares, states=self.states[kept])

    def swings(self, count: int) -> list[tuple[float, float]]:
        """A few states, less the mean, with their shares: Gauss's rule for the time spent in each (Golub, Welsch)."""
        swing = self.states - self.mean_state
        count = min(count, len(np.unique(swing.round(4))))
        polynomials = np.linalg.qr(np.sqrt(self.shares)[:, None] * np.vander(swing, count, increasing=True))[0]
        nodes, vectors = np.linalg.eigh(polynomials.T * swing @ polynomials)
        return list(zip(nodes.tolist(), (vectors[0] ** 2).tolist(), strict=True))


def smeared(image: Volume, orbit: Orbit, depth: float) -> Volume:
    """As a slow scan shows breaths of `depth` times the orbit's, but with all tissue where it is on average."""
    values, window = image.values.clone(), image.grid.window(*orbit.grid.bounds)
    assert window is not None
    values[window] = 0
    for swing, share in orbit.swings(SMEARS):
        values[window] += share * orbit.breath.scaled(-depth * swing).pull(image, image.grid[window]).values
    return Volume(values, image.grid)


def bony_offset(orbit: Orbit, body: Volume) -> DisplacementField:
    """The rigid part of the way to the mid-position, where tissue does not breathe: the patient has shifted by that.

    Of a phantom that moves as a whole, nothing can be said.
    """
    inside, points = body.resampled_to(orbit.grid).values > 0.5, orbit.grid.points(orbit.breath.device)
    still = inside & (orbit.breath.vectors.square().sum(0) < STILL_MM**2)
    if int(still.sum()) < max(LEAST_STILL * int(inside.sum()), 3):
        return orbit.breath.scaled(0)
    start, end = (each[still].double().cpu().numpy() for each in (points, orbit.mean.positions()))
    turn = points.new_tensor(Rotation.align_vectors(end - end.mean(0), start - start.mean(0))[0].as_matrix())
    moved = (points - points.new_tensor(start.mean(0))) @ turn.T + points.new_tensor(end.mean(0))
    return DisplacementField.from_positions(moved, orbit.grid, orbit.breath.to_frame)


def time_shares(percents: Sequence[float]) -> np.ndarray:
    """Each phase stands for the time halfway to the one before and the one after."""
    phases = np.asarray(percents, float) % 100
    order = phases.argsort(kind="stable")
    gaps = np.diff(phases[order], append=phases.min() + 100)
    return np.asarray((gaps + np.roll(gaps, 1)) / 200)[order.argsort()]


def from_mid_position(fields: Sequence[DisplacementField], weights: np.ndarray) -> list[DisplacementField]:
    """Fields that start at one phase, made to start at their weighted mean, which is what an average CT shows."""
    grid, shares = fields[0].grid, fields[0].vectors.new_tensor(weights / weights.sum())
    mean = replace(fields[0], vectors=torch.tensordot(shares, torch.stack([f.vectors for f in fields]), 1))
    origins = mean.nearest_preimage(grid.points(mean.device))[0]
    return [DisplacementField.from_positions(field(origins), grid, field.to_frame) for field in fields]
