"""The dose in the room during one fraction, which tissue collects wherever it lies."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dicomnode.geometry.distances import distance_to, nearest_in
from dicomnode.geometry.sampling import refine
from dicomnode.geometry.transforms import DisplacementField, RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.registration.posterior import Posterior

CLOUD_MM = 1.3
SKIN_MM = 6.0  # how far a planning system's body outline may lie inside ours
LARGEST_FACTOR = 2.5  # by which a recalculated dose can differ from the planned


class Found(NamedTuple):
    gray: Tensor
    known: Tensor  # false beyond the dose grid
    recalculated: Tensor


@dataclass(frozen=True, eq=False)
class Cloud:
    """Positions are in the planning frame, as the couch match places them."""

    linear: Volume  # continued past the skin
    cubic: Volume  # the same, refined
    blank: Volume  # 1 where the planning system wrote zero for air

    @classmethod
    def of(cls, dose: Volume, deep: Tensor) -> Cloud:
        """Planning systems write zero in air, but tissue that moves there is irradiated all the same.

        So zeros are replaced by the nearest dose, except where they are `deep` in the patient.
        """
        blank = (dose.values <= 0) & ~deep
        if blank.any() and not blank.all():
            _, nearest = nearest_in(~blank.cpu().numpy(), dose.grid.spacing)
            dose = Volume.from_numpy(dose.numpy().take(nearest), dose.grid, dose.device)
        # Every DVH interpolates linearly. Doing so here too would blur the moved dose twice and the planned once.
        values, grid = refine(dose.values[None], dose.grid, CLOUD_MM)
        return cls(dose, Volume(values[0], grid), Volume(blank.float(), dose.grid))

    def at(self, positions: Tensor, linearly: bool = False) -> Found:
        known = self.linear.grid.contains(positions)
        return Found((self.linear if linearly else self.cubic).sample(positions), known, torch.zeros_like(known))

    def blank_at(self, positions: Tensor) -> Tensor:
        """Whether tissue for which the plan has no dose has none here either. In the plan's cloud it never has."""
        return torch.ones(positions.shape[:-1], dtype=torch.bool, device=positions.device)


@dataclass(frozen=True, eq=False)
class RecalculatedCloud:
    """A dose that was computed on the day's CBCT. Where it says nothing, the planned cloud stands in."""

    day: Cloud  # in the CBCT's frame
    said: Volume
    to_scan: RigidTransform
    planned: Cloud
    ratio: float  # to the planned dose, where that is over half its maximum; NaN if the two do not meet there

    @classmethod
    def of(
        cls,
        dose: Volume,
        planned: Cloud,
        posterior: Posterior,
        mode: DisplacementField,
        depth: Volume,
        finite_range: bool,
    ) -> RecalculatedCloud:
        """`depth` is below the planning CT's skin. Only a beam of `finite_range` leaves tissue without any dose.

        Other zeros mark where the planning system did not compute: beyond its outline or its box.
        """
        positions = posterior.to_scan.inverse()(dose.grid.points(dose.device))
        seen, deep = posterior.imaged.sample(positions) > 0.999, depth.sample(2 * positions - mode(positions)) > SKIN_MM
        # The field of view is known only to a few millimetres, and an outline may stop short of its rim.
        core = seen if seen.all() else depth_in(Volume(seen.float(), dose.grid)).values > 2 * SKIN_MM
        given, expected = dose.values > 0, planned.linear.sample(positions, 0.0)
        spared = core & deep & finite_range
        skin = core & ~deep & (depth_in(Volume((~given).float(), dose.grid)).values <= SKIN_MM)
        # From the rim outward, a dose may be on tissue from the planning CT, or on nothing but air.
        plausible = (dose.values < LARGEST_FACTOR * expected) & (expected < LARGEST_FACTOR * dose.values)
        said = (given & (core | plausible)) | spared | skin
        hot = (core if core.any() else seen) & deep & (given | spared) & (expected >= planned.linear.values.max() / 2)
        ratio = float(dose.values[hot].sum() / expected[hot].sum())
        day = Cloud.of(Volume(dose.values * (core | plausible), dose.grid), spared)
        return cls(day, Volume(said.float(), dose.grid), posterior.to_scan, planned, ratio)

    def at(self, positions: Tensor, linearly: bool = False) -> Found:
        there, planned = self.to_scan(positions), self.planned.at(positions, linearly)
        said = self.said.sample(there, 0.0) > 0.5
        return Found(torch.where(said, self.day.at(there, linearly).gray, planned.gray), said | planned.known, said)

    def blank_at(self, positions: Tensor) -> Tensor:
        return self.day.blank.sample(self.to_scan(positions), 1.0) > 0


def depth_in(body: Volume) -> Volume:
    """Millimetres. Where nothing is outside, all is as deep as the grid is wide."""
    depth = distance_to(body.numpy() <= 0.5, body.grid.spacing).clip(max=np.linalg.norm(np.subtract(*body.grid.bounds)))
    return Volume.from_numpy(depth, body.grid, body.device)
