"""What we need to know of an object to link it, without its pixels or contours."""

from __future__ import annotations

import hashlib
import logging
import unicodedata
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydicom import Dataset, uid

from dicomnode.dicom import limits
from dicomnode.dicom.comparison import same_values
from dicomnode.dicom.details import KINDS, particulars
from dicomnode.dicom.encoding import START_BYTES, parse, parse_checked, parse_start
from dicomnode.dicom.limits import Unreadable
from dicomnode.dicom.values import text

MANUFACTURER = "dicomnode"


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
    remedy: str = ""  # for that damage, where a second copy would be no better
    unusable: str = ""  # why the pixels of an object that is whole are refused: what follows its name in a message
    plans: list[str] = field(default_factory=list)  # the UIDs that it references
    structure_sets: list[str] = field(default_factory=list)
    detail: dict[str, Any] = field(default_factory=dict)  # by kind: see details.py

    @property
    def kind(self) -> str:
        return KINDS.get(self.sop_class, "")

    @property
    def kind_name(self) -> str:
        return self.kind or uid.UID(self.sop_class).name or self.detail.get("modality") or "Object"

    @property
    def name(self) -> str:
        """For messages."""
        return f"{self.kind_name} '{self.label or self.uid}'"


def silence_pydicom() -> None:
    """For a program's start. pydicom's complaints quote the values, which may name a patient."""
    warnings.filterwarnings("ignore", module="pydicom")
    logging.getLogger("pydicom").disabled = True


def read_header(content: bytes, path: Path, size: int = 0, limit: limits.Limit | None = None) -> Header | None:
    """None for a DICOMDIR. An object that cannot be read whole has `damage`.

    Of an object whose `size` is past the limit, the first `START_BYTES` will do.
    """
    start = 144 + int.from_bytes(content[140:144], "little") if content[128:132] == b"DICM" else 0
    known: dict[str, Any] = {"path": str(path), "digest": hashlib.sha256(memoryview(content)[start:]).hexdigest()}
    try:
        (limit or limits.OBJECT).check(size or len(content))
        dataset = parse_checked(content)
        return None if _is_directory(dataset) else Header(**known | _identity(dataset) | particulars(dataset))
    except Unreadable as fault:
        known |= {"damage": fault.cause, "remedy": fault.remedy}
    except Exception as error:  # pydicom has no one exception for malformed bytes
        known["damage"] = f"it is truncated or malformed ({type(error).__name__})"
    with suppress(Exception):
        if _is_directory(dataset := parse_start(content)):
            return None
        known |= _identity(dataset)
    return Header(**known)


def header_of(path: Path) -> Header | None:
    size = path.stat().st_size
    with path.open("rb") as stream:
        return read_header(stream.read(START_BYTES if size > limits.OBJECT.most else size), path, size)


def same_content(first: Header, second: Header, ignoring: Sequence[str] = ()) -> bool:
    """Whether two objects say the same, whatever their transfer syntaxes, private attributes and bookkeeping."""
    return first.digest == second.digest or same_values(parse(first.path), parse(second.path), ignoring)


def _is_directory(dataset: Dataset) -> bool:
    return dataset.file_meta.get("MediaStorageSOPClassUID") == uid.MediaStorageDirectoryStorage


def _identity(dataset: Dataset) -> dict[str, Any]:
    return {
        "uid": text(dataset, "SOPInstanceUID"),
        "sop_class": text(dataset, "SOPClassUID"),
        "patient_id": unicodedata.normalize("NFC", text(dataset, "PatientID")),
        "patient": f"{text(dataset, 'PatientName').rstrip('^')} {text(dataset, 'PatientBirthDate')}",
        "study": text(dataset, "StudyInstanceUID"),
        "series": text(dataset, "SeriesInstanceUID"),
        "frame": text(dataset, "FrameOfReferenceUID"),
        "label": text(dataset, "SeriesDescription"),
        "model": text(dataset, "ManufacturerModelName"),
        "station": text(dataset, "StationName"),
        "ours": text(dataset, "Manufacturer") == MANUFACTURER,
    }
