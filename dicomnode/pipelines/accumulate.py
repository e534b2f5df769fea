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
from dicomnode.dicom.encoding import parse
from dicomnode.dicom.header import Header
from dicomnode.dicom.rtdose import add_dvhs, mark_deformed, read_dose, write_dose
from dicomnode.dicom.rtplan import read_prescription, write_plan
from dicomnode.dicom.rtstruct import read_structures
from dicomnode.dicom.writing import EXTRA_SERIES, fingerprint
from dicomnode.dose import radiobiology
from dicomnode.dose.accumulation import Accumulation
from dicomnode.dose.course import CourseDose, follow_course, voxel_bounds
from dicomnode.dose.dvh import WHOLE, Asked, Region
from dicomnode.dose.schedule import Schedule
from dicomnode.dose.variation import Variation
from dicomnode.errors import Refusal
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.threads import on_all_cores
from dicomnode.geometry.volume import Volume
from dicomnode.motion.cycle import Cycle
from dicomnode.pipelines import dose_notes
from dicomnode.pipelines.cases import AccumulationCase
from dicomnode.pipelines.comparison import Comparison
from dicomnode.pipelines.course_breathing import CourseBreathing
from dicomnode.pipelines.devices import choose_device
from dicomnode.pipelines.dose_objects import extra_objects
from dicomnode.pipelines.dose_scale import scale_doubt
from dicomnode.pipelines.dose_tables import structure_table
from dicomnode.pipelines.findings import structured_report
from dicomnode.pipelines.fraction_store import FractionStore
from dicomnode.pipelines.fractions import check_recalculated, read_recalculated, register_fraction
from dicomnode.pipelines.goals import Goal
from dicomnode.pipelines.models import load_discrepancy
from dicomnode.pipelines.outlook import outlook, with_goals
from dicomnode.pipelines.result import NOTICE, Result, digests, provenance, rounded
from dicomnode.pipelines.settings import ADDITIONS, BREATHING, Progress, Settings, no_progress
from dicomnode.pipelines.views import DoseMaps, View
from dicomnode.registration.elastic import field_grid
from dicomnode.registration.images import Reference
from dicomnode.registration.posterior import Fields

SERIES_NUMBER = 5002
MOST_SAMPLED_DVHS = 80_000  # ROIs times samples


@dataclass(frozen=True, eq=False)
class DeliveredDose(Result):
    planned: Volume  # scaled to the fractions that are counted
    course: CourseDose
    structures: list[Structure]
    maps: list[View]
    fractions: list[dict[str, View]]  # for each CBCT


def accumulate(
    case: AccumulationCase,
    settings: Settings,
    store: FractionStore | None = None,
    progress: Progress = no_progress,
    cycle: Cycle | None = None,
    amplitude_is: str = "given",
    goals: Sequence[Goal] = (),
) -> DeliveredDose:
    """`cycle` is a trace's. `amplitude_is` says where the settings' amplitude came from."""
    course, schedule, device = case.course, case.schedule, choose_device(settings.device)
    progress("Reading the planning set", 0.0)
    plan = read_dose(course.dose.parts).to(device)
    prescription = read_prescription(course.dose.plan)
    on_scale = []
    if doubt := scale_doubt(course.dose, float(plan.values.max()), schedule.planned, prescription):
        remedies = "Export the plan's total dose for the whole course, or take this one as it is labelled"
        on_scale = settings.waivers.require(f"scale:{course.dose.first.uid}", doubt, remedies)
    if course.dose.per_session:
        plan = Volume(plan.values * schedule.planned, plan.grid)
    structures = _anatomy(course)
    if len(structures) * settings.samples > MOST_SAMPLED_DVHS:
        raise Refusal(
            f"{len(structures)} ROIs with {settings.samples} samples are more than the {MOST_SAMPLED_DVHS} sampled "
            f"DVHs that fit in memory. Give --samples {MOST_SAMPLED_DVHS // len(structures)} or fewer."
        )
    reference = Reference.of(read_ct(course.ct).to(device))

    breathing = CourseBreathing.of(
        case,
        reference,
        settings,
        cycle,
        amplitude_is,
        store,
        lambda done: progress("Registering the 4DCT", 0.05 * done),
    )

    fractions = []
    for done, image in enumerate(course.images):
        progress(f"Registering CBCT {done + 1} of {len(course.images)}", 0.05 + 0.75 * done / len(course.images))
        fractions.append(
            register_fraction(
                course, image, reference, structures, settings, store, breathing.blurred(), breathing.blur_key
            )
        )
    posteriors, grid = [fraction.posterior for fraction in fractions], field_grid(reference)
    doses = {
        k: partial(read_recalculated, i.dose, schedule.planned, plan) for k, i in enumerate(course.images) if i.dose
    }
    fields, finite_range = Fields(posteriors, grid), not course.static_cloud_holds
    accumulation = Accumulation(
        plan, reference.body, schedule, posteriors, fields, doses, finite_range, breathing.daily
    )
    ratios = {k: accumulation.recalculated_cloud(k).ratio for k in doses}
    for k, ratio in ratios.items():
        check_recalculated(course.images[k], ratio, schedule.planned)
    comparison = Comparison.of(accumulation, course.images, case.other_registrations)
    cbcts = [
        fraction.facts | {"fractions": count, "recalculated_ratio": rounded(ratios.get(k)), "other_registration": other}
        for k, (fraction, count, other) in enumerate(zip(fractions, schedule.counts, comparison.cbcts, strict=True))
    ]

    progress("Sampling the course's dose", 0.8)
    generator = torch.Generator().manual_seed(settings.seed)
    regions = [*on_all_cores(partial(Region.of, dose=plan), [s for s in structures if s.has_volume])]
    covered = [region for region in regions if region.coverage]
    variation = Variation(accumulation, float(load_discrepancy().shared), generator)
    ratios_gy = [radiobiology.alpha_beta_of(region.structure, settings.alpha_beta) for region in covered]
    asked = Asked.also(settings.metrics, settings.prescription_gy or prescription.single_gy)
    maps, wanted = DoseMaps(reference.image, plan), with_goals(asked, goals, structures)
    followed = follow_course(accumulation, variation, covered, ratios_gy, wanted, maps.points)

    warnings = [*on_scale, *dose_notes.warnings(course, schedule, cbcts)]
    table = structure_table(regions, followed, schedule, asked, comparison.dose)
    notes = [*dose_notes.assumptions(course, schedule, table), *breathing.notes, *breathing.on_cbcts(cbcts)]
    notes += comparison.notes
    with_relative = Asked((*dict.fromkeys([*asked.metrics, *(goal.metric for goal in goals)]),), asked.prescription_gy)
    notes += [*dose_notes.on_margins(structures if breathing.daily else []), *dose_notes.on_metrics(with_relative)]
    notes += [*dose_notes.on_contours(structures), *dose_notes.on_settings(settings, structures, bool(breathing.daily))]
    scale = asked.prescription_gy, float(plan.values.max())
    summary = provenance("accumulate", settings.of("accumulate"), device.type, case.inputs) | {
        "label": _label(schedule),
        "plan": (course.dose.plan or course.dose.first).label,
        **outlook(
            goals,
            structures,
            followed.outcomes,
            *scale,
            settings,
            [*dose_notes.cautions(course, schedule, cbcts, bool(on_scale))],
        ),
        "fractions": {"planned": schedule.planned, "delivered": schedule.delivered, "imaged": len(course.images)},
        "prescription_gy": asked.prescription_gy,
        "fractions_source": schedule.source,
        "day_to_day_mm": {"shift": rounded(variation.shift_mm), "deformation": rounded(variation.deformation_mm)},
        "breathing": breathing.facts,
        "cbcts": cbcts,
        "structures": table,
        "notes": [*warnings, *course.notes, *notes],
    }
    extras = _extras(settings, accumulation, variation, followed)
    written = _plans_and_doses(case, settings, followed, extras, cbcts, warnings, breathing)
    objects = [*(o for fraction in fractions for o in fraction.objects), *written, structured_report(course, summary)]
    planned = Volume(accumulation.per_fraction.values * schedule.total, plan.grid)
    shown = structures, maps.views(planned, followed.dose, followed.spread), [fraction.views for fraction in fractions]
    progress("Writing the report", 0.92)
    return DeliveredDose(summary, course.ct.first, objects, None, planned, followed, *shown)


