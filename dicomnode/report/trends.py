"""Each metric fraction by fraction, scaled to the whole course, so that a plan that holds is a level line."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dicomnode.dose.bands import Band
from dicomnode.dose.course import Outcome
from dicomnode.dose.metrics import Metric
from dicomnode.pipelines.dose_tables import shown_metrics
from dicomnode.pipelines.outlook import of_note
from dicomnode.report.charts import PAGE, Chart, key, padded, side_by_side
from dicomnode.report.colours import BLACK, BLUE, PALE_BLUE, VERMILION
from dicomnode.report.document import Block, Gallery, Heading, Paragraph, Picture
from dicomnode.report.doses import titled

COLUMNS, HEIGHT = 3, 78
ROWS = ("low", "likely", "high")


def trends(outcomes: Sequence[Outcome], summary: Mapping[str, Any]) -> Iterator[Block]:
    yield Heading("Trends by fraction")
    if not summary["fractions"]["delivered"]:
        yield Paragraph("There are none, because the number of fractions delivered is unknown.")
        return
    yield Paragraph(
        "Each point is the dose so far, scaled to all fractions. The projection gives the fractions still to come the "
        "latest anatomy, and lets it vary and drift."
    )
    legend = key(
        ("planned", BLACK, "dashed"),
        ("delivered, scaled", BLUE, "solid"),
        ("projection", BLUE, "dotted"),
        ("95% interval", PALE_BLUE, "area"),
        ("limit", VERMILION, "solid"),
    )
    yield Picture(legend, "Key")
    by_name = {outcome.region.structure.name: outcome for outcome in outcomes}
    of_goals = [
        Picture(
            _chart(by_name[g["roi"]], g["metric"], summary, g["limit"]).drawing, f"Trend of {g['label']}", g["label"]
        )
        for g in of_note(summary)
        if g["projected"] is not None
    ]
    if of_goals:
        yield Gallery(of_goals, COLUMNS)
    for name, outcome in by_name.items():
        band = outcome.bands["projected"]
        known = [m for m in shown_metrics(summary) if m in band.names and band.metric(m)["likely"] is not None]
        charts = [_chart(outcome, metric, summary) for metric in known]
        for start in range(0, len(charts), COLUMNS):
            drawing = side_by_side(charts[start : start + COLUMNS], COLUMNS)
            yield Picture(drawing, f"Trends of {name}", "" if start else titled(outcome.region))


def _chart(outcome: Outcome, name: str, summary: Mapping[str, Any], limit: float | None = None) -> Chart:
    metric, whole, end = Metric.parse(name), summary["fractions"]["planned"], outcome.bands["projected"].metric(name)
    history = enumerate(outcome.history, 1)
    rows = np.array([scaled(band, metric, whole / done, summary["prescription_gy"]) for done, band in history])
    last, done = np.array([end[row] for row in ROWS], float), np.arange(1, len(rows) + 1)
    rows[done == whole] = last
    levels = [value for value in (end["planned"], limit) if value is not None]
    least_span = {"Gy": 1.0, "cGy": 100.0}.get(metric.unit, 2.0)
    x = "Fraction", [0.5, max(whole, 2) + 0.5]
    y = (
        f"{'Volume' if metric.is_volume else 'Dose'} ({metric.unit})",
        padded([*rows.ravel(), *last, *levels], least_span),
    )
    chart = Chart(PAGE / COLUMNS, HEIGHT, x, y, name.partition("[")[0], whole_x=True)
    steps, (low, likely, high) = np.r_[done, whole], np.r_[rows, last[None]].T
    chart.area((steps, low), (steps, high), PALE_BLUE)
    chart.line([whole, whole], last[::2], BLUE)
    chart.line(x[1], levels[:1] * 2, BLACK, "dashed", 0.7)
    if limit is not None:
        chart.line(x[1], [limit, limit], VERMILION, width=1.2)
    chart.line(done, likely[:-1], BLUE)
    chart.line(steps[-2:], likely[-2:], BLUE, "dotted")
    shown = slice(None) if len(done) <= 12 else slice(-2, None)
    chart.dots(steps[shown], likely[shown], BLUE)
    return chart


def scaled(band: Band, metric: Metric, factor: float, prescription_gy: float | None) -> list[float]:
    """The interval's ends and, between them, the most likely value, if every dose were `factor` times as high."""
    if not metric.is_volume:
        return [factor * (band.metric(metric.name)[row] or 0) for row in ROWS]
    curves = band.as_dvh(band.rows["low"]), band.likely, band.as_dvh(band.rows["high"])
    low, likely, high = (curve.scaled(factor).metric(metric, prescription_gy) or 0 for curve in curves)
    return [min(low, likely, high), likely, max(low, likely, high)]
