"""Motion regions against measured end-inhale positions. The benchmarks use this too."""

from dataclasses import dataclass

import numpy as np
import torch

from dicomnode.geometry.grid import Grid
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.motion.orbit import Orbit
from dicomnode.motion.population import PopulationModel, anchored, basis, excursion_mm, lung_coordinates
from dicomnode.motion.samples import USUAL_SPREAD, Errors, Motions
from dicomnode.pipelines.amplitude import TYPICAL_DIAPHRAGM_MM
from tests.real_data import unpacked
from tests.scoring import table


@dataclass
class Regions:
    start: np.ndarray
    true: np.ndarray
    centres: np.ndarray
    matrices: np.ndarray  # M of each ellipsoid d' inv(M) d <= 1

    @property
    def held(self):
        missed = self.true - self.centres
        return np.einsum("pi,pij,pj->p", missed, np.linalg.inv(self.matrices), missed) <= 1

    @property
    def volumes_cc(self):
        return 4 / 3 * np.pi * np.sqrt(np.linalg.det(self.matrices)) / 1000

    @property
    def half_widths_mm(self):
        return np.sqrt(np.diagonal(self.matrices, axis1=1, axis2=2))

    @property
    def missed_mm(self):
        return np.linalg.norm(self.true - self.centres, axis=1)

    @property
    def moved_mm(self):
        return np.linalg.norm(self.true - self.start, axis=1)


def popi_regions(result, start=60, end_inhale=0):
    """Of a result that followed the landmarks of one phase."""
    rows, marks = table(result / "regions.csv"), unpacked("popi") / "landmarks"
    rows = rows[rows[:, 0] == end_inhale]
    matrices = rows[:, [4, 5, 6, 5, 7, 8, 6, 8, 9]].reshape(-1, 3, 3) * rows[:, 10, None, None]
    return Regions(table(marks / f"{start}.csv"), table(marks / "10.csv"), rows[:, 1:4], matrices)


def left_out_patients(told, points=1000):
    """Each tidal patient, by a model and a spread that are fitted to the others. They may be `told` the excursion."""
    tables = [table(path) for path in sorted(unpacked("lung_motion").glob("tidal/*"))]
    patients, found = [(rows[:, 3:], rows[:, :3]) for rows in tables], []
    for k, (exhale, inhale) in enumerate(patients):
        model, true = PopulationModel.fit(patients[:k] + patients[k + 1 :]), anchored(exhale, inhale)
        depth_mm = excursion_mm(true[:, 2]) if told else TYPICAL_DIAPHRAGM_MM
        errors = Errors.between_patients(model, exhale, depth_mm, torch.Generator().manual_seed(k))
        orbit = _orbit(model, exhale, depth_mm)
        motions = Motions.around(orbit, errors, USUAL_SPREAD if told else model.amplitude_spread, True, k)
        chosen = np.random.default_rng(k).choice(len(exhale), points, replace=False)
        start = torch.tensor(exhale[chosen]).float()
        squares, limits = motions.regions(start, 1.0, 0.95)
        matrices = (squares * limits[:, None, None]).numpy()
        found.append(Regions(exhale[chosen], (exhale + true)[chosen], orbit.breath(start).numpy(), matrices))
    return found


def _orbit(model, lung_points, depth_mm):
    """From end-exhale. These patients have no image, so their points stand for their lungs."""
    grid = Grid.covering(lung_points.min(0), lung_points.max(0), 8.0, "lungs")
    nodes, own = (
        basis(lung_coordinates(p, lung_points)) @ model.mean
        for p in (grid.points().reshape(-1, 3).numpy(), lung_points)
    )
    vectors = torch.tensor(nodes * depth_mm / excursion_mm(own[:, 2])).float().T.reshape(3, *grid.shape)
    breath = DisplacementField(vectors, grid, "lungs")
    return Orbit((breath.scaled(0), breath), np.array([0.5, 0.5]), np.array([0.0, 1.0]), 0.0, breath)
