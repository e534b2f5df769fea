"""From a dose to its plan, its structure set and its CT."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container

from dicomnode.dicom.collection import Collection, check_same_patient, frames_of, is_online, listing
from dicomnode.dicom.header import Header
from dicomnode.dicom.summation import PlanDose
from dicomnode.errors import Refusal


def doses_by_plan(collection: Collection, ours: bool = False) -> dict[str, list[Header]]:
    """Planned dose grids under the UID of their plan, or their own where they name none.

    With `ours`, any dose that a DVH can be asked of: also ours and, where there is no other, recalculated ones.
    """
    groups: dict[str, list[Header]] = defaultdict(list)
    grids, recalculated = _grids(collection, ours), recalculated_doses(collection)
    for dose in [dose for dose in grids if dose not in recalculated] or (grids if ours else []):
        # One of ours that references a clinical plan is no part of that plan's dose.
        groups[dose.plans[0] if len(set(dose.plans)) == 1 and not dose.ours else dose.uid].append(dose)
    return groups


def recalculated_doses(collection: Collection) -> list[Header]:
    """Those computed on another image than a planning CT, whether or not that image is here."""
    grids, ct_frames = _grids(collection, ours=False), collection.ct_frames()
    # A structure set whose CT is still to come makes a planning frame of one that holds only CBCTs so far.
    awaited = {h.frame for h in collection.structure_sets() if h.detail["series"] and not collection.all_series_of(h)}
    daily = {series.frame for series in collection.cbcts()} - awaited
    for registration in collection.of_kind("REG"):
        if is_online(registration) and frames_of(registration) & ct_frames:
            daily |= frames_of(registration)
    planned = {uid for dose in grids if dose.frame in ct_frames for uid in dose.plans}

    def is_recalculated(dose: Header) -> bool:
        sets = referenced_sets(collection, dose)
        if any(h.frame != dose.frame or any(s.is_cbct for s in collection.all_series_of(h)) for h in sets):
            return True
        return dose.frame not in ct_frames and (dose.frame in daily or bool(planned.intersection(dose.plans)))

    return list(filter(is_recalculated, grids))


def referenced_sets(collection: Collection, dose: Header) -> list[Header]:
    """The structure sets that are here of those that a dose's plan, or the dose itself, references."""
    plans = [collection.by_uid[uid] for uid in dose.plans if uid in collection.by_uid]
    wanted = [uid for header in (*plans, dose) for uid in header.structure_sets]
    return [found for uid in wanted if (found := collection.by_uid.get(uid)) and found.kind == "RTSTRUCT"]


def structure_set_of(
    collection: Collection, dose: PlanDose, exactly: bool, joined: Container[str] = ()
) -> tuple[Header, list[str]]:
    """The set that the plan or the dose references, or else the only one in the dose's frame. With notes.

    With `exactly`, no other set stands in for one that is referenced and absent. One in a frame that REGs have
    `joined` to the dose's will do where the dose's frame has none.
    """
    exactly = exactly or dose.first.ours  # it lies on the planning anatomy, and our other sets are deformed
    wanted = [*(dose.plan.structure_sets if dose.plan else []), *dose.first.structure_sets]
    found, notes = [collection.by_uid[uid] for uid in wanted if uid in collection.by_uid][:1], []
    if not found and not (wanted and exactly):
        drawn = [h for h in collection.of_kind("RTSTRUCT") if h.detail["volumes"]]
        found = [h for h in drawn if h.frame == dose.first.frame] or [h for h in drawn if h.frame in joined]
        found = [h for h in found if not h.ours] or ([] if exactly else found)
        on_cbct = {series.uid for series in collection.cbcts()}
        found = [h for h in found if not (exactly and on_cbct & set(h.detail["series"]))]
        notes = ["The structure set was linked to the dose by its frame of reference alone."]
        notes += [f"The one that the plan or the dose references ({uid}) is not here." for uid in wanted[:1]]
    if not found:
        which = f"that the plan references ({wanted[0]})" if wanted and exactly else "in the dose's frame of reference"
        others = (
            "" if exactly or not collection.of_kind("RTSTRUCT") else ", or a REG to the frame of the one that is here"
        )
        raise Refusal(f"The structure set {which} is missing. Send it{others}.")
    if len(found) > 1:
        raise Refusal(f"Several structure sets could belong to the dose: {listing(found)}. Send the plan, or only one.")
    if found[0].kind != "RTSTRUCT" or (found[0].frame != dose.first.frame and found[0].frame not in joined):
        raise Refusal(
            f"{found[0].name} and {dose.first.name} are in different frames of reference. Send the dose's own "
            "structure set" + ("." if exactly else ", or a REG that joins them.")
        )
    return found[0], notes + check_same_patient([dose.first, found[0]])


def _grids(collection: Collection, ours: bool) -> list[Header]:
    # A system that exports our dose again may put its own name on it. Our plans have no beams to compute one from.
    our_plans = {plan.uid for plan in collection.of_kind("RTPLAN") if plan.ours}
    grids = [dose for dose in collection.of_kind("RTDOSE") if dose.detail["grid"]]
    if ours:
        return grids
    # The sum of plans that all have their own dose adds nothing, and no CBCT was treated with it.
    dosed = {dose.plans[0] for dose in grids if len(set(dose.plans)) == 1}
    grids = [dose for dose in grids if not (len(set(dose.plans)) > 1 and dosed.issuperset(dose.plans))]
    return [dose for dose in grids if not (dose.ours or our_plans.intersection(dose.plans))]
