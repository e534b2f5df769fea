"""The dose that breathing tissue collects from a cloud that stands still, by the time that it spends in each place.

No account is taken of when each part of the cloud is delivered: there is no interplay.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from dicomnode.dose.bands import Band, Probe
from dicomnode.dose.clouds import Cloud, RecalculatedCloud
from dicomnode.dose.dvh import Asked, Region
from dicomnode.geometry.volume import Volume
from dicomnode.motion.orbit import Orbit
from dicomnode.motion.samples import Motions

Swings = Sequence[tuple[float, float]]  # as `Orbit.swings` gives them
SAMPLES, SWINGS = 256, 6


def collected(cloud: Cloud | RecalculatedCloud, positions: Tensor, planned: Tensor) -> Tensor:
    """Tissue that is beyond the dose grid keeps its planned dose."""
    found = cloud.at(positions)
    return torch.where(found.known, found.gray, planned)


def over_the_cycle(
    cloud: Cloud | RecalculatedCloud, orbit: Orbit, shifts: Tensor | float, planned: Volume
) -> tuple[Tensor, Tensor]:
    """For the tissue of each voxel, with further (z, y, x, 3) shifts: its dose, and its time beyond the dose grid."""
    gray, beyond = torch.zeros_like(planned.values), torch.zeros_like(planned.values)
    for field, share in zip(orbit.fields, orbit.shares, strict=True):
        found = cloud.at(field.resampled_to(planned.grid).positions().add_(shifts))
        gray.add_(torch.where(found.known, found.gray, planned.values), alpha=share)
        beyond.add_(~found.known, alpha=share)
    return gray, beyond


def along(
    cloud: Cloud | RecalculatedCloud, centres: Tensor, breaths: Tensor, swings: Swings, planned: Tensor
) -> Tensor:
    """For tissue that swings to and fro about its mid-position, on a straight line. Samples are followed so."""
    starts, steps = (each.movedim(-1, 0).contiguous() for each in (centres, breaths))  # which kernels read as it lies
    doses = (
        collected(cloud, starts.add(steps, alpha=swing).movedim(0, -1), planned).mul_(share) for swing, share in swings
    )
    return reduce(Tensor.add_, doses)


@dataclass(frozen=True, eq=False)
class BreathingDose:
    """A plan's dose on the planning anatomy, for a patient who lies as planned and breathes."""

    planned: Volume
    dose: Volume
    beyond: Volume  # the share of the time outside the dose grid
    cloud: Cloud
    motions: Motions

    @classmethod
    def of(cls, planned: Volume, cloud: Cloud, motions: Motions) -> BreathingDose:
        gray, beyond = over_the_cycle(cloud, motions.orbit, 0.0, planned)
        dose = Volume(torch.where(cloud.blank.values > 0, planned.values, gray), planned.grid)
        return cls(planned, dose, Volume(beyond, planned.grid), cloud, motions.first(SAMPLES))

    def band(self, region: Region, asked: Asked) -> Band:
        probe, orbit = Probe.of(region, self.planned), self.motions.orbit
        points, swings = probe.points, orbit.swings(SWINGS)
        breaths, centres = self.motions.breaths(points), orbit.mean(points)[:, None]
        planned, likely = self.cloud.cubic.sample(points)[:, None], self.dose.sample(points)
        change = along(self.cloud, centres + breaths.deviations(orbit.mean_state), breaths.sampled, swings, planned)
        change -= along(self.cloud, centres, breaths.likely, swings, planned)
        sampled = (likely[:, None] + change * (1 - self.cloud.blank.sample(points)[:, None])).clamp_(min=0)
        return probe.band(region.dvh(self.planned), self.dose, likely, sampled, asked)
