"""A course followed fraction by fraction: its most likely dose, and sampled courses beside it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dicomnode.dose import radiobiology
from dicomnode.dose.accumulation import Accumulation, Day
from dicomnode.dose.bands import PERCENTILES, POINTS, Band, Probe
from dicomnode.dose.dvh import USUAL, Asked, Dvh, Region
from dicomnode.dose.tissue import Tissue
from dicomnode.dose.variation import Variation
from dicomnode.geometry.threads import on_all_cores
from dicomnode.geometry.volume import Volume

VOXELS_AT_ONCE = 20_000_000  # times samples
MOST_POOLS, MOST_RATIOS_KEPT = 3, 4


@dataclass(frozen=True, eq=False)
class Outcome:
    """Of one ROI."""

    region: Region
    alpha_beta_gy: float
    history: list[Band] = field(default_factory=list)  # after each delivered fraction
    bands: dict[str, Band] = field(default_factory=dict)  # counted, projected, and eqd2 and bed of each
    # With breathing, of the fractions counted: the band if only the registration, or only the breathing, were unsure.
    split: dict[str, Band] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class CourseDose:
    """Over the fractions that are counted: those delivered or, if their number is unknown, all."""

    dose: Volume
    without_breathing: Volume
    squares: Volume  # the sum of the fractions' squared doses
    shares: dict[str, Volume]  # the means of `Day.shares`
    outcomes: list[Outcome]
    spread: Tensor  # half the width of the 95% interval, at each point that was to be mapped


@dataclass(frozen=True, eq=False)
class _Sums:
    """Of the doses so far and of their squares: most likely on the grid and at the probes, and sampled there."""

    done: int
    planned: Volume  # one fraction
    likely: Tensor
    at_points: Tensor
    sampled: Tensor
    by_registration: Tensor | None  # the sampled dose if the breathing were known
    _by_ratio: dict[float, tuple[Volume, Volume]] = field(default_factory=dict)

    def _effects(self, alpha_beta_gy: float) -> tuple[Volume, Volume]:
        """The BED of one planned fraction, and the most likely so far."""
        if (found := self._by_ratio.get(alpha_beta_gy)) is None:
            gray, grid = self.planned.values, self.planned.grid
            first, second = (
                radiobiology.bed(sums[0], sums[1], alpha_beta_gy) for sums in ((gray, gray**2), self.likely)
            )
            found = Volume(first, grid), Volume(second, grid)
            if len(self._by_ratio) < MOST_RATIOS_KEPT:
                self._by_ratio[alpha_beta_gy] = found
        return found

    def record(
        self, stages: Sequence[str], in_history: bool, asked: Asked, roi: tuple[int, tuple[Probe, Dvh, Outcome]]
    ) -> None:
        k, (probe, plan, outcome) = roi
        own, grid, ratio = slice(k * POINTS, (k + 1) * POINTS), self.planned.grid, outcome.alpha_beta_gy
        dose, centre, sampled = Volume(self.likely[0], grid), self.at_points[:, own], self.sampled[:, own]
        band = probe.band(plan.scaled(self.done), dose, centre[0], sampled[0], asked)
        if in_history:
            outcome.history.append(band.without_samples())
        if "counted" in stages and self.by_registration is not None:
            registered = self.by_registration[own]
            for source, part in (
                ("registration", registered),
                ("breathing", centre[0, :, None] + sampled[0] - registered),
            ):
                outcome.split[source] = probe.band(plan, dose, centre[0], part, asked)
        if stages:
            of_the_plan, effect = self._effects(ratio)
            at, each = (radiobiology.bed(sums[0], sums[1], ratio) for sums in (centre, sampled))
            bed = probe.band(probe.region.dvh(of_the_plan).scaled(self.done), effect, at, each).without_samples()
            for stage in stages:
                outcome.bands.update(
                    {stage: band, f"{stage} bed": bed, f"{stage} eqd2": bed.scaled(1 / (1 + 2 / ratio))}
                )


def follow_course(
    accumulation: Accumulation,
    variation: Variation,
    regions: Sequence[Region],
    alpha_beta_gy: Sequence[float],
    asked: Asked = USUAL,
    mapped: Tensor | None = None,
) -> CourseDose:
    """The regions are those with some part in the dose grid."""
    schedule, planned, grid = accumulation.schedule, accumulation.per_fraction, accumulation.plan.grid
    probes = [*on_all_cores(partial(Probe.of, plan=planned), regions)]
    outcomes = [Outcome(*pair) for pair in zip(regions, alpha_beta_gy, strict=True)]
    plans = [region.dvh(planned) for region in regions]
    mapped = planned.values.new_empty(0, 3) if mapped is None else mapped
    points = torch.cat([*(probe.points for probe in probes), mapped])
    tissue = Tissue(points, accumulation, variation.lattice, variation.count)

    likely, sampled = planned.values.new_zeros(2, *grid.shape), points.new_zeros(2, len(points), variation.count)
    at_points, shares = points.new_zeros(2, len(points)), dict[str, Tensor]()
    still, by_registration = torch.zeros_like(likely[0]), points.new_zeros(())
    for done, (day, errors) in enumerate(zip(accumulation.days(), variation, strict=True), 1):
        received = tissue.received(day, errors, slice(done - 1, done))
        doses = day.dose.values, day.dose.sample(points), received[0]
        for sums, dose in zip((likely, at_points, sampled), doses, strict=True):
            sums[0] += dose
            sums[1].addcmul_(dose, dose)
        if done <= schedule.total:
            still += day.without_breathing.values
            by_registration = by_registration + received[1] if accumulation.breathing else by_registration
            shares = {name: shares.get(name, 0.0) + where / schedule.total for name, where in day.shares.items()}
        if done == schedule.total:
            counted, drawn = likely.clone(), sampled[0, len(probes) * POINTS :].cpu().numpy()
            low, high = np.percentile(drawn, PERCENTILES, axis=1, method="weibull") if len(mapped) else np.empty((2, 0))
        stages = [name for name, at in (("counted", schedule.total), ("projected", schedule.planned)) if at == done]
        in_history = done <= (schedule.delivered or 0)
        if stages or in_history:
            so_far = _Sums(
                done, planned, likely, at_points, sampled, by_registration if accumulation.breathing else None
            )
            list(
                on_all_cores(
                    partial(so_far.record, stages, in_history, asked),
                    enumerate(zip(probes, plans, outcomes, strict=True)),
                )
            )
    means = {name: Volume(share, grid) for name, share in shares.items()}
    total, squares = (Volume(values, grid) for values in counted)
    return CourseDose(total, Volume(still, grid), squares, means, outcomes, points.new_tensor((high - low) / 2))


def voxel_bounds(accumulation: Accumulation, variation: Variation, likely: Volume) -> tuple[Volume, Volume]:
    """The 95% interval of the counted dose in each voxel, widened where needed to hold the most likely dose.

    Following every fraction in every voxel would take too long. So consecutive fractions are pooled, and each
    pool's mean error acts on its middle fraction.
    """
    schedule, errors = accumulation.schedule, iter(variation)
    pools: list[tuple[slice, Day, Tensor]] = []
    for run in np.array_split(np.arange(schedule.total), min(schedule.total, MOST_POOLS)):
        mean = sum((next(errors) for _ in run), likely.values.new_zeros(())) / len(run)
        pools.append((slice(run[0], run[-1] + 1), accumulation.day(schedule.images[run[len(run) // 2]]), mean))
    points, centre = likely.grid.points(likely.device).reshape(-1, 3), likely.values.flatten()
    bounds = torch.stack([centre, centre])
    near_body = accumulation.body.resampled_to(likely.grid, 4.0).values.flatten() > 0.01
    for part in near_body.nonzero()[:, 0].split(VOXELS_AT_ONCE // variation.count):
        tissue, doses = Tissue(points[part], accumulation, variation.lattice, variation.count), centre[part, None]
        for fractions, day, error in pools:
            change = tissue.received(day, error, fractions)[0] - day.dose.values.flatten()[part, None]
            doses = doses + (fractions.stop - fractions.start) * change
        bounds[:, part] = bounds.new_tensor(np.percentile(doses.cpu().numpy(), PERCENTILES, axis=1, method="weibull"))
    low, high = bounds[0].minimum(centre).clamp(min=0), bounds[1].maximum(centre)
    return Volume(low.view(likely.grid.shape), likely.grid), Volume(high.view(likely.grid.shape), likely.grid)
