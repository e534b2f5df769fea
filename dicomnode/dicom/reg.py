"""Spatial and Deformable Spatial Registration Storage."""

import numpy as np
from pydicom import Dataset, uid

from dicomnode.dicom.header import Header, parse
from dicomnode.dicom.series import Series
from dicomnode.dicom.writing import add_instance_references, code, decimals, item, new_object, reference
from dicomnode.errors import Refusal
from dicomnode.geometry.transforms import DisplacementField, RigidTransform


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
            raise Refusal(f"The matrix of {header.name} is not rigid, so it is no couch match. Export it again.")
    return RigidTransform(np.linalg.inv(matrices[to_frame]) @ matrices[from_frame], from_frame, to_frame)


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
    grid, like = field.grid, parse(registered.first.path)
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
