"""RT Structure Set Storage."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from pydicom import Dataset, uid

from dicomnode.dicom.header import Header, items, numbers, parse, text
from dicomnode.dicom.writing import LONGEST_VALUE, fit_character_set, item, new_object, reference, set_encoded
from dicomnode.errors import Refusal
from dicomnode.geometry.solids import Plane
from dicomnode.geometry.structure import Structure

STUDY_SOP_CLASS = "1.2.840.10008.3.1.2.3.1"
SAME_PLANE_MM = 0.05


def read_structures(header: Header, slices: np.ndarray | None = None) -> list[Structure]:
    """Every ROI, under a unique name. `slices` are the z of the CT's; without them the contours tell."""
    dataset = parse(header.path)
    drawn = {text(roi, "ReferencedROINumber"): roi for roi in items(dataset, "ROIContourSequence")}
    kinds = {
        text(seen, "ReferencedROINumber"): text(seen, "RTROIInterpretedType")
        for seen in items(dataset, "RTROIObservationsSequence")
    }
    rois = list(items(dataset, "StructureSetROISequence"))
    structures = []
    for roi, name in zip(rois, unique_names(text(roi, "ROIName") for roi in rois), strict=True):
        number = text(roi, "ROINumber")
        contours = drawn.get(number, Dataset())
        try:
            planes, points = _read_contours(contours)
        except ValueError as error:
            raise Refusal(f"ROI '{name}' of {header.name} cannot be read: {error}. Export it again.") from error
        if (planes or len(points)) and text(roi, "ReferencedFrameOfReferenceUID") != header.frame:
            raise Refusal(f"{header.name} has ROIs in several frames of reference. Export one set for each.")
        structure = Structure(name, header.frame, planes, points=points, kind=kinds.get(number, ""))
        if len(colour := numbers(contours, "ROIDisplayColor")) == 3:
            red, green, blue = (int(value) for value in colour.clip(0, 255))
            structure = replace(structure, colour=(red, green, blue))
        structures.append(replace(structure, number=int(number)))
    if slices is None:
        slices = _slices_implied(structures)
    return [replace(structure, slices=slices) for structure in structures]


def unique_names(names: Iterable[str]) -> list[str]:
    unique: list[str] = []
    for name in names:
        candidate, count = name or "ROI", 1
        while candidate.casefold() in (taken.casefold() for taken in unique):
            count += 1
            candidate = f"{name[:60] or 'ROI'}_{count}"
        unique.append(candidate)
    return unique


def _read_contours(roi: Dataset) -> tuple[tuple[Plane, ...], np.ndarray]:
    points, closed = [np.empty((0, 3))], []
    for contour in items(roi, "ContourSequence"):
        data, shape = numbers(contour, "ContourData"), text(contour, "ContourGeometricType")
        if len(data) % 3 or not (np.abs(data) < 1e4).all():
            raise ValueError("its coordinates are not triples of numbers within 10 m of the origin")
        vertices = data.reshape(-1, 3)
        if shape == "POINT":
            points.append(vertices)
        elif shape.startswith("CLOSED") and len(np.unique(vertices, axis=0)) >= 3:
            if np.ptp(vertices[:, 2]) > 0.5:
                raise ValueError("its contours are not in axial planes")
            if np.ptp(vertices[:, :2], axis=0).min() > 0:
                closed.append(vertices[:-1] if (vertices[0] == vertices[-1]).all() else vertices)
    planes: list[Plane] = []
    for vertices in sorted(closed, key=lambda vertices: vertices[:, 2].mean()):
        z, polygon = float(vertices[:, 2].mean()), vertices[:, :2]
        if not planes or z - planes[-1].z > SAME_PLANE_MM:
            planes.append(Plane(z, (polygon,)))
        elif not any(np.array_equal(polygon, other) for other in planes[-1].polygons):  # a twin would cancel it
            planes[-1] = Plane(planes[-1].z, (*planes[-1].polygons, polygon))
    return tuple(planes), np.concatenate(points)


