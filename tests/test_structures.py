import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dicomnode.geometry.grid import Grid
from dicomnode.geometry.polygons import Raster
from dicomnode.geometry.solids import Plane
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from tests.builders import circle, square

AXIS = np.arange(-20.0, 21)


def area(polygon):
    x, y = polygon.T
    return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2


def prism(polygons, heights, slices):
    return Structure("ROI", "a", tuple(Plane(z, polygons) for z in heights), np.array(slices, float))


@given(st.lists(st.floats(2, 15), min_size=5, max_size=30), st.floats(-3, 3), st.floats(-3, 3))
def test_coverage_adds_up_to_the_polygons_area(radii, x, y):
    star = circle(1, count=len(radii)) * np.array(radii)[:, None] + [x, y]
    assert Raster(AXIS, AXIS).coverage([star]).sum() == pytest.approx(area(star), abs=1.5)


@given(st.permutations([square(15), square(10)[::-1], square(4)]))
def test_a_hole_and_the_island_in_it_survive_any_order_and_direction(polygons):
    covered = Raster(AXIS, AXIS).coverage(polygons)
    assert covered.sum() == pytest.approx(900 - 400 + 64)
    assert covered[20, [20, 27, 33]] == pytest.approx([1, 0, 1])


def test_a_keyhole_is_a_hole():
    keyhole = np.r_[square(15), square(15)[:1], square(5)[:1], square(5)[::-1]]
    assert Raster(AXIS, AXIS).coverage([keyhole]).sum() == pytest.approx(900 - 100)


@pytest.mark.parametrize("sign", [1, -1])
def test_vertices_are_not_truncated(sign):
    covered = Raster(AXIS, AXIS).coverage([square(2, (sign * 3.9, 0))])
    assert covered.sum(0) @ AXIS / covered.sum() == pytest.approx(sign * 3.9)


def test_ten_round_trips_keep_a_square_with_a_hole():
    start = np.zeros((3, 32, 32), np.float32)
    start[1, 5:25, 5:25], start[1, 10:14, 12:16] = 1, 0
    grid = Grid.regular(0, 1, [32, 32, 3], "a")
    mask = Volume.from_numpy(start, grid)
    for _ in range(10):
        structure = Structure("ROI", "a").outlining(mask)
        mask = Volume((structure.mask(grid).values > 0.5).float(), grid)
    hole, outer = sorted(map(area, structure.planes[0].polygons))
    assert np.array_equal(mask.numpy(), start)
    assert outer - hole == pytest.approx(384, rel=0.01)


def test_one_voxel_gives_a_valid_contour():
    values = np.zeros((3, 5, 5), np.float32)
    values[1, 0, 2] = 1
    (plane,) = Structure("ROI", "a").outlining(Volume.from_numpy(values, Grid.regular(0, 1, [5, 5, 3], "a"))).planes
    assert len(plane.polygons[0]) >= 3
    assert plane.polygons[0].mean(0) == pytest.approx([2, 0])


def test_an_l_shape_is_neither_transposed_nor_flipped():
    grid = Grid.regular(0.5, [1, 2, 3], [64, 48, 2], "a")
    shape = np.array([[0, 0], [50, 0], [50, 10], [10, 10], [10, 80], [0, 80]], float)
    mask = prism((shape,), grid.z, grid.z).mask(grid)
    inside = mask.sample(torch.tensor([[45.0, 5, 1], [5, 75, 1], [60, 5, 1], [45, 75, 1]]))
    assert inside.tolist() == pytest.approx([1, 1, 0, 0])


def test_uneven_slices_keep_their_thickness_and_a_gap_stays_a_gap():
    structure = prism((square(5),), [0, 3, 12, 18], [0, 3, 6, 12, 18])
    assert [(bottom, top) for bottom, _, top in structure.runs()] == [(-1.5, 4.5), (9, 21)]
    inside = structure.solid.sample(torch.tensor([[0.0, 0, z] for z in (4, 7, 10, 20.5)]), -1.0) > 0
    assert inside.tolist() == [True, False, True, True]


def test_a_couch_drawn_slightly_off_the_slices_or_beyond_them_is_put_on_them():
    couch = prism((square(5),), [-3.02, 0.02, 2.98], [0, 3, 6])
    assert [plane.z for plane in couch.on_slices(couch.slices).planes] == [0, 3]


def test_propagation_moves_a_ring_by_less_than_a_voxel_and_keeps_its_hole():
    grid = Grid.regular([-30, -30, -15], [2, 2, 3], [31, 31, 11], "a")
    shift = DisplacementField(torch.tensor([0.7, -0.3, 3]).view(3, 1, 1, 1).expand(3, *grid.shape), grid, "a")
    moved = prism((circle(12), circle(5)), [-3, 0, 3], grid.z).propagated(shift, shift.scaled(-1), grid)
    assert [plane.z for plane in moved.planes] == [0, 3, 6]
    for polygon, radius in zip(sorted(moved.planes[1].polygons, key=area), (5, 12), strict=True):
        assert np.linalg.norm(polygon - [0.7, -0.3], axis=1) == pytest.approx(radius, abs=0.1)
