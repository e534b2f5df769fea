"""What could run on a set of objects, decided from headers alone. `inspect` and the node share this."""

from __future__ import annotations

from dataclasses import dataclass, replace

from dicomnode.dicom.collection import Collection, listing
from dicomnode.dicom.course import Course, link_course, recorded_fractions
from dicomnode.dicom.header import Header
from dicomnode.dicom.matches import OtherRegistration, other_registration
from dicomnode.dicom.phases import MeasuredScan, breathing_scans, check_not_a_phase
from dicomnode.dicom.planning import recalculated_doses
from dicomnode.dicom.recalculated import doses_by_scan, is_of_plan
from dicomnode.dicom.records import numbered
from dicomnode.dicom.replans import Plan, cbcts_of, check_decided, claims_on_cbcts, plans_in
from dicomnode.dose.schedule import Schedule, count_fractions
from dicomnode.errors import Refusal
from dicomnode.pipelines.breathing_cases import MeasuredCase, SynthesisCase, link_measured, link_synthesis, measured_for
from dicomnode.pipelines.settings import Pipeline, Settings


@dataclass(frozen=True)
class AccumulationCase:
    course: Course
    schedule: Schedule
    other_registrations: tuple[OtherRegistration | None, ...]  # for each of the course's CBCTs
    scan: MeasuredScan | None  # in the planning frame

    @property
    def inputs(self) -> list[Header]:
        phases = [h for s in (self.scan.series if self.scan else ()) if s is not self.course.ct for h in s.images]
        return [*self.course.inputs, *(other.header for other in self.other_registrations if other), *phases]


Case = SynthesisCase | AccumulationCase


@dataclass(frozen=True)
class Candidate:
    pipeline: Pipeline
    anchor: str  # the UID of the CT series or of the plan, or a 4DCT's key; the same however much else arrives
    subject: str
    trigger: Header  # the object that routes are matched against
    orphaned: str = ""  # why it cannot run, for an object that links to nothing

    def link(self, collection: Collection, settings: Settings) -> Case:
        if self.orphaned:
            raise Refusal(self.orphaned)
        return link(collection, self.pipeline, self.anchor, settings)


def candidates(collection: Collection) -> list[Candidate]:
    scans = breathing_scans(collection)
    found = [Candidate("synthesize", scan.key, scan.subject, scan.series[0].first) for scan in scans]
    single = [ct for ct in collection.cts() if not any(ct in scan.series for scan in scans)]
    found += [Candidate("synthesize", ct.uid, ct.name, ct.first) for ct in single]
    for header in collection.structure_sets():
        if _is_orphan(collection, header):
            found.append(Candidate("synthesize", header.uid, header.name, header, _no_ct(header)))
    unclaimed = {series.uid: series for series in collection.cbcts()}
    plans = plans_in(collection)
    claims = claims_on_cbcts(collection, plans)
    for plan in plans:
        cbcts = cbcts_of(plan, claims)
        found.append(Candidate("accumulate", plan.anchor, plan.head.name, cbcts[-1].first if cbcts else plan.doses[0]))
        for series in cbcts:
            unclaimed.pop(series.uid, None)
    for series in unclaimed.values():
        reason = (
            f"{series.name} links to no planned dose of its own patient ID: the planning set is missing, or it is "
            "another patient's. Send what is missing, or leave the CBCT out."
        )
        found.append(Candidate("accumulate", series.uid, series.name, series.first, reason))
    for dose in doses_by_scan(collection).get("", []):
        if not any(is_of_plan(collection, dose, plan.doses[0]) for plan in plans):
            reason = (
                f"{listing([dose])} was not computed on its plan's CT, and links to no CBCT and no planned dose. "
                "Send those, or leave it out."
            )
            found.append(Candidate("accumulate", dose.uid, dose.name, dose, reason))
    return found


def link(collection: Collection, pipeline: Pipeline, anchor: str, settings: Settings) -> Case:
    if pipeline == "accumulate":
        return link_accumulation(collection, anchor, settings)
    if anchor in collection.series:
        return link_synthesis(collection, collection.series[anchor], settings)
    return link_measured(collection, next(scan for scan in breathing_scans(collection) if scan.key == anchor), settings)


def only_case(collection: Collection, pipeline: Pipeline, settings: Settings, plan: str | None = None) -> Case:
    """For a command, whose input must be one case with nothing left over.

    `plan` picks one of several courses, by the label or UID of its RTPLAN or the UID of its dose.
    """
    found = [candidate for candidate in candidates(collection) if candidate.pipeline == pipeline]
    runnable = [candidate for candidate in found if not candidate.orphaned]
    if not runnable and pipeline == "accumulate" and (doses := recalculated_doses(collection)):
        raise Refusal(
            f"The input has no planned dose: {listing(doses)} is on a CBCT, or in another frame of reference than its "
            "plan's structure set. Give the RTDOSE of the planning CT, with that CT, its RTSTRUCT and its RTPLAN."
        )
    if not runnable:
        raise Refusal(
            "The input has no CT to synthesise from. A CBCT or a phase of ours will not do."
            if pipeline == "synthesize"
            else "The input has no planned dose. Give the planning CT, RTSTRUCT, RTPLAN and RTDOSE, and the CBCTs."
        )
    for candidate in found:
        if candidate.orphaned:
            raise Refusal(candidate.orphaned)
    if pipeline == "accumulate":
        return link_accumulation(collection, _only_plan(collection, plan).anchor, settings)
    measured = [candidate for candidate in runnable if candidate.anchor not in collection.series]
    if len(measured) == 1:
        case = measured[0].link(collection, settings)
        assert isinstance(case, MeasuredCase)
        beside = [s for s in collection.cts() if s.frame == case.scan.frame or s is case.static]
        if all(series in beside for series in collection.cts()):
            return case
    if len(runnable) > 1:
        for series in collection.cts() if not measured else ():
            check_not_a_phase(collection, series)
        raise Refusal(
            f"The input has {len(found)} CT series or 4DCTs: {', '.join(c.subject for c in found)}. Give only one."
        )
    return runnable[0].link(collection, settings)


