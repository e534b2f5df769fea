"""4DCTs made by carrying measured motion, which has no images, onto static CTs, which have no motion."""

import argparse
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from scipy import spatial, stats

from dicomnode.dicom.writing import derived_uid, item
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.volume import Volume
from dicomnode.motion.anatomy import Thorax
from dicomnode.motion.breathing import EXHALE, Breathing
from dicomnode.motion.continuation import Continuation
from dicomnode.motion.cycle import Cycle, State
from dicomnode.motion.population import anchored, basis, excursion_mm, lung_coordinates
from dicomnode.motion.sliding import SlidingMotion
from dicomnode.pipelines.image_files import read_image
from dicomnode.pipelines.phantom_course import save_series
from tests.real_data import unpacked

# Every fourth motion patient in the order of their excursions, and every fifth CT in the order of their names.
HELD_OUT_MOTIONS, HELD_OUT_ANATOMIES = ("041", "044", "049", "052"), ("QIN-LSC-0049", "QIN-LUNG-01-0013")
LEAST_EXCURSION_MM = 8.0  # shallower breaths are mostly noise, which must not be scaled up
PHASES = (0, 25, 50)
LANDMARKS = 1000


def shares(lung_points: np.ndarray) -> np.ndarray:
    """Coordinates that two pairs of lungs have in common. Along z, tissue moves by the volume that swells above it."""
    coordinates = lung_coordinates(lung_points, lung_points)
    coordinates[:, 2] = 2 * stats.rankdata(lung_points[:, 2]) / len(lung_points) - 1
    return coordinates


@dataclass(frozen=True, eq=False)
class Measured:
    name: str
    exhale: np.ndarray
    displacement: np.ndarray

    @property
    def excursion_mm(self) -> float:
        return excursion_mm(self.displacement[:, 2])

    def carried_to(self, lung_points: np.ndarray) -> np.ndarray:
        """A cubic through the measured points, and the mean of what it leaves at the nearest ones."""
        own, there = shares(self.exhale), shares(lung_points)
        cubic = np.linalg.lstsq(basis(own), self.displacement)[0]
        left = self.displacement - basis(own) @ cubic
        left = left[spatial.KDTree(own).query(own, 24)[1]].mean(1)
        return np.asarray(basis(there) @ cubic + left[spatial.KDTree(own).query(there, 3)[1]].mean(1))


def measured(kind: str) -> list[Measured]:
    tables = {
        f.stem: np.loadtxt(f, delimiter=",", skiprows=1) for f in sorted(unpacked("lung_motion").glob(f"{kind}/*"))
    }
    return [Measured(name, table[:, 3:], anchored(table[:, 3:], table[:, :3])) for name, table in tables.items()]


class Anatomy:
    def __init__(self, name: str, ct: Volume) -> None:
        self.name, self.ct, self.thorax = name, ct, Thorax.of(ct)
        self.lung_points = self.thorax.grid.points().numpy()[self.thorax.lungs]

    @classmethod
    def deflated(cls, path: Path) -> "Anatomy":
        """A scan at deep inspiration, taken back by a breath-hold patient's measured motion."""
        inflated = cls(path.stem, read_image(path, path.stem))
        deep = [patient for patient in measured("breath_hold") if patient.excursion_mm > 30]
        patient = deep[sorted(path.parent.iterdir()).index(path) % len(deep)]
        height_mm = np.ptp(inflated.lung_points[:, 2])
        return cls(path.stem, inflated.breathing(patient, 0.13 * height_mm).at(State(-1.0, -1.0)).image())

    @cached_property
    def _continuation(self) -> Continuation:
        return Continuation(self.thorax, self.thorax.lungs)

    def breathing(self, patient: Measured, diaphragm_mm: float) -> Breathing:
        whole = self._continuation(patient.carried_to(self.lung_points), diaphragm_mm)
        return Breathing(self.ct, self.thorax, SlidingMotion(self.thorax.grid, self.ct.device, whole), EXHALE)


def write_4dct(
    anatomy: Anatomy, patient: Measured, diaphragm_mm: float, folder: Path, rng: np.random.Generator
) -> None:
    """One series a phase, each with noise of its own, and landmarks/ with points of the lungs in each."""
    breathing, grid = anatomy.breathing(patient, diaphragm_mm), anatomy.ct.grid
    grid = Grid(*grid.axes, derived_uid(anatomy.name, patient.name, "frame"))
    like = item(PatientID=anatomy.name, StudyInstanceUID=derived_uid(grid.frame), FrameOfReferenceUID=grid.frame)
    points = torch.from_numpy(rng.choice(anatomy.lung_points, LANDMARKS, replace=False))
    (folder / "landmarks").mkdir(parents=True)
    for percent in PHASES:
        phase = breathing.at(Cycle.sinusoid().state_at(percent))
        noisy = phase.image().numpy() + rng.normal(0, 10, grid.shape)
        save_series(Volume.from_numpy(noisy, grid), like, folder / f"{percent:02d}", f"{percent}%")
        np.savetxt(
            folder / f"landmarks/{percent:02d}.csv", phase.move(points), "%.2f", ",", header="x,y,z", comments=""
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("anatomies", nargs="*", help="default: all")
    arguments, tidal = parser.parse_args(), measured("tidal")
    for seed, path in enumerate(sorted(unpacked("chest_cts").iterdir())):
        if arguments.anatomies and path.stem not in arguments.anatomies:
            continue
        anatomy, held_out, rng = Anatomy.deflated(path), path.stem in HELD_OUT_ANATOMIES, np.random.default_rng(seed)
        for patient in tidal:
            if held_out == (patient.name in HELD_OUT_MOTIONS) and patient.excursion_mm > LEAST_EXCURSION_MM:
                # In training, the depth of a breath must not tell the network whose it is.
                diaphragm_mm = patient.excursion_mm if held_out else rng.uniform(8, 26)
                write_4dct(anatomy, patient, diaphragm_mm, arguments.out / anatomy.name / patient.name, rng)


if __name__ == "__main__":
    main()
