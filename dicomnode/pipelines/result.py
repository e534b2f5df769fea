"""What every pipeline returns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydicom import Dataset

from dicomnode import __version__
from dicomnode.dicom.header import Header
from dicomnode.dicom.slices import Slices

NOTICE = "Research software, not a cleared medical device. Not for clinical decisions without independent checks."


@dataclass(frozen=True, eq=False)
class Result:
    summary: dict[str, Any]
    patient: Header | None  # any object of theirs, for the report's heading
    objects: Iterable[Dataset | Slices | Path]  # may be computed as it is read, and so read only once
    points: list[dict[str, float]] | None


def provenance(pipeline: str, parameters: dict[str, Any], device: str, inputs: Sequence[Header]) -> dict[str, Any]:
    return {
        "pipeline": pipeline,
        "notice": NOTICE,
        "version": __version__,
        "device": device,
        "parameters": parameters,
        "inputs": used(inputs),
    }


def used(inputs: Sequence[Header]) -> list[dict[str, str]]:
    found = {(h.kind, h.series if h.kind == "CT" else h.uid): None for h in inputs}
    return [{"kind": kind, "uid": uid} for kind, uid in found]


def digests(headers: Iterable[Header]) -> list[str]:
    return [header.digest for header in headers]


def rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 4)