def link_accumulation(collection: Collection, anchor: str, settings: Settings) -> AccumulationCase:
    course = link_course(collection, anchor, settings.waivers)
    plan = course.dose.plan
    in_plan = plan.detail["fractions"][0] if plan and plan.detail["fractions"] else 0
    planned = in_plan or settings.fractions
    if not planned:
        raise Refusal(
            f"The number of fractions is unknown: {f'{plan.name} gives none' if plan else 'there is no RTPLAN'}. "
            "Send the plan that the dose references, or give --fractions."
        )
    if plan and settings.fractions not in (None, planned):
        raise Refusal(f"{plan.name} has {planned} fractions, but {settings.fractions} were given. Correct --fractions.")
    try:
        recorded = recorded_fractions(course)
    except Refusal:
        if settings.delivered is None:
            raise
        recorded = {}
    if recorded and max(recorded) != (highest := max(number for _, number in numbered(course.records))):
        note = (
            f"The treatment records go up to fraction {highest}, but {highest - max(recorded)} of those were "
            f"another plan's. This plan's are counted from 1 to {max(recorded)}."
        )
        course = replace(course, notes=(note, *course.notes))
    others = tuple(other_registration(collection, image.series, course.ct) for image in course.images)
    scan, on_scan = measured_for(collection, course.ct, settings)
    course = replace(course, notes=(*course.notes, *on_scan))
    days = [image.day for image in course.images]
    schedule = count_fractions(planned, days, settings.delivered, recorded, settings.spread_evenly)
    if recorded and schedule.delivered != max(recorded):
        note = f"{schedule.delivered} fractions were given as delivered, but the records end at {max(recorded)}."
    elif recorded and (later := [str(day) for day in days if day > max(recorded.values())]):
        note = (
            f"The treatment records end on {max(recorded.values())}, so the fractions of the CBCTs of "
            f"{', '.join(later)} are not in this dose. Send their records."
        )
    elif recorded and min(recorded) > 1 and days[0] >= recorded[min(recorded)]:
        note = (
            f"The fractions before number {min(recorded)} have neither a record nor a CBCT, and were taken to be this "
            "plan's. If they were another plan's, give --delivered."
        )
    elif not recorded and schedule.delivered and len(days) > 1 and schedule.counts[-1] > max(5, *schedule.counts[:-1]):
        note = (
            f"With one fraction a weekday, the last CBCT stands for {schedule.counts[-1]} of the {schedule.delivered}. "
            "If there were two a day, send the treatment records or give --spread-evenly."
        )
    else:
        return AccumulationCase(course, schedule, others, scan)
    return AccumulationCase(replace(course, notes=(note, *course.notes)), schedule, others, scan)


def _only_plan(collection: Collection, wanted: str | None) -> Plan:
    plans = plans_in(collection)
    names = ", ".join(plan.name for plan in plans)
    if wanted is not None:
        found = [p for p in plans if wanted in (p.head.label, p.anchor, *(dose.uid for dose in p.doses))]
        found = found or [plan for plan in plans if plan.head.label.casefold() == wanted.strip().casefold()]
        if len(found) != 1:
            raise Refusal(
                f"--plan '{wanted}' names {len(found) or 'none'} of the plans with a dose: {names}. "
                "Give the label of one, or the UID of its RTPLAN or its dose."
            )
        return found[0]
    if len(plans) == 1:
        return plans[0]
    claims = claims_on_cbcts(collection, plans)
    check_decided(claims)  # choosing a plan would not help
    # A whole planning set without a CBCT is a plan still to be treated, and not something left over.
    found = [plan for plan in plans if cbcts_of(plan, claims) or plan.ct is None]
    if len(found) != 1 or len({plan.patient_id for plan in plans}) > 1:
        raise Refusal(
            f"The input has {len(plans)} plans with a dose: {names}. Each has its own course: choose one with --plan."
        )
    return found[0]


def _is_orphan(collection: Collection, structure_set: Header) -> bool:
    return all(series.frame != structure_set.frame for series in collection.all_series_of(structure_set))


def _no_ct(structure_set: Header) -> str:
    return (
        f"{listing([structure_set])} is drawn on a CT that is not here, or is in another frame of reference. "
        "Send that CT, or leave the structure set out."
    )
