"""The targets of a structure set under sampled breathing: their figures, envelopes and occupancy."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydicom import Dataset
from torch import Tensor

from dicomnode.dicom.rtstruct import unique_names
from dicomnode.dicom.seg import write_probabilities
from dicomnode.dicom.series import Series
from dicomnode.dose.bands import PERCENTILES
from dicomnode.errors import Refusal
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.volume import Volume
from dicomnode.motion.samples import Motions
from dicomnode.motion.targets import MANAGED_MM, Reach, Track
from dicomnode.pipelines.dose_notes import MAY_HOLD_MOTION

SEG_SERIES_NUMBER = 4200
TUMOUR = re.compile(r"gtv|tumou?r|lesion|nodule", re.IGNORECASE)
HOLDS_MOTION = re.compile(r"i[gc]?tv", re.IGNORECASE)
NO_TARGET = "No ROI is a GTV or is named as a tumour, so there is no envelope."
NO_STRUCTURES = "No structure set is followed, so there is no envelope."


def targets_among(structures: Sequence[Structure], names: Sequence[str]) -> list[Structure]:
    solid = [structure for structure in structures if structure.is_anatomy and structure.has_volume]
    if unknown := set(names) - {structure.name for structure in solid}:
        known = ", ".join(structure.name for structure in solid) or "none"
        raise Refusal(f"No anatomical ROI with contours is named '{min(unknown)}'. There are: {known}.")
    if names:
        return [structure for structure in solid if structure.name in names]
    lung = re.compile(r"lungs?\W*(_[lr])?\s*(-|minus|sub)", re.IGNORECASE)  # Lung-GTV is lung
    static = [s for s in solid if not (HOLDS_MOTION.match(s.name) or lung.match(s.name))]
    gross = [s for s in static if s.kind == "GTV" or (s.kind not in ("CTV", "PTV") and TUMOUR.match(s.name))]
    return gross or [s for s in static if s.kind == "CTV"]


def blank_envelopes(
    targets: Sequence[Structure], structures: Sequence[Structure], suffix: str, confidence: int
) -> tuple[list[Structure], list[Structure]]:
    """For each target: the sweep of its most likely motion, and its envelope at the confidence. Not yet contoured."""
    kinds = ["CTV" if target.kind == "CTV" else "GTV" for target in targets]
    stems = [f"{kind}{number if len(targets) > 1 else ''}^{suffix}" for number, kind in enumerate(kinds, 1)]
    wanted = [*(f"I{stem}" for stem in stems), *(f"Env{confidence}_{stem}" for stem in stems)]
    names = iter(unique_names([*(structure.name for structure in structures), *wanted])[len(structures) :])
    swept = [Structure(next(names), t.frame, kind=k, colour=(255, 128, 0)) for t, k in zip(targets, kinds, strict=True)]
    return swept, [Structure(next(names), t.frame, kind="CONTROL", colour=(204, 121, 167)) for t in targets]


@dataclass(frozen=True, eq=False)
class Target:
    structure: Structure
    swept: Structure
    envelope: Structure
    occupancy: Volume
    track: Track

    @classmethod
    def of(
        cls, structure: Structure, swept: Structure, blank: Structure, motions: Motions, confidence: int, image: Grid
    ) -> Target:
        reach = Reach(structure, motions, confidence / 100)
        return cls(structure, swept, reach.envelope(blank, image), reach.occupancy(image), Track.of(structure, motions))

    @property
    def facts(self) -> dict[str, Any]:
        excursions = self.track.excursions_mm
        excursion_mm = _intervals(excursions, ("x", "y", "z", "largest"))
        return {
            "excursion_mm": excursion_mm,
            "may_exceed_5_mm": excursion_mm["largest"]["high"] > MANAGED_MM,
            "probability_over_5_mm": round(float((excursions[1:, 3] > MANAGED_MM).mean()), 3),
            "drawn_centre_mm": _by_axis(self.structure.interior().mean(0).tolist()),
            "mid_position_mm": _intervals(self.track.mid_positions, "xyz"),
            "volume_cc": _volume_cc(self.structure),
            "envelope": self.swept.name,
            "envelope_cc": _volume_cc(self.swept),
            "confidence_envelope": self.envelope.name,
            "confidence_envelope_cc": _volume_cc(self.envelope),
        }

    def notes(self, image: Grid) -> Iterator[str]:
        facts, name = self.facts, self.structure.name
        if facts["may_exceed_5_mm"]:
            found = facts["excursion_mm"]["largest"]
            yield (
                f"'{name}' may move more than {MANAGED_MM:g} mm, above which AAPM TG-76 asks that motion be managed: "
                f"{found['likely']:.1f} mm (95% interval {found['low']:.1f} to {found['high']:.1f})."
            )
        if MAY_HOLD_MOTION.search(name):
            yield f"By its name, '{name}' may hold its motion already. Its envelopes would then count that twice."
        if any(plane.z in image.z[[0, -1]] for plane in self.envelope.planes):
            yield f"The end of the CT cuts off '{self.envelope.name}', so it may not hold '{name}'."


def structure_table(
    structures: Sequence[Structure],
    targets: Sequence[Target],
    travel: Callable[[Tensor], Tensor],
    phases: Sequence[Callable[[Tensor], Tensor]],
    device: torch.device,
) -> dict[str, Any]:
    """`travel` gives the motion of (n, 3) points from end-exhale to end-inhale, and `phases` their position in each."""
    facts = {target.structure: target.facts for target in targets}
    for roi in facts:
        inside = roi.interior().to(device)
        facts[roi]["path_mm"] = [_by_axis(phase(inside).mean(0).tolist()) for phase in phases]
    return {
        structure.name: {
            "motion_mm": _by_axis(travel(structure.interior().to(device)).mean(0).tolist()),
            **facts.get(structure, {}),
        }
        for structure in structures
        if structure.is_anatomy and structure.has_volume
    }


def occupancies(targets: Sequence[Target], ct: Series, key: str, label: str) -> Iterator[Dataset]:
    if targets:
        maps = [(target.structure, target.occupancy) for target in targets]
        yield write_probabilities(maps, ct, f"{key} occupancy", f"{label} OCCUPANCY", SEG_SERIES_NUMBER)


def _volume_cc(structure: Structure) -> float | None:
    return round(structure.volume_cc, 2) if structure.has_volume else None


def _by_axis(values: Sequence[float]) -> dict[str, float]:
    return {axis: round(value, 2) + 0.0 for axis, value in zip("xyz", values, strict=True)}


def _intervals(rows: np.ndarray, names: Sequence[str]) -> dict[str, dict[str, float]]:
    """The first row is the most likely, which the interval of the others is widened to hold."""
    low, high = np.percentile(rows[1:], PERCENTILES, axis=0)
    table = np.c_[rows[0], np.minimum(low, rows[0]), np.maximum(high, rows[0])].round(2) + 0.0
    return {
        name: dict(zip(("likely", "low", "high"), row, strict=True))
        for name, row in zip(names, table.tolist(), strict=True)
    }
