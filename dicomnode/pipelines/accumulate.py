"""A planning set and its CBCTs to the delivered dose."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from pydicom import Dataset

from dicomnode.dicom.course import Course
from dicomnode.dicom.ct import read_ct
from dicomnode.dicom.header import parse
from dicomnode.dicom.rtdose import add_dvhs, mark_deformed, read_dose, write_dose
from dicomnode.dicom.rtplan import write_plan
from dicomnode.dicom.rtstruct import read_structures
from dicomnode.dicom.writing import fingerprint
from dicomnode.dose import radiobiology
from dicomnode.dose.accumulation import Accumulation
from dicomnode.dose.course import CourseDose, follow_course, voxel_bounds
from dicomnode.dose.dvh import Region
from dicomnode.dose.schedule import Schedule
from dicomnode.dose.variation import Variation
from dicomnode.geometry.volume import Volume
from dicomnode.pipelines.cases import AccumulationCase
from dicomnode.pipelines.devices import choose_device
from dicomnode.pipelines.dose_objects import extra_objects
from dicomnode.pipelines.dose_tables import structure_table
from dicomnode.pipelines.fraction_store import FractionStore
from dicomnode.pipelines.fractions import check_recalculated, read_recalculated, register_fraction
from dicomnode.pipelines.models import load_discrepancy
from dicomnode.pipelines.result import NOTICE, Result, digests, provenance, rounded
from dicomnode.pipelines.settings import Progress, Settings, no_progress
from dicomnode.registration.elastic import field_grid
from dicomnode.registration.images import Reference

SERIES_NUMBER = 5002
INTERVALS = (
    "The intervals are calibrated on simulated courses, not on patients. They do not include errors of the contours "
    "or the dose calculation, or motion during a fraction."
)


@dataclass(frozen=True, eq=False)
class DeliveredDose(Result):
    ct: Volume
    planned: Volume  # scaled to the fractions that are counted
    course: CourseDose


def accumulate(
    case: AccumulationCase,
    settings: Settings,
    store: FractionStore | None = None,
    progress: Progress = no_progress,
) -> DeliveredDose:
    course, schedule, device = case.course, case.schedule, choose_device(settings.device)
    progress("Reading the planning set", 0.0)
    plan = read_dose(course.dose.parts).to(device)
    if course.dose.first.detail["summation"] == "FRACTION_SESSION":
        plan = Volume(plan.values * schedule.planned, plan.grid)
    structures = [s for s in read_structures(course.structure_set, course.ct.z) if s.is_anatomy]
    reference = Reference.of(read_ct(course.ct).to(device))

    fractions = []
    for done, image in enumerate(course.images):
        progress(f"Registering CBCT {done + 1} of {len(course.images)}", 0.05 + 0.75 * done / len(course.images))
        fractions.append(register_fraction(course, image, reference, structures, settings, store))
    posteriors, grid = [fraction.posterior for fraction in fractions], field_grid(reference)
    doses = {
        k: partial(read_recalculated, i.dose, schedule.planned, plan) for k, i in enumerate(course.images) if i.dose
    }
    accumulation = Accumulation(plan, reference.body, schedule, posteriors, [p.field(grid) for p in posteriors], doses)
    ratios = {
        k: check_recalculated(course.images[k], read(), accumulation.per_fraction, posteriors[k].to_scan)
        for k, read in doses.items()
    }
    cbcts = [
        fraction.facts | {"fractions": count, "recalculated_ratio": rounded(ratios.get(k))}
        for k, (fraction, count) in enumerate(zip(fractions, schedule.counts, strict=True))
    ]

    progress("Sampling the course's dose", 0.8)
    generator = torch.Generator().manual_seed(settings.seed)
    regions = [Region.of(structure, plan) for structure in structures if structure.has_volume]
    covered = [region for region in regions if region.coverage]
    variation = Variation(accumulation, float(load_discrepancy().shared), generator)
    ratios_gy = [radiobiology.alpha_beta_of(region.structure, settings.alpha_beta) for region in covered]
    followed = follow_course(accumulation, variation, covered, ratios_gy, generator)

    warnings = list(_warnings(course, schedule, cbcts))
    summary = provenance("accumulate", settings.of("accumulate"), device.type, case.inputs) | {
        "label": _label(schedule),
        "fractions": {"planned": schedule.planned, "delivered": schedule.delivered, "imaged": len(course.images)},
        "fractions_source": schedule.source,
        "day_to_day_mm": {"shift": rounded(variation.shift_mm), "deformation": rounded(variation.deformation_mm)},
        "cbcts": cbcts,
        "structures": structure_table(regions, followed, schedule),
        "notes": [*warnings, *course.notes, *_unmatched(settings, regions), *_assumptions(course, schedule)],
    }
    extras = _extras(settings, accumulation, variation, followed)
    written = _plans_and_doses(case, settings, followed, extras, cbcts, warnings)
    objects = [*(o for fraction in fractions for o in fraction.objects), *written]
    planned = Volume(accumulation.per_fraction.values * schedule.total, plan.grid)
    return DeliveredDose(summary, course.ct.first, objects, None, reference.image, planned, followed)


def _label(schedule: Schedule) -> str:
    if schedule.delivered is None:
        return f"PROJECTED {schedule.planned} fx"
    return f"ACCUM {schedule.delivered}/{schedule.planned} fx"


def _warnings(course: Course, schedule: Schedule, cbcts: Sequence[dict[str, Any]]) -> Iterator[str]:
    if schedule.delivered is None:
        yield (
            "The number of fractions delivered is unknown: not every weekday has a CBCT, and there are no treatment "
            "records. This is the whole course as projected, not the dose so far. Send the records, or give "
            "--delivered."
        )
    if unmatched := [str(image.day) for image in course.images if not image.positioned]:
        days = ", ".join(unmatched)
        yield f"No REG for {days}: a rigid match stands in, which assumes ideal setup and hides setup error."
    for cbct in (cbct for cbct in cbcts if cbct["doubts"]):
        yield f"The registration of {cbct['date']} fails its checks, but was accepted. {' '.join(cbct['doubts'])}"


def _unmatched(settings: Settings, regions: Sequence[Region]) -> Iterator[str]:
    for pattern in settings.alpha_beta:
        if not any(radiobiology.names(pattern, region.structure) for region in regions):
            yield f"No ROI is named '{pattern}', so its alpha/beta was not used."


def _assumptions(course: Course, schedule: Schedule) -> Iterator[str]:
    recalculated = [image.dose is not None for image in course.images]
    if not any(recalculated):
        yield "The dose is taken as unchanged by the anatomy (the static dose cloud), an approximation for photons."
    else:
        count = sum(n for n, has in zip(schedule.counts, recalculated, strict=True) if has)
        yield (
            f"{count} of the {schedule.total} fractions have the dose that was recalculated on their CBCT, or on the "
            "nearest. In the others, and where that dose does not reach, the planned dose is taken as unchanged by "
            "the anatomy (the static dose cloud)."
        )
    if not course.static_cloud_holds:
        yield (
            "The static dose cloud does not hold for this radiation. The intervals leave out how the dose itself "
            "changes on a day without a CBCT, and in any part of an ROI that no recalculated dose reaches."
        )
    yield INTERVALS


def _extras(
    settings: Settings, accumulation: Accumulation, variation: Variation, followed: CourseDose
) -> dict[str, Volume]:
    found, dose = {}, followed.dose
    if "bounds" in settings.extras:
        found["low"], found["high"] = voxel_bounds(accumulation, variation, dose)
    for name, effect in (("eqd2", radiobiology.eqd2), ("bed", radiobiology.bed)):
        if name in settings.extras:
            regions = [outcome.region for outcome in followed.outcomes]
            ratios = radiobiology.alpha_beta_map(regions, settings.alpha_beta, dose.grid, dose.device)
            found[name] = Volume(effect(dose.values, followed.squares.values, ratios), dose.grid)
    return found


def _plans_and_doses(
    case: AccumulationCase,
    settings: Settings,
    followed: CourseDose,
    extras: Mapping[str, Volume],
    cbcts: Sequence[dict[str, Any]],
    warnings: Sequence[str],
) -> Iterator[Dataset]:
    course, label, total = case.course, _label(case.schedule), case.schedule.total
    # Asking for extras changes no other object, and so must not change its UID.
    parameters = settings.model_copy(update={"extras": ()}).of("accumulate")
    key = fingerprint(digests(case.inputs), parameters, followed.dose.device.type)
    like, effective = parse(course.ct.first.path), course.dose.first.detail["type"] == "EFFECTIVE"
    description = " ".join(["Holds an accumulated dose and cannot be treated.", NOTICE, *warnings])[:1024]
    plan = write_plan(like, course.structure_set, course.dose.plan, total, key, label, SERIES_NUMBER, description)
    if not all(image.positioned for image in course.images):
        label += ", ideal setup assumed"
    dose = write_dose(followed.dose, like, plan, key, label, SERIES_NUMBER + 1, effective)
    registrations = [cbct["registration_uid"] for cbct in cbcts]
    mark_deformed(dose, registrations)
    # The module has no place for coverage, so the DVH of part of an ROI would pass for the whole's.
    whole = (outcome for outcome in followed.outcomes if outcome.region.coverage > 0.999)
    add_dvhs(
        dose, course.structure_set, {o.region.structure.number: o.bands["counted"].likely for o in whole}, effective
    )
    yield from (plan, dose)
    for name, volume in extras.items():
        about = course.structure_set, course.dose.plan, total, key, label, description, registrations, effective
        yield from extra_objects(name, volume, like, *about)
