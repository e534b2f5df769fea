"""The pictures of `register`, and the planes that `evaluate` shares, as data URLs."""

import base64
from collections.abc import Sequence
from io import BytesIO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from dicomnode.geometry.grid import Grid
from dicomnode.geometry.sections import CUTS, PLANES, SIDES, Plane, Section
from dicomnode.geometry.volume import Volume
from dicomnode.pipelines.register import Registration
from dicomnode.report.colours import ORANGE


class Cut:
    """One plane through a point, within a box."""

    def __init__(self, plane: Plane, through: np.ndarray, box: Grid) -> None:
        self.section = Section.through(plane, through, box, 1.0)
        self.grid, self.values = self.section.grid, self.section.values

    def show(self, axes: Axes, volume: Volume, low: float, high: float, colours: str = "gray") -> AxesImage:
        plane, across, down = self.section.plane, self.section.across, self.section.down
        extent = (across[0], across[-1], down[-1], down[0])
        image = axes.imshow(self.values(volume), colours, vmin=low, vmax=high, extent=extent)
        x, y = (f"{name} (mm)" for k, name in enumerate("xyz") if k != CUTS[plane])
        axes.set(xlabel=x, ylabel=y)
        marks = {"color": "white", "ha": "center", "va": "center", "bbox": {"color": "black", "pad": 1}}
        for letter, place in zip(SIDES[plane], ((0.04, 0.5), (0.96, 0.5), (0.5, 0.95), (0.5, 0.05)), strict=True):
            axes.annotate(letter, place, xycoords="axes fraction", **marks)  # type: ignore[arg-type]
        return image

    def outline(self, axes: Axes, volume: Volume, level: float, colour: str) -> None:
        values, across, down = self.values(volume), self.section.across, self.section.down
        if (values > level).any():
            axes.contour(across, down, values, [level], colors=colour, linewidths=0.9, linestyles="solid")


def before_and_after(result: Registration) -> str:
    alignment = result.alignment
    box, to_scan = alignment.field.grid, alignment.to_scan
    figure, rows = panels(2, 3)
    for row, name, field in zip(rows, ("rigid", "deformed"), (alignment.field.scaled(0), alignment.field), strict=True):
        for axes, plane in zip(row, PLANES, strict=True):
            cut = Cut(plane, (box.low + box.high) / 2, box)
            cut.show(axes, field.then(to_scan).pull(alignment.scan.image, cut.grid, np.nan), -700, 600)
            for level in (-400, 250):
                cut.outline(axes, alignment.reference.image, level, ORANGE)
            axes.set_title(f"{plane.capitalize()}, {name}")
    return data_url(figure)


def displacement(result: Registration) -> str:
    """Through the middle of the tissue that moved most, which for breathing is not the midline."""
    field, reference = result.alignment.field, result.alignment.reference
    length = Volume(field.vectors.square().sum(0).sqrt(), field.grid)
    in_patient = Volume(length.values * (reference.image.resampled_to(field.grid).values > -950), field.grid)
    low, high = field.grid.low, field.grid.high
    inner = Grid.covering(low + (high - low) / 5, high - (high - low) / 5, 5.0, field.grid.frame)
    centre = inner.points().reshape(-1, 3)[int(in_patient.resampled_to(inner, 10.0).values.argmax())].numpy()
    most_mm = max(float(np.percentile(in_patient.numpy(), 99.5)), 1.0)
    figure, (row,) = panels(1, 3)
    for axes, plane in zip(row, PLANES, strict=True):
        cut = Cut(plane, centre, field.grid)
        cut.show(axes, reference.image, -1000, 600)
        image = cut.show(axes, length, 0, most_mm, "plasma")
        image.set_alpha(0.5 * (cut.values(reference.image) > -980))
        axes.set_title(plane.capitalize())
    figure.colorbar(image, ax=row, label="Displacement (mm)", shrink=0.8)
    return data_url(figure)


def panels(rows: int, columns: int) -> tuple[Figure, Sequence[Sequence[Axes]]]:
    figure = Figure(figsize=(11, 3.9 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False).tolist()


def data_url(figure: Figure) -> str:
    picture = BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
