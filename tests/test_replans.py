import datetime

import numpy as np
import pytest

from dicomnode.errors import Refusal, Waiting
from dicomnode.pipelines.cases import candidates, only_case
from dicomnode.pipelines.settings import Settings
from tests import builders
from tests.builders import FRAME, MONDAY, collect, edit, limb

OWN_FRAME = "1.2.3.8"


class Replan:
    """A second plan, of 10 fractions: on a new CT in that frame, or on the first CT."""

    def __init__(self, course, frame=None):
        self.course, self.ct = course, course.ct
        if frame:
            self.ct = builders.ct(course.folder / "ct2", limb, [0, 3], FrameOfReferenceUID=frame, SeriesDate="20260303")
        self.plan = course.add_plan(self.ct, 10, "Replan")
        self.dose = course.add_dose(self.ct, self.plan, "replan_dose")

    def add_cbct(self, days):
        cbct = self.course.add_cbct(days, matched=False)
        self.match(cbct, f"day_{days}/reg")
        return cbct

    def match(self, moving, name, **attributes):
        attributes["FrameOfReferenceUID"] = self.ct[0].FrameOfReferenceUID
        builders.registration(self.course.folder / f"{name}.dcm", self.ct, moving, np.eye(4), **attributes)


def treat(course, plan, fractions):
    """`fractions` gives each number's days after the Monday."""
    for number, days in fractions.items():
        path = course.folder / f"record_{plan.RTPlanLabel}_{days}.dcm"
        builders.record(path, plan, number, MONDAY + datetime.timedelta(days))


def link(course, plan=None, **settings):
    return only_case(collect(course.folder), "accumulate", Settings(**settings), plan=plan)


def days_of_each(course):
    """As the node sees it: the days of each case's CBCTs."""
    collection = collect(course.folder)
    cases = {c.subject: c.link(collection, Settings()) for c in candidates(collection) if c.pipeline == "accumulate"}
    days = {name: [(image.day - MONDAY).days for image in case.course.images] for name, case in cases.items()}
    return days.pop("RTPLAN 'Clinical'"), *days.values()


@pytest.mark.parametrize("frame", [OWN_FRAME, FRAME])
def test_on_a_new_ct_the_online_regs_give_each_plan_its_own_course(course, frame):
    replan = Replan(course, frame)
    first = course.add_cbct(0)
    course.add_cbct(1)
    replan.add_cbct(2)
    replan.match(first, "review", ContentLabel="OFFLINE", ContentDate="20260304")
    assert days_of_each(course) == ([0, 1], [2])
    for label, other, planned in (("Clinical", "Replan", 30), ("Replan", "Clinical", 10)):
        case = link(course, label)
        assert case.schedule.planned == planned
        assert f"another plan, RTPLAN '{other}'" in case.course.notes[-1]
        assert "projection assumes" in case.course.notes[-1]


@pytest.mark.parametrize("in_planning_frames", [False, True])
def test_a_fusion_of_the_two_cts_holds_neither_course(course, in_planning_frames):
    replan = Replan(course, OWN_FRAME)
    if in_planning_frames:
        course.add_cbct(0, matched=False, FrameOfReferenceUID=FRAME)
        course.add_cbct(2, matched=False, FrameOfReferenceUID=OWN_FRAME)
    else:
        course.add_cbct(0)
        replan.add_cbct(2)
    fusion = {"ContentLabel": "FUSION", "ContentDate": "20260304"}
    builders.registration(course.folder / "fusion.dcm", course.ct, replan.ct, np.eye(4), **fusion)
    assert days_of_each(course) == ([0], [2])


def test_on_one_ct_the_records_decide_and_a_day_without_any_holds_both_courses(course):
    replan = Replan(course)
    for day in (0, 1, 2):
        course.add_cbct(day)
    treat(course, course.plan, {1: 0})
    treat(course, replan.plan, {1: 2})
    for plan in (None, "Clinical", "Replan"):
        with pytest.raises(Refusal, match=r"CBCTs of 2026-03-03 were") as refused:
            link(course, plan, allow_incomplete=True)
        assert all(words in str(refused.value) for words in ("'Clinical'", "'Replan'", "treatment records"))
    treat(course, course.plan, {2: 1})
    assert days_of_each(course) == ([0, 1], [2])


def test_one_cbct_is_never_given_to_two_plans_treated_on_its_day(course):
    replan = Replan(course)
    course.add_cbct()
    treat(course, course.plan, {1: 0})
    treat(course, replan.plan, {1: 0})
    with pytest.raises(Refusal, match="nothing says which"):
        link(course, "Replan")


def test_the_plan_of_a_recalculated_dose_decides(course):
    replan = Replan(course)
    course.add_dose(course.add_cbct(0), course.plan, "first")
    course.add_dose(course.add_cbct(1), replan.plan, "second")
    assert days_of_each(course) == ([0], [1])


