"""DVH bands and metric intervals: a DVH for each sampled course, then percentiles across them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dicomnode.dose.dvh import BINS, METRICS, Dvh, Region
from dicomnode.dose.metrics import STANDARD
from dicomnode.geometry.volume import Volume

PERCENTILES = (2.5, 97.5)
CURVE = np.r_[0, 0.2, 0.5, 1, 2:99:2, 99, 99.5, 99.8, 100]  # the percentages of the volume at which a band is given
POINTS = 2000


@dataclass(frozen=True, eq=False)
class Band:
    """Each row is the dose at the volumes of CURVE, then at METRICS. One that the ROI is too small for is NaN."""

    likely: Dvh
    rows: dict[str, np.ndarray]  # planned and likely; the 95% interval, low and high; the envelope, min and max

    def metric(self, name: str) -> dict[str, float | None]:
        at = len(CURVE) + METRICS.index(name)
        return {key: None if np.isnan(row[at]) else float(row[at]) for key, row in self.rows.items()}

    def scaled(self, factor: float) -> Band:
        return Band(self.likely.scaled(factor), {key: row * factor for key, row in self.rows.items()})

    def curves(self) -> dict[str, np.ndarray]:
        return {key: row[: len(CURVE)] for key, row in self.rows.items()}


@dataclass(frozen=True, eq=False)
class Probe:
    """A few of a region's points, at which the samples are followed. Their DVHs' changes apply to the whole's."""

    region: Region
    points: Tensor
    shares: Tensor  # of the region's volume

    @classmethod
    def of(cls, region: Region, plan: Volume, generator: torch.Generator) -> Probe:
        """One point from each layer of the planned DVH. The layers are thinnest at its ends, where metrics look."""
        device = region.points.device
        order = torch.randperm(len(region.points), generator=generator).to(device)
        order = order[plan.sample(region.points[order]).argsort(stable=True)]
        reached = region.weights_cc[order].cumsum(0) / region.weights_cc.sum()
        edges = (1 - torch.linspace(0, torch.pi, POINTS + 1, dtype=torch.float64, device=device).cos()) / 2
        chosen = torch.searchsorted(reached, (edges[1:] + edges[:-1]) / 2).clamp(max=len(order) - 1)
        return cls(region, region.points[order[chosen]], edges.diff().float())

    def band(self, planned: Dvh, likely: Volume, at_points: Tensor, sampled: Tensor) -> Band:
        """From the most likely dose, also at the points, and (point, sample) doses. The interval always holds it."""
        whole = self.region.dvh(likely)
        doses = torch.cat([at_points[None], sampled.amin(1)[None], sampled.amax(1)[None], sampled.T])
        found, centre = self._rows(doses, whole), _row(whole)
        least, most, *drawn = (centre + found[1:] - found[0]).clip(0)
        # Weibull positions: with few samples the default ones give an interval that is too narrow.
        low, high = np.percentile(drawn, PERCENTILES, axis=0, method="weibull")
        # On a plateau all samples agree, but no DVH is finer than half of one of its bins.
        resolution = whole.dose_gy[-1] / (2 * BINS)
        low, high = (np.minimum(low, centre) - resolution).clip(0), np.maximum(high, centre) + resolution
        bounds = {"low": low, "high": high, "min": np.minimum(least, low), "max": np.maximum(most, high)}
        return Band(whole, {"planned": _row(planned), "likely": centre, **bounds})

    def _rows(self, doses: Tensor, whole: Dvh) -> np.ndarray:
        hottest = [whole.share_of(metric) for metric in STANDARD if metric.kind != "Dmean"]
        ordered, order = doses.sort(dim=1, descending=True)
        shares = self.shares[order]
        reached, wanted = shares.cumsum(1) - shares / 2, doses.new_tensor(np.r_[CURVE / 100, hottest])
        above = torch.searchsorted(reached, wanted.repeat(len(doses), 1)).clamp_(1, len(self.shares) - 1)
        start, end = reached.gather(1, above - 1), reached.gather(1, above)
        along = ((wanted - start) / (end - start).clamp(min=1e-9)).clamp_(0, 1)
        at_volumes = ordered.gather(1, above - 1).lerp(ordered.gather(1, above), along).cpu().numpy()
        return np.insert(at_volumes, len(CURVE) + METRICS.index("Dmean"), (doses @ self.shares).cpu().numpy(), axis=1)


def _row(dvh: Dvh) -> np.ndarray:
    return np.array([*dvh.dose_at(CURVE / 100), *map(dvh.metric, STANDARD)], float)
