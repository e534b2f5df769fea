"""Clinical goals. The expected values are those of a dose that falls evenly from 60 Gy to 20 Gy through 100 cc."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dicomnode.dose.dvh import Dvh
from dicomnode.dose.metrics import Metric
from dicomnode.errors import Refusal
from dicomnode.pipelines.goals import Goal, judge, metric_bounds
from dicomnode.pipelines.protocol import LARGEST_BYTES, MOST_GOALS, read_goals

RAMP = Dvh(np.array([20.0, 60.0]), np.array([100.0, 0.0]), 40.0)
PAROTID = Goal(("Parotid_L", "Lt Parotid"), Metric("Dmean"), "<", 26.5)
CORD = Goal(("Spinal Cord",), Metric("D", 0.03, "cc", "cGy"), "<=", 4500)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("goals") / "goals.csv"

    def written(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return read_goals(path)

    return written


@pytest.mark.parametrize(
    "text",
    [
        "Parotid_L|Lt Parotid Dmean < 26.5 Gy\nSpinal Cord D0.03cc <= 4500 cGy",
        'H&N v2, 70 Gy in 35 fx\n\nParotid_L | Lt Parotid: mean dose<26,5Gy # or <30; see "A"\n'
        "# Lens Dmax < 5 Gy\nSpinal Cord d0,03 CC ≤ 4 500 cgy",
        "Goals;;\nParotid_L|Lt Parotid Dmean < 26,5 Gy;;\n;;\nSpinal Cord D0,03cc =< 4500 cGy;1;hard",
        "1;Parotid_L|Lt Parotid;Dmean;<;26,5;Gy;2\n2;Spinal Cord;D0,03cc;<=;4500;cGy;1;hard",
        'sep=,\nParotid_L|Lt Parotid,Dmean,<,"26,5",Gy\nSpinal Cord,D0.03cc[cGy],<=,4500',
        "Parotid_L|Lt Parotid\t\tDmean\t< 26.5 Gy\nSpinal Cord D0.03cc <= 4500 cGy",
        "#,Unit,LIMIT,Relation,Metric,Structure,Aliases,Variation\n"
        '1,Gy,26.5,<,Dmean,Parotid_L,Lt Parotid,"< 30 Gy\nif needed"\n2,cGy,4500,<=,D0.03cc,Spinal Cord',
        "ROI;Metric;Goal (Gy)\nParotid_L|Lt Parotid;Dmean;<26,5\nSpinal Cord;D0,03cc;<=4500 cGy",
        "Priority;Goal\n2;Parotid_L|Lt Parotid Dmean < 26,5 Gy\n1;Spinal Cord D0,03cc <= 4500 cGy",
        "Organ;Parameter;Zeichen;Grenze;Einheit\nParotid_L|Lt Parotid;Dmean;<;26,5;Gy\nSpinal Cord;D0,03cc;<=;4500;cGy",
    ],
)
def test_goals_are_read_as_physicists_write_them(read, text):
    assert read(text) == read(text.replace("\n", "\r\n"), "utf-16") == [PAROTID, CORD]


def test_a_code_page_is_read_until_a_goal_needs_its_letters(read):
    assert read("Für Köpfe\nSpinal Cord D0.03cc <= 4500 cGy # höchstens", "cp1252") == [CORD]
    with pytest.raises(Refusal, match=r"Line 1 .* CSV UTF-8"):
        read("Rückenmark Dmax < 45 Gy", "cp1252")


@pytest.mark.parametrize("line", ["PTV 70 D95% > 95 %", "PTV #2 V95% >= 98 %", "Lung, left V20Gy < 200 cc"])
def test_digits_and_marks_stay_in_the_name(read, line):
    assert [goal.text for goal in read(line)] == [line]


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Cord Dmax 45 Gy", "no <"),
        ("Cord 45 Gy", "no <"),
        ("Lungs V20 below 30", "no <"),
        ("Lungs;V20Gy;=;30;%", "turns ≤"),
        ("Cord < 45 Gy", "no metric"),
        ("V20Gy < 200cc", "no ROI"),
        ("#REF!;Dmax;<;45;Gy", "which cell"),
        ("Left;Lung;Dmean;<;20;Gy", "which cell"),
        ("Poumon D mean < 20 Gy", "lone D"),
        ("Cord Dmax < 45", "no unit"),
        ("Cord Dmax[cGy] < 45 Gy", "two units"),
        ("Cord Dmax < 45 cc", "cannot be given in cc"),
        ("Cord Dmax < 4,500 cGy", "decimals or thousands"),
        ("Cord Dmax < 4.500 cGy", "decimals or thousands"),
        ("Liver DC1.500cc < 15 Gy", "decimals or thousands"),
        ("Cord Dmax < 45-50 Gy", "not one plain number"),
        ("Lungs V20 < 30%", "gray or in percent"),
        ("Lungs V20Gy < 200%", "whole volume"),
        ("PTV D95% > 95%; D2% < 107%", "second goal"),
        ("PTV D95% > 95% and D2% < 107%", "one goal a line"),
    ],
)
def test_what_might_be_a_goal_is_never_skipped(read, line, cause, first):
    with pytest.raises(Refusal, match=f"Line {1 if first else 2} .*{cause}"):
        read(f"{line}\nLens Dmax < 5 Gy" if first else f"Lens Dmax < 5 Gy\n{line}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# none yet", "no goals"),
        ("Lens Dmax < 5 Gy\nCochlea spare", "Line 2"),
        ("ROI;Goal\nPTV;D95% > 95%\n;D2% < 107%", "Line 3 .* merged cells"),
        ("ROI;Goal 1;Goal 2\nPTV;D95% > 95%;D2% < 107%", "Line 1 .* one meaning"),
        ("ROI,Metric,Relation,Limit (Gy)\nCord,Dmax,<,45,5", "Line 2 .* decimal commas"),
        ("Cord,Dmax[Gy],<,45,5", "decimal commas"),
        ('Cord;Dmax;<;45;Gy;"\nLens;Dmax;<;5;Gy;"', "Line 1 .* quotation"),
        ('Cord Dmax < 45 Gy;"\nLens Dmax < 5 Gy;"', "Line 1"),
        ('# see;"A\nLens Dmax < 5 Gy\n# and B"\nCord Dmax < 45 Gy', "Line 1 .* quotation"),
        ("Lens Dmax < 5 Gy\n" * (MOST_GOALS + 1), "1000 goals"),
        ("D1 " * 1000, "2000 characters"),
        ("#" * (LARGEST_BYTES + 1), "1 MiB"),
    ],
    ids=lambda value: value[:30],
)
def test_an_unclear_protocol_is_refused_in_few_words(read, text, cause):
    with pytest.raises(Refusal, match=cause) as refusal:
        read(text)
    assert len(str(refusal.value)) < 350


@pytest.mark.parametrize(
    ("name", "same", "others"),
    [
        ("Spinal Cord", ["SPINALCORD", "spinal_cord "], ["SpinalCord_PRV", "_SpinalCord"]),
        ("Parotid_L", ["parotid l"], ["Parotid_R", "Parotid", "Parotids"]),
        ("PTV_1", ["ptv1"], ["PTV-1", "PTV+1", "PTV_10", "PTV.1"]),
        ("PTV 1 2", ["PTV1_2"], ["PTV12"]),
        ("Lung_S", ["lung s"], ["Lungs"]),
    ],
)
def test_names_match_whatever_their_case_and_spaces(name, same, others):
    assert Goal((name,), Metric("Dmean"), "<", 1).matches([*others, *same]) == same


def test_only_a_goal_with_one_roi_and_a_dose_is_judged():
    assert judge([PAROTID], {"LT_PAROTID": (RAMP, 1.0)}, None) == [
        {
            "goal": "Parotid_L|Lt Parotid Dmean < 26.5 Gy",
            "roi": "LT_PAROTID",
            "metric": "Dmean",
            "unit": "Gy",
            "limit": 26.5,
            "value": 40,
            "verdict": "missed",
            "reason": "",
        }
    ]
    for rois, roi, verdict, reason in [
        ({"Parotid_R": (RAMP, 1.0)}, None, "unmatched", "No ROI"),
        ({"Parotid_L": (RAMP, 1.0), "Lt Parotid": (RAMP, 1.0)}, None, "unmatched", "Parotid_L, Lt Parotid"),
        ({"Parotid_L": (None, 0.0)}, "Parotid_L", "unknown", "outside the dose grid"),
    ]:
        (found,) = judge([PAROTID], rois, None)
        assert (found["roi"], found["value"], found["verdict"]) == (roi, None, verdict)
        assert reason in found["reason"]


@pytest.mark.parametrize(
    ("goal", "coverage", "value", "verdict"),
    [
        ("D25% <= 5000 cGy", 1, 5000, "met"),
        ("D25% < 50 Gy", 1, 50, "missed"),
        ("D95% > 40%", 0.9995, 44, "met"),
        ("V100% < 30 cc", 1, 25, "met"),
        ("V10Gy >= 100%", 1, 100, "met"),
        ("D200cc < 70 Gy", 1, None, "unknown"),
        # Another 25 cc have an unknown dose.
        ("Dmax < 70 Gy", 0.8, None, "unknown"),
        ("Dmax < 55 Gy", 0.8, None, "missed"),
        ("Dmin > 10 Gy", 0.8, None, "unknown"),
        ("Dmin > 25 Gy", 0.8, None, "missed"),
        ("Dmean < 35 Gy", 0.8, None, "unknown"),
        ("Dmean < 31 Gy", 0.8, None, "missed"),
        ("V50Gy < 41%", 0.8, None, "met"),
        ("V50Gy < 22%", 0.8, None, "unknown"),
        ("V50Gy < 19%", 0.8, None, "missed"),
        ("D110cc < 27 Gy", 0.8, None, "met"),
    ],
)
def test_dose_outside_the_grid_is_unknown_and_not_zero(read, goal, coverage, value, verdict):
    (found,) = judge(read(f"A {goal}"), {"A": (RAMP, coverage)}, 50)
    assert (found["value"], found["verdict"]) == pytest.approx((value, verdict), abs=1e-3)


@pytest.mark.parametrize("name", ["D10%", "D50%", "D90%", "D40cc", "DC10cc", "DC60%", "V30Gy", "CV30Gy[cc]", "Dmin"])
def test_the_bounds_are_the_values_with_no_dose_and_with_a_huge_dose_outside(name):
    cold = Dvh(np.array([0, 1e-9, 20, 60]), np.array([125.0, 100, 100, 0]), 32)
    hot = Dvh(np.array([20, 60, 1e6, 1e6 + 1e-3]), np.array([125.0, 25, 25, 0]), 2e5)
    metric = Metric.parse(name)
    expected = sorted([cold.metric(metric), hot.metric(metric)])
    assert np.minimum(metric_bounds(metric, RAMP, 0.8), 1e6) == pytest.approx(expected, rel=1e-6, abs=1e-6)


def test_a_relative_dose_needs_a_prescription(read):
    goals, rois = read("A D95% > 95%"), {"A": (RAMP, 1.0)}
    (found,) = judge(goals, rois, None)
    assert found["verdict"] == "unknown" and "--prescription-gy" in found["reason"]
    with pytest.raises(Refusal, match="above 0"):
        judge(goals, rois, 0)


def test_a_goal_compares_sampled_values():
    assert CORD.holds(np.array([4499, 4500.0000000001, 4501])).tolist() == [True, True, False]


AMOUNTS = st.integers(0, 10_000).map(lambda hundredths: hundredths / 100) | st.just(1e-5)
DOSE_UNITS, VOLUME_UNITS = st.sampled_from(["Gy", "cGy", "%"]), st.sampled_from(["%", "cc"])
METRICS = (
    st.builds(Metric, st.sampled_from(["Dmean", "Dmin", "Dmax"]), unit=DOSE_UNITS)
    | st.builds(Metric, st.sampled_from(["D", "DC"]), AMOUNTS, VOLUME_UNITS, DOSE_UNITS)
    | st.builds(Metric, st.sampled_from(["V", "CV"]), AMOUNTS, DOSE_UNITS, VOLUME_UNITS)
)
NAMES = st.lists(st.sampled_from(["PTV 70", "Lungs-GTV", "Œsophage", "V20", "Parotide D", "1"]), min_size=1, max_size=2)
GOALS = st.builds(Goal, NAMES.map(tuple), METRICS, st.sampled_from(["<", "<=", ">", ">="]), AMOUNTS)
WORDS = 'D V c cc Gy % mean 1 0 , . ; < = # | " [ ] ROI Goal Metric Unit Limit Alias'.split()  # noqa: SIM905
JUMBLE = st.lists(st.sampled_from([*WORDS, " ", "\t", "\n", " Dmax<1Gy"]), max_size=25).map("".join)


@given(METRICS, st.sampled_from([str, str.upper, lambda name: name.replace(".", ",")]))
def test_a_metrics_name_is_read_back(metric, typed):
    assert Metric.parse(typed(metric.name)) == metric


def test_text_after_a_metric_is_not_cut_off():
    with pytest.raises(Refusal, match="not a DVH metric"):
        Metric.parse("D95" + "_" * 100 + "cc")


@given(st.lists(GOALS, min_size=1, max_size=3), st.sampled_from([".", ","]))
def test_a_goals_text_is_read_back(read, goals, mark):
    assert read("\n".join(goal.text.replace(".", mark) for goal in goals)) == goals


@settings(max_examples=150)
@given(JUMBLE | st.text())
def test_any_text_gives_a_result_or_a_refusal(read, text):
    with suppress(Refusal):
        assert Metric.parse(text).at >= 0
    with suppress(Refusal):
        assert all(goal.names and goal.limit >= 0 for goal in read(text))
