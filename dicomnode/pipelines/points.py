"""The CSV of points that --points names."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from dicomnode.errors import Refusal
from dicomnode.pipelines.typed import NOT_DECODED, Row, excerpt, number, read_lines, rows_of, separator_of

LARGEST_BYTES = 50 * 2**20
FARTHEST_MM = 1e4
AXES = {"x", "y", "z"}
OURS = {"mm", "lps", "pos", "position", "coord", "coordinate"}  # words that an axis's title may add
UNITS = {"cm", "centimetres", "centimeters", "metres", "meters", "inch", "inches", "voxels", "pixels"}
SYSTEMS = {"ras", "las", "lpi", "rai", "rps", "iec", "ijk"}
CELL_UNITS = UNITS | {"m", "voxel", "pixel", "px"}  # too common in a title's prose
LABELS = {"unit", "units", "coordinate", "coordinates", "coordinatesystem", "system", "space", "frame", "orientation"}
TOTALS = {"total", "totals", "sum", "summe", "grand total"}
PLAIN = re.compile(r"#?[\w\s()\[\]/,.]*")  # -x and x' are other things than x
THOUSANDS = re.compile(r"\W?[1-9]([.,])\d{3}")  # more thousands than that are no position


def read_points(path: Path) -> np.ndarray:
    """(n, 3) LPS millimetres from the columns headed x, y and z. Rows above that header are a title."""
    lines = read_lines(path, str(path), LARGEST_BYTES)
    separator = separator_of(lines, ",;\t|", lambda rows: any(map(_is_header, rows)))
    rows = rows_of(lines, separator, str(path)) if separator else iter(())
    titles: list[tuple[int, str]] = []
    for line, row in rows:
        if _is_header(row):
            _check_header(path, titles, line, row)
            return _values(path, rows, row, separator)
        titles.append((line, " ".join(row)))
    raise Refusal(
        f"{path} has no header with the columns x, y and z, once each. Add one, give patient (LPS) millimetres, and "
        "separate by commas, semicolons or tabs."
    )


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", re.sub(r"^([xyz])(?=[mc]m)|\bin (?=\w)", r"\1 ", text.lower())))


def _columns(row: Row, beside: set[str]) -> list[int]:
    """Of x, y and z, or none."""
    named = [_words(cell) - beside if PLAIN.fullmatch(cell) else set() for cell in row]
    return [named.index({axis}) for axis in "xyz"] if all(named.count({axis}) == 1 for axis in AXES) else []


def _axes(row: Row) -> list[int]:
    return _columns(row, {"mm", "lps"}) or _columns(row, OURS)


def _is_header(row: Row) -> bool:
    has_axes = set("".join(row).lower()) >= AXES  # a quick no for the rows of a large file without a header
    return has_axes and bool(_axes(row) or _columns(row, OURS | CELL_UNITS | SYSTEMS))


def _check_header(path: Path, titles: list[tuple[int, str]], line: int, header: Row) -> None:
    """What the axes' own titles say outweighs a title row, and another column may have its own unit."""
    if not _axes(header):
        _refuse_foreign(path, line, _words(" ".join(header)) & (CELL_UNITS | SYSTEMS))
    said = set.intersection(*(_words(header[k]) for k in _axes(header)))
    foreign = (set() if "mm" in said else UNITS) | (set() if "lps" in said else SYSTEMS)
    for cell in header:
        if _words(cell) <= LABELS | OURS | foreign:
            _refuse_foreign(path, line, _words(cell) & foreign)
    for above, title in titles:
        title = re.sub(r"(?i)(coordinatesystem\W*)0\b", r"\1RAS", title)  # as 3D Slicer's .fcsv has it
        title = re.sub(r"(?i)(coordinatesystem\W*)2\b", r"\1IJK", title)
        title = re.sub(r"(?i)(\bunits?\W+|[(\[])m\b", " metres", title)
        _refuse_foreign(path, above, _words(title) & foreign)


def _refuse_foreign(path: Path, line: int, words: set[str]) -> None:
    if words:
        remedy = "negate x and y" if "ras" in words else "convert them"
        raise Refusal(
            f"Line {line} of {path} says '{min(words).upper() if words & SYSTEMS else min(words)}', but points must be "
            f"patient (LPS) millimetres. If they are not, {remedy}. Then title them x_mm_lps, y_mm_lps and z_mm_lps."
        )


def _values(path: Path, rows: Iterator[tuple[int, Row]], header: Row, separator: str | None) -> np.ndarray:
    columns = _axes(header)
    points: list[list[float]] = []
    labels = [k for k, title in enumerate(header) if _words(title) and _words(title) <= LABELS]
    titled = max(k for k, title in enumerate(header, 1) if title)
    doubtful: dict[str, tuple[int, str]] = {}
    marks: set[str] = set()
    for line, row in rows:
        cells = [row[k] if k < len(row) else "" for k in columns]
        point = [number(cell) for cell in cells]
        if any(row[len(header) :]) or (separator == "," and any(cell.isdigit() for cell in row[titled:])):
            raise Refusal(f"Line {line} of {path} has more values than columns. With decimal commas, separate by ';'.")
        for k in labels:
            _refuse_foreign(path, line, _words("".join(row[k : k + 1])) & (CELL_UNITS | SYSTEMS))
        if not all(abs(value) < FARTHEST_MM for value in point):
            _refuse_foreign(path, line, _words(" ".join(cells)) & (CELL_UNITS | SYSTEMS))
            if row == header or all(_words(cell) == {"mm"} for cell in cells):
                continue
            remedy = "Save it as CSV UTF-8" if NOT_DECODED.search("".join(cells)) else "Give three plain numbers"
            raise Refusal(
                f"Line {line} of {path} is not a position within {FARTHEST_MM:.0f} mm: {excerpt(' | '.join(row))}. "
                f"{remedy}, or delete the line."
            )
        for cell in cells:
            if found := THOUSANDS.fullmatch(cell):
                doubtful.setdefault(found[1], (line, cell))
            else:
                marks.add(max(",.", key=cell.rfind) if "," in cell or "." in cell else "")
        if len(points) > 1 and not TOTALS.isdisjoint(map(str.lower, row)):
            raise Refusal(f"Line {line} of {path} is a total and not a point. Delete it, or rename the point.")
        points.append(point)
    _check_marks(path, doubtful.items(), marks - {""})
    if not points:
        raise Refusal(f"{path} has a header but no points.")
    return np.array(points)


def _check_marks(path: Path, doubtful: Iterable[tuple[str, tuple[int, str]]], marks: set[str]) -> None:
    """1,234 is a decimal only where the other numbers show that the comma is the file's decimal mark."""
    for mark, (line, cell) in doubtful:
        if (marks or {"."}) != {mark}:
            raise Refusal(
                f"In line {line} of {path}, the '{mark}' of {cell} could mark decimals or thousands. Write all numbers "
                "with decimal points, and without thousands marks."
            )