def register_ahead(
    case: AccumulationCase, series: str, settings: Settings, store: FractionStore, cycle: Cycle | None = None
) -> None:
    """One CBCT, into the store, so that the fractions of a course can be registered side by side."""
    course = case.course
    reference = Reference.of(read_ct(course.ct).to(choose_device(settings.device)))
    breathing = CourseBreathing.of(case, reference, settings, cycle, "given", store)
    for image in course.images:
        if image.series.uid == series:
            register_fraction(
                course, image, reference, _anatomy(course), settings, store, breathing.blurred(), breathing.blur_key
            )


def _anatomy(course: Course) -> list[Structure]:
    return [s for s in read_structures(course.structure_set, course.ct.z) if s.is_anatomy]


def _label(schedule: Schedule) -> str:
    if schedule.delivered is None:
        return f"PROJECTED {schedule.planned} fx"
    return f"ACCUM {schedule.delivered}/{schedule.planned} fx"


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
    breathing: CourseBreathing,
) -> Iterator[Dataset]:
    course, label, total = case.course, _label(case.schedule), case.schedule.total
    # What does not change an object must not change its UID.
    parameters = {k: value for k, value in settings.of("accumulate").items() if k not in ADDITIONS | BREATHING}
    registrations = [cbct["registration_uid"] for cbct in cbcts]
    key = fingerprint(
        digests(course.inputs),
        parameters,
        breathing.key,
        breathing.facts,
        breathing.notes[0],
        followed.dose.device.type,
        registrations,
    )
    like, effective = parse(course.ct.first.path, pixels=False), course.dose.first.detail["type"] == "EFFECTIVE"
    description = " ".join(["Holds an accumulated dose and cannot be treated.", NOTICE, *warnings, breathing.notes[0]])[
        :1024
    ]
    plan = write_plan(like, course.structure_set, course.dose.plan, total, key, label, SERIES_NUMBER, description)
    if not all(image.positioned for image in course.images):
        label += ", ideal setup assumed"
    if recalculated := sum(image.dose is not None for image in course.images):
        label += f", {recalculated} recalc"
    # The module has no place for coverage, so the DVH of part of an ROI would pass for the whole's.
    whole = (outcome for outcome in followed.outcomes if outcome.region.coverage >= WHOLE)
    dvhs = {outcome.region.structure.number: outcome.bands["counted"].likely for outcome in whole}

    def delivered(of: Header | Dataset, own_key: str, number: int) -> Dataset:
        dose = write_dose(followed.dose, like, of, own_key, label, number + 1, effective)
        mark_deformed(dose, registrations)
        add_dvhs(dose, course.structure_set, dvhs, effective)
        return dose

    yield from (plan, delivered(plan, key, SERIES_NUMBER))
    if "clinical" in settings.extras and course.dose.plan:
        yield delivered(course.dose.plan, fingerprint(key, "clinical"), EXTRA_SERIES["clinical"][1])
    for name, volume in extras.items():
        about = course.structure_set, course.dose.plan, total, key, label, description, registrations, effective
        yield from extra_objects(name, volume, like, *about)
