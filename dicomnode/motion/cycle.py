"""The course of one breath in time: a sinusoid, or the mean of the breaths in a marker's trace."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from dicomnode.errors import Refusal

STEP_S = 0.02
NODES = 200  # of the mean cycle
PERIOD_S = (1.0, 15.0)
COARSEST_STEP_S = 0.5
LONGEST_S, EXCERPT_S = 2 * 3600, 180
FEWEST_BREATHS = 5
LARGEST_LAG_PERCENT = 10.0
CLEAR_DWELL = 0.05  # see _Trace.dwell; a chest marker can show a slight dwell at the wrong end
SAME_STATE, SAME_REACH = 0.05, 0.1  # two cycles that differ by less give the same phases and envelope
IRREGULAR = 0.2  # coefficient of variation
NAME_THE_DIRECTION = (
    "Give it as a CSV with inhale_up in the title of a column that rises on inhaling, or inhale_down if it falls."
)


class State(NamedTuple):
    """How far each has breathed in: 0 at the mean cycle's end-exhale and 1 at its end-inhale."""

    diaphragm: float
    wall: float


@dataclass(frozen=True)
class Cycle:
    """`curve` is the diaphragm's state at even steps of time from end-inhale; the sinusoid needs none.

    `reach` holds the ends of about 95% of breaths.
    """

    curve: tuple[float, ...] = field(default=(), repr=False)
    lag_percent: float = 0.0
    reach: tuple[float, float] = (0.0, 1.0)
    facts: dict[str, Any] = field(default_factory=dict, hash=False)
    notes: tuple[str, ...] = ()
    excerpt: tuple[tuple[float, float], ...] = field(default=(), repr=False)  # of the trace: seconds and states

    @classmethod
    def sinusoid(cls) -> Cycle:
        return cls()

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Cycle:
        """The inverse of `asdict`."""
        sequences: dict[str, Any] = {name: tuple(values[name]) for name in ("curve", "reach", "notes")}
        sequences["excerpt"] = tuple(map(tuple, values["excerpt"]))
        return cls(**values | sequences)

    @classmethod
    def from_trace(
        cls,
        time_s: np.ndarray,
        positions: np.ndarray,
        *,
        unit: str | None = None,
        inhale: np.ndarray | None = None,
        end_inhales_s: np.ndarray | None = None,
    ) -> Cycle:
        """The mean cycle of (n,) or (n, coordinates) positions, where NaN is a sample known to be bad.

        The direction of inhale comes from `inhale`, which has 1 for a coordinate that rises on inhaling, -1 for one
        that falls and 0 for the others; or else from times marked as end-inhale; or else from the shape.
        """
        trace = _Trace(np.asarray(time_s, float), np.column_stack([positions]).astype(float))
        breaths, source, notes = _oriented(trace, inhale, end_inhales_s)
        facts = breaths.facts() | {"amplitude_unit": unit, "inhale_direction_from": source}
        curve = tuple(breaths.curve.tolist())
        return cls(curve, breaths.lag_percent(), breaths.reach, facts, (*notes, *_notes(facts)), breaths.excerpt())

    def state_at(self, phase_percent: float) -> State:
        """The phase is the time since end-inhale, as a share of the cycle."""
        return State(self._diaphragm(phase_percent), self._diaphragm(phase_percent - self.lag_percent))

    def _diaphragm(self, phase_percent: float) -> float:
        phase = phase_percent % 100
        if not self.curve:
            return round(float(np.cos(np.pi * min(phase, 100 - phase) / 100) ** 2), 9)
        nodes = np.linspace(0, 100, len(self.curve), endpoint=False)
        return round(float(np.interp(phase, nodes, self.curve, period=100)), 9)


