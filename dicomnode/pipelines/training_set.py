"""The 4DCTs of an export that can be learnt from, split by patient."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError

from dicomnode.dicom.collection import Collection
from dicomnode.dicom.phases import NO_4DCT, measured_scans
from dicomnode.errors import Refusal
from dicomnode.motion.measured import LEAST_SURFACE_MM
from dicomnode.pipelines.labels import Label, labels_of
from dicomnode.pipelines.settings import Progress, Training

HELD_OUT_SHARE = 0.2
LEAST_EXCURSION_MM, MOST_EXCURSION_MM = 3.0, 50.0


@dataclass(frozen=True)
class Scan:
    patient: str
    labels: list[Label]

    @property
    def inhale(self) -> Label:
        return max(self.labels, key=lambda label: label.diaphragm_mm)


@dataclass(frozen=True)
class TrainingSet:
    learnt: list[Scan]
    unseen: list[Scan]
    notes: list[str]
    left_out: list[str]  # these quote series descriptions, and so stay out of a model's card

    @classmethod
    def of(
        cls,
        collection: Collection,
        settings: Training,
        size: int,
        cache: Path,
        device: torch.device,
        progress: Progress,
    ) -> TrainingSet:
        """One 4DCT that cannot be used does not stop the others."""
        found, scans, left_out = list(measured_scans(collection)), [], []
        if unknown := len(set(settings.held_out) - {scan.patient for scan in found}):
            raise Refusal(
                f"The input has no 4DCT for {unknown} of the IDs given with --held-out. Check their spelling."
            )
        for number, measured in enumerate(found):
            progress(f"Registering 4DCT {number + 1} of {len(found)}", number / len(found))
            try:
                measured.check(collection)
                scans.append(_plausible(Scan(measured.patient, labels_of(measured, size, cache, device)), settings))
            except Refusal as refusal:
                if isinstance(refusal.__cause__, OSError | SafetensorError):
                    raise
                left_out.append(f"{measured.name} was left out. {refusal}")
        patients = {scan.patient for scan in scans}
        if not patients:
            raise Refusal(" ".join([NO_4DCT, *left_out[:3]]))
        if not patients >= set(settings.held_out):
            raise Refusal(" ".join(["A patient given with --held-out has no 4DCT that can be used.", *left_out[:3]]))
        held_out = set(settings.held_out) or drawn_lots(patients, settings.seed)
        if held_out == patients:
            raise Refusal("Every patient who can be used is held out, so there is none to train on.")
        counts = {
            "4DCTs that could not be used": len(left_out),
            "Damaged files": len(collection.damaged),
            "CT series with no phase in their description": sum(
                not (series.gating or series.is_projection) for series in collection.cts()
            ),
        }
        notes = [f"{what} were left out: {count}." for what, count in counts.items() if count]
        if any(not measured.series[0].first.patient_id for measured in found):
            notes.append("Without a patient ID each study counts as a patient, so one may be on both sides.")
        learnt, unseen = ([scan for scan in scans if (scan.patient in held_out) == side] for side in (False, True))
        return cls(learnt, unseen, notes, left_out)


def drawn_lots(patients: set[str], seed: int) -> set[str]:
    """Those to hold out. Each one's lot is their own, so that they stay on their side as the clinic's set grows."""
    lots = {p: int.from_bytes(hashlib.sha256(f"{seed} {p}".encode()).digest()[:4]) / 2**32 for p in patients}
    ranked = sorted(patients, key=lots.__getitem__)
    return set(ranked[: min(max(sum(lot < HELD_OUT_SHARE for lot in lots.values()), 1), len(ranked) - 1)])


def _plausible(scan: Scan, settings: Training) -> Scan:
    if not LEAST_EXCURSION_MM <= scan.inhale.diaphragm_mm <= MOST_EXCURSION_MM:
        raise Refusal(
            f"Its diaphragm moves {scan.inhale.diaphragm_mm:.1f} mm, and free breathing is taken to be "
            f"{LEAST_EXCURSION_MM:g} to {MOST_EXCURSION_MM:g} mm."
        )
    if settings.amplitude == "surface" and not np.max([label.surface_mm for label in scan.labels]) >= LEAST_SURFACE_MM:
        raise Refusal("Its anterior skin is out of view or does not move, so it has no surface amplitude.")
    return scan
