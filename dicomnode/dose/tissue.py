"""Sampled doses at chosen points of the planning anatomy."""

from __future__ import annotations

import torch
from torch import Tensor

from dicomnode.dose.accumulation import Accumulation, Day
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.sampling import Interpolation

AT_ONCE = 500_000  # points times samples


class Tissue:
    """Doses are (point, sample).

    Between its grid points, and in the voxels that straddle the skin, a planned dose can be read in more than one
    way. So every other sample takes the day's other reading.
    """

    def __init__(self, points: Tensor, accumulation: Accumulation, lattice: Grid, count: int) -> None:
        self.points, self._cloud = points, accumulation.static_cloud
        self._other = (torch.arange(count, device=points.device) % 2).float()
        self._interpolation = Interpolation(lattice, points)

    def received(self, day: Day, errors: Tensor) -> Tensor:
        """One fraction's dose: the most likely, plus the change that (sample, 3, z, y, x) errors make."""
        by_node, count = Interpolation.table(errors.transpose(0, 1).flatten(0, 1)), len(errors)
        likely, other = (volume.sample(self.points)[:, None] for volume in (day.dose, day.other_reading))
        centres, planned = day.field(self.points)[:, None], self._cloud.cubic.sample(self.points)[:, None]
        blank = self._cloud.blank.sample(self.points)[:, None] * day.cloud.blank_at(centres)
        at_mode = day.cloud.at(centres)
        before, doses = torch.where(at_mode.known, at_mode.gray, planned), likely.lerp(other, self._other)
        for start in range(0, len(doses), AT_ONCE // count):
            part = slice(start, start + AT_ONCE // count)
            moved = self._interpolation(by_node, part)
            found = day.cloud.at(moved.view(-1, 3, count).mT + centres[part])
            change = torch.where(found.known, found.gray, planned[part]) - before[part]
            doses[part] += change * (1 - blank[part] * (1 - self._other))
        return doses.clamp_(min=0)
