"""The limb in its dose of 60 Gy + 0.5 Gy a millimetre: projection, history, radiobiology, and what holds a case."""

import json

import highdicom
import numpy as np
import pytest

from dicomnode.pipelines import alignment, fractions
from dicomnode.pipelines.accumulate import accumulate as run_pipeline
from dicomnode.pipelines.cases import only_case
from dicomnode.pipelines.fraction_store import FractionStore
from dicomnode.pipelines.settings import Settings
from dicomnode.registration import density
from tests import builders
from tests.builders import MONDAY, collect, edit, limb, prism, square
from tests.scoring import dose_points, gray, objects_in

QUICK = "--mesh-mm", 16


def cube(summary, kind="metrics"):
    return summary["structures"]["Cube"][kind]["Dmean"]


def test_the_dose_so_far_its_history_its_projection_and_its_biological_effect(accumulate, course, tmp_path):
    course.add_cbct(0, error=(8, 0, 0))
    course.add_cbct(1, error=(-4, 0, 0))
    options = "--alpha-beta", "cu*=9", "--alpha-beta", "CUBE = 2,0 Gy", "--alpha-beta", "Cord=2"
    summary = accumulate(*QUICK, *options, "--extra", "bounds", "--extra", "bed")
    days, roi = np.array([64, 58]) / 30, summary["structures"]["Cube"]
    assert [row["Dmean"]["delivered"] for row in roi["history"]] == pytest.approx(days.cumsum(), abs=0.005)
    assert roi["history"][-1]["Dmean"] == cube(summary)
    assert cube(summary, "projected")["planned"] == pytest.approx(60, abs=0.01)
    assert cube(summary, "projected")["projected"] == pytest.approx(days[0] + 29 * days[1], abs=0.1)

    squares = days**2 + (0.5 / 30) ** 2 * 20**2 / 12  # the mean over the cube, whose dose is a ramp
    bed = (days + squares / 2).sum()
    assert roi["alpha_beta_gy"] == 2
    assert cube(summary, "bed")["delivered"] == pytest.approx(bed, abs=0.012)
    assert cube(summary, "eqd2")["delivered"] == pytest.approx(bed / 2, abs=0.006)
    assert any("No ROI is named 'Cord'" in note for note in summary["notes"])

    doses = {dose.SeriesDescription.split()[0]: dose for dose in objects_in(tmp_path / "out", "RTDOSE")}
    inside = (np.abs(dose_points(doses["BED"])) < 9.5).all(-1)
    assert gray(doses["BED"])[inside].mean() == pytest.approx(bed, abs=0.012)
    low, likely, high = (gray(doses[name])[inside].mean() for name in ("LOW", "ACCUM", "HIGH"))
    assert likely - 0.05 < low < likely < high < likely + 0.05
    curves = json.loads((tmp_path / "out/dvh.json").read_text())
    first = curves["structures"]["Cube"]["history"][0]["dose_gy"]["delivered"]
    assert np.interp([10, 90], curves["volume_percent"], first) == pytest.approx([68 / 30, 60 / 30], abs=0.01)


def test_the_probability_map_is_where_the_structure_went_and_its_half_is_the_contour(accumulate, course, tmp_path):
    course.add_cbct(error=(4, 0, 0))
    accumulate(*QUICK)
    (path,) = (tmp_path / "out").glob("dicom/SEG*/*")
    volume = highdicom.seg.segread(path).get_volume()
    probability = volume.array[..., 0].astype(float)
    centre = volume.map_indices_to_reference(np.argwhere(probability > 0))
    assert np.average(centre, 0, probability[probability > 0]) == pytest.approx([4 - 7, 4, -5], abs=1.0)
    assert probability.max() == 1
    assert ((probability > 0.1) & (probability < 0.9)).any()
    (contours,) = objects_in(tmp_path / "out", "RTSTRUCT")[0].ROIContourSequence
    assert len(contours.ContourSequence) == (probability > 0.5).any((1, 2)).sum()
    assert (probability.sum((1, 2)) * 4).max() == pytest.approx(400, rel=0.03)


def test_a_late_cbct_costs_one_registration_and_gives_the_result_of_the_right_order(course, tmp_path, monkeypatch):
    registered, real = [], alignment.ElasticRegistration.of
    monkeypatch.setattr(alignment.ElasticRegistration, "of", lambda *given: registered.append(1) or real(*given))

    def run(store):
        settings = Settings(mesh_mm=16, delivered=3)
        return run_pipeline(only_case(collect(course.folder), "accumulate", settings), settings, store).summary

    course.add_cbct(2, error=(0, 3, 0))
    run(FractionStore(tmp_path / "store"))
    course.add_cbct(0, error=(4, 0, 0))
    late = run(FractionStore(tmp_path / "store"))
    assert len(registered) == 2
    assert late == run(None)

    # As if a GPU had made them, which is now full.
    key = fractions._key
    monkeypatch.setattr(fractions, "_key", lambda *given: key(*given[:-1], {"cpu": "cuda", "cuda": "cpu"}[given[-1]]))
    assert run(FractionStore(tmp_path / "store")) == late
    assert len(registered) == 4


def test_a_registration_that_disagrees_with_the_couch_match_is_held_until_accepted(accumulate, cli, course, tmp_path):
    series = course.add_cbct(error=(-9, -10, 0))[0].SeriesInstanceUID
    refusal = cli("accumulate", course.folder, "--out", tmp_path / "held", "--allow-incomplete", *QUICK).refusal
    assert "disagrees with the couch match: the whole patient lies 13 mm" in refusal
    assert series in refusal
    summary = accumulate("--accept-registration", series, *QUICK)
    assert cube(summary)["delivered"] == pytest.approx(55.5 / 30, abs=0.005)
    assert "fails its checks, but was accepted" in summary["notes"][0]


