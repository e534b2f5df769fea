"""Measured 4DCTs: three or more series with one frame of reference and geometry, and distinct percentages."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from dicomnode.dicom.collection import Collection, Waivers, check_same_patient
from dicomnode.dicom.header import Header
from dicomnode.dicom.series import PERCENTAGE, Series
from dicomnode.errors import Refusal

NO_4DCT = (
    "The input has no 4DCT that can be used: three or more CT series of one frame of reference, each with its "
    "percentage in its description or comments."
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
        """By a UID, since names and IDs stay out of logs and model cards."""
        return f"The 4DCT with series {self.series[0].uid}"

    def check(self, collection: Collection) -> None:
        """Refuses unless each phase is here once, and whole."""
        phases = [percent_of(series) for series in self.series]
        if len(set(phases)) < len(phases):
            raise Refusal("It has a phase twice, so two scans cannot be told apart. Give one of them.")
        if len(phases) < 3:
            raise Refusal(f"It has {len(phases)} of the 3 or more phases that a 4DCT has. Export the others.")
        check_same_patient(self.images)
        for series in self.series:
            collection.check_whole(series, [], None, Waivers())
            if series.z.shape != self.series[0].z.shape or abs(series.z - self.series[0].z).max() > 0.1:
                raise Refusal("Its phases do not have the same slices. Export it again.")
        if disputed := collection.conflicts & {image.uid for image in self.images}:
            raise Refusal(f"{len(disputed)} of its images are here twice, with different contents. Give one export.")


def percent_of(series: Series) -> float:
    assert series.phase_percent is not None
    return series.phase_percent


def measured_scans(collection: Collection) -> Iterator[MeasuredScan]:
    """Each set of gated series that may be one 4DCT. `check` says whether it is."""
    groups: dict[tuple[object, ...], list[Series]] = defaultdict(list)
    for series in sorted(collection.cts(), key=lambda series: series.uid):
        if series.phase_percent is not None and not series.is_projection:
            first = series.first
            groups[first.patient_id, first.study, series.frame, *first.detail["size"], *first.detail["spacing"]].append(
                series
            )
    for group in groups.values():
        scans: dict[str, list[Series]] = defaultdict(list)
        # A repeated scan or a second reconstruction shares all that, but seldom the words around the percentage.
        repeated = len({series.phase_percent for series in group}) < len(group)
        for series in sorted(group, key=percent_of):
            scans[PERCENTAGE.sub("", series.first.label) if repeated else ""].append(series)
        yield from (MeasuredScan(tuple(found)) for found in scans.values())
