"""A table that someone typed or saved from a spreadsheet: its lines, cells and numbers."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dicomnode.errors import Refusal

if TYPE_CHECKING:
    from _csv import Reader

Row = list[str]
NOT_DECODED = re.compile(r"\\x[89a-f][0-9a-f]")  # what read_lines leaves of a code page's own letters
GROUPED = re.compile(
    r"[-+]?[1-9]\d{0,2}([,.'\N{RIGHT SINGLE QUOTATION MARK}\s])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?",
)
_STATED = re.compile(r'"?sep=([\t;,| ])["\t;, ]*', re.IGNORECASE)
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_SAMPLE_LINES = 1000


def read_bytes(path: Path, name: str, largest_bytes: int) -> bytes:
    """`name` is what messages call the file."""
    try:
        with path.open("rb") as file:
            data = file.read(largest_bytes + 1)
    except OSError as error:
        raise Refusal(f"Cannot read {name}: {error.strerror}.") from error
    if len(data) > largest_bytes:
        raise Refusal(f"The limit for {name} is {largest_bytes >> 20} MiB. Check that it is the right file, or cut it.")
    return data


def read_lines(path: Path, name: str, largest_bytes: int) -> list[str]:
    """Of UTF-8 or UTF-16. Numbers and keywords are ASCII, so they are also read from any code page."""
    data = read_bytes(path, name, largest_bytes)
    if data.startswith(_WORKBOOKS):
        raise Refusal(f"Cannot read {name}: it is a workbook, a document or a zip. Save it as CSV UTF-8.")
    return re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data), "backslashreplace"))


def separator_of(lines: list[str], separators: str, score: Callable[[Iterable[Row]], int]) -> str | None:
    """The one in Excel's line `sep=;`, or else the first under which the top rows score best, and above 0."""
    if lines and (stated := _STATED.fullmatch(lines[0])):
        return stated[1]
    head = [line[:10_000] for line in lines[:_SAMPLE_LINES]]
    scores = {s: score(_cells(next(_reader([line], s), [])) for line in head) for s in separators}
    best = max(separators, key=scores.__getitem__)
    return best if scores[best] else None


def rows_of(lines: list[str], separator: str, name: str) -> Iterator[tuple[int, Row]]:
    """The rows that are not empty, each with the number of its first line."""
    reader, line = _reader(lines, separator), 1
    try:
        for row in reader:
            if reader.line_num > line and _swallows_rows(lines[line - 1 : reader.line_num], separator):
                raise Refusal(f"Line {line} of {name} opens a quotation that runs over further rows. Remove the mark.")
            if any(cells := _cells(row)) and not (line == 1 and _STATED.fullmatch(lines[0])):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise Refusal(
            f"Line {line} of {name} is not a row of a table: {error}. Check its quotation marks, and save it as CSV."
        ) from error


def _reader(lines: list[str], separator: str, strict: bool = False) -> "Reader":
    return csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=strict)


def _cells(row: Row) -> Row:
    return [cell.strip().strip("\N{ZERO WIDTH NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\x1a") for cell in row]


def _swallows_rows(lines: list[str], separator: str) -> bool:
    """Of one row's lines. A cell may hold line breaks, but a stray mark or two dittos would hide whole rows in it."""
    if not any(lines[1:]):
        return False
    row = next(_reader(lines, separator, strict=True))
    inner = [part for cell in row for part in cell.split("\n")[1:]]
    return any(part.count(separator) >= max(len(row) - 1, 2) and re.search(r"\d", part) for part in inner)


def number(cell: str) -> float:
    """NaN for anything but a finite number. One comma or point alone is the decimal mark."""
    cell = cell.replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-").lstrip("'")
    try:
        value = np.nan if "_" in cell else float(cell.replace(",", "."))
    except ValueError:
        grouped = GROUPED.fullmatch(cell)
        value = float(cell.replace(grouped[1], "").replace(",", ".")) if grouped else np.nan
    return value if abs(value) < 1e30 else np.nan


def numbers(cells: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(number, cells), float)


def as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula, also where it splits the line at a ';' or a tab."""
    parts = " ".join(cell.split()).split(";")
    return ";".join(f"'{part}" if part.lstrip(' "')[:1] in tuple("=+-@") else part for part in parts)


def excerpt(text: str) -> str:
    """Enough to find it again, on one line and without control characters."""
    text = " ".join(text[:200].split())
    return repr(text if len(text) <= 40 else text[:37] + "...")