def test_a_registration_that_crushes_tissue_is_held(cli, course, tmp_path):
    course.add_cbct(anatomy=lambda x, y, z: limb(*(c * (1 + 0.7 * np.exp(-(x**2 + y**2) / 700)) for c in (x, y)), z))
    assert "halved or doubled" in cli("accumulate", course.folder, "--out", tmp_path / "out").refusal


def test_chains_that_do_not_converge_hold_the_case(cli, course, tmp_path, monkeypatch):
    course.add_cbct()
    monkeypatch.setitem(density.DRAWS, "random-walk", (16, 32))
    refusal = cli("accumulate", course.folder, "--out", tmp_path / "out", "--sampler", "random-walk", *QUICK).refusal
    assert "has not converged after 256 draws" in refusal


def in_the_cbct(share):
    """That share of the planned dose, in the frame of a CBCT, whose x is 7 mm less."""
    return lambda x, y, z: share * builders.slope(x + 7, y, z)


def test_a_recalculated_dose_replaces_the_static_cloud_for_its_fraction_alone(accumulate, course):
    session = {"DoseSummationType": "FRACTION_SESSION"}
    course.add_dose(course.add_cbct(0, error=(4, 0, 0)), course.plan, gray=in_the_cbct(0.9 / 30), **session)
    course.add_cbct(1, error=(2, 0, 0))
    summary = accumulate(*QUICK)
    assert cube(summary)["delivered"] == pytest.approx((0.9 * 62 + 61) / 30, abs=0.005)
    assert cube(summary)["low"] == pytest.approx(cube(summary)["high"], abs=0.03)
    assert summary["structures"]["Cube"]["recalculated"] == pytest.approx(0.5)
    assert [cbct["recalculated_ratio"] for cbct in summary["cbcts"]] == [pytest.approx(0.9, abs=0.01), None]


@pytest.mark.parametrize("beyond", [0.0, 0.02])
def test_where_a_recalculated_dose_was_not_computed_the_planned_one_stands_in(accumulate, course, beyond):
    """Its box ends at x = 0 in the planning frame, and the CBCT at z = 25 mm."""

    def cropped(x, y, z):
        return in_the_cbct(0.9)(x, y, z) * (x < -6) * np.where(z > 21, beyond, 1)

    rois = [("Cube", prism(square(10), range(-9, 10, 3))), ("Unseen", prism(square(3, (-10, 0)), [30]))]
    kept = {"SOPInstanceUID": course.structures.SOPInstanceUID}
    builders.structure_set(course.folder / "rtstruct.dcm", rois, course.ct, **kept)
    course.add_dose(course.add_cbct(), course.plan, gray=cropped)
    summary = accumulate(*QUICK)
    assert cube(summary)["delivered"] == pytest.approx((0.9 * 57.5 + 62.5) / 2 / 30, abs=0.02)
    assert summary["structures"]["Unseen"]["metrics"]["Dmean"]["delivered"] == pytest.approx(55 / 30, abs=0.03)
    assert "the recalculated one is 90% of it on 2026-03-02" in summary["notes"][0]
    assert any("do not reach 50% of Cube" in note for note in summary["notes"])


def test_records_that_number_two_fractions_alike_are_refused(cli, course, tmp_path):
    course.add_cbct()
    for day, number in enumerate((1, 2, 1)):
        builders.record(course.folder / f"record_{day}.dcm", course.plan, number, MONDAY.replace(day=2 + day))
    assert "on both 2026-03-02 and 2026-03-04" in cli("accumulate", course.folder, "--out", tmp_path / "out").refusal


def test_a_proton_course_runs_on_its_recalculated_doses(accumulate, course, tmp_path):
    kept = {"SOPInstanceUID": course.plan.SOPInstanceUID}
    builders.plan(course.folder / "rtplan.dcm", course.structures, 30, "PROTON", **kept)
    edit(course.folder / "rtdose.dcm", DoseType="EFFECTIVE")
    course.add_dose(course.add_cbct(), course.plan, gray=in_the_cbct(0.8), DoseType="EFFECTIVE")
    assert cube(accumulate(*QUICK))["delivered"] == pytest.approx(1.6, abs=0.005)
    assert objects_in(tmp_path / "out", "RTDOSE")[0].DoseType == "EFFECTIVE"


def test_a_recalculated_dose_of_one_fraction_that_passes_for_the_whole_course_is_refused(cli, course, tmp_path):
    course.add_dose(course.add_cbct(), course.plan, gray=in_the_cbct(1 / 30))
    assert "0.033 times the planned dose" in cli("accumulate", course.folder, "--out", tmp_path / "out", *QUICK).refusal


def test_each_of_two_plans_gets_only_its_own_fractions(accumulate, course):
    replan = course.add_plan(course.ct, 10, "Boost")
    builders.dose(course.folder / "boost_dose.dcm", lambda x, y, z: 30 + 0 * x, range(-30, 31, 3), replan)
    for day, plan in enumerate((course.plan, replan)):
        course.add_cbct(day)
        builders.record(course.folder / f"record_{day}.dcm", plan, 1, MONDAY.replace(day=2 + day))
    assert cube(accumulate("--plan", "Clinical", *QUICK))["delivered"] == pytest.approx(2, abs=0.005)
    assert cube(accumulate("--plan", "Boost", *QUICK, out="boost"))["delivered"] == pytest.approx(3, abs=0.005)
