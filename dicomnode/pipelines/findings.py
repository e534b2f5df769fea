"""A course's alert, goals and metrics as a DICOM SR."""

from collections.abc import Mapping
from typing import Any

from pydicom import Dataset

from dicomnode.dicom.course import Course
from dicomnode.dicom.documents import Finding, write_sr
from dicomnode.dicom.writing import fingerprint
from dicomnode.dose.metrics import Metric
from dicomnode.pipelines.dose_tables import shown_metrics
from dicomnode.pipelines.result import digests

SERIES_NUMBER = 5006


def report_label(summary: Mapping[str, Any]) -> str:
    return f"{summary['label']} {'ALERT' if summary['alert']['raised'] else 'REPORT'}"


def structured_report(course: Course, summary: Mapping[str, Any]) -> Dataset:
    alert, fractions = summary["alert"], summary["fractions"]
    strayed = [row for row in summary["tolerances"] if row["verdict"] != "met"]
    root = Finding(
        "Delivered dose",
        [
            Finding("Verdict", alert["headline"]),
            Finding("Alert", "yes" if alert["raised"] else "no"),
            Finding("Rule", alert["rule"]),
            Finding("Notice", summary["notice"]),
            Finding("Fractions", [Finding(name.capitalize(), n, "fractions") for name, n in fractions.items()]),
            *(_goal("Goal", row) for row in summary["goals"]),
            *(_goal("Tolerance", row) for row in strayed),
            *(_roi(name, roi, shown_metrics(summary)) for name, roi in summary["structures"].items()),
            *(Finding("Note", note) for note in summary["notes"]),
        ],
    )
    evidence = [*course.dose.parts, *([course.dose.plan] if course.dose.plan else []), course.structure_set]
    key, when = fingerprint(digests(course.inputs), summary), course.images[-1].series.when
    return write_sr(root, course.ct.first, evidence, when, key, report_label(summary), SERIES_NUMBER)


def _goal(kind: str, row: Mapping[str, Any]) -> Finding:
    probability = row["probability_missed"]
    return Finding(
        kind,
        [
            Finding("Criterion", row["label"]),
            Finding("Verdict", row["verdict"]),
            Finding("Chance of a miss", None if probability is None else round(100 * probability, 1), "%"),
            *(_values(row, "projected", row["unit"]) if row["projected"] is not None else []),
            *([Finding("Note", row["reason"])] if row["reason"] else []),
        ],
    )


def _roi(name: str, roi: Mapping[str, Any], metrics: list[str]) -> Finding:
    found = [Finding("ROI name", name), Finding("In dose grid", round(100 * roi["coverage"], 2), "%")]
    for metric in metrics if roi["coverage"] else ():
        unit, so_far, whole = Metric.parse(metric).unit, roi["metrics"][metric], roi["projected"][metric]
        spans = [Finding("So far", _values(so_far, "delivered", unit))] if so_far["delivered"] is not None else []
        spans.append(Finding("Whole course", _values(whole, "projected", unit)))
        found.append(Finding("Metric", [Finding("Metric name", metric), *spans]))
    return Finding("ROI", found)


def _values(row: Mapping[str, Any], key: str, unit: str) -> list[Finding]:
    names = {"planned": "Planned", key: key.capitalize(), "low": "Lower 95 bound", "high": "Upper 95 bound"}
    return [Finding(name, row[key], unit) for key, name in names.items()]
