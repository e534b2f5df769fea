"""DVH curves as a table and as one plot, from every pipeline that has a dose."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dicomnode.dose.bands import CURVE, Band
from dicomnode.dose.dvh import ROUND_WIDTHS, WHOLE
from dicomnode.pipelines.accumulate import DeliveredDose
from dicomnode.pipelines.dvh import Histograms
from dicomnode.pipelines.motion_result import MotionResult
from dicomnode.pipelines.typed import as_text
from dicomnode.report.colours import BLACK, BLUE, GREEN, ORANGE, PINK, SKY, VERMILION

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLOURS = BLUE, ORANGE, GREEN, VERMILION, PINK, SKY, BLACK
DASHED = {"tps": "in the RTDOSE", "planned": "planned"}
MOST_STEPS, MOST_PANELS = 1000, 24


class Curve(NamedTuple):
    roi: str
    kind: str  # dicomnode or tps; or planned, delivered or projected or breathing, low, high, min, max
    dose_gy: np.ndarray
    percent: np.ndarray
    whole_cc: float | None  # that is 100%
    coverage: float | None


def curves_of(result: Histograms | DeliveredDose | MotionResult) -> list[Curve]:
    if isinstance(result, Histograms):
        return list(_of_a_dose(result))
    if isinstance(result, DeliveredDose):
        word = "delivered" if result.summary["fractions"]["delivered"] else "projected"
        bands = [("", outcome.region, outcome.bands["counted"]) for outcome in result.course.outcomes]
    else:
        word, several = "breathing", len(result.doses) > 1
        bands = [(f"{k}: " * several, *pair) for k, dose in enumerate(result.doses, 1) for pair in dose.bands.items()]
    found = (_of_a_band(plan + region.structure.name, band, word, region.coverage) for plan, region, band in bands)
    return [curve for curves in found for curve in curves]


def _of_a_dose(result: Histograms) -> Iterator[Curve]:
    """All at the same round doses, so that a spreadsheet can set them side by side."""
    top = max((dvh.dose_gy[-1] for dvh in result.curves.values()), default=0)
    step = ROUND_WIDTHS[np.searchsorted(ROUND_WIDTHS, top / MOST_STEPS)]
    for name, ours in result.curves.items():
        found = [("dicomnode", ours, True, result.summary["structures"][name]["coverage"])]
        found += [("tps", *result.stored[name], None)] if name in result.stored else []
        for kind, dvh, in_cc, coverage in found:
            doses, whole = step * np.arange(min(dvh.dose_gy[-1] // step + 2, 5 * MOST_STEPS)), float(dvh.volume_cc[0])
            yield Curve(name, kind, doses, 100 * dvh.volume_at(doses) / whole, whole if in_cc else None, coverage)


def _of_a_band(name: str, band: Band, word: str, coverage: float) -> Iterator[Curve]:
    for key, doses in band.curves().items():
        about = np.r_[0, doses[::-1]], np.r_[100, CURVE[::-1]], float(band.likely.volume_cc[0]), coverage
        yield Curve(name, word if key == "likely" else key, *about)


def write_table(curves: Sequence[Curve], path: Path) -> None:
    # Without the byte-order mark, Excel garbles names that are not ASCII.
    with path.open("w", newline="", encoding="utf-8-sig") as stream:
        table = csv.writer(stream)
        table.writerow(["roi", "curve", "dose_gy", "volume_percent", "volume_cc", "coverage"])
        for curve in curves:
            coverage = "" if curve.coverage is None else f"{curve.coverage:.4f}"
            for gray, percent in zip(curve.dose_gy, curve.percent, strict=True):
                cc = "" if curve.whole_cc is None else f"{percent / 100 * curve.whole_cc:.5f}"
                table.writerow([as_text(curve.roi), curve.kind, f"{gray:.6g}", f"{percent:.4f}", cc, coverage])


def plot(curves: Sequence[Curve]) -> "Figure":
    """As many ROIs in each panel as there are colours that anyone can tell apart."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    by_roi: dict[str, dict[str, Curve]] = {}
    for curve in curves:
        by_roi.setdefault(curve.roi, {})[curve.kind] = curve
    names = list(by_roi)[: MOST_PANELS * len(COLOURS)]
    panels = max(-(-len(names) // len(COLOURS)), 1)
    figure = Figure(figsize=(10, 3.6 * panels + 0.4), layout="constrained")
    if len(names) < len(by_roi):
        figure.suptitle(f"The first {len(names)} of {len(by_roi)} ROIs. dvh.csv has all.")
    top = 1.02 * max([1e-3, *(curve.dose_gy[-1] for curve in curves if curve.kind != "max")])
    for number, axes in enumerate(figure.subplots(panels, 1, squeeze=False)[:, 0]):
        keys, dashed = [], set()
        for name, colour in zip(names[number * len(COLOURS) :], COLOURS, strict=False):
            kinds = by_roi[name]
            main = next(kinds[kind] for kind in ("dicomnode", "delivered", "projected", "breathing") if kind in kinds)
            part = f" ({main.coverage:.1%} in the grid)" if (main.coverage or 0) < WHOLE else ""
            keys.append((*axes.plot(main.dose_gy, main.percent, color=colour, linewidth=1.4), f"{name[:32]}{part}"))
            for kind in DASHED.keys() & kinds.keys():
                axes.plot(kinds[kind].dose_gy, kinds[kind].percent, "--", color=colour, linewidth=1)
                dashed.add(DASHED[kind] + (f"; solid: {main.kind}, with its 95% band" if "low" in kinds else ""))
            if "low" in kinds:
                axes.fill_betweenx(main.percent, kinds["low"].dose_gy, kinds["high"].dose_gy, color=colour, alpha=0.25)
        keys += [(Line2D([], [], color="grey", linestyle="--"), words.replace("; ", "\n")) for words in dashed]
        legend = axes.legend([key for key, _ in keys], [""] * len(keys), loc="upper left", bbox_to_anchor=(1, 1))
        for label, (_, words) in zip(legend.get_texts(), keys, strict=True):
            label.set(text=words, parse_math=False, fontsize=9)
        axes.set(xlabel="Dose (Gy)", ylabel="Volume (%)", xlim=(0, top), ylim=(0, 102))
        axes.grid(alpha=0.25)
    return figure
