"""A document as a PDF on A4. The same document gives the same bytes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import cache
from io import BytesIO
from typing import Any
from xml.sax.saxutils import escape

import numpy as np
from reportlab import platypus, rl_config
from reportlab.graphics.shapes import Drawing, Group
from reportlab.lib.colors import HexColor
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.ttfonts import TTFont

from dicomnode.pipelines.result import NOTICE
from dicomnode.report.anatomy import FONTS
from dicomnode.report.charts import PAGE
from dicomnode.report.colours import LEVELS
from dicomnode.report.document import (
    Banner,
    Bitmap,
    Block,
    Bullets,
    Document,
    Gallery,
    Heading,
    Paragraph,
    Picture,
    Table,
    Text,
    spans,
)

SANS, BOLD = "DejaVuSans", "DejaVuSans-Bold"
# DejaVu has no East Asian letters. A reader of PDFs supplies these fonts, each for the letters of its character set.
EAST_ASIAN = {"shift_jis": "HeiseiKakuGo-W5", "gbk": "STSong-Light", "euc_kr": "HYGothic-Medium"}
CELL, PADDING = 6.8, 2.5
BODY = ParagraphStyle("body", fontName=SANS, fontSize=8, leading=10.5, spaceAfter=4, bulletFontName=SANS)
SMALL = ParagraphStyle("small", BODY, fontSize=CELL, leading=8.8, textColor=HexColor("#444444"))
CAPTION = ParagraphStyle("caption", BODY, fontName=BOLD, fontSize=CELL, leading=8.2, spaceAfter=1)
WORDS = ParagraphStyle("words", BODY, fontSize=CELL, leading=8.2, spaceAfter=0)
NUMBERS = ParagraphStyle("numbers", WORDS, alignment=2)
BULLET = ParagraphStyle("bullet", BODY, leftIndent=10, spaceAfter=2)
HEADINGS = {
    level: ParagraphStyle(str(level), BODY, fontName=BOLD, fontSize=size, leading=size * 1.2, spaceBefore=size * 0.8)
    for level, size in ((1, 15), (2, 11), (3, 8.5))
}


def as_pdf(document: Document) -> bytes:
    def footer(canvas: Any, template: Any) -> None:
        text = platypus.Paragraph(f"{_marked(document.patient[:110])} · page {template.page}<br/>{NOTICE}", SMALL)
        text.wrapOn(canvas, PAGE, 40)
        text.drawOn(canvas, margin, 16)

    _letters()
    content, margin = BytesIO(), (A4[0] - PAGE) / 2
    sides = {"leftMargin": margin - 6, "rightMargin": margin - 6, "topMargin": 30, "bottomMargin": 40}  # 6 is padding
    about = {"title": document.title, "author": "dicomnode", "creator": "dicomnode", "invariant": True}
    template = platypus.SimpleDocTemplate(content, pagesize=A4, **sides, **about)  # type: ignore[arg-type]
    template.build([each for block in document.blocks for each in _flowables(block)], footer, footer)
    return content.getvalue()


@cache
def _letters() -> frozenset[int]:
    """Those of our own font, once all fonts are registered."""
    rl_config.useA85 = 0  # which would make each picture a quarter larger
    fonts = [TTFont(name, FONTS / f"{name}.ttf") for name in (SANS, BOLD)]
    for font in (*fonts, *map(UnicodeCIDFont, EAST_ASIAN.values())):
        pdfmetrics.registerFont(font)
    return frozenset(fonts[0].face.charToGlyph) & frozenset(fonts[1].face.charToGlyph)


def _font_of(letter: str) -> str:
    if ord(letter) in _letters():
        return ""
    return next((font for encoding, font in EAST_ASIAN.items() if letter.encode(encoding, "ignore")), "")


def _marked(text: Text) -> str:
    parts = []
    for words, style in spans(text):
        runs = ((font, escape("".join(run))) for font, run in itertools.groupby(words, _font_of))
        marked = "".join(f'<font name="{font}">{run}</font>' if font else run for font, run in runs)
        wrapper = {"strong": f'<font name="{BOLD}">{{}}</font>', "small": '<font size="6" color="#444444">{}</font>'}
        parts.append(wrapper.get(style, "{}").format(marked))
    return "".join(parts)


def _flowables(block: Block) -> Iterator[platypus.Flowable]:
    match block:
        case Banner(text, level):
            edge, ground = map(HexColor, LEVELS[level])
            style: Any = [("BACKGROUND", (0, 0), (0, 0), ground), ("LINEBEFORE", (0, 0), (0, 0), 3, edge)]
            cell = platypus.Paragraph(_marked(text), BODY)
            yield platypus.Table([[cell]], [PAGE], style=style, spaceAfter=3, splitInRow=1)
        case Heading(text, level):
            yield platypus.CondPageBreak((0, 230, 330)[level - 1])  # room for what belongs to it
            yield platypus.Paragraph(_marked(text), HEADINGS[level])
        case Paragraph(text, small):
            yield platypus.Paragraph(_marked(text), SMALL if small else BODY)
        case Bullets(items):
            yield from (platypus.Paragraph(_marked(item), BULLET, "•") for item in items)
        case Table() if block.rows:
            yield _table(block)
        case Picture():
            yield platypus.KeepTogether([*_picture(block, PAGE * block.share), platypus.Spacer(1, 3)])
        case Gallery(pictures, columns):
            yield from (_row(pictures[k : k + columns], PAGE / columns) for k in range(0, len(pictures), columns))


def _picture(picture: Picture, width: float) -> list[platypus.Flowable]:
    image, shown = picture.image, list[platypus.Flowable]()
    if picture.title:
        shown.append(platypus.Paragraph(_marked(picture.title), CAPTION))
    if isinstance(image, Bitmap):
        height = width * image.size[1] / image.size[0]
        return [*shown, platypus.Image(BytesIO(image.content), width, height, hAlign="LEFT")]
    scale = width / image.width
    return [*shown, Drawing(width, image.height * scale, Group(*image.contents, transform=(scale, 0, 0, scale, 0, 0)))]


def _row(pictures: Sequence[Picture], width: float) -> platypus.Table:
    edges = {"LEFT": 0, "RIGHT": 3, "TOP": 2, "BOTTOM": 0}
    style: Any = [(f"{edge}PADDING", (0, 0), (-1, -1), points) for edge, points in edges.items()]
    style.append(("VALIGN", (0, 0), (-1, -1), "BOTTOM"))
    cells = [_picture(picture, width - 3) for picture in pictures]
    return platypus.Table([cells], [width] * len(cells), style=style, hAlign="LEFT", spaceAfter=2)


def _table(table: Table) -> platypus.Table:
    head = [[f'<font name="{BOLD}">{_marked(title)}</font>' for title in table.header]] if table.header else []
    cells = [
        [platypus.Paragraph(text, WORDS if k in table.words else NUMBERS) for k, text in enumerate(row)]
        for row in (*head, *([*map(_marked, row)] for row in table.rows))
    ]
    whole = (0, 0), (-1, -1)
    style: Any = [("LINEBELOW", *whole, 0.3, HexColor("#cccccc")), ("VALIGN", *whole, "TOP")]
    style += [(f"{edge}PADDING", *whole, PADDING) for edge in ("LEFT", "RIGHT")]
    style += [(f"{edge}PADDING", *whole, 1.5) for edge in ("TOP", "BOTTOM")]
    style += [("VALIGN", (0, 0), (-1, 0), "BOTTOM")] * len(head)
    tinted = ((row, level) for row, level in enumerate(table.levels, len(head)) if level)
    style += [("BACKGROUND", (0, row), (-1, row), HexColor(LEVELS[level][1])) for row, level in tinted]
    widths = _widths(table, cells)
    return platypus.Table(cells, widths, style=style, repeatRows=len(head), hAlign="LEFT", spaceAfter=5)


def _widths(table: Table, cells: list[list[platypus.Paragraph]]) -> list[float]:
    """As far as there is room, these stay on one line: words, then numbers, then other cells, then titles."""

    def width(cell: platypus.Paragraph) -> float:
        return sum(pdfmetrics.stringWidth(part.text, part.fontName, part.fontSize) for part in cell.frags)

    room = PAGE - (2 * PADDING + 0.5) * len(cells[0])
    least = np.array([[cell.minWidth() for cell in row] for row in cells]).max(0).clip(max=room / 4)
    wanted = np.array([[*map(width, row)] for row in cells[bool(table.header) :]]).max(0).clip(least, None)
    titled = np.maximum(wanted, [*map(width, cells[0])])
    numbers_whole = np.where(np.isin(np.arange(len(least)), table.words), least, wanted)
    fitting = [
        (a, b) for a, b in itertools.pairwise([0 * least, least, numbers_whole, wanted, titled]) if a.sum() <= room
    ]
    low, high = fitting[-1]
    widest = max(cap for cap in range(int(room) + 1) if np.clip(cap, low, high).sum() <= room)
    return list(np.clip(widest, low, high) + 2 * PADDING + 0.5)
