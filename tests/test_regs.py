"""Rigid REGs in either direction and in chains, and other systems' deformable ones."""

import numpy as np
import pydicom
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid
from scipy.spatial.transform import Rotation

from dicomnode.dicom.reg import read_match, read_rigid
from dicomnode.errors import Refusal
from dicomnode.geometry.deformation import Deformation
from dicomnode.geometry.transforms import RigidTransform
from dicomnode.pipelines.cases import only_case
from dicomnode.pipelines.settings import Settings
from tests import builders
from tests.builders import FRAME, collect, item
from tests.real_data import unpacked

OTHER, THIRD = "1.2.3.8", "1.2.3.9"
AXIAL, CORONAL = (1, 0, 0, 0, 1, 0), (1, 0, 0, 0, 0, 1)


def rigid(shift=(0, 0, 0), degrees=(0, 0, 0)):
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = Rotation.from_rotvec(degrees, degrees=True).as_matrix(), shift
    return matrix


def moved(matrix, points):
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def as_item(matrix):
    return [item(FrameOfReferenceTransformationMatrix=matrix.round(9).ravel().tolist())]


def rigid_reg(path, source, registered, matrix, images=(), label="FUSION"):
    entries = [
        item(FrameOfReferenceUID=frame, MatrixRegistrationSequence=[item(MatrixSequence=as_item(own))])
        for frame, own in ((registered, np.eye(4)), (source, matrix))
    ]
    entries[1].ReferencedImageSequence = list(map(builders.reference, images))
    own = {"FrameOfReferenceUID": registered, "RegistrationSequence": entries, "ContentLabel": label}
    return builders.save(path, uid.SpatialRegistrationStorage, "REG", own | {"ContentDate": "20260302"})


def deformable_reg(path, registered, source, field, orientation=AXIAL, pre=None, post=None, **more):
    """`field` gives the vectors at (..., 3) positions. The grid is centred on the origin."""
    row, column = np.reshape(orientation, (2, 3))
    size, spacing = np.array([25, 21, 19]), np.array([4.0, 5.0, 6.0])
    index = np.stack(np.meshgrid(*map(np.arange, size[::-1]), indexing="ij")[::-1], axis=-1)
    positions = (index - (size - 1) / 2) * spacing @ [row, column, np.cross(row, column)]
    grid = item(ImagePositionPatient=positions[0, 0, 0].tolist(), ImageOrientationPatient=list(orientation))
    grid.update({"GridDimensions": size.tolist(), "GridResolution": spacing.tolist()})
    grid.VectorGridData = field(positions).astype("<f4").tobytes()
    entry = item(SourceFrameOfReferenceUID=source, DeformableRegistrationGridSequence=[grid])
    for when, matrix in (("Pre", pre), ("Post", post)):
        entry.update({} if matrix is None else {f"{when}DeformationMatrixRegistrationSequence": as_item(matrix)})
    own = {"FrameOfReferenceUID": registered, "ContentLabel": "THEIRS"}
    own["DeformableRegistrationSequence"] = [item(SourceFrameOfReferenceUID=registered), entry]
    return builders.save(path, more.pop("sop_class", uid.DeformableSpatialRegistrationStorage), "REG", own | more)


def tilted(x, y, z):
    return 60 + 0.5 * x + 0.3 * y - 0.2 * z


CENTRE = np.array([5.0, -8.0, 3.0])
SHEAR = np.array([[0.1, 0.05, 0], [0, -0.08, 0.1], [0.06, 0, 0.04]])


def linear(positions):
    return positions @ SHEAR.T + [2, -1, 3]


@pytest.fixture
def cube(cli, tmp_path):
    """A cube in one frame and a dose in another. Through an affine map, its mean is the dose at its centre's image."""
    builders.structure_set(tmp_path / "rs.dcm", [("Cube", builders.prism(builders.square(6, CENTRE[:2]), [0, 3, 6]))])
    builders.dose(tmp_path / "rd.dcm", tilted, np.arange(-42, 43, 6), FrameOfReferenceUID=OTHER)
    return lambda *options: cli("dvh", tmp_path, "--json", *options)


def mean_of(outcome):
    return pytest.approx(outcome.json["structures"]["Cube"]["metrics"]["Dmean"], abs=0.02)


@pytest.mark.parametrize("reversed_", [(False, False), (True, False), (False, True)])
def test_a_dose_is_reached_through_rigid_regs_in_any_direction(cube, tmp_path, reversed_):
    first, second = rigid((4, 0, -3), (0, 0, 40)), rigid((-2, 6, 1), (25, 0, 0))
    for k, (start, end, matrix) in enumerate(((FRAME, THIRD, first), (THIRD, OTHER, second))):
        assert "a REG" in cube().refusal
        rigid_reg(
            tmp_path / f"{k}.dcm", *((end, start, np.linalg.inv(matrix)) if reversed_[k] else (start, end, matrix))
        )
    assert mean_of(cube()) == tilted(*moved(second @ first, CENTRE))


