"""The reports as DICOM objects: an Encapsulated PDF, and a Comprehensive SR of findings and measurements."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydicom import Dataset, uid

from dicomnode import __version__
from dicomnode.dicom.encoding import parse
from dicomnode.dicom.header import Header
from dicomnode.dicom.writing import (
    NO_PATIENT,
    PLACEHOLDERS,
    decimals,
    fingerprint,
    fit_character_set,
    item,
    new_object,
    take_over,
)

SCHEME = "99DICOMNODE"
UNITS = {"Gy": "Gy", "cGy": "cGy", "%": "%", "cc": "cm3", "fractions": "{fractions}"}  # in UCUM


@dataclass(frozen=True)
class Finding:
    """Text, a number with its unit, or a group of findings. Its code value is its name in capitals."""

    name: str
    value: str | float | list[Finding] | None  # None is unknown
    unit: str = ""

    def texts(self) -> Iterator[str]:
        if isinstance(self.value, str):
            yield self.value
        elif isinstance(self.value, list):
            yield from (text for inner in self.value for text in inner.texts())


def write_pdf(document: bytes, like: Header, beside: Sequence[str], label: str, series_number: int) -> Dataset:
    """Its UIDs follow from the document's bytes, and from the UIDs of the objects `beside` it."""
    key = fingerprint(like.digest, sorted(beside), hashlib.sha256(document).hexdigest())
    dataset = _in_the_study(like, uid.EncapsulatedPDFStorage, "DOC", key, label, series_number)
    dataset.update(
        item(
            ConversionType="WSD",
            ContentDate=None,
            ContentTime=None,
            AcquisitionDateTime=None,
            BurnedInAnnotation="YES",
            DocumentTitle=label,
            ConceptNameCodeSequence=[],
            MIMETypeOfEncapsulatedDocument="application/pdf",
            EncapsulatedDocument=document + b"\0" * (len(document) % 2),
            EncapsulatedDocumentLength=len(document),
        )
    )
    return dataset


def write_sr(
    root: Finding, like: Header, evidence: Sequence[Header], when: str, key: str, label: str, series_number: int
) -> Dataset:
    """`when` is YYYYMMDDHHMMSS: required, and a retry must give the same."""
    import highdicom as hd

    dataset = _in_the_study(like, uid.ComprehensiveSRStorage, "SR", key, label, series_number)
    fit_character_set(dataset, root.texts())
    sources = [
        item(
            **NO_PATIENT,
            SOPClassUID=h.sop_class,
            SOPInstanceUID=h.uid,
            SeriesInstanceUID=h.series,
            StudyInstanceUID=h.study,
        )
        for h in evidence
    ]
    take_over(dataset, hd.sr.ComprehensiveSR(sources, _content(root, None), is_complete=True, **PLACEHOLDERS))
    scheme = item(CodingSchemeDesignator=SCHEME, CodingSchemeName="dicomnode", CodingSchemeVersion=__version__)
    dataset.update(item(ContentDate=when[:8], ContentTime=when[8:], CodingSchemeIdentificationSequence=[scheme]))
    return dataset


def _content(finding: Finding, relation: str | None = "CONTAINS") -> Any:
    from highdicom import sr

    name, value = sr.CodedConcept(finding.name.upper().replace(" ", "_"), SCHEME, finding.name), finding.value
    if value is None or isinstance(value, str):
        return sr.TextContentItem(name, value or "unknown", relation)
    if isinstance(value, list):
        group = sr.ContainerContentItem(name, is_content_continuous=False, relationship_type=relation)
        group.ContentSequence = sr.ContentSequence([_content(inner) for inner in value])
        return group
    unit = sr.CodedConcept(UNITS[finding.unit], "UCUM", finding.unit)
    number = sr.NumContentItem(name, value, unit, relationship_type=relation)
    (number.MeasuredValueSequence[0].NumericValue,) = decimals(value)
    return number


def _in_the_study(like: Header, sop_class: str, modality: str, key: str, label: str, series_number: int) -> Dataset:
    """A document has no frame of reference."""
    dataset = new_object(parse(like.path, pixels=False), sop_class, modality, key, label, series_number)
    del dataset.FrameOfReferenceUID, dataset.PositionReferenceIndicator
    return dataset
