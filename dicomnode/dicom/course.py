"""A treatment course: a planning set, and the CBCT that counts on each day with its couch match."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dicomnode.dicom.collection import Collection, Waivers, check_same_patient, frames_of, listed_by
from dicomnode.dicom.header import Header
from dicomnode.dicom.planning import PlanDose, doses_by_plan, plan_dose, structure_set_of
from dicomnode.dicom.series import Series, day_of
from dicomnode.errors import Refusal, Waiting

LONGEST_BREAK_DAYS = 90


@dataclass(frozen=True)
class DailyImage:
    series: Series
    day: datetime.date
    match: Header | None  # the REG
    positioned: bool  # by a REG, or by being in the planning frame

    @property
    def inputs(self) -> list[Header]:
        return [*self.series.images, *([self.match] if self.match else [])]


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

    images = _one_a_day(collection, cbcts, frame, notes)
    _check_one_course(ct, images)
    for image in images:
        listed = listed_by(image.match, image.series.frame) if image.match else []
        listed = listed if image.series.uids.intersection(listed) else []
        notes += collection.check_whole(image.series, listed, image.match, waivers)
    _check_no_cbct_is_missing(collection, frame, images[0].day, waivers)
    records = [h for h in collection.of_kind("RTRECORD") if anchor in h.plans and h.detail["beams"]]
    course = Course(ct, structure_set, dose, tuple(images), tuple(records), ())
    notes += check_same_patient(course.inputs)
    collection.check_undisputed(course.inputs, waivers)
    return replace(course, notes=tuple(dict.fromkeys(notes)))


def cbcts_of(collection: Collection, dose: Header) -> list[Series]:
    """Those that a frame or a REG ties to a dose, and those tied to nothing if it is the patient's only one."""
    others = {d[0].frame for d in doses_by_plan(collection).values() if d[0].patient_id == dose.patient_id}
    planning_frames = others | {series.frame for series in collection.cts()}
    found = []
    for series in collection.cbcts():
        ties = {series.frame} & planning_frames
        for registration in collection.of_kind("REG"):
            if series.frame in frames_of(registration):
                ties |= frames_of(registration) - {series.frame}
        by_id = not ties and others == {dose.frame} and series.first.patient_id == dose.patient_id != ""
        if dose.frame in ties or by_id:
            found.append(series)
    return found


def couch_match(collection: Collection, series: Series, frame: str) -> tuple[Header | None, list[str]]:
    """The REG of the position in which the patient was treated, and a note if there was a choice."""
    for header in collection.of_kind("REG") if series.frame == frame else ():
        shifts = [entry["matrix"] for entry in header.detail["items"] if frames_of(header) == {frame}]
        if series.uids.intersection(listed_by(header, frame)) and not np.allclose(shifts, shifts[:1], atol=1e-3):
            raise Refusal(
                f"{series.name} is in the planning frame of reference, yet {header.name} ({header.uid}) moves it. "
                "If it is already in its treated position, leave the REG out. If not, export it in its own frame."
            )
    found = collection.registrations(series.frame, frame)
    # The scans of one session can share a frame: a REG that lists this one's images comes first.
    listing_it = [h for h in found if series.uids.intersection(listed_by(h, series.frame))]
    found = listing_it or [h for h in found if not listed_by(h, series.frame)]
    if len(found) < 2:
        return (found[0] if found else None), []
    online = [header for header in found if _is_online(header)]
    chosen = online[-1] if online else found[0]
    why = "the last online match" if online else "the earliest, since a later one is an offline review"
    return chosen, [f"{series.name} has {len(found)} REGs. {chosen.name} was taken as the couch match: {why}."]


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


def _one_a_day(collection: Collection, cbcts: Sequence[Series], frame: str, notes: list[str]) -> list[DailyImage]:
    days: dict[datetime.date, DailyImage] = {}
    for series in cbcts:
        if series.day is None:
            raise Refusal(f"{series.name} has no date, so its fraction is unknown. Export it with its date.")
        match, choice = couch_match(collection, series, frame)
        image = DailyImage(series, series.day, match, match is not None or series.frame == frame)
        notes += choice
        if series.day in days:
            notes.append(f"{series.day} has several CBCTs. They are one fraction, and the last matched one counts.")
        if image.positioned or series.day not in days or not days[series.day].positioned:
            days[series.day] = image
    return list(days.values())


def _check_static_cloud_holds(dose: PlanDose) -> None:
    radiation = set(dose.plan.detail["radiation"] if dose.plan else ()) - {"PHOTON"}
    if radiation or dose.first.detail["type"] == "EFFECTIVE":
        what = f"The plan uses {' and '.join(sorted(radiation))}" if radiation else "The dose is biologically weighted"
        raise Refusal(f"{what}. Moving anatomy through a fixed dose holds only for physical photon dose.")
    if dose.first.detail["summation"] == "MULTI_PLAN" or (dose.plan and len(dose.plan.detail["fractions"]) > 1):
        raise Refusal("The dose is of several plans or fraction groups, which have no one fraction. Send one plan's.")


def _check_no_cbct_is_missing(collection: Collection, frame: str, start: datetime.date, waivers: Waivers) -> None:
    for registration in collection.of_kind("REG"):
        # One from before the course is a fusion with a diagnostic CT.
        earlier = (day_of(registration.when) or start) < start and not _is_online(registration)
        if frame not in frames_of(registration) or earlier:
            continue
        for entry in (entry for entry in registration.detail["items"] if entry["frame"] != frame):
            if entry["of_ct"] and not any(uid in collection.by_uid for uid in entry["images"]):
                waivers.require(
                    f"incomplete:{registration.uid}",
                    f"The CBCT that {registration.name} of {day_of(registration.when)} lists is missing, or has "
                    "another patient ID. Send it, or go on without it",
                )
            for series in (series for series in collection.cts() if series.frame == entry["frame"]):
                if _is_online(registration) or (series.day or start) >= start:
                    waivers.require(
                        f"incomplete:{registration.uid}",
                        f"{series.name} (model '{series.first.model}') is matched to the planning CT during the "
                        "course, but is not known as a CBCT. If it is one, name its model in --cbct-source or "
                        "cbct_sources. If not, go on without it",
                    )


def _check_one_course(ct: Series, images: Sequence[DailyImage]) -> None:
    for image, following in zip(images, [*images[1:], images[-1]], strict=True):
        if (following.day - image.day).days > LONGEST_BREAK_DAYS:
            why = f"is more than {LONGEST_BREAK_DAYS} days older than the next CBCT"
        elif not image.positioned and image.day < (ct.day or image.day):
            why = "has no REG and is older than the planning CT"
        else:
            continue
        raise Refusal(f"{image.series.name} (series {image.series.uid}) {why}, so it is another course's. Omit it.")


def _is_online(registration: Header) -> bool:
    return "ONLINE" in registration.label.upper()
