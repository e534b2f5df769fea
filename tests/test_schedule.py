import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dicomnode.dose.schedule import count_fractions
from dicomnode.errors import Refusal
from tests.builders import MONDAY


def days(*offsets):
    return [MONDAY + datetime.timedelta(offset) for offset in offsets]


def test_a_cbct_on_every_weekday_gives_the_count():
    schedule = count_fractions(30, days(3, 4, 7, 8))
    assert (schedule.delivered, schedule.counts) == (4, (1, 1, 1, 1))


def test_weekly_imaging_is_the_projected_course_and_never_a_fifth_of_the_dose():
    schedule = count_fractions(30, days(0, 7, 14))
    assert (schedule.delivered, schedule.counts) == (None, (3, 5, 22))


def test_a_fraction_without_a_cbct_takes_the_nearest():
    assert count_fractions(30, days(0, 7, 14), delivered=12).counts == (3, 5, 4)


def test_records_give_the_count_and_the_days():
    schedule = count_fractions(30, days(0, 21), recorded=dict(enumerate(days(0, 1, 21, 22, 23), 1)))
    assert (schedule.delivered, schedule.counts, schedule.source) == (5, (2, 3), "the treatment records")


def test_fractions_can_be_spread_evenly():
    assert count_fractions(36, days(0, 1, 30), delivered=36, spread_evenly=True).counts == (12, 12, 12)


@pytest.mark.parametrize(("planned", "delivered"), [(2, None), (5, 6), (30, 2)])
def test_counts_that_contradict_each_other_are_refused(planned, delivered):
    with pytest.raises(Refusal, match="fractions"):
        count_fractions(planned, days(0, 1, 2), delivered)


@given(st.sets(st.integers(0, 70), min_size=1, max_size=12), st.integers(12, 35), st.booleans())
def test_every_delivered_fraction_is_counted_once_and_every_cbct_is_used(offsets, delivered, evenly):
    counts = count_fractions(35, days(*sorted(offsets)), delivered, spread_evenly=evenly).counts
    assert sum(counts) == delivered
    assert min(counts) >= 1


def test_a_cbct_after_the_last_record_stands_for_its_own_fraction_of_the_projection():
    days = [datetime.date(2026, 3, 2) + datetime.timedelta(n) for n in range(4)]
    schedule = count_fractions(6, days, recorded={1: days[0], 2: days[1]})
    assert (schedule.total, schedule.images) == (2, [0, 1, 2, 3, 3, 3])
