import csv

import matplotlib.image
import numpy as np
import pytest

from benchmarks.nelms import relative_errors
from tests import builders
from tests.builders import circle, prism, slope, square
from tests.real_data import unpacked

HEIGHTS = np.arange(-30, 31, 3)
CUBE = [("Cube", prism(square(10, (5, -8)), HEIGHTS[7:14]))]


def tilted(x, y, z):
    return 60 + 0.5 * x + 0.3 * y - 0.2 * z


@pytest.fixture
def dvh(cli, tmp_path):
    def run(rois, *options):
        builders.structure_set(tmp_path / "rtstruct.dcm", rois)
        return cli("dvh", tmp_path, "--json", *options)

    return run


def test_a_cube_in_a_gradient_has_the_exact_metrics(dvh, tmp_path):
    builders.dose(tmp_path / "dose.dcm", slope, HEIGHTS)
    cube = dvh(CUBE).json["structures"]["Cube"]
    assert (cube["volume_cc"], cube["coverage"]) == pytest.approx((8.4, 1), rel=0.005)
    exact = {f"D{share}%": 67.5 - share / 10 for share in (99, 98, 95, 50, 5, 2, 1)}
    exact |= {"Dmean": 62.5, "Dmin": 57.5, "Dmax": 67.5, "D0.03cc": 67.5 - 10 * 0.03 / 8.4}
    assert cube["metrics"] == pytest.approx(exact, abs=0.1)


@pytest.mark.parametrize("position", builders.POSITIONS)
def test_every_patient_position_gives_the_same_dose(dvh, tmp_path, position):
    builders.dose(tmp_path / "dose.dcm", tilted, [-20, -12, -10, -5, 0, 3, 9, 15, 28], position=position)
    rois = [("Cube", prism(square(10, (5, -8)), HEIGHTS[9:14]))]
    assert dvh(rois).json["structures"]["Cube"]["metrics"]["Dmean"] == pytest.approx(tilted(5, -8, 3), abs=0.01)


def test_absolute_frame_offsets_are_the_same_as_relative_ones(dvh, tmp_path):
    builders.dose(tmp_path / "dose.dcm", tilted, HEIGHTS, GridFrameOffsetVector=HEIGHTS.tolist())
    assert dvh(CUBE).json["structures"]["Cube"]["metrics"]["Dmean"] == pytest.approx(tilted(5, -8, 0), abs=0.01)


def test_dose_beyond_the_grid_is_unknown_and_not_zero(dvh, tmp_path):
    builders.dose(tmp_path / "dose.dcm", lambda x, y, z: 0 * x + 20, np.arange(1, 30, 2))
    sphere = [contour for z in np.arange(-14.5, 15) for contour in prism(circle(np.sqrt(225 - z**2)), [z])]
    found = dvh([("Sphere", sphere), ("Far", prism(square(5), [-14.5, -13.5]))]).json
    sphere, far = found["structures"].values()
    assert (sphere["volume_cc"], sphere["coverage"]) == pytest.approx((14.137, 0.5), rel=0.01)
    assert sphere["metrics"]["Dmin"] == pytest.approx(20)
    assert far["coverage"] == 0
    assert set(far["metrics"].values()) == {None}
    assert "inside the dose grid" in found["notes"][-1]


def test_odd_rois_are_kept_apart_and_cause_no_crash(dvh, tmp_path):
    builders.dose(tmp_path / "dose.dcm", slope, HEIGHTS)
    slivers = [np.array([[0.0, 0, 0]]), np.array([[0.0, 0, 3], [1, 1, 3]])]
    found = dvh([*CUBE, ("Cube", prism(square(1), [0])), ("Empty", []), ("Slivers", slivers)]).json["structures"]
    assert list(found) == ["Cube", "Cube_2"]
    assert found["Cube_2"]["volume_cc"] == pytest.approx(0.012, rel=0.03)
    assert found["Cube_2"]["metrics"]["D0.03cc"] is None


def test_relative_dose_is_refused(dvh, tmp_path):
    builders.dose(tmp_path / "dose.dcm", slope, HEIGHTS, DoseUnits="RELATIVE")
    assert "not a dose in gray" in dvh(CUBE).refusal


