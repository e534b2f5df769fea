"""The report on a course. What decides comes first."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dicomnode.dose.dvh import WHOLE
from dicomnode.pipelines.accumulate import DeliveredDose
from dicomnode.pipelines.dose_tables import HISTORY_METRICS
from dicomnode.pipelines.outlook import chance, digits_for, of_note
from dicomnode.report import fractions
from dicomnode.report.document import (
    Banner,
    Block,
    Bullets,
    Contents,
    Document,
    Heading,
    Level,
    Paragraph,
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
from dicomnode.report.trends import trends

Summary = Mapping[str, Any]
TINTS: dict[str, Level | None] = {"missed": "alert", "met": None}


def course_report(result: DeliveredDose) -> Document:
    summary, outcomes = result.summary, result.course.outcomes
    alert, counts = summary["alert"], summary["fractions"]
    word = "delivered" if counts["delivered"] else "projected"
    title = f"{word.capitalize()} dose, {counts['delivered'] or 'all'} of {counts['planned']} fractions"
    blocks: list[Block] = [
        Banner([Span(alert["headline"], "strong")], alert["level"]),
        fractions.verdict(summary["cbcts"]),
        Heading(title, 1),
        Paragraph(
            f"{whose(result.patient)} · Plan {summary['plan'] or '(no label)'} · "
            f"{scanned(result.patient)} · Latest CBCT of {summary['cbcts'][-1]['date']}"
        ),
        Paragraph(summary["notice"], small=True),
        Contents(),
        *_goals(summary),
        Heading("What was assumed"),
        Table([], [[[Span(name, "strong")], words] for name, words in _assumptions(summary)], (0, 1)),
        Bullets(summary["notes"]),
        Heading(f"DVHs, planned and {word}"),
        *dvhs({outcome.region: outcome.bands["counted"] for outcome in outcomes}, result.planned, word),
        *_metrics(summary, word),
        *trends(outcomes, summary),
        Heading("Dose on the anatomy"),
        *dose_maps(result.maps, result.planned, word),
        *fractions.registrations(result),
        *_other_registrations(summary, word),
        *provenance(summary),
    ]
    return Document(f"{'ALERT: ' * alert['raised']}{title}", whose(result.patient), blocks)


def _goals(summary: Summary) -> Iterator[Block]:
    yield Heading("Does the plan still hold?")
    if rows := of_note(summary):
        yield _goal_table(rows, summary["parameters"]["samples"])
    if within := sum(row["verdict"] == "met" for row in summary["tolerances"]):
        yield Paragraph(f"Of {len(summary['tolerances'])} metrics, {within} stay within the tolerance.")
    yield Paragraph(summary["alert"]["rule"], small=True)


def _goal_table(goals: Sequence[Mapping[str, Any]], samples: int) -> Table:
    rows: list[list[Text]] = []
    for goal in goals:
        known, unit = goal["projected"] is not None, f"\N{NO-BREAK SPACE}{goal['unit']}"
        digits = digits_for(goal["limit"])
        values = (
            [number(goal["planned"], digits) + unit, [*ranged(goal, "projected", digits), unit]] if known else ["", ""]
        )
        verdict = Span(goal["verdict"], "" if goal["verdict"] == "met" else "strong")
        rows.append(
            [
                goal["label"],
                *values,
                chance(goal["probability_missed"], samples),
                [verdict],
                [Span(goal["reason"], "small")],
            ]
        )
    header = ["Goal", "Planned", "End of course (95%)", "Probability of a miss", "Verdict", ""]
    return Table(header, rows, (0, 4, 5), [TINTS.get(goal["verdict"], "caution") for goal in goals])


def _assumptions(summary: Summary) -> Iterator[tuple[str, str]]:
    counts, cbcts, rois = summary["fractions"], summary["cbcts"], summary["structures"]
    counted = f"The number delivered is unknown, so all {counts['planned']} are projected."
    if counts["delivered"]:
        counted = (
            f"{counts['delivered']} of {counts['planned']} delivered, counted from {summary['fractions_source']}. "
            "The plan is scaled to them."
        )
    yield "Fractions", f"{counted} Days with a CBCT: {counts['imaged']}."
    sources = [cbct["position"] for cbct in cbcts]
    yield (
        "Couch match",
        " ".join(
            f"{sources.count(s)} of {len(sources)} CBCTs: {'from the REG' if s == 'REG' else s}."
            for s in dict.fromkeys(sources)
        ),
    )
    gridded = sum(roi["coverage"] >= WHOLE for roi in rois.values())
    imaged = sum((roi["imaged"] or 0) >= 0.95 for roi in rois.values())
    yield (
        "Coverage",
        f"Of {len(rois)} ROIs, {gridded} lie wholly in the dose grid, and {imaged} at least 95% in the CBCTs. Metrics "
        "are of the part in the grid. Outside the CBCTs, tissue is taken to lie where the couch match puts it.",
    )
    recalculated = sum(cbct["recalculated_ratio"] is not None for cbct in cbcts)
    yield (
        "Dose",
        f"Recalculated on {recalculated} of {len(cbcts)} CBCTs. Elsewhere, the static dose cloud."
        if recalculated
        else "The static dose cloud: anatomy moves through the planned dose, which is not recalculated.",
    )
    yield "Breathing", "Included." if summary["breathing"]["included"] else "Not included."


def _metrics(summary: Summary, word: str) -> Iterator[Block]:
    rois, counts = summary["structures"], summary["fractions"]
    covered = {name: roi for name, roi in rois.items() if roi["coverage"]}
    digits = 1 + all((roi["metrics"]["Dmax"]["planned"] or 0) < 10 for roi in rois.values())  # early in a course
    yield Heading(f"Metrics, {word} (Gy)")
    rows = [
        [
            name,
            number(roi["volume_cc"], 1),
            percent(roi["coverage"]),
            percent(roi["imaged"]),
            *beside_the_plan(roi["metrics"], word, digits=digits),
        ]
        for name, roi in rois.items()
    ]
    yield Table(["ROI", "Volume (cc)", "In dose grid", "In CBCTs", *usual_titles(word)], rows)
    if counts["delivered"] and counts["delivered"] < counts["planned"]:
        yield Heading(f"Projected to all {counts['planned']} fractions (Gy)", 3)
        rows = [[name, *beside_the_plan(roi["projected"], "projected")] for name, roi in covered.items()]
        yield Table(["ROI", *usual_titles("projected")], rows)
    if further := summary["parameters"]["metrics"]:
        yield Heading("Further metrics", 3)
        rows = [
            [
                name,
                with_unit(m),
                *beside_the_plan(roi["metrics"], word, [m]),
                *beside_the_plan(roi["projected"], "projected", [m]),
            ]
            for name, roi in covered.items()
            for m in further
        ]
        header = ["ROI", "Metric", "Planned", f"{word.capitalize()} (95%)", "Whole course: planned", "Projected (95%)"]
        yield Table(header, rows, (0, 1))
    if summary["breathing"]["included"]:
        yield from _split(covered, word)
    yield Heading(f"EQD2, {word} (Gy)", 3)
    rows = [
        [name, number(roi["alpha_beta_gy"], 1), *beside_the_plan(roi["eqd2"], word, digits=digits)]
        for name, roi in covered.items()
    ]
    yield Table(["ROI", "\N{GREEK SMALL LETTER ALPHA}/\N{GREEK SMALL LETTER BETA} (Gy)", *usual_titles(word)], rows)


def _split(rois: Mapping[str, Any], word: str) -> Iterator[Block]:
    rows: list[list[Text]] = []
    for name, roi in rois.items():
        for k, metric in enumerate(HISTORY_METRICS):
            part = roi["split"][metric]
            alone = ["\N{EN DASH}".join(map(number, part[source].values())) for source in ("registration", "breathing")]
            values = number(part["without_breathing"]), ranged(roi["metrics"][metric], word, 2)
            rows.append(["" if k else name, metric, *values, *alone, percent(part["breathing_share"])])
    yield Heading("Registration and breathing (Gy)", 3)
    header = ["ROI", "Metric", "Without breathing", "With it (95%)", "95% from registration alone"]
    yield Table([*header, "From breathing alone", "Breathing's share"], rows, (0, 1))
    yield Paragraph(
        "Registration includes the days without a CBCT and the anatomy that no CBCT shows. The share is of the two "
        "squared widths.",
        small=True,
    )


def _other_registrations(summary: Summary, word: str) -> Iterator[Block]:
    if not (compared := {c["date"]: c["other_registration"] for c in summary["cbcts"] if c["other_registration"]}):
        return
    yield Heading("By the registrations that came with the CBCTs (Gy)")
    rows: list[list[Text]] = []
    for name, roi in summary["structures"].items():
        values = [roi["metrics"][metric] for metric in HISTORY_METRICS]
        if roi["coverage"]:
            rows.append([name, *(c for v in values for c in (ranged(v, word), number(v["other_registration"], 1)))])
    yield Table(["ROI", *(title for metric in HISTORY_METRICS for title in (f"{metric} ours (95%)", "theirs"))], rows)
    rows = [
        [date, other["label"] or other["uid"], percent(other["defined"])]
        + [number(other[name], 1) for name in ("mean_distance_mm", "p95_distance_mm")]
        for date, other in compared.items()
    ]
    yield Table(["Date", "REG", "Defined in", "Mean distance from ours (mm)", "95th percentile (mm)"], rows, (0, 1))
