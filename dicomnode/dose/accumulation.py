"""The dose that each piece of planning anatomy most likely received.

A fraction gives the tissue at x the dose of its cloud at x + u(x), where u is what remains of the day's
displacement after the couch match. Tissue that breathes swings about that place.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from dicomnode.dose.breathing import over_the_cycle
from dicomnode.dose.clouds import SKIN_MM, Cloud, RecalculatedCloud, depth_in
from dicomnode.dose.daily_breathing import DailyBreathing
from dicomnode.dose.schedule import Schedule
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.motion.orbit import Orbit
from dicomnode.registration.posterior import Posterior


@dataclass(frozen=True, eq=False)
class Day:
    """One fraction with the anatomy of one CBCT. The volumes are on the plan's grid."""

    cloud: Cloud | RecalculatedCloud
    field: DisplacementField  # to the mid-position
    imaged: Volume  # as the posterior has it, on its own grid
    dose: Volume
    without_breathing: Volume
    other_reading: Volume  # interpolated linearly, and with dose where the plan has zero for air
    shares: dict[str, torch.Tensor]  # where the tissue was imaged, left the dose grid, or had a recalculated dose


@dataclass(frozen=True, eq=False)
class Accumulation:
    plan: Volume  # the dose of the whole course, as planned
    body: Volume
    schedule: Schedule
    posteriors: Sequence[Posterior]  # one for each of the schedule's CBCTs
    fields: Sequence[DisplacementField]  # their modes
    # By CBCT: reads one fraction's dose in that CBCT's frame. A course's would not all fit in memory.
    recalculated: Mapping[int, Callable[[], Volume]] = field(default_factory=dict)
    finite_range: bool = False  # of the beams: protons, ions and electrons
    breathing: DailyBreathing | None = None

    @cached_property
    def _depth(self) -> Volume:
        return depth_in(self.body)

    @cached_property
    def per_fraction(self) -> Volume:
        return Volume(self.plan.values / self.schedule.planned, self.plan.grid)

    @cached_property
    def static_cloud(self) -> Cloud:
        return Cloud.of(self.per_fraction, self._depth.resampled_to(self.plan.grid).values > SKIN_MM)

    def recalculated_cloud(self, number: int) -> RecalculatedCloud:
        day = self.posteriors[number], self.fields[number]
        return RecalculatedCloud.of(
            self.recalculated[number](), self.static_cloud, *day, self._depth, self.finite_range
        )

    def day(self, number: int, mode: DisplacementField | None = None) -> Day:
        """By our field, or by another. Tissue that leaves the dose grid keeps its planned dose."""
        posterior, mode, grid = self.posteriors[number], mode or self.fields[number], self.plan.grid
        cloud = self.recalculated_cloud(number) if number in self.recalculated else self.static_cloud
        positions, planned = mode.resampled_to(grid).positions(), self.per_fraction.values
        found, blank = cloud.at(positions), (self.static_cloud.blank.values > 0) & cloud.blank_at(positions)
        shares = {
            "imaged": posterior.imaged.resampled_to(grid).values > 0.99,
            "left_dose_grid": ~found.known,
            "recalculated": found.recalculated,
        }
        gray = torch.where(found.known & ~blank, found.gray, planned)
        other = torch.where(found.known, cloud.at(positions, linearly=True).gray, self.static_cloud.linear.values)
        still = Volume(gray, grid)
        day = Day(cloud, mode, posterior.imaged, still, still, Volume(other, grid), shares)
        return self._breathed(day, blank, self.breathing.motions.orbit) if self.breathing else day

    def _breathed(self, day: Day, blank: torch.Tensor, orbit: Orbit) -> Day:
        grid, nodes, still = self.plan.grid, day.field.grid, day.dose.values
        unseen = orbit.mean.resampled_to(nodes).vectors * (1 - day.imaged.resampled_to(nodes).values)
        middle = replace(day.field, vectors=day.field.vectors + unseen)
        shifts = middle.resampled_to(grid).positions() - orbit.mean.resampled_to(grid).positions()
        gray, beyond = over_the_cycle(day.cloud, orbit, shifts, self.per_fraction)
        dose = Volume(torch.where(blank, still, gray), grid)
        other = Volume((day.other_reading.values + dose.values - still).clamp_(min=0), grid)
        return replace(
            day, field=middle, dose=dose, other_reading=other, shares=day.shares | {"left_dose_grid": beyond}
        )

    def days(self) -> Iterator[Day]:
        """For every planned fraction in turn. Fractions that share a CBCT share the object."""
        latest = None
        for number in self.schedule.images:
            if number != latest:
                latest, day = number, self.day(number)
            yield day
