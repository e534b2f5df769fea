"""Small charts as vector drawings. Their labels are ours: a name from DICOM goes into a caption."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike
from reportlab.graphics.shapes import Circle, Drawing, Group, Line, Polygon, PolyLine, String
from reportlab.lib.colors import HexColor
from reportlab.pdfbase.pdfmetrics import stringWidth

from dicomnode.report.colours import BLACK

PAGE, FONT, SIZE = 510, "Helvetica", 6.5  # in points
DASHES: dict[str, Any] = {"solid": None, "dashed": [3, 2], "dotted": [1, 1.5]}
LEFT, BOTTOM, RIGHT, TOP = 33, 21, 7, 11


class Chart:
    """An axis is its label, with the unit, and the values that it must hold."""

    def __init__(
        self,
        width: float,
        height: float,
        x: tuple[str, ArrayLike],
        y: tuple[str, ArrayLike],
        title: str = "",
        whole_x: bool = False,
    ) -> None:
        self.drawing = Drawing(width, height)
        self._corner, self._size = np.array([LEFT, BOTTOM]), np.array([width - LEFT - RIGHT, height - BOTTOM - TOP])
        self._low, self._high = np.array([[np.min(values), np.max(values)] for _, values in (x, y)], float).T
        (left, bottom), (right, top) = self._corner, self._corner + self._size
        grid: dict[str, Any] = {"strokeColor": HexColor("#e4e4e4"), "strokeWidth": 0.4}
        for tick, at in self._ticks(0, whole_x):
            self._add(Line(at, bottom, at, top, **grid), _label(at, bottom - 8, tick, "middle"))
        for tick, at in self._ticks(1, False):
            self._add(Line(left, at, right, at, **grid), _label(left - 3.5, at - 2, tick, "end"))
        self._add(
            PolyLine([left, top, left, bottom, right, bottom], strokeWidth=0.5),
            _label((left + right) / 2, 3, x[0], "middle"),
            Group(_label(0, 0, y[0], "middle"), transform=(0, 1, -1, 0, 7, (bottom + top) / 2)),
            String(left, top + 4, title, fontName=f"{FONT}-Bold", fontSize=SIZE),
        )

    def _ticks(self, axis: int, whole: bool) -> list[tuple[str, float]]:
        low, high = self._low[axis], self._high[axis]
        most = int(np.clip(self._size[axis] // (20, 12)[axis], 2, 10))
        ticks = np.array(MaxNLocator(most, steps=[1, 2, 2.5, 5, 10], integer=whole).tick_values(low, high))
        shares = (ticks - low) / (high - low)
        return [
            (f"{round(tick, 6) + 0.0:g}", float(self._corner[axis] + share * self._size[axis]))
            for tick, share in zip(ticks, shares, strict=True)
            if -1e-6 <= share <= 1 + 1e-6
        ]

    def _add(self, *shapes: Any) -> None:
        for shape in shapes:
            self.drawing.add(shape)

    def _placed(self, x: ArrayLike, y: ArrayLike) -> np.ndarray:
        shares = (np.column_stack([x, y]) - self._low) / (self._high - self._low)
        return np.asarray((self._corner + shares.clip(0, 1) * self._size).round(2))

    def line(self, x: ArrayLike, y: ArrayLike, colour: str, style: str = "solid", width: float = 0.9) -> None:
        points = self._placed(x, y).ravel().tolist()
        self._add(PolyLine(points, strokeColor=HexColor(colour), strokeWidth=width, strokeDashArray=DASHES[style]))

    def area(self, first: tuple[ArrayLike, ArrayLike], second: tuple[ArrayLike, ArrayLike], colour: str) -> None:
        """Between two curves."""
        points = np.r_[self._placed(*first), self._placed(*second)[::-1]].ravel().tolist()
        self._add(Polygon(points, fillColor=HexColor(colour), strokeColor=HexColor(colour), strokeWidth=0.3))

    def dots(self, x: ArrayLike, y: ArrayLike, colour: str, radius: float = 1.3) -> None:
        self._add(*(Circle(a, b, radius, fillColor=HexColor(colour), strokeColor=None) for a, b in self._placed(x, y)))


def padded(values: ArrayLike, least_span: float) -> list[float]:
    """The limits of an axis. With the least span, noise does not look like a trend."""
    low, high = float(np.min(values)), float(np.max(values))
    half = 0.55 * max(high - low, least_span)
    return [(low + high) / 2 - half, (low + high) / 2 + half]


def side_by_side(charts: Sequence[Chart], columns: int) -> Drawing:
    width, height = charts[0].drawing.width, charts[0].drawing.height
    rows = -(-len(charts) // columns)
    drawing = Drawing(width * columns, height * rows)
    for k, chart in enumerate(charts):
        shift = k % columns * width, (rows - 1 - k // columns) * height
        drawing.add(Group(*chart.drawing.contents, transform=(1, 0, 0, 1, *shift)))
    return drawing


def key(*entries: tuple[str, str, str]) -> Drawing:
    """One line of a legend, from each entry's words, colour and style: one of DASHES, or area."""
    drawing, x = Drawing(PAGE, 12), 1.0
    for words, colour, style in entries:
        if style == "area":
            drawing.add(Line(x, 6, x + 16, 6, strokeColor=HexColor(colour), strokeWidth=6))
        else:
            drawing.add(Line(x, 6, x + 16, 6, strokeColor=HexColor(colour), strokeDashArray=DASHES[style]))
        drawing.add(_label(x + 19, 3.7, words, "start"))
        x += 29 + 1.12 * stringWidth(words, FONT, SIZE)  # a browser's font may be wider
    return drawing


def _label(x: float, y: float, words: str, anchor: Literal["start", "middle", "end"]) -> String:
    return String(x, y, words, fontName=FONT, fontSize=SIZE, textAnchor=anchor, fillColor=HexColor(BLACK))
