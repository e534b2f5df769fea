"""The fractions that treatment records show for one plan, whose numbers may go on from another plan's."""

from __future__ import annotations

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dicomnode.dicom.collection import Collection, of_one_patient
from dicomnode.dicom.header import Header
from dicomnode.dicom.series import day_of
from dicomnode.errors import Refusal

Days = Mapping[int, datetime.date]  # by fraction number


@dataclass(frozen=True)
class OtherPlans:
    """What is known of the patient's other plans, where a plan's records skip numbers that could be theirs."""

    records: tuple[Header, ...] = ()
    imaged: tuple[datetime.date, ...] = ()
    undated: bool = False  # one has neither a record nor a CBCT, and could have come first


def treatments(collection: Collection, doses: Sequence[Header]) -> list[Header]:
    """The records of the patient whom these doses are for."""

    def is_theirs(record: Header, dose: Header) -> bool:
        of_its_plan = record.patient_id == dose.patient_id and not set(record.plans).isdisjoint(dose.plans)
        return of_its_plan or of_one_patient(record, dose)

    return [h for h in collection.of_kind("RTRECORD") if h.detail["beams"] and any(is_theirs(h, d) for d in doses)]


def numbered(records: Sequence[Header]) -> list[tuple[datetime.date, int]]:
    """Each day and fraction number that the records give, in order."""
    pairs = {(day_of(record.when), beam["fraction"]) for record in records for beam in record.detail["beams"]}
    return sorted((day, number) for day, number in pairs if day)


def completed_fractions(records: Sequence[Header], plan: Header | None) -> dict[int, datetime.date]:
    """The day of each fraction, by the number that the records give it."""
    days: dict[int, datetime.date] = {}
    begun, finished = set(), dict[tuple[int, int], datetime.date]()
    for record in records:
        for beam in record.detail["beams"]:
            day = day_of(record.when)
            if day is None or beam["fraction"] < 1:
                raise Refusal(f"{record.name} has no date or fraction number. Give --delivered.")
            days.setdefault(beam["fraction"], day)
            begun.add((beam["fraction"], beam["beam"]))
            if beam["finished"] and (first := finished.setdefault((beam["fraction"], beam["beam"]), day)) != day:
                raise Refusal(
                    f"The treatment records show beam {beam['beam']} of fraction {beam['fraction']} as completed on "
                    f"both {first} and {day}, so their numbers do not count the fractions. Give --delivered."
                )
    if plan:
        begun |= {(fraction, beam) for fraction in days for beam in plan.detail["beams"]}
    if unfinished := begun - finished.keys():
        fraction, beam = min(unfinished)
        raise Refusal(
            f"The treatment records do not show beam {beam} of fraction {fraction} as completed, and only whole "
            "fractions can be counted. Send the remaining records, or give --delivered."
        )
    return days


def without_other_plans(days: Days, others: OtherPlans, first_imaged: datetime.date) -> dict[int, datetime.date]:
    """Renumbers a plan's fractions, so that none is counted that another plan delivered.

    A number without a record is otherwise a fraction of this plan whose record was not sent.
    """
    if not days:
        return {}
    theirs = set(range(1, min(days))) if _continues(days, others, first_imaged) else set()
    recorded = numbered(others.records)
    for low, high in pairwise(sorted(days)):
        skipped = set(range(low + 1, high))
        between = {number for day, number in recorded if days[low] <= day <= days[high]}
        imaged = any(days[low] < day < days[high] for day in others.imaged)
        if skipped & between or (skipped and imaged and not between):
            if skipped != between:
                raise _ambiguous(f"go from fraction {low} to {high}")
            theirs |= skipped
    return {number - sum(other < number for other in theirs): day for number, day in days.items()}


def _continues(days: Days, others: OtherPlans, first_imaged: datetime.date) -> bool:
    """Whether the numbers before the first recorded are another plan's. Refuses where they could be either's."""
    first = min(days)
    if first == 1:
        return False
    start = days[first]
    if before := [(day, number) for day, number in numbered(others.records) if day <= start]:
        ended, last = before[-1]
        had_time = np.busday_count(ended + datetime.timedelta(1), start) >= first - 1
        if last == first - 1 and not had_time and first_imaged >= start:
            return True
        if last >= first and had_time:  # the numbers began again
            return False
    else:
        preceded = others.undated or any(day <= start for day in others.imaged)
        if not preceded or np.busday_count(first_imaged, start) >= first - 1:
            return False
    raise _ambiguous(f"begin with fraction {first}, on {start}")


def _ambiguous(what: str) -> Refusal:
    return Refusal(
        f"This plan's treatment records {what}, and the fractions that they skip could be its own or another plan's. "
        "Send all the records of both plans, or give --delivered for this plan alone."
    )
