"""A predicted phase against the measured one, by the metrics of Cao et al."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from skimage.metrics import structural_similarity
from torch import Tensor

from dicomnode.geometry.grid import Grid, Window
from dicomnode.geometry.sampling import gradient
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.motion.anatomy import Thorax, lungs_in

Scores = dict[str, float | None]


@dataclass(frozen=True, eq=False)
class Appearance:
    """A phase, measured or predicted. Points are the same tissue in the same order in every phase."""

    image: Volume
    structures: Mapping[str, Structure]
    lung_points: Tensor
    landmarks: Tensor | None

    @cached_property
    def lungs(self) -> Volume:
        return lungs_in(self.image)


def compare(predicted: Appearance, true: Appearance, exhale: Appearance, box: Window) -> Scores:
    a, b = (side.image[box].numpy().clip(-1000, 1000) for side in (predicted, true))
    volume, true_volume, exhale_volume = (float(side.lungs.values.sum()) for side in (predicted, true, exhale))
    scores: Scores = {
        "landmark_error_mm": None,
        "field_error_mm": _distance(predicted.lung_points, true.lung_points),
        "mae_hu": float(np.abs(a - b).mean()),
        "ssim": float(structural_similarity(a, b, data_range=2000)),
        "lung_volume_variation_percent": 100 * abs(volume - true_volume) / exhale_volume,
        **_overlap("Lungs", predicted.lungs, true.lungs),
    }
    if predicted.landmarks is not None and true.landmarks is not None:
        scores["landmark_error_mm"] = _distance(predicted.landmarks, true.landmarks)
    for name in (name for name in predicted.structures if name in true.structures):
        pair = [side.structures[name] for side in (predicted, true)]
        if all(structure.has_volume for structure in pair):
            corners = np.concatenate([structure.vertices() for structure in pair])
            low, high = corners.min(0) - 6, corners.max(0) + 6
            grid = Grid.covering(low, high, (high - low) / 80, true.image.grid.frame)
            scores |= _overlap(f"ROI {name}", *(structure.mask(grid) for structure in pair))
    return scores


def regularity(field: DisplacementField, thorax: Thorax) -> Scores:
    """Of a field on the thorax's grid."""
    jacobian = field.jacobian().numpy()
    variation = gradient(field.vectors, field.grid).square().sum((0, 1)).sqrt().cpu().numpy()
    return {
        "total_variation": float(variation[thorax.body].mean()),
        "lung_jacobian": float(jacobian[thorax.lungs].mean()),
        "least_jacobian": float(jacobian[thorax.body].min()),
    }


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first - second).norm(dim=1).mean())


def _overlap(name: str, first: Volume, second: Volume) -> Scores:
    points = first.grid.points(first.device)
    a, b = ((points * mask.values[..., None]).sum((0, 1, 2)) / mask.values.sum() for mask in (first, second))
    dice = 2 * first.values.minimum(second.values).sum() / (first.values.sum() + second.values.sum())
    return {f"{name}: dice": float(dice), f"{name}: centre_error_mm": float((a - b).norm())}
