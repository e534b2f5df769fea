"""What we need to know of an object to link it, without its pixels or contours."""

from __future__ import annotations

import hashlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue

MANUFACTURER = "dicomnode"

PRIVATE_CLASSES = {"1.2.246.352.70.1.70": "RTPLAN", "1.2.246.352.70.1.71": "RTRECORD"}  # Varian's
KINDS: dict[str, str] = PRIVATE_CLASSES | {
    uid.CTImageStorage: "CT",
    uid.RTStructureSetStorage: "RTSTRUCT",
    uid.SpatialRegistrationStorage: "REG",
    uid.DeformableSpatialRegistrationStorage: "REG",
    uid.RTPlanStorage: "RTPLAN",
    uid.RTIonPlanStorage: "RTPLAN",
    uid.RTDoseStorage: "RTDOSE",
    uid.RTBeamsTreatmentRecordStorage: "RTRECORD",
    uid.RTIonBeamsTreatmentRecordStorage: "RTRECORD",
}
# What an export or a retrieval stamps on an object anew.
BOOKKEEPING = (
    "InstanceAvailability",
    "InstanceCoercionDateTime",
    "InstanceCreationDate",
    "InstanceCreationTime",
    "InstanceCreatorUID",
    "QueryRetrieveLevel",
    "RetrieveAETitle",
    "SpecificCharacterSet",
)
REQUIRED = {
    "CT": ("SeriesInstanceUID", "Rows", "Columns", "PixelData"),
    "RTSTRUCT": ("StructureSetROISequence", "ROIContourSequence", "RTROIObservationsSequence"),
    "RTDOSE": ("DoseUnits", "DoseSummationType"),
    "RTPLAN": ("RTPlanLabel",),
}


@dataclass(frozen=True)
class Header:
    """Plain JSON values throughout: the node's catalog stores these."""

    path: str
    digest: str  # of the dataset's bytes
    uid: str = ""
    sop_class: str = ""
    patient_id: str = ""
    patient: str = ""  # name and birth date
    study: str = ""
    series: str = ""
    frame: str = ""
    label: str = ""
    when: str = ""  # YYYYMMDDHHMMSS; empty if the date is unknown
    model: str = ""
    station: str = ""
    calling_ae: str = ""
    called_ae: str = ""
    ours: bool = False
    damage: str = ""  # why the object cannot be read whole
    plans: list[str] = field(default_factory=list)  # the UIDs that it references
    structure_sets: list[str] = field(default_factory=list)
    detail: dict[str, Any] = field(default_factory=dict)  # by kind: see `_DETAILS`

    @property
    def kind(self) -> str:
        return KINDS.get(self.sop_class, "")

    @property
    def kind_name(self) -> str:
        return self.kind or uid.UID(self.sop_class).name or "Object"

    @property
    def name(self) -> str:
        """For messages."""
        return f"{self.kind_name} '{self.label or self.uid}'"


def silence_pydicom() -> None:
    """For a program's start. pydicom's complaints quote the values, which may name a patient."""
    warnings.filterwarnings("ignore", module="pydicom")
    logging.getLogger("pydicom").disabled = True


def text(dataset: Dataset, keyword: str) -> str:
    value = dataset.get(keyword)
    if isinstance(value, MultiValue):
        return "\\".join(map(str, value))
    return "" if value is None else str(value).strip()


def items(dataset: Dataset, *path: str) -> Iterator[Dataset]:
    """The items at the end of a path of nested sequences, any of which may be absent or empty."""
    for entry in dataset.get(path[0]) or ():
        yield from items(entry, *path[1:]) if path[1:] else (entry,)


def referenced(dataset: Dataset, *path: str) -> list[str]:
    return [found for entry in items(dataset, *path) if (found := text(entry, "ReferencedSOPInstanceUID"))]


def numbers(dataset: Dataset, keyword: str) -> np.ndarray:
    """A decimal string's values. Long ones are parsed in bulk, and may have become UN in Explicit VR."""
    value = getattr(dataset.get_item(keyword), "value", None)
    if isinstance(value, bytes):
        value = value.strip(b" \0").split(b"\\")
    return np.empty(0) if value in (None, "", [b""]) else np.array(value, float, ndmin=1)


