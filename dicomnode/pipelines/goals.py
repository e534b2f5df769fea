"""Clinical goals: which ROI one is for, and whether a dose meets it."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dicomnode.dose.dvh import WHOLE, Dvh
from dicomnode.dose.metrics import Metric, plain
from dicomnode.errors import Refusal


@dataclass(frozen=True)
class Goal:
    names: tuple[str, ...]  # of one ROI
    metric: Metric
    relation: str  # <, <=, > or >=
    limit: float  # in the metric's unit

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Goal:
        """The inverse of `asdict`."""
        return cls(tuple(values["names"]), Metric(**values["metric"]), values["relation"], values["limit"])

    @property
    def text(self) -> str:
        metric = self.metric.in_unit(self.metric.units[0])
        return f"{'|'.join(self.names)} {metric.name} {self.relation} {plain(self.limit)} {self.metric.unit}"

    def matches(self, rois: Iterable[str]) -> list[str]:
        """The goal can be judged only if there is exactly one."""
        keys = set(map(_key, self.names))
        return [roi for roi in rois if _key(roi) in keys]

    def holds(self, values: float | np.ndarray) -> np.ndarray:
        """For each value in the metric's unit. False for NaN, which is no proof of a miss."""
        within = np.less(values, self.limit) if "<" in self.relation else np.greater(values, self.limit)
        # Rounding must not turn the whole volume into 99.99999999999999%.
        return np.where(np.isclose(values, self.limit, rtol=1e-9, atol=1e-9), "=" in self.relation, within)


def _key(name: str) -> str:
    """Without case, spaces and underscores, apart from those that tell structures apart.

    PTV_1_2 is not PTV12, Lung_S (sinister) is not Lungs, and TG-263 starts a helper structure with an underscore.
    """
    name = re.sub(r"[\s_]+", "_", unicodedata.normalize("NFC", name).casefold().strip())
    return re.sub(r"(^_|(?<=\d)_(?=\d)|_(?=s$))|_", lambda found: found[1] or "", name)


def judge(
    goals: Sequence[Goal],
    rois: Mapping[str, tuple[Dvh | None, float]],
    prescription_gy: float | None = None,
    renamed_from: Mapping[str, str] | None = None,
) -> list[dict[str, Any]]:
    """`rois` has each one's DVH and its share inside the dose grid. `value` is the whole ROI's, or None.

    An ROI that was renamed because another has its name matches by that name too.
    """
    if prescription_gy is not None and not 0 < prescription_gy < math.inf:
        raise Refusal(f"The prescription is {prescription_gy:g} Gy. Give a dose above 0.")
    judged = []
    for goal in goals:
        found, value = [roi for roi in rois if goal.matches([roi, (renamed_from or {}).get(roi) or roi])], None
        if len(found) == 1:
            value, verdict, reason = _verdict(goal, *rois[found[0]], prescription_gy)
        elif found:
            verdict, reason = "unmatched", f"Several ROIs match: {', '.join(found)}. Drop an alias, or rename an ROI."
        else:
            verdict, reason = "unmatched", "No ROI has this name. Add the ROI's name as an alias, after a '|'."
        judged.append(
            {
                "goal": goal.text,
                "roi": found[0] if len(found) == 1 else None,
                "metric": goal.metric.name,
                "unit": goal.metric.unit,
                "limit": goal.limit,
                "value": None if value is None else round(value, 4),
                "verdict": verdict,
                "reason": reason,
            }
        )
    return judged


def _verdict(
    goal: Goal, dvh: Dvh | None, coverage: float, prescription_gy: float | None
) -> tuple[float | None, str, str]:
    if dvh is None or not coverage > 0:
        return None, "unknown", "The ROI has no volume, or lies outside the dose grid."
    if goal.metric.needs_prescription and prescription_gy is None:
        return None, "unknown", "The goal is relative to the prescription. Give that with --prescription-gy."
    bounds = metric_bounds(goal.metric, dvh, coverage, prescription_gy)
    if bounds is None:
        return None, "unknown", f"The ROI is smaller than {plain(goal.metric.at)} cc."
    if np.isnan(bounds).any():
        return None, "unknown", "The dose in the ROI is not a number."
    (low, high), holds, unit = bounds, goal.holds(np.array(bounds)), goal.metric.unit
    verdict = "met" if holds.all() else "unknown" if holds.any() else "missed"
    if coverage >= WHOLE:
        return low, verdict, ""
    span = f"at least {low:.2f}" if high == math.inf else f"between {low:.2f} and {high:.2f}"
    known = "" if (low, high) == (0, math.inf) else f", so the value is {span} {unit}"
    remedy = " Calculate the dose on a grid that covers the ROI." * (verdict == "unknown")
    return None, verdict, f"Only {math.floor(coverage * 1000) / 10:g}% of the ROI is in the dose grid{known}.{remedy}"


def metric_bounds(
    metric: Metric, dvh: Dvh, coverage: float, prescription_gy: float | None = None
) -> tuple[float, float] | None:
    """The whole ROI's least and greatest value, whatever dose lies outside the grid. None if the ROI is too small."""
    if coverage >= WHOLE:
        value = dvh.metric(metric, prescription_gy)
        return None if value is None else (value, value)
    gray, known_cc = metric.gray_per_unit(prescription_gy), float(dvh.volume_cc[0])
    whole_cc = known_cc / coverage
    outside_cc = whole_cc - known_cc
    if metric.is_volume:
        hot_cc = float(dvh.volume_at(np.array(metric.at * gray)))
        least_cc = known_cc - hot_cc if metric.kind == "CV" else hot_cc
        scale = 100 / whole_cc if metric.unit == "%" else 1
        return least_cc * scale, (least_cc + outside_cc) * scale
    if metric.kind == "Dmean":
        return float(dvh.mean_gy) * coverage / gray, math.inf
    asked_cc = whole_cc if metric.kind == "Dmin" else metric.at * (whole_cc / 100 if metric.of == "%" else 1)
    if asked_cc > whole_cc * (1 + 1e-9):
        return None
    hot_cc = whole_cc - asked_cc if metric.kind == "DC" else asked_cc
    # The part outside is either colder than all of the known part, or hotter.
    low = float(dvh.dose_at(np.array(hot_cc / known_cc))) if hot_cc <= known_cc else 0.0
    high = float(dvh.dose_at(np.array((hot_cc - outside_cc) / known_cc))) if hot_cc > outside_cc else math.inf
    return low / gray, high / gray
