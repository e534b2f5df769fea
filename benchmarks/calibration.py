"""How often the intervals hold the truth, with each anatomy left out of the fitting in turn."""

import datetime
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy import stats

from benchmarks.fit_discrepancy import TRAINING, fit
from benchmarks.known_courses import ANATOMIES, FRESH, HARD, SMOOTH, WEEKLY, Known, registered
from dicomnode.dicom.collection import Collection
from dicomnode.dicom.ct import read_ct
from dicomnode.dicom.header import silence_pydicom
from dicomnode.dicom.inputs import read_inputs
from dicomnode.dicom.rtdose import read_dose
from dicomnode.dicom.rtstruct import read_structures
from dicomnode.dose.accumulation import Accumulation
from dicomnode.dose.course import follow_course
from dicomnode.dose.dvh import Region
from dicomnode.dose.metrics import Metric
from dicomnode.dose.schedule import count_fractions
from dicomnode.dose.variation import Variation
from dicomnode.pipelines.settings import Settings
from dicomnode.registration.discrepancy import Discrepancy
from dicomnode.registration.elastic import field_grid
from dicomnode.registration.images import Reference
from dicomnode.registration.posterior import Posterior

METRICS = ("Dmean", "D95%", "D2%")
KINDS = {"Smooth": SMOOTH, "Non-smooth": HARD, "Fresh": FRESH, "6 of 30 imaged": [WEEKLY]}
FIRST_DAY = datetime.date(2026, 1, 5)  # the independent simulator's fraction n is n days after


def point_rows(known: Known, posteriors: Sequence[Posterior]) -> Iterator[np.ndarray]:
    """For each point: its error, its predicted root mean square error, and its squared Mahalanobis distance."""
    for fraction, posterior in zip(known.fractions, posteriors, strict=True):
        found = registered(known, fraction)
        centres, covariance = posterior.locate(found.points)
        error = found.true - centres
        squared = torch.einsum("pi,pij,pj->p", error, covariance.inverse(), error)
        yield from torch.stack(
            [error.norm(dim=1), covariance.diagonal(dim1=1, dim2=2).sum(1).sqrt(), squared], 1
        ).numpy()


def dose_rows(known: Known, posteriors: Sequence[Posterior], model: Discrepancy) -> Iterator[np.ndarray]:
    """For each ROI: the share that was imaged, and then each metric's true, planned, likely, low and high value."""
    inputs, generator = known.folder / "input", torch.Generator().manual_seed(0)
    paths = [inputs / name for name in ("ct", "rtstruct.dcm", "rtplan.dcm", "rtdose.dcm")]
    collection = Collection(read_inputs(paths, known.folder).require_readable())
    (ct,), (drawn,), (rtplan,) = collection.cts(), collection.structure_sets(), collection.of_kind("RTPLAN")
    plan, reference = read_dose(collection.of_kind("RTDOSE")), Reference.of(read_ct(ct))
    true = read_dose(read_inputs([known.folder / "truth/dose.dcm"], known.folder).require_readable())
    regions = [Region.of(s, plan) for s in read_structures(drawn, ct.z) if s.is_anatomy and s.has_volume]
    regions, (planned,) = [region for region in regions if region.coverage], rtplan.detail["fractions"]
    schedule = count_fractions(planned, [FIRST_DAY + datetime.timedelta(n) for n in known.fractions], planned)
    posteriors = [replace(p, samples=p.samples[: Settings().samples]) for p in posteriors]
    fields = [posterior.field(field_grid(reference)) for posterior in posteriors]
    accumulation = Accumulation(plan, reference.body, schedule, posteriors, fields)
    variation = Variation(accumulation, float(model.shared), generator)
    course = follow_course(accumulation, variation, regions, [3.0] * len(regions))
    for outcome in course.outcomes:
        dvh, ours = outcome.region.dvh(true), outcome.bands["counted"].metric
        values = [
            [dvh.metric(Metric.parse(m)), *map(ours(m).get, ("planned", "likely", "low", "high"))] for m in METRICS
        ]
        yield np.r_[outcome.region.mean_of(course.shares["imaged"]), np.ravel(values)]


def print_points(name: str, rows: Sequence[np.ndarray]) -> None:
    error, spread, squared = np.transpose(rows)
    half, most = ((squared < stats.chi2.ppf(level, 3)).mean() for level in (0.5, 0.95))
    rank = stats.spearmanr(spread, error).statistic
    print(f"| {name} | {half:.1%} | {most:.1%} | {error.mean():.2f} | {spread.mean():.2f} | {rank:.2f} |")


def print_doses(name: str, rows: Sequence[np.ndarray]) -> None:
    true, planned, likely, low, high = np.reshape([row[1:] for row in rows], (-1, len(METRICS), 5)).transpose(2, 0, 1)
    held = ", ".join(f"{share:.0%}" for share in ((low <= true) & (true <= high)).mean(0))
    sizes = (np.abs(planned - true), np.abs(likely - true), (high - low) / 2)
    print(f"| {name} | {len(rows)} | {held} |", *(", ".join(f"{v:.2f}" for v in size.mean(0)) + " |" for size in sizes))


def main() -> None:
    silence_pydicom()
    points, doses = defaultdict(list), defaultdict(list)
    for anatomy in ANATOMIES:
        model = fit([known for known in TRAINING if known.anatomy != anatomy])
        for known in (known for known in [*SMOOTH, *HARD, *FRESH, WEEKLY] if known.anatomy == anatomy):
            found = (registered(known, fraction) for fraction in known.fractions)
            posteriors = [
                each.draws.calibrated(each.likely, model, torch.Generator().manual_seed(k))
                for k, each in enumerate(found)
            ]
            kind = next(name for name, courses in KINDS.items() if known in courses)
            rows = list(point_rows(known, posteriors))
            for name in (kind, f"{kind}: {known.name}"):
                points[name] += rows
            for row in dose_rows(known, posteriors, model):
                for name in (
                    kind,
                    f"{kind}, {'inside' if row[0] > 0.999 else 'partly outside'} the field of view",
                    f"{kind}: {known.name}",
                ):
                    doses[name].append(row)
    print("| Courses | In 50% | In 95% | Mean error (mm) | Mean predicted (mm) | Rank correlation |")
    for name in sorted(points):
        print_points(name, points[name])
    print(f"\n{', '.join(METRICS)}:\n| Courses | ROIs | Held | Plan's error (Gy) | Our error (Gy) | Half-width (Gy) |")
    for name in sorted(doses):
        print_doses(name, doses[name])


if __name__ == "__main__":
    main()
