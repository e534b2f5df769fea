"""The phantom as the DICOM files that a clinic would send."""

import datetime
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from pydicom import Dataset, uid
from scipy.spatial.transform import Rotation

from dicomnode.dicom.ct import image_plane
from dicomnode.dicom.header import Header, read_header
from dicomnode.dicom.layout import Layout
from dicomnode.dicom.reg import matrix_item
from dicomnode.dicom.rtdose import write_dose
from dicomnode.dicom.rtplan import write_plan
from dicomnode.dicom.rtstruct import write_structures
from dicomnode.dicom.writing import derived_uid, item, new_object, pixel_attributes, reference
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.transforms import RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.motion import phantom

FRACTIONS, CBCTS = 5, 3
VIEW_RADIUS_MM = 70.0
FIRST_DAY = datetime.date(2026, 3, 2)  # a Monday
KINDS = {"Body": "EXTERNAL", "GTV": "GTV", "PTV": "PTV"}
GOALS = """\
GTV D98% >= 57 Gy
GTV Dmean >= 55 Gy
Lung_R|Lung_Right V20Gy < 30%
Heart Dmean < 4 Gy
"""


def write_course(folder: Path) -> None:
    """ct/, rtstruct.dcm, rtplan.dcm, rtdose.dcm, and fraction_N/ with a CBCT in its own frame and a REG."""
    patient = item(
        PatientName="Phantom^Thorax",
        PatientID="PHANTOM",
        StudyInstanceUID=derived_uid("phantom study"),
        StudyDate="20260220",
        StudyTime="090000",
        StudyID="1",
        FrameOfReferenceUID=derived_uid("phantom frame"),
    )
    corners = np.array([[-170, -125, -150], [170, 135, 130]])
    grid = Grid.covering(corners[0], corners[1], [2.5, 2.5, 4.0], patient.FrameOfReferenceUID)
    image = Volume(phantom.hounsfield(grid.points()), grid)
    ct = save_series(image, patient, folder / "ct", "Planning CT", SeriesDate=patient.StudyDate)
    structures = [
        Structure(name, grid.frame, kind=KINDS.get(name, "ORGAN")).outlining(Volume(depth, grid), 0.0)
        for name, depth in phantom.organs(grid.points()).items()
    ]
    structure_set = write_structures(structures, ct, patient, "phantom", "Phantom", 2, "")
    plan = write_plan(patient, structure_set, None, FRACTIONS, "phantom", "Phantom", 3, "")
    dose_grid = Grid.covering(np.array([-150, -110, -90]), np.array([150, 110, 60]), 3.0, grid.frame)
    dose = write_dose(Volume(phantom.planned_gray(dose_grid.points()), dose_grid), patient, plan, "phantom", "", 4)
    for name, dataset in (("rtstruct", structure_set), ("rtplan", plan), ("rtdose", dose)):
        save_foreign(dataset, folder / f"{name}.dcm")
    for day in range(1, CBCTS + 1):
        _write_fraction(folder / f"fraction_{day}", patient, ct, day)


def _write_fraction(folder: Path, patient: Dataset, ct: Sequence[Header], day: int) -> None:
    extent = VIEW_RADIUS_MM * np.array([1, 1, 0.6])
    grid = Grid.covering(-extent, extent, [1.5, 1.5, 2.5], derived_uid("phantom frame", day))
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_euler("y", day - 2, degrees=True).as_matrix()
    matrix[:3, 3] = np.add(phantom.TUMOUR_CENTRE, [day, -2, 3])
    treated = planning = RigidTransform(matrix, grid.frame, ct[0].frame)(grid.points())
    for _ in range(6):
        planning = treated - phantom.displacement(planning, day)
    radius = grid.points()[..., :2].norm(dim=-1) / VIEW_RADIUS_MM
    noise = 25 * torch.randn(grid.shape, generator=torch.Generator().manual_seed(day))
    shaded = (phantom.hounsfield(planning) + 1000) * (0.88 + 0.15 * radius**2) - 1000 + noise
    image = Volume(torch.where(radius <= 1, shaded.clamp(min=-1000), -1000), grid)

    date = f"{FIRST_DAY + datetime.timedelta(days=day - 1):%Y%m%d}"
    scanner = {"ManufacturerModelName": "Phantom cone-beam CT", "SeriesDate": date, "SeriesTime": "080000"}
    cbct = save_series(image, patient, folder / "cbct", f"Fraction {day}", **scanner)
    match = new_object(patient, uid.SpatialRegistrationStorage, "REG", f"phantom {day}", "Couch match", 5)
    match.update(item(ContentLabel="ONLINEMATCH", ContentDate=date, ContentTime="080300"))
    match.RegistrationSequence = [
        item(
            FrameOfReferenceUID=images[0].frame,
            ReferencedImageSequence=[reference(header) for header in images],
            MatrixRegistrationSequence=[item(MatrixSequence=[matrix_item(to_planning)])],
        )
        for images, to_planning in ((ct, np.eye(4)), (cbct, matrix))
    ]
    save_foreign(match, folder / "reg.dcm")


def save_series(image: Volume, patient: Dataset, folder: Path, label: str, **attributes: object) -> list[Header]:
    grid, headers = image.grid, []
    layout = Layout(grid.low.tolist(), (1, 0, 0, 0, 1, 0), grid.spacing[1::-1].tolist(), grid.shape[1:])
    for number, (z, plane) in enumerate(zip(grid.z, image.numpy(), strict=True), 1):
        dataset = new_object(patient, uid.CTImageStorage, "CT", f"{grid.frame} {label}", label, 1, number)
        dataset.update(
            item(
                FrameOfReferenceUID=grid.frame,
                ImageType=["ORIGINAL", "PRIMARY", "AXIAL"],
                PatientPosition="HFS",
                RescaleIntercept=0,
                RescaleSlope=1,
                **image_plane([*grid.low[:2], z], layout),
                **pixel_attributes(plane.round().astype("<i2")),
                **attributes,
            )
        )
        headers.append(save_foreign(dataset, folder / f"{number:03d}.dcm"))
    return headers


def save_foreign(dataset: Dataset, path: Path) -> Header:
    """Under another manufacturer's name, since the node ignores its own output."""
    dataset.Manufacturer = "dicomnode phantom"
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    header = read_header(path.read_bytes(), path)
    assert header is not None
    return header
