"""Simulated courses with known truth, and their registrations before calibration. Each is computed once."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.hard_courses import COURSES, hard_course
from dicomnode.dicom.reg import read_match
from dicomnode.pipelines.register import Side
from dicomnode.registration.checks import Checks
from dicomnode.registration.elastic import Draws, ElasticRegistration
from dicomnode.registration.images import Reference, Scan
from dicomnode.registration.posterior import Posterior
from tests.real_data import CACHE, simulated_course
from tests.scoring import table

ANATOMIES = ("head_neck", "lung", "pancreas")
SAMPLES = 256


@dataclass(frozen=True)
class Known:
    anatomy: str
    options: tuple[str, ...] = ()  # of the independent simulator
    hard: str = ""  # or else one of ours
    fractions: tuple[int, ...] = (1, 2, 3)
    voxel_mm: float = 0.0  # both images coarsened to this

    @property
    def name(self) -> str:
        return " ".join([self.hard or self.anatomy, *self.options, *[f"at {self.voxel_mm:g} mm"] * bool(self.voxel_mm)])

    @property
    def folder(self) -> Path:
        return hard_course(self.hard) if self.hard else simulated_course(*self.options, anatomy=self.anatomy)


SMOOTH = [
    Known("head_neck"),
    Known("head_neck", ("--seed", "2", "--zero-outside")),
    Known("lung", ("--seed", "11")),
    Known("lung", ("--seed", "12", "--zero-outside")),
    Known("pancreas", ("--seed", "21")),
    Known("pancreas", ("--seed", "22", "--zero-outside")),
]
HARD = [Known(course.anatomy, hard=name, fractions=(1, 2)) for name, course in COURSES.items()]
COARSE = [
    Known(known.anatomy, known.options, known.hard, (2,), voxel_mm)
    for known, voxel_mm in zip([*SMOOTH[::2], *HARD[::2], HARD[5]], (3, 5, 4, 4, 5, 3.5, 5), strict=True)
]
# Other seeds and sizes of deformation, which are in no fit.
FRESH = [
    Known(anatomy, ("--seed", seed, "--scale", scale, "--cbcts", "2", *more), fractions=(1, 2))
    for anatomy, seed, scale, *more in (
        ("head_neck", "5", "1.6"),
        ("head_neck", "6", "0.6", "--zero-outside"),
        ("lung", "13", "1.6", "--zero-outside"),
        ("lung", "14", "0.6"),
        ("pancreas", "23", "1.6", "--zero-outside"),
        ("pancreas", "24", "0.6"),
    )
]
WEEKLY = Known("head_neck", ("--seed", "3", "--cbcts", "30"), fractions=(1, 6, 11, 16, 21, 26))


@dataclass(frozen=True, eq=False)
class Registered:
    likely: Posterior
    draws: Draws
    checks: Checks
    points: Tensor  # in the planning frame
    true: Tensor  # in the CBCT's


def registration_of(known: Known, fraction: int) -> ElasticRegistration:
    inputs = known.folder / "input"
    with tempfile.TemporaryDirectory() as scratch:
        fixed = Side.read(inputs / "ct", "FIXED", Path(scratch)).image
        moving = Side.read(inputs / f"fraction_{fraction:02d}", "MOVING", Path(scratch))
    (match,) = (header for header in moving.headers if header.kind == "REG")
    to_scan, reference = read_match(match, fixed.grid.frame, moving.image.grid.frame), Reference.of(fixed)
    scan = Scan.of(moving.image).with_air_restored(reference, to_scan)
    if known.voxel_mm:
        reference = Reference.of(fixed.coarsened(known.voxel_mm))
        scan = Scan(scan.image.coarsened(known.voxel_mm), scan.view)
    return ElasticRegistration.of(reference, scan, to_scan, torch.Generator().manual_seed(fraction))


def registered(known: Known, fraction: int) -> Registered:
    """Delete .cache/registered after a change to the registration."""
    path = CACHE / "registered" / f"{known.name} {fraction}.pt"
    if not path.exists():
        found, truth = registration_of(known, fraction), known.folder / "truth"
        draws = found.draw("hmc", SAMPLES, torch.Generator().manual_seed(fraction))
        points = (torch.tensor(table(truth / name)).float() for name in ("points.csv", f"fraction_{fraction:02d}.csv"))
        path.parent.mkdir(exist_ok=True)
        torch.save(Registered(found.likely, draws, found.checks, *points), path)
    return torch.load(path, weights_only=False)
