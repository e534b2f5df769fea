"""The course's report as HTML, as PDF and as SR, on a limb whose left side is marked."""

import base64
import io
import re
import subprocess
from dataclasses import replace

import numpy as np
import pydicom
import pypdfium2
import pytest
import torch
from PIL import Image

from dicomnode.dicom.ct import read_ct
from dicomnode.geometry.sections import PLANES, SIDES
from dicomnode.geometry.transforms import RigidTransform
from dicomnode.pipelines.accumulate import accumulate
from dicomnode.pipelines.cases import only_case
from dicomnode.pipelines.protocol import read_goals
from dicomnode.pipelines.settings import Settings
from dicomnode.pipelines.views import sections
from dicomnode.registration import consistency
from dicomnode.registration.elastic import ElasticRegistration
from dicomnode.registration.images import Reference, Scan
from dicomnode.report.course import course_report
from dicomnode.report.folder import write_result
from dicomnode.report.html import as_html
from dicomnode.report.pdf import as_pdf
from tests import builders
from tests.real_data import program
from tests.validators import our_errors

NAMES = ["<b>Cube</b> & {0}", "Паротид 耳下腺 귀밑샘", "W" * 64]
QUICK = Settings(samples=16, sampler="laplace", mesh_mm=16, metrics=("V61Gy",))


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    """All tissue lay 6 mm to the left, where it got 3 Gy more."""
    folder = tmp_path_factory.mktemp("report")
    course, heights = builders.Course(folder / "input"), np.arange(-9, 10, 3)
    rois = [(name, builders.prism(builders.square(10 - k), heights)) for k, name in enumerate(NAMES)]
    utf8 = {"SpecificCharacterSet": "ISO_IR 192", "SOPInstanceUID": course.structures.SOPInstanceUID}
    builders.structure_set(course.folder / "rtstruct.dcm", rois, course.ct, **utf8)
    course.add_cbct(error=(6, 0, 0))
    (folder / "goals.txt").write_text(f"{NAMES[1]} Dmean < 61 Gy\nParotid_L Dmean < 26 Gy\n", "utf-8")
    case = only_case(builders.collect(course.folder), "accumulate", QUICK)
    result = accumulate(case, QUICK, goals=read_goals(folder / "goals.txt"))
    (folder / "out").mkdir()
    write_result(result, folder / "out")
    return result, folder


def test_the_pdf_has_the_words_of_the_html_with_the_alert_first_and_is_the_same_each_time(reported):
    result, folder = reported
    page = (folder / "out/report.html").read_text("utf-8")
    pdf = pypdfium2.PdfDocument(folder / "out/report.pdf")
    printed = re.sub(r"\s", "", "".join(each.get_textpage().get_text_range() for each in pdf))
    assert re.search(r'<body>\s*<p class="banner alert"><strong>ALERT: review the plan', page)
    assert re.sub(r"\s", "", result.summary["alert"]["headline"]) in printed[:400]
    headings = re.findall(r"<h[23][^>]*>(.+?)</h", page)
    assert len(headings) > 9
    assert all(words.replace(" ", "") in printed for words in (*headings, *NAMES, "unmatched", "static dose cloud"))
    assert "<b>" not in page
    assert set(re.findall(r'(?:src|href|srcset)="(#|\w+:|.)', page)) == {"data:", "#"}
    assert as_pdf(course_report(result)) == (folder / "out/report.pdf").read_bytes()


def test_both_documents_are_valid_dicom_and_dcmtk_reads_them(reported, tmp_path):
    _, folder = reported
    (pdf,), (sr,) = (folder.glob(f"out/dicom/{name}/*.dcm") for name in ("DOC_5005", "SR_5006"))
    for path in (pdf, sr):
        assert our_errors(path, folder / "input/ct/001.dcm") == []
        assert pydicom.dcmread(path).SeriesDescription == "ACCUM 1/30 fx ALERT"
    subprocess.run([program("dcm2pdf"), pdf, tmp_path / "back.pdf"], check=True)
    assert (tmp_path / "back.pdf").read_bytes() == (folder / "out/report.pdf").read_bytes()
    tree = subprocess.run([program("dsrdump"), "+Pl", sr], capture_output=True, encoding="utf-8", check=True).stdout
    assert '"Alert")="yes"' in tree
    goal = re.search(rf'Criterion"\)="{NAMES[1]}.*?"Planned"\)="(.+?)" \(Gy.*?"Projected"\)="(.+?)"', tree, re.DOTALL)
    assert [*map(float, goal.groups())] == pytest.approx([60, 63], abs=0.15)
    assert re.search(r'Parotid_L Dmean < 26 Gy.*\n.*"unmatched".*\n.*"Chance of a miss"\)="unknown"', tree)


