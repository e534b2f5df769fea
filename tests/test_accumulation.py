"""The limb lies in a dose that rises by 0.5 Gy a millimetre, so every expected value is arithmetic."""

import numpy as np
import pytest

from tests import builders
from tests.builders import edit, limb, prism, slope, square
from tests.scoring import dose_points, gray, objects_in


def mean(summary, name="Cube"):
    return summary["structures"][name]["metrics"]["Dmean"]


def test_five_of_thirty_fractions_without_deformation_are_a_sixth_of_the_dose(accumulate, course, tmp_path):
    course.add_cbct()
    summary = accumulate("--delivered", 5)
    assert summary["fractions"] == {"planned": 30, "delivered": 5, "imaged": 1}
    assert (mean(summary)["planned"], mean(summary)["delivered"]) == pytest.approx((10, 10), abs=0.02)
    (dose,) = objects_in(tmp_path / "out", "RTDOSE")
    assert gray(dose) == pytest.approx(slope(*np.moveaxis(dose_points(dose), -1, 0)) / 6, abs=0.1)
    assert dose.SeriesDescription == "ACCUM 5/30 fx"


def test_setup_error_after_the_couch_match_changes_the_dose_and_moves_the_contours(accumulate, course, tmp_path):
    course.add_cbct(0, error=(4, 0, 0))
    course.add_cbct(1, error=(2, 0, 0))
    found = mean(accumulate())
    assert found["delivered"] == pytest.approx((62 + 61) / 30, abs=0.005)
    assert found["planned"] < found["low"] < found["delivered"] < found["high"]
    first, _ = sorted(objects_in(tmp_path / "out", "RTSTRUCT"), key=lambda ours: ours.StructureSetLabel)
    vertices = np.concatenate([np.reshape(c.ContourData, (-1, 3)) for c in first.ROIContourSequence[0].ContourSequence])
    assert (vertices.min(0) + vertices.max(0))[:2] / 2 == pytest.approx([4 - 7, 4], abs=0.3)


def test_a_shift_of_half_a_voxel_does_not_blur_a_penumbra(accumulate, course, tmp_path):
    def edge(x, y, z):
        return 60 / (1 + np.exp((x - 4) / 2))

    course.add_cbct(error=(1.5, 0, 0))
    builders.dose(course.folder / "rtdose.dcm", edge, range(-30, 31, 3), course.plan, size=(31, 31), spacing=(3, 3))
    accumulate("--delivered", 30)
    (dose,) = objects_in(tmp_path / "out", "RTDOSE")
    x, y, z = dose_points(dose)[10, 15].T
    assert np.abs(gray(dose)[10, 15] - edge(x + 1.5, y, z)).max() < 0.7  # linear interpolation is 1.5 Gy off


def test_our_dose_is_never_put_on_our_deformed_contours(accumulate, cli, course, tmp_path):
    course.add_cbct(error=(12, -4, 5), matched=False, FrameOfReferenceUID=builders.FRAME)
    expected = mean(accumulate())["delivered"]
    assert "structure set that the plan references" in cli("dvh", tmp_path / "out").refusal
    found = cli("dvh", tmp_path / "out", course.folder / "rtstruct.dcm", "--json").json
    assert mean(found) == pytest.approx(expected, abs=1e-3)


def test_weekly_imaging_gives_a_projection_that_says_so_with_a_wider_interval(accumulate, course, tmp_path):
    course.add_cbct(0, error=(4, 0, 0))
    course.add_cbct(7)
    summary = accumulate()
    assert summary["fractions"]["delivered"] is mean(summary)["delivered"] is None
    assert mean(summary)["projected"] == pytest.approx((3 * 62 + 27 * 60) / 30, abs=0.1)
    assert mean(summary)["high"] - mean(summary)["low"] > 2
    assert summary["structures"]["Cube"]["history"] == []
    assert objects_in(tmp_path / "out", "RTDOSE")[0].SeriesDescription == "PROJECTED 30 fx"
    assert "not the dose so far" in (tmp_path / "out/report.html").read_text()


def test_without_a_reg_the_result_says_that_it_assumes_ideal_setup(accumulate, course, tmp_path):
    course.add_cbct(error=(4, 0, 0), matched=False)
    summary = accumulate()
    assert mean(summary)["delivered"] == pytest.approx(2, abs=0.005)
    assert "CBCTs without a REG, whose setup error is not seen: 1." in summary["alert"]["headline"]
    assert "ideal setup assumed" in objects_in(tmp_path / "out", "RTDOSE")[0].SeriesDescription


def test_a_dose_of_one_session_is_not_divided_again(accumulate, course):
    course.add_cbct()
    edit(course.folder / "rtdose.dcm", DoseSummationType="FRACTION_SESSION", DoseGridScaling=3.333333e-7)
    assert mean(accumulate("--delivered", 5))["delivered"] == pytest.approx(10, abs=0.02)


def test_tissue_that_moves_past_the_planned_skin_or_out_of_the_grid_collects_no_zeros(accumulate, course):
    course.add_cbct(error=(4, 0, 0))
    rois = [("Skin", prism(square(2, (33, 0)), [-3, 0, 3]))]
    builders.structure_set(
        course.folder / "rtstruct.dcm", rois, course.ct, SOPInstanceUID=course.structures.SOPInstanceUID
    )
    heights = range(-30, 31, 3)
    builders.dose(course.folder / "rtdose.dcm", lambda x, y, z: 60.0 * (np.hypot(x, y) < 38), heights, course.plan)
    assert mean(accumulate(), "Skin")["delivered"] == pytest.approx(2, abs=0.01)
    builders.dose(course.folder / "rtdose.dcm", lambda x, y, z: 60 + 0 * x, heights, course.plan, size=(30, 36))
    summary = accumulate(out="narrow")
    assert mean(summary, "Skin")["delivered"] == pytest.approx(2, abs=0.01)
    assert summary["structures"]["Skin"]["left_dose_grid"] > 0.5


def test_a_rerun_gives_the_same_bytes_and_a_changed_result_new_uids(accumulate, course, tmp_path):
    def files(out, *options):
        accumulate(*options, out=out)
        return {path.name: path.read_bytes() for path in (tmp_path / out).glob("dicom/RTDOSE*/*")}

    course.add_cbct(error=(1, 2, 0))
    first = files("first")
    assert files("again") == first
    assert files("changed", "--delivered", 2).keys().isdisjoint(first)


@pytest.mark.parametrize("matched", [True, False])
def test_a_cbct_of_another_site_is_refused(cli, course, tmp_path, matched):
    course.add_cbct(anatomy=lambda x, y, z: limb(x / 2, y / 2, z, seed=1), matched=matched)
    assert "does not match the planning CT" in cli("accumulate", course.folder, "--out", tmp_path / "out").refusal


def test_names_stay_text_in_the_report(accumulate, course, tmp_path):
    course.add_cbct()
    rois = [("<script>$x^{", prism(square(5), [-3, 0, 3]))]
    builders.structure_set(
        course.folder / "rtstruct.dcm", rois, course.ct, SOPInstanceUID=course.structures.SOPInstanceUID
    )
    accumulate()
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;script&gt;$x^{" in page
    assert "<script" not in page
