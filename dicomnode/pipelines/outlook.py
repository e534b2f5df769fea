"""Whether the plan still holds: each goal's chance of being missed by the end of the course, and the alert."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dicomnode.dose.bands import Band
from dicomnode.dose.course import Outcome
from dicomnode.dose.dvh import WHOLE, Asked
from dicomnode.dose.metrics import Metric
from dicomnode.dose.radiobiology import is_target
from dicomnode.geometry.structure import Structure
from dicomnode.pipelines.goals import Goal, judge, metric_bounds
from dicomnode.pipelines.result import rounded
from dicomnode.pipelines.settings import Settings

AT_RISK = 0.05  # the probability from which a goal no longer counts as met
VERDICTS = ("missed", "at risk", "unmatched", "unknown", "met")
JUDGED = ("met", "at risk", "missed")
WITH_MARGIN = re.compile(r"PTV|I[GC]?TV", re.IGNORECASE)  # how the name begins
HELPER = re.compile(r"_|z(?!yg)|Z[_ ]")  # TG-263 starts the name of a planning aid so
Row = dict[str, Any]


class Odds(NamedTuple):
    """The share of the sampled courses that miss a goal, whatever dose lies outside the grid."""

    least: float
    most: float
    missed_by_plan: bool


def with_goals(asked: Asked, goals: Sequence[Goal], structures: Sequence[Structure]) -> Asked:
    """What must be followed through the course."""
    names = [structure.name for structure in structures]
    own = (goal.metric for goal in goals if goal.matches(names))
    return replace(asked, metrics=tuple(dict.fromkeys([*asked.metrics, *own]))).answerable


def outlook(
    goals: Sequence[Goal],
    structures: Sequence[Structure],
    outcomes: Sequence[Outcome],
    prescription_gy: float | None,
    highest_gy: float,
    settings: Settings,
    cautions: Sequence[str] = (),
) -> dict[str, Any]:
    """The summary's `alert`, `goals` and `tolerances`. Without a goal that can be judged, the tolerance stands in.

    `cautions` are sentences on why the dose itself may be wrong. With any, the verdict is not clear.
    """
    by_name, alert_from = {o.region.structure.name: o for o in outcomes}, settings.alert_percent / 100
    rois = {s.name: (None, 0.0) for s in structures} | {
        name: (o.bands["projected"].likely, o.region.coverage) for name, o in by_name.items()
    }
    judged = judge(goals, rois, prescription_gy, {s.name: s.renamed_from for s in structures})
    rows = []
    for goal, row in zip(goals, judged, strict=True):
        found = by_name.get(row["roi"])
        odds = _odds(goal, found.bands["projected"], found.region.coverage, prescription_gy) if found else None
        rows.append(_row(goal, row["roi"], found, odds, alert_from, row["verdict"], row["reason"]))

    also = ", if the projection misses too" * (alert_from >= 0.5)
    rule, deviations = f"An alert is raised from a probability of {settings.alert_percent}%{also}.", []
    if not any(row["verdict"] in JUDGED for row in rows):
        tolerance_gy = settings.tolerance_percent / 100 * (prescription_gy or highest_gy)
        if (roles := _roles(outcomes)) and not any(roles.values()):
            cautions = [*cautions, "No ROI is known as a target, so a loss of dose is not judged."]
        for goal, outcome in _tolerances(roles, tolerance_gy):
            odds = _odds(goal, outcome.bands["projected"], 1.0, None)
            likely = "met" if goal.holds(outcome.bands["projected"].likely.metric(goal.metric) or 0) else "missed"
            deviations.append(_row(goal, outcome.region.structure.name, outcome, odds, alert_from, likely))
        rule = (
            f"{'No goal of the protocol can be judged' if goals else 'There is no protocol'}, so the projected course "
            f"is held against the plan. The tolerance is {tolerance_gy:.1f} Gy, which is "
            f"{settings.tolerance_percent:g}% of {'the prescription' if prescription_gy else 'its highest dose'}: for "
            f"the fall of a target's D95%, the rise of an organ's Dmean, and the rise of either's D2%. {rule}"
        )
    return {
        "alert": _alert(rows, deviations, cautions, settings.samples) | {"rule": rule},
        "goals": rows,
        "tolerances": deviations,
    }


def _odds(goal: Goal, band: Band, coverage: float, prescription_gy: float | None) -> Odds | None:
    if goal.metric.name not in band.names:
        return None
    likely = metric_bounds(goal.metric, band.likely, coverage, prescription_gy)
    if likely is None or np.isnan(likely).any():
        return None
    if coverage >= WHOLE:
        bounds = np.r_[band.metric(goal.metric.name)["planned"] or 0, band.sampled(goal.metric.name)][:, None]
    else:
        curves = map(band.as_dvh, (band.rows["likely"], band.rows["planned"], *band.samples))
        coarse = np.array([metric_bounds(goal.metric, dvh, coverage, prescription_gy) for dvh in curves])
        coarse[np.isinf(coarse)] = 0
        bounds = coarse[1:] - coarse[0] + likely
    holds = goal.holds(bounds)
    return Odds(float((~holds[1:].any(1)).mean()), float((~holds[1:].all(1)).mean()), not holds[0].any())


def _row(
    goal: Goal,
    roi: str | None,
    outcome: Outcome | None,
    odds: Odds | None,
    alert_from: float,
    likely_verdict: str,
    reason: str = "",
) -> Row:
    values: Mapping[str, float | None] = {}
    verdict, probability, in_plan = "unknown" if roi else "unmatched", None, False
    if outcome and odds:
        (least, most, in_plan), values = odds, outcome.bands["projected"].metric(goal.metric.name)
        # The spread of unseen days alone raises a hot spot. That is a risk, but no sign that the anatomy has changed.
        if least >= alert_from and (likely_verdict == "missed" or alert_from < 0.5):
            verdict = "missed"
        elif least >= AT_RISK or likely_verdict == "missed":
            verdict = "at risk"
        elif most < AT_RISK and likely_verdict == "met":
            verdict = "met"
        probability = None if verdict == "unknown" else most if verdict == "met" else least
        is_whole = outcome.region.coverage >= WHOLE
        remarks = {
            reason.replace("the value is", "the projection is"): True,
            "The values shown are of the part in the grid.": not is_whole,
            "The probability is a lower bound.": most > least and verdict in ("missed", "at risk"),
            "The plan itself misses it.": in_plan,
            "The projection meets it, so there is no alert.": verdict == "at risk" and least >= alert_from,
            "The projection misses it.": verdict == "at risk" and likely_verdict == "missed" and not in_plan,
        }
        reason = " ".join(words for words, holds in remarks.items() if holds).strip()
    return {
        "goal": goal.text,
        "label": replace(goal, names=(roi,)).text if roi else goal.text,
        "roi": roi,
        "metric": goal.metric.name,
        "unit": goal.metric.unit,
        "limit": goal.limit,
        **{"projected" if k == "likely" else k: rounded(values.get(k)) for k in ("planned", "likely", "low", "high")},
        "probability_missed": rounded(probability),
        "verdict": verdict,
        "missed_by_plan": in_plan,
        "reason": reason,
    }


def _roles(outcomes: Sequence[Outcome]) -> dict[Outcome, bool]:
    """The ROIs that are held against the plan, with whether each is a target.

    A margin is there to be used up, so a PTV or an ITV counts only where there is no GTV or CTV. Planners also give the
    type PTV to other things, so that counts only where no name tells.
    """
    rois = {o: roi for o in outcomes if (roi := o.region.structure).kind != "CONTROL" and not HELPER.match(roi.name)}
    margins = {o for o, roi in rois.items() if WITH_MARGIN.match(roi.name)}
    clinical = {o for o, roi in rois.items() if is_target(roi)} - margins
    targets = clinical or margins or {o for o, roi in rois.items() if roi.kind in ("PTV", "ITV")}
    return {outcome: outcome in targets for outcome in rois if outcome not in margins - targets}


def _tolerances(roles: Mapping[Outcome, bool], gray: float) -> Iterator[tuple[Goal, Outcome]]:
    for outcome, as_target in roles.items():
        for name, sign in (("D95%", -1) if as_target else ("Dmean", 1)), ("D2%", 1):
            if (planned := outcome.bands["projected"].metric(name)["planned"]) is not None:
                limit, names = round(max(planned + sign * gray, 0), 2), (outcome.region.structure.name,)
                yield Goal(names, Metric.parse(name), "<=" if sign > 0 else ">=", limit), outcome


def of_note(summary: Mapping[str, Any]) -> list[Row]:
    """The goals, and the tolerances that may not hold. The worst come first."""
    rows = [*summary["goals"], *(row for row in summary["tolerances"] if row["verdict"] != "met")]
    return sorted(rows, key=lambda row: (VERDICTS.index(row["verdict"]), -(row["probability_missed"] or 0)))


def chance(probability: float | None, samples: int) -> str:
    """Samples cannot show certainty."""
    if probability is None:
        return "unknown"
    least = math.ceil(100 / samples)
    if min(probability, 1 - probability) < max(0.5 / samples, 0.01):
        return f"under {least}%" if probability < 0.5 else f"over {100 - least}%"
    return f"{math.floor(round(100 * probability, 6))}%"  # so that it is on its verdict's side of a threshold


def digits_for(limit: float) -> int:
    """Enough to set a value beside its limit."""
    return 1 if limit >= 10 else 2 if limit >= 0.1 else 3


def _alert(goals: Sequence[Row], deviations: Sequence[Row], cautions: Sequence[str], samples: int) -> dict[str, Any]:
    judged = sorted(
        (r for r in (*goals, *deviations) if r["verdict"] in JUDGED), key=lambda r: -r["probability_missed"]
    )
    missed, risked = ([row for row in judged if row["verdict"] == verdict] for verdict in ("missed", "at risk"))
    unjudged, noun = sum(row["verdict"] not in JUDGED for row in goals), "tolerance" if deviations else "goal"

    def listed(rows: Sequence[Row]) -> str:
        first, more = min(rows, key=lambda row: row["missed_by_plan"]), f", and {len(rows) - 1} more" * (len(rows) > 1)
        if deviations:
            change = first["projected"] - first["planned"]
            words = f"{first['roi']} {first['metric']} {change:+.1f} Gy from the plan"
        else:
            words = first["label"]
        return f"{words} (probability {chance(first['probability_missed'], samples)}){more}."

    count = f"of {len(judged)} {noun}{'s' * (len(judged) > 1)}"
    if missed:
        headline = f"ALERT: review the plan. By the end of the course, {len(missed)} {count} missed: {listed(missed)}"
    elif risked:
        headline = f"No alert, but {len(risked)} {count} at risk: {listed(risked)}"
    elif judged:
        headline = f"No alert. By the end of the course, {len(judged)} {count} met."
    else:
        headline = "Not judged: no ROI that could be is in the dose grid."
    if known := sum(row["missed_by_plan"] for row in missed):
        headline += (
            f" The plan itself misses {'it' if len(missed) == 1 else 'them all' if known == len(missed) else known}."
        )
    if missed and risked:
        headline += f" At risk: {listed(risked)}"
    if unjudged:
        headline += f" {unjudged} of the protocol's {len(goals)} could not be judged."
    return {
        "raised": bool(missed),
        "level": "alert" if missed else "caution" if risked or unjudged or cautions or not judged else "clear",
        "headline": " ".join([headline, *cautions]),
        "basis": "tolerance" if deviations or not goals else "protocol",
        "missed": len(missed),
        "at_risk": len(risked),
        "unjudged": unjudged,
        "probability": judged[0]["probability_missed"] if judged else None,
    }
