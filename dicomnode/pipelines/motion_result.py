"""What `synthesize` returns, whether the motion was predicted or measured."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from dicomnode.geometry.volume import Volume
from dicomnode.motion.cycle import Cycle
from dicomnode.motion.samples import Motions
from dicomnode.pipelines.commissioning import Commissioning
from dicomnode.pipelines.dose_4d import Dose4d
from dicomnode.pipelines.result import Result
from dicomnode.pipelines.targets import Target
from dicomnode.pipelines.views import Loop

Rows = list[dict[str, float]]


@dataclass(frozen=True, eq=False)
class MotionResult(Result):
    regions: Rows | None  # around `points`
    ct: Volume
    centre: np.ndarray  # where it is best looked at
    loop: Loop  # whole once `objects` have been read
    cycle: Cycle | None  # None where the motion was measured
    targets: list[Target]
    doses: list[Dose4d]
    commissioning: Commissioning | None = None


def followed(
    start: Tensor, phases: Iterable[tuple[float, float, Tensor]], motions: Motions, confidence: int
) -> tuple[Rows, Rows]:
    """The rows of points.csv and regions.csv, from each phase's percentage, state and positions of the points."""
    paths, regions, (rows, columns) = [], [], np.triu_indices(3)
    names = [f"c{'xyz'[a]}{'xyz'[b]}" for a, b in zip(rows, columns, strict=True)]
    for percent, state, positions in phases:
        squares, limits = motions.regions(start, state, confidence / 100)
        for (x, y, z), square, limit in zip(
            *(v.tolist() for v in (positions, squares[:, rows, columns], limits)), strict=True
        ):
            paths.append({"phase": percent, "x": x, "y": y, "z": z})
            regions.append(paths[-1] | dict(zip(names, square, strict=True)) | {"limit": limit})
    return paths, regions