class _Trace:
    """The good samples at even steps, and the turning points of their main signal. It treats up and down alike."""

    def __init__(self, time_s: np.ndarray, positions: np.ndarray) -> None:
        self.samples = len(time_s)
        time_s, positions = _good_samples(time_s, positions)
        self.samples_left_out = self.samples - len(time_s)
        steps = np.diff(time_s)
        # A long gap is shortened, so that one wild timestamp cannot ask for years of samples.
        clock = np.r_[0, np.minimum(steps, 4 * COARSEST_STEP_S).cumsum()]
        if clock[-1] > LONGEST_S:
            raise Refusal(f"The trace is longer than the limit of {LONGEST_S // 3600} hours. Export a part of it.")
        grid = np.arange(0, clock[-1], STEP_S)
        self.time_s = np.interp(grid, clock, time_s)
        self.gaps_s = np.maximum(steps - np.median(steps), 0)[np.searchsorted(clock[1:-1], grid, "right")]
        self.positions = np.column_stack([np.interp(grid, clock, column) for column in positions.T])

        swing = self.positions - _smoothed(self.positions, 5.0)
        # The principal direction of unit vectors, so that a cough weighs no more than a breath.
        units = swing / np.maximum(np.linalg.norm(swing, axis=1, keepdims=True), 1e-300)
        axis = np.linalg.eigh(units.T @ units)[1][:, -1]
        self.axis = axis * np.sign(axis[np.abs(axis).argmax()])
        self.signal, self.swing = self.positions @ self.axis, swing @ self.axis
        slow = _smoothed(self.swing, 0.15)
        if np.median(np.abs(self.swing - slow)) >= 0.5 * np.median(np.abs(slow)):
            raise _not_breathing("it is mostly noise")
        window = round(PERIOD_S[1] / STEP_S)
        spans = ndimage.maximum_filter1d(slow, window) - ndimage.minimum_filter1d(slow, window)
        self.turns = _turning_points(slow, 0.25 * float(np.median(spans)))
        if len(self.turns) < 2 * FEWEST_BREATHS + 1:
            raise _too_few(max(len(self.turns) - 1, 0) // 2)
        self.period_s = float(np.median(self.turns[2:] - self.turns[:-2])) * STEP_S
        if not PERIOD_S[0] <= self.period_s <= PERIOD_S[1]:
            raise _not_breathing(f"its period is {self.period_s:.2g} s, not {PERIOD_S[0]:g} to {PERIOD_S[1]:g} s")
        self.smooth = _smoothed(self.signal, self.period_s / 100)

    def dwell(self) -> float:
        """How far below the middle of its swing the signal lies on average: 0 for a sine, 1/8 for cos^4.

        It is the median over the breaths, or 0 if they disagree.
        """
        limbs = [self.smooth[a : b + 1] for a, b in zip(self.turns, self.turns[1:], strict=False)]
        lengths = np.diff(self.turns)
        sums = lengths * [0.5 - (limb.mean() - limb.min()) / (np.ptp(limb) or 1) for limb in limbs]
        dwells = (sums[1:] + sums[:-1]) / (lengths[1:] + lengths[:-1])
        middle = float(np.median(dwells))
        return middle if np.mean(dwells * middle > 0) >= 0.75 else 0.0


class _Breaths:
    """The breaths from one end-inhale to the next and their mean, if `sign` times the signal rises on inhaling."""

    def __init__(self, trace: _Trace, sign: int) -> None:
        self.trace, self.sign = trace, sign
        signal, ticks = sign * trace.smooth, np.arange(len(trace.smooth))
        turns = trace.turns[int(sign * trace.swing[trace.turns[0]] < sign * trace.swing[trace.turns[1]]) :]
        # The baseline follows the end-exhales. A running median keeps up with a steady drift and with a step.
        baseline = np.interp(ticks, turns[1::2], ndimage.median_filter(signal[turns[1::2]], 7, mode="nearest"))
        signal = signal - baseline
        peaks = self._peaks(signal, turns[::2])
        nodes = np.linspace(peaks[:-1], peaks[1:], NODES + 1, axis=1)
        rows, periods = np.interp(nodes, ticks, signal), np.diff(peaks) * STEP_S
        self.faults = self._faults(peaks, rows, periods)
        used = self.faults == ""
        if used.sum() < FEWEST_BREATHS:
            raise _too_few(int(used.sum()), len(used))
        self.nodes, self.periods_s, rows = nodes[used], periods[used], rows[used]

        mean = _closed(rows.mean(0))
        low, self.amplitude = mean.min(), float(np.ptp(mean))
        if rows.std(0).mean() > 0.3 * self.amplitude:
            raise _not_breathing("its cycles differ too much in depth and level")
        self.states = (signal - low) / self.amplitude
        self.curve = (np.roll(mean, -mean.argmax()) - low) / self.amplitude
        exhales, inhales = (rows.min(1) - low) / self.amplitude, (rows[:, -1] - low) / self.amplitude
        least, most = float(np.percentile(exhales, 2.5)), float(np.percentile(inhales, 97.5))
        self.reach = (min(0.0, round(least, 3)), max(1.0, round(most, 3)))
        self.depths = (inhales - exhales) / (inhales - exhales).mean()

    def _peaks(self, signal: np.ndarray, near: np.ndarray) -> np.ndarray:
        """The turning points were found on a blunter signal, which moves them towards the slower limb."""
        reach = round(self.trace.period_s / 10 / STEP_S)
        windows = np.clip(near[:, None] + np.arange(-reach, reach + 1), 0, len(signal) - 1)
        return np.unique(windows[np.arange(len(near)), signal[windows].argmax(1)])

    def _faults(self, peaks: np.ndarray, rows: np.ndarray, periods: np.ndarray) -> np.ndarray:
        """Why each breath is left out, or an empty string."""
        trace = self.trace
        depths = np.ptp(rows, axis=1)
        shapes = (rows - rows.min(1, keepdims=True)) / depths[:, None]
        misfit = np.sqrt(np.mean((shapes - np.median(shapes, 0)) ** 2, 1))
        if np.percentile(misfit, 25) > 0.125:  # smoothed noise has 0.15; breathing, even between talk, has less
            raise _not_breathing("its cycles do not resemble each other")
        jolt = np.abs(_smoothed(trace.signal, 0.05) - _smoothed(trace.signal, 0.15))
        jolts = np.maximum.reduceat(jolt, peaks)[:-1] / depths
        faults = {
            "gap": np.maximum.reduceat(trace.gaps_s, peaks)[:-1] > trace.period_s / 10,
            "too_long": periods > 1.8 * np.median(periods),
            "too_short": periods < 0.5 * np.median(periods),
            "too_deep": depths > 2.5 * np.median(depths),
            "odd_shape": (misfit > 0.25) | (jolts > max(0.04, 2.5 * np.percentile(jolts, 25))),
        }
        return np.select(list(faults.values()), list(faults), "")

    def _loop_percent(self) -> float:
        """Two equal sines that are phi apart draw an ellipse whose axes have the ratio tan(phi / 2)."""
        ticks = np.arange(len(self.trace.positions))
        loop = np.array([_closed(np.interp(self.nodes, ticks, column).mean(0)) for column in self.trace.positions.T])
        first = np.fft.rfft(loop)[:, 1]
        major, minor, *_ = *np.linalg.svd([first.real, first.imag], compute_uv=False), 0.0
        return round(float(np.arctan2(minor, major)) * 100 / np.pi, 1)

    def lag_percent(self) -> float:
        return min(self._loop_percent(), LARGEST_LAG_PERCENT)

    def excerpt(self) -> tuple[tuple[float, float], ...]:
        part = slice(0, round(EXCERPT_S / STEP_S), round(0.1 / STEP_S))
        seconds = self.trace.time_s[part] - self.trace.time_s[0]
        return tuple(zip(seconds.round(2).tolist(), self.states[part].round(3).tolist(), strict=True))

    def facts(self) -> dict[str, Any]:
        reasons, counts = np.unique(self.faults[self.faults != ""], return_counts=True)
        return {
            "samples": self.trace.samples,
            "samples_left_out": self.trace.samples_left_out,
            "breaths_used": len(self.depths),
            "breaths_left_out": int(counts.sum()),
            "breaths_left_out_for": dict(zip(reasons.tolist(), counts.tolist(), strict=True)),
            "period_s": round(float(self.periods_s.mean()), 2),
            "period_sd_s": round(float(self.periods_s.std(ddof=1)), 2),
            "amplitude": float(f"{self.amplitude:.4g}"),
            "amplitude_cv": round(float(self.depths.std(ddof=1)), 3),
            "end_exhale_percent": 100 * int(self.curve.argmin()) / NODES,
            "wall_lag_percent": self.lag_percent(),
            "reach": list(self.reach),
            "inhale_direction": ((self.sign * self.trace.axis).round(3) + 0.0).tolist(),
        }


def _oriented(
    trace: _Trace, inhale: np.ndarray | None, end_inhales_s: np.ndarray | None
) -> tuple[_Breaths, str, list[str]]:
    """The breaths the right way up, what said so, and notes."""
    dwell = trace.dwell()
    if inhale is not None and inhale.any():
        source, vote = "column title", float(inhale @ trace.axis)
        if abs(vote) < 0.2:
            raise Refusal("The trace's inhale_up or inhale_down is not on the main motion. Put it on that column only.")
    elif end_inhales_s is not None and len(end_inhales_s) >= FEWEST_BREATHS:
        source, vote = "phase marks", float(np.sign(np.interp(end_inhales_s, trace.time_s, trace.swing)).mean())
        if abs(vote) < 0.5:
            raise Refusal(f"The trace's marks of phase 0 are not at one end of its breaths. {NAME_THE_DIRECTION}")
    elif abs(dwell) >= CLEAR_DWELL:
        note = "The trace does not say which way is inhale. The end at which it rests longer was taken as exhale."
        return _Breaths(trace, 1 if dwell > 0 else -1), "shape", [note]
    else:
        return _either_way(trace), "symmetry", []
    breaths = _Breaths(trace, 1 if vote > 0 else -1)
    doubt = f"By its {source}, the trace rests longer at inhale than at exhale, which is unusual. Check its direction."
    return breaths, source, [doubt] if breaths.sign * dwell <= -CLEAR_DWELL else []


def _either_way(trace: _Trace) -> _Breaths:
    """The breaths of a trace that gives the same cycle upside down."""
    found, refusals = [], []
    for sign in (1, -1):
        try:
            found.append(_Breaths(trace, sign))
        except Refusal as refusal:
            refusals.append(refusal)
    if not found:
        raise refusals[0]
    up, down = found[0], found[-1]
    states, reaches = np.abs(up.curve - down.curve), np.abs(np.subtract(up.reach, down.reach))
    if refusals or states.max() > SAME_STATE or reaches.max() > SAME_REACH:
        raise Refusal(f"The trace's shape does not tell which way is inhale, and it matters. {NAME_THE_DIRECTION}")
    return up


def _notes(facts: dict[str, Any]) -> list[str]:
    used, left_out = facts["breaths_used"], facts["breaths_left_out"]
    period_cv, depth_cv = facts["period_sd_s"] / facts["period_s"], facts["amplitude_cv"]
    notes = []
    if max(period_cv, depth_cv) > IRREGULAR:
        notes.append(f"Breathing is irregular: its period varies by {period_cv:.0%} and its depth by {depth_cv:.0%}.")
    if left_out:
        notes.append(
            f"Left out of the mean cycle and its variability: {left_out} of the trace's {used + left_out} breaths, "
            "for a gap or an unusual length, depth or shape."
        )
    if facts["samples_left_out"] > 0.05 * facts["samples"]:
        notes.append(
            f"{facts['samples_left_out']} of the trace's {facts['samples']} samples are bad and were left out."
        )
    if used < 20:
        notes.append(f"The variability rests on only {used} breaths, and may be too small.")
    if facts["wall_lag_percent"] == LARGEST_LAG_PERCENT:
        notes.append(f"The marker's loop is wide. The wall's lag was capped at {LARGEST_LAG_PERCENT:g}% of a cycle.")
    return notes


def _good_samples(time_s: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    good = np.isfinite(time_s) & (np.abs(positions) < 1e15).all(1)
    kept = np.flatnonzero(good)[_longest_rising(time_s[good])]
    if len(kept) < 4 * FEWEST_BREATHS:
        raise Refusal(f"Only {len(kept)} of the trace's {len(good)} samples are valid and in order. Check the export.")
    step = float(np.median(np.diff(time_s[kept])))
    if step > COARSEST_STEP_S or step * len(kept) < FEWEST_BREATHS * PERIOD_S[0]:
        raise Refusal(
            f"The trace has {len(kept)} good samples, {step:.2g} s apart. It needs {FEWEST_BREATHS} breaths with a "
            f"sample every {COARSEST_STEP_S} s at least. Write its time with all digits and no thousands marks."
        )
    if not np.ptp(np.percentile(positions[kept], [2, 98], axis=0), axis=0).any():
        raise _not_breathing("it is flat")
    kept = kept[~_frozen(positions[kept])]
    kept = kept[~_spikes(positions[kept], step)]
    if len(kept) < 4 * FEWEST_BREATHS:
        raise _not_breathing("it moves only in jumps")
    return time_s[kept], positions[kept]


def _longest_rising(times: np.ndarray) -> list[int]:
    """Indices of the longest strictly rising subsequence, so that a wild timestamp costs only its own sample."""
    ends: list[float] = []
    lasts: list[int] = []
    before = []
    for index, time in enumerate(times.tolist()):
        length = bisect_left(ends, time)
        before.append(lasts[length - 1] if length else -1)
        if ends[length : length + 1] != [time]:
            ends[length : length + 1], lasts[length : length + 1] = [time], [index]
    chain = lasts[-1:]
    while chain and before[chain[-1]] >= 0:
        chain.append(before[chain[-1]])
    return chain[::-1]


def _frozen(positions: np.ndarray) -> np.ndarray:
    """Runs of one value that start or end with a jump: a dropout filled with zeros or with the last reading."""
    moves = np.linalg.norm(np.diff(positions, axis=0), axis=1)
    runs = np.r_[0, np.cumsum(moves > 0)]
    jumps = moves[moves > 0] > 3 * np.percentile(moves[moves > 0], 90)
    return ((np.bincount(runs) >= 3) & (np.r_[False, jumps] | np.r_[jumps, False]))[runs]


def _spikes(positions: np.ndarray, step_s: float) -> np.ndarray:
    size = 2 * int(np.clip(0.25 / step_s, 1, 15)) + 1
    medians = ndimage.median_filter(positions, (size, 1), mode="mirror")
    offsets = np.linalg.norm(positions - medians, axis=1)
    moves = np.linalg.norm(np.diff(medians, axis=0), axis=1)
    return offsets > max(5 * np.percentile(offsets, 75), (size // 2 + 2) * np.percentile(moves, 90))


def _turning_points(signal: np.ndarray, swing: float) -> np.ndarray:
    """Maxima and minima by turns, each at least `swing` from its neighbours."""
    slopes = np.diff(signal) > 0
    turns, sign = [0], 0
    for index in [*np.flatnonzero(slopes[1:] != slopes[:-1]) + 1, len(signal) - 1]:
        change = signal[index] - signal[turns[-1]]
        if sign * change > 0:
            turns[-1] = index
        elif abs(change) > swing:
            turns.append(index)
            sign = np.sign(change)
    return np.array(turns[1:-1], int)


def _smoothed(values: np.ndarray, sigma_s: float) -> np.ndarray:
    return ndimage.gaussian_filter1d(values, sigma_s / STEP_S, axis=0, mode="reflect")


def _closed(cycle: np.ndarray) -> np.ndarray:
    """Without the drift between its first node and its last, and without the last."""
    return (cycle - np.linspace(-0.5, 0.5, len(cycle)) * (cycle[-1] - cycle[0]))[:-1]


def _too_few(usable: int, found: int = 0) -> Refusal:
    return Refusal(
        f"Too few usable breaths in the trace: {usable}{f' of {found}' if found else ''}, where {FEWEST_BREATHS} are "
        "needed. Record a longer stretch of quiet breathing, without gaps."
    )


def _not_breathing(cause: str) -> Refusal:
    return Refusal(f"The trace does not show free breathing: {cause}. Check its columns and the unit of its time.")
