"""Whole commands on the GPU beside the same machine's CPU, with the largest difference between their results."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.running import dicomnode
from dicomnode.pipelines.phantom_course import write_course
from tests.real_data import unpacked
from tests.scoring import objects_in, table


def points(out: Path) -> np.ndarray:
    return np.asarray(table(out / "points.csv")[:, 1:])


def doses(out: Path) -> np.ndarray:
    rois = json.loads((out / "summary.json").read_text())["structures"].values()
    return np.array([roi["metrics"][name]["delivered"] for roi in rois for name in ("Dmean", "D95%", "D2%")])


def row(work: str, read: Callable[[Path], np.ndarray], unit: str, *command: object) -> None:
    with tempfile.TemporaryDirectory() as name:
        cpu, cuda = (dicomnode(*command, "--device", device, "--out", Path(name, device)) for device in ("cpu", "cuda"))
        apart = np.abs(read(Path(name, "cpu")) - read(Path(name, "cuda"))).max()
    times = f"{cpu.seconds:.0f} s | {cuda.seconds:.0f} s | {cuda.seconds / cpu.seconds:.2f}"
    print(f"| {work} | {times} | {apart:.3f} {unit} |", flush=True)


def main() -> None:
    if not torch.cuda.is_available():
        print("There is no CUDA device to measure.")
        return
    print(f"{torch.cuda.get_device_name()} beside {len(os.sched_getaffinity(0))} cores, PyTorch {torch.__version__}:\n")
    print("| Work | CPU | GPU | Ratio | Largest difference |\n" + "| --- " * 5 + "|")
    lung, popi = unpacked("lung"), unpacked("popi")
    with tempfile.TemporaryDirectory() as name:
        course, listed = Path(name, "course"), Path(name, "points.csv")
        write_course(course)
        (contours,) = objects_in(lung, "RTSTRUCT")
        vertices = [np.reshape(roi.ContourSequence[0].ContourData, (-1, 3))[0] for roi in contours.ROIContourSequence]
        np.savetxt(listed, vertices, delimiter=",", header="x,y,z", comments="")
        row("`synthesize`, lung CT", points, "mm", "synthesize", lung, "--points", listed)
        phases = sorted(popi.glob("?0"))
        row(
            "`synthesize`, POPI as measured", points, "mm", "synthesize", *phases, "--points", popi / "landmarks/50.csv"
        )
        row("`accumulate`, the demo's three CBCTs", doses, "Gy", "accumulate", course)


if __name__ == "__main__":
    main()
