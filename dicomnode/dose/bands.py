"""DVH bands and metric intervals: a DVH for each sampled course, then percentiles across them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dicomnode.dose.dvh import AT_LEAST, BINS, USUAL, Asked, Dvh, Region
from dicomnode.dose.metrics import Metric
from dicomnode.dose.ordering import ascending
from dicomnode.geometry.scatter import take
from dicomnode.geometry.volume import Volume

PERCENTILES = (2.5, 97.5)
CURVE = np.r_[0, 0.2, 0.5, 1, 2:99:2, 99, 99.5, 99.8, 100]  # the percentages of the volume at which a band is given
POINTS = 2000


@dataclass(frozen=True, eq=False)
class Band:
    """Each row is the dose at the volumes of CURVE, then the named metrics. NaN where the ROI is too small."""

    likely: Dvh
    rows: dict[str, np.ndarray]  # planned and likely; the 95% interval, low and high; the envelope, min and max
    names: tuple[str, ...]
    widths: np.ndarray  # of the samples' own 95% interval, before it is widened
    samples: np.ndarray  # such a row for each sampled course, where they are kept

    def metric(self, name: str) -> dict[str, float | None]:
        at = len(CURVE) + self.names.index(name)
        return {key: None if np.isnan(row[at]) else float(row[at]) for key, row in self.rows.items()}

    def width(self, name: str) -> float:
        return float(self.widths[len(CURVE) + self.names.index(name)])

    def sampled(self, name: str) -> np.ndarray:
        return self.samples[:, len(CURVE) + self.names.index(name)]

    def as_dvh(self, row: np.ndarray) -> Dvh:
        """Coarser than `likely`: it has the points of CURVE alone."""
        doses, mean_gy = np.maximum.accumulate(row[: len(CURVE)][::-1]), row[len(CURVE) + self.names.index("Dmean")]
        return Dvh(doses, CURVE[::-1] / 100 * self.likely.volume_cc[0], float(mean_gy))

    def without_samples(self) -> Band:
        return replace(self, samples=self.samples[:0].copy())

    def scaled(self, factor: float) -> Band:
        """Of a band whose metrics are all doses."""
        rows = {key: row * factor for key, row in self.rows.items()}
        return Band(self.likely.scaled(factor), rows, self.names, self.widths * factor, self.samples * factor)

    def curves(self) -> dict[str, np.ndarray]:
        return {key: row[: len(CURVE)] for key, row in self.rows.items()}


@dataclass(frozen=True, eq=False)
class Probe:
    """A few of a region's points, at which the samples are followed. Their DVHs' changes apply to the whole's."""

    region: Region
    points: Tensor
    shares: Tensor  # of the region's volume

    @classmethod
    def of(cls, region: Region, plan: Volume) -> Probe:
        """One point from each layer of the planned DVH. The layers are thinnest at its ends, where metrics look."""
        # Chance only breaks ties here. With numbers of its own, no ROI changes another's sampled courses.
        device, generator = region.points.device, torch.Generator().manual_seed(0)
        order = torch.randperm(len(region.points), generator=generator).to(device)
        order = order[ascending(plan.sample(region.points)[order])[1]]
        reached = region.weights_cc[order].cumsum(0) / region.weights_cc.sum()
        edges = (1 - torch.linspace(0, torch.pi, POINTS + 1, dtype=torch.float64, device=device).cos()) / 2
        chosen = torch.searchsorted(reached, (edges[1:] + edges[:-1]) / 2).clamp(max=len(order) - 1)
        return cls(region, region.points[order[chosen]], edges.diff().float())

    def band(self, planned: Dvh, likely: Volume, at_points: Tensor, sampled: Tensor, asked: Asked = USUAL) -> Band:
        """From the most likely dose, also at the points, and (point, sample) doses. The interval always holds it."""
        whole = self.region.dvh(likely)
        doses = torch.cat([at_points[None], sampled.amin(1)[None], sampled.amax(1)[None], sampled.T])
        found, centre = self._rows(doses, whole, asked), _row(whole, asked)
        # On a plateau all samples agree, but no DVH is finer than half of one of its bins.
        gray, size = whole.dose_gy[-1] / (2 * BINS), {"%": 100, "cc": whole.volume_cc[0]}
        steps = (0 if m.is_volume else gray / m.gray_per_unit(asked.prescription_gy) for m in asked.metrics)
        resolution = np.r_[np.full(len(CURVE), gray), [*steps]]
        most = np.r_[np.full(len(CURVE), np.inf), [size[m.unit] if m.is_volume else np.inf for m in asked.metrics]]
        shifted = (centre + found[1:] - found[0]).clip(0, most)
        # Weibull positions: with few samples the default ones give an interval that is too narrow.
        low, high = np.percentile(shifted[2:], PERCENTILES, axis=0, method="weibull")
        widths = high - low
        low, high = (np.minimum(low, centre) - resolution).clip(0), np.maximum(high, centre) + resolution
        envelope = {"min": np.minimum(shifted[:2].min(0), low), "max": np.maximum(shifted[:2].max(0), high)}
        rows = {"planned": _row(planned, asked), "likely": centre, "low": low, "high": high, **envelope}
        return Band(whole, rows, tuple(metric.name for metric in asked.metrics), widths, shifted[2:])

    def _rows(self, doses: Tensor, whole: Dvh, asked: Asked) -> np.ndarray:
        ordered, order = ascending(doses)
        shares = take(self.shares[None], order.flatten()).view_as(order)
        reached = shares.cumsum(1).sub_(shares, alpha=0.5)

        def dose_at(hottest: np.ndarray) -> Tensor:
            wanted = doses.new_tensor(1 - hottest).repeat(len(doses), 1)
            above = torch.searchsorted(reached, wanted).clamp_(1, len(self.shares) - 1)
            start, end = reached.gather(1, above - 1), reached.gather(1, above)
            along = ((wanted - start) / (end - start).clamp(min=1e-9)).clamp_(0, 1)
            return ordered.gather(1, above - 1).lerp(ordered.gather(1, above), along)

        def value(metric: Metric) -> Tensor:
            gray = metric.gray_per_unit(asked.prescription_gy)
            if metric.is_volume:
                counted = (doses >= metric.at * gray * AT_LEAST) ^ (metric.kind == "CV")
                return counted.float() @ self.shares * (100 if metric.unit == "%" else float(whole.volume_cc[0]))
            return (
                doses @ self.shares if metric.kind == "Dmean" else found[:, len(CURVE) + levels.index(metric)]
            ) / gray

        levels = [metric for metric in asked.metrics if not metric.is_volume and metric.kind != "Dmean"]
        found = dose_at(np.r_[CURVE / 100, [*map(whole.share_of, levels)]])
        return torch.column_stack([found[:, : len(CURVE)], *map(value, asked.metrics)]).cpu().numpy()


def _row(dvh: Dvh, asked: Asked) -> np.ndarray:
    return np.array([*dvh.dose_at(CURVE / 100), *(dvh.metric(m, asked.prescription_gy) for m in asked.metrics)], float)