@pytest.mark.parametrize("orientation", [AXIAL, CORONAL, (0.6, 0.8, 0, -0.8, 0.6, 0)])
@pytest.mark.parametrize("sop_class", [uid.DeformableSpatialRegistrationStorage, uid.SpatialRegistrationStorage])
def test_a_deformable_reg_maps_its_own_frame_to_the_source(cube, tmp_path, orientation, sop_class):
    pre, post = rigid((3, 1, 0), (0, 0, 30)), rigid((0, -4, 2), (0, 20, 0))
    deformable_reg(tmp_path / "reg.dcm", FRAME, OTHER, linear, orientation, pre, post, sop_class=sop_class)
    assert mean_of(cube()) == tilted(*moved(post, moved(pre, CENTRE) + linear(CENTRE)))


def test_a_deformable_reg_is_inverted_where_the_structures_are_its_source(cube, tmp_path):
    deformable_reg(tmp_path / "reg.dcm", OTHER, FRAME, linear, CORONAL)
    assert mean_of(cube()) == tilted(*np.linalg.solve(np.eye(3) + SHEAR, CENTRE - [2, -1, 3]))


def test_a_peak_at_a_node_is_found_through_a_reg(cube, tmp_path):
    spike = lambda x, y, z: 20 + 40.0 * ((x == 9) & (y == -7.5) & (z == 0))  # noqa: E731
    builders.dose(tmp_path / "rd.dcm", spike, np.arange(-42, 43, 6), FrameOfReferenceUID=OTHER)
    rigid_reg(tmp_path / "reg.dcm", FRAME, OTHER, rigid((4, 0, -3)))
    assert cube().json["structures"]["Cube"]["metrics"]["Dmax"] == pytest.approx(60, abs=0.01)


def test_where_a_deformation_is_undefined_the_dose_is_unknown(cube, tmp_path):
    deformable_reg(tmp_path / "reg.dcm", FRAME, OTHER, lambda at: np.where(at[..., :1] > 1, np.nan, 0 * at))
    assert cube().json["structures"]["Cube"]["coverage"] == pytest.approx(0.25, abs=0.01)
    assert mean_of(cube()) == tilted(0.5, -8, 3)


def test_among_several_regs_a_deformable_one_wins_and_otherwise_the_user_chooses(cube, tmp_path):
    rigid_reg(tmp_path / "first.dcm", FRAME, OTHER, rigid((4, 0, 0)), label="ONLINE")
    rigid_reg(tmp_path / "second.dcm", FRAME, OTHER, rigid((6, 0, 0)), label="OFFLINE")
    assert "Choose with --registration" in cube().refusal
    deformable_reg(tmp_path / "reg.dcm", FRAME, OTHER, linear)
    assert mean_of(cube()) == tilted(*CENTRE + linear(CENTRE))
    assert mean_of(cube("--registration", "offline")) == tilted(11, -8, 3)


def test_a_reg_without_its_matrix_is_not_the_identity(cube, tmp_path):
    registration = rigid_reg(tmp_path / "reg.dcm", FRAME, OTHER, np.eye(4))
    del registration.RegistrationSequence[1].MatrixRegistrationSequence
    registration.save_as(tmp_path / "reg.dcm")
    assert "is missing or not rigid" in cube().refusal


def test_a_deformable_reg_that_is_cut_short_or_another_patients_is_refused(cube, tmp_path):
    deformable_reg(tmp_path / "reg.dcm", FRAME, OTHER, lambda at: linear(at)[1:])
    assert "not one whole deformation" in cube().refusal
    deformable_reg(tmp_path / "reg.dcm", FRAME, OTHER, linear, PatientID="another")
    assert "another patient" in cube().refusal


@pytest.mark.parametrize("name", ["reg_aria", "reg_console"])
def test_varians_regs_are_read_by_their_frames_in_either_direction(name):
    path = unpacked("vendors") / f"varian_igrt/{name}.dcm"
    file, (header,) = pydicom.dcmread(path), collect(path).of_kind("REG")
    (source,) = (entry for entry in file.RegistrationSequence if entry.FrameOfReferenceUID != file.FrameOfReferenceUID)
    stored = source.MatrixRegistrationSequence[0].MatrixSequence[0].FrameOfReferenceTransformationMatrix
    frames, matrix = (source.FrameOfReferenceUID, file.FrameOfReferenceUID), np.array(stored, float).reshape(4, 4)
    assert read_match(header, *frames).matrix == pytest.approx(matrix, abs=1e-6)
    assert read_match(header, *frames[::-1]).matrix @ matrix == pytest.approx(np.eye(4), abs=1e-6)


