"""What the course's report and the motion's share: DVHs with bands, tables of metrics, and dose on the anatomy."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dicomnode.dose.bands import CURVE, Band
from dicomnode.dose.dvh import WHOLE, Region
from dicomnode.dose.metrics import Metric
from dicomnode.geometry.volume import Volume
from dicomnode.pipelines.dose_tables import HISTORY_METRICS
from dicomnode.pipelines.views import View
from dicomnode.report import anatomy
from dicomnode.report.charts import PAGE, Chart, key
from dicomnode.report.colours import BLACK, BLUE, PALE_BLUE, PALE_ORANGE
from dicomnode.report.document import Block, Gallery, Paragraph, Picture, Text, number, percent, ranged

COLUMNS = 4


def dvhs(bands: Mapping[Region, Band], planned: Volume, word: str) -> Iterator[Block]:
    top_gy = 1.05 * max(float(planned.values.max()), *(band.curves()["high"][0] for band in bands.values()), 1e-3)
    entries = (word, BLUE, "solid"), ("95% band", PALE_BLUE, "area"), ("envelope", PALE_ORANGE, "area")
    yield Picture(key(("planned", BLACK, "dashed"), *entries), "Key")
    pictures = []
    for region, band in bands.items():
        curves = {name: (np.r_[doses, 0], np.r_[CURVE, 100]) for name, doses in band.curves().items()}
        chart = Chart(PAGE / COLUMNS, 92, ("Dose (Gy)", [0, top_gy]), ("Volume (%)", [0, 102]))
        chart.area(curves["min"], curves["max"], PALE_ORANGE)
        chart.area(curves["low"], curves["high"], PALE_BLUE)
        chart.line(*curves["likely"], BLUE)
        chart.line(*curves["planned"], BLACK, "dashed", 0.7)
        pictures.append(Picture(chart.drawing, f"DVH of {region.structure.name}", titled(region)))
    yield Gallery(pictures, COLUMNS)
    yield Paragraph(
        "The band holds 95% of the sampled DVHs. The envelope is from the least and the greatest sampled dose in each "
        "voxel, which no one course gives.",
        small=True,
    )


def titled(region: Region) -> str:
    return region.structure.name + f" ({percent(region.coverage)} in the dose grid)" * (region.coverage < WHOLE)


def with_unit(metric: str) -> str:
    return f"{metric.partition('[')[0]} ({Metric.parse(metric).unit})"


def usual_titles(word: str) -> list[str]:
    return [title for metric in HISTORY_METRICS for title in (f"{metric} planned", f"{word} (95%)")]


def beside_the_plan(
    metrics: Mapping[str, Any], word: str, names: Sequence[str] = HISTORY_METRICS, digits: int = 1
) -> list[Text]:
    rows = (metrics[name] for name in names)
    return [cell for row in rows for cell in (number(row["planned"], digits), ranged(row, word, digits))]


def dose_maps(views: Sequence[View], planned: Volume, word: str) -> Iterator[Block]:
    """Colours end at the 99.5th percentile in the patient, so that a few pixels at the skin do not set the scale."""
    least_gy = max(0.02 * float(planned.values.max()), 1e-3)
    for layer, label, signed in (("difference", "less planned", True), ("spread", "half the 95% interval", False)):
        if layer not in views[0].layers:
            continue
        maps = [np.where(view.layers["image"] > -950, view.layers[layer], np.nan) for view in views]
        sizes = np.abs(np.concatenate([each[np.isfinite(each)] for each in maps] + [np.zeros(1)]))
        limit = max(float(np.percentile(sizes, 99.5)), least_gy)
        words = f"{word.capitalize()} {label}" if signed else f"Uncertainty: {label}"
        wash = anatomy.Wash(
            f"{'Difference' if signed else 'Uncertainty'} (Gy)",
            -limit * signed,
            limit,
            "RdBu_r" if signed else "plasma",
        )
        pixels = [wash.over(anatomy.grey(v.layers["image"], anatomy.WIDE), m) for v, m in zip(views, maps, strict=True)]
        yield Picture(anatomy.jpeg(anatomy.strip(views, pixels, wash=wash)), f"{words}, on the planning CT", words)
