"""Planes of the patient as pictures, each with its sides marked and a scale bar.

They are painted pixel by pixel, since a course's report has hundreds.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageDraw, ImageFont

from dicomnode.geometry.sections import CUTS, SIDES, lines_of
from dicomnode.pipelines.views import View
from dicomnode.report.document import Bitmap

FONTS = Path(matplotlib.get_data_path(), "fonts", "ttf")
WIDTH, TALLEST, GAP, TITLE, BAR = 1200, 480, 8, 22, 96  # in pixels
FINER = 2  # lines are drawn so many times larger, and reduced
SOFT_TISSUE, WIDE, LUNG = (-350, 450), (-1000, 600), (-1000, 400)  # in HU
UNSEEN = (38, 38, 58)
DASHED, DASH = {"envelopes"}, 9 * FINER  # layers; pixels
Stroke = tuple[str, str, float]  # a view's layer, a colour and a width


@dataclass(frozen=True)
class Wash:
    """Colour over the anatomy, which fades out toward a value of 0."""

    label: str
    low: float
    high: float
    colours: str
    opaque_from: float = 0.4  # as a share of `high`
    opacity: float = 0.8

    def over(self, pixels: np.ndarray, values: np.ndarray) -> np.ndarray:
        values = np.nan_to_num(values.astype(np.float32))
        colour = 255 * matplotlib.colormaps[self.colours]((values - self.low) / (self.high - self.low))[..., :3]
        alpha = self.opacity * (np.abs(values) / (self.opaque_from * self.high)).clip(0, 1)[..., None]
        return np.asarray(pixels * (1 - alpha) + colour * alpha)

    def bar(self, height: int) -> Image.Image:
        image, tall = Image.new("RGB", (BAR, height), "white"), height - TITLE - 12
        values = np.linspace(self.high, self.low, tall)[:, None].repeat(16, 1)
        image.paste(Image.fromarray(self.over(np.full((tall, 16, 3), 110), values).astype(np.uint8)), (4, TITLE))
        draw = ImageDraw.Draw(image)
        for tick in MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]).tick_values(self.low, self.high):
            if self.low <= tick <= self.high:
                y = TITLE + (tall - 1) * (self.high - tick) / (self.high - self.low)
                draw.line([20, y, 24, y], "black")
                draw.text((27, y), f"{round(tick, 6) + 0.0:g}", "black", _font(14), "lm")
        words = Image.new("RGB", (height, 20), "white")
        ImageDraw.Draw(words).text((height / 2, 10), self.label, "black", _font(14), "mm")
        image.paste(words.rotate(90, expand=True), (BAR - 22, 0))
        return image

    def scale(self, line: str, meaning: str) -> Image.Image:
        """A level bar for a gallery, beside the colour of its contours."""
        image, long = Image.new("RGB", (WIDTH, 24), "white"), 240
        values = np.linspace(self.low, self.high, long)[None].repeat(16, 0)
        image.paste(Image.fromarray(self.over(np.full((16, long, 3), 110), values).astype(np.uint8)), (110, 4))
        draw = ImageDraw.Draw(image)
        draw.line([long + 170, 12, long + 200, 12], line, 3)
        for x, words, anchor in (
            (104, f"{self.label}  {self.low:g}", "rm"),
            (long + 116, f"{self.high:g}", "lm"),
            (long + 208, meaning, "lm"),
        ):
            draw.text((x, 12), words, "black", _font(14), anchor)
        return image


def grey(hounsfield: np.ndarray, window: tuple[float, float]) -> np.ndarray:
    level = 255 * ((hounsfield.astype(np.float32) - window[0]) / (window[1] - window[0])).clip(0, 1)
    return np.where(np.isnan(level)[..., None], UNSEEN, level[..., None])


def chequered(view: View, window: tuple[float, float], square_mm: float = 30.0) -> np.ndarray:
    """The CBCT's squares are warm and the deformed CT's cool. Beyond the CBCT's field of view there is neither."""
    cbct, ct = view.layers["image"], view.layers["deformed"]
    rows, columns = np.indices(cbct.shape) * view.step_mm // square_mm
    is_ct = ((rows + columns) % 2 == 1) & ~np.isnan(cbct)
    return np.where(is_ct[..., None], grey(ct, window) * [0.84, 0.94, 1], grey(cbct, window) * [1, 0.96, 0.86])


