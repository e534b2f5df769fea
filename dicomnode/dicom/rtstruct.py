"""RT Structure Set Storage."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from pydicom import Dataset, uid
from skimage import measure

from dicomnode.dicom.encoding import parse
from dicomnode.dicom.header import Header
from dicomnode.dicom.values import items, numbers, text
from dicomnode.dicom.writing import LONGEST_VALUE, fit_character_set, item, new_object, reference, set_encoded
from dicomnode.errors import Refusal
from dicomnode.geometry.solids import Plane
from dicomnode.geometry.structure import Structure

STUDY_SOP_CLASS = "1.2.840.10008.3.1.2.3.1"
SAME_PLANE_MM, THICKEST_SLICE_MM = 0.05, 7.5


def read_structures(header: Header, slices: np.ndarray | None = None) -> list[Structure]:
    """Every ROI, under a unique name. `slices` are the z of the CT's; without them the contours tell."""
    dataset = parse(header.path)
    rois, drawn = list(items(dataset, "StructureSetROISequence")), defaultdict(list)
    try:
        given = [_number(roi, "ROINumber") for roi in rois]
        for entry in items(dataset, "ROIContourSequence"):
            drawn[_number(entry, "ReferencedROINumber")].append(entry)
        seen = items(dataset, "RTROIObservationsSequence")
        kinds = {_number(entry, "ReferencedROINumber"): text(entry, "RTROIInterpretedType") for entry in seen}
    except ValueError as error:
        raise Refusal(f"{header.name} has an ROI number that is not a number. Export it again.") from error
    if None in given or len(set(given)) < len(given):
        raise Refusal(f"The ROIs of {header.name} do not each have a number of their own. Export it again.")
    structures = []
    for roi, number, name in zip(rois, given, unique_names(text(roi, "ROIName") for roi in rois), strict=True):
        try:
            planes, points = _read_contours(drawn[number])
        except ValueError as error:
            raise Refusal(f"ROI '{name}' of {header.name} cannot be read: {error}. Export it again.") from error
        if (planes or len(points)) and text(roi, "ReferencedFrameOfReferenceUID") not in ("", header.frame):
            raise Refusal(f"{header.name} has ROIs in several frames of reference. Export one set for each.")
        kind, colour, own = kinds.get(number, ""), _colour(drawn[number]), text(roi, "ROIName")
        about = kind, colour, number or 0, own if own != name else ""
        structures.append(Structure(name, header.frame, planes, np.empty(0), points, *about))
    if slices is None:
        slices = _slices_implied(structures)
    return [replace(structure, slices=slices) for structure in structures]


def unique_names(names: Iterable[str]) -> list[str]:
    """A repeated name gets a number, which never makes it another ROI's."""
    names, unique = list(names), dict[str, str]()
    reserved = {name.casefold() for name in names}
    for name in names:
        candidate, count = name or "ROI", 1
        while candidate.casefold() in unique or (candidate != name and candidate.casefold() in reserved):
            count += 1
            candidate = f"{name[:60] or 'ROI'}_{count}"
        unique[candidate.casefold()] = candidate
    return list(unique.values())


def _number(entry: Dataset, keyword: str) -> int | None:
    return int(found[0]) if np.isfinite(found := numbers(entry, keyword)[:1]).any() else None


def _colour(entries: Sequence[Dataset]) -> tuple[int, int, int]:
    try:
        red, green, blue = (int(value) for value in numbers(entries[0], "ROIDisplayColor").clip(0, 255))
    except (IndexError, ValueError):
        return Structure.colour
    return red, green, blue