def test_any_metric_in_the_usual_notation(cli, course):
    """The cube's 8.4 cc get 55 to 65 Gy, evenly."""
    exact = {"V57Gy": 80, "V6300cGy[cc]": 1.68, "V100%": 30, "CV57Gy[cc]": 1.68, "V80Gy": 0, "V0Gy": 100}
    exact |= {"D90%": 56, "D2.1cc": 62.5, "DC2.1cc": 57.5, "D50%[cGy]": 6000, "Dmax[%]": 104.84}
    options = [word for name in exact for word in ("--metric", name.lower())]
    found = cli("dvh", course.folder, "--json", "--prescription-gy", 62, *options).json["structures"]["Cube"]
    assert {name: found["metrics"][name] for name in exact} == pytest.approx(exact, rel=0.004)
    assert "V57Gy[cc]" in cli("dvh", course.folder, "--metric", "V57Gy[cc]").out
    assert "--prescription-gy" in cli("dvh", course.folder, "--metric", "V95%").refusal
    assert "gray or in percent" in cli("dvh", course.folder, "--metric", "V20").refusal
    target = builders.item(DoseReferenceType="TARGET", TargetPrescriptionDose=60)
    builders.edit(course.folder / "rtplan.dcm", DoseReferenceSequence=[target])
    found = cli("dvh", course.folder, "--json", "--metric", "V95%").json["structures"]["Cube"]
    assert found["metrics"]["V95%"] == pytest.approx(80, rel=0.004)


def test_a_dose_that_is_flat_at_a_level_has_reached_it(dvh, tmp_path):
    builders.dose(tmp_path / "dose.dcm", lambda x, y, z: np.select([x < 0, x < 10], [10.0, 20.3], 30.0), HEIGHTS)
    metrics = dvh(CUBE, "--metric", "V20.3Gy", "--metric", "V30Gy").json["structures"]["Cube"]["metrics"]
    assert (metrics["V20.3Gy"], metrics["V30Gy"]) == pytest.approx((70, 20), abs=0.2)


def test_a_small_hot_spot_in_a_large_roi_is_resolved(dvh, tmp_path):
    """One node is 40 Gy above the rest. In its 8 cells, a product of three uniform variables scales that."""
    heights, peak = np.arange(-60, 61, 3), (1.5, 1.5, 0)
    spike = lambda *at: 20 + 40.0 * np.all([a == p for a, p in zip(at, peak, strict=True)], axis=0)  # noqa: E731
    builders.dose(tmp_path / "dose.dcm", spike, heights, size=(60, 60), spacing=(3, 3))
    metrics = dvh([("Body", prism(square(70), heights))]).json["structures"]["Body"]["metrics"]
    t = np.linspace(1, 0.01, 1000)
    expected = 20 + 40 * np.interp(0.03, 0.216 * (1 - t * (1 - np.log(t) + np.log(t) ** 2 / 2)), t)
    assert metrics["Dmax"] == pytest.approx(60, abs=0.01)
    assert metrics["D0.03cc"] == pytest.approx(expected, abs=0.5)


def stored_dvh(number, kind="CUMULATIVE", units="CM3", **more):
    """8 cc, evenly between 55 and 65 Gy, in bins of 50 cGy."""
    reached = np.interp(np.arange(141) / 2, [55, 65], [8 if units == "CM3" else 100, 0])
    volumes = reached[:-1] if kind == "CUMULATIVE" else -np.diff(reached)
    data = np.c_[np.full(140, 50), volumes].round(6).ravel().tolist()
    own = {"DVHType": kind, "DoseUnits": "GY", "DVHDoseScaling": 0.01, "DVHVolumeUnits": units, "DVHData": data}
    return builders.item(DVHReferencedROISequence=[builders.item(ReferencedROINumber=number)], **own | more)


@pytest.mark.parametrize(("kind", "units", "cc"), [("CUMULATIVE", "CM3", 8), ("DIFFERENTIAL", "PERCENT", None)])
def test_the_planning_systems_dvh_stands_beside_ours_and_its_scaling_is_of_the_dose_alone(cli, course, kind, units, cc):
    builders.edit(course.folder / "rtdose.dcm", DVHSequence=[stored_dvh(11, kind, units, DVHMeanDose=100)])
    theirs = cli("dvh", course.folder, "--json").json["structures"]["Cube"]["tps"]
    assert theirs["volume_cc"] == cc
    expected = {"Dmean": 60, "Dmin": 55, "Dmax": 65, "D95%": 55.5, "D0.03cc": cc and 64.9625}
    assert {name: theirs["metrics"][name] for name in expected} == pytest.approx(expected, abs=1e-3)


def test_a_stored_dvh_of_another_structure_set_is_not_shown(cli, course):
    other = [builders.reference(course.plan)]
    builders.edit(course.folder / "rtdose.dcm", DVHSequence=[stored_dvh(11)], ReferencedStructureSetSequence=other)
    found = cli("dvh", course.folder, "--json").json
    assert "tps" not in found["structures"]["Cube"]
    assert "1 DVHs in the dose are not shown" in " ".join(found["notes"])


