"""A breathing trace as a table: which of its columns are the time and the marker's position."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from dicomnode.errors import Refusal
from dicomnode.motion.cycle import Cycle
from dicomnode.pipelines.typed import number, numbers, rows_of, separator_of

MOST_COLUMNS = 100
CLOCK = re.compile(r"(?<![\d:])(?:\d{1,2}:)?(\d{1,2}):(\d\d(?:[.,]\d+)?)(?![\d:])")
SECONDS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["ms", "msec", "millis", "millisecond", "milliseconds"], 0.001),
    **dict.fromkeys(["min", "minutes"], 60.0),
}
LENGTHS = {"mm", "cm", "m"}
TIMES = {"time", "timestamp", "datetime", "t", "elapsed", "clock", "zeit", "temps", "tiempo", "tempo", "tijd", "tid"}
AXES = {
    "x",
    "y",
    "z",
    "ap",
    "si",
    "lr",
    "rl",
    "lat",
    "lng",
    "long",
    "vrt",
    "vert",
    "lateral",
    "longitudinal",
    "vertical",
}
SIGNALS = {"amplitude", "amp", "position", "pos", "displacement", "signal", "resp", "respiration", "breathing"}
EXTRAS = {"frame", "index", "phase", "flag", "valid", "validflag", "mark", "ttlin", "ttlout", "velocity", "flow"}
ADD_TITLES = "Title the columns time_s (or time_ms) and amplitude, or x, y and z."


@dataclass(eq=False)
class Column:
    place: int
    title: str
    cells: list[str]

    @cached_property
    def words(self) -> set[str]:
        return set(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.title).lower()))

    @cached_property
    def is_clock(self) -> bool:
        return sum(bool(CLOCK.search(cell)) for cell in self.cells[:100]) > len(self.cells[:100]) / 2

    @cached_property
    def values(self) -> np.ndarray:
        if not self.is_clock:
            return numbers(self.cells)
        seconds = np.array([60 * int(m[1]) + number(m[2]) if m else np.nan for m in map(CLOCK.search, self.cells)])
        # Minutes and seconds alone: that passes noon and midnight, and reads a spreadsheet's mm:ss.0.
        seconds[np.isfinite(seconds)] = np.unwrap(seconds[np.isfinite(seconds)], period=3600)
        return seconds

    @cached_property
    def changes(self) -> np.ndarray:
        steps = np.diff(self.values[np.isfinite(self.values)])
        return steps[steps != 0]

    @property
    def rises(self) -> bool:
        """As a time, a counter or a phase does."""
        return len(self.changes) > 0 and bool(np.mean(self.changes > 0) > 0.85)

    @property
    def is_wave(self) -> bool:
        return not self.rises and len(np.unique(self.values[np.isfinite(self.values)])) > 4

    @property
    def inhale(self) -> int:
        return ("up" in self.words) - ("down" in self.words) if "inhale" in self.words else 0


def split_rows(lines: list[str]) -> dict[int, list[str]]:
    """The rows that are not empty, by line number. The separator is the first that gives rows of numbers."""
    separator = separator_of(lines, "\t;,| ", lambda rows: sum(_numbers_in(row) >= 2 for row in rows) >= 10)
    rows = dict(rows_of(lines, separator, "the trace")) if separator else {}
    if sum(_numbers_in(row) >= 2 for row in islice(rows.values(), 1000)) < 10:
        raise Refusal(
            "The trace has too few rows with a time and a position. Save it as a .vxp, or as a CSV with both as plain "
            "numbers, without units."
        )
    return rows


def csv_cycle(lines: list[str]) -> Cycle:
    columns = _columns(split_rows(lines))
    for column in columns:
        _check_notation(column)
    time = _time_column(columns)
    signals = _signal_columns([column for column in columns if column is not time])
    units = {unit for column in signals for unit in column.words & LENGTHS}
    if len(units) > 1:
        raise Refusal(f"The trace's {_named(signals)} differ in their unit. Give them all in mm.")
    positions = np.column_stack([column.values for column in signals])
    positions[_flagged(columns)] = np.nan
    inhale = np.array([column.inhale for column in signals])
    cycle = Cycle.from_trace(_seconds(time), positions, unit=min(units, default=None), inhale=inhale)
    used = {"format": "csv", "time_column": time.place, "position_columns": [column.place for column in signals]}
    assumed = len(signals) > 1 and not signals[0].title
    notes = [f"The trace's {_named(signals)} have no titles and were taken as one marker's x, y and z."] * assumed
    if empty := [column for column in columns if column.words & AXES and not np.isfinite(column.values).any()]:
        notes.append(f"The trace has no numbers in {_named(empty)}. Check that the breathing is in the others.")
    return replace(cycle, facts=cycle.facts | used, notes=(*notes, *cycle.notes))


def _numbers_in(row: list[str]) -> int:
    return sum(bool(np.isfinite(number(cell)) or CLOCK.search(cell)) for cell in row[:MOST_COLUMNS])


def _columns(rows: dict[int, list[str]]) -> list[Column]:
    """The header is the last row of words above the numbers. It may have a row of units below it."""
    head = list(islice(rows.items(), 1000))
    counts = [_numbers_in(row) for _, row in head]
    first = next((k for k in range(len(head)) if min(counts[k : k + 3]) >= 2), 0)
    wordy = [k for k in range(first) if not counts[k] and len(set(head[k][1]) - {""}) >= 2]
    titles = head[wordy[-1]][1] if wordy else []
    if len(wordy) > 1 and any(title.strip("()[]").lower() in SECONDS for title in titles):
        above = head[wordy[-2]][1]
        titles = [" ".join(above[k : k + 1] + titles[k : k + 1]) for k in range(max(len(above), len(titles)))]
    body = dict(islice(rows.items(), wordy[-1] + 1 if wordy else first, None))
    width = int(np.median([len(row) for row in body.values()]))
    if width > MOST_COLUMNS:
        raise Refusal(f"The trace has more than {MOST_COLUMNS} columns. Give one sample a row.")
    longer = [line for line, row in body.items() if any(row[len(titles) or width :])]
    if len(longer) > 0.01 * len(body):
        raise Refusal(
            f"Line {longer[0]} of the trace has more values than columns. Title every column, and with decimal "
            "commas, separate by ';'."
        )
    for line in longer:
        body[line] = []  # two rows that ran together
    return [
        Column(k + 1, "".join(titles[k : k + 1]), [row[k] if k < len(row) else "" for row in body.values()])
        for k in range(width)
    ]


def _check_notation(column: Column) -> None:
    """A stray cell is a bad sample, but many are a notation, and leaving those out would bias the cycle."""
    if column.words & (SIGNALS | AXES) or column.inhale or column.words & SECONDS.keys():
        odd = sum(bool(re.search(r"\d", column.cells[k])) for k in np.flatnonzero(np.isnan(column.values)))
        if odd > 0.05 * len(column.cells) and not column.words & EXTRAS:
            raise Refusal(
                f"Column {column.place} of the trace has {odd} cells that are not plain numbers. Write them as -1.5, "
                "without units or brackets."
            )


def _time_column(columns: list[Column]) -> Column:
    rising = [column for column in columns if column.rises and not column.words & EXTRAS]
    found = [column for column in rising if column.words & TIMES or column.words & SECONDS.keys() or column.is_clock]
    # Without a title, a counter goes up by 1 and a phase keeps coming back.
    found = found or [c for c in rising if np.median(c.changes) != 1 and _runs_on(c)]
    if not found:
        raise Refusal(f"The trace has no column of rising times. {ADD_TITLES}")
    steps = [_middle_half_s(_seconds(column)) for column in found]
    if max(steps) > 1.02 * min(steps):
        raise Refusal(f"The trace's time could be any of {_named(found)}. Keep one, titled time_s or time_ms.")
    return max(found, key=lambda column: len(column.changes))


def _runs_on(column: Column) -> bool:
    return bool(
        np.ptp(column.values[np.isfinite(column.values)]) > 0.5 * np.median(column.changes) * len(column.changes)
    )


def _middle_half_s(seconds: np.ndarray) -> float:
    return float(np.ptp(np.nanpercentile(seconds, [25, 75])))


def _seconds(time: Column) -> np.ndarray:
    if time.is_clock:
        return time.values
    stated = {SECONDS[word] for word in time.words & SECONDS.keys()}
    # Samples a second or more apart cannot show breathing, so such steps are milliseconds.
    return time.values * (stated.pop() if len(stated) == 1 else 0.001 if np.median(time.changes) >= 1 else 1.0)


def _signal_columns(columns: list[Column]) -> list[Column]:
    columns = [column for column in columns if not column.words & EXTRAS and np.isfinite(column.values).any()]
    axes = [column for column in columns if column.words & AXES]
    directed = [column for column in columns if column.inhale]
    named = [column for column in columns if column.words & SIGNALS]
    if axes and all(column in axes for column in directed) and (len(axes) > 1 or not named):
        if len(axes) > 3 or len({min(column.words & AXES) for column in axes}) < len(axes):
            raise Refusal(f"The trace's {_named(axes)} hold more than one marker's position. Keep one marker.")
        return axes
    found = directed or named or [column for column in columns if column.is_wave]
    if len(found) == 1 or (len(found) == 3 and not any(column.title for column in found)):
        return found
    if found:
        raise Refusal(f"The trace's breathing could be in any of {_named(found)}. Keep one, or title them x, y and z.")
    raise Refusal(f"The trace has no column of numbers that rise and fall. {ADD_TITLES}")


def _flagged(columns: list[Column]) -> np.ndarray:
    """A negative flag is invalid, as in a .vxp. A column `valid` without negatives is true or false."""
    bad = np.zeros(len(columns[0].cells), bool)
    for column in columns:
        if column.words & {"valid", "validflag", "flag"}:
            bad |= column.values < 0
            if "valid" in column.words and "flag" not in column.words and not (column.values < 0).any():
                bad |= (column.values == 0) | np.array([cell.lower() in ("false", "no") for cell in column.cells])
    return bad


def _named(columns: list[Column]) -> str:
    return "columns " + ", ".join(str(column.place) for column in columns)