def parse(source: Path | str | BytesIO) -> Dataset:
    dataset = pydicom.dcmread(source, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:  # no preamble or file meta, as from Monaco and XiO
        implicit = dataset.original_encoding[0]
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
    return dataset


def looks_like_dicom(start: bytes) -> bool:
    """Whether a file's first 132 bytes hold the DICOM prefix, or begin with a tag of the first groups."""
    return start[128:132] == b"DICM" or (start[:2] in (b"\x02\x00", b"\x08\x00") and start[3:4] == b"\0")


def read_header(content: bytes, path: Path) -> Header | None:
    """None for a DICOMDIR. An object that cannot be read whole has `damage`."""
    start = 144 + int.from_bytes(content[140:144], "little") if content[128:132] == b"DICM" else 0
    known: dict[str, Any] = {"path": str(path), "digest": hashlib.sha256(content[start:]).hexdigest()}
    try:
        dataset = parse(BytesIO(content))
        cut = any(_is_cut_short(element) for element in dataset.elements())
        known |= _identity(dataset)
        kind = KINDS.get(known["sop_class"], "")
        if dataset.file_meta.get("MediaStorageSOPClassUID") == uid.MediaStorageDirectoryStorage:
            return None
        absent = [k for k in ("SOPClassUID", "SOPInstanceUID", *REQUIRED.get(kind, ())) if k not in dataset]
        if cut or absent:
            return Header(**known, damage="it is truncated" + (f" or lacks {absent[0]}" if absent else ""))
        return Header(**known | (_DETAILS[kind](dataset) if kind else {}))
    except Exception as error:  # pydicom has no one exception for malformed bytes
        return Header(**known, damage=f"it is truncated or malformed ({type(error).__name__})")


def same_content(first: Header, second: Header, ignoring: Sequence[str] = ()) -> bool:
    """Whether two objects say the same, whatever their transfer syntaxes, private attributes and bookkeeping."""
    if first.digest == second.digest:
        return True
    a, b = parse(first.path), parse(second.path)
    if "PixelData" in a and "PixelData" in b and a.PixelData != b.PixelData:
        try:
            if not np.array_equal(a.pixel_array, b.pixel_array):
                return False
        except (RuntimeError, ValueError):  # undecodable, so not known to be the same
            return False
    return _public_values(a, ignoring) == _public_values(b, ignoring)


def _public_values(dataset: Dataset, ignoring: Sequence[str]) -> list[object]:
    dataset.remove_private_tags()
    return [
        (element.tag, element.value)
        for element in dataset.iterall()
        if element.VR != "SQ" and element.tag.element and element.tag.group < 0x7FE0
        if element.keyword not in (*BOOKKEEPING, *ignoring)
    ]


def _is_cut_short(element: object) -> bool:
    return (
        isinstance(element, RawDataElement)
        and element.length != 0xFFFFFFFF
        and len(element.value or b"") < element.length
    )


def _when(dataset: Dataset, *prefixes: str) -> str:
    for prefix in prefixes:
        if day := text(dataset, f"{prefix}Date").replace(".", ""):
            return day + text(dataset, f"{prefix}Time").replace(":", "")[:6].ljust(6, "0")
    return ""


def _identity(dataset: Dataset) -> dict[str, Any]:
    return {
        "uid": text(dataset, "SOPInstanceUID"),
        "sop_class": text(dataset, "SOPClassUID"),
        "patient_id": text(dataset, "PatientID"),
        "patient": f"{text(dataset, 'PatientName').rstrip('^')} {text(dataset, 'PatientBirthDate')}",
        "study": text(dataset, "StudyInstanceUID"),
        "series": text(dataset, "SeriesInstanceUID"),
        "frame": text(dataset, "FrameOfReferenceUID"),
        "label": text(dataset, "SeriesDescription"),
        "model": text(dataset, "ManufacturerModelName"),
        "station": text(dataset, "StationName"),
        "ours": text(dataset, "Manufacturer") == MANUFACTURER,
    }


def _image(dataset: Dataset) -> dict[str, Any]:
    detail = {
        "type": text(dataset, "ImageType"),
        "comments": text(dataset, "ImageComments"),
        "number": text(dataset, "InstanceNumber"),
        "position": numbers(dataset, "ImagePositionPatient").tolist(),
        "orientation": numbers(dataset, "ImageOrientationPatient").tolist(),
        "spacing": numbers(dataset, "PixelSpacing").tolist(),
        "size": [int(dataset.Rows), int(dataset.Columns)],
    }
    # The study's date is no guide: a Varian CBCT is filed in the planning CT's study.
    return {"when": _when(dataset, "Acquisition", "Series", "Content"), "detail": detail}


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
    if "Rows" in dataset and "PixelData" not in dataset:
        return {"damage": "it is truncated or lacks PixelData"}
    detail = {
        "summation": text(dataset, "DoseSummationType"),
        "units": text(dataset, "DoseUnits"),
        "type": text(dataset, "DoseType"),
        "groups": [int(text(group, "ReferencedFractionGroupNumber") or 0) for group in items(dataset, *path[:2])],
        "beams": [int(beam.ReferencedBeamNumber) for beam in items(dataset, *path)],
        "grid": "PixelData" in dataset,
    }
    return {
        "plans": referenced(dataset, "ReferencedRTPlanSequence"),
        "structure_sets": referenced(dataset, "ReferencedStructureSetSequence"),
        "detail": detail,
    }


def _registration(dataset: Dataset) -> dict[str, Any]:
    entries = []
    for entry in items(dataset, "RegistrationSequence"):
        matrix = np.eye(4)
        # PS3.3 C.20.2.1.1: the first matrix of the sequence is applied first.
        for step in items(entry, "MatrixRegistrationSequence", "MatrixSequence"):
            matrix = numbers(step, "FrameOfReferenceTransformationMatrix").reshape(4, 4) @ matrix
        images = [i for i in items(entry, "ReferencedImageSequence") if text(i, "ReferencedSOPInstanceUID")]
        entries.append(
            {
                "frame": text(entry, "FrameOfReferenceUID"),
                "matrix": matrix.tolist(),
                "images": [text(image, "ReferencedSOPInstanceUID") for image in images],
                "of_ct": any(image.get("ReferencedSOPClassUID") == uid.CTImageStorage for image in images),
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
    if not entries and not deformed:
        return {"damage": "it is truncated or lacks RegistrationSequence"}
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
