"""Spatial and Deformable Spatial Registration Storage."""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from pydicom import Dataset, uid
from torch import Tensor

from dicomnode.dicom.chains import Chain, Link, described
from dicomnode.dicom.encoding import parse
from dicomnode.dicom.header import Header
from dicomnode.dicom.series import Series
from dicomnode.dicom.values import floats, items, numbers, text
from dicomnode.dicom.writing import add_instance_references, code, decimals, item, new_object, reference
from dicomnode.errors import Refusal
from dicomnode.geometry.deformation import Deformation
from dicomnode.geometry.transforms import DisplacementField, RigidTransform

PointMap = Callable[[Tensor], Tensor]  # of (..., 3) points; NaN where it is undefined


def read_match(header: Header, from_frame: str, to_frame: str) -> RigidTransform:
    """Between two frames that a REG joins, whichever of them it calls the registered one."""
    # Each item maps its own frame to the REG's, whose item may be left out.
    matrices = {header.frame: np.eye(4)} | {e["frame"]: np.array(e["matrix"]) for e in header.detail["items"]}
    for matrix in (matrices[from_frame], matrices[to_frame]):
        rotation = matrix[:3, :3]
        if not (
            np.isfinite(matrix).all()
            and np.allclose(rotation @ rotation.T, np.eye(3), atol=2e-3)
            and np.linalg.det(rotation) > 0
            and np.allclose(matrix[3], [0, 0, 0, 1], atol=1e-6)
        ):
            raise Refusal(f"The matrix of {header.name} is missing or not rigid. Export a rigid registration.")
    return RigidTransform(np.linalg.inv(matrices[to_frame]) @ matrices[from_frame], from_frame, to_frame)


def read_rigid(chain: Chain) -> RigidTransform:
    return reduce(RigidTransform.then, (read_match(*link) for link in chain))


def only_one(chains: Sequence[Chain], remedy: str) -> Chain:
    """Refuses unless they are rigid and agree, to a tenth of a millimetre and a hundredth of a degree."""
    rigid = not any(link.header.detail["deformed"] for chain in chains for link in chain)
    for other in chains[1:]:
        apart = np.abs(read_rigid(other).matrix - read_rigid(chains[0]).matrix) if rigid else np.full((4, 4), np.inf)
        if apart[:3, 3].max() > 0.1 or apart[:3, :3].max() > 2e-4:
            raise Refusal(
                f"Two frames of reference are joined in different ways: by {described(chains[0])}, and by "
                f"{described(other)}. {remedy}"
            )
    return chains[0]


def read_chain(chain: Chain) -> PointMap:
    """Rigid or deformable, and each in either direction."""
    steps = [step for link in chain for step in _steps(link)]
    return lambda points: reduce(lambda moved, step: step(moved), steps, points)


def _steps(link: Link) -> list[PointMap]:
    if not link.header.detail["deformed"]:
        return [read_match(*link)]
    ends = (link.from_frame, True), (link.to_frame, False)
    return [read_deformation(link.header, frame, backward) for frame, backward in ends if frame != link.header.frame]


def read_deformation(header: Header, source_frame: str, backward: bool) -> PointMap:
    """From the REG's own frame to an item's, which is the opposite of a rigid REG. Or `backward`."""
    entries = items(parse(header.path), "DeformableRegistrationSequence")
    entries_of_it = [entry for entry in entries if text(entry, "SourceFrameOfReferenceUID") == source_frame]
    try:
        (entry,) = [e for e in entries_of_it if e.get("DeformableRegistrationGridSequence")] or entries_of_it
        found = _deformation(entry, header.frame, source_frame)
    except (AttributeError, TypeError, ValueError) as error:
        raise Refusal(
            f"{header.name} ({header.uid}) is not one whole deformation, with a grid, its vectors and matrices that "
            "can be inverted. Export it again."
        ) from error
    if not backward:
        return found
    return found.backward if isinstance(found, Deformation) else found.inverse()


def _deformation(entry: Dataset, registered: str, source: str) -> Deformation | RigidTransform:
    pre, post = (_matrix(entry, f"{when}DeformationMatrixRegistrationSequence") for when in ("Pre", "Post"))
    if not entry.get("DeformableRegistrationGridSequence"):
        return RigidTransform(post @ pre, registered, source)
    (grid,) = items(entry, "DeformableRegistrationGridSequence")
    row, column = numbers(grid, "ImageOrientationPatient").reshape(2, 3)
    placed, spacing = np.eye(4), np.array(grid.GridResolution, float).reshape(3)
    placed[:3] = np.column_stack([row, column, np.cross(row, column), numbers(grid, "ImagePositionPatient")])
    vectors = floats(grid, "VectorGridData").reshape(*grid.GridDimensions[::-1], 3)
    vectors = np.where(np.abs(vectors) < 1e4, vectors, np.nan).astype(np.float32)
    turned = np.allclose(placed[:3, :3].T @ placed[:3, :3], np.eye(3), atol=2e-3)
    if not (turned and np.isfinite(placed).all() and vectors.ndim == 4 and np.isfinite(vectors).all(-1).any()):
        raise ValueError("the grid cannot be placed, or has no vector")
    return Deformation.of(vectors, spacing, placed, pre, RigidTransform(post, registered, source))


def _matrix(entry: Dataset, keyword: str) -> np.ndarray:
    (step,) = [*items(entry, keyword)] or [matrix_item(np.eye(4))]
    matrix = numbers(step, "FrameOfReferenceTransformationMatrix").reshape(4, 4)
    if not (np.isfinite(matrix).all() and np.linalg.det(matrix) > 1e-3 and np.allclose(matrix[3], [0, 0, 0, 1])):
        raise ValueError("the matrix mirrors or flattens")
    return matrix


def matrix_item(matrix: np.ndarray) -> Dataset:
    return item(
        FrameOfReferenceTransformationMatrixType="RIGID",
        FrameOfReferenceTransformationMatrix=decimals(matrix),
    )


def write_deformable(
    field: DisplacementField,
    post: RigidTransform,
    registered: Series,
    source: Series,
    key: str,
    label: str,
    series_number: int,
) -> Dataset:
    """x_source = post(x + field(x)), for x in the registered frame (PS3.3 C.20.3.1.1)."""
    grid, like = field.grid, parse(registered.first.path, pixels=False)
    dataset = new_object(like, uid.DeformableSpatialRegistrationStorage, "REG", key, label, series_number)
    vectors = item(
        ImagePositionPatient=decimals(grid.low),
        ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
        GridDimensions=list(grid.shape[::-1]),
        GridResolution=grid.spacing.tolist(),
        VectorGridData=field.vectors.movedim(0, -1).cpu().numpy().astype("<f4").tobytes(),
    )
    registration = item(
        SourceFrameOfReferenceUID=source.frame,
        ReferencedImageSequence=[reference(image) for image in source.images],
        RegistrationTypeCodeSequence=[code("125024", "Image Content-based Alignment")],
        PreDeformationMatrixRegistrationSequence=[matrix_item(np.eye(4))],
        PostDeformationMatrixRegistrationSequence=[matrix_item(post.matrix)],
        DeformableRegistrationGridSequence=[vectors],
    )
    when = source.when or registered.when or "19000101000000"  # required, and a retry must give the same
    dataset.update(
        item(
            Laterality=None,
            ContentDate=when[:8],
            ContentTime=when[8:],
            ContentLabel="DEFORMABLE",
            ContentDescription=label[:64],
            ContentCreatorName=None,
            DeformableRegistrationSequence=[registration],
        )
    )
    add_instance_references(dataset, source.images)
    return dataset
