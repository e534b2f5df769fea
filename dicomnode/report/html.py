"""report.html: one file that loads nothing from anywhere."""

import base64
from typing import Any

import jinja2
from reportlab.graphics import renderSVG
from reportlab.graphics.shapes import Drawing

from dicomnode.pipelines.dose_tables import shown_metrics
from dicomnode.pipelines.dvh import SHOWN, Histograms
from dicomnode.pipelines.evaluate import Evaluation, rows_of
from dicomnode.pipelines.register import Registration
from dicomnode.pipelines.result import Result
from dicomnode.report.colours import LEVELS
from dicomnode.report.document import Bitmap, Document, number, percent, spans, whose
from dicomnode.report.doses import with_unit


def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dicomnode.report"),
        autoescape=jinja2.select_autoescape(),
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"number": number, "percent": percent, "with_unit": with_unit, "data_url": _data_url}
    environment.globals |= {"levels": LEVELS, "spans": spans}
    return environment


def as_html(document: Document) -> str:
    return templates().get_template("document.html").render(document=document)


def render(result: Result) -> str:
    """Of a result that has a template, and no document."""
    template = templates().get_template(f"{result.summary['pipeline']}.html")
    return template.render(summary=result.summary, patient=whose(result.patient), **_pictures(result))


def _data_url(image: Bitmap | Drawing) -> str:
    if isinstance(image, Bitmap):
        return f"data:image/{image.kind};base64,{base64.b64encode(image.content).decode()}"
    return f"data:image/svg+xml;base64,{base64.b64encode(renderSVG.drawToString(image).encode()).decode()}"


def _pictures(result: Result) -> dict[str, Any]:
    from dicomnode.report import dvh_curves, evaluation, figures  # matplotlib's figures are slow to import

    if isinstance(result, Histograms):
        return {
            "shown": shown_metrics(result.summary, SHOWN),
            "picture": figures.data_url(dvh_curves.plot(dvh_curves.curves_of(result))),
        }
    if isinstance(result, Evaluation):
        pictures = zip(
            map(evaluation.inhales, result.inhales), map(evaluation.by_phase, result.summary["4dcts"]), strict=True
        )
        return {"pictures": list(pictures), "rows_of": rows_of}
    assert isinstance(result, Registration)
    return {"picture": figures.before_and_after(result), "motion": figures.displacement(result)}