@pytest.mark.parametrize("position", ["HFS", "FFP"])
def test_each_side_of_the_patient_is_where_its_letter_is(position, tmp_path):
    builders.ct(tmp_path / "ct", lambda x, y, z: x + 10 * y + 40 * z, range(-15, 16, 3), position)
    ct = read_ct(*builders.collect(tmp_path / "ct").cts())
    rise = {"L": 1, "R": -1, "P": 10, "A": -10, "S": 40, "I": -40}  # for each mm toward that side, in DICOM's axes
    for plane, section in zip(PLANES, sections(np.zeros(3), ct.grid, pixels=20), strict=True):
        slopes = (np.nanmean(np.diff(section.values(ct), axis=axis)) / section.step_mm for axis in (1, 0))
        left, right, top, bottom = (rise[letter] for letter in SIDES[plane])
        assert (*slopes, -left, -top) == pytest.approx((right, bottom, right, bottom), rel=0.1)


def test_the_probability_map_lies_to_the_patients_left_of_the_planned_contour(reported):
    page = (reported[1] / "out/report.html").read_text("utf-8")
    (content,) = re.findall(rf'base64,([^"]+)" alt="Probability of {NAMES[2]}"', page)
    red, _, blue = np.moveaxis(np.array(Image.open(io.BytesIO(base64.b64decode(content))), float), -1, 0)
    found, planned = (np.nonzero(mask)[1].mean() * 36 / len(red) for mask in (blue > red + 35, red > blue + 90))
    assert (planned, found - planned) == pytest.approx((18, 6), abs=1)


def test_a_report_of_35_noisy_fractions_and_28_rois_is_under_15_megabytes(reported):
    result, rng = reported[0], np.random.default_rng(0)

    def noisy(view):
        images = {k: v + rng.normal(0, 60, v.shape) for k, v in view.layers.items() if k in ("image", "deformed")}
        return replace(view, layers=view.layers | images)

    views = result.fractions[0]
    views = {name: noisy(views[name]) for name in PLANES} | {f"roi {k}": noisy(views["roi 11"]) for k in range(28)}
    rois = [replace(result.structures[0], name=f"ROI {k}", number=k) for k in range(28)]
    outcome = replace(result.course.outcomes[0], history=result.course.outcomes[0].history * 35)
    outcomes = [replace(outcome, region=replace(outcome.region, structure=roi)) for roi in rois]
    summary = result.summary | {"cbcts": result.summary["cbcts"] * 35, "goals": []}
    summary["fractions"] = dict.fromkeys(summary["fractions"], 35)
    summary["structures"] = {roi.name: summary["structures"][NAMES[0]] for roi in rois}
    course = replace(result.course, outcomes=outcomes)
    page = as_html(
        course_report(replace(result, summary=summary, structures=rois, fractions=[views] * 35, course=course))
    )
    assert page.count("and deformed CT") == 35
    assert 3e6 < len(page.encode()) < 15e6


def test_inverse_consistency_finds_a_registration_that_is_wrong(reported):
    case = only_case(builders.collect(reported[1] / "input"), "accumulate", QUICK).course
    reference, scan = Reference.of(read_ct(case.ct)), Scan.of(read_ct(case.images[0].series))
    matrix = np.eye(4)
    matrix[:3, 3] = -7, 4, -5
    to_scan = RigidTransform(matrix, case.ct.frame, case.images[0].series.frame)
    right = ElasticRegistration.of(reference, scan, to_scan, torch.Generator(), 16)
    wrong = replace(right, likely=replace(right.likely, mode=right.likely.mode / 3))
    assert reported[0].summary["cbcts"][0]["inverse_consistency_mm"]["p95"] < 0.5
    assert consistency.inverse_consistency(wrong, 16, True)["mean"] == pytest.approx(4, abs=0.3)
