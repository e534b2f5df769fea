"""The solid between and beyond contours, against shapes whose volume and centre are known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dicomnode.dicom.rtstruct import read_structures
from dicomnode.dose.dvh import Region
from dicomnode.errors import Refusal
from dicomnode.geometry import polygons
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.volume import Volume
from tests import builders
from tests.builders import circle, prism, square

GRID = Grid.regular(-90, 10, 19, builders.FRAME)
SLICES = np.arange(-30.0, 31, 3)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("solids") / "rtstruct.dcm"

    def run(*rois, slices=SLICES, change=lambda dataset: None):
        dataset = builders.structure_set(path, [(str(number), contours) for number, contours in enumerate(rois)])
        change(dataset)
        dataset.save_as(path)
        return read_structures(*builders.collect(path).of_kind("RTSTRUCT"), slices)

    return run


def region(structure):
    return Region.of(structure, Volume(GRID.points()[..., 0] + 100, GRID))


def share(region, where):
    return float(region.weights_cc[where(*region.points.T)].sum()) / region.volume_cc


@given(st.floats(9, 25), st.floats(0, 3), st.floats(0.5, 1.5), st.floats(-0.8, 0.8))
def test_a_leaning_ellipsoid_has_its_volume_and_centre_wherever_the_slices_cut_it(read, height, offset, width, lean):
    cuts = [(z, height**2 - (z - offset) ** 2) for z in SLICES]
    rings = [prism(circle(np.sqrt(r2), count=200) * [width, 1] + [lean * z, 0], [z])[0] for z, r2 in cuts if r2 > 0.01]
    found = region(*read(rings))
    # At each pole a cap of up to half a slice may be lost, since no contour shows it.
    assert -2 * np.pi * height * 1.5**2 * width / 1000 < found.volume_cc - 4 / 3 * np.pi * height**3 * width / 1000 < 0
    assert found.weights_cc @ found.points.double() / found.volume_cc == pytest.approx(
        [lean * offset, 0, offset], abs=0.17
    )


def test_a_step_in_a_prism_and_a_gap_have_the_volume_of_their_slabs(read):
    (found,) = read(prism(square(10), [0, 3, 6]) + prism(square(5), [9, 12]) + prism(square(5), [18]))
    assert found.volume_cc == pytest.approx(3.6 + 0.6 + 0.3)
    assert share(region(found), lambda x, y, z: (z > 13.51) & (z < 16.49)) == 0


def test_pieces_on_neighbouring_slices_that_lie_apart_are_not_bridged_and_keep_their_caps(read):
    long, short = prism(square(6), SLICES[5:15]), prism(square(3, (30, 0)), [0, 3])
    found = region(*read(long + short + prism(square(6, (-40, 0)), [15])))
    assert found.volume_cc == pytest.approx(4.32 + 0.216 + 0.432)
    assert share(found, lambda x, y, z: (x.abs() > 6.3) & (x > -33.7) & (x < 26.7)) == 0
    assert share(found, lambda x, y, z: x > 20) * found.volume_cc == pytest.approx(0.216, rel=0.02)
    assert share(found, lambda x, y, z: x < -20) * found.volume_cc == pytest.approx(0.432, rel=0.02)


def test_seeds_far_apart_and_a_thin_wall_are_sampled_finely(read):
    seeds = prism(circle(0.5, (-70, -70)), [-27]) + prism(circle(1, (70, 70)), [27])
    wall = prism(circle(60, count=400), SLICES) + prism(circle(59.4, count=400), SLICES)
    seeds, wall = map(region, read(seeds, wall))
    assert share(seeds, lambda x, y, z: x < 0) == pytest.approx(0.2, abs=0.02)
    assert wall.volume_cc == pytest.approx(np.pi * (60**2 - 59.4**2) * 63 / 1000, rel=1e-3)
    assert share(wall, lambda x, y, z: x > 30) == pytest.approx(1 / 3, abs=0.01)


@pytest.mark.parametrize("slices", [SLICES, None])
def test_an_roi_drawn_between_the_slices_has_its_own_caps_and_opens_no_gaps_in_others(read, slices):
    fine = prism(square(5), np.arange(0, 12.1, 0.5))
    found = read(prism(square(20), SLICES), prism(square(10), SLICES[8:16]), fine, slices=slices)
    assert [structure.volume_cc for structure in found] == pytest.approx([100.8, 9.6, 1.25])


def test_a_contour_that_is_there_twice_counts_once_wherever_it_starts(read):
    (found,) = read(prism(square(5), [0]) + prism(np.roll(square(5), 1, axis=0)[::-1], [0]))
    assert found.volume_cc == pytest.approx(0.3)


def test_the_contours_of_one_roi_may_come_in_several_items(read):
    def join(dataset):
        dataset.ROIContourSequence[1].ReferencedROINumber = "011"

    assert read(prism(square(5), [0]), prism(square(5), [3]), change=join)[0].volume_cc == pytest.approx(0.6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: setattr(d.StructureSetROISequence[1], "ROINumber", 11), "a number of their own"),
        (
            lambda d: setattr(d.ROIContourSequence[0].ContourSequence[0], "NumberOfContourPoints", 9),
            "4 of its 9 points",
        ),
        (lambda d: delattr(d.ROIContourSequence[0].ContourSequence[0], "ContourGeometricType"), "whether it is closed"),
    ],
)
def test_contours_that_could_be_misread_are_refused(read, change, cause):
    with pytest.raises(Refusal, match=cause):
        read(prism(square(5), [0]), prism(square(5), [3]), change=change)


def test_the_area_of_a_plane_counts_dense_and_coarse_pieces_and_crossing_edges():
    for count in (90, 1200, 12_000):
        pieces = [circle(20, count=count), square(10, (50, 40)), square(10, (-50, -60))]
        assert polygons.area(pieces) == pytest.approx(np.pi * 400 + 800, rel=2e-3)
    assert polygons.area([np.array([[0.0, 0], [20, 20], [0, 20], [20, 0]])]) == pytest.approx(200, rel=2e-3)


@pytest.mark.parametrize("centre", [0, 60])
def test_a_hole_or_a_notch_that_ends_leaves_the_skin_where_it_is(read, centre):
    notched = np.array([[-80, -80], [80, -80], [80, -20], [40, -20], [40, 20], [80, 20], [80, 80], [-80, 80]])
    cut = prism(notched, [0, 3]) if centre else prism(square(80), [0, 3]) + prism(square(20), [0, 3])
    found = region(*read(cut + prism(square(80), [6, 9])))
    assert found.volume_cc == pytest.approx(307.2 - 9.6)
    assert share(found, lambda x, y, z: x < -79) * found.volume_cc == pytest.approx(1.92, rel=0.06)
    assert float(found.points[:, :2].abs().max()) < 80.1
    if not centre:
        assert share(found, lambda x, y, z: (x.abs() < 19.5) & (y.abs() < 19.5) & (z < 4.49)) == 0


def test_sparse_rois_do_not_set_the_slices_and_rounding_does_not_split_one(read):
    sparse = prism(square(40), [-60, 0, 60])
    ring = prism(square(10), SLICES[5:15]) + prism(square(5), SLICES[5:15] + 0.06)
    _, _, ring, clip = read(sparse, sparse, ring, prism(square(2), [0]), slices=None)
    assert (ring.volume_cc, clip.volume_cc) == pytest.approx((9, 0.048))


def test_without_the_ct_a_change_of_spacing_is_no_gap(read):
    (found,) = read(prism(square(10), [0, 2.5, 5, 7.5, 11.25, 16.25, 21.25]), slices=None)
    assert found.volume_cc == pytest.approx(10)


@pytest.mark.parametrize("kind", ["CLOSED_PLANAR", "CLOSEDPLANAR_XOR"])
def test_a_ring_with_an_island_is_read_as_either_type(read, kind):
    def retype(dataset):
        for contour in dataset.ROIContourSequence[0].ContourSequence:
            contour.ContourGeometricType = kind

    (found,) = read([contour for half in (6, 2, 10) for contour in prism(square(half), [0, 3])], change=retype)
    assert found.volume_cc == pytest.approx((400 - 144 + 16) * 0.006)
