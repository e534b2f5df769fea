import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis import strategies as st

from dicomnode.geometry.grid import Grid
from dicomnode.geometry.transforms import DisplacementField, RigidTransform
from dicomnode.geometry.volume import Volume

GRID = Grid.regular([-30, -24, -20], [2, 3, 2.5], [31, 17, 17], "a")
axes = st.lists(st.floats(0.5, 6), min_size=2, max_size=8).map(lambda steps: np.cumsum([-7, *steps]))
uneven_grids = st.builds(Grid, axes, axes, axes, st.just("a"))
seeds = st.integers(0, 2**16)


def ramp(points):
    return points @ torch.tensor([1.0, -2.0, 0.5]) + 3


def wavy(seed, grid=GRID):
    phases = torch.tensor(np.random.default_rng(seed).uniform(0, 7, 3)).float()
    vectors = 3 * torch.sin(grid.points().roll(1, -1) / 12 + phases)
    return DisplacementField(vectors.movedim(-1, 0), grid, "a")


def as_itk(values, grid):
    image = sitk.GetImageFromArray(values, isVector=values.ndim == 4)
    image.SetOrigin(grid.low.tolist())
    image.SetSpacing(grid.spacing.tolist())
    return image


@given(uneven_grids, seeds)
def test_interpolation_is_exact_for_a_linear_image_on_any_uneven_grid(grid, seed):
    points = torch.tensor(np.random.default_rng(seed).uniform(grid.low, grid.high, (21, 3))).float()
    volume = Volume(ramp(grid.points()), grid)
    assert torch.allclose(volume.sample(points), ramp(points), atol=1e-2)
    inner = Grid.regular(grid.low, (grid.high - grid.low) / 4, 5, "a")
    assert torch.allclose(volume.resampled_to(inner).values, ramp(inner.points()), atol=1e-3)


def test_beyond_the_outermost_voxels_a_value_can_be_unknown():
    found = Volume(torch.ones(GRID.shape), GRID).sample(torch.tensor([[30.9, 0, 0], [31.1, 0, 0]]), torch.nan)
    assert found[0] == 1
    assert found[1].isnan()


def test_warping_agrees_with_simpleitk():
    values, field = np.random.default_rng(0).normal(size=GRID.shape).astype(np.float32), wavy(0)
    transform = sitk.DisplacementFieldTransform(as_itk(field.vectors.movedim(0, -1).double().numpy(), GRID))
    theirs = sitk.GetArrayFromImage(sitk.Resample(as_itk(values, GRID), transform))
    ours = field.pull(Volume.from_numpy(values, GRID), GRID).numpy()
    assert np.allclose(ours[2:-2, 2:-2, 2:-2], theirs[2:-2, 2:-2, 2:-2], atol=1e-3)


@given(seeds)
def test_a_field_after_its_inverse_is_the_identity(seed):
    field = wavy(seed)
    assert field.inverse(GRID).then(field).vectors.abs().max() < 0.02


def test_composition_applies_the_first_map_first():
    shift = DisplacementField(torch.tensor([5.0, 0, 0]).view(3, 1, 1, 1).expand(3, *GRID.shape), GRID, "b")
    quarter_turn = np.array([[0.0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    both = shift.then(RigidTransform(quarter_turn, "b", "c"))
    assert both.to_frame == "c"
    assert torch.allclose(both(torch.tensor([1.0, 2, 3])), torch.tensor([-2.0, 6, 3]), atol=1e-4)


@given(uneven_grids, seeds)
def test_the_jacobian_of_an_affine_map_is_its_determinant(grid, seed):
    matrix = torch.eye(3) + torch.tensor(np.random.default_rng(seed).normal(0, 0.3, (3, 3))).float()
    field = DisplacementField.from_positions(grid.points() @ matrix.T, grid, "a")
    assert torch.allclose(field.jacobian().values, matrix.det(), atol=1e-3)


def test_vectors_stay_millimetres_on_another_grid():
    field, point = wavy(1), torch.tensor([4.0, -3, 2.5])
    finer = field.resampled_to(Grid.covering(GRID.low, GRID.high, 0.5, "a"))
    assert torch.allclose(finer(point), field(point), atol=1e-3)


def test_frames_of_reference_are_never_mixed():
    elsewhere = Grid.regular(0, 1, 4, "b")
    with pytest.raises(ValueError, match="frame of reference"):
        wavy(0).pull(Volume(torch.zeros(4, 4, 4), elsewhere), GRID)
    with pytest.raises(ValueError, match="frame of reference"):
        wavy(0).resampled_to(elsewhere)
    with pytest.raises(ValueError, match="frame of reference"):
        wavy(0).then(RigidTransform.identity("b", "a"))
