"""Doses that a planning system computed on a day's CBCT, and which CBCT each is on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dicomnode.dicom.collection import Collection, Waivers, check_same_patient, frames_of, listing
from dicomnode.dicom.header import Header
from dicomnode.dicom.planning import recalculated_doses, referenced_sets
from dicomnode.dicom.series import Series
from dicomnode.dicom.summation import TOTALS, PlanDose, distinct, plan_dose
from dicomnode.errors import Refusal


@dataclass(frozen=True)
class Recalculated:
    parts: tuple[Header, ...]  # one total, or one dose for each beam
    plan: Header | None  # the one that it references, if that is here: the course's own, or a copy
    fractions: int | None  # that the dose is for; None for as many as the course's plan has
    stated: bool  # whether the objects say so; if not, `fractions` is assumed

    @property
    def inputs(self) -> list[Header]:
        return [*self.parts, *([self.plan] if self.plan else [])]


def scans_of(collection: Collection, dose: Header) -> list[Series]:
    """The CBCTs that a recalculated dose could be on: none if its own is not here, several if nothing says which."""
    in_frame = [series for series in collection.cbcts() if series.frame == dose.frame]
    sets = [h for h in referenced_sets(collection, dose) if h.frame == dose.frame]
    drawn = [h for h in sets if h.detail["series"] or h.detail["images"]]
    if drawn or dose.frame in collection.ct_frames():
        return [series for series in in_frame if any(series in collection.all_series_of(h) for h in drawn)]
    return in_frame


def doses_by_scan(collection: Collection) -> dict[str, list[Header]]:
    """Each recalculated dose under the series UID of every CBCT that it could be on, or under "" if there is none."""
    found: dict[str, list[Header]] = {}
    for dose in recalculated_doses(collection):
        for key in [series.uid for series in scans_of(collection, dose)] or [""]:
            found.setdefault(key, []).append(dose)
    return found


def is_of_plan(collection: Collection, dose: Header, planned: Header) -> bool:
    """Whether a dose whose CBCT is not here references a planned dose's plan, or is tied to its frame."""
    tied = any({dose.frame, planned.frame} <= frames_of(header) for header in collection.of_kind("REG"))
    return tied or dose.frame == planned.frame or bool(set(dose.plans) & set(planned.plans))


def check_none_is_stranded(
    collection: Collection, without_scan: Sequence[Header], planned: Header, waivers: Waivers
) -> list[str]:
    notes = []
    for dose in without_scan:
        if is_of_plan(collection, dose, planned):
            notes += waivers.require(
                f"recalculated:{dose.uid}",
                f"{listing([dose])} was not computed on the planning CT, and no CBCT that is here goes with it.",
                "Send its CBCT, or name that scan's model in --cbct-source or cbct_sources, or go on without the dose",
            )
    return notes


def recalculated_on(
    collection: Collection, series: Series, doses: Sequence[Header], planned: PlanDose, waivers: Waivers
) -> tuple[Recalculated, list[str]]:
    """The one dose that `doses` give for a CBCT of the course of `planned`. With notes."""
    check_same_patient([planned.first, *doses])
    for dose in doses:
        _check_placed(collection, dose)
    totals = [dose for dose in doses if dose.detail["summation"] in TOTALS]
    if len({tuple(dose.plans) for dose in doses}) > 1 or len(distinct(totals)) > 1:
        raise Refusal(f"{series.name} has several recalculated doses: {listing(doses)}. Leave out all but one.")
    try:
        chosen = plan_dose(collection, doses)
        chosen.check_one_fraction_group()
        _check_alike(chosen, planned)
    except Refusal as refusal:
        raise Refusal(f"The dose recalculated on {series.name} cannot be used. {refusal}") from refusal

    notes, plan = [], chosen.plan
    if rest := [dose for dose in doses if dose not in (*totals, *chosen.parts)]:
        notes.append(f"{series.name} has a whole recalculated dose, so {listing(rest)} went unused.")
    own = bool(chosen.first.plans) and chosen.first.plans == planned.first.plans
    if plan and planned.first.plans and not own and _is_planned_on_a_ct(collection, plan):
        notes += waivers.require(
            f"recalculated:{chosen.first.uid}",
            f"The dose recalculated on {series.name} is of {listing([plan])}, another plan on a planning CT.",
            "Send that plan's own dose, or leave this one out, or take the plan for a copy of this course's",
        )
    in_plan = sum(plan.detail["fractions"]) if plan else 0
    fractions = 1 if chosen.per_session else in_plan or None
    return Recalculated(chosen.parts, plan, fractions, stated=own or fractions is not None), notes


def _check_placed(collection: Collection, dose: Header) -> None:
    scans = scans_of(collection, dose)
    if len(scans) > 1:
        raise Refusal(
            f"{listing([dose])} could have been computed on any of {', '.join(series.name for series in scans)}, "
            "which share a frame of reference. Send its plan and the structure set on its CBCT, or leave it out."
        )


def _check_alike(dose: PlanDose, planned: PlanDose) -> None:
    wanted = planned.first.detail["type"] or "PHYSICAL"
    for part in dose.parts:
        if (found := part.detail["type"] or "PHYSICAL") != wanted:
            raise Refusal(
                f"{listing([part])} has DoseType {found} and the planned dose {wanted}, which cannot be added. "
                "Export both with one type."
            )
    if dose.plan is None or planned.plan is None:
        return
    theirs, ours = dose.plan.detail["radiation"], planned.plan.detail["radiation"]
    if theirs and ours and theirs != ours:
        raise Refusal(
            f"Its plan uses {' and '.join(theirs)} and the course's {' and '.join(ours)}, so it is no copy of that "
            "plan. Leave it out."
        )


def _is_planned_on_a_ct(collection: Collection, plan: Header) -> bool:
    sets = [h for h in collection.of_kind("RTSTRUCT") if h.uid in plan.structure_sets]
    return any(not series.is_cbct for header in sets for series in collection.all_series_of(header))
