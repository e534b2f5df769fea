"""What a measured 4DCT shows: which phase is end-exhale, how deep each breath is, and how the tissue moved."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

from dicomnode.geometry.body import SKIN_HU
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.motion.anatomy import Thorax
from dicomnode.motion.network import lung_box
from dicomnode.motion.population import excursion_mm
from dicomnode.registration.total_variation import register_tv

MARGIN_MM = 25.0  # around the network's box: for the tissue that leaves it, and for augmentation
STEPS = 40
LEAST_SURFACE_MM = 0.2  # that can be told from none


@dataclass(frozen=True, eq=False)
class Example:
    """End-exhale and one other phase, on one grid."""

    exhale: Volume
    phase: Volume
    field: DisplacementField  # from exhale to the phase
    lung_points: torch.Tensor  # (n, 3), evenly through the lungs at exhale
    box: np.ndarray
    diaphragm_mm: float
    surface_mm: float


class DiaphragmGauge:
    """The mean height of the gas in and around the lungs. It is greatest at end-exhale."""

    def __init__(self, thorax: Thorax) -> None:
        near = ndimage.maximum_filter(thorax.lungs, (25, 5, 5))  # 30 mm along z
        self._grid, self._where = thorax.grid, near & ndimage.binary_erosion(thorax.body, np.ones((1, 5, 5)))

    def height_mm(self, ct: Volume) -> float:
        gas = ((-ct.resampled_to(self._grid).numpy() - 150) / 550).clip(0, 1) * self._where
        return float(np.average(self._grid.z, weights=gas.sum((1, 2)) + 1e-9))


class Exhale:
    """The phase that the others are measured against. Images are as `network.reduced` gives them."""

    def __init__(self, image: Volume, thorax: Thorax, scanned_mm: np.ndarray) -> None:
        self.thorax, self.box, self._scanned_mm = thorax, lung_box(thorax), scanned_mm
        window = image.grid.window(self.box[0] - MARGIN_MM, self.box[1] + MARGIN_MM)
        assert window is not None
        self.image = image[window]
        points = thorax.grid.points(image.device)[thorax.lungs]
        self.lung_points = points[torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[:8000]]

    def to(self, phase: Volume) -> Example:
        phase = phase.resampled_to(self.image.grid)
        field = register_tv(self.image, phase, self.image.grid, self._scanned_mm, steps=STEPS)
        descent_mm = excursion_mm((field(self.lung_points) - self.lung_points)[:, 2].cpu().numpy())
        amplitudes = max(descent_mm, 0.0), max(self.surface_mm(phase), 0.0)
        return Example(self.image, phase, field, self.lung_points, self.box, *amplitudes)

    def surface_mm(self, phase: Volume) -> float:
        """How far the anterior skin over the box has risen on average. NaN if the images do not show it."""
        grid = self.image.grid
        window = grid.window(np.r_[self.box[0, 0], grid.y[0], self.box[0, 2]], self.box[1])
        assert window is not None
        columns = grid[window]
        body = Volume.from_numpy(self.thorax.body, self.thorax.grid).resampled_to(columns).numpy() > 0.5
        # From a little in front of the patient, so that a mask or a marker block is not taken for the skin.
        near = body.any(1, keepdims=True) & (columns.y[:, None] > columns.y[body.argmax(1)][:, None] - 15)
        rise = _skin(self.image, columns, near) - _skin(phase, columns, near)
        return float(np.nanmean(rise)) if np.isfinite(rise).mean() > 0.3 else np.nan


def _skin(image: Volume, columns: Grid, near: np.ndarray) -> np.ndarray:
    """For each (z, x), the y at which air first turns into tissue."""
    depth = image.resampled_to(columns).numpy() - SKIN_HU
    first = ((depth > 0) & near).argmax(1)
    outside, inside = (np.take_along_axis(depth, k[:, None], 1)[:, 0] for k in (first - 1, first))
    found = (first > 0) & (outside <= 0)
    return np.where(
        found, columns.y[first] - columns.spacing[1] * inside / np.where(found, inside - outside, 1), np.nan
    )
