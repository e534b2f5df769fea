"""Goals over sampled courses. The dose is 60 Gy, and rises by 0.5 Gy for each mm to the left."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from scipy.stats import norm

from dicomnode.dose.course import follow_course
from dicomnode.dose.dvh import Asked, Region
from dicomnode.dose.metrics import Metric
from dicomnode.geometry.solids import Plane
from dicomnode.pipelines.goals import Goal
from dicomnode.pipelines.outlook import outlook, with_goals
from dicomnode.pipelines.settings import Settings
from dicomnode.report.trends import scaled
from tests.builders import square
from tests.test_intervals import SPOT, course

HALF_OUT = replace(SPOT, name="Cord", planes=(Plane(0.0, (square(4, (0, 45)),)),))
course = cache(course)


def goal(text):
    names, metric, relation, limit = text.split()
    return Goal(tuple(names.split("|")), Metric.parse(metric), relation, float(limit))


def judged(texts, shift_mm=4, deviation_mm=1.0, rois=(SPOT,), planned=None, **settings):
    accumulation, variation, _ = course((shift_mm,), deviation_mm, planned=planned)
    goals, regions = [*map(goal, texts)], [Region.of(roi, accumulation.plan) for roi in rois]
    covered, asked = [region for region in regions if region.coverage], with_goals(Asked(), goals, rois)
    followed = follow_course(accumulation, variation, covered, [3.0] * len(covered), asked)
    return outlook(goals, rois, followed.outcomes, None, 60.0, Settings(**settings)) | {"outcomes": followed.outcomes}


def test_the_probability_of_a_miss_is_the_tail_of_the_doses_distribution():
    limits = [60.5, 61.7, 62.4, 63.5]
    found = judged([f"Spot Dmean < {limit}" for limit in limits] + ["Spot Dmean[cGy] >= 6160", "Spot V62.3Gy < 50"])
    expected = [*norm.sf(limits, 62, 0.5), norm.cdf(61.6, 62, 0.5), norm.sf(62.3, 62, 0.5)]
    assert [row["probability_missed"] for row in found["goals"]] == pytest.approx(expected, abs=0.04)
    assert [row["verdict"] for row in found["goals"]] == ["missed", "missed", "at risk", "met", "at risk", "at risk"]
    assert found["alert"]["headline"].startswith(
        "ALERT: review the plan. By the end of the course, 2 of 6 goals missed"
    )
    assert found["tolerances"] == []


@pytest.mark.parametrize(("percent", "level"), [(50, "caution"), (10, "alert")])
def test_the_alert_is_raised_from_the_stated_probability(percent, level):
    assert judged(["Spot Dmean < 62.4"], alert_percent=percent)["alert"]["level"] == level


def test_the_spread_of_the_days_to_come_is_a_risk_and_no_alert():
    accumulation, variation, _ = course((0,), 0.1, planned=5, gray=lambda x: 60 + 0.02 * x**2)
    regions = [Region.of(SPOT, accumulation.plan)]
    (outcome,) = follow_course(accumulation, variation, regions, [3.0]).outcomes
    projected, drawn = outcome.bands["projected"].likely.mean_gy, outcome.bands["projected"].sampled("Dmean")
    limit = np.percentile(drawn, 25)
    assert projected < limit
    (row,) = outlook([goal(f"Spot Dmean < {limit}")], [SPOT], [outcome], None, 60.0, Settings())["goals"]
    assert (row["verdict"], row["probability_missed"]) == ("at risk", pytest.approx(0.75, abs=0.01))


def test_a_goal_that_holds_so_far_is_judged_with_the_fractions_to_come():
    so_far, to_come = (judged(["Spot Dmean < 62.5"], deviation_mm=0.1, planned=count) for count in (None, 5))
    assert (so_far["goals"][0]["verdict"], to_come["goals"][0]["verdict"]) == ("met", "at risk")


def test_what_cannot_be_judged_is_never_met_and_never_leaves_a_clear_verdict():
    beyond = replace(SPOT, name="Far", planes=(Plane(0.0, (square(1, (0, 90)),)),))
    texts = ["Parotid Dmean < 99", "Spot|Far Dmean < 99", "Far Dmean < 99", "Spot D2cc < 99", "Spot V95% > 1"]
    found = judged([*texts, "Cord Dmax < 99", "spot|Other Dmean < 99"], rois=(SPOT, HALF_OUT, beyond))
    assert [row["verdict"] for row in found["goals"]] == [*["unmatched"] * 2, *["unknown"] * 4, "met"]
    assert [row["probability_missed"] for row in found["goals"]] == [*[None] * 6, 0]
    assert found["alert"]["level"] == "caution"
    assert found["alert"]["headline"].endswith("6 of the protocol's 7 could not be judged.")


def test_the_part_in_the_dose_grid_can_miss_a_goal_and_the_plans_own_miss_is_told():
    found = judged(["Cord Dmax < 63", "Spot Dmean < 50"], rois=(SPOT, HALF_OUT))
    assert [(row["verdict"], row["missed_by_plan"]) for row in found["goals"]] == [("missed", False), ("missed", True)]
    assert found["goals"][0]["probability_missed"] == pytest.approx(norm.sf(63, 64, 0.5), abs=0.03)
    assert "Cord Dmax < 63 Gy" in found["alert"]["headline"]


@pytest.mark.parametrize(
    ("name", "shift_mm", "missed"),
    [("Spot", 0, []), ("Spot", 9, ["Dmean", "D2%"]), ("Spot", -9, []), ("GTV", -9, ["D95%"]), ("zRing", 9, [])],
)
@pytest.mark.parametrize("goals", [[], ["Another Dmean < 1"]])
def test_without_a_goal_to_judge_the_tolerance_of_3_gray_stands_in(name, shift_mm, missed, goals):
    found = judged(goals, shift_mm, 0.2, (replace(SPOT, name=name),))
    assert [row["metric"] for row in found["tolerances"] if row["verdict"] != "met"] == missed
    assert found["alert"]["raised"] == bool(missed)
    assert "tolerance is 3.0 Gy" in found["alert"]["rule"]


@pytest.mark.parametrize(
    ("kinds", "level"),
    [
        ({"PTV": "PTV", "zGTV_old": "GTV"}, "alert"),
        ({"ZV1": "CTV"}, "alert"),
        ({"1_Boost": "PTV"}, "alert"),
        ({"Spot": "ORGAN"}, "caution"),
    ],
)
def test_a_loss_of_dose_is_never_clear_however_the_target_is_named(kinds, level):
    rois = [replace(SPOT, name=name, kind=kind) for name, kind in kinds.items()]
    assert judged([], -9, 0.2, rois)["alert"]["level"] == level


def test_a_trend_is_what_the_whole_course_would_give():
    (outcome,) = judged(["Spot V62.2Gy < 50"], deviation_mm=0.01, planned=5)["outcomes"]
    found = [scaled(outcome.history[0], Metric.parse(name), 5, None) for name in ("Dmean", "V62.2Gy")]
    assert found[0] == pytest.approx([62] * 3, abs=0.05)
    assert found[1] == pytest.approx([30] * 3, abs=4)  # from 61.5 to 62.5 Gy across the ROI


def test_the_map_of_uncertainty_is_half_the_interval_of_the_counted_dose():
    accumulation, variation, _ = course((4,), 1.0, planned=5)
    followed = follow_course(accumulation, variation, [], [], mapped=torch.zeros(1, 3))
    assert followed.spread.tolist() == pytest.approx([1.96 * 0.5 / 5], rel=0.1)
    assert np.isfinite(followed.dose.numpy()).all()
