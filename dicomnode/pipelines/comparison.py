"""The course's dose by another system's deformable registrations, to set beside ours."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dicomnode.dicom.cbcts import DailyImage
from dicomnode.dicom.matches import OtherRegistration
from dicomnode.dicom.reg import read_deformation
from dicomnode.dose.accumulation import Accumulation
from dicomnode.errors import Refusal
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.pipelines.result import rounded


@dataclass(frozen=True, eq=False)
class Comparison:
    dose: Volume | None  # of the fractions counted; None if no CBCT has another registration
    cbcts: list[dict[str, Any] | None]
    notes: list[str]

    @classmethod
    def of(
        cls, accumulation: Accumulation, images: Sequence[DailyImage], others: Sequence[OtherRegistration | None]
    ) -> Comparison:
        """Ours stands in where theirs is missing or undefined. One that cannot be read never stops the course."""
        fields: list[dict[str, Any] | None] = [None] * len(images)
        notes, total = [], torch.zeros_like(accumulation.plan.values)
        for number, count in enumerate(accumulation.schedule.counts if any(others) else ()):
            mode = None
            if other := others[number]:
                try:
                    mode, fields[number] = _their_field(accumulation, number, other)
                except Refusal as refusal:
                    notes.append(f"A registration of {images[number].day} was not compared with ours. {refusal}")
            total += count * accumulation.day(number, mode).dose.values
        if not any(fields):
            return cls(None, fields, notes)
        notes.append(
            f"{sum(map(bool, fields))} of the {len(images)} CBCTs came with a deformable registration. The dose by "
            "those is given for comparison only, with ours standing in where there is none or it is undefined."
        )
        return cls(Volume(total, accumulation.plan.grid), fields, notes)


def _their_field(
    accumulation: Accumulation, number: int, other: OtherRegistration
) -> tuple[DisplacementField, dict[str, Any]]:
    """What remains of it after the couch match, and how far that is from ours in the patient's imaged part."""
    posterior, grid, device = accumulation.posteriors[number], accumulation.plan.grid, accumulation.plan.device
    ours = accumulation.fields[number].resampled_to(grid).positions()
    theirs = posterior.to_scan.inverse()(read_deformation(*other)(grid.points(device)))
    defined = theirs.isfinite().all(-1)
    seen = (posterior.imaged.resampled_to(grid).values > 0.99) & (accumulation.body.resampled_to(grid).values > 0.5)
    apart = (theirs - ours)[seen & defined].norm(dim=-1).cpu().numpy()
    if not len(apart):
        raise Refusal(f"{other.header.name} ({other.header.uid}) is undefined in all the tissue that the CBCT shows.")
    facts = {
        "uid": other.header.uid,
        "label": other.header.label,
        "defined": rounded(len(apart) / int(seen.sum())),
        "mean_distance_mm": rounded(float(apart.mean())),
        "p95_distance_mm": rounded(float(np.percentile(apart, 95))),
    }
    return DisplacementField.from_positions(torch.where(defined[..., None], theirs, ours), grid, grid.frame), facts
