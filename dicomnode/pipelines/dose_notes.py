"""What the reader of a delivered dose must be told."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dicomnode.dicom.course import Course
from dicomnode.dicom.series import Series
from dicomnode.dicom.summation import PlanDose
from dicomnode.dose import radiobiology
from dicomnode.dose.dvh import Asked
from dicomnode.dose.schedule import Schedule
from dicomnode.geometry.structure import Structure
from dicomnode.pipelines.settings import Settings

USUAL_CHANGE = 0.05  # between a recalculated dose and the planned, where that is high
MAY_HOLD_MOTION = re.compile(r"^(i[gc]?tv|ptv)|^[gc]tv.*(4d|mip)", re.IGNORECASE)
ENOUGH_CBCTS = 3
LEAST_SAMPLES = 39  # whose least and greatest hold 95%


def warnings(course: Course, schedule: Schedule, cbcts: Sequence[dict[str, Any]]) -> Iterator[str]:
    """These go into the DICOM objects too."""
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
    yield from on_parts(course.dose)
    ratios = {cbct["date"]: cbct["recalculated_ratio"] or 1 for cbct in cbcts}
    if far := [f"{ratio:.0%} of it on {day}" for day, ratio in ratios.items() if abs(ratio - 1) > USUAL_CHANGE]:
        yield (
            f"Where the planned dose is high, the recalculated one is {', '.join(far)}. Anatomy rarely "
            "does that: check that it has all of this plan's beams, and its number of fractions."
        )


def concerns(cbct: Mapping[str, Any]) -> list[str]:
    """The checks that a counted CBCT misses, from its entry in the summary."""
    found, round_trip = list(cbct["doubts"]), cbct["inverse_consistency_mm"]
    if round_trip is None:
        found.append("Its inverse consistency is unknown: the registration the other way round failed.")
    elif round_trip["p95"] > round_trip["tolerance"]:
        found.append(
            f"Its inverse consistency is {round_trip['p95']:.1f} mm, and the tolerance {round_trip['tolerance']:.1f}."
        )
    return found


def cautions(
    course: Course, schedule: Schedule, cbcts: Sequence[dict[str, Any]], scale_in_doubt: bool
) -> Iterator[str]:
    """Short enough to follow the verdict."""
    if unmatched := sum(not image.positioned for image in course.images):
        yield f"CBCTs without a REG, whose setup error is not seen: {unmatched}."
    if doubtful := sum(bool(concerns(cbct)) for cbct in cbcts):
        yield f"Registrations that miss a check: {doubtful}."
    if len(cbcts) < min(ENOUGH_CBCTS, schedule.planned):
        yield f"With fewer than {ENOUGH_CBCTS} CBCTs, one day's anatomy may be taken for the rule."
    if scale_in_doubt:
        yield "The planned dose's scale is in doubt."


def assumptions(course: Course, schedule: Schedule, structures: Mapping[str, Any]) -> Iterator[str]:
    recalculated = [image.dose is not None for image in course.images]
    if not any(recalculated):
        yield "The dose is taken as unchanged by the anatomy (the static dose cloud), an approximation for photons."
        return
    count = sum(n for n, has in zip(schedule.counts, recalculated, strict=True) if has)
    yield (
        f"{count} of the {schedule.total} fractions have the dose that was recalculated on their CBCT, or on the "
        "nearest. In any others, the planned dose is taken as unchanged by the anatomy (the static dose cloud)."
    )
    if assumed := [str(image.day) for image in course.images if image.dose and not image.dose.stated]:
        yield f"The doses of {', '.join(assumed)} do not say their fractions, and were taken to be of the whole course."
    reached = {
        name: roi["recalculated"] * schedule.total / count
        for name, roi in structures.items()
        if count and roi["coverage"]
    }
    if partly := [f"{1 - share:.0%} of {name}" for name, share in reached.items() if share < 0.99]:
        yield f"The recalculated doses do not reach {', '.join(partly)}. There the planned dose stands in."
    if not course.static_cloud_holds:
        yield (
            "The static dose cloud does not hold for this radiation. The intervals leave out how the dose itself "
            "changes on a day without a CBCT, and wherever the planned dose stands in."
        )


def on_parts(dose: PlanDose) -> Iterator[str]:
    if dose.plan is None and (beams := dose.first.detail["beams"]):
        yield f"The dose calls itself a total, and lists the beams {beams}. Add the plan to see that it has no others."
    elif dose.plan is None and dose.first.detail["summation"] == "FRACTION":
        yield "This is the dose of one fraction group. Add the plan to see that it has no other."


def on_metrics(asked: Asked) -> Iterator[str]:
    relative = ", ".join(metric.name for metric in asked.metrics if metric.needs_prescription)
    if relative and asked.prescription_gy:
        yield f"In {relative}, 100% is {asked.prescription_gy:g} Gy."
    elif relative:
        yield f"The plan states no single prescription, so {relative} is unknown. Give --prescription-gy."


def on_average(ct: Series) -> str:
    return (
        f"The structures are drawn on {ct.name}, which is taken as its phases' mean position. One that was drawn "
        "around the blur of a moving target holds its motion already, and is moved once more here."
    )


def on_margins(structures: Sequence[Structure]) -> Iterator[str]:
    wide = [f"'{s.name}'" for s in structures if s.kind == "ITV" or MAY_HOLD_MOTION.search(s.name)]
    if wide:
        yield (
            f"The margins of {', '.join(wide)} are there for motion, which their doses with breathing count a second "
            "time. Judge the coverage with breathing by the GTV or CTV, and theirs without it."
        )


def on_contours(structures: Sequence[Structure]) -> Iterator[str]:
    def skips(structure: Structure) -> bool:
        lone = sum(len(run.planes) == 1 for run in structure.runs())
        return lone >= 3 and 2 * lone > len(structure.planes)

    for structure in (structure for structure in structures if structure.renamed_from):
        yield f"Several ROIs are named '{structure.renamed_from}'. Number {structure.number} is now '{structure.name}'."
    if sparse := [f"'{structure.name}'" for structure in structures if structure.has_volume and skips(structure)]:
        yield (
            f"The contours of {', '.join(sparse)} skip slices, and those slices count as empty. If they should not, "
            "interpolate the ROI in the planning system."
        )


def on_settings(settings: Settings, structures: Sequence[Structure], breathes: bool) -> Iterator[str]:
    for pattern in settings.alpha_beta:
        if not any(radiobiology.names(pattern, structure) for structure in structures):
            known = ", ".join(structure.name for structure in structures)
            yield f"No ROI is named '{pattern}', so its alpha/beta was not used. The ROIs are {known}."
    unusual = [
        *[f"only {settings.samples} samples"] * (settings.samples < LEAST_SAMPLES),
        *[f"the sampler {settings.sampler}"] * (settings.sampler != "hmc"),
        *["squared differences"] * (settings.similarity == "ssd"),
        *["a given mesh size"] * (settings.mesh_mm is not None),
    ]
    status = f"not calibrated with {' and '.join(unusual)}" if unusual else "calibrated on simulations, not on patients"
    yield (
        f"The intervals are {status}. They do not include errors of the contours or the dose calculation, or motion "
        f"during a fraction{' other than breathing' * breathes}."
    )
