"""The dose that each piece of planning anatomy received, in the static dose cloud approximation.

A fraction gives the tissue at x the planned fraction dose at x + u(x), where u is what remains of
the day's displacement after the couch match.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import ndimage

from dicomnode.dose.schedule import Schedule
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.sampling import refine, resample
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.registration.posterior import UNSEEN_MM, Posterior, draw_unseen

DAY_TO_DAY_MM = 2.0  # the stated prior for a fraction without its own CBCT, along each axis
MOST_POOLS = 3
CLOUD_MM = 1.3
SKIN_MM = 6.0  # how far a planning system's body outline may lie inside ours


def past_the_skin(dose: Volume, body: Volume) -> tuple[Volume, torch.Tensor]:
    """The dose with the zeros outside the body replaced by the nearest dose inside, and where they were.

    Planning systems write zero in air. Tissue that moves there is irradiated all the same.
    """
    depth = ndimage.distance_transform_edt(body.numpy() > 0.5, sampling=body.grid.spacing[::-1])
    deep = Volume.from_numpy(depth, body.grid, dose.device).resampled_to(dose.grid).values > SKIN_MM
    blank = (dose.values <= 0) & ~deep
    if blank.all() or not blank.any():
        return dose, blank
    nearest = ndimage.distance_transform_edt(
        blank.cpu().numpy(), sampling=dose.grid.spacing[::-1], return_distances=False, return_indices=True
    )
    return Volume.from_numpy(dose.numpy()[tuple(nearest)], dose.grid, dose.device), blank


@dataclass(frozen=True, eq=False)
class Accumulation:
    plan: Volume  # the dose of the whole course, as planned
    body: Volume
    schedule: Schedule
    posteriors: Sequence[Posterior]  # one for each of the schedule's CBCTs
    fields: Sequence[DisplacementField]  # their modes, all on one grid

    @cached_property
    def planned(self) -> Volume:
        """The plan, scaled to the fractions that are counted."""
        return Volume(self.plan.values * (self.schedule.total / self.schedule.planned), self.plan.grid)

    @cached_property
    def _cloud(self) -> tuple[Volume, torch.Tensor]:
        # Every DVH interpolates linearly. Doing so here too would blur the moved dose twice and the planned once.
        extended, blank = past_the_skin(self.plan, self.body)
        values, grid = refine(extended.values[None], extended.grid, CLOUD_MM)
        return Volume(values[0], grid), blank

    def _counted(self) -> Iterator[tuple[int, Posterior, DisplacementField]]:
        rows = zip(self.schedule.counts, self.posteriors, self.fields, strict=True)
        return (row for row in rows if row[0])

    def _received(self, field: DisplacementField) -> tuple[torch.Tensor, torch.Tensor]:
        """One fraction's dose, and the tissue that left the dose grid, which keeps its planned dose."""
        cloud, blank = self._cloud
        positions = field.resampled_to(self.plan.grid).positions()
        gray, left = cloud.sample(positions), ~self.plan.grid.contains(positions)
        return torch.where(left | blank, self.plan.values, gray) / self.schedule.planned, left

    @cached_property
    def most_likely(self) -> tuple[Volume, Volume]:
        """The dose, and the share of the fractions in which each voxel's tissue was beyond the dose grid."""
        dose, beyond = torch.zeros_like(self.plan.values), torch.zeros_like(self.plan.values)
        for count, _, field in self._counted():
            gray, left = self._received(field)
            dose += count * gray
            beyond += count / self.schedule.total * left
        return Volume(dose, self.plan.grid), Volume(beyond, self.plan.grid)

    def imaged_share(self) -> Volume:
        """The share of the fractions for which a CBCT's field of view held each voxel."""
        share = torch.zeros_like(self.plan.values)
        for count, posterior, _ in self._counted():
            share += count / self.schedule.total * (posterior.imaged.resampled_to(self.plan.grid).values > 0.99)
        return Volume(share, self.plan.grid)

    def samples(self, generator: torch.Generator) -> Iterator[Volume]:
        """Whole-course doses, each from one posterior sample of every CBCT.

        Consecutive CBCTs are pooled, so that the last fraction of a course costs little more than the third.
        A sample is the most likely dose, plus the change that each pool's mean error makes at its mean position.
        """
        whole, device = self.fields[0].grid, self.plan.device
        window = whole.window(self.plan.grid.low - whole.spacing, self.plan.grid.high + whole.spacing)
        grid, rows = whole[window] if window else whole, list(self._counted())
        runs = np.array_split(np.arange(len(rows)), min(len(rows), MOST_POOLS))
        pools = [_Pool.of([rows[k] for k in run], grid) for run in runs]

        def dose(pool: _Pool, error: torch.Tensor | float) -> torch.Tensor:
            return pool.fractions * self._received(DisplacementField(pool.mode + error, grid, grid.frame))[0]

        rest = self.most_likely[0].values - sum(dose(pool, 0.0) for pool in pools)
        for number in range(len(self.posteriors[0].samples)):
            # Anatomy that no CBCT shows may be wrong in the same way every day, so it does not average out.
            unseen = UNSEEN_MM * draw_unseen(grid, generator, device)
            yield Volume(
                rest + sum(dose(pool, pool.error(number, unseen, generator)) for pool in pools), self.plan.grid
            )


@dataclass(frozen=True, eq=False)
class _Pool:
    """Means over the fractions of some CBCTs, on one grid."""

    grid: Grid
    fractions: int
    mode: torch.Tensor
    imaged: list[tuple[Posterior, torch.Tensor]]  # each CBCT with its weight in each voxel
    unseen: torch.Tensor
    day_to_day_mm: float

    @classmethod
    def of(cls, rows: Sequence[tuple[int, Posterior, DisplacementField]], grid: Grid) -> _Pool:
        fractions = sum(count for count, _, _ in rows)
        mode = torch.zeros(3, *grid.shape, device=rows[0][2].device)
        imaged, unseen = [], torch.zeros_like(mode[0])
        for count, posterior, field in rows:
            seen = posterior.imaged.resampled_to(grid).values
            mode += count / fractions * field.resampled_to(grid).vectors
            imaged.append((posterior, count / fractions * seen))
            unseen += count / fractions * (1 - seen**2).clamp(min=0).sqrt()
        # The mean of a CBCT's `count` days, each with its own variation, less that of the imaged one.
        variance = sum(count**2 * (1 - 1 / count) for count, _, _ in rows) / fractions**2
        return cls(grid, fractions, mode, imaged, unseen, DAY_TO_DAY_MM * variance**0.5)

    def error(self, number: int, unseen: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        error = self.unseen * unseen
        for posterior, weight in self.imaged:
            error.addcmul_(weight, resample(posterior.deviation(number), posterior.mesh.nodes, self.grid))
        if self.day_to_day_mm:
            error += self.day_to_day_mm * draw_unseen(self.grid, generator, error.device)
        return error
