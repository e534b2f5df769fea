"""The cases of `synthesize`: a static CT or a measured 4DCT, with the structures and doses that belong to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dicomnode.dicom.collection import Collection, check_same_patient, listing, of_one_patient
from dicomnode.dicom.header import Header
from dicomnode.dicom.phases import MeasuredScan, check_not_a_phase, gating_of, scans_in_frame
from dicomnode.dicom.planning import structure_set_of
from dicomnode.dicom.radiation import radiation_of, why_no_static_cloud
from dicomnode.dicom.replans import plans_in
from dicomnode.dicom.series import Series
from dicomnode.dicom.summation import PlanDose, plan_dose
from dicomnode.errors import NotApplicable, Refusal
from dicomnode.pipelines.settings import Settings


@dataclass(frozen=True)
class Planned:
    dose: PlanDose
    structure_set: Header  # its own, which need not be the one that is put on the phases

    @property
    def inputs(self) -> list[Header]:
        return [self.structure_set, *self.dose.inputs]

    @property
    def name(self) -> str:
        return (self.dose.plan or self.dose.first).name


@dataclass(frozen=True)
class SynthesisCase:
    ct: Series  # the planning anatomy
    structure_set: Header | None
    doses: tuple[Planned, ...]
    notes: tuple[str, ...]

    @property
    def anatomy(self) -> list[Header]:
        """The inputs that the motion and the structures rest on."""
        return [*self.ct.images, *([self.structure_set] if self.structure_set else [])]

    @property
    def inputs(self) -> list[Header]:
        return [*self.anatomy, *(header for dose in self.doses for header in dose.inputs)]


@dataclass(frozen=True)
class MeasuredCase(SynthesisCase):
    """Its planning anatomy is a phase, the average, or a static CT in the same frame of reference."""

    scan: MeasuredScan
    static: Series | None  # to set the motion model against the measurement

    @property
    def anatomy(self) -> list[Header]:
        return [*super().anatomy, *(h for series in self.scan.series if series is not self.ct for h in series.images)]

    @property
    def inputs(self) -> list[Header]:
        return [*super().inputs, *(self.static.images if self.static and self.static is not self.ct else ())]


def link_synthesis(collection: Collection, ct: Series, settings: Settings) -> SynthesisCase:
    if ct.is_projection:
        raise NotApplicable(f"{ct.name} is an average or a MIP, which already holds the motion. Give a static CT.")
    check_not_a_phase(collection, ct)
    if scans_in_frame(collection, ct) and not ct.is_breath_hold:
        raise NotApplicable(f"{ct.name} has a measured 4DCT in its frame of reference, which is used instead.")
    structure_set = collection.structure_set_on(ct)
    notes = _check_whole(collection, ct, structure_set, settings)
    doses, on_doses = _doses_on(collection, ct, settings)
    return SynthesisCase(ct, structure_set, doses, tuple(dict.fromkeys([*notes, *on_doses])))


def link_measured(collection: Collection, scan: MeasuredScan, settings: Settings) -> MeasuredCase:
    notes = scan.check_cycle(collection, settings.waivers)
    ct, structure_set, on_choice = _drawn_on(collection, scan)
    notes += _check_whole(collection, ct, structure_set, settings)
    check_same_patient([*scan.images, ct.first])
    doses, on_doses = _doses_on(collection, ct, settings, scan)
    static, on_static = _static_beside(collection, scan, ct, settings)
    notes = [*dict.fromkeys([*notes, *on_choice, *on_doses, *on_static])]
    return MeasuredCase(ct, structure_set, doses, tuple(notes), scan, static)


def _check_whole(collection: Collection, ct: Series, structure_set: Header | None, settings: Settings) -> list[str]:
    used = [*ct.images, *([structure_set] if structure_set else [])]
    listed = structure_set.detail["images"] if structure_set else []
    notes = collection.check_whole(ct, listed, structure_set, settings.waivers) + check_same_patient(used)
    collection.check_undisputed(used, settings.waivers)
    return notes


def series_with(collection: Collection, scan: MeasuredScan) -> list[Series]:
    """Those whose structures can follow its phases, best first: the phases from end-exhale, static CTs, averages."""
    others = [s for s in collection.cts() if s.frame == scan.frame and not (s.gating and not s.is_projection)]
    others = [s for s in others if not (s.is_extreme or s.is_breath_hold)]
    phases = sorted(scan.series, key=lambda series: abs(gating_of(series).phase_percent - 50))
    return [*phases, *sorted(others, key=lambda series: (series.is_projection, series.uid))]


def _drawn_on(collection: Collection, scan: MeasuredScan) -> tuple[Series, Header | None, list[str]]:
    """A structure set that a plan uses comes before all others."""
    found, planned = series_with(collection, scan), collection.planned_sets()
    drawn = [(series, header) for series in found if (header := collection.structure_set_on(series))]
    ct, chosen = min(drawn, key=lambda pair: pair[1] not in planned) if drawn else (found[0], None)
    unused = [h for h in collection.structure_sets() if h.frame == scan.frame and h is not chosen]
    note = (
        f"{listing(unused)} went unused. One structure set is followed: a plan's, or else the one nearest to "
        "end-exhale. It must be drawn on a phase, the average or a static CT, and not on a MIP or a breath-hold."
    )
    return ct, chosen, [note] if unused else []


def _doses_on(
    collection: Collection,
    ct: Series,
    settings: Settings,
    scan: MeasuredScan | None = None,
) -> tuple[tuple[Planned, ...], list[str]]:
    """A dose that cannot be used stops nothing else, and has a note that says why."""
    doses, notes = [], []
    for plan in plans_in(collection):
        if plan.frame != ct.frame or (plan.ct not in (None, ct) and scan is None):
            continue
        try:
            dose = plan_dose(collection, plan.doses)
            check_same_patient([ct.first, *dose.inputs])
            own, on_link = structure_set_of(collection, dose, exactly=True)
            if collection.series_of(own) is not ct:
                raise Refusal(f"Its structure set is not drawn on {ct.name}, whose motion is followed.")
            if why := why_no_static_cloud(radiation_of(dose, [], []), dose):
                raise Refusal(f"{why}. Moving anatomy through a fixed dose holds only for physical photon dose.")
            on_link += _check_whole(collection, ct, own, settings)
            collection.check_undisputed(dose.inputs, settings.waivers)
        except Refusal as refusal:
            notes.append(f"There is no 4D dose of {plan.name}. {refusal}")
        else:
            doses.append(Planned(dose, own))
            notes += on_link
    return tuple(doses), [*dict.fromkeys(notes)]


def _static_beside(
    collection: Collection, scan: MeasuredScan, ct: Series, settings: Settings
) -> tuple[Series | None, list[str]]:
    """The planning anatomy if it is static, or else the patient's static CT that is nearest in time."""
    first = scan.series[0]

    def rank(series: Series) -> tuple[bool, bool, float, str]:
        days = abs((series.day - first.day).days) if series.day and first.day else float("inf")
        return series is not ct, series.frame != scan.frame, days, series.uid

    def is_static(series: Series) -> bool:
        alone = not series.gating or not any(series in each.series for each in scans_in_frame(collection, series))
        return alone and not series.is_projection and (settings.input_state is not None or not series.is_breath_hold)

    theirs = [series for series in collection.cts() if of_one_patient(series.first, first.first)]
    notes: list[str] = []
    for series in sorted(filter(is_static, theirs), key=rank):
        try:
            _check_whole(collection, series, None if series is not ct else collection.structure_set_on(ct), settings)
            series.check_pixels()
        except Refusal as refusal:
            notes.append(not_compared(series, refusal))
        else:
            return series, notes
    return None, notes


def not_compared(static: Series, why: Refusal) -> str:
    return f"The motion model was not compared with the measurement on {static.name}. {why}"


def measured_for(collection: Collection, ct: Series, settings: Settings) -> tuple[MeasuredScan | None, Sequence[str]]:
    """The 4DCT that gives a course its breathing. Without a usable one a model stands in, and a note says why."""
    found = scans_in_frame(collection, ct)
    found = [scan for scan in found if ct in scan.series] or found
    try:
        if len(found) > 1:
            raise Refusal(f"There are {len(found)} 4DCTs in the planning frame. Leave out all but one.")
        if found and ct not in series_with(collection, found[0]):
            raise Refusal(f"{ct.name} is neither one of its phases, its average nor a free-breathing CT.")
        notes = [note for scan in found for note in scan.check_cycle(collection, settings.waivers)]
    except Refusal as refusal:
        return None, [f"The measured 4DCT went unused. {refusal}"]
    return (found[0] if found else None), notes
