"""Which of a plan's CBCTs counts on each day, its couch match and its recalculated dose."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dicomnode.dicom.chains import Chain
from dicomnode.dicom.collection import Collection, Waivers, check_same_patient, frames_of, is_online, listed_by, listing
from dicomnode.dicom.header import Header
from dicomnode.dicom.matches import couch_match
from dicomnode.dicom.planning import doses_by_plan
from dicomnode.dicom.recalculated import Recalculated, check_none_is_stranded, doses_by_scan, recalculated_on
from dicomnode.dicom.series import Series, day_of
from dicomnode.dicom.summation import PlanDose
from dicomnode.errors import Refusal

LONGEST_BREAK_DAYS = 90


@dataclass(frozen=True)
class DailyImage:
    series: Series
    day: datetime.date
    chain: Chain  # of the REGs from its frame to the planning frame
    positioned: bool  # by a REG, or by being in the planning frame
    dose: Recalculated | None = None

    @property
    def match(self) -> Header | None:
        """The REG of this scan."""
        return self.chain[0].header if self.chain else None

    @property
    def inputs(self) -> list[Header]:
        """Those of its registration, which a dose does not change."""
        return [*self.series.images, *(link.header for link in self.chain)]


def daily_images(
    collection: Collection, cbcts: Sequence[Series], ct: Series, waivers: Waivers
) -> tuple[list[DailyImage], list[str]]:
    """The CBCT that counts on each day, once each is known to be whole and of this course. With notes."""
    notes: list[str] = []
    images = _one_a_day(collection, cbcts, ct.frame, notes)
    for image, following in zip(images, [*images[1:], images[-1]], strict=True):
        if why := _of_another_course(collection, ct, image, following.day):
            fact = f"{image.series.name} (series {image.series.uid}) {why}, so it seems to be another course's."
            notes += waivers.require(f"course:{image.series.uid}", fact, "Leave it out, or count it all the same")
        notes += collection.check_whole(image.series, *_listing(collection, image), waivers)
    return images, notes + _check_none_is_missing(collection, ct.frame, images, waivers)


def with_doses(
    collection: Collection,
    images: Sequence[DailyImage],
    cbcts: Sequence[Series],
    planned: PlanDose,
    other_plans: set[str],
    waivers: Waivers,
) -> tuple[list[DailyImage], list[str]]:
    """The images with their recalculated doses, and a note on each dose on `cbcts` that goes unused."""
    by_scan, counted = doses_by_scan(collection), {image.series.uid: image for image in images}
    stranded = [dose for dose in by_scan.get("", []) if not other_plans.intersection(dose.plans)]
    notes = check_none_is_stranded(collection, stranded, planned.first, waivers)
    for series in cbcts:
        doses = by_scan.get(series.uid, [])
        check_same_patient([planned.first, *doses])
        if foreign := [dose for dose in doses if other_plans.intersection(dose.plans)]:
            notes.append(f"{listing(foreign)} on {series.name} went unused: it is of another plan.")
        own = [dose for dose in doses if dose not in foreign]
        if own and series.uid in counted:
            dose, on_dose = recalculated_on(collection, series, own, planned, waivers)
            counted[series.uid] = replace(counted[series.uid], dose=dose)
            notes += on_dose
        elif own:
            notes.append(f"{listing(own)} went unused: it is on {series.name}, and another CBCT counts for that day.")
    return list(counted.values()), notes


def _one_a_day(collection: Collection, cbcts: Sequence[Series], frame: str, notes: list[str]) -> list[DailyImage]:
    days: dict[datetime.date, DailyImage] = {}
    for series in cbcts:
        if series.day is None:
            raise Refusal(f"{series.name} has no date, so its fraction is unknown. Export it with its date.")
        chain, choice = couch_match(collection, series, frame)
        image = DailyImage(series, series.day, chain, bool(chain) or series.frame == frame)
        notes += choice
        if series.day in days:
            notes.append(
                f"{series.day} has several CBCTs. The last matched one stands for the day, and they add no fraction."
            )
        if image.positioned or series.day not in days or not days[series.day].positioned:
            days[series.day] = image
    return list(days.values())


def _listing(collection: Collection, image: DailyImage) -> tuple[list[str], Header | None]:
    """The longest list of a CBCT's slices, and the REG or structure set that holds it."""
    lists = [(h.detail["images"], h) for h in collection.of_kind("RTSTRUCT") if not h.ours]
    lists += [(listed_by(image.match, image.series.frame), image.match)] if image.match else []
    of_it = [(listed, lister) for listed, lister in lists if image.series.uids.intersection(listed)]
    return max(of_it, key=lambda pair: len(pair[0])) if of_it else ([], None)


def _of_another_course(collection: Collection, ct: Series, image: DailyImage, next_day: datetime.date) -> str:
    if (next_day - image.day).days > LONGEST_BREAK_DAYS:
        return f"is more than {LONGEST_BREAK_DAYS} days older than the next CBCT"
    if between := {link.to_frame for link in image.chain[:-1]}:
        if any(header.frame in between for header in collection.planned_sets()):
            return "was matched to the CT of another plan"
        if image.day < (ct.day or image.day):
            return "is older than the planning CT"
    # A replanning CT can share the first one's frame. The phases of one 4DCT do too, but also its day.
    listed = listed_by(image.match, ct.frame) if image.match and is_online(image.match) else []
    if not ct.uids.intersection(listed) and any(
        s.uids.intersection(listed) and s.day != ct.day for s in collection.cts()
    ):
        return "was matched online to another CT"
    if image.series.frame == ct.frame or (image.match and is_online(image.match)):
        return ""
    if any(is_online(h) and image.series.uids & {*listed_by(h, image.series.frame)} for h in collection.of_kind("REG")):
        return "was matched online to another CT"
    return "is older than the planning CT" if image.day < (ct.day or image.day) else ""


def _check_none_is_missing(
    collection: Collection, frame: str, images: Sequence[DailyImage], waivers: Waivers
) -> list[str]:
    notes, planning_frames, start = [], _planning_frames(collection), images[0].day
    matched_to = {frame, *(link.to_frame for image in images for link in image.chain)}
    for registration in collection.of_kind("REG"):
        day, online, waiver = day_of(registration.when), is_online(registration), f"incomplete:{registration.uid}"
        # One from before the course is a fusion with a diagnostic CT.
        if not matched_to & frames_of(registration) or ((day or start) < start and not online):
            continue
        if frames_of(registration) <= planning_frames and not online:  # a fusion with a replanning CT
            continue
        for entry in (entry for entry in registration.detail["items"] if entry["frame"] not in matched_to):
            if entry["of_ct"] and not any(uid in collection.by_uid for uid in entry["images"]):
                fact = f"The CBCT that {registration.name} of {day} lists is missing, or has another patient ID."
                notes += waivers.require(waiver, fact, "Send it, or go on without it")
            for series in collection.cts():
                if series.frame == entry["frame"] and (online or (series.day or start) >= start):
                    notes += waivers.require(
                        waiver,
                        f"{series.name} (model '{series.first.model}') is matched to the planning CT during the "
                        "course, but is not known as a CBCT.",
                        "If it is one, name its model in --cbct-source or cbct_sources. If not, go on without it",
                    )
    return notes


def _planning_frames(collection: Collection) -> set[str]:
    frames = {header.frame for header in collection.planned_sets()}
    frames |= {doses[0].frame for doses in doses_by_plan(collection).values()}
    # Without its CT, such a frame could as well be that of a CBCT that is missing.
    return frames & collection.ct_frames()
