"""A treatment course: a planning set, its CBCTs and its treatment records."""

from __future__ import annotations

import datetime
from dataclasses import dataclass, replace

from dicomnode.dicom.cbcts import DailyImage, cbcts_of, daily_images
from dicomnode.dicom.collection import Collection, Waivers, check_same_patient
from dicomnode.dicom.header import Header
from dicomnode.dicom.planning import PlanDose, doses_by_plan, plan_dose, structure_set_of
from dicomnode.dicom.series import Series, day_of
from dicomnode.errors import Refusal, Waiting


@dataclass(frozen=True)
class Course:
    ct: Series
    structure_set: Header
    dose: PlanDose
    images: tuple[DailyImage, ...]  # by day
    records: tuple[Header, ...]
    notes: tuple[str, ...]

    @property
    def inputs(self) -> list[Header]:
        plan = [self.dose.plan] if self.dose.plan else []
        daily = [header for image in self.images for header in image.inputs]
        return [*self.ct.images, self.structure_set, *plan, *self.dose.parts, *daily, *self.records]


def link_course(collection: Collection, anchor: str, waivers: Waivers) -> Course:
    """The course of the plan that `doses_by_plan` files under `anchor`."""
    groups = doses_by_plan(collection)
    frame = groups[anchor][0].frame
    cbcts = cbcts_of(collection, groups[anchor][0])
    if not cbcts:
        raise Waiting(
            "No CBCT links to this plan. Send the CBCTs with their REGs. "
            "If they are here as plain CTs, name their model in --cbct-source or cbct_sources."
        )
    rivals = {key: doses[0] for key, doses in groups.items() if doses[0].frame == frame}
    if len(rivals) > 1:
        named = ", ".join(f"{dose.uid} of {collection.by_uid.get(key, dose).name}" for key, dose in rivals.items())
        raise Refusal(
            f"{len(rivals)} plans have a dose on this CT, and the CBCTs do not say which was treated: "
            f"{named}. Leave out the doses of the plans that were not."
        )
    dose = plan_dose(collection, groups[anchor])
    _check_static_cloud_holds(dose)
    structure_set, notes = structure_set_of(collection, dose, exactly=True)
    ct = collection.series_of(structure_set)
    if ct is None or ct.frame != frame:
        raise Refusal(f"The CT that {structure_set.name} is drawn on is missing. Send it.")
    check_same_patient([ct.first, *(series.first for series in cbcts)])
    notes += collection.check_whole(ct, structure_set.detail["images"], structure_set, waivers)

    images, on_images = daily_images(collection, cbcts, ct, waivers)
    treated = [h for h in collection.of_kind("RTRECORD") if h.detail["beams"] and h.patient_id == ct.first.patient_id]
    records = [header for header in treated if anchor in header.plans]
    notes += on_images
    elsewhere = {day_of(h.when) for h in treated if h.plans and dose.first.plans} - {day_of(h.when) for h in records}
    if days := ", ".join(str(image.day) for image in images if image.day in elsewhere):
        fact = f"The treatment records of {days} name another plan than this dose's."
        notes += waivers.require(f"plan:{days}", fact, "Send that plan's dose instead, or take this one for it")
    course = Course(ct, structure_set, dose, tuple(images), tuple(records), ())
    notes += check_same_patient(course.inputs)
    collection.check_undisputed(course.inputs, waivers)
    return replace(course, notes=tuple(dict.fromkeys(notes)))


def recorded_fractions(course: Course) -> dict[int, datetime.date]:
    """The day of each fraction that has a treatment record."""
    days: dict[int, datetime.date] = {}
    begun, finished = set(), set()
    for record in course.records:
        for beam in record.detail["beams"]:
            day = day_of(record.when)
            if day is None or beam["fraction"] < 1:
                raise Refusal(f"{record.name} has no date or fraction number. Give --delivered.")
            days.setdefault(beam["fraction"], day)
            begun.add((beam["fraction"], beam["beam"]))
            if beam["finished"]:
                finished.add((beam["fraction"], beam["beam"]))
    if course.dose.plan:
        begun |= {(fraction, beam) for fraction in days for beam in course.dose.plan.detail["beams"]}
    if begun - finished:
        fraction, beam = min(begun - finished)
        raise Refusal(
            f"The treatment records do not show beam {beam} of fraction {fraction} as completed, and only whole "
            "fractions can be counted. Send the remaining records, or give --delivered."
        )
    return days


def _check_static_cloud_holds(dose: PlanDose) -> None:
    radiation = set(dose.plan.detail["radiation"] if dose.plan else ()) - {"PHOTON"}
    if radiation or dose.first.detail["type"] == "EFFECTIVE":
        what = f"The plan uses {' and '.join(sorted(radiation))}" if radiation else "The dose is biologically weighted"
        raise Refusal(f"{what}. Moving anatomy through a fixed dose holds only for physical photon dose.")
    if dose.first.detail["summation"] == "MULTI_PLAN" or (dose.plan and len(dose.plan.detail["fractions"]) > 1):
        raise Refusal("The dose is of several plans or fraction groups, which have no one fraction. Send one plan's.")
