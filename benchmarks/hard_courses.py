"""Courses of two fractions whose true deformation is not a sum of smooth bumps. `python -m` makes them all.

They are laid out like the independent simulator's, and take its CT, structures, plan and analytic dose. The truth
uses none of dicomnode's code. Each course has its own field of view (`COURSES`), centred on the CBCT's origin.
"""

import datetime
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pydicom
from numpy.random import Generator
from pydicom import Dataset, uid

from benchmarks import hard_cbct
from benchmarks import hard_deformations as deformations
from benchmarks.hard_anatomy import Patient
from benchmarks.hard_deformations import Day, random_vector, rigid
from tests import builders, scoring
from tests.real_data import CACHE, _made_once, simulated_course
from tests.scoring import moved

POINTS, ROUND_TRIP_MM = 1000, 0.05
SOURCES = {"head_neck": (), "lung": ("--seed", "11"), "pancreas": ("--seed", "21")}


class Course(NamedTuple):
    anatomy: str
    days: Callable[[Patient, Generator], Iterator[Day]]
    centre: tuple[float, float, float]
    diameter_mm: float
    slices: int
    slice_mm: float
    noise: float
    in_hounsfield: bool = True

    @property
    def heights(self) -> np.ndarray:
        return (np.arange(self.slices) - (self.slices - 1) / 2) * self.slice_mm

    def sees(self, points: np.ndarray) -> np.ndarray:
        """Which points of the CBCT's frame are in its field of view."""
        x, y, z = np.moveaxis(points, -1, 0)
        return (np.hypot(x, y) <= self.diameter_mm / 2) & (np.abs(z) <= self.heights[-1])


COURSES = {
    "head_neck_spine": Course("head_neck", deformations.head_neck_spine, (0, 80, 220), 230, 68, 2.5, 25),
    "head_neck_shrink": Course("head_neck", deformations.head_neck_shrink, (0, 76, 210), 200, 76, 2.0, 30),
    "lung_sliding": Course("lung", deformations.lung_sliding, (50, 130, -975), 256, 56, 3.0, 30),
    "lung_shrink": Course("lung", deformations.lung_shrink, (60, 143, -948), 220, 60, 2.5, 35, in_hounsfield=False),
    "pancreas_gas": Course("pancreas", deformations.pancreas_gas, (5, 70, 325), 240, 50, 2.5, 30),
    "pancreas_sliding": Course("pancreas", deformations.pancreas_sliding, (15, 75, 328), 250, 42, 3.0, 35),
}
NAMES = list(COURSES)


class Fraction:
    """A day's anatomy, then a mild smooth deformation, then a setup error that the couch match left.

    The smooth part is a series of wavy shears, each along one axis and constant on it, so its inverse is exact.
    """

    def __init__(self, day: Day, centre: np.ndarray, rng: Generator) -> None:
        self.day = day
        self.shears = [
            (axis, random_vector(rng, rng.uniform(0.02, 0.05)) * (np.arange(3) != axis), rng.uniform(0, 2 * np.pi))
            for axis in (0, 1, 2, 0, 1, 2)
        ]
        self.setup = rigid(random_vector(rng, rng.uniform(0.3, 0.8)), centre)
        self.setup[:3, 3] += random_vector(rng, rng.uniform(1, 2))
        self.match = rigid(random_vector(rng, rng.uniform(0.8, 1.8)), np.zeros(3))
        self.match[:3, 3] = centre + rng.normal(0, 2, 3)

    def forward(self, planned: np.ndarray) -> np.ndarray:
        """Where tissue lay during the fraction, in the planning frame."""
        points = self.day.warp.forward(planned)
        for axis, wave, phase in self.shears:
            points[:, axis] += 0.6 * np.sin(points @ wave + phase)
        return moved(self.setup, points)

    def backward(self, treated: np.ndarray) -> np.ndarray:
        points = moved(np.linalg.inv(self.setup), treated)
        for axis, wave, phase in self.shears[::-1]:
            points[:, axis] -= 0.6 * np.sin(points @ wave + phase)
        return self.day.warp.backward(points)


def clean_cbct(course: Course, patient: Patient, fraction: Fraction) -> np.ndarray:
    """The day's anatomy in a mask shell and on a couch, which stay in the room when the patient moves."""
    z, y, x = np.meshgrid(course.heights, hard_cbct.AXIS, hard_cbct.AXIS, indexing="ij")
    treated = moved(fraction.match, np.c_[x.ravel(), y.ravel(), z.ravel()])
    tissue = patient.in_ct(fraction.day.ct, fraction.backward(treated))
    depth, height = patient.at(patient.depth, treated), treated[:, 1]
    back = patient.grid[(patient.depth > 0) & (np.abs(patient.grid[..., 2] - course.centre[2]) < 60), 1].max()
    shell = (1.5 - np.abs(depth + 6)).clip(0, 1) * (height < course.centre[1] + 30)
    couch = (2 - np.abs(np.abs(height - back - 12) - 7)).clip(0, 1)
    return np.maximum(tissue, 1000 * np.maximum(0.85 * shell, 1.1 * couch) - 1000).reshape(x.shape)


