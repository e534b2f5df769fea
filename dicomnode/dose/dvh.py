"""Dose-volume histograms. One engine serves planned, delivered and sampled doses."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dicomnode.dose.metrics import STANDARD, Metric
from dicomnode.geometry.grid import Grid, require_frame
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.volume import Volume

METRICS = tuple(metric.name for metric in STANDARD)
BINS = 2000
COARSEST_MM = 2.0


@dataclass(frozen=True, eq=False)
class Dvh:
    """The cumulative histogram of the part of an ROI that lies in the dose grid."""

    dose_gy: np.ndarray  # ascending, from the least dose to the greatest
    volume_cc: np.ndarray  # that receives at least each dose
    mean_gy: float

    def volume_at(self, dose_gy: np.ndarray) -> np.ndarray:
        return np.interp(dose_gy, self.dose_gy, self.volume_cc, right=0.0)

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


@dataclass(frozen=True, eq=False)
class Region:
    """A structure as weighted points, of which those inside a dose grid are kept."""

    structure: Structure
    points: Tensor  # (n, 3)
    weights_cc: Tensor  # (n,)
    volume_cc: float  # of the whole structure

    @classmethod
    def of(cls, structure: Structure, dose: Volume, points: int = 400_000) -> Region:
        """Samples the structure's box with about that many points, and never coarser than 2 mm."""
        require_frame(dose.grid.frame, structure.frame)
        solid = structure.solid.to(dose.device)
        low, high = solid.grid.low, solid.grid.high
        step = float(np.clip(np.cbrt(np.prod(high - low) / points), 0.1, COARSEST_MM))
        flat = Grid.covering(low, high, step, structure.frame)
        layers = [np.linspace(a, b, int(np.ceil((b - a) / step)) + 1) for a, _, b in structure.runs()]
        z, first = np.unique(np.concatenate([(e[1:] + e[:-1]) / 2 for e in layers]), return_index=True)
        thickness = solid.values.new_tensor(np.concatenate([np.diff(e) for e in layers])[first])
        grid = Grid(flat.x, flat.y, z, structure.frame)

        # A point on the surface stands for the part of its cell that is inside.
        inside = (0.5 + solid.resampled_to(grid).values / min(step, solid.grid.spacing[0])).clamp_(0, 1)
        layer, row, column = inside.nonzero(as_tuple=True)
        weights = inside[layer, row, column] * thickness[layer] * step**2 / 1000
        x, y, heights = (inside.new_tensor(axis) for axis in grid.axes)
        centres = torch.stack([x[column], y[row], heights[layer]])

        # Likewise a point at the edge of the dose grid stands for the part of its cell that is in the grid.
        near, far = (inside.new_tensor(face)[:, None] for face in dose.grid.bounds)
        depth = (centres - near).minimum(far - centres)
        known = weights * (0.5 + depth / step).clamp_(0, 1).prod(0)
        return cls(structure, centres[:, known > 0].T, known[known > 0].double(), float(weights.double().sum()))

    @property
    def coverage(self) -> float:
        """The share of the structure that lies inside the dose grid."""
        return float(self.weights_cc.sum()) / self.volume_cc if self.volume_cc else 0.0

    def mean_of(self, volume: Volume) -> float:
        return float(volume.sample(self.points).double() @ self.weights_cc / self.weights_cc.sum())

    def dvh(self, dose: Volume) -> Dvh:
        """Of a region with some coverage. The dose of one without is unknown, not zero."""
        gray = dose.sample(self.points)
        least, greatest = float(gray.min()), float(gray.max())
        bins = ((gray - least) * (BINS / max(greatest - least, 1e-6))).long().clamp_(max=BINS - 1)
        histogram = torch.bincount(bins, self.weights_cc, BINS).cpu().numpy()
        cumulative = np.r_[histogram[::-1].cumsum()[::-1], 0.0]
        mean = float(gray.double() @ self.weights_cc) / cumulative[0]
        return Dvh(np.linspace(least, greatest, BINS + 1), cumulative, mean)
