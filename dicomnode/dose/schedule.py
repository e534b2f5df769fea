"""Counting fractions, and choosing the CBCT that stands for each."""

from __future__ import annotations

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dicomnode.errors import Refusal


@dataclass(frozen=True)
class Schedule:
    planned: int
    delivered: int | None  # None when it is unknown; the counts are then of the whole, projected course
    counts: tuple[int, ...]  # the fractions that each CBCT stands for, its own included
    source: str  # of the number delivered, in words
    places: tuple[float, ...]  # of each CBCT among the fractions, from 0; not whole if it was of none of them

    @property
    def images(self) -> list[int]:
        """The CBCT that stands for each planned fraction. One that is not yet counted takes its own, or the latest."""
        counted = [number for number, count in enumerate(self.counts) for _ in range(count)]
        own, latest = {place: number for number, place in enumerate(self.places)}, len(self.places) - 1
        return counted + [own.get(fraction, latest) for fraction in range(self.total, self.planned)]

    @property
    def total(self) -> int:
        return sum(self.counts)


def count_fractions(
    planned: int,
    imaged_days: Sequence[datetime.date],
    delivered: int | None = None,
    recorded: Mapping[int, datetime.date] | None = None,
    spread_evenly: bool = False,
) -> Schedule:
    """`imaged_days` ascend, one for each CBCT. `recorded` gives the day of each fraction that has a record."""
    if recorded and delivered in (None, max(recorded)):
        delivered, source = max(recorded), "the treatment records"
    else:
        recorded, source = None, "a value that was given"
    if delivered is None and _daily(imaged_days):
        delivered, source = len(imaged_days), "one CBCT on every weekday since the first"
    total = planned if delivered is None else delivered
    if max(total, 0 if recorded else len(imaged_days)) > planned:
        raise Refusal(
            f"The plan has {planned} fractions, but {max(total, len(imaged_days))} were delivered or imaged. "
            "Check the number of fractions, and leave out CBCTs that belong to another course."
        )
    if not recorded and total < len(imaged_days):
        raise Refusal(
            f"There are CBCTs from {len(imaged_days)} days, but only {total} fractions are said to be delivered. "
            "Correct --delivered, or leave out the CBCTs of days without treatment."
        )

    if spread_evenly:
        chosen = (2 * np.arange(total) + 1) * len(imaged_days) // (2 * total)
        places = (2 * np.arange(len(imaged_days)) + 1) * total // (2 * len(imaged_days))
    elif recorded:
        treated, imaged = _recorded_days(recorded), np.array([day.toordinal() for day in imaged_days])
        chosen, places = _nearest(treated, imaged), _among(treated, imaged)
    else:
        places = _places(imaged_days, total)
        chosen = _nearest(np.arange(total), places)
    counts = tuple(np.bincount(chosen, minlength=len(imaged_days)).tolist())
    return Schedule(planned, delivered, counts, source if delivered is not None else "unknown", tuple(places.tolist()))


def _daily(days: Sequence[datetime.date]) -> bool:
    weekdays = np.busday_count(days[0], days[-1] + datetime.timedelta(days=1))
    return bool(sum(day.weekday() < 5 for day in days) == weekdays)


def _places(days: Sequence[datetime.date], total: int) -> np.ndarray:
    """Each CBCT's fraction, from 0: one a weekday from the first CBCT, closer where that overruns."""
    places = np.array([np.busday_count(days[0], day) for day in days], float)
    places *= min(1.0, (total - 1) / max(places[-1], 1))
    order = np.arange(len(days))
    return np.minimum(np.maximum.accumulate(places.round() - order), total - len(days)) + order


def _recorded_days(recorded: Mapping[int, datetime.date]) -> np.ndarray:
    """A day for every fraction up to the last recorded; those before the first record take weekdays."""
    first = min(recorded)
    start = np.busday_offset(recorded[first], 1 - first, roll="forward").astype(datetime.date)
    numbers, days = zip(*sorted(({1: start} | dict(recorded)).items()), strict=True)
    return np.interp(np.arange(1, numbers[-1] + 1), numbers, [day.toordinal() for day in days])


def _among(treated: np.ndarray, imaged: np.ndarray) -> np.ndarray:
    """Each CBCT's fraction: its day's last. Those after the last record are of the fractions that come next."""
    latest = (treated <= imaged[:, None]).sum(1) - 1
    later = imaged > treated.max()
    return np.where(later, len(treated) - 1 + later.cumsum(), np.where(np.isin(imaged, treated), latest, latest + 0.5))


def _nearest(fractions: np.ndarray, images: np.ndarray) -> np.ndarray:
    return np.asarray(np.abs(fractions[:, None] - images).argmin(1))
