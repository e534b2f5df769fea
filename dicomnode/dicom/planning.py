"""From a dose to its plan, its structure set and its CT."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dicomnode.dicom.collection import Collection, check_same_patient, listing
from dicomnode.dicom.header import Header, same_content
from dicomnode.errors import Refusal

TOTALS = ("PLAN", "MULTI_PLAN", "FRACTION", "FRACTION_SESSION")


@dataclass(frozen=True)
class PlanDose:
    parts: tuple[Header, ...]  # one total, or one dose for each beam
    plan: Header | None

    @property
    def first(self) -> Header:
        return self.parts[0]


def doses_by_plan(collection: Collection, ours: bool = False) -> dict[str, list[Header]]:
    """Dose grids under the UID of their plan, or their own where they name none."""
    groups: dict[str, list[Header]] = defaultdict(list)
    # A dose in a frame that only CBCTs have was recalculated on that day's anatomy.
    daily = {series.frame for series in collection.cbcts()} - {series.frame for series in collection.cts()}
    planned = {h.frame for h in collection.structure_sets() if not collection.all_series_of(h)}
    for dose in collection.of_kind("RTDOSE"):
        if dose.detail["grid"] and (ours or not dose.ours) and dose.frame not in daily - planned:
            groups[dose.plans[0] if len(dose.plans) == 1 else dose.uid].append(dose)
    return groups


def plan_dose(collection: Collection, doses: Sequence[Header]) -> PlanDose:
    """The total among one plan's doses. Beam doses are summed only without one, and each exactly once."""
    plan = next((header for header in collection.of_kind("RTPLAN") if header.uid in doses[0].plans), None)
    check_same_patient([*doses, *([plan] if plan else [])])
    for summation in TOTALS:
        totals = [dose for dose in doses if dose.detail["summation"] == summation]
        # A planning system may give the same dose a new UID at each export.
        if not all(same_content(totals[0], other, ("SOPInstanceUID", "SeriesInstanceUID")) for other in totals[1:]):
            raise Refusal(f"One plan has several total doses: {listing(totals)}. Leave out all but one.")
        if totals:
            return PlanDose((totals[0],), plan)
    beams = [dose for dose in doses if dose.detail["summation"] == "BEAM"]
    if not beams:
        raise Refusal(f"{doses[0].name} is a {doses[0].detail['summation']} dose. Export the plan's total dose.")
    given = sorted(number for dose in beams for number in dose.detail["beams"])
    if plan is None or given != plan.detail["beams"]:
        expected = (
            "the plan is not here to say which it has" if plan is None else f"the plan has {plan.detail['beams']}"
        )
        raise Refusal(f"There are doses for beams {given}, and {expected}. Export the plan's total dose.")
    return PlanDose(tuple(beams), plan)


def structure_set_of(collection: Collection, dose: PlanDose, exactly: bool) -> tuple[Header, list[str]]:
    """The set that the plan or the dose references, or else the only one in the dose's frame. With notes.

    With `exactly`, no other set stands in for one that is referenced and absent.
    """
    exactly = exactly or dose.first.ours  # it lies on the planning anatomy, and our other sets are deformed
    wanted = [*(dose.plan.structure_sets if dose.plan else []), *dose.first.structure_sets]
    found, notes = [collection.by_uid[uid] for uid in wanted if uid in collection.by_uid][:1], []
    if not found and not (wanted and exactly):
        found = [h for h in collection.of_kind("RTSTRUCT") if h.frame == dose.first.frame and h.detail["volumes"]]
        found = [h for h in found if not h.ours] or ([] if exactly else found)
        on_cbct = {series.uid for series in collection.cbcts()}
        found = [h for h in found if not (exactly and on_cbct & set(h.detail["series"]))]
        notes = ["The structure set was linked to the dose by its frame of reference alone."]
    if not found:
        which = f"that the plan references ({wanted[0]})" if wanted and exactly else "in the dose's frame of reference"
        raise Refusal(f"The structure set {which} is missing. Send it.")
    if len(found) > 1:
        raise Refusal(f"Several structure sets could belong to the dose: {listing(found)}. Send the plan, or only one.")
    if found[0].kind != "RTSTRUCT" or found[0].frame != dose.first.frame:
        raise Refusal(f"{found[0].name} and {dose.first.name} are in different frames of reference.")
    return found[0], notes + check_same_patient([dose.first, found[0]])
