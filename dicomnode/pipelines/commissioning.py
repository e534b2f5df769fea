"""The motion model on a patient's static CT, set against their measured 4DCT."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dicomnode.dicom.ct import read_ct
from dicomnode.dicom.series import Series
from dicomnode.dose.bands import PERCENTILES
from dicomnode.errors import Refusal
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.transforms import DisplacementField, RigidTransform
from dicomnode.motion.anatomy import Thorax
from dicomnode.motion.cycle import Cycle
from dicomnode.motion.samples import ellipsoids
from dicomnode.pipelines.measured_motion import Measured
from dicomnode.pipelines.predicted_motion import Predicted
from dicomnode.pipelines.settings import MOST_DIAPHRAGM_MM, Settings
from dicomnode.pipelines.tv_alignment import TvAlignment

VOXEL_MM = 4.0  # breathing is smooth, so the two anatomies need only be matched roughly
POINTS = 2000


@dataclass(frozen=True, eq=False)
class Commissioning:
    """Both fields are from end-exhale to end-inhale, on the planning anatomy."""

    measured: DisplacementField
    synthetic: DisplacementField
    lung_points: Tensor
    facts: dict[str, Any]

    @classmethod
    def of(
        cls,
        measured: Measured,
        ct: Series,
        static: Series,
        targets: Sequence[Structure],
        settings: Settings,
        cycle: Cycle | None,
        amplitude_is: str,
    ) -> Commissioning:
        if measured.lung_points is None or measured.diaphragm_mm is None:
            raise Refusal("The 4DCT does not show both lungs whole.")
        breath, device = measured.orbit.breath, measured.reference.image.device
        image = read_ct(static).to(device)
        predicted = Predicted.of(static, image, Thorax.of(image), settings, cycle, amplitude_is)
        to_static, turn = breath.scaled(0), torch.eye(3, device=device)
        if static is not ct:
            start = RigidTransform.identity(ct.frame, ct.frame) if static.frame == ct.frame else None
            aligned = TvAlignment.of(measured.reference, image, start, finest_mm=VOXEL_MM)
            to_static, turn = aligned.field.then(aligned.to_scan), turn.new_tensor(aligned.to_scan.matrix[:3, :3])

        def carried(travel: DisplacementField) -> DisplacementField:
            there = to_static(breath.grid.points(device))
            return DisplacementField(((travel(there) - there) @ turn).movedim(-1, 0), breath.grid, breath.to_frame)

        def sampled(points: Tensor) -> Tensor:
            return predicted.motions.breaths(to_static(points)).sampled @ turn

        synthetic, lungs = carried(predicted.motions.orbit.breath), measured.lung_points
        told = predicted.with_excursion(min(measured.diaphragm_mm, MOST_DIAPHRAGM_MM))
        points = lungs[torch.randperm(len(lungs), generator=torch.Generator().manual_seed(0))[:POINTS].to(device)]
        missed = breath(points) - synthetic(points)
        squares, limits = ellipsoids(sampled(points) - (synthetic(points) - points)[:, None], settings.confidence / 100)
        held = (missed * torch.linalg.solve(squares, missed)).sum(1) <= limits
        guesses = {
            "no_motion": breath.scaled(0),
            "synthetic": synthetic,
            "with_measured_amplitude": carried(told.breath()),
        }
        facts: dict[str, Any] = predicted.facts | {
            "static_ct": static.uid,
            "lung_error_mm": {
                name: round(float((breath(points) - guess(points)).norm(dim=1).mean()), 2)
                for name, guess in guesses.items()
            },
            "lung_within_regions": round(float(held.float().mean()), 3),
            "structures": {},
        }
        for target in targets:
            inside = target.interior().to(device)
            inside = inside[:: max(len(inside) // 200, 1)]
            true, likely = ((field(inside) - inside).mean(0).cpu().numpy() for field in (breath, synthetic))
            low, high = np.percentile(sampled(inside).mean(0).cpu().numpy(), PERCENTILES, axis=0)
            table = (np.c_[true, likely, low, high].astype(float).round(2) + 0.0).tolist()
            rows = (dict(zip(("measured", "synthetic", "low", "high"), row, strict=True)) for row in table)
            facts["structures"][target.name] = dict(zip("xyz", rows, strict=True))
        return cls(breath, synthetic, points, facts)
