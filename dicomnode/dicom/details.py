"""What a header holds of each kind of object."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydicom import Dataset, uid
from pydicom.tag import Tag

from dicomnode.dicom import limits
from dicomnode.dicom.frames import frames_in
from dicomnode.dicom.limits import Unreadable
from dicomnode.dicom.pixels import check_pixels, is_lossy, why_unusable
from dicomnode.dicom.values import items, numbers, referenced, text

PRIVATE_CLASSES = {"1.2.246.352.70.1.70": "RTPLAN", "1.2.246.352.70.1.71": "RTRECORD"}  # Varian's
KINDS: dict[str, str] = PRIVATE_CLASSES | {
    uid.CTImageStorage: "CT",
    uid.EnhancedCTImageStorage: "CT",
    uid.LegacyConvertedEnhancedCTImageStorage: "CT",
    uid.RTStructureSetStorage: "RTSTRUCT",
    uid.SpatialRegistrationStorage: "REG",
    uid.DeformableSpatialRegistrationStorage: "REG",
    uid.RTPlanStorage: "RTPLAN",
    uid.RTIonPlanStorage: "RTPLAN",
    uid.RTDoseStorage: "RTDOSE",
    uid.RTBeamsTreatmentRecordStorage: "RTRECORD",
    uid.RTIonBeamsTreatmentRecordStorage: "RTRECORD",
}
REQUIRED = {
    "CT": ("SeriesInstanceUID", "Rows", "Columns", "PixelData"),
    "RTSTRUCT": ("StructureSetROISequence", "ROIContourSequence", "RTROIObservationsSequence"),
    "RTDOSE": ("DoseUnits", "DoseSummationType"),
    "RTPLAN": ("RTPlanLabel",),
}
DOSE_DECIMALS = (
    "ImagePositionPatient",
    "ImageOrientationPatient",
    "PixelSpacing",
    "GridFrameOffsetVector",
    "DoseGridScaling",
)
RAW_DATA = uid.RawDataStorage  # with Modality REG, it is Elekta's RPS
# PS3.3 C.11.1.1.2. Scanners also write US, for unspecified, on classic slices that are in HU.
NOT_HOUNSFIELD = {"OD", "MGML", "Z_EFF", "ED", "EDW", "HU_MOD", "PCT"}


def particulars(dataset: Dataset) -> dict[str, Any]:
    """The fields of a `Header` that depend on its kind."""
    sop_class, modality = text(dataset, "SOPClassUID"), text(dataset, "Modality")
    kind = KINDS.get(sop_class, "") if sop_class else modality
    valued = ["SOPClassUID", "SOPInstanceUID", *(["FrameOfReferenceUID"] * (kind == "RTDOSE" and _has_grid(dataset)))]
    lacks = [keyword for keyword in valued if not text(dataset, keyword)]
    lacks += [keyword for keyword in REQUIRED.get(kind, ()) if keyword not in dataset]
    if kind == "RTDOSE" and "Rows" in dataset and "PixelData" not in dataset:
        lacks.append("PixelData")
    if not lacks:
        return _DETAILS[kind](dataset) if kind else {"detail": {"modality": modality} if sop_class == RAW_DATA else {}}
    # A file can be cut just where an attribute ends.
    if min(map(Tag, lacks)) > max(dataset.keys(), default=0):
        raise Unreadable(f"it is truncated or lacks {lacks[0]}")
    return {
        "damage": f"it lacks {', '.join(lacks)}",
        "remedy": "Export it from the system that made it, with every attribute that its class requires.",
        "detail": {"modality": modality, "lacks": lacks},
    }


def _has_grid(dose: Dataset) -> bool:
    return bool(getattr(dose.get_item("PixelData"), "value", None))


def _decimals(dataset: Dataset, keyword: str) -> list[float]:
    try:
        return list(numbers(dataset, keyword).tolist())
    except ValueError as error:
        raise Unreadable(f"its {keyword} is not made of numbers") from error


def _when(dataset: Dataset, *prefixes: str) -> str:
    for prefix in prefixes:
        if day := text(dataset, f"{prefix}Date").replace(".", ""):
            return day + text(dataset, f"{prefix}Time").replace(":", "")[:6].ljust(6, "0")
    return ""


def _image(dataset: Dataset) -> dict[str, Any]:
    frames = frames_in(dataset)
    places = [_place(frame) for frame in frames]
    if slices := [frame for frame, place in zip(frames, places, strict=True) if is_slice(place)]:
        check_pixels(dataset, limits.IMAGE)
    detail = places[0] | {"size": [int(dataset.Rows), int(dataset.Columns)]}
    # The study's date is no guide: a Varian CBCT is filed in the planning CT's study.
    when = _when(frames[0], "Acquisition") or _when(dataset, "Series", "Content")
    if frames[0] is not dataset:
        detail["frames"] = places
        detail["parts"] = int(dataset.get("InConcatenationTotalNumber") or 1)
        if acquired := re.match(r"\d{8,14}", text(dataset, "AcquisitionDateTime")):
            when = acquired[0].ljust(14, "0")
    if is_lossy(dataset):
        detail["lossy"] = True
    return {"when": when, "detail": detail, "unusable": why_unusable(dataset) or _why_no_ct(dataset, slices)}


def _place(frame: Dataset) -> dict[str, Any]:
    phase = frame.get("NominalPercentageOfRespiratoryPhase")
    return {
        "type": text(frame, "FrameType") or text(frame, "ImageType"),
        "comments": text(frame, "ImageComments") if phase is None else f"{phase:g}%",
        "number": text(frame, "InstanceNumber") or text(frame, "InStackPositionNumber"),
        "position": _decimals(frame, "ImagePositionPatient"),
        "orientation": _decimals(frame, "ImageOrientationPatient"),
        "spacing": _decimals(frame, "PixelSpacing"),
    }


def is_slice(detail: dict[str, Any]) -> bool:
    """Whether an image has a place in a volume."""
    values = detail["position"], detail["orientation"], detail["spacing"]
    if "LOCALIZER" in detail["type"] or [len(value) for value in values] != [3, 6, 2]:
        return False
    return bool((np.abs(np.concatenate(values)) < 1e6).all()) and min(detail["spacing"]) > 0


def _why_no_ct(dataset: Dataset, slices: Sequence[Dataset]) -> str:
    units = {text(frame, "RescaleType") for frame in slices} - {"", "HU"}
    if other := units if dataset.SOPClassUID == uid.EnhancedCTImageStorage else units & NOT_HOUNSFIELD:
        return f"holds values that are not HU (its rescale type is {min(other)}). Export the conventional CT."
    times = {(text(f, "TemporalPositionIndex"), text(f, "NominalPercentageOfRespiratoryPhase")) for f in slices}
    if len(times) > 1:
        return f"holds {len(times)} volumes in one object. Export each phase or acquisition as its own series."
    return ""


def _structure_set(dataset: Dataset) -> dict[str, Any]:
    path = "ReferencedFrameOfReferenceSequence", "RTReferencedStudySequence", "RTReferencedSeriesSequence"
    frames = [text(roi, "ReferencedFrameOfReferenceUID") for roi in items(dataset, "StructureSetROISequence")]
    contours = list(items(dataset, "ROIContourSequence", "ContourSequence"))
    listed = referenced(dataset, *path, "ContourImageSequence")
    contoured = [image for contour in contours for image in referenced(contour, "ContourImageSequence")]
    detail = {
        "series": [found for entry in items(dataset, *path) if (found := text(entry, "SeriesInstanceUID"))],
        "images": sorted({*listed, *contoured}),
        "volumes": any(text(contour, "ContourGeometricType").startswith("CLOSED") for contour in contours),
    }
    return {
        "frame": max(frames, key=frames.count) if frames else text(dataset, "FrameOfReferenceUID"),
        "label": text(dataset, "StructureSetLabel"),
        "when": _when(dataset, "StructureSet"),
        "detail": detail,
    }


def _plan(dataset: Dataset) -> dict[str, Any]:
    groups = list(items(dataset, "FractionGroupSequence"))
    beams = [*items(dataset, "BeamSequence"), *items(dataset, "IonBeamSequence")]
    metersets = items(dataset, "FractionGroupSequence", "ReferencedBeamSequence")
    imaging = {beam.get("ReferencedBeamNumber") for beam in metersets if beam.get("BeamMeterset") == 0}
    treating = [
        b for b in beams if text(b, "TreatmentDeliveryType") in ("", "TREATMENT") and b.BeamNumber not in imaging
    ]
    radiation = {text(beam, "RadiationType") for beam in treating} - {""}
    detail = {
        "fractions": [int(text(group, "NumberOfFractionsPlanned") or 0) for group in groups],
        "groups": [int(text(group, "FractionGroupNumber") or 0) for group in groups],
        "beams": sorted(int(beam.BeamNumber) for beam in treating),
        "radiation": sorted(radiation | ({"BRACHY"} if "ApplicationSetupSequence" in dataset else set())),
    }
    return {
        "label": text(dataset, "RTPlanLabel"),
        "structure_sets": referenced(dataset, "ReferencedStructureSetSequence"),
        "detail": detail,
    }


def _dose(dataset: Dataset) -> dict[str, Any]:
    path = "ReferencedRTPlanSequence", "ReferencedFractionGroupSequence", "ReferencedBeamSequence"
    if grid := _has_grid(dataset):
        check_pixels(dataset, limits.DOSE)
        for keyword in DOSE_DECIMALS:
            _decimals(dataset, keyword)
    detail = {
        "summation": text(dataset, "DoseSummationType"),
        "units": text(dataset, "DoseUnits"),
        "type": text(dataset, "DoseType"),
        "groups": [int(text(group, "ReferencedFractionGroupNumber") or 0) for group in items(dataset, *path[:2])],
        "beams": [int(beam.ReferencedBeamNumber) for beam in items(dataset, *path)],
        "grid": grid,
    }
    return {
        "unusable": why_unusable(dataset) if grid else "",
        "plans": referenced(dataset, "ReferencedRTPlanSequence"),
        "structure_sets": referenced(dataset, "ReferencedStructureSetSequence"),
        "detail": detail,
    }


def _registration(dataset: Dataset) -> dict[str, Any]:
    entries = []
    for entry in items(dataset, "RegistrationSequence"):
        steps = list(items(entry, "MatrixRegistrationSequence", "MatrixSequence"))
        # Another frame without a matrix is nowhere known, and zeros are refused wherever they are used.
        matrix = np.eye(4) * bool(steps or text(entry, "FrameOfReferenceUID") == text(dataset, "FrameOfReferenceUID"))
        # PS3.3 C.20.2.1.1: the first matrix of the sequence is applied first.
        for step in steps:
            matrix = numbers(step, "FrameOfReferenceTransformationMatrix").reshape(4, 4) @ matrix
        images = [i for i in items(entry, "ReferencedImageSequence") if text(i, "ReferencedSOPInstanceUID")]
        classes = {text(image, "ReferencedSOPClassUID") for image in images}
        entries.append(
            {
                "frame": text(entry, "FrameOfReferenceUID"),
                "matrix": matrix.tolist(),
                "images": [text(image, "ReferencedSOPInstanceUID") for image in images],
                "of_ct": any(KINDS.get(sop_class) == "CT" for sop_class in classes),
                "of_2d": classes == {uid.RTImageStorage},
            }
        )
    # The attributes decide and not the class: some systems file a deformable registration under the rigid one.
    deformed = [
        {
            "frame": text(entry, "SourceFrameOfReferenceUID"),
            "images": referenced(entry, "ReferencedImageSequence"),
            "grid": bool(entry.get("DeformableRegistrationGridSequence")),
        }
        for entry in items(dataset, "DeformableRegistrationSequence")
    ]
    for grid in items(dataset, "DeformableRegistrationSequence", "DeformableRegistrationGridSequence"):
        limits.DEFORMATION.check(math.prod(grid.get("GridDimensions") or ()))
    if not entries and not deformed:
        raise Unreadable("it is truncated or lacks RegistrationSequence")
    return {
        "label": text(dataset, "ContentLabel"),
        "when": _when(dataset, "Content"),
        "detail": {"items": entries, "deformed": deformed},
    }


def _record(dataset: Dataset) -> dict[str, Any]:
    beams = [
        {
            "fraction": int(text(beam, "CurrentFractionNumber") or 0),
            "beam": int(text(beam, "ReferencedBeamNumber") or 0),
            "finished": text(beam, "TreatmentTerminationStatus") == "NORMAL",
        }
        for beam in (
            *items(dataset, "TreatmentSessionBeamSequence"),
            *items(dataset, "TreatmentSessionIonBeamSequence"),
        )
        if text(beam, "TreatmentDeliveryType") in ("", "TREATMENT", "CONTINUATION")
    ]
    plans = referenced(dataset, "ReferencedRTPlanSequence")
    return {"when": _when(dataset, "Treatment"), "plans": plans, "detail": {"beams": beams}}


_DETAILS = {
    "CT": _image,
    "RTSTRUCT": _structure_set,
    "RTPLAN": _plan,
    "RTDOSE": _dose,
    "REG": _registration,
    "RTRECORD": _record,
}