@given(st.integers(0, 1000))
def test_a_deformation_and_its_inverse_return_every_point(seed):
    rng = np.random.default_rng(seed)
    placed, pre, post = (rigid(rng.normal(0, 50, 3), rng.normal(0, 60, 3)) for _ in range(3))
    vectors, spacing = rng.normal(0, 0.8, (6, 7, 8, 3)).astype(np.float32), rng.uniform(8, 12, 3)
    deformation = Deformation.of(vectors, spacing, placed, pre, RigidTransform(post, "a", "b"))
    points = torch.tensor(moved(placed, rng.uniform(0, 40, (50, 3)))).float()
    assert deformation.backward(deformation(points)) == pytest.approx(points, abs=0.05)


@pytest.fixture
def chained(course):
    """A CBCT that was matched to a third frame, which is fused with the planning CT."""
    cbct, onward = course.add_cbct(matched=False), rigid((20, -30, 5), (0, 0, 90))
    match = np.linalg.inv(onward) @ rigid((7, -4, 5))
    rigid_reg(course.folder / "match.dcm", cbct[0].FrameOfReferenceUID, THIRD, match, cbct, "ONLINEMATCH")
    rigid_reg(course.folder / "fusion.dcm", FRAME, THIRD, np.linalg.inv(onward), course.ct)
    return lambda: only_case(collect(course.folder), "accumulate", Settings()).course


def test_a_couch_match_is_followed_through_a_chain_of_frames(chained):
    (image,) = chained().images
    assert read_rigid(image.chain).matrix == pytest.approx(rigid((7, -4, 5)))
    assert "It was placed by REG 'ONLINEMATCH'" in " ".join(chained().notes)


def test_a_chain_that_is_in_doubt_is_refused(chained, course):
    rigid_reg(course.folder / "again.dcm", FRAME, THIRD, rigid((1, 2, 3)), course.ct)
    with pytest.raises(Refusal, match="joined in different ways"):
        chained()
    (course.folder / "again.dcm").unlink()
    course.add_plan(builders.ct(course.folder / "old", builders.limb, [0, 3], FrameOfReferenceUID=THIRD), 20)
    with pytest.raises(Refusal, match="matched to the CT of another plan"):
        chained()


def test_a_cbct_that_is_missing_at_the_start_of_a_chain_is_noticed(chained, course):
    lost = course.add_cbct(1, matched=False)
    rigid_reg(course.folder / "lost.dcm", lost[0].FrameOfReferenceUID, THIRD, np.eye(4), lost, "ONLINEMATCH")
    for path in (course.folder / "day_1/cbct").iterdir():
        path.unlink()
    with pytest.raises(Refusal, match="lists is missing"):
        chained()


def test_the_course_is_compared_with_another_systems_registration_and_ours_reads_back(accumulate, course, tmp_path):
    """The tissue lay 2 mm to the left, in a dose that rises by 0.5 Gy a mm. Their REG, in reverse, says 6 mm."""
    frame = course.add_cbct(error=(2, 0, 0))[0].FrameOfReferenceUID
    deformable_reg(course.folder / "theirs.dcm", frame, FRAME, lambda at: 0 * at - [6, 0, 0], post=rigid((7, -4, 5)))
    options = "--delivered", 30, "--samples", 16, "--sampler", "laplace", "--metric", "V60Gy"
    found = accumulate(*options)
    mean, hot = (found["structures"]["Cube"]["metrics"][name] for name in ("Dmean", "V60Gy"))
    assert (mean["delivered"], mean["other_registration"]) == pytest.approx((61, 63), abs=0.15)
    assert (hot["planned"], hot["delivered"], hot["other_registration"]) == pytest.approx((50, 60, 80), abs=1.5)
    # A shift of 1 mm is 0.5 Gy and a twentieth of the cube.
    assert hot["high"] - hot["low"] == pytest.approx(10 * (mean["high"] - mean["low"]), rel=0.25)
    assert found["cbcts"][0]["other_registration"]["mean_distance_mm"] == pytest.approx(4, abs=0.5)

    (ours,) = (tmp_path / "out/dicom/REG_5000").iterdir()
    pydicom.dcmread(ours).save_as(course.folder / "theirs.dcm")
    assert accumulate(*options, out="again")["cbcts"][0]["other_registration"]["p95_distance_mm"] < 0.01
    doses = [[path.name for path in (tmp_path / out / "dicom/RTDOSE_5003").iterdir()] for out in ("out", "again")]
    assert doses[0] == doses[1]
