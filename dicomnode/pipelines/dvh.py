"""DVHs of a structure set in a dose."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dicomnode.dicom.chains import reverse
from dicomnode.dicom.collection import Collection
from dicomnode.dicom.dose_pairs import DosePair
from dicomnode.dicom.reg import read_chain
from dicomnode.dicom.rtdose import read_dose
from dicomnode.dicom.rtplan import read_prescription
from dicomnode.dicom.rtstruct import read_structures
from dicomnode.dicom.stored_dvhs import StoredDvh, stored_dvhs
from dicomnode.dose.dvh import WHOLE, Asked, Dvh, Region
from dicomnode.dose.quadrature import Placement
from dicomnode.errors import Refusal
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.threads import on_all_cores
from dicomnode.geometry.volume import Volume
from dicomnode.pipelines import dose_notes
from dicomnode.pipelines.devices import choose_device
from dicomnode.pipelines.dose_scale import scale_doubt
from dicomnode.pipelines.goals import Goal, judge
from dicomnode.pipelines.result import Result, provenance, rounded
from dicomnode.pipelines.settings import Progress, Settings, no_progress

SHOWN = ("Dmean", "Dmin", "Dmax", "D98%", "D95%", "D50%", "D2%", "D0.03cc")


@dataclass(frozen=True, eq=False)
class Histograms(Result):
    curves: dict[str, Dvh]  # of each ROI with some part in the dose grid
    stored: dict[str, StoredDvh]


def histograms(
    collection: Collection,
    pair: DosePair,
    settings: Settings,
    goals: Sequence[Goal] = (),
    progress: Progress = no_progress,
) -> Histograms:
    plan, prescription = pair.dose.plan, read_prescription(pair.dose.plan)
    of_the_course = not (pair.dose.per_session or pair.dose.of_several_plans)
    asked = Asked.also(
        settings.metrics, settings.prescription_gy or (prescription.single_gy if of_the_course else None)
    )
    for metric in asked.metrics:
        metric.gray_per_unit(asked.prescription_gy)  # refuses before the work, and not after it
    dose = read_dose(pair.dose.parts).to(choose_device(settings.device))
    fractions = sum(plan.detail["fractions"]) if plan and not pair.dose.of_several_plans else 0
    doubt = scale_doubt(pair.dose, float(dose.values.max()), fractions, prescription)
    if goals and (why := doubt or _not_the_course(pair)):
        raise Refusal(f"{why} Goals need the dose of the whole course.")
    structures = read_structures(pair.structure_set, pair.ct.z if pair.ct else None)
    notes = [
        *([doubt] if doubt else []),
        *pair.notes,
        *_on_the_dose(pair),
        *_on_the_rois(structures, pair.ct is not None),
    ]
    by_number, on_stored = stored_dvhs(collection, pair)
    placement = Placement(read_chain(pair.chain), read_chain(reverse(pair.chain))) if pair.chain else None

    table, curves, stored = dict[str, Any](), {}, {}
    rois: dict[str, tuple[Dvh | None, float]] = {structure.name: (None, 0.0) for structure in structures}
    given = {structure.name: structure.renamed_from for structure in structures}
    solid = [structure for structure in structures if structure.has_volume]
    measured = []
    with closing(on_all_cores(partial(_measured, dose, placement), solid)) as results:
        for result in results:
            measured.append(result)
            progress("Computing DVHs", len(measured) / len(solid))
    for structure, (volume_cc, coverage, curve) in zip(solid, measured, strict=True):
        name, values = structure.name, curve.metrics(asked) if curve else {}
        rois[name] = curve, coverage
        if curve:
            curves[name] = curve
        table[name] = {
            "volume_cc": rounded(volume_cc),
            "coverage": rounded(coverage),
            "metrics": {metric.name: rounded(values.get(metric.name)) for metric in asked.metrics},
        }
        if structure.number in by_number:
            stored[name] = by_number[structure.number]
            table[name]["tps"] = _stored_row(stored[name], asked)
    shown = Asked((*asked.metrics, *(goal.metric for goal in goals)), asked.prescription_gy)
    notes += [*on_stored, *dose_notes.on_metrics(shown)]
    if any(entry["coverage"] < WHOLE for entry in table.values()):
        reach = " and the registration" if any(link.is_deformable for link in pair.chain) else ""
        notes.append(f"Where coverage is below 1, the metrics are of the part inside the dose grid{reach} alone.")
    summary = provenance("dvh", settings.of("dvh"), dose.device.type, pair.inputs) | {
        "prescription_gy": asked.prescription_gy,
        "structures": table,
        "goals": judge(goals, rois, asked.prescription_gy, given),
        "notes": notes,
    }
    return Histograms(summary, pair.dose.first, [], None, curves, stored)


def _measured(dose: Volume, placement: Placement | None, structure: Structure) -> tuple[float, float, Dvh | None]:
    """Its volume, coverage and DVH, from a copy, whose solid is freed with it."""
    region = Region.of(replace(structure), dose, placement)
    return region.volume_cc, region.coverage, region.dvh(dose) if region.coverage else None


def _stored_row(stored: StoredDvh, asked: Asked) -> dict[str, Any]:
    values = stored.dvh.metrics(asked)
    known = {metric.name: stored.in_cc or "cc" not in (metric.of, metric.unit) for metric in asked.metrics}
    return {
        "volume_cc": rounded(float(stored.dvh.volume_cc[0])) if stored.in_cc else None,
        "metrics": {name: rounded(value) if known[name] else None for name, value in values.items()},
    }


def _not_the_course(pair: DosePair) -> str:
    dose = pair.dose
    # A system that exports our dose again may put its own name on it, but it still references our plan.
    labels = [header.label for header in (dose.first, dose.plan) if header and header.ours]
    if labels and not re.match(r"PROJECTED\b|ACCUM (\d+)/\1\b", labels[0]):
        return f"This is dicomnode's '{labels[0]}', and not the dose of the whole course."
    return "This is the dose of one session, not of the course." if dose.per_session else ""


def _on_the_dose(pair: DosePair) -> Iterator[str]:
    dose = pair.dose
    if len(dose.parts) > 1:
        yield f"This is the sum of {len(dose.parts)} {dose.first.detail['summation']} doses."
    if why := _not_the_course(pair):
        yield why
    if dose.of_several_plans:
        yield "This is the dose of several plans together."
    yield from dose_notes.on_parts(dose)
    if dose.first.detail["type"] == "EFFECTIVE":
        yield "This dose is biologically weighted."


def _on_the_rois(structures: Sequence[Structure], with_ct: bool) -> Iterator[str]:
    if not with_ct and structures and len(steps := np.diff(structures[0].slices)):
        apart = " to ".join(dict.fromkeys(f"{step:.3g}" for step in (steps.min(), steps.max())))
        yield f"Without the CT, the slices were taken from the contours: {apart} mm apart. If they are not, add the CT."
    for structure in structures:
        if structure.planes and not structure.has_volume:
            yield f"'{structure.name}' has one contour and no known slice spacing. Add the CT."
    if empty := [f"'{s.name}'" for s in structures if not s.planes and not len(s.points)]:
        yield f"No closed contours, and so no DVH: {', '.join(empty)}."
    yield from dose_notes.on_contours(structures)