def test_of_both_plans_doses_on_a_cbct_the_treated_ones_is_taken(course):
    replan, cbct = Replan(course), course.add_cbct()
    treat(course, replan.plan, {1: 0})
    course.add_dose(cbct, course.plan, "first")
    with pytest.raises(Refusal, match=r"disagree.*recalculated dose is of RTPLAN 'Clinical'"):
        link(course, "Replan")
    treated = course.add_dose(cbct, replan.plan, "second")
    linked = link(course).course
    assert linked.images[0].dose.parts[0].uid == treated.SOPInstanceUID
    assert "it is of another plan" in linked.notes[0]


def test_records_that_contradict_the_online_reg_hold_both_courses(course):
    replan = Replan(course, OWN_FRAME)
    course.add_cbct()
    treat(course, replan.plan, {1: 0})
    for plan in ("Clinical", "Replan"):
        with pytest.raises(Refusal, match=r"disagree.*2026-03-02.*records.*'Replan'.*online REG.*'Clinical'"):
            link(course, plan)


def test_a_cbct_without_a_reg_goes_by_its_days_record_or_its_days_other_cbct(course):
    replan = Replan(course, OWN_FRAME)
    course.add_cbct(0)
    course.add_cbct(0, name="repeated", matched=False, SeriesTime="075000")
    course.add_cbct(2, matched=False)
    with pytest.raises(Refusal, match="CBCTs of 2026-03-04 were"):
        link(course, "Clinical")
    treat(course, replan.plan, {1: 2})
    assert days_of_each(course) == ([0], [2])


def test_a_cbct_of_a_replan_in_the_same_frame_whose_dose_has_not_come_is_not_the_first_plans(course):
    course.add_cbct(0)
    Replan(course, FRAME).add_cbct(2)
    (course.folder / "replan_dose.dcm").unlink()
    with pytest.raises(Refusal, match=r"2026-03-04.*matched online to another CT"):
        link(course)


def test_a_plan_without_a_cbct_waits_and_does_not_block_the_first(course):
    Replan(course)
    course.add_cbct()
    treat(course, course.plan, {1: 0})
    assert "'Replan'" in link(course).course.notes[0]
    with pytest.raises(Waiting):
        link(course, "Replan")


def test_a_command_picks_one_of_two_courses_by_label_or_uid(course):
    replan = Replan(course, OWN_FRAME)
    course.add_cbct(0)
    replan.add_cbct(2)
    with pytest.raises(Refusal, match=r"2 plans.*'Replan'.*--plan"):
        link(course)
    for name in ("Replan", replan.plan.SOPInstanceUID, replan.dose.SOPInstanceUID):
        assert link(course, name).course.dose.first.uid == replan.dose.SOPInstanceUID
    with pytest.raises(Refusal, match="'Boost' names none"):
        link(course, "Boost")
    edit(course.folder / "rtplan.dcm", RTPlanLabel="Replan")
    with pytest.raises(Refusal, match="'Replan' names 2"):
        link(course, "Replan")


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({1: 0, 2: 1, 3: 2}, {1: 3, 2: 4}, (3, 2)),
        ({1: 0, 2: 1, 3: 2}, {4: 3, 5: 4}, (3, 2)),
        ({1: 0, 2: 1, 3: 2}, {2: 4, 3: 7}, (3, 3)),
        ({1: 0, 2: 1, 5: 4}, {3: 2, 4: 3}, (3, 2)),
    ],
    ids=["restarted", "continued", "restarted and a record lost", "back to the first plan"],
)
def test_each_plan_counts_only_its_own_fractions(course, first, second, expected):
    replan = Replan(course)
    course.add_cbct(0)
    course.add_cbct(min(second.values()))
    treat(course, course.plan, first)
    treat(course, replan.plan, second)
    assert tuple(link(course, plan).schedule.delivered for plan in ("Clinical", "Replan")) == expected


@pytest.mark.parametrize(
    "first", [{}, {1: 0, 2: 1}, {1: 0, 4: 3}], ids=["no records", "some lost", "one fraction split"]
)
def test_numbers_that_could_be_either_plans_are_refused_until_the_count_is_given(course, first):
    replan = Replan(course, OWN_FRAME)
    course.add_cbct(0)
    replan.add_cbct(3 + (4 in first))
    treat(course, course.plan, first)
    treat(course, replan.plan, {4: 3 + (4 in first), 5: 7})
    with pytest.raises(Refusal, match=r"begin with fraction 4.*--delivered"):
        link(course, "Replan")
    assert link(course, "Replan", delivered=2).schedule.delivered == 2


def test_the_records_of_a_plan_whose_dose_is_absent_correct_the_count_and_make_a_new_result(course):
    course.add_cbct(2)
    treat(course, course.plan, {3: 2})
    before = link(course)
    treat(course, course.add_plan(course.ct, 30, "Former"), {1: 0, 2: 1})
    after = link(course)
    assert (before.schedule.delivered, after.schedule.delivered) == (3, 1)
    assert after.inputs != before.inputs
    assert "2 of those were another plan's" in after.course.notes[0]


def test_the_fractions_of_a_plan_that_was_accepted_as_this_one_still_count(course):
    course.add_cbct(0)
    treat(course, course.add_plan(course.ct, 30, "Former"), {1: 0, 2: 1})
    treat(course, course.plan, {3: 2})
    assert link(course, allow_incomplete=True).schedule.delivered == 3
