"""Sampled doses at chosen points of the planning anatomy."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from dicomnode.dose.accumulation import Accumulation, Day
from dicomnode.dose.breathing import along, collected
from dicomnode.dose.daily_breathing import SWINGS
from dicomnode.geometry.ensemble import Displacing, by_node
from dicomnode.geometry.grid import Grid

AT_ONCE = 500_000  # points times samples


class Tissue:
    """Doses are (point, sample).

    Between its grid points, and in the voxels that straddle the skin, a planned dose can be read in more than one
    way. So every other sample takes the day's other reading, and a quarter the cubic at the point itself: a DVH's
    linear interpolation rounds off the dose's shoulders.
    """

    def __init__(self, points: Tensor, accumulation: Accumulation, lattice: Grid, count: int) -> None:
        self.points, self._cloud, self._breathing = points, accumulation.static_cloud, accumulation.breathing
        self._other = (torch.arange(count, device=points.device) % 2).float()
        self._direct = (torch.arange(count, device=points.device) % 4 == 2).float()
        self._displacing, self._planned = Displacing(lattice, points), self._cloud.cubic.sample(points)[:, None]
        self._blank = self._cloud.blank.sample(points)[:, None]

    def received(self, day: Day, errors: Tensor, fractions: slice) -> Tensor:
        """One fraction's dose: the most likely, plus the change that (sample, 3, z, y, x) errors make.

        With breathing there are two, along a first axis: with the mean sampled breath of those fractions, and with
        the most likely breath.
        """
        errors, count = by_node(errors), len(errors)
        likely, other = (volume.sample(self.points)[:, None] for volume in (day.dose, day.other_reading))
        centres, planned = day.field(self.points)[:, None], self._planned
        blank = self._blank * day.cloud.blank_at(centres)
        doses = likely.new_empty(2 if self._breathing else 1, len(likely), count)
        for start in range(0, len(self.points), AT_ONCE // count):
            part = slice(start, start + AT_ONCE // count)
            moved = self._displacing(errors, centres[part, 0], part)
            if self._breathing:
                before, after = self._with_breathing(
                    day, self.points[part], fractions, centres[part], moved, planned[part]
                )
            else:
                before, after = (collected(day.cloud, at, planned[part]) for at in (centres[part], moved))
            change = after.sub_(before).addcmul_(self._direct, (before - likely[part]) * (blank[part] == 0))
            kept = torch.addcmul(self._other.new_ones(()), blank[part], self._other - 1)
            doses[:, part] = change.mul_(kept).add_(likely[part]).addcmul_(self._other, other[part] - likely[part])
        return doses.clamp_(min=0)

    def _with_breathing(
        self, day: Day, points: Tensor, fractions: slice, centres: Tensor, moved: Tensor, planned: Tensor
    ) -> tuple[Tensor, Tensor]:
        assert self._breathing
        breaths, orbit = self._breathing.motions.breaths(points), self._breathing.motions.orbit
        dose = partial(along, day.cloud, swings=orbit.swings(SWINGS), planned=planned)
        imaged = day.imaged.sample(points)[:, None, None]
        shift = breaths.deviations(orbit.mean_state).lerp(self._breathing.misses[:, None] * breaths.sampled, imaged)
        todays = self._breathing.ratios[fractions].mean(0)[:, None] * breaths.sampled
        return dose(centres, breaths.likely), torch.stack([dose(moved + shift, todays), dose(moved, breaths.likely)])
