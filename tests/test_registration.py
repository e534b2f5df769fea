import json

import numpy as np
import pytest
import SimpleITK as sitk

from tests import scoring
from tests.builders import limb
from tests.real_data import unpacked

POINTS = np.array([[0, 0, 0], [15, -10, 6], [-12, 14, -9]], float)


@pytest.fixture
def register(cli, tmp_path):
    def run(fixed, moving, points=POINTS, *options):
        np.savetxt(tmp_path / "points.csv", points, delimiter=",", header="x,y,z", comments="")
        outcome = cli(
            "register", fixed, moving, "--points", tmp_path / "points.csv", "--out", tmp_path / "out", *options
        )
        assert outcome.status == 0, outcome.error
        return scoring.table(tmp_path / "out/points.csv"), json.loads((tmp_path / "out/summary.json").read_text())

    return run


@pytest.mark.parametrize("matched", [True, False])
def test_points_are_found_in_the_moving_images_own_frame(course, register, tmp_path, matched):
    course.add_cbct(error=(2, -1, 1.5), matched=matched)
    found, summary = register(course.folder / "ct", course.folder / "day_0")
    assert summary["start"] == ("REG" if matched else "rigid match")
    assert found[:, :3] == pytest.approx(POINTS + np.subtract([2, -1, 1.5], [7, -4, 5]), abs=0.25)
    assert (tmp_path / "out/points.csv").read_text().startswith("x,y,z,cxx,cxy,cxz,cyy,cyz,czz\n")
    assert scoring.deformed(*scoring.objects_in(tmp_path / "out", "REG"), POINTS) == pytest.approx(
        found[:, :3], abs=0.05
    )


def test_a_point_that_no_image_shows_is_less_certain(course, register):
    course.add_cbct()
    found, _ = register(course.folder / "ct", course.folder / "day_0", np.array([[0, 0, 0], [0, 0, 200]]))
    assert 0 < found[0, 3] < 1
    assert found[1, 3] == pytest.approx(2.5**2)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
def test_image_files_in_any_axis_order_give_points_and_a_field_that_itk_applies(register, tmp_path, suffix):
    def bulge(x, y, z):
        return 3 * np.exp(-(x**2 + y**2 + z**2) / 900)

    z, y, x = np.mgrid[-30:31:2, -46:47:2, -46:47:2]
    for name, values, order in (("fixed", limb(x + bulge(x, y, z), y, z), "RAS"), ("moving", limb(x, y, z), "PIL")):
        image = sitk.GetImageFromArray(values.astype(np.float32))
        image.SetOrigin([-46, -46, -30])
        image.SetSpacing([2, 2, 2])
        sitk.WriteImage(sitk.DICOMOrient(image, order), tmp_path / f"{name}{suffix}")
    found, _ = register(tmp_path / f"fixed{suffix}", tmp_path / f"moving{suffix}")
    assert found[:, :3] == pytest.approx(POINTS + np.outer(bulge(*POINTS.T), [1, 0, 0]), abs=0.4)
    field = sitk.DisplacementFieldTransform(sitk.ReadImage(tmp_path / "out/field.mha", sitk.sitkVectorFloat64))
    assert np.array([field.TransformPoint(point) for point in POINTS]) == pytest.approx(found[:, :3], abs=0.1)


@pytest.mark.parametrize("fault", ["uniform tissue", "an artefact"])
def test_a_point_is_less_certain_where_the_image_says_nothing(register, tmp_path, fault):
    z, y, x = np.mgrid[-40:41:2, -46:47:2, -46:47:2]
    noise, there = np.random.default_rng(0).normal(0, 1, x.shape), (z > 4) & (np.hypot(x, y) < 34)
    for name, sway in (("fixed", 1.5 * np.sin(z / 12)), ("moving", 0)):
        values = np.where(there & (fault == "uniform tissue"), 0, limb(x + sway, y, z))
        if name == "moving":
            values = values + noise * np.where(there & (fault == "an artefact"), 400, 30)
        image = sitk.GetImageFromArray(values.clip(-1000).astype(np.float32))
        image.SetOrigin([-46, -46, -40])
        image.SetSpacing([2, 2, 2])
        sitk.WriteImage(image, tmp_path / f"{name}.mha")
    found, _ = register(tmp_path / "fixed.mha", tmp_path / "moving.mha", np.array([[0, 0, -22], [0, 0, 22]]))
    clear, doubtful = np.sqrt(found[:, [3, 6, 8]].sum(1))
    assert doubtful > 1.5 * clear


def test_the_papers_squared_differences_and_laplace_draws_are_options(course, register):
    course.add_cbct(error=(2, -1, 1.5))
    options = "--similarity", "ssd", "--sampler", "laplace", "--mesh-mm", 20
    found, summary = register(course.folder / "ct", course.folder / "day_0", POINTS, *options)
    assert found[:, :3] == pytest.approx(POINTS + np.subtract([2, -1, 1.5], [7, -4, 5]), abs=0.6)
    assert (summary["mesh_mm"], summary["rhat"]) == (20, None)


def test_a_measured_4dct_is_registered_within_half_its_voxel_and_its_ellipsoids(register):
    popi = unpacked("popi")
    inhale, exhale = (scoring.table(popi / f"landmarks/{phase}.csv") for phase in (10, 60))
    found, summary = register(popi / "10", popi / "60", inhale)
    assert scoring.mean_distance(found[:, :3], exhale) < 2.5
    assert scoring.in_ellipsoids(found, exhale, 0.95) >= 0.85
    assert summary["min_jacobian"] > 0
    assert summary["doubts"] == []
