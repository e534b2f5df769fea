"""A course's figures, as summary.json and dvh.json have them."""

from collections.abc import Mapping, Sequence
from typing import Any

from dicomnode.dose.bands import CURVE, Band
from dicomnode.dose.course import CourseDose, Outcome
from dicomnode.dose.dvh import METRICS, Asked, Region
from dicomnode.dose.schedule import Schedule
from dicomnode.geometry.volume import Volume
from dicomnode.pipelines.result import rounded

KEYS = ("planned", "likely", "low", "high", "min", "max")
HISTORY_METRICS = ("Dmean", "D95%", "D2%")
SHARES = ("imaged", "left_dose_grid", "recalculated")


def shown_metrics(summary: Mapping[str, Any], usual: Sequence[str] = HISTORY_METRICS) -> list[str]:
    """Those that a report has room for, and those asked for."""
    return list(dict.fromkeys([*usual, *summary["parameters"]["metrics"]]))


def structure_table(
    regions: Sequence[Region], course: CourseDose, schedule: Schedule, asked: Asked, by_others: Volume | None
) -> dict[str, Any]:
    """An ROI outside the dose grid has every key, with unknown values. `by_others` is by other registrations."""
    names = [metric.name for metric in asked.metrics]
    by_region, found = {outcome.region: outcome for outcome in course.outcomes}, {}
    counted = "delivered" if schedule.delivered else "projected"
    for region in regions:
        outcome = by_region.get(region)
        bands, history = (outcome.bands, outcome.history) if outcome else ({}, [])
        metrics = metric_table(bands.get("counted"), counted, {"delivered": None}, names)
        if by_others is not None:
            theirs = region.dvh(by_others).metrics(asked.answerable) if outcome else {}
            metrics = {name: row | {"other_registration": rounded(theirs.get(name))} for name, row in metrics.items()}
        found[region.structure.name] = {
            "volume_cc": rounded(region.volume_cc),
            "coverage": rounded(region.coverage),
            **{name: rounded(region.mean_of(course.shares[name]) if outcome else None) for name in SHARES},
            "metrics": metrics,
            "projected": metric_table(bands.get("projected"), "projected", names=names),
            "split": _split(outcome, course.without_breathing, asked) if outcome and outcome.split else None,
            "alpha_beta_gy": outcome.alpha_beta_gy if outcome else None,
            **{
                kind: metric_table(bands.get(f"counted {kind}"), counted, {"delivered": None})
                for kind in ("eqd2", "bed")
            },
            **{
                f"projected_{kind}": metric_table(bands.get(f"projected {kind}"), "projected")
                for kind in ("eqd2", "bed")
            },
            "history": [
                {"fraction": done, **metric_table(band, "delivered", names=HISTORY_METRICS)}
                for done, band in enumerate(history, 1)
            ],
        }
    return found


def _split(outcome: Outcome, still: Volume, asked: Asked) -> dict[str, Any]:
    """Each metric's interval from one source alone. The share is of the sum of their squared widths."""
    found: dict[str, dict[str, Any]] = {}
    for name, without in outcome.region.dvh(still).metrics(asked.answerable).items():
        ends = {source: band.metric(name) for source, band in outcome.split.items()}
        registration, breathing = (outcome.split[source].width(name) ** 2 for source in ("registration", "breathing"))
        # Sums in single precision differ by this much where they should not differ at all.
        share = breathing / (registration + breathing + (1e-4 * (without or 0)) ** 2 + 1e-12)
        found[name] = {source: {end: rounded(row[end]) for end in ("low", "high")} for source, row in ends.items()}
        found[name] |= {
            "breathing_share": None if without is None else rounded(share),
            "without_breathing": rounded(without),
        }
    return found


def dvh_table(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    def entry(band: Band, word: str) -> dict[str, Any]:
        curves = {word if key == "likely" else key: curve.round(3).tolist() for key, curve in band.curves().items()}
        return {"dose_gy": curves, "metrics": metric_table(band, word, names=band.names)}

    structures = {
        outcome.region.structure.name: {
            "history": [{"fraction": done, **entry(band, "delivered")} for done, band in enumerate(outcome.history, 1)],
            "projected": entry(outcome.bands["projected"], "projected"),
        }
        for outcome in outcomes
    }
    return {"volume_percent": CURVE.tolist(), "structures": structures}


def metric_table(
    band: Band | None, word: str, always: Mapping[str, None] | None = None, names: Sequence[str] = METRICS
) -> dict[str, Any]:
    found = {name: band.metric(name) if band and name in band.names else dict.fromkeys(KEYS) for name in names}
    return {
        name: {"planned": None, **(always or {})} | {word if k == "likely" else k: rounded(v) for k, v in row.items()}
        for name, row in found.items()
    }
