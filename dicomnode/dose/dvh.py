"""Dose-volume histograms. One engine serves planned, delivered and sampled doses."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dicomnode.dose.metrics import STANDARD, Metric
from dicomnode.dose.quadrature import Placement, weighted_points
from dicomnode.geometry.compiled import compiles, serial
from dicomnode.geometry.grid import require_frame
from dicomnode.geometry.scatter import kept
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.volume import Volume

METRICS = tuple(metric.name for metric in STANDARD)
WHOLE = 0.999  # the coverage from which an ROI counts as inside the dose grid
BINS = 2000  # at least, between the least dose and the greatest
ROUND_WIDTHS = np.outer(10.0 ** np.arange(-5, 40), [1, 2, 5]).ravel()
AT_LEAST = 1 - 2e-6  # a dose that is this near to a level has reached it: grids are in single precision


@dataclass(frozen=True)
class Asked:
    """The metrics to give, and the dose that their percentages are of."""

    metrics: tuple[Metric, ...] = STANDARD
    prescription_gy: float | None = None

    @classmethod
    def also(cls, names: Iterable[str], prescription_gy: float | None) -> Asked:
        return cls(tuple(dict.fromkeys([*STANDARD, *map(Metric.parse, names)])), prescription_gy)

    @property
    def answerable(self) -> Asked:
        return replace(self, metrics=tuple(m for m in self.metrics if self.prescription_gy or not m.needs_prescription))


USUAL = Asked()


@dataclass(frozen=True, eq=False)
class Dvh:
    """The cumulative histogram of the part of an ROI that lies in the dose grid."""

    dose_gy: np.ndarray  # ascending, from the least dose to the greatest
    volume_cc: np.ndarray  # that receives at least each dose
    mean_gy: float

    def volume_at(self, dose_gy: np.ndarray) -> np.ndarray:
        level = dose_gy * AT_LEAST
        return np.where(level <= self.dose_gy[0], self.volume_cc[0], np.interp(level, self.dose_gy, self.volume_cc))

    def dose_at(self, share: np.ndarray) -> np.ndarray:
        """The least dose in the hottest share of the volume."""
        return np.where(
            share >= 1, self.dose_gy[0], np.interp(-share * self.volume_cc[0], -self.volume_cc, self.dose_gy)
        )

    def scaled(self, factor: float) -> Dvh:
        return Dvh(self.dose_gy * factor, self.volume_cc, self.mean_gy * factor)

    def share_of(self, metric: Metric) -> float:
        """The hottest share of the volume that a dose metric other than the mean asks for."""
        if metric.kind in ("Dmin", "Dmax"):
            return float(metric.kind == "Dmin")
        share = metric.at / (100 if metric.of == "%" else float(self.volume_cc[0]))
        return 1 - share if metric.kind == "DC" else share

    def metric(self, metric: Metric, prescription_gy: float | None = None) -> float | None:
        """In the metric's unit. None if the ROI is smaller than it asks for."""
        gray, whole = metric.gray_per_unit(prescription_gy), float(self.volume_cc[0])
        if metric.is_volume:
            hot = float(self.volume_at(np.array(metric.at * gray)))
            return (whole - hot if metric.kind == "CV" else hot) * (100 / whole if metric.unit == "%" else 1)
        if metric.kind == "Dmean":
            return float(self.mean_gy) / gray
        share = self.share_of(metric)
        return float(self.dose_at(np.array(share))) / gray if -1e-9 <= share <= 1 + 1e-9 else None

    def metrics(self, asked: Asked) -> dict[str, float | None]:
        return {metric.name: self.metric(metric, asked.prescription_gy) for metric in asked.metrics}


@dataclass(frozen=True, eq=False)
class Region:
    """A structure as weighted points, of which those inside a dose grid are kept."""

    structure: Structure
    points: Tensor  # (n, 3), in the dose's frame
    weights_cc: Tensor  # (n,)

    @classmethod
    def of(cls, structure: Structure, dose: Volume, placement: Placement | None = None) -> Region:
        if placement is None:
            require_frame(dose.grid.frame, structure.frame)
        points, shares = weighted_points(structure, dose, placement)
        known = dose.grid.contains(points)
        points, shares = (points, shares) if known.all() else (kept(points, known), kept(shares, known))
        return cls(structure, points, shares * structure.volume_cc)

    @property
    def volume_cc(self) -> float:
        """Of the whole structure."""
        return self.structure.volume_cc

    @property
    def coverage(self) -> float:
        """The share of the structure that lies inside the dose grid."""
        return min(float(self.weights_cc.sum() / self.volume_cc), 1.0) if self.volume_cc else 0.0

    def mean_of(self, volume: Volume) -> float:
        return float(volume.sample(self.points).double() @ self.weights_cc / self.weights_cc.sum())

    def dvh(self, dose: Volume) -> Dvh:
        """Of a region with some coverage. The dose of one without is unknown, not zero."""
        gray = dose.sample(self.points)
        least, greatest = map(float, gray.aminmax())
        # Bins begin at round doses, so that V20Gy is a plain count even where the dose is flat at 20 Gy.
        width = ROUND_WIDTHS[max(int(((greatest - least) / BINS >= ROUND_WIDTHS).sum()) - 1, 0)]
        first, last = (math.floor(end / (width * AT_LEAST)) for end in (least, greatest))
        if compiles(gray):
            total = _fill(histogram := np.zeros(last - first + 1), first, width * AT_LEAST, gray, self.weights_cc)
        else:
            bins = (gray.double() / (width * AT_LEAST)).floor_().long().clamp_(first, last) - first
            histogram = torch.bincount(bins, self.weights_cc, last - first + 1).cpu().numpy()
            total = float(gray.double() @ self.weights_cc)
        edges = (first + np.arange(1, len(histogram))) * width * AT_LEAST
        cumulative = np.r_[histogram[::-1].cumsum()[::-1], 0.0]
        return Dvh(np.r_[least, edges, greatest], cumulative, total / cumulative[0])


@serial
def _fill(histogram: np.ndarray, first: int, width: float, gray: np.ndarray, weights: np.ndarray) -> float:
    """Returns the weighted sum."""
    total = 0.0
    for k in range(len(gray)):
        histogram[min(max(math.floor(gray[k] / width) - first, 0), len(histogram) - 1)] += weights[k]
        total += gray[k] * weights[k]
    return total
