"""The pictures of `evaluate`."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure

from dicomnode.geometry.volume import Volume
from dicomnode.pipelines.evaluate import TITLES
from dicomnode.report.colours import BLUE, ORANGE
from dicomnode.report.figures import Cut, data_url


def inhales(images: Mapping[str, Volume]) -> str:
    true, grid = images["measured"], images["measured"].grid
    centre = grid.low + (grid.high - grid.low) * [0.27, 0.65, 0.5]
    figure, cut = Figure(figsize=(11, 5.6), layout="constrained"), Cut("coronal", centre, grid)
    for (above, below), (name, image) in zip(figure.subplots(2, len(images)).T, images.items(), strict=True):
        cut.show(above, image, -1000, 400)
        cut.outline(above, true, -400, ORANGE)
        if image is true:
            Cut("sagittal", centre, grid).show(below, true, -1000, 400)
        else:
            cut.show(below, Volume(image.values - true.values, grid), -600, 600, "RdBu_r")
        above.set_title(name)
        above.set_axis_off()
        below.set_axis_off()
    return data_url(figure)


def by_phase(scan: Mapping[str, Any]) -> str:
    figure, phases = Figure(figsize=(11, 3), layout="constrained"), scan["phases"]
    marked = any(scores["landmark_error_mm"] is not None for phase in phases for scores in phase["scores"].values())
    keys = "landmark_error_mm" if marked else "field_error_mm", "mae_hu", "lung_volume_variation_percent"
    for axes, key in zip(figure.subplots(1, 3), keys, strict=True):
        for name, colour in zip(phases[0]["scores"], ("grey", ORANGE, BLUE), strict=False):
            values = [phase["scores"][name][key] for phase in phases]
            axes.plot([phase["phase"] for phase in phases], values, "o-", color=colour, label=name)
        axes.set(xlabel="Phase", ylim=(0, None))
        axes.tick_params("x", labelrotation=45, labelsize=8)
        axes.set_title(TITLES[key], fontsize=10)
    axes.legend(frameon=False)
    return data_url(figure)
