"""Whole breathing motions that a patient may have, sampled around the most likely one.

In a sample, the tissue at x has the whole breath V = r W + e, where W is the most likely one, r a ratio of amplitudes
and e the error of the model or the registration. In the state t it lies (t - c') V - (t - c) W from its most likely
place, where c is the planning anatomy's most likely state and c' the sample's.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dicomnode.geometry.grid import Grid
from dicomnode.geometry.sampling import sample
from dicomnode.motion.orbit import Orbit
from dicomnode.motion.population import PopulationModel, basis, lung_coordinates

COUNT = 2048
USUAL_SPREAD = 0.2  # the stated prior: of the logarithm of one day's amplitude, about the patient's own
MEASURED_ERROR_MM = 1.0  # and along each axis, of a breath that was registered
WAVES, WAVE_MM = 48, 20.0  # of the error's fine part, and its correlation length
MOST_DEVIATIONS = 3.0
SHALLOW_MM = 5.0  # below this excursion, of which nothing is known, the error falls in proportion


@dataclass(frozen=True, eq=False)
class Errors:
    """Smooth random fields, as sums of a few functions of position, so that any point can be asked for."""

    terms: Callable[[Tensor], Tensor]  # (n, term) of (n, 3) points
    coefficients: Tensor  # (term, sample, 3)
    size_mm: Callable[[Tensor], Tensor]  # of each sample, by its ratio of amplitudes
    mobility: tuple[Tensor, Grid] | None = (
        None  # (3, z, y, x): a factor along each axis, such as 0 where tissue is held
    )

    @classmethod
    def of_registration(cls, generator: torch.Generator) -> Errors:
        waves, coefficients = _waves(generator)
        return cls(waves, coefficients, lambda ratios: MEASURED_ERROR_MM * ratios)

    @classmethod
    def between_patients(
        cls, population: PopulationModel, lung_points: np.ndarray, diaphragm_mm: float, generator: torch.Generator
    ) -> Errors:
        """How one patient's motion differs from the typical. With few patients known, that has Student's tails."""
        waves, fine = _waves(generator)
        modes, patients = torch.tensor(population.modes, dtype=torch.float32), len(population.excursions_mm)
        coarse = torch.einsum("sm,mtk->tsk", torch.randn(COUNT, len(modes), generator=generator), modes)
        tails = torch.randn(COUNT, patients - 1, generator=generator).square().mean(1, keepdim=True).rsqrt()
        coefficients = torch.cat([coarse, fine * fine.new_tensor(population.remainder)])
        corners = np.repeat(np.percentile(lung_points, [1, 99], axis=0), 2, axis=0)

        def terms(points: Tensor) -> Tensor:
            polynomial = points.new_tensor(basis(lung_coordinates(points.cpu().numpy(), corners)))
            return torch.cat([polynomial, waves(points)], dim=1)

        def size_mm(ratios: Tensor) -> Tensor:
            """The variance grows in proportion to the excursion, as the fit's weights assume."""
            depth_mm = diaphragm_mm * ratios
            return (population.excursions_mm.mean() * depth_mm * (depth_mm / SHALLOW_MM).clamp(max=1)).sqrt()

        return cls(terms, (1 + 1 / patients) ** 0.5 * tails * coefficients, size_mm)

    def at(self, points: Tensor, ratios: Tensor) -> Tensor:
        """Shaped (point, sample, 3)."""
        found = torch.tensordot(
            self.terms(points), self.coefficients.to(points.device) * self.size_mm(ratios)[:, None], 1
        )
        return found * sample(*self.mobility, points)[:, None] if self.mobility else found


def _waves(generator: torch.Generator) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """Random Fourier features: unit variance everywhere, and a Gaussian correlation."""
    numbers = torch.randn(3, WAVES, generator=generator) / WAVE_MM

    def terms(points: Tensor) -> Tensor:
        angles = points @ numbers.to(points.device)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    return terms, torch.randn(2 * WAVES, COUNT, 3, generator=generator) / WAVES**0.5


@dataclass(frozen=True, eq=False)
class Motions:
    orbit: Orbit
    ratios: Tensor  # (sample,)
    own_states: Tensor  # (sample,)
    errors: Errors

    @classmethod
    def around(cls, orbit: Orbit, errors: Errors, spread: float, state_known: bool, seed: int) -> Motions:
        """`spread` is of the amplitude's logarithm. A CT of unknown state was taken at any time of the cycle."""
        # Sobol's points, so that the first few samples are as even as all.
        depth, time = torch.quasirandom.SobolEngine(2, scramble=True, seed=seed).draw(COUNT).T
        ratios = (spread * torch.special.ndtri(depth).clamp(-MOST_DEVIATIONS, MOST_DEVIATIONS)).exp()
        order = orbit.states.argsort()
        reached = orbit.shares[order].cumsum() - orbit.shares[order] / 2
        states = np.full(COUNT, orbit.own_state) if state_known else np.interp(time, reached, orbit.states[order])
        return cls(orbit, ratios.to(orbit.breath.device), orbit.breath.vectors.new_tensor(states), errors)

    def from_exhale(self) -> Motions:
        """Of an anatomy that was scanned during the most likely breath: another breath starts where that one did."""
        return replace(self, own_states=self.own_states / self.ratios)

    def centred(self) -> Motions:
        orbit = self.orbit.centred()
        return replace(self, orbit=orbit, own_states=torch.full_like(self.own_states, orbit.own_state))

    def gated(self, end: float) -> Motions:
        return replace(self, orbit=self.orbit.gated(end))

    def first(self, count: int) -> Motions:
        errors = replace(self.errors, coefficients=self.errors.coefficients[:, :count])
        return Motions(self.orbit, self.ratios[:count], self.own_states[:count], errors)

    def __len__(self) -> int:
        return len(self.ratios)

    def breaths(self, points: Tensor) -> Breaths:
        likely = self.orbit.travel_mm(points)[:, None]
        return Breaths(self, likely, self.ratios[:, None] * likely + self.errors.at(points, self.ratios))

    def regions(self, points: Tensor, state: float, confidence: float) -> tuple[Tensor, Tensor]:
        """For each point, an ellipsoid around its most likely place that holds that share of the samples.

        It is a (3, 3) mean square deviation, and the limit of the squared Mahalanobis distance.
        """
        found = [ellipsoids(self.breaths(part).deviations(state), confidence) for part in points.split(1000)]
        return torch.cat([each[0] for each in found]), torch.cat([each[1] for each in found])


@dataclass(frozen=True, eq=False)
class Breaths:
    """Of some points, from end-exhale to end-inhale."""

    motions: Motions
    likely: Tensor  # (point, 1, 3)
    sampled: Tensor  # (point, sample, 3)

    def deviations(self, state: float) -> Tensor:
        """From the most likely place in that state, shaped (point, sample, 3)."""
        own, likely_own = self.motions.own_states[:, None], self.motions.orbit.own_state
        return (self.sampled * (state - own).expand(-1, 3).contiguous()).sub_(self.likely, alpha=state - likely_own)


def ellipsoids(deviations: Tensor, confidence: float) -> tuple[Tensor, Tensor]:
    """Of (point, sample, 3) deviations, which are not Gaussian: so the limit is counted, and not taken from a table."""
    squares = deviations.mT @ deviations / deviations.shape[1] + 1e-4 * torch.eye(3, device=deviations.device)
    distances = (deviations @ torch.linalg.inv(squares) * deviations).sum(-1)
    return squares, distances.quantile(confidence, dim=1)
