"""A planning set and its CBCTs to the delivered dose."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pydicom import Dataset

from dicomnode.dicom.course import Course, DailyImage
from dicomnode.dicom.ct import read_ct
from dicomnode.dicom.header import parse
from dicomnode.dicom.reg import read_match
from dicomnode.dicom.rtdose import add_dvhs, mark_deformed, read_dose, write_dose
from dicomnode.dicom.rtplan import write_plan
from dicomnode.dicom.rtstruct import read_structures
from dicomnode.dicom.writing import fingerprint
from dicomnode.dose.accumulation import Accumulation
from dicomnode.dose.bands import Band, dvh_bands
from dicomnode.dose.dvh import METRICS, Region
from dicomnode.dose.schedule import Schedule
from dicomnode.errors import Refusal
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.transforms import RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.pipelines.alignment import Alignment, field_grid
from dicomnode.pipelines.cases import AccumulationCase
from dicomnode.pipelines.devices import choose_device
from dicomnode.pipelines.fraction_store import Fraction, FractionStore
from dicomnode.pipelines.result import NOTICE, Result, digests, provenance, rounded
from dicomnode.pipelines.settings import Progress, Settings, no_progress
from dicomnode.registration.images import Reference

SERIES_NUMBER = 5002
ASSUMPTIONS = (
    "The dose is taken as unchanged by the anatomy (the static dose cloud), an approximation for photons.",
    "Intervals come from Laplace samples of each registration and from stated priors for what no CBCT shows. "
    "They are not calibrated, and do not include errors of the dose calculation or motion during a fraction.",
)


@dataclass(frozen=True, eq=False)
class DeliveredDose(Result):
    ct: Volume
    planned: Volume
    delivered: Volume
    bands: list[Band]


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
        fractions.append(_fraction(course, image, reference, structures, settings, store))
    posteriors, grid = [fraction.posterior for fraction in fractions], field_grid(reference)
    accumulation = Accumulation(plan, reference.body, schedule, posteriors, [p.field(grid) for p in posteriors])

    progress("Sampling the course's dose", 0.8)
    delivered, beyond_grid = accumulation.most_likely
    regions = [Region.of(structure, plan) for structure in structures if structure.has_volume]
    samples = accumulation.samples(torch.Generator().manual_seed(settings.seed))
    bands = dvh_bands(regions, accumulation.planned, delivered, samples)

    summary = provenance("accumulate", settings.of("accumulate"), device.type, case.inputs) | {
        "label": _label(schedule),
        "fractions": {
            "planned": schedule.planned,
            "delivered": schedule.delivered,
            "imaged": len(course.images),
        },
        "fractions_source": schedule.source,
        "cbcts": [f.facts | {"fractions": n} for f, n in zip(fractions, schedule.counts, strict=True)],
        "structures": _structures(regions, bands, schedule, accumulation.imaged_share(), beyond_grid),
        "notes": [*_warnings(course, schedule), *course.notes, *ASSUMPTIONS],
    }
    key = fingerprint(digests(case.inputs), settings.of("accumulate"), device.type)
    objects = [
        *(o for f in fractions for o in f.objects),
        *_plan_and_dose(case, delivered, bands, fractions, key),
    ]
    return DeliveredDose(
        summary, course.ct.first, objects, None, reference.image, accumulation.planned, delivered, bands
    )


def _fraction(
    course: Course,
    image: DailyImage,
    reference: Reference,
    structures: Sequence[Structure],
    settings: Settings,
    store: FractionStore | None,
) -> Fraction:
    """Depends on no other CBCT, so neither the order of arrival nor a later one can change it."""
    device, frames = reference.image.device, (course.ct.frame, image.series.frame)
    inputs = [*course.ct.images, course.structure_set, *image.inputs]
    key = fingerprint(digests(inputs), settings.of("register"), device.type)
    if store and key in store:
        return store.get(key, device)

    to_scan, position = None, "rigid match, which assumes ideal setup"
    if image.match:
        to_scan, position = read_match(image.match, *frames), "REG"
    elif image.positioned:
        to_scan, position = RigidTransform.identity(*frames), "already in the planning frame"
    try:
        seed = settings.seed * 2**20 + image.day.toordinal()
        alignment = Alignment.of(reference, read_ct(image.series), to_scan, settings.samples, seed)
    except Refusal as refusal:
        raise Refusal(f"{image.series.name} (series {image.series.uid}): {refusal}") from refusal
    moved, cut_off = alignment.propagate(structures)
    objects = alignment.objects(moved, course.ct, image.series, key)
    facts = {"date": str(image.day), "position": position, **alignment.checks(), "cut_off": cut_off}
    fraction = Fraction(alignment.posterior, objects, facts | {"registration_uid": str(objects[0].SOPInstanceUID)})
    if store is None:
        return fraction
    store.put(key, fraction)
    return store.get(key, device)


def _label(schedule: Schedule) -> str:
    if schedule.delivered is None:
        return f"PROJECTED {schedule.planned} fx"
    return f"ACCUM {schedule.delivered}/{schedule.planned} fx"


def _warnings(course: Course, schedule: Schedule) -> Iterator[str]:
    if schedule.delivered is None:
        yield (
            "The number of fractions delivered is unknown: not every weekday has a CBCT, and there are no treatment "
            "records. This is the whole course as projected, not the dose so far. Send the records, or give "
            "--delivered."
        )
    if unmatched := [str(image.day) for image in course.images if not image.positioned]:
        days = ", ".join(unmatched)
        yield f"No REG for {days}: a rigid match stands in, which assumes ideal setup and hides setup error."


def _structures(
    regions: Sequence[Region], bands: Sequence[Band], schedule: Schedule, imaged: Volume, beyond_grid: Volume
) -> dict[str, Any]:
    by_region, found = {band.region: band for band in bands}, {}
    for region in regions:
        band, metrics = by_region.get(region), {}
        for metric in METRICS:
            planned, value = (band.planned.metric(metric), band.delivered.metric(metric)) if band else (None, None)
            low, high = band.interval(metric) if band else (None, None)
            values = {"delivered": value} if schedule.delivered else {"delivered": None, "projected": value}
            metrics[metric] = {
                k: rounded(v) for k, v in {"planned": planned, **values, "low": low, "high": high}.items()
            }
        found[region.structure.name] = {
            "volume_cc": rounded(region.volume_cc),
            "coverage": rounded(region.coverage),
            "imaged": rounded(region.mean_of(imaged) if band else None),
            "left_dose_grid": rounded(region.mean_of(beyond_grid) if band else None),
            "metrics": metrics,
        }
    return found


def _plan_and_dose(
    case: AccumulationCase, delivered: Volume, bands: Sequence[Band], fractions: Sequence[Fraction], key: str
) -> tuple[Dataset, Dataset]:
    course, label = case.course, _label(case.schedule)
    like = parse(course.ct.first.path)
    description = " ".join(
        ["Holds an accumulated dose and cannot be treated.", *_warnings(course, case.schedule), NOTICE]
    )
    plan = write_plan(
        like,
        course.structure_set,
        course.dose.plan,
        case.schedule.total,
        key,
        label,
        SERIES_NUMBER,
        description[:1024],
    )
    if not all(image.positioned for image in course.images):
        label += ", ideal setup assumed"
    dose = write_dose(delivered, like, plan, key, label, SERIES_NUMBER + 1)
    mark_deformed(dose, [fraction.facts["registration_uid"] for fraction in fractions])
    # The module has no place for coverage, so the DVH of part of an ROI would pass for the whole's.
    whole = {band.region.structure.number: band.delivered for band in bands if band.region.coverage > 0.999}
    add_dvhs(dose, course.structure_set, whole)
    return plan, dose
