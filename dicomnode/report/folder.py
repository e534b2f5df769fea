"""The result folder: dicom/, summary.json, the report and, where there are any, DVHs, points and a field."""

import csv
import json
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

from pydicom import Dataset

from dicomnode.dicom.documents import write_pdf
from dicomnode.dicom.slices import Slices
from dicomnode.pipelines.accumulate import DeliveredDose
from dicomnode.pipelines.dose_tables import dvh_table
from dicomnode.pipelines.dvh import Histograms
from dicomnode.pipelines.findings import report_label
from dicomnode.pipelines.motion_result import MotionResult
from dicomnode.pipelines.register import Registration
from dicomnode.pipelines.result import Result
from dicomnode.pipelines.staging import save_object, saving, write_whole
from dicomnode.report import dvh_curves
from dicomnode.report.course import course_report
from dicomnode.report.html import as_html, render, templates
from dicomnode.report.motion import motion_report
from dicomnode.report.pdf import as_pdf

COURSE_SERIES_NUMBER, MOTION_SERIES_NUMBER = 5005, 4900


def write_result(result: Result, folder: Path) -> None:
    """Into a folder from `staged`, which makes it appear whole or not at all."""
    from dicomnode.pipelines.image_files import write_field

    (folder / "dicom").mkdir()
    with saving(folder / "dicom") as save, closing(_objects_of(result)) as objects:
        for each in objects:
            save(each)
        _write_summary(result.summary, folder)
        _write_report(result, folder)
    _write_rows(result.points, folder / "points.csv")
    if isinstance(result, MotionResult):
        _write_rows(result.regions, folder / "regions.csv")
    if isinstance(result, DeliveredDose):
        bands = json.dumps(dvh_table(result.course.outcomes), ensure_ascii=False, allow_nan=False)
        (folder / "dvh.json").write_text(bands + "\n", encoding="utf-8")
    if isinstance(result, DeliveredDose | Histograms) or (isinstance(result, MotionResult) and result.doses):
        curves = dvh_curves.curves_of(result)
        dvh_curves.write_table(curves, folder / "dvh.csv")
        dvh_curves.plot(curves).savefig(folder / "dvh.png", dpi=100)
    if isinstance(result, Registration):
        write_field(result.alignment.field.then(result.alignment.to_scan), folder / "field.mha")


def _objects_of(result: Result) -> Generator[Dataset | Slices | Path, None, None]:
    """Closing this ends the work on those that are still to come."""
    yield from result.objects


def _write_report(result: Result, folder: Path) -> None:
    if isinstance(result, DeliveredDose):
        document, label, number = course_report(result), report_label(result.summary), COURSE_SERIES_NUMBER
    elif isinstance(result, MotionResult):
        label = f"{'SYNTH 4D' if result.summary['synthetic'] else '4DCT'} REPORT"
        document, number = motion_report(result), MOTION_SERIES_NUMBER
    else:
        (folder / "report.html").write_text(render(result), encoding="utf-8")
        return
    assert result.patient
    (folder / "report.html").write_text(as_html(document), encoding="utf-8")
    (folder / "report.pdf").write_bytes(pdf := as_pdf(document))
    beside = [path.stem for path in folder.glob("dicom/*/*.dcm")]
    save_object(write_pdf(pdf, result.patient, beside, label, number), folder / "dicom")


def write_card(summary: dict[str, Any], folder: Path) -> None:
    """Beside a trained model."""
    _write_summary(summary, folder)
    write_whole(folder / "model.md", f"{templates().get_template('model_card.md').render(summary=summary)}\n".encode())


def _write_rows(rows: list[dict[str, float]] | None, path: Path) -> None:
    if rows:
        with path.open("w", newline="") as stream:
            table = csv.writer(stream)
            table.writerow(rows[0])
            table.writerows([f"{value:.7g}" for value in row.values()] for row in rows)


def _write_summary(summary: dict[str, Any], folder: Path) -> None:
    text = json.dumps(summary, indent=2, ensure_ascii=False, allow_nan=False)
    write_whole(folder / "summary.json", f"{text}\n".encode())
