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
        metrics = _metrics(bands.get("counted"), counted, {"delivered": None}, names)
        if by_others is not None:
            theirs = region.dvh(by_others).metrics(asked.answerable) if outcome else {}
            metrics = {name: row | {"other_registration": rounded(theirs.get(name))} for name, row in metrics.items()}
        found[region.structure.name] = {
            "volume_cc": rounded(region.volume_cc),
            "coverage": rounded(region.coverage),
            **{name: rounded(region.mean_of(course.shares[name]) if outcome else None) for name in SHARES},
            "metrics": metrics,
            "projected": _metrics(bands.get("projected"), "projected", names=names),
            "alpha_beta_gy": outcome.alpha_beta_gy if outcome else None,
            **{kind: _metrics(bands.get(f"counted {kind}"), counted, {"delivered": None}) for kind in ("eqd2", "bed")},
            **{f"projected_{kind}": _metrics(bands.get(f"projected {kind}"), "projected") for kind in ("eqd2", "bed")},
            "history": [
                {"fraction": done, **_metrics(band, "delivered", names=HISTORY_METRICS)}
                for done, band in enumerate(history, 1)
            ],
        }
    return found


def dvh_table(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    def entry(band: Band, word: str) -> dict[str, Any]:
        curves = {word if key == "likely" else key: curve.round(3).tolist() for key, curve in band.curves().items()}
        return {"dose_gy": curves, "metrics": _metrics(band, word, names=band.names)}

    structures = {
        outcome.region.structure.name: {
            "history": [{"fraction": done, **entry(band, "delivered")} for done, band in enumerate(outcome.history, 1)],
            "projected": entry(outcome.bands["projected"], "projected"),
        }
        for outcome in outcomes
    }
    return {"volume_percent": CURVE.tolist(), "structures": structures}


def _metrics(
    band: Band | None, word: str, always: Mapping[str, None] | None = None, names: Sequence[str] = METRICS
) -> dict[str, Any]:
    found = {name: band.metric(name) if band and name in band.names else dict.fromkeys(KEYS) for name in names}
    return {
        name: {"planned": None, **(always or {})} | {word if k == "likely" else k: rounded(v) for k, v in row.items()}
        for name, row in found.items()
    }
