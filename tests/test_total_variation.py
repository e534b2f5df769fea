import json

import numpy as np
import pytest
import torch
from scipy import ndimage

from dicomnode.geometry.grid import Grid
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.registration.lbfgs import minimise
from dicomnode.registration.total_variation import Level, register_tv, unfolded
from dicomnode.registration.warping import coefficients, warp, warp_in_torch
from tests import builders, scoring
from tests.real_data import unpacked
from tests.test_synthesis import thorax_hu

GRID = Grid.regular(-40, 2.5, 33, "a")


def texture(points, seed):
    waves = torch.randn(24, 4, generator=torch.Generator().manual_seed(seed))
    return torch.sin(points @ waves[:, :3].T * 0.25 + 7 * waves[:, 3]).sum(-1) / 12**0.5


def tube(slid_mm):
    """A lung of 24 mm radius, moved along z inside a still wall."""
    points = GRID.points()
    lung = -780 + 70 * texture(points - torch.tensor([0, 0, slid_mm]), 0)
    return Volume(lung.lerp(60 + 70 * texture(points, 1), (points[..., :2].norm(dim=-1) / 2 - 11.5).clamp(0, 1)), GRID)


def test_the_compiled_warp_and_its_torch_twin_give_scipys_spline():
    torch.manual_seed(0)
    image, shifts = torch.randn(7, 8, 9), 1.5 * torch.randn(3, 7, 8, 9)
    knots = coefficients(image)
    (values, slopes), twin = warp(knots, shifts), warp_in_torch(knots, shifts)
    at = (np.indices(image.shape) + shifts.flip(0).numpy()).clip(0, np.reshape(image.shape, (3, 1, 1, 1)) - 1) + 1
    assert values.numpy() == pytest.approx(ndimage.map_coordinates(knots, at, order=2, prefilter=False), abs=1e-4)
    assert torch.allclose(values, twin[0], atol=1e-4) and torch.allclose(slopes, twin[1], atol=1e-4)
    assert torch.allclose(warp(knots, 0 * shifts)[0], image, atol=1e-3)


def test_the_written_out_gradient_is_the_costs_slope():
    torch.manual_seed(0)
    level = Level(*(Volume(tube(mm).values / 10 + 40, GRID) for mm in (0, 2)), GRID, None, 0.25)
    at = torch.randn(3, *level.nodes.shape)
    gradient = level.cost(at)[1]
    step = 0.1 * gradient / gradient.abs().max()
    assert (level.cost(at + step)[0] - level.cost(at - step)[0]) / 2 == pytest.approx(
        float((gradient * step).sum()), rel=0.01
    )


def test_lbfgs_finds_the_bottom_of_a_narrow_valley():
    stiffness, bottom = torch.logspace(0, 3, 50), torch.linspace(-5, 5, 50)
    found = minimise(lambda x: (float(stiffness @ (x - bottom) ** 2), 2 * stiffness * (x - bottom)), 0 * bottom, 300, 1)
    assert torch.allclose(found, bottom, atol=0.02)


def test_a_lung_slides_along_a_wall_that_stays():
    field = register_tv(tube(0), tube(-7), GRID, GRID.spacing, steps=40)
    inside, outside = (field(point) - point for point in torch.tensor([[18.0, 0, 5], [30.0, 0, 5]]))
    assert inside.tolist() == pytest.approx([0, 0, -7], abs=0.7)
    assert outside.norm() < 0.7


def test_an_image_registered_to_itself_stays():
    assert register_tv(tube(0), tube(0), GRID, GRID.spacing, steps=20).vectors.abs().max() < 0.05


def test_a_fold_is_smoothed_away_and_the_rest_is_left_alone():
    vectors = torch.full((3, *GRID.shape), 2.0)
    vectors[2, 8, 8, 8] = 15
    assert DisplacementField(vectors, GRID, "a").jacobian().values.min() < 0
    field = unfolded(DisplacementField(vectors, GRID, "a"))
    assert field.jacobian().values.min() > 0
    assert field.vectors[:, 16:].equal(vectors[:, 16:])


def test_a_structure_follows_the_field_and_the_points_have_no_covariance(cli, tmp_path):
    heights, shape = range(-60, 41, 4), ("HFS", (30, 50), (4, 4))
    slices = builders.ct(tmp_path / "fixed", thorax_hu, heights, *shape)
    box = builders.prism(builders.square(10, (-62, 22)), range(-24, -7, 4))
    builders.structure_set(tmp_path / "fixed/rtstruct.dcm", [("Box", box)], slices)
    builders.ct(tmp_path / "moving", lambda x, y, z: thorax_hu(x - 5, y, z + 4), heights, *shape)
    (tmp_path / "points.csv").write_text("x,y,z\n-62,22,-15\n")
    options = "--method", "tv", "--points", tmp_path / "points.csv", "--out", tmp_path / "out"
    assert cli("register", tmp_path / "fixed", tmp_path / "moving", *options).status == 0
    assert scoring.table(tmp_path / "out/points.csv") == pytest.approx(np.array([[-57, 22, -19]]), abs=0.5)
    (moved,) = scoring.objects_in(tmp_path / "out/dicom", "RTSTRUCT")
    corners = np.concatenate([c.ContourData for c in moved.ROIContourSequence[0].ContourSequence]).reshape(-1, 3)
    assert (corners.min(0) + corners.max(0)) / 2 == pytest.approx([-57, 22, -20], abs=1)
    assert "Total-variation" in (tmp_path / "out/report.html").read_text()


def test_popis_landmarks_are_found_better_than_by_elastix(cli, tmp_path):
    popi = unpacked("popi")
    options = "--method", "tv", "--points", popi / "landmarks/10.csv", "--out", tmp_path / "out"
    assert cli("register", popi / "10", popi / "60", *options).status == 0
    found, true = (scoring.table(path) for path in (tmp_path / "out/points.csv", popi / "landmarks/60.csv"))
    assert scoring.mean_distance(found, true) < 1.78
    assert json.loads((tmp_path / "out/summary.json").read_text())["min_jacobian"] > 0
