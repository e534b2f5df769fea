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
    def run(rois):
        builders.structure_set(tmp_path / "rtstruct.dcm", rois)
        return cli("dvh", tmp_path, "--json")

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


def test_beam_doses_are_summed_only_when_all_are_there_and_no_total_is(cli, course):
    def add_beam(number):
        beam = builders.item(ReferencedBeamSequence=[builders.item(ReferencedBeamNumber=number)])
        plans = [builders.reference(course.plan, ReferencedFractionGroupSequence=[beam])]
        path = course.folder / f"beam{number}.dcm"
        builders.dose(
            path, lambda x, y, z: 0 * x + 7, HEIGHTS, DoseSummationType="BEAM", ReferencedRTPlanSequence=plans
        )

    def mean():
        return cli("dvh", course.folder, "--json").json["structures"]["Cube"]["metrics"]["Dmean"]

    add_beam(1)
    assert mean() == pytest.approx(60, abs=0.01)
    (course.folder / "rtdose.dcm").unlink()
    assert "doses for beams [1], and the plan has [1, 2]" in cli("dvh", course.folder).refusal
    add_beam(2)
    assert mean() == pytest.approx(14)


def test_nelms_analytic_volumes_and_mean_doses_are_met():
    errors = relative_errors(unpacked("nelms"), every=5)
    assert np.median(errors["volume_cc"]) < 0.01
    assert max(errors["Dmean_gy"]) < 0.03