def panel(view: View, pixels: np.ndarray, pixels_per_mm: float, strokes: Sequence[Stroke] = ()) -> Image.Image:
    zoom = pixels_per_mm * view.step_mm
    width, height = (max(round(count * zoom), 1) for count in pixels.shape[1::-1])
    finer = FINER if strokes else 1
    image = Image.fromarray(pixels.astype(np.uint8)).resize((width * finer, height * finer), Image.Resampling.BILINEAR)
    draw = ImageDraw.Draw(image)
    for layer, colour, thickness in strokes:
        for line in lines_of((view.layers[layer] + 0.5) * zoom * finer):
            for part in _dashes(line) if layer in DASHED else [line]:
                draw.line(part.ravel().tolist(), colour, round(thickness * finer))
    image = image.reduce(finer)

    draw, size = ImageDraw.Draw(image), 15 if width > 220 else 12
    places = (3, height / 2, "lm"), (width - 3, height / 2, "rm"), (width / 2, 3, "mt"), (width / 2, height - 3, "mb")
    for letter, (x, y, anchor) in zip(SIDES[view.plane], places, strict=True):
        draw.text((x, y), letter, "white", _font(size, True), anchor, stroke_width=2, stroke_fill="black")
    length = max((mm for mm in (2, 5, 10, 20, 50, 100) if mm * pixels_per_mm <= width / 3.5), default=1)
    draw.rectangle([5, height - 9, 7 + length * pixels_per_mm, height - 4], "white", "black")
    draw.text((6, height - 12), f"{length} mm", "white", _font(size - 2), "ls", stroke_width=2, stroke_fill="black")
    return image


def strip(
    views: Sequence[View],
    pixels: Sequence[np.ndarray],
    strokes: Sequence[Stroke] = (),
    wash: Wash | None = None,
    title: str = "",
) -> Image.Image:
    """Side by side, at one scale."""
    tall_mm, wide_mm = np.array([np.multiply(view.layers["image"].shape, view.step_mm) for view in views]).T
    room = WIDTH - GAP * (len(views) - 1) - (BAR + GAP) * bool(wash)
    scale = min(room / wide_mm.sum(), TALLEST / tall_mm.max())
    panels = [panel(view, each, scale, strokes) for view, each in zip(views, pixels, strict=True)]
    height = max(TITLE + max(each.height for each in panels), 260 * bool(wash))
    image, x = Image.new("RGB", (WIDTH, height), "white"), 0
    for view, each in zip(views, panels, strict=True):
        where = f"{'xyz'[CUTS[view.plane]]} = {view.position_mm:z.0f} mm"
        words = f"{view.plane.capitalize()}, {where}{title}"
        if _font(14).getlength(words) > each.width:
            words = view.plane.capitalize()[: max(each.width // 9, 1)]
        ImageDraw.Draw(image).text((x, 2), words, "black", _font(14))
        image.paste(each, (x, TITLE))
        x += each.width + GAP
    if wash:
        image.paste(wash.bar(height), (min(x, WIDTH - BAR), 0))
    return image


def stacked(images: Sequence[Image.Image]) -> Image.Image:
    return Image.fromarray(
        np.concatenate([np.pad(np.asarray(each), ((0, GAP), (0, 0), (0, 0)), constant_values=255) for each in images])
    )


def jpeg(image: Image.Image, most_bytes: float = np.inf) -> Bitmap:
    """Colour keeps its full resolution, or thin contours would fade."""
    for quality in (82, 65, 50, 35, 20):
        image.save(content := BytesIO(), "jpeg", quality=quality, subsampling=0, optimize=True)
        if content.tell() <= most_bytes:
            break
    return Bitmap(content.getvalue(), "jpeg", image.size)


def animation(frames: Sequence[Image.Image], seconds: Sequence[float]) -> Bitmap:
    durations, content = [max(round(1000 * each), 20) for each in seconds], BytesIO()
    frames[0].save(content, "webp", save_all=True, append_images=frames[1:], duration=durations, loop=0, quality=85)
    return Bitmap(content.getvalue(), "webp", frames[0].size)


def _dashes(line: np.ndarray) -> list[np.ndarray]:
    along = np.r_[0, np.linalg.norm(np.diff(line, axis=0), axis=1).cumsum()]
    steps = (start + np.linspace(0, DASH, 4) for start in np.arange(0, along[-1], 1.6 * DASH))
    return [np.column_stack([np.interp(step, along, axis) for axis in line.T]) for step in steps]


@cache
def _font(size: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(FONTS / f"DejaVuSans{'-Bold' * bold}.ttf", size)
