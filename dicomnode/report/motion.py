"""The report on a patient's breathing."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dicomnode.motion.targets import MANAGED_MM
from dicomnode.pipelines.dose_4d import Dose4d
from dicomnode.pipelines.motion_result import MotionResult
from dicomnode.pipelines.targets import Target
from dicomnode.pipelines.views import DoseMaps
from dicomnode.report import motion_pictures as pictures
from dicomnode.report.charts import key
from dicomnode.report.colours import BLACK, BLUE, GREY, ORANGE
from dicomnode.report.document import (
    Banner,
    Block,
    Bullets,
    Contents,
    Document,
    Heading,
    Paragraph,
    Picture,
    Span,
    Table,
    Text,
    number,
    percent,
    provenance,
    ranged,
    scanned,
    whose,
)
from dicomnode.report.doses import beside_the_plan, dose_maps, dvhs, usual_titles, with_unit

Summary = Mapping[str, Any]


def motion_report(result: MotionResult) -> Document:
    summary = result.summary
    word = "synthetic" if summary["synthetic"] else "measured"
    title, confidence = f"{word.capitalize()} 4DCT", summary["parameters"]["confidence"]
    ends, loop = pictures.breathing_loop(result.loop, (summary.get("trace") or {}).get("period_s"), word)
    colours = f"Blue: the target in that phase. Orange: its sweep. Yellow, dashed: its {confidence}% envelope. "
    colours = colours * bool(result.targets) + "White: other structures. " * (
        len(summary["structures"]) > len(result.targets)
    )
    blocks: list[Block] = [
        _source(summary),
        *(_excursion(target.structure.name, summary) for target in result.targets),
        Heading(title, 1),
        Paragraph(f"{whose(result.patient)} · {scanned(result.patient)}"),
        Paragraph(summary["notice"], small=True),
        Contents(),
        Picture(ends, "The breathing loop, coronal and sagittal", moving=loop),
        Paragraph(f"{colours}The planes stay where they are.", True),
        Heading("What was assumed"),
        Paragraph(_assumed(summary)),
        Bullets(summary["notes"]),
        *(block for target in result.targets for block in _target(target, result)),
        *_cycle(result),
        *(block for dose in result.doses for block in _dose(dose, result)),
        *_comparison(result),
    ]
    if summary["structures"]:
        motions = [
            [name, *(number(mm, 1) for mm in r["motion_mm"].values())] for name, r in summary["structures"].items()
        ]
        blocks += [Heading("Motion from end-exhale to end-inhale (mm)"), Table(["ROI", *pictures.DIRECTIONS], motions)]
    return Document(title, whose(result.patient), [*blocks, *provenance(summary)])


def _source(summary: Summary) -> Banner:
    if not summary["synthetic"]:
        words = f"This patient's own motion, from registering the {len(summary['phases'])} phases."
        return Banner([Span(words, "strong"), " Nothing was synthesised."], "note")
    return Banner(
        [
            Span("SYNTHETIC: a prediction from other patients' breathing, not a measurement of this one's.", "strong"),
            f" Motion model: {summary['model']}. Diaphragm excursion: {summary['diaphragm_mm']:.1f} mm "
            f"({summary['diaphragm_source']}). AAPM TG-76 asks that motion be measured for each patient.",
        ],
        "caution",
    )


def _excursion(name: str, summary: Summary) -> Banner:
    roi = summary["structures"][name]
    found, exceeds = roi["excursion_mm"]["largest"], roi["may_exceed_5_mm"]
    relation = "is more than" if found["low"] > MANAGED_MM else "may be more than" if exceeds else "is within"
    return Banner(
        f"{name} moves {found['likely']:.1f} mm (95% interval {found['low']:.1f} to {found['high']:.1f}). "
        f"That {relation} TG-76's 5 mm.",
        "caution" if exceeds else "clear",
    )


def _assumed(summary: Summary) -> str:
    state = f"{percent(summary['input_state'])} of the way from exhale to inhale"
    if summary["synthetic"]:
        return (
            f"{len(summary['phases'])} phases. The input CT is taken as {state} ({summary['input_state_source']}). "
            f"Lung volume in it: {summary['lung_volume_cc']} cc."
        )
    excursion = number(summary["diaphragm_mm"], 1) + " mm" * (summary["diaphragm_mm"] is not None)
    return f"Diaphragm excursion: {excursion}. The planning anatomy is {summary['drawn_on']}, at {state}."


def _target(target: Target, result: MotionResult) -> Iterator[Block]:
    name, summary = target.structure.name, result.summary
    roi, confidence = summary["structures"][name], summary["parameters"]["confidence"]
    yield Heading(f"Target {name}")
    rows: list[list[Text]] = [
        ["Excursion", *(ranged(row, "likely") for row in roi["excursion_mm"].values())],
        ["Mid-position", *(ranged(row, "likely") for row in roi["mid_position_mm"].values()), ""],
        ["Centre as drawn", *(number(mm, 1) for mm in roi["drawn_centre_mm"].values()), ""],
    ]
    yield Table(["mm, with 95% intervals", "x, to the left", "y, posterior", "z, superior", "Largest"], rows)
    yield Paragraph(f"{percent(roi['probability_over_5_mm'])} of the sampled motions are larger than 5 mm.")
    positions = np.array([[*position.values()] for position in roi["path_mm"]])
    yield Picture(pictures.path(target, summary["phases"], positions), f"Path of {name}", "The path of its centre")
    directions = (
        ("to the left", ORANGE, "dotted"),
        ("posterior", BLACK, "dashed"),
        ("superior; the path", BLUE, "solid"),
    )
    yield Picture(key(*directions, ("sampled paths", GREY, "solid")), "Key")
    yield Picture(pictures.occupancy(target, result.ct), f"Occupancy of {name}", "Where it is at a random moment")
    yield Paragraph(
        f"Blue: as drawn, {number(roi['volume_cc'], 1)} cc. Orange: its sweep {roi['envelope']}, "
        f"{number(roi['envelope_cc'], 1)} cc. Yellow, dashed: {roi['confidence_envelope']}, "
        f"{number(roi['confidence_envelope_cc'], 1)} cc. That envelope holds the whole target, all through the cycle, "
        f"in {confidence}% of the sampled motions. It is not an ITV, and has no margin for setup."
    )


def _cycle(result: MotionResult) -> Iterator[Block]:
    if result.cycle is None:
        return
    yield Heading("The breathing trace")
    if facts := result.summary["trace"]:
        yield Paragraph(
            f"The cycle is the mean of {facts['breaths_used']} breaths of a trace, with a period of "
            f"{facts['period_s']:.1f} ± {facts['period_sd_s']:.1f} s and end-exhale at "
            f"{facts['end_exhale_percent']:.0f}%. Their ends reach from {facts['reach'][0]:.0%} to "
            f"{facts['reach'][1]:.0%} of the mean breath. The trace gives the cycle's shape, and not its depth."
        )
    else:
        yield Paragraph("No trace was given, so the cycle is a sinusoid.")
    yield from (
        Picture(chart, "The breath in time") for chart in pictures.trace(result.cycle, result.summary["phases"])
    )


def _dose(dose: Dose4d, result: MotionResult) -> Iterator[Block]:
    rois = dose.facts["structures"]
    yield Heading(f"4D dose of {dose.facts['plan']} (Gy)")
    rows = [[name, percent(r["coverage"]), *beside_the_plan(r["metrics"], "breathing")] for name, r in rois.items()]
    yield Table(["ROI", "In dose grid", *usual_titles("breathing")], rows)
    if rows := [
        [name, with_unit(metric), *beside_the_plan(roi["metrics"], "breathing", [metric])]
        for name, roi in rois.items()
        for metric in result.summary["parameters"]["metrics"]
        if roi["coverage"]
    ]:
        yield Table(["ROI", "Metric", "Planned", "Breathing (95%)"], rows, (0, 1))
    yield from dvhs(dose.bands, dose.planned, "breathing")
    yield from dose_maps(DoseMaps(result.ct, dose.planned).views(dose.planned, dose.dose), dose.planned, "breathing")


def _comparison(result: MotionResult) -> Iterator[Block]:
    if result.commissioning is None:
        return
    model = result.summary["comparison"]
    errors = {name: number(mm, 1) for name, mm in model["lung_error_mm"].items()}
    yield Heading("Synthetic against measured")
    yield Paragraph(
        [
            f"The model {model['model']} on the patient's static CT, with a diaphragm excursion of "
            f"{number(model['diaphragm_mm'], 1)} mm ({model['diaphragm_source']}). Over the lungs, its motion from "
            "end-exhale to end-inhale is ",
            Span(f"{errors['synthetic']} mm", "strong"),
            f" from the measured one on average, and {errors['with_measured_amplitude']} mm when it is told the "
            f"measured excursion. No motion at all would be {errors['no_motion']} mm off. Its "
            f"{result.summary['parameters']['confidence']}% regions hold {percent(model['lung_within_regions'])} of "
            "the lungs' measured motion.",
        ]
    )
    if rows := [
        [name, *(cell for a in "xyz" for cell in (number(roi[a]["measured"], 1), ranged(roi[a], "synthetic")))]
        for name, roi in model["structures"].items()
    ]:
        titles = (title for words in pictures.DIRECTIONS for title in (f"{words}: measured", "synthetic (95%)"))
        yield Table(["Motion (mm)", *titles], rows)
    maps, chart = pictures.synthetic_against_measured(result.commissioning, result.ct, result.centre)
    yield Picture(maps, "Measured and synthetic motion", "Measured, and beside it synthetic")
    yield Picture(chart, "Synthetic against measured descent", share=0.5)
