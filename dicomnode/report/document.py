"""A report as a list of blocks, from which both the HTML and the PDF are made. All its text is plain text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from reportlab.graphics.shapes import Drawing

from dicomnode.dicom.header import Header
from dicomnode.dicom.series import day_of

Level = Literal["alert", "caution", "clear", "note"]


class Span(NamedTuple):
    text: str
    style: Literal["", "strong", "small"] = ""


Text = str | list[str | Span]


def spans(text: Text) -> list[Span]:
    return [Span(part) if isinstance(part, str) else part for part in ([text] if isinstance(text, str) else text)]


@dataclass(frozen=True)
class Banner:
    text: Text
    level: Level


@dataclass(frozen=True)
class Heading:
    text: str
    level: Literal[1, 2, 3] = 2


@dataclass(frozen=True)
class Paragraph:
    text: Text
    small: bool = False


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]  # may be empty
    rows: Sequence[Sequence[Text]]
    words: Sequence[int] = (0,)  # the columns that hold words, and not numbers
    levels: Sequence[Level | None] = ()  # of each row


@dataclass(frozen=True)
class Bitmap:
    content: bytes
    kind: Literal["jpeg", "png", "webp"]
    size: tuple[int, int]


@dataclass(frozen=True)
class Picture:
    image: Bitmap | Drawing
    alt: str
    title: str = ""
    share: float = 1.0  # of the page's width
    moving: Bitmap | None = None  # shown in its place on a screen


@dataclass(frozen=True)
class Gallery:
    pictures: Sequence[Picture]
    columns: int


class Contents:
    """Links to the parts, on a screen."""


Block = Contents | Banner | Heading | Paragraph | Bullets | Table | Picture | Gallery


@dataclass(frozen=True)
class Document:
    title: str
    patient: str
    blocks: Sequence[Block]


def number(value: float | None, digits: int = 2) -> str:
    return "unknown" if value is None else f"{value:z.{digits}f}"


def percent(share: float | None) -> str:
    """What is nearly whole, or nearly nothing, is not rounded to it."""
    if share is None:
        return "unknown"
    return f"{share:.1%}" if 0.995 <= share < 0.999 or 0.001 <= share < 0.005 else f"{share:.0%}"


def ranged(row: Mapping[str, Any], key: str, digits: int = 1) -> Text:
    """A value with its interval."""
    if row["low"] is None:
        return number(row[key], digits)
    low, high = (number(row[end], digits) for end in ("low", "high"))
    between = "\N{NO-BREAK SPACE}to\N{NO-BREAK SPACE}" if low.startswith("-") else "\N{EN DASH}"
    return [Span(number(row[key], digits), "strong"), " ", Span(f"({low}{between}{high})", "small")]


def whose(patient: Header | None) -> str:
    if patient is None:
        return ""
    return f"{patient.patient.replace('^', ' ').strip() or '(no name)'} · ID {patient.patient_id or '(none)'}"


def scanned(ct: Header | None) -> str:
    """A report has the dates of its images and none of its own, so that a retry gives the same object."""
    return f"CT of {(ct and day_of(ct.when)) or 'an unknown date'}"


def provenance(summary: Mapping[str, Any]) -> list[Block]:
    given = {name: value for name, value in summary["parameters"].items() if value not in (None, [], {})}
    rows = [
        ["Version", f"dicomnode {summary['version']} on {summary['device']}"],
        ["Parameters", ", ".join(f"{name} = {value}" for name, value in given.items())],
        *([each["kind"], each["uid"]] for each in summary["inputs"]),
    ]
    return [Heading("Versions, parameters and inputs"), Table([], rows, (0, 1))]