def test_curves_goals_and_the_report_are_written_and_names_stay_text(dvh, tmp_path):
    builders.dose(tmp_path / "dose.dcm", slope, HEIGHTS)
    (tmp_path / "goals.txt").write_text("cube Dmean < 60 Gy\nCube V60Gy > 70 %\nLiver Dmean < 30 Gy\n")
    rois = [*CUBE, *((name, CUBE[0][1]) for name in ("=1+1", "<script>$\\frac$"))]
    found = dvh(rois, "--goals", tmp_path / "goals.txt", "--out", tmp_path / "out").json
    assert [goal["verdict"] for goal in found["goals"]] == ["missed", "met", "unmatched"]
    rows = list(csv.DictReader((tmp_path / "out/dvh.csv").read_text("utf-8-sig").splitlines()))
    assert "'=1+1" in {row["roi"] for row in rows}
    (row,) = (row for row in rows if (row["roi"], row["dose_gy"]) == ("Cube", "60"))
    assert (float(row["volume_percent"]), float(row["volume_cc"])) == pytest.approx((75, 6.3), rel=0.003)
    assert "<script>" not in (tmp_path / "out/report.html").read_text()
    assert matplotlib.image.imread(tmp_path / "out/dvh.png").std() > 0.02


def test_a_goal_is_never_judged_on_one_of_two_rois_with_its_name_or_on_part_of_a_course(dvh, tmp_path):
    builders.dose(tmp_path / "dose.dcm", slope, HEIGHTS)
    (goals := tmp_path / "goals.txt").write_text("PTV Dmean > 50 Gy\nPTV_2 Dmean > 50 Gy\n")
    rois = [(name, prism(square(3, (x, 0)), [0, 3])) for name, x in (("PTV", 0), ("ptv", 30), ("PTV_2", -30))]
    found = dvh(rois, "--goals", goals).json
    assert [(goal["verdict"], goal["value"]) for goal in found["goals"]] == [
        ("unmatched", None),
        ("missed", pytest.approx(45, abs=0.01)),
    ]
    assert "Number 12 is now 'ptv_3'" in " ".join(found["notes"])
    builders.edit(tmp_path / "dose.dcm", Manufacturer="dicomnode", SeriesDescription="ACCUM 3/35 fx")
    assert "'ACCUM 3/35 fx', and not the dose of the whole course" in dvh(rois, "--goals", goals).refusal
    builders.edit(tmp_path / "dose.dcm", SeriesDescription="ACCUM 35/35 fx")
    assert dvh(rois, "--goals", goals).json["goals"] == found["goals"]


def test_an_roi_without_any_dose_has_its_volume_at_zero(dvh, tmp_path):
    builders.dose(tmp_path / "dose.dcm", lambda x, y, z: 0 * x, HEIGHTS)
    metrics = dvh(CUBE, "--metric", "V0Gy", "--metric", "V0.01Gy").json["structures"]["Cube"]["metrics"]
    assert (metrics["V0Gy"], metrics["V0.01Gy"], metrics["Dmax"]) == (100, 0, 0)


def test_nelms_analytic_values_are_met():
    errors = np.array(list(relative_errors(unpacked("nelms")).values()))
    assert errors.size == 630
    assert (errors > 0.03).sum() <= 20


def test_eclipses_own_volume_and_mean_dose_are_met(cli):
    body = cli("dvh", unpacked("vendors") / "eclipse_with_dvh", "--json").json["structures"]["BODY"]
    for found, within in ((body, 0.01), (body["tps"], 1e-4)):
        assert (found["volume_cc"], found["metrics"]["Dmean"]) == pytest.approx((76.389, 16.453), rel=within)


def test_targets_have_the_same_volume_apart_and_as_one_roi(cli):
    found = cli("dvh", unpacked("vendors") / "raystation_brain", "--json").json["structures"]
    volumes, means = np.array(
        [[found[f"GTV_{k}"]["volume_cc"], found[f"GTV_{k}"]["metrics"]["Dmean"]] for k in "12345"]
    ).T
    assert found["GTV_ALL"]["volume_cc"] == pytest.approx(volumes.sum(), rel=0.003)
    assert found["GTV_ALL"]["metrics"]["Dmean"] == pytest.approx(volumes @ means / volumes.sum(), rel=0.001)


def test_a_real_ct_with_uneven_slices_gives_the_dvhs_that_its_contours_imply(cli):
    folder = unpacked("prostate")
    whole, alone = (cli("dvh", *paths, "--json").json for paths in ([folder], folder.glob("RT[-S]*")))
    assert whole["structures"]["Prostate"] == alone["structures"]["Prostate"]
    assert whole["structures"]["Prostate"]["volume_cc"] == pytest.approx(109, rel=0.02)
