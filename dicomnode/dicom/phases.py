"""Measured 4DCTs: three or more series with one frame of reference and geometry, and distinct percentages."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dicomnode.dicom.collection import Collection, Waivers, check_same_patient
from dicomnode.dicom.header import Header
from dicomnode.dicom.series import NOT_A_PHASE, PERCENTAGE, Gating, Series
from dicomnode.errors import NotApplicable, Refusal

LEAST_PHASES, AMPLE_PHASES = 3, 6
LONGEST_GAP = 35.0  # percent of the cycle
TENS = re.compile(r"(?<![\d.])\d?0(?![\d.])")
LIMB = re.compile(r"(?<![a-z])(in|ex|insp|exp|(in|ex)(hal|spir|pir)[a-z]*)(?![a-z])", re.IGNORECASE)
CARDIAC = re.compile(r"cardi|coronar|(?<![a-z])(ecg|ekg|cta|corcta)(?![a-z])|diastol|systol", re.IGNORECASE)
NO_4DCT = (
    "The input has no 4DCT that can be used: three or more CT series of one frame of reference, each with its "
    "percentage in its description or comments. Synthetic ones do not count."
)


@dataclass(frozen=True, eq=False)
class MeasuredScan:
    series: tuple[Series, ...]  # by phase
    key: str  # the same however many phases have arrived

    @property
    def frame(self) -> str:
        return self.series[0].frame

    @property
    def subject(self) -> str:
        return f"4DCT of {len(self.series)} phases, from {self.series[0].name}"

    @property
    def images(self) -> list[Header]:
        return [image for series in self.series for image in series.images]

    @property
    def patient(self) -> str:
        """Without a patient ID, the study is all that tells one patient from another."""
        return self.series[0].first.patient_id or self.series[0].first.study

    @property
    def name(self) -> str:
        return f"The 4DCT with series {self.series[0].uid}"

    def check_cycle(self, collection: Collection, waivers: Waivers) -> list[str]:
        """Also refuses phases that leave out a part of the cycle, since the furthest may be missing. Returns notes."""
        try:
            notes = self.check(collection, waivers)
        except Refusal as refusal:
            raise Refusal(f"{self.name} cannot be used. {refusal}", refusal.waiver) from refusal
        gatings = sorted(map(gating_of, self.series), key=lambda gating: gating.phase_percent % 100)
        percents = [gating.phase_percent % 100 for gating in gatings]
        gaps, by_amplitude = np.diff(percents, append=percents[0] + 100), any(gating.limb for gating in gatings)
        if gaps.max() > (LONGEST_GAP if by_amplitude else min(LONGEST_GAP, 1.6 * np.median(gaps))):
            before, after = (gatings[(gaps.argmax() + k) % len(gatings)].name for k in (0, 1))
            fact = f"{self.name} has no phase between {before} and {after}, so its motion may be too small."
            notes += waivers.require(f"phases:{self.key}:{before}:{after}", fact, "Send all phases, or accept it")
        if len(self.series) < AMPLE_PHASES:
            notes.append(f"With only {len(self.series)} phases, the 4DCT may miss the ends of the breath.")
        if by_amplitude:
            notes.append("The 4DCT is sorted by amplitude. The time in each phase is taken to be a sinusoid's.")
        return notes

    def check(self, collection: Collection, waivers: Waivers | None = None) -> list[str]:
        """Refuses unless each phase is here once, and whole. Returns notes."""
        phases = [gating_of(series) for series in self.series]
        if len(set(phases)) < len(phases):
            raise Refusal("It has a phase twice. Give one scan and one reconstruction, with each phase once.")
        if len(phases) < LEAST_PHASES:
            raise Refusal(
                f"It has {len(phases)} of the {LEAST_PHASES} or more phases that a 4DCT has. Export the others."
            )
        notes = check_same_patient(self.images)
        for series in self.series:
            notes += collection.check_whole(series, [], None, waivers or Waivers())
            series.check_pixels()
            if series.z.shape != self.series[0].z.shape or abs(series.z - self.series[0].z).max() > 0.1:
                raise Refusal("Its phases do not have the same slices. Export it again.")
        if waivers:
            collection.check_undisputed(self.images, waivers)
        elif disputed := collection.conflicts & {image.uid for image in self.images}:
            raise Refusal(f"{len(disputed)} of its images are here twice, with different contents. Give one export.")
        return notes


def gating_of(series: Series) -> Gating:
    assert series.gating
    return series.gating


def measured_scans(collection: Collection) -> Iterator[MeasuredScan]:
    """Each set of gated series that may be one 4DCT. `check` says whether it is."""
    groups: dict[tuple[object, ...], list[Series]] = defaultdict(list)
    for series in sorted(collection.cts(), key=lambda series: series.uid):
        if series.gating and not series.is_projection:
            first = series.first
            key = first.patient_id, first.study, series.frame, *first.detail["size"], *first.detail["spacing"]
            groups[key].append(series)
    for key, group in groups.items():
        group.sort(key=lambda series: (gating_of(series).phase_percent, gating_of(series).limb))
        # A repeated scan or a second reconstruction shares all that, but seldom the words around the percentage.
        scans: dict[str, list[Series]] = defaultdict(list)
        for series in group:
            scans[LIMB.sub("", PERCENTAGE.sub("", NOT_A_PHASE.sub("", series.first.label))).strip()].append(series)
        several = sum(len(found) >= LEAST_PHASES for found in scans.values()) > 1
        for words, found in (scans if several else {"": group}).items():
            yield MeasuredScan(tuple(found), hashlib.sha256(str([*key[1:], words]).encode()).hexdigest()[:16])


def breathing_scans(collection: Collection) -> list[MeasuredScan]:
    """Those with enough phases to be a 4DCT, and not gated by the heart."""
    found = (scan for scan in measured_scans(collection) if len(set(map(gating_of, scan.series))) >= LEAST_PHASES)
    return [scan for scan in found if not CARDIAC.search(scan.series[0].first.label)]


def check_not_a_phase(collection: Collection, ct: Series) -> None:
    """Refuses one of several gated series, also where they are only numbered, like CT_0 to CT_90."""
    beside = [other for other in collection.cts() if other.frame == ct.frame]
    if ct.gating and (count := len({other.phase_percent for other in beside} - {None})) > 1:
        raise NotApplicable(
            f"{ct.name} is one of {count} phases of a gated scan, so none is synthesised. Give the whole 4DCT, or one "
            "phase alone."
        )
    stem = TENS.sub("", ct.first.label)
    numbered = {s.first.label for s in beside if TENS.search(s.first.label) and TENS.sub("", s.first.label) == stem}
    if ct.first.label in numbered and len(numbered) >= AMPLE_PHASES:
        raise NotApplicable(
            f"{ct.name} seems to be one of {len(numbered)} phases of a 4DCT, so none is synthesised. To have them "
            "followed, export each with its percentage in its description, like 'T=30%'."
        )


def scans_in_frame(collection: Collection, series: Series) -> list[MeasuredScan]:
    return [scan for scan in breathing_scans(collection) if scan.frame == series.frame]
