"""The CSV of points that --points names."""

import csv
import re
from pathlib import Path

import numpy as np

from dicomnode.errors import Refusal

LARGEST_BYTES = 50 * 2**20
COLUMN = re.compile(r"([xyz])[\s_]*(mm|\(mm\)|\[mm\])?", re.IGNORECASE)


def read_points(path: Path) -> np.ndarray:
    """(n, 3) millimetres from the columns headed x, y and z. Rows above that header are a title."""
    try:
        if path.stat().st_size > LARGEST_BYTES:
            raise Refusal(f"{path} is larger than the limit of {LARGEST_BYTES >> 20} MiB for points.")
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        for delimiter in ",;\t":
            rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter)]
            for start, row in enumerate(rows[:20], 1):
                names = [found[1].lower() if (found := COLUMN.fullmatch(cell)) else "" for cell in row]
                if all(names.count(axis) == 1 for axis in "xyz"):
                    return _values(path, rows, start, names, delimiter)
    except (OSError, csv.Error) as error:
        raise Refusal(f"{path} cannot be read: {error}.") from error
    raise Refusal(f"{path} has no header with the columns x, y and z (mm). Add one, and save it as UTF-8 CSV.")


def _values(path: Path, rows: list[list[str]], start: int, names: list[str], delimiter: str) -> np.ndarray:
    points = []
    for line, row in enumerate(rows[start:], start + 1):
        if not any(row):
            continue
        if any(row[len(names) :]):
            raise Refusal(f"Line {line} of {path} has more values than columns. With decimal commas, separate by ';'.")
        cells = [row[k] if k < len(row) else "" for k in map(names.index, "xyz")]
        try:
            point = [float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")) for cell in cells]
        except ValueError:
            point = [np.nan]
        if not (np.abs(point) < 1e4).all():
            raise Refusal(f"Line {line} of {path} is not three positions in mm: {delimiter.join(cells)!r}.")
        points.append(point)
    if not points:
        raise Refusal(f"{path} has a header but no points.")
    return np.array(points)
