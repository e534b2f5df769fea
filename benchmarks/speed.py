"""Each piece of work beside its peers, on the same data in the same run: time, error and peak memory."""

import argparse
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import adding, growth, plastimatch, receiving
from benchmarks.accuracy import through_field
from benchmarks.running import Cost, dicomnode, elastix, module, scratch_folder
from dicomnode.dicom.header import silence_pydicom
from tests import scoring
from tests.real_data import simulated_course, unpacked
from tests.scoring import mean_distance, table

CPU, MOST_GB = ("--device", "cpu"), 4


class Side(NamedTuple):
    cost: Cost
    error_mm: float | None = None

    @property
    def seconds(self) -> float:
        return self.cost.computing or self.cost.seconds


class Row(NamedTuple):
    work: str
    ours: Side
    peer: str
    theirs: Side
    target: float


def cbct(scratch: Path) -> Iterator[Row]:
    course = simulated_course()
    name, _, to_cbct = list(scoring.couch_matches(course))[1]
    ct, fraction, points = course / "input/ct", course / "input" / name, course / "truth/points.csv"
    true, field = table(course / f"truth/{name}.csv"), scratch / "peer.mha"

    def peer(cost: Cost) -> Side:
        return Side(cost, mean_distance(scoring.moved(to_cbct, through_field(field, table(points))), true))

    cost = module("benchmarks.works", "register", "elastic", ct, fraction, points, scratch / "found.npy")
    mode = Side(cost, mean_distance(np.load(scratch / "found.npy"), true))
    np.savetxt(scratch / "match.txt", to_cbct)
    theirs = peer(elastix(ct, fraction / "cbct", field, "--to-cbct", scratch / "match.txt"))
    yield Row("CT to CBCT, the mode", mode, "elastix", theirs, 0.5)
    yield Row(
        "CT to CBCT, the mode",
        mode,
        "plastimatch",
        peer(plastimatch.register(ct, fraction / "cbct", to_cbct, field)),
        0.5,
    )
    inputs = ct, *course.glob("input/*.dcm"), fraction
    command = dicomnode("accumulate", *inputs, *CPU, "--out", scratch / "delivered")
    whole = replace(command, computing=module("benchmarks.works", "accumulate", scratch / "again", *inputs).computing)
    yield Row("A whole fraction", Side(whole), "elastix, one registration", Side(theirs.cost), 4)


def popi(scratch: Path) -> Iterator[Row]:
    data, field = unpacked("popi"), scratch / "peer.mha"
    inhale, exhale = (data / f"landmarks/{phase}.csv" for phase in (10, 60))
    cost = module("benchmarks.works", "register", "tv", data / "10", data / "60", inhale, scratch / "found.npy")
    ours = Side(cost, mean_distance(np.load(scratch / "found.npy"), table(exhale)))
    cost = elastix(data / "10", data / "60", field, "--grid-mm", 15, "--metric", "AdvancedNormalizedCorrelation")
    theirs = Side(cost, mean_distance(through_field(field, table(inhale)), table(exhale)))
    yield Row("POPI by total variation", ours, "elastix", theirs, 0.5)


def phases(scratch: Path) -> Iterator[Row]:
    ours = dicomnode("synthesize", unpacked("lung"), *CPU, "--out", scratch / "4dct")
    theirs = plastimatch.warp_ten_times(unpacked("lung") / "ct", scratch)
    yield Row("A 4DCT, DICOM to DICOM", Side(ours), "plastimatch, ten warps", Side(theirs), 1)


def dvhs(scratch: Path) -> Iterator[Row]:
    files = [simulated_course() / "input" / name for name in ("rtstruct.dcm", "rtdose.dcm")]
    command = dicomnode("dvh", *files, *CPU)
    ours = replace(command, computing=module("benchmarks.works", "dvh", *files).computing)
    yield Row("DVHs of 28 ROIs", Side(ours), "dicompyler-core", Side(module("benchmarks.dicompyler", *files)), 0.2)


def receive(scratch: Path) -> Iterator[Row]:
    files = sorted((simulated_course() / "input/ct").iterdir())
    ours, theirs = (Side(into(files, scratch)) for into in (receiving.into_the_node, receiving.into_orthanc))
    yield Row(f"Receiving {len(files)} slices", ours, "Orthanc", theirs, 1)


def course(scratch: Path) -> Iterator[Row]:
    with scratch_folder() as other:
        yield Row(
            "Adding the 35th fraction",
            Side(adding.last_of(35, scratch)),
            "our first of 35",
            Side(adding.job(1, other)),
            1.5,
        )


WORKS: dict[str, Callable[[Path], Iterator[Row]]] = {
    work.__name__: work for work in (cbct, popi, phases, dvhs, receive, course)
}


def described(runs: Sequence[Side]) -> str:
    """The median time, with that of the whole process where only a part counts; the peak memory; and the error."""
    seconds, whole = (
        statistics.median(times) for times in zip(*((s.seconds, s.cost.seconds) for s in runs), strict=True)
    )
    gigabytes, errors = max(side.cost.gigabytes for side in runs), [side.error_mm for side in runs]
    parts = [f"{seconds:.1f} s" + (f" ({whole:.1f})" if runs[0].cost.computing else "")]
    parts += [] if np.isnan(gigabytes) else [f"{gigabytes:.1f} GB"]
    return ", ".join(parts + ([] if None in errors else [f"{statistics.median(errors):.2f} mm"]))


def print_row(runs: Sequence[Row]) -> None:
    ours, theirs = [row.ours for row in runs], [row.theirs for row in runs]
    ratio = statistics.median(side.seconds for side in ours) / statistics.median(side.seconds for side in theirs)
    each, first = [row.ours.seconds / row.theirs.seconds for row in runs], runs[0]
    is_as_right = all(row.ours.error_mm is None or row.ours.error_mm <= row.theirs.error_mm for row in runs)
    is_met = ratio <= first.target and is_as_right and max(side.cost.gigabytes for side in ours) < MOST_GB
    verdict = f"{first.target:g}, {'met' if is_met else 'missed'}"
    cells = (
        first.work,
        described(ours),
        first.peer,
        described(theirs),
        f"{ratio:.2f} ({min(each):.2f} to {max(each):.2f})",
    )
    print("|", " | ".join([*cells, verdict]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["growth", *WORKS], default=["growth", *WORKS])
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    silence_pydicom()
    print(f"On {len(os.sched_getaffinity(0))} cores, the median of {arguments.runs} runs:\n")
    if "growth" in arguments.only:  # first, since it leaves the 35 fractions' registrations
        growth.main()
    print("\n| Work | Ours | Peer | Peer's | Ratio (range) | Target |\n" + "| --- " * 6 + "|")
    for work in (WORKS[name] for name in WORKS if name in arguments.only):
        runs = []
        for _ in range(arguments.runs):
            with scratch_folder() as scratch:
                runs.append([*work(scratch)])
        for row in zip(*runs, strict=True):
            print_row(row)


if __name__ == "__main__":
    main()
