"""A CT series as its headers describe it: what kind of scan it is, and whether it is whole."""

from __future__ import annotations

import datetime
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dicomnode.dicom import limits
from dicomnode.dicom.details import is_slice
from dicomnode.dicom.header import Header
from dicomnode.errors import Refusal

CBCT_MODELS = re.compile(r"patient verification|cone.?beam|- PVA|XVI|CBCT", re.IGNORECASE)
EXTREME = re.compile(r"(?<![a-z])(t?mip|(max|min)[ _-]?ip)(?![a-z])", re.IGNORECASE)
AVERAGE = re.compile(r"(?<![a-z])((ave|avg|average|mean)(ip)?|av?ip|untag(ged)?)(?![a-z])", re.IGNORECASE)
BREATH_HOLD = re.compile(
    r"(?<![a-z])(v?d[ie]bh|e?[ie]bh|bh|(?-i:DI)(?! [A-Z]{4})|breath.?hold|apn[oe]+a|insp(iration|iratory)?)(?![a-z])",
    re.IGNORECASE,
)
DENIED = re.compile(r"(?<![a-z])(non?|not|without)[ _-]?(?=[a-z]*bh|breath)[a-z]+(.?hold)?", re.IGNORECASE)
PERCENTAGE = re.compile(r"(?<![\d.])(\d{1,3}(?:[.,]\d+)?)\s*%\s*(in(?![a-z])|ex(?![a-z]))?", re.IGNORECASE)
PHASE_RANGE = re.compile(r"(?<![\w.])[1-9]?0%?-(100|[1-9]0)%")
AVERAGED = re.compile(r"(?<![\d.-])([1-9]?[05])%? ?- ?(100|[1-9]?[05])(?![\d.-])")
# Iterative reconstruction and dose reduction are given in percent too, and so is GE's range around a phase.
NOT_A_PHASE = re.compile(
    r"(asir(-?v)?|(?<![a-z])ss|dose|admire|aidr)\W*\d+\s*%|\d+\s*%\s*(asir|dose)|\bPR=.*", re.IGNORECASE
)


class Gating(NamedTuple):
    """What a gated series' description says.

    Siemens sorts by amplitude: "30% Ex" is 30% of the way up from exhale, breathing out.
    """

    percent: float
    limb: str  # "In", "Ex", or "" where the percentage is of the cycle's time

    @property
    def name(self) -> str:
        return f"{self.percent:g}% {self.limb}".strip()

    @property
    def phase_percent(self) -> float:
        """Of a sinusoidal cycle, with end-inhale at 0% and end-exhale at 50%."""
        if not self.limb:
            return self.percent
        phase = float(np.degrees(np.arccos(np.sqrt(self.percent / 100))) / 1.8)
        return phase if self.limb == "Ex" else 100 - phase


