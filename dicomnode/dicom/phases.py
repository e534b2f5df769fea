"""Measured 4DCTs: three or more series with one frame of reference and geometry, and distinct percentages."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from dicomnode.dicom.collection import Collection, Waivers, check_same_patient
from dicomnode.dicom.header import Header
from dicomnode.dicom.series import NOT_A_PHASE, PERCENTAGE, Gating, Series
from dicomnode.errors import Refusal

LEAST_PHASES = 3
NO_4DCT = (
    "The input has no 4DCT that can be used: three or more CT series of one frame of reference, each with its "
    "percentage in its description or comments. Synthetic ones do not count."
)


@dataclass(frozen=True, eq=False)
class MeasuredScan:
    series: tuple[Series, ...]  # by phase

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

    def check(self, collection: Collection) -> None:
        """Refuses unless each phase is here once, and whole."""
        phases = [gating_of(series) for series in self.series]
        if len(set(phases)) < len(phases):
            raise Refusal("It has a phase twice. Give one scan and one reconstruction, with each phase once.")
        if len(phases) < LEAST_PHASES:
            raise Refusal(
                f"It has {len(phases)} of the {LEAST_PHASES} or more phases that a 4DCT has. Export the others."
            )
        check_same_patient(self.images)
        for series in self.series:
            collection.check_whole(series, [], None, Waivers())
            series.check_pixels()
            if series.z.shape != self.series[0].z.shape or abs(series.z - self.series[0].z).max() > 0.1:
                raise Refusal("Its phases do not have the same slices. Export it again.")
        if disputed := collection.conflicts & {image.uid for image in self.images}:
            raise Refusal(f"{len(disputed)} of its images are here twice, with different contents. Give one export.")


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
    for group in groups.values():
        group.sort(key=lambda series: (gating_of(series).phase_percent, gating_of(series).limb))
        # A repeated scan or a second reconstruction shares all that, but seldom the words around the percentage.
        scans: dict[str, list[Series]] = defaultdict(list)
        for series in group:
            scans[PERCENTAGE.sub("", NOT_A_PHASE.sub("", series.first.label))].append(series)
        several = sum(len(found) >= LEAST_PHASES for found in scans.values()) > 1
        yield from (MeasuredScan(tuple(found)) for found in (scans.values() if several else [group]))