def _truth_points(
    course: Course, patient: Patient, fractions: list[Fraction], rng: Generator
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Planning points, uniform through the tissue that both CBCTs show, and their positions in each CBCT."""
    reach = np.r_[[course.diameter_mm / 2] * 2, course.heights[-1]] + 20
    points = course.centre + rng.uniform(-reach, reach, (40 * POINTS, 3))
    planned, positions = patient.in_ct(patient.ct, points), []
    keep = (patient.at(patient.depth, points) > 0) & (planned > (-980 if course.anatomy == "lung" else -500))
    if course.anatomy == "pancreas":
        keep |= patient.at(np.float32(patient.roi("lung_l") | patient.roi("lung_r")), points) > 0.5
    keep &= points[:, 2] >= patient.origin[2]
    for fraction in fractions:
        treated = fraction.forward(points)
        positions.append(moved(np.linalg.inv(fraction.match), treated))
        keep &= course.sees(positions[-1]) & (np.abs(patient.in_ct(fraction.day.ct, points) - planned) < 20)
        keep &= np.linalg.norm(fraction.backward(treated) - points, axis=1) < ROUND_TRIP_MM
    chosen = np.flatnonzero(keep)[:POINTS]
    assert len(chosen) == POINTS
    return points[chosen], [position[chosen] for position in positions]


def _save_as_new(dataset: Dataset, path: Path) -> None:
    dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = uid.generate_uid()
    dataset.SeriesInstanceUID = uid.generate_uid()
    dataset.save_as(path)


def _write_plan_and_doses(source: Path, folder: Path, fractions: list[Fraction]) -> None:
    plan, dose = (pydicom.dcmread(source / name) for name in ("rtplan.dcm", "rtdose.dcm"))
    plan.FractionGroupSequence[0].NumberOfFractionsPlanned = len(fractions)
    _save_as_new(plan, folder / "input/rtplan.dcm")
    dose.ReferencedRTPlanSequence = [builders.reference(plan)]
    _save_as_new(dose, folder / "input/rtdose.dcm")
    points, planned = scoring.dose_points(dose), dose.pixel_array.astype(float)
    origin, spacing, tissue = points[0, 0, 0], points[1, 1, 1] - points[0, 0, 0], points.reshape(-1, 3)
    received = np.mean([scoring.interpolated(planned, origin, spacing, f.forward(tissue)) for f in fractions], axis=0)
    dose.PixelData = np.rint(received).astype("<u4").tobytes()
    _save_as_new(dose, folder / "truth/dose.dcm")


def _write_cbct(folder: Path, course: Course, values: np.ndarray, match: np.ndarray, days: int) -> None:
    ct = [pydicom.dcmread(file, stop_before_pixels=True) for file in sorted((folder.parent / "ct").iterdir())]
    date, planes = f"{builders.MONDAY + datetime.timedelta(days):%Y%m%d}", iter(values)
    shared = {key: ct[0].get(key, "") for key in ("PatientID", "PatientName", "PatientBirthDate", "PatientSex")}
    shared |= {"StudyInstanceUID": uid.generate_uid(), "StudyDate": date}
    own = {"FrameOfReferenceUID": uid.generate_uid(), "ManufacturerModelName": "Patient Verification"}
    own |= {"SeriesDate": date, "SeriesTime": "080000", "SliceThickness": course.slice_mm}
    geometry = {"size": values.shape[1:], "spacing": (1.0, 1.0)}
    slices = builders.ct(folder / "cbct", lambda *_: next(planes), course.heights, **geometry | shared | own)
    frame = ct[0].FrameOfReferenceUID
    builders.registration(folder / "reg.dcm", ct, slices, match, FrameOfReferenceUID=frame, **shared)


def _make(name: str, folder: Path) -> None:
    course, rng = COURSES[name], np.random.default_rng(list(name.encode()))
    source = simulated_course(*SOURCES[course.anatomy], anatomy=course.anatomy) / "input"
    shutil.copytree(source / "ct", folder / "input/ct")
    shutil.copyfile(source / "rtstruct.dcm", folder / "input/rtstruct.dcm")
    (folder / "truth").mkdir()
    patient = Patient(source, course.centre[2])
    fractions = [Fraction(day, np.array(course.centre), rng) for day in course.days(patient, rng)]
    _write_plan_and_doses(source, folder, fractions)
    points, positions = _truth_points(course, patient, fractions, rng)
    tables = {"points": points}
    for days, (fraction, position) in enumerate(zip(fractions, positions, strict=True)):
        label, clean = f"fraction_{days + 1:02d}", clean_cbct(course, patient, fraction)
        values = hard_cbct.scanned(clean, course.diameter_mm, course.noise, course.in_hounsfield, rng)
        _write_cbct(folder / "input" / label, course, values, fraction.match, days)
        tables[label] = position
    for label, table in tables.items():
        np.savetxt(folder / f"truth/{label}.csv", table, fmt="%.3f", delimiter=",", header="x,y,z", comments="")


def hard_course(name: str) -> Path:
    """The folder of one of `NAMES`, with input/ and truth/."""
    return _made_once(CACHE / f"hard_{name}", lambda folder: _make(name, folder))


if __name__ == "__main__":
    for each in NAMES:
        print(hard_course(each))
