"""report.html: one file that loads nothing from anywhere."""

from typing import Any

import jinja2

from dicomnode.dose.metrics import Metric
from dicomnode.geometry.volume import Volume
from dicomnode.pipelines.accumulate import DeliveredDose
from dicomnode.pipelines.dvh import Histograms
from dicomnode.pipelines.evaluate import Evaluation, rows_of
from dicomnode.pipelines.motion_result import MotionResult
from dicomnode.pipelines.register import Registration
from dicomnode.pipelines.result import Result
from dicomnode.report import dvh_curves, evaluation, figures, motion


def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dicomnode.report"),
        autoescape=jinja2.select_autoescape(),
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["number"] = lambda value, digits=2: "unknown" if value is None else f"{value:z.{digits}f}"
    environment.filters["percent"] = lambda value: "unknown" if value is None else f"{value:.0%}"
    environment.filters["with_unit"] = lambda name: f"{name.partition('[')[0]} ({Metric.parse(name).unit})"
    return environment


def render(result: Result) -> str:
    template = templates().get_template(f"{result.summary['pipeline']}.html")
    return template.render(summary=result.summary, patient=result.patient, **_pictures(result))


def _top_gy(planned: Volume) -> float:
    return 1.05 * max(float(planned.values.max()), 1e-3)


def _of_motion(result: MotionResult) -> dict[str, Any]:
    doses = [
        (
            dose.facts,
            {r.structure.name: figures.dvh_band(b, _top_gy(dose.planned), "breathing") for r, b in dose.bands.items()},
            figures.dose_difference(result.ct, dose.planned, dose.dose),
        )
        for dose in result.doses
    ]
    found = result.commissioning
    return {
        "picture": motion.extremes(result),
        "occupancies": {target.structure.name: motion.occupancy(target, result.ct) for target in result.targets},
        "doses": doses,
        "compared": found and motion.synthetic_against_measured(found, result.ct, result.centre),
    }


def _pictures(result: Result) -> dict[str, Any]:
    if isinstance(result, DeliveredDose):
        word = "delivered" if result.summary["fractions"]["delivered"] else "projected"
        bands = {
            o.region.structure.name: figures.dvh_band(o.bands["counted"], _top_gy(result.planned), word, o.history)
            for o in result.course.outcomes
        }
        return {
            "word": word,
            "bands": bands,
            "picture": figures.dose_difference(result.ct, result.planned, result.course.dose),
        }
    if isinstance(result, Histograms):
        return {"shown": result.shown, "picture": figures.data_url(dvh_curves.plot(dvh_curves.curves_of(result)))}
    if isinstance(result, MotionResult):
        return _of_motion(result)
    if isinstance(result, Evaluation):
        pictures = zip(
            map(evaluation.inhales, result.inhales), map(evaluation.by_phase, result.summary["4dcts"]), strict=True
        )
        return {"pictures": list(pictures), "rows_of": rows_of}
    assert isinstance(result, Registration)
    return {"picture": figures.before_and_after(result), "motion": figures.displacement(result)}