@dataclass(frozen=True, eq=False)
class Series:
    """Each frame of a multi-frame object is an image here, with that object's UID and a `frame_number` in detail."""

    images: tuple[Header, ...]  # by ascending z; localizers and images without a position are left out
    left_out: tuple[Header, ...]
    is_cbct: bool

    @classmethod
    def of(cls, headers: Sequence[Header], cbct_sources: Sequence[str] = ()) -> Series | None:
        """None if no image is a slice. `cbct_sources` are station names, model names and calling AE titles."""
        frames = [frame for header in headers for frame in _frames(header)]
        slices = [header for header in frames if is_slice(header.detail)]
        if not slices:
            return None
        axial = [header for header in slices if np.abs(header.detail["orientation"][2::3]).max() < 0.9]
        slices = axial if len(axial) > 0.75 * len(slices) else slices  # without a few coronal or sagittal key images
        used = set(map(id, slices))
        slices.sort(key=lambda header: (header.detail["position"][2], header.uid))
        first = slices[0]
        is_cbct = bool(
            CBCT_MODELS.search(first.model)
            or re.search(r"(?<![a-z])(kv)?cbct", first.label, re.IGNORECASE)
            or {first.station, first.model, first.calling_ae} & set(cbct_sources)
        )
        return cls(tuple(slices), tuple(h for h in frames if id(h) not in used), is_cbct)

    @property
    def first(self) -> Header:
        return self.images[0]

    @property
    def uid(self) -> str:
        return self.first.series

    @property
    def frame(self) -> str:
        return self.first.frame

    @property
    def name(self) -> str:
        day = f" of {self.day}" if self.is_cbct and self.day else ""
        return f"{'CBCT' if self.is_cbct else 'CT'} '{self.first.label or self.uid}'{day}"

    @cached_property
    def uids(self) -> frozenset[str]:
        return frozenset(header.uid for header in (*self.images, *self.left_out))

    @cached_property
    def z(self) -> np.ndarray:
        return np.array([header.detail["position"][2] for header in self.images])

    @cached_property
    def when(self) -> str:
        return min((header.when for header in self.images if header.when), default="")

    @property
    def day(self) -> datetime.date | None:
        return day_of(self.when)

    @property
    def is_projection(self) -> bool:
        """An average, MIP or MinIP over the breathing cycle."""
        named = self.is_extreme or AVERAGE.search(f"{self.first.label} {self.first.detail['type']}")
        return bool(named or PHASE_RANGE.search(NOT_A_PHASE.sub("", self.first.label)))

    @property
    def averaged(self) -> np.ndarray:
        """For a projection: which whole percentages of the cycle it is over. All, unless it names a few phases."""
        found = AVERAGED.search(NOT_A_PHASE.sub("", self.first.label)) if self.is_projection else None
        start, length = (int(found[1]), (int(found[2]) - int(found[1])) % 100) if found else (0, 0)
        return np.sort(np.arange(start, start + length + 1) % 100) if 0 < length < 75 else np.arange(100)

    @property
    def is_extreme(self) -> bool:
        """A MIP or a MinIP."""
        return bool(EXTREME.search(f"{self.first.label} {self.first.detail['type']}"))

    @property
    def is_breath_hold(self) -> bool:
        return bool(BREATH_HOLD.search(DENIED.sub("", f"{self.first.label} {self.first.detail['comments']}")))

    @property
    def gating(self) -> Gating | None:
        for words in (self.first.label, self.first.detail["comments"]):
            found = PERCENTAGE.findall(NOT_A_PHASE.sub("", words))
            if len(found) == 1 and (value := float(found[0][0].replace(",", "."))) <= 100:
                return Gating(value, found[0][1].title())
        return None

    @property
    def phase_percent(self) -> float | None:
        return self.gating.phase_percent if self.gating else None

    @property
    def is_lossy(self) -> bool:
        return any(header.detail.get("lossy") for header in self.images)

    @property
    def notes(self) -> list[str]:
        """For a result that rests on its pixels."""
        lossy = f"{self.name} went through lossy compression, so its HU may not be the scanner's."
        return [lossy] if self.is_lossy else []

    def check_pixels(self) -> None:
        """Refuses a series whose headers show that it cannot be read into HU."""
        for header in self.images:
            if header.unusable:
                raise Refusal(f"{self.name} {header.unusable}")
        limits.IMAGE.check(len(self.images) * math.prod(self.first.detail["size"]), self.name)

    def check_geometry(self, lacks_listed: bool = False, vouched_for: bool = False) -> None:
        """Refuses a series that is not one whole stack of axial slices.

        Uneven spacing is no gap where another object `vouched_for` exactly these slices; any widening
        is one where the series `lacks_listed` slices.
        """
        if len(self.images) < 2:
            raise Refusal(f"{self.name} has one slice only. Send the whole series.")
        if not self.frame or any(header.frame != self.frame for header in self.images):
            raise Refusal(f"{self.name} does not have one frame of reference. Export it again.")
        require_axial(self.first.detail["orientation"], self.name)
        if len(self.uids) < (parts := self.first.detail.get("parts", 1)):
            raise Refusal(f"{self.name} is split over {parts} objects, and has {len(self.uids)}. Resend the series.")
        for key, tolerance in (("size", 0), ("spacing", 1e-4), ("orientation", 1e-4), ("position", 0.1)):
            values = np.array([header.detail[key] for header in self.images])
            if np.ptp(values[:, :2] if key == "position" else values, axis=0).max() > tolerance:
                raise Refusal(
                    f"The slices of {self.name} differ in their in-plane {key}: it is tilted or sheared, or mixes "
                    "two reconstructions. Export one plain axial stack."
                )
        steps = np.diff(self.z)
        if steps.min() < 0.01:
            raise Refusal(
                f"{self.name} has several images at z = {self.z[steps.argmin()]:.1f} mm, so it is more than "
                "one volume. Export each phase or acquisition as its own series."
            )
        z, numbers = self._with_those_left_out()
        if not vouched_for:
            gap = self._first_gap(z, numbers, lacks_listed)
        else:  # a list vouches for images, and not for their positions
            hole = len(self.left_out) > 1 and np.diff(z).max() > 2.5 * np.median(steps)
            gap = int(np.diff(z).argmax()) if hole else None
        if gap is not None:
            unplaced = f" {len(self.left_out)} of its images are localizers or have no position." * bool(self.left_out)
            raise Refusal(
                f"{self.name} has a gap: at least one slice is missing between z = {z[gap]:.1f} and "
                f"{z[gap + 1]:.1f} mm.{unplaced} Resend the series."
            )

    def _with_those_left_out(self) -> tuple[np.ndarray, list[str]]:
        """Heights and instance numbers, with each image that alone was left out from between two others."""
        numbers = [header.detail["number"] for header in self.images]
        left_out = {header.detail["number"] for header in self.left_out}
        if not left_out or not all(number.isdecimal() for number in numbers):
            return self.z, numbers
        own = np.array([int(number) for number in numbers])
        middles = (own[1:] + own[:-1]) // 2
        at = np.flatnonzero((np.abs(np.diff(own)) == 2) & np.isin(middles.astype(str), list(left_out)))
        at = at[np.diff(self.z)[at] > 1.5 * np.diff(self.z).min()]
        heights = np.insert(self.z, at + 1, (self.z[at] + self.z[at + 1]) / 2)
        return heights, [str(number) for number in np.insert(own, at + 1, middles[at])]

    @staticmethod
    def _first_gap(z: np.ndarray, numbers: Sequence[str], lacks_listed: bool) -> int | None:
        steps = np.diff(z)
        wide = np.flatnonzero(steps > 1.25 * steps.min())
        if not len(wide):
            return None
        multiples = steps / steps.min()
        on_lattice = np.abs(multiples - multiples.round()).max() < 0.05
        if on_lattice and all(number.isdecimal() for number in numbers):
            per_step = np.abs(np.diff([int(number) for number in numbers])) / multiples.round()
            if per_step.min() == per_step.max() > 0:  # the numbering skips just where the positions do
                return int(wide[0])
        if on_lattice and lacks_listed:
            return int(wide[0])
        # A protocol changes its spacing for a run of slices. One or two wide steps among narrow ones are a loss.
        for length in (1, 2):
            for start in wide[wide <= len(steps) - length]:
                beside = np.r_[steps[max(start - 1, 0) : start], steps[start + length : start + length + 1]]
                isolated = len(beside) == 2 or (length == 1 and len(beside) == 1)
                if isolated and steps[start : start + length].min() > 1.25 * beside.max():
                    return int(start)
        commonest = Counter(steps.round(1)).most_common(1)[0][0]
        return int(steps.argmax()) if steps.max() > max(4 * commonest, 12) else None


def day_of(when: str) -> datetime.date | None:
    try:
        return datetime.date.fromisoformat(when[:8])
    except ValueError:
        return None


def require_axial(orientation: Sequence[float], name: str) -> None:
    """Rows and columns must run along the patient's x and y, in either order and direction."""
    cosines = np.abs(np.reshape(orientation, (2, 3)))
    if min(np.abs(cosines - np.eye(3)[order]).max() for order in ([0, 1], [1, 0])) > 5e-4:
        raise Refusal(
            f"{name} is tilted, oblique or not axial (orientation {np.round(orientation, 4).tolist()}). "
            "Only axial images are supported: reformat it and export it again."
        )


def _frames(header: Header) -> list[Header]:
    shared = {key: value for key, value in header.detail.items() if key != "frames"}
    frames = enumerate(header.detail.get("frames", ()), 1)
    return [replace(header, detail=shared | own | {"frame_number": number}) for number, own in frames] or [header]
