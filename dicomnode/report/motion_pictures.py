"""The pictures of a patient's breathing."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from reportlab.graphics.shapes import Drawing

from dicomnode.geometry.volume import Volume
from dicomnode.motion.cycle import Cycle
from dicomnode.motion.orbit import time_shares
from dicomnode.pipelines.commissioning import Commissioning
from dicomnode.pipelines.targets import Target
from dicomnode.pipelines.views import Loop, View, around_the_patient, outlines_of, sections
from dicomnode.report import anatomy
from dicomnode.report.charts import PAGE, Chart, padded, side_by_side
from dicomnode.report.colours import BLACK, BLUE, GREY, ORANGE, SKY, VERMILION, YELLOW
from dicomnode.report.document import Bitmap

STROKES = ("others", "#ffffff", 1), ("envelopes", YELLOW, 2), ("swept", VERMILION, 2), ("targets", SKY, 2.5)
DIRECTIONS = "To the left", "Posterior", "Superior"
USUAL_PERIOD_S, SAMPLED_PATHS = 4.0, 40


def breathing_loop(loop: Loop, period_s: float | None, word: str) -> tuple[Bitmap, Bitmap]:
    """Its two ends as one picture, and the loop itself."""

    def frame(percent: float, end: str = "") -> Image.Image:
        views = loop.frames[percent][1]
        pixels = [anatomy.grey(view.layers["image"], anatomy.LUNG) for view in views]
        return anatomy.strip(views, pixels, STROKES, title=f", {word} {percent:.0f}%{end}")

    percents, by_state = sorted(loop.frames), sorted(loop.frames, key=lambda percent: loop.frames[percent][0])
    ends = anatomy.stacked([frame(by_state[0], ", exhaled"), frame(by_state[-1], ", inhaled")])
    seconds = (period_s or USUAL_PERIOD_S) * time_shares(percents)
    return anatomy.jpeg(ends), anatomy.animation([*map(frame, percents)], seconds.tolist())


def path(target: Target, percents: Sequence[float], positions: np.ndarray) -> Drawing:
    """Of the target's centre from where it was drawn: in time, and as seen from the front and from the side."""
    drawn, order = target.structure.interior().mean(0).numpy(), np.argsort(percents)
    phases, closed = np.r_[np.sort(percents), min(percents) + 100], (positions - drawn)[[*order, order[0]]]
    sampled = target.track.positions[1 : SAMPLED_PATHS + 1] - drawn
    width, height = PAGE / 3, PAGE / 3 - 6
    in_time = Chart(width, height, ("Phase (%)", [0, phases[-1]]), ("Shift (mm)", padded(closed, 2)), "Over the cycle")
    for shifts, colour, style in zip(closed.T, (ORANGE, BLACK, BLUE), ("dotted", "dashed", "solid"), strict=True):
        in_time.line(phases, shifts, colour, style, 1.2)
    charts, everywhere = [in_time], np.r_[closed, sampled.reshape(-1, 3)]
    span = max(float(np.ptp(everywhere, axis=0).max()), 2.0)
    for axis, title in ((0, "Coronal"), (1, "Sagittal")):
        x, y = ((f"{DIRECTIONS[k]} (mm)", padded(everywhere[:, k], span)) for k in (axis, 2))
        charts.append(chart := Chart(width, height, x, y, title))
        for each in sampled:
            chart.line(each[:, axis], each[:, 2], GREY, width=0.4)
        chart.line(closed[:, axis], closed[:, 2], BLUE, width=1.4)
        chart.dots(closed[:, axis], closed[:, 2], BLUE, 1.6)
    return side_by_side(charts, 3)


def occupancy(target: Target, ct: Volume) -> Bitmap:
    wash = anatomy.Wash("Probability", 0, 1, "Purples", opaque_from=0.25)
    rois = {"envelopes": target.envelope, "swept": target.swept, "targets": target.structure}
    views, pixels = [], []
    for section in sections(target.track.mid_positions[0], target.occupancy.grid, pixels=200):
        lines = {name: outlines_of(section, [roi]) for name, roi in rois.items()}
        views.append(View.of(section, image=section.values(ct), **lines))
        pixels.append(wash.over(anatomy.grey(section.values(ct), anatomy.LUNG), section.values(target.occupancy)))
    return anatomy.jpeg(anatomy.strip(views, pixels, STROKES[1:], wash))


def trace(cycle: Cycle, percents: Sequence[float]) -> list[Drawing]:
    """The mean cycle with the phases on it and, where there is one, the start of the trace."""
    depth, steps = "Depth (% of a breath)", np.linspace(0, 100, 101)
    mean = Chart(PAGE, 125, ("Phase (%)", [0, 100]), (depth, [-5, 105]), "The cycle, with a dot for each phase")
    mean.line(steps, [100 * cycle.state_at(step).diaphragm for step in steps], BLUE)
    mean.dots(percents, [100 * cycle.state_at(percent).diaphragm for percent in percents], BLUE, 2)
    if not cycle.excerpt:
        return [mean.drawing]
    seconds, states = np.transpose(cycle.excerpt)
    given = Chart(PAGE, 125, ("Time (s)", seconds), (depth, padded(100 * states, 100)), "The trace, inhale up")
    given.line(seconds, 100 * states, BLUE, width=0.6)
    return [given.drawing, mean.drawing]


def synthetic_against_measured(found: Commissioning, ct: Volume, centre: np.ndarray) -> tuple[Bitmap, Drawing]:
    descents = [Volume(-field.vectors[2], field.grid) for field in (found.measured, found.synthetic)]
    in_lungs = np.array([descent.sample(found.lung_points).cpu().numpy() for descent in descents])
    wash = anatomy.Wash("Descent on inhaling (mm)", 0, max(float(in_lungs.max()), 1.0), "plasma", 0.05, 0.6)
    (section,) = sections(centre, around_the_patient(ct), ["coronal"])
    view = View.of(section, image=(image := section.values(ct)))
    pixels = [wash.over(anatomy.grey(image, anatomy.LUNG), section.values(d) * (image > -980)) for d in descents]
    x, y = ((f"{name} descent (mm)", padded(in_lungs, 2)) for name in ("Measured", "Synthetic"))
    chart = Chart(PAGE / 2, PAGE / 2 - 6, x, y, "In the lungs")
    measured, synthetic = in_lungs[:, :: in_lungs.shape[1] // 1000 + 1]
    chart.dots(measured, synthetic, BLUE, 0.6)
    chart.line(x[1], y[1], BLACK, "dashed")
    return anatomy.jpeg(anatomy.strip([view, view], pixels, wash=wash)), chart.drawing
