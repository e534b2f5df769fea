"""A treatment course: one plan's planning set, its CBCTs with their doses, and its treatment records."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from dicomnode.dicom.cbcts import LONGEST_BREAK_DAYS, DailyImage, daily_images, with_doses
from dicomnode.dicom.collection import Collection, Waivers, check_same_patient, listing, of_one_patient
from dicomnode.dicom.header import Header
from dicomnode.dicom.planning import structure_set_of
from dicomnode.dicom.radiation import radiation_of, why_no_static_cloud
from dicomnode.dicom.records import OtherPlans, completed_fractions, numbered, treatments, without_other_plans
from dicomnode.dicom.replans import Claim, Plan, cbcts_of, check_decided, claims_on_cbcts, plans_in
from dicomnode.dicom.series import Series, day_of
from dicomnode.dicom.summation import PlanDose, plan_dose
from dicomnode.errors import Refusal, Waiting


@dataclass(frozen=True)
class Course:
    ct: Series
    structure_set: Header
    dose: PlanDose
    images: tuple[DailyImage, ...]  # by day
    records: tuple[Header, ...]
    notes: tuple[str, ...]
    radiation: frozenset[str] = frozenset()  # empty if nothing says
    others: OtherPlans = field(default_factory=OtherPlans)

    @property
    def inputs(self) -> list[Header]:
        plan = [self.dose.plan] if self.dose.plan else []
        daily = [header for image in self.images for header in image.inputs]
        recalculated = {h.uid: h for image in self.images if image.dose for h in image.dose.inputs if h not in plan}
        planning = [*self.ct.images, self.structure_set, *plan, *self.dose.parts]
        return [*planning, *daily, *recalculated.values(), *self.records, *self.others.records]

    @property
    def static_cloud_holds(self) -> bool:
        """If it does not, every image has a recalculated dose."""
        return not why_no_static_cloud(self.radiation, self.dose)


def link_course(collection: Collection, anchor: str, waivers: Waivers) -> Course:
    """The course of the plan that `doses_by_plan` files under `anchor`."""
    plans = plans_in(collection)
    plan, claims = next(plan for plan in plans if plan.anchor == anchor), claims_on_cbcts(collection, plans)
    others = [other for other in plans if other is not plan and of_one_patient(other.doses[0], plan.doses[0])]
    cbcts = cbcts_of(plan, claims)
    if not cbcts:
        raise Waiting(
            "No CBCT links to this plan. Send the CBCTs with their REGs. "
            "If they are here as plain CTs, name their model in --cbct-source or cbct_sources."
        )
    check_decided([claim for claim in claims if plan in claim.plans])
    dose = plan_dose(collection, plan.doses)
    dose.check_one_fraction_group()
    structure_set, notes = structure_set_of(collection, dose, exactly=True)
    ct = collection.series_of(structure_set)
    if ct is None or ct.frame != plan.frame:
        raise Refusal(f"The CT that {structure_set.name} is drawn on is missing. Send it.")
    check_same_patient([ct.first, *(series.first for series in cbcts)])
    notes += collection.check_whole(ct, structure_set.detail["images"], structure_set, waivers)

    images, on_images = daily_images(collection, cbcts, ct, waivers)
    images, on_doses = with_doses(collection, images, cbcts, dose, {other.anchor for other in others}, waivers)
    records, of_others, on_records = _records(collection, plan, images, waivers)
    notes += on_images + on_doses + on_records + _on_other_doses(plan, dose, others, claims, waivers)
    notes += _on_plans_without_dose(collection, plans, ct)
    copies = [image.dose.plan for image in images if image.dose and image.dose.plan]
    radiation = radiation_of(dose, copies, records)
    beside = _beside(records, of_others, others, claims)
    course = Course(ct, structure_set, dose, tuple(images), tuple(records), (), radiation, beside)
    _check_every_day_has_a_dose(course)
    notes += check_same_patient(course.inputs)
    collection.check_undisputed(course.inputs, waivers)
    return replace(course, notes=tuple(dict.fromkeys(notes)))


def recorded_fractions(course: Course) -> dict[int, datetime.date]:
    """The day of each fraction that has a treatment record, numbered within this plan."""
    days = completed_fractions(course.records, course.dose.plan)
    return without_other_plans(days, course.others, course.images[0].day)


def _records(
    collection: Collection, plan: Plan, images: Sequence[DailyImage], waivers: Waivers
) -> tuple[list[Header], list[Header], list[str]]:
    """This plan's, those of other plans, and notes."""
    treated = treatments(collection, plan.doses)
    own = [header for header in treated if plan.anchor in header.plans]
    foreign = [header for header in treated if header.plans and plan.doses[0].plans and header not in own]
    elsewhere = ({day_of(h.when) for h in foreign} - {day_of(h.when) for h in own}) & {image.day for image in images}
    if not elsewhere:
        return own, foreign, []
    days = ", ".join(sorted(map(str, elsewhere)))
    fact = f"The treatment records of {days} name another plan than this dose's."
    notes = waivers.require(f"plan:{days}", fact, "Send that plan's dose, or take this one for it")
    taken_for_it = {uid for header in foreign if day_of(header.when) in elsewhere for uid in header.plans}
    return own, [header for header in foreign if not taken_for_it.intersection(header.plans)], notes


