"""Time and memory of whole commands, each beside a peer in the same run."""

import os
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from benchmarks.running import Cost, dicomnode, elastix, timed
from tests import scoring
from tests.real_data import program, simulated_course, unpacked


def row(work: str, ours: Cost, peer: str, theirs: Cost) -> None:
    costs = (f"{cost.seconds:.0f} s, {cost.gigabytes:.1f} GB" for cost in (ours, theirs))
    ratios = f"{ours.seconds / theirs.seconds:.1f} | {ours.gigabytes / theirs.gigabytes:.1f}"
    print(f"| {work} | {next(costs)} | {peer} | {next(costs)} | {ratios} |", flush=True)


def synthesis(scratch: Path) -> None:
    lung = unpacked("lung")
    ours = dicomnode("synthesize", lung, "--device", "cpu", "--out", scratch / "4dct")
    ct = scoring.ct_image(lung / "ct")
    field = sitk.GetImageFromArray(np.full((*ct.GetSize()[::-1], 3), 1.3, np.float32), isVector=True)
    field.CopyInformation(ct)
    sitk.WriteImage(field, scratch / "field.mha")
    warp = program("plastimatch"), "warp", "--input", lung / "ct", "--xf", scratch / "field.mha", "--output-dicom"
    costs = [timed(*warp, scratch / f"warped_{phase}") for phase in range(10)]
    theirs = Cost(sum(cost.seconds for cost in costs), max(cost.gigabytes for cost in costs))
    row("`synthesize`, lung CT", ours, "plastimatch: warp by a given field and write, ten times", theirs)


def fraction(scratch: Path) -> None:
    course = simulated_course() / "input"
    name, _, to_cbct = list(scoring.couch_matches(course.parent))[1]
    inputs = course / "ct", *course.glob("*.dcm"), course / name
    ours = dicomnode("accumulate", *inputs, "--device", "cpu", "--out", scratch / "delivered")
    np.savetxt(scratch / "match.txt", to_cbct)
    theirs = elastix(course / "ct", course / name / "cbct", scratch / "elastix.mha", "--to-cbct", scratch / "match.txt")
    row("`accumulate`, one CBCT", ours, "elastix: the registration alone", theirs)


def main() -> None:
    print(f"On {len(os.sched_getaffinity(0))} cores:\n")
    print("| Work | dicomnode | Peer | Peer's | Time ratio | Memory ratio |\n" + "| --- " * 6 + "|")
    with tempfile.TemporaryDirectory() as name:
        synthesis(Path(name))
        fraction(Path(name))
        demo = dicomnode("demo", "--device", "cpu", "--out", Path(name, "demo"))
    print(f"\n`demo` takes {demo.seconds:.0f} s.")


if __name__ == "__main__":
    main()
