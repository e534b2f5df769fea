"""The pictures of a patient's breathing."""

import numpy as np

from dicomnode.geometry.grid import Grid
from dicomnode.geometry.volume import Volume
from dicomnode.pipelines.commissioning import Commissioning
from dicomnode.pipelines.motion_result import MotionResult
from dicomnode.pipelines.targets import Target
from dicomnode.report.figures import BLUE, ORANGE, PLANES, Cut, data_url, panels

SKY, PINK = "#56b4e9", "#cc79a7"


def extremes(result: MotionResult) -> str:
    figure, rows = panels(2, 2)
    box = _around_the_patient(result.ct)
    for column, (name, (image, moved)) in enumerate(zip(("end-exhale", "end-inhale"), result.ends, strict=True)):
        swept, envelopes = [t.swept for t in result.targets], [t.envelope for t in result.targets]
        for row, plane in zip(rows, ("Coronal", "Sagittal"), strict=True):
            cut = Cut(plane, result.centre, box)
            cut.show(row[column], image, -1000, 400)
            for structures, colour in ((envelopes, PINK), (swept, ORANGE), (moved, SKY)):
                for structure in (s for s in structures if s.has_volume):
                    cut.outline(row[column], structure.solid, 0.0, colour)
            row[column].set_title(f"{plane}, {name}")
    return data_url(figure)


def occupancy(target: Target, ct: Volume) -> str:
    figure, (row,) = panels(1, 3)
    for axes, plane in zip(row, PLANES, strict=True):
        cut = Cut(plane, target.track.mid_positions[0], target.occupancy.grid)
        cut.show(axes, ct, -1000, 400)
        image = cut.show(axes, target.occupancy, 0, 1, "viridis")
        image.set_alpha(np.nan_to_num(8 * cut.values(target.occupancy)).clip(0, 0.8))
        for structure, colour in ((target.envelope, PINK), (target.swept, ORANGE), (target.structure, SKY)):
            if structure.has_volume:
                cut.outline(axes, structure.solid, 0.0, colour)
        axes.set_title(plane)
    figure.colorbar(image, ax=row, label="Probability of being in the target", shrink=0.8)
    return data_url(figure)


def synthetic_against_measured(found: Commissioning, ct: Volume, centre: np.ndarray) -> str:
    figure, (row,) = panels(1, 3)
    fields = {"Measured": found.measured, "Synthetic": found.synthetic}
    descents = [Volume(-field.vectors[2], field.grid) for field in fields.values()]
    in_lungs = [descent.sample(found.lung_points).cpu().numpy() for descent in descents]
    most_mm = max(float(np.max(in_lungs)), 1.0)
    for axes, name, descent in zip(row, fields, descents, strict=False):
        cut = Cut("Coronal", centre, descent.grid)
        cut.show(axes, ct, -1000, 400)
        image = cut.show(axes, descent, 0, most_mm, "plasma")
        image.set_alpha(0.6 * (cut.values(ct) > -980))
        axes.set_title(name)
    figure.colorbar(image, ax=row[:2], label="Descent on inhaling (mm)", shrink=0.8)
    row[2].plot(*in_lungs, ".", color=BLUE, markersize=2, alpha=0.5)
    row[2].axline((0, 0), slope=1, color="k", linestyle="--", linewidth=1)
    row[2].set(xlabel="Measured descent (mm)", ylabel="Synthetic descent (mm)", title="In the lungs", aspect=1)
    return data_url(figure)


def _around_the_patient(ct: Volume) -> Grid:
    coarse = ct.coarsened(10.0)
    low, high = coarse.grid.box_of(coarse.numpy() > -400)
    return Grid.covering(np.maximum(low - 20, ct.grid.low), np.minimum(high + 20, ct.grid.high), 1.0, ct.grid.frame)
