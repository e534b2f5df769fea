"""Whether each CBCT's registration can be believed: its checks, and what it looks like."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dicomnode.dose.radiobiology import is_target
from dicomnode.geometry.sections import PLANES
from dicomnode.geometry.structure import Structure
from dicomnode.pipelines.accumulate import DeliveredDose
from dicomnode.pipelines.dose_notes import concerns
from dicomnode.pipelines.outlook import of_note
from dicomnode.pipelines.views import View
from dicomnode.registration.convergence import LEAST_EFFECTIVE, MOST_RHAT
from dicomnode.report import anatomy
from dicomnode.report.colours import ORANGE
from dicomnode.report.document import Banner, Block, Gallery, Heading, Level, Paragraph, Picture, Table, number, percent

COLUMNS, TILE = 6, 190
ALL_PLANES_BYTES = 5_000_000  # shared among the CBCTs, so that a long course's report can still be mailed
PROBABILITY = anatomy.Wash("Probability", 0, 1, "Blues", opaque_from=0.25, opacity=0.65)


def verdict(cbcts: Sequence[Mapping[str, Any]]) -> Banner:
    if doubtful := [cbct["date"] for cbct in cbcts if concerns(cbct)]:
        dates = ", ".join(doubtful[:4]) + ", \N{HORIZONTAL ELLIPSIS}" * (len(doubtful) > 4)
        return Banner(f"Look at the registrations: {len(doubtful)} of {len(cbcts)} miss a check ({dates}).", "caution")
    unchecked = " The sampler's convergence was not checked." * any(cbct["rhat"] is None for cbct in cbcts)
    return Banner(f"Registrations: {len(cbcts)} of {len(cbcts)} pass their checks.{unchecked}", "clear")


def registrations(result: DeliveredDose) -> Iterator[Block]:
    cbcts = result.summary["cbcts"]
    yield Heading("Registrations")
    yield _checks(cbcts)
    yield Paragraph(
        "After AAPM TG-132: no Jacobian is negative, and the inverse consistency is within a voxel. That is how far "
        "tissue ends from its start, going to the CBCT and back by a second registration. Displacements are beyond the "
        f"couch match. The sampler has converged with an R-hat of at most {MOST_RHAT} and {LEAST_EFFECTIVE:.0f} "
        "effective samples.",
        small=True,
    )
    yield Paragraph(
        "The chequers show the CBCT (warm) against the deformed CT (cool): edges should run on from square to square. "
        "Below them, the CBCT in the treated position has each structure's probability against its planned contour. "
        "The latest CBCT comes first, with every structure, and the others have those that matter most."
    )
    key = Picture(anatomy.jpeg(PROBABILITY.scale(ORANGE, "planned contour")), "Key")
    structures = _by_importance(result)
    for place, (cbct, views) in enumerate(reversed([*zip(cbcts, result.fractions, strict=True)])):
        count = f"{cbct['fractions']} fraction{'s' * (cbct['fractions'] != 1)}"
        yield Heading(f"CBCT of {cbct['date']}, which stands for {count}", 3)
        if found := concerns(cbct):
            yield Banner(" ".join(found), "caution")
        planes = [views[plane] for plane in PLANES]
        image = anatomy.strip(planes, [anatomy.chequered(view, anatomy.WIDE) for view in planes])
        yield Picture(anatomy.jpeg(image, ALL_PLANES_BYTES / len(cbcts)), f"CBCT of {cbct['date']} and deformed CT")
        shown = [(roi, view) for roi in structures if (view := views.get(f"roi {roi.number}"))]
        if tiles := [_close_up(*pair) for pair in (shown[:COLUMNS] if place else shown)]:
            yield Gallery(tiles, COLUMNS)
            yield from () if place else (key,)


def _by_importance(result: DeliveredDose) -> list[Structure]:
    """The first target, then the ROIs of the goals from the worst, then the other targets."""
    worst, targets = [row["roi"] for row in of_note(result.summary)], [*filter(is_target, result.structures)]
    named = sorted((roi for roi in result.structures if roi.name in worst), key=lambda roi: worst.index(roi.name))
    return list(dict.fromkeys([*targets[:1], *named, *targets, *result.structures]))


def _close_up(roi: Structure, view: View) -> Picture:
    cbct = view.layers["image"]
    window = anatomy.LUNG if (cbct < -500).sum() > (cbct >= -500).sum() else anatomy.SOFT_TISSUE
    pixels = PROBABILITY.over(anatomy.grey(cbct, window), view.layers["probability"])
    image = anatomy.panel(view, pixels, TILE / (len(pixels) * view.step_mm), [("planned", ORANGE, 2)])
    return Picture(anatomy.jpeg(image), f"Probability of {roi.name}", roi.name)


def _checks(cbcts: Sequence[Mapping[str, Any]]) -> Table:
    header = ["Date", "Fractions", "Treated position", "Dose", "Displacement: mean, largest (mm)", "Least Jacobian"]
    header += ["Inverse consistency: mean, 95% (mm)", "Correlation", "R-hat, effective samples", "Checks"]
    rows = []
    for cbct in cbcts:
        back, ratio = cbct["inverse_consistency_mm"], cbct["recalculated_ratio"]
        rows.append(
            [
                cbct["date"],
                str(cbct["fractions"]),
                cbct["position"],
                "static" if ratio is None else f"recalculated, {percent(ratio)} of the plan",
                f"{cbct['mean_displacement_mm']:.1f}, {cbct['max_displacement_mm']:.1f}",
                number(cbct["min_jacobian"]),
                f"{back['mean']:.1f}, {back['p95']:.1f}" if back else "unknown",
                number(cbct["correlation"]),
                f"{cbct['rhat']:.2f}, {cbct['effective_samples']}" if cbct["rhat"] else "not checked",
                "missed" if concerns(cbct) else "passed",
            ]
        )
    levels: list[Level | None] = ["caution" if concerns(cbct) else None for cbct in cbcts]
    return Table(header, rows, (0, 2, 3, 9), levels)
