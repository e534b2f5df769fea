import json

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy.spatial.transform import Rotation

from dicomnode.geometry.grid import Grid
from dicomnode.registration.cholesky import Cholesky
from dicomnode.registration.elasticity import ElasticPrior
from dicomnode.registration.mesh import Mesh
from tests import scoring
from tests.builders import limb
from tests.real_data import unpacked

MESH = Mesh(Grid.regular(0, 10, [3, 5, 4], "a"), torch.device("cpu"))
NODES = MESH.nodes.points().view(-1, 3)
PRIOR = ElasticPrior(MESH, torch.full((len(MESH.cells),), 0.02), 0.3, 1e-4)
POINTS = np.array([[0, 0, 0], [15, -10, 6], [-12, 14, -9]], float)


def noise(size_mm):
    return size_mm * torch.randn(NODES.shape, generator=torch.Generator().manual_seed(0))


def test_a_stretch_has_the_st_venant_kirchhoff_energy_and_a_rotation_none():
    untethered = ElasticPrior(MESH, PRIOR.shear_per_mm3, 0.3, 0.0)
    green, mu, lame, volume = (1.2**2 - 1) / 2, 0.02, 0.03, 20 * 40 * 30
    assert untethered.energy(NODES * torch.tensor([0.2, 0, 0])) == pytest.approx((mu + lame / 2) * green**2 * volume)
    turned = NODES @ torch.tensor(Rotation.from_rotvec([0.3, 0.5, -0.2]).as_matrix()).float()
    assert untethered.energy(turned - NODES) == pytest.approx(0, abs=1e-6)


def test_a_folded_mesh_has_infinite_energy_and_steps_are_shortened_before_it():
    assert PRIOR.energy(noise(8)) == np.inf
    assert PRIOR.energy(MESH.without_folds(noise(0), noise(8))) < np.inf


def test_the_gradient_is_that_of_the_energy():
    at, direction = noise(1), noise(1).flip(0)
    numeric = (PRIOR.energy(at + 0.01 * direction) - PRIOR.energy(at - 0.01 * direction)) / 0.02
    assert float((PRIOR.gradient(at) * direction).sum()) == pytest.approx(numeric, rel=1e-2)


def test_laplace_draws_have_the_covariance_of_a_known_posterior():
    dense = torch.autograd.functional.jacobian(PRIOR.gradient, noise(0)).view(NODES.numel(), -1).double()
    factor = Cholesky(MESH, PRIOR.hessian(noise(0)), PRIOR.tether)
    assert torch.allclose(
        factor.solve(noise(1)).flatten().double(), dense.inverse() @ noise(1).flatten().double(), atol=1e-3
    )
    drawn = factor.draw(20_000, torch.Generator().manual_seed(0)).flatten(1).double()
    assert (drawn.T.cov() - dense.inverse()).abs().max() < 0.06 * dense.inverse().max()


@pytest.fixture
def register(cli, tmp_path):
    def run(fixed, moving, points=POINTS):
        np.savetxt(tmp_path / "points.csv", points, delimiter=",", header="x,y,z", comments="")
        outcome = cli("register", fixed, moving, "--points", tmp_path / "points.csv", "--out", tmp_path / "out")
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
    assert found[1, 3] == pytest.approx(9)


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


def test_a_measured_4dct_is_registered_within_half_its_voxel(register):
    popi = unpacked("popi")
    inhale, exhale = (scoring.table(popi / f"landmarks/{phase}.csv") for phase in (10, 60))
    found, summary = register(popi / "10", popi / "60", inhale)
    assert scoring.mean_distance(found[:, :3], exhale) < 2.5
    assert summary["min_jacobian"] > 0
