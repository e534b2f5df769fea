"""What every object that we write has in common."""

import hashlib
import json
import uuid
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike
from pydicom import DataElement, Dataset, uid
from pydicom.charset import convert_encodings
from pydicom.dataset import FileMetaDataset
from pydicom.tag import Tag
from pydicom.valuerep import format_number_as_ds

from dicomnode import __version__
from dicomnode.dicom.header import MANUFACTURER, Header

LONGEST_VALUE = 65_534  # bytes, in Explicit VR
ALWAYS = (
    "PatientName",
    "PatientID",
    "PatientBirthDate",
    "PatientSex",
    "StudyInstanceUID",
    "StudyDate",
    "StudyTime",
    "StudyID",
    "AccessionNumber",
    "ReferringPhysicianName",
    "FrameOfReferenceUID",
    "PositionReferenceIndicator",
)
WHEN_GIVEN = ("SpecificCharacterSet", "IssuerOfPatientID", "StudyDescription")
# For each extra dose: the entry of `extras` that asks for it, and its plan's series number. The dose has the next.
# The node tells them by these numbers in results already on disk, so none may change.
EXTRA_SERIES = {"low": ("bounds", 5010), "high": ("bounds", 5012), "eqd2": ("eqd2", 5014), "bed": ("bed", 5016)}


def fingerprint(*parts: object) -> str:
    """Names a result by everything that determines it, this version of the program included."""
    return hashlib.sha256(json.dumps([__version__, *parts], sort_keys=True).encode()).hexdigest()


def derived_uid(*parts: object) -> str:
    """A UID under the UUID root (PS3.5 B.2) that is the same whenever the parts are."""
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, fingerprint(*parts)).int}"


def item(**attributes: object) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def code(value: str, meaning: str) -> Dataset:
    return item(CodeValue=value, CodingSchemeDesignator="DCM", CodeMeaning=meaning)


def reference(to: Header | Dataset, **more: object) -> Dataset:
    sop_class, instance = (to.sop_class, to.uid) if isinstance(to, Header) else (to.SOPClassUID, to.SOPInstanceUID)
    return item(ReferencedSOPClassUID=sop_class, ReferencedSOPInstanceUID=instance, **more)


def decimals(values: ArrayLike) -> list[str]:
    """Decimal strings of at most 16 bytes."""
    return [format_number_as_ds(round(float(value), 9) + 0.0) for value in np.ravel(values)]


def set_encoded(dataset: Dataset, keyword: str, joined: str) -> None:
    """Sets a long decimal string as it is, without pydicom's object for each number."""
    dataset[keyword] = DataElement(Tag(keyword), "DS", joined, already_converted=True)


def pixel_attributes(frames: np.ndarray) -> dict[str, object]:
    bits = 8 * frames.itemsize
    return {
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "Rows": frames.shape[-2],
        "Columns": frames.shape[-1],
        "BitsAllocated": bits,
        "BitsStored": bits,
        "HighBit": bits - 1,
        "PixelRepresentation": int(frames.dtype.kind == "i"),
        "PixelData": frames.tobytes(),
    }


def new_object(
    source: Dataset, sop_class: str, modality: str, key: str, label: str, series_number: int, number: int = 1
) -> Dataset:
    """An object in the source's study and frame of reference, whose UIDs follow from `key`.

    It has no time of creation, so that a retry gives the same bytes.
    """
    dataset = item(
        **{keyword: source.get(keyword) for keyword in ALWAYS},
        **{keyword: source.get(keyword) for keyword in WHEN_GIVEN if source.get(keyword)},
        SOPClassUID=sop_class,
        SOPInstanceUID=derived_uid(key, modality, number),
        InstanceNumber=number,
        Modality=modality,
        SeriesInstanceUID=derived_uid(key, modality),
        SeriesNumber=series_number,
        SeriesDescription=label[:64],
        Manufacturer=MANUFACTURER,
        ManufacturerModelName="dicomnode research software",
        DeviceSerialNumber="0",
        SoftwareVersions=__version__,
    )
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def fit_character_set(dataset: Dataset, texts: Iterable[str]) -> None:
    """Keeps the source's character set if it has every letter of the texts."""
    letters = "".join(set("".join(texts)))
    encodings = convert_encodings(dataset.SpecificCharacterSet) if "SpecificCharacterSet" in dataset else []
    if not all(any(letter.encode(encoding, "ignore") for encoding in encodings) for letter in letters):
        dataset.SpecificCharacterSet = "ISO_IR 100" if letters.isascii() else "ISO_IR 192"


def add_instance_references(dataset: Dataset, headers: Iterable[Header]) -> None:
    """The Common Instance Reference module (PS3.3 C.12.2)."""
    studies: dict[str, dict[str, list[Dataset]]] = defaultdict(lambda: defaultdict(list))
    for header in headers:
        studies[header.study][header.series].append(reference(header))
    others = []
    for study, by_series in studies.items():
        series = [item(SeriesInstanceUID=key, ReferencedInstanceSequence=v) for key, v in by_series.items()]
        if study == dataset.StudyInstanceUID:
            dataset.ReferencedSeriesSequence = series
        else:
            others.append(item(StudyInstanceUID=study, ReferencedSeriesSequence=series))
    if others:
        dataset.StudiesContainingOtherReferencedInstancesSequence = others
