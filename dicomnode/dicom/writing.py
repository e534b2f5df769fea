"""What every object that we write has in common."""

import hashlib
import json
import re
import uuid
import warnings
from collections import defaultdict
from collections.abc import Iterable, MutableSequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydicom import DataElement, Dataset, uid
from pydicom.charset import convert_encodings, decode_bytes, default_encoding, encode_string
from pydicom.dataset import FileMetaDataset
from pydicom.tag import Tag
from pydicom.valuerep import CUSTOMIZABLE_CHARSET_VR, TEXT_VR_DELIMS, format_number_as_ds

from dicomnode import __version__
from dicomnode.dicom.header import MANUFACTURER, Header
from dicomnode.dicom.values import TO_GB_2312, text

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
EXTRA_SERIES = {
    "clinical": ("clinical", 5018),
    "low": ("bounds", 5010),
    "high": ("bounds", 5012),
    "eqd2": ("eqd2", 5014),
    "bed": ("bed", 5016),
}
# For an object that highdicom builds and `take_over` empties into one of ours, which has the real values.
PLACEHOLDERS: dict[str, Any] = {
    "series_instance_uid": "1.2",
    "series_number": 1,
    "sop_instance_uid": "1.2",
    "instance_number": 1,
    "manufacturer": MANUFACTURER,
}
NO_PATIENT = dict.fromkeys(keyword for keyword in ALWAYS if not keyword.endswith("UID"))  # for its sources
NOT_TAKEN_OVER = "InstanceCreationDate", "InstanceCreationTime", "ContributingEquipmentSequence", "SpecificCharacterSet"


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
    """To an object or, for one of a series' images, to its frame of a multi-frame object."""
    if not isinstance(to, Header):
        return item(ReferencedSOPClassUID=to.SOPClassUID, ReferencedSOPInstanceUID=to.SOPInstanceUID, **more)
    if "frame_number" in to.detail:
        more["ReferencedFrameNumber"] = to.detail["frame_number"]
    return item(ReferencedSOPClassUID=to.sop_class, ReferencedSOPInstanceUID=to.uid, **more)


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
        **{keyword: _copied(source, keyword) for keyword in ALWAYS},
        **{keyword: _copied(source, keyword) for keyword in WHEN_GIVEN if source.get(keyword)},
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
    fit_character_set(dataset)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def take_over(dataset: Dataset, built: Dataset) -> None:
    """What highdicom has built and `new_object` lacks. Without time stamps, so that a retry gives the same bytes."""
    for element in built:
        if element.tag not in dataset and element.keyword not in NOT_TAKEN_OVER:
            dataset.add(element)


def _copied(source: Dataset, keyword: str) -> object:
    value = source.get(keyword)
    if keyword.endswith(("Date", "Time")) and value:  # ACR-NEMA's 2026.03.02 and 08:30:00 are not valid DICOM
        return text(source, keyword).replace("." if keyword.endswith("Date") else ":", "")
    return text(source, keyword) if TO_GB_2312 in str(value) else value


def fit_character_set(dataset: Dataset, nested: Iterable[str] = ()) -> None:
    """Keeps the source's character set if the dataset's own texts, and those `nested` in it, survive in it."""
    texts = set(nested)
    for element in dataset:
        if element.VR in CUSTOMIZABLE_CHARSET_VR:
            words = text(dataset, element.keyword)
            texts.update(re.split("[=^]", words) if element.VR == "PN" else [words])
    own = dataset.get("SpecificCharacterSet")
    if not all(_survives(words, own) for words in texts):
        latin = not own and all(_survives(words, "ISO_IR 100") for words in texts)
        dataset.SpecificCharacterSet = "ISO_IR 100" if latin else "ISO_IR 192"


def _survives(words: str, character_set: str | MutableSequence[str] | None) -> bool:
    if words.isascii():
        return True
    encodings = convert_encodings(character_set)
    # pydicom writes Latin-1 where the default repertoire is ASCII, and GB 2312 without its escape sequence.
    if "iso_ir_58" in encodings or (default_encoding in encodings and re.search("[\x80-\xff]", words)):
        return False
    with warnings.catch_warnings(action="ignore"), suppress(UnicodeError):
        return decode_bytes(encode_string(words, encodings), encodings, TEXT_VR_DELIMS) == words
    return False


def add_instance_references(dataset: Dataset, headers: Iterable[Header]) -> None:
    """The Common Instance Reference module (PS3.3 C.12.2)."""
    studies: dict[str, dict[str, list[Dataset]]] = defaultdict(lambda: defaultdict(list))
    for header in {header.uid: header for header in headers}.values():
        studies[header.study][header.series].append(reference(replace(header, detail={})))  # whole, without a frame
    others = []
    for study, by_series in studies.items():
        series = [item(SeriesInstanceUID=key, ReferencedInstanceSequence=v) for key, v in by_series.items()]
        if study == dataset.StudyInstanceUID:
            dataset.ReferencedSeriesSequence = series
        else:
            others.append(item(StudyInstanceUID=study, ReferencedSeriesSequence=series))
    if others:
        dataset.StudiesContainingOtherReferencedInstancesSequence = others
