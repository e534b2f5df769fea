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
from dicomnode.geometry.sampling import resample
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.registration.posterior import UNSEEN_MM, Posterior, draw_unseen

DAY_TO_DAY_MM = 2.0  # the stated prior for a fraction without its own CBCT, along each axis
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
        return past_the_skin(self.plan, self.body)

    def _counted(self) -> Iterator[tuple[int, Posterior, DisplacementField]]:
        rows = zip(self.schedule.counts, self.posteriors, self.fields, strict=True)
        return (row for row in rows if row[0])

    def _received(self, field: DisplacementField) -> tuple[torch.Tensor, torch.Tensor]:
        """One fraction's dose, and the tissue that left the dose grid, which keeps its planned dose."""
        cloud, blank = self._cloud
        gray = field.pull(cloud, cloud.grid, outside=torch.nan).values
        left = gray.isnan()
        return torch.where(left | blank, self.plan.values, gray) / self.schedule.planned, left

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
        """Whole-course doses, each from one posterior sample of every CBCT."""
        whole, device = self.fields[0].grid, self.plan.device
        window = whole.window(self.plan.grid.low - whole.spacing, self.plan.grid.high + whole.spacing)
        grid = whole[window] if window else whole
        rows = [
            (count, posterior, field.resampled_to(grid).vectors, posterior.imaged.resampled_to(grid).values)
            for count, posterior, field in self._counted()
        ]
        for number in range(len(self.posteriors[0].samples)):
            # Anatomy that no CBCT shows may be wrong in the same way every day, so it does not average out.
            unseen = UNSEEN_MM * draw_unseen(grid, generator, device)
            dose = torch.zeros_like(self.plan.values)
            for count, posterior, mode, imaged in rows:
                vectors = mode + imaged * resample(posterior.deviation(number), posterior.mesh.nodes, grid)
                vectors += (1 - imaged**2).clamp(min=0).sqrt() * unseen
                if count > 1:
                    # The mean of `count` days, each with its own variation, less that of the imaged one.
                    vectors += DAY_TO_DAY_MM * np.sqrt(1 - 1 / count) * draw_unseen(grid, generator, device)
                dose += count * self._received(DisplacementField(vectors, grid, grid.frame))[0]
            yield Volume(dose, self.plan.grid)
