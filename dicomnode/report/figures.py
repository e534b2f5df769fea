"""The reports' pictures, as data URLs, so that a report is one file."""

import base64
from collections.abc import Sequence
from io import BytesIO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from dicomnode.dose.bands import CURVE, Band
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.volume import Volume
from dicomnode.pipelines.register import Registration

BLUE, ORANGE = "#0072b2", "#e69f00"  # told apart with any colour vision
# The axis that a plane cuts, and what its horizontal and vertical axes are.
PLANES = {
    "Axial": (
        2,
        "right \N{LEFT RIGHT ARROW} left, x (mm)",
        "posterior \N{LEFT RIGHT ARROW} anterior, y (mm)",
    ),
    "Coronal": (
        1,
        "right \N{LEFT RIGHT ARROW} left, x (mm)",
        "inferior \N{LEFT RIGHT ARROW} superior, z (mm)",
    ),
    "Sagittal": (
        0,
        "anterior \N{LEFT RIGHT ARROW} posterior, y (mm)",
        "inferior \N{LEFT RIGHT ARROW} superior, z (mm)",
    ),
}


class Cut:
    """One plane through a point, within a box."""

    def __init__(self, plane: str, through: np.ndarray, box: Grid) -> None:
        self.plane, self._axis = plane, PLANES[plane][0]
        axes = list(Grid.covering(box.low, box.high, 1.0, box.frame).axes)
        axes[self._axis] = np.array([through[self._axis]], float)
        self.grid = Grid(axes[0], axes[1], axes[2], box.frame)
        self._across, self._up = (axis for k, axis in enumerate(axes) if k != self._axis)

    def values(self, volume: Volume) -> np.ndarray:
        points = self.grid.points(volume.device)
        return volume.sample(points, np.nan).cpu().numpy().squeeze(2 - self._axis)

    def show(self, axes: Axes, volume: Volume, low: float, high: float, colours: str = "gray") -> AxesImage:
        extent = (self._across[0], self._across[-1], self._up[0], self._up[-1])
        image = axes.imshow(self.values(volume), colours, vmin=low, vmax=high, origin="lower", extent=extent)
        axes.yaxis.set_inverted(self.plane == "Axial")
        axes.set(xlabel=PLANES[self.plane][1], ylabel=PLANES[self.plane][2])
        return image

    def outline(self, axes: Axes, volume: Volume, level: float, colour: str) -> None:
        values = self.values(volume)
        if (values > level).any():
            axes.contour(self._across, self._up, values, [level], colors=colour, linewidths=0.9, linestyles="solid")


def dvh_band(band: Band, top_gy: float, word: str, history: Sequence[Band] = ()) -> str:
    """Below the DVH, once there are several fractions: how the mean dose has drifted from the plan."""
    trend = len(history) > 1
    figure, curves = Figure(figsize=(3.6, 2.5 + 1.5 * trend)), band.curves()
    axes = figure.add_axes((0.19, 0.49, 0.78, 0.49) if trend else (0.19, 0.19, 0.78, 0.78))
    axes.fill_betweenx(CURVE, curves["min"], curves["max"], color=ORANGE, alpha=0.3, linewidth=0, label="envelope")
    axes.fill_betweenx(CURVE, curves["low"], curves["high"], color="#8cbfdc", linewidth=0, label="95% band")
    axes.plot(np.r_[curves["likely"], 0], np.r_[CURVE, 100], color=BLUE, linewidth=1, label=word)
    axes.plot(np.r_[curves["planned"], 0], np.r_[CURVE, 100], "k--", linewidth=1, label="planned")
    axes.set(xlabel="Dose (Gy)", ylabel="Volume (%)", xlim=(0, top_gy), ylim=(0, 102))
    high = band.likely.mean_gy > top_gy / 2
    axes.legend(fontsize=7, frameon=False, loc="lower left" if high else "upper right")
    if trend:
        means = [each.metric("Dmean") for each in history]
        planned, *rows = (np.array([mean[key] for mean in means]) for key in ("planned", "low", "high", "likely"))
        axes, done = figure.add_axes((0.19, 0.12, 0.78, 0.23)), np.arange(1, len(means) + 1)
        axes.fill_between(done, rows[0] - planned, rows[1] - planned, color="#8cbfdc", linewidth=0)
        axes.plot(done, rows[2] - planned, color=BLUE, linewidth=1)
        axes.axhline(0, color="k", linestyle="--", linewidth=1)
        axes.set(xlabel="Fractions delivered", ylabel="\N{GREEK CAPITAL LETTER DELTA} mean (Gy)")
        axes.locator_params("x", integer=True)
    return data_url(figure)


def dose_difference(ct: Volume, planned: Volume, dose: Volume) -> str:
    grid = planned.grid
    difference = Volume(dose.values - planned.values, grid)
    hot = grid.points(planned.device)[planned.values >= 0.9 * planned.values.max()]
    limit = max(float(difference.values.abs().max()) * 0.7, 0.02 * float(planned.values.max()), 1e-3)
    figure, (row,) = panels(1, 3)
    for axes, plane in zip(row, PLANES, strict=True):
        cut = Cut(plane, hot.mean(0).cpu().numpy(), grid)
        cut.show(axes, ct, -600, 600)
        image = cut.show(axes, difference, -limit, limit, "RdBu_r")
        image.set_alpha(np.nan_to_num(np.abs(cut.values(difference)) / limit * 2).clip(0, 0.85))
        axes.set_title(plane)
    figure.colorbar(image, ax=row, label="Difference from the plan (Gy)", shrink=0.8)
    return data_url(figure)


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
            axes.set_title(f"{plane}, {name}")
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
        axes.set_title(plane)
    figure.colorbar(image, ax=row, label="Displacement (mm)", shrink=0.8)
    return data_url(figure)


def panels(rows: int, columns: int) -> tuple[Figure, Sequence[Sequence[Axes]]]:
    figure = Figure(figsize=(11, 3.9 * rows), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False).tolist()


def data_url(figure: Figure) -> str:
    picture = BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()