def _beside(
    records: Sequence[Header], of_others: Sequence[Header], others: Sequence[Plan], claims: Sequence[Claim]
) -> OtherPlans:
    """Only what bears on this plan's count, so that a later plan's fractions make no new result of this one."""
    own = numbered(records)
    if len({number for _, number in own}) == max((number for _, number in own), default=0):
        return OtherPlans()
    start, end = own[0][0], own[-1][0]

    def near(day: datetime.date | None) -> bool:
        return day is not None and start - datetime.timedelta(LONGEST_BREAK_DAYS) <= day <= end

    imaged = [series.day for other in others for series in cbcts_of(other, claims) if series.day and near(series.day)]
    unseen = [o for o in others if not cbcts_of(o, claims) and not any(o.anchor in h.plans for h in of_others)]
    scanned = [other.ct.day if other.ct else None for other in unseen]
    undated = any(day is None or 0 <= (start - day).days <= 365 for day in scanned)
    return OtherPlans(tuple(h for h in of_others if near(day_of(h.when))), tuple(imaged), undated)


def _on_other_doses(
    plan: Plan, dose: PlanDose, others: Sequence[Plan], claims: Sequence[Claim], waivers: Waivers
) -> list[str]:
    """Notes on every dose on a planning CT that is not in this course."""
    notes = []
    # In the planning frame, only a structure set on the CBCT tells a recalculated dose from a planned one.
    shares_frame = any(series.frame == plan.frame for series in cbcts_of(plan, claims))
    for other in others:
        imaged = cbcts_of(other, claims)
        if not imaged and other.ct is None:
            fact = f"{other.name} leads to no image that is here. If it was recalculated on a CBCT, it went unused."
            remedies = "Send its plan, structure set and images, or go on without it"
            doubtful = shares_frame and other.frame == plan.frame
            notes += waivers.require(f"recalculated:{other.anchor}", fact, remedies) if doubtful else [fact]
        course = f"with a course of its own from {imaged[0].day}" if imaged else "which has no CBCT"
        notes.append(
            f"The patient has another plan, {other.name}, {course}. Its dose is not in this one, and a projection "
            "assumes that this plan goes on to its last fraction."
        )
    summation = dose.first.detail["summation"]
    unused = [h for h in plan.doses if h.detail["summation"] != summation]
    if unused and shares_frame:
        notes.append(
            f"{listing(unused)} went unused beside the plan's total dose. If recalculated on a CBCT in the planning "
            "frame, a dose must reference a structure set on that CBCT, itself or through its plan."
        )
    return notes


def _on_plans_without_dose(collection: Collection, plans: Sequence[Plan], ct: Series) -> list[str]:
    on_it = {h.uid for h in collection.structure_sets() if ct in collection.all_series_of(h)}
    found = [h for h in collection.of_kind("RTPLAN") if on_it.intersection(h.structure_sets) and h.detail["beams"]]
    if found := [h for h in found if not h.ours and not any(h.uid in plan.doses[0].plans for plan in plans)]:
        return [f"{listing(found)} on this CT came without a dose. If it was treated, send its dose and its records."]
    return []


def _check_every_day_has_a_dose(course: Course) -> None:
    why = why_no_static_cloud(course.radiation, course.dose)
    if why and (lacking := [str(image.day) for image in course.images if image.dose is None]):
        raise Refusal(
            f"{why}. Moving anatomy through a fixed dose holds only for physical photon dose, and the CBCTs of "
            f"{', '.join(lacking)} have no recalculated dose. Send a dose computed on each, or leave them out."
        )