def _read_contours(entries: Sequence[Dataset]) -> tuple[tuple[Plane, ...], np.ndarray]:
    points, closed = [np.empty((0, 3))], []
    for contour in (contour for entry in entries for contour in items(entry, "ContourSequence")):
        data, shape = numbers(contour, "ContourData"), text(contour, "ContourGeometricType")
        if len(data) % 3 or not (np.abs(data) < 1e4).all():
            raise ValueError("its coordinates are not triples of numbers within 10 m of the origin")
        vertices = data.reshape(-1, 3)
        # Some count a closing point that they do not write, or the coordinates. More are lost by a cut value.
        if len(vertices) < (stated := _number(contour, "NumberOfContourPoints") or 0) - 1 and stated != len(data):
            raise ValueError(f"a contour has only {len(vertices)} of its {stated} points")
        if not shape and len(vertices):
            raise ValueError("a contour does not say whether it is closed")
        if shape == "POINT":
            points.append(vertices)
        elif shape.startswith("CLOSED") and len(vertices) >= 3:
            if np.ptp(vertices[:, 2]) > 0.5:
                raise ValueError("its contours are not in axial planes")
            polygon = vertices[:-1] if (vertices[0] == vertices[-1]).all() else vertices
            if len(polygon) >= 3 and np.ptp(vertices[:, :2], axis=0).min() > 0:
                closed.append(polygon)
    # Contours of one slice may be rounded differently, but never by much of the step to the next.
    steps = np.diff(np.sort([vertices[:, 2].mean() for vertices in closed]))
    steps = steps[steps > SAME_PLANE_MM]
    within = np.clip(np.quantile(steps, 0.75) / 10 if len(steps) else 0, SAME_PLANE_MM, 3 * SAME_PLANE_MM)
    by_height: list[tuple[float, dict[bytes, np.ndarray]]] = []
    for vertices in sorted(closed, key=lambda vertices: vertices[:, 2].mean()):
        z, polygon = float(vertices[:, 2].mean()), vertices[:, :2]
        if not by_height or z - by_height[-1][0] > within:
            by_height.append((z, {}))
        # A twin would cancel it, wherever it starts and whichever way it runs.
        by_height[-1][1].setdefault((polygon[np.lexsort(polygon.T)] + 0.0).tobytes(), polygon)
    return tuple(Plane(z, tuple(found.values())) for z, found in by_height), np.concatenate(points)


def _on_the_slices(structures: Sequence[Structure]) -> list[Structure]:
    """Without those drawn between the slices: more finely than the longest ROI, and than most others."""
    steps = {s: np.median(np.diff([plane.z for plane in s.planes])) for s in structures if len(s.planes) > 2}
    steps = {structure: step for structure, step in steps.items() if structure.is_anatomy and step <= THICKEST_SLICE_MM}
    if not steps:
        return list(structures)
    longest = max(steps, key=lambda structure: structure.planes[-1].z - structure.planes[0].z)
    usual = min(steps[longest], np.quantile(list(steps.values()), 0.5, method="lower"))
    return [structure for structure in structures if steps.get(structure, usual) > 0.8 * usual]


def _slices_implied(structures: Sequence[Structure]) -> np.ndarray:
    """The planes that are contoured, with slices put back where all the ROIs skip some."""
    z = np.empty(0)
    for structure in sorted(_on_the_slices(structures), key=lambda structure: -len(structure.planes)):
        apart = 0.4 * np.diff(z).min() if len(z) > 1 else SAME_PLANE_MM
        new = [p.z for p in structure.planes if not len(z) or np.abs(z - p.z).min() > apart]
        z = np.sort(np.r_[z, new])
    if len(z) < 3:
        return z
    steps = np.diff(z)
    beside = np.r_[steps[1], steps, steps[-2]]
    narrow, wide = np.sort([beside[:-2], beside[2:]], axis=0)
    # A step like its neighbour is the CT's spacing there, and so is one on the way from one spacing to the next.
    alike = np.minimum(np.abs(steps - narrow), np.abs(steps - wide)) < 0.1 * steps
    on_the_way = (steps < wide) & (steps < 2.05 * narrow) & (wide < 2.05 * steps)
    counts = np.where(alike | on_the_way, 1, (steps / narrow).round().clip(1))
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
        vertices = _fitted(polygon, f"{z:.3f}")
        contour = item(
            ContourImageSequence=[reference(images[nearest])],
            ContourGeometricType=shape,
            NumberOfContourPoints=len(vertices),
        )
        set_encoded(contour, "ContourData", "\\".join(vertices))
        contours.append(contour)
    return contours


def _fitted(polygon: np.ndarray, height: str) -> list[str]:
    """The vertices as text, less those that matter least if Explicit VR could not hold them all."""
    kept, tolerance_mm = polygon, 0.01
    while True:
        vertices = [f"{x:.2f}\\{y:.2f}\\{height}" for x, y in kept.tolist()]
        if sum(map(len, vertices)) + len(vertices) <= LONGEST_VALUE:
            return vertices
        kept = measure.approximate_polygon(np.r_[polygon, polygon[:1]], tolerance_mm)[:-1]
        tolerance_mm *= 2
