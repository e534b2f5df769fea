"""How the patient breathes while the beam is on, and who said so."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dicomnode.dicom.header import Header
from dicomnode.dicom.motion_management import Technique, technique_in
from dicomnode.dicom.series import Series
from dicomnode.motion.orbit import GATE
from dicomnode.motion.samples import Motions
from dicomnode.pipelines.settings import Settings

WORDS = {
    "free": "in free breathing",
    "gated": "gated, within 35% of a breath from end-exhale, or from end-inhale if it was planned near there",
    "breath-hold": "in breath-holds",
    "tracked": "with beams that follow the target",
}


@dataclass(frozen=True)
class Treatment:
    technique: Technique
    source: str
    stated: bool  # whether the planning anatomy is of a stated part of the cycle

    @classmethod
    def of(
        cls, ct: Series, plan: Header | None, settings: Settings, measured: bool, cbcts: Sequence[Series] = ()
    ) -> Treatment:
        assumed = settings.assume_breathing, "assumed, since no object says"
        given = (settings.breathing, "given") if settings.breathing else None
        is_given = settings.input_state is not None and not measured
        stated = len(ct.averaged) < 100 if ct.is_projection else bool(ct.gating or is_given)
        return cls(*(given or technique_in(ct, plan, cbcts) or assumed), stated)

    @property
    def moves(self) -> bool:
        """Whether tissue moves through the dose."""
        return self.technique in ("free", "gated")

    @property
    def words(self) -> str:
        remedy = "" if self.source == "given" else " If it is not, give --breathing."
        return f"The treatment is taken to be {WORDS[self.technique]} ({self.source}).{remedy}"

    def during(self, motions: Motions) -> Motions:
        """A gated patient who was planned on no stated phases is taken to be set up to the gate's mean position."""
        if self.technique != "gated":
            return motions
        return motions.gated(float(motions.orbit.own_state > 1 - GATE)) if self.stated else motions.gated(0.0).centred()