def _slices_implied(structures: Sequence[Structure]) -> np.ndarray:
    """The planes that are contoured, with slices put back where all the ROIs skip some."""
    z = np.empty(0)
    for structure in sorted(structures, key=lambda structure: -len(structure.planes)):
        apart = 0.4 * np.diff(z).min() if len(z) > 1 else SAME_PLANE_MM
        new = [p.z for p in structure.planes if not len(z) or np.abs(z - p.z).min() > apart]
        z = np.sort(np.r_[z, new])
    if len(z) < 3:
        return z
    steps = np.diff(z)
    beside = np.r_[steps[1], steps, steps[-2]]
    # A step like its neighbour is the CT's spacing there; one unlike both is a gap.
    regular = np.minimum(np.abs(steps - beside[:-2]), np.abs(steps - beside[2:])) < 0.1 * steps
    counts = np.where(regular, 1, (steps / np.minimum(beside[:-2], beside[2:])).round().clip(1))
    filled = [np.linspace(a, b, int(n), endpoint=False) for a, b, n in zip(z, z[1:], counts, strict=False)]
    return np.r_[np.concatenate(filled), z[-1]]


def write_structures(
    structures: Sequence[Structure],
    images: Sequence[Header],
    like: Dataset,
    key: str,
    label: str,
    series_number: int,
    description: str,
) -> Dataset:
    """A structure set on one series. `like` is an image of that study and frame of reference."""
    dataset = new_object(like, uid.RTStructureSetStorage, "RTSTRUCT", key, label, series_number)
    names = unique_names(structure.name for structure in structures)
    fit_character_set(dataset, names)
    series = item(SeriesInstanceUID=images[0].series, ContourImageSequence=[reference(i) for i in images])
    study = item(
        ReferencedSOPClassUID=STUDY_SOP_CLASS,
        ReferencedSOPInstanceUID=dataset.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    dataset.update(
        item(
            OperatorsName=None,
            StructureSetLabel=label[:16],
            StructureSetName=label[:64],
            StructureSetDescription=description,
            StructureSetDate=None,
            StructureSetTime=None,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[
                item(FrameOfReferenceUID=images[0].frame, RTReferencedStudySequence=[study])
            ],
            StructureSetROISequence=[],
            ROIContourSequence=[],
            RTROIObservationsSequence=[],
        )
    )
    for number, (structure, name) in enumerate(zip(structures, names, strict=True), 1):
        dataset.StructureSetROISequence.append(
            item(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=images[0].frame,
                ROIName=name,
                ROIGenerationAlgorithm="AUTOMATIC",
            )
        )
        drawn = item(ReferencedROINumber=number, ROIDisplayColor=list(structure.colour))
        if contours := _write_contours(structure, images):
            drawn.ContourSequence = contours
        dataset.ROIContourSequence.append(drawn)
        dataset.RTROIObservationsSequence.append(
            item(
                ObservationNumber=number,
                ReferencedROINumber=number,
                RTROIInterpretedType=structure.kind,
                ROIInterpreter=None,
            )
        )
    return dataset


def _write_contours(structure: Structure, images: Sequence[Header]) -> list[Dataset]:
    heights = np.array([image.detail["position"][2] for image in images])
    shapes = [("POINT", point[None, :2], point[2]) for point in structure.points]
    shapes += [("CLOSED_PLANAR", polygon, p.z) for p in structure.planes for polygon in p.polygons]
    contours = []
    for shape, polygon, z in shapes:
        nearest = int(np.abs(heights - z).argmin())
        if shape != "POINT":
            if abs(heights[nearest] - z) > 0.01:
                raise ValueError(f"a contour at z = {z} mm is on no slice of the series")
            polygon = polygon.round(2)
            polygon = polygon[(polygon != np.roll(polygon, 1, axis=0)).any(1)]
            if len(polygon) < 3:
                continue
        height = f"{z:.3f}"
        vertices = [f"{x:.2f}\\{y:.2f}\\{height}" for x, y in polygon.tolist()]
        vertices = vertices[:: 1 + (sum(map(len, vertices)) + len(vertices)) // (LONGEST_VALUE - 1000)]
        contour = item(
            ContourImageSequence=[reference(images[nearest])],
            ContourGeometricType=shape,
            NumberOfContourPoints=len(vertices),
        )
        set_encoded(contour, "ContourData", "\\".join(vertices))
        contours.append(contour)
    return contours
