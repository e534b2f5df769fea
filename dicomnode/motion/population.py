"""The `population` model: the mean and the modes of variation of measured tidal motion.

Motion from end-exhale to end-inhale, per millimetre of diaphragm excursion, is a polynomial of the
position in the lungs' box.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.polynomial import legendre

DEGREE = 3
POWERS = [p for p in itertools.product(range(DEGREE + 1), repeat=3) if sum(p) <= DEGREE]
SHRINKAGE = 0.02  # of each patient toward the pooled fit, which holds where the patient has no points


def excursion_mm(along_z: np.ndarray) -> float:
    """The dome's excursion: the 95th percentile of inferior displacement within the lungs."""
    return float(np.percentile(-along_z, 95))


def lung_coordinates(points: np.ndarray, lung_points: np.ndarray) -> np.ndarray:
    """-1 to 1 across the box that holds all but the outermost 1% of the lungs on each side."""
    low, high = np.percentile(lung_points, [1, 99], axis=0)
    return np.asarray((2 * points - low - high) / (high - low))


def basis(coordinates: np.ndarray) -> np.ndarray:
    # A polynomial runs wild beyond its data, so it is held constant there.
    x, y, z = (legendre.legvander(axis, DEGREE) for axis in coordinates.clip(-1, 1).T)
    return np.stack([x[:, a] * y[:, b] * z[:, c] for a, b, c in POWERS], axis=1)


def anchored(exhale: np.ndarray, inhale: np.ndarray) -> np.ndarray:
    """Displacements less that of the apex, which removes the shift between two scans that were cropped separately.

    Only the tip is held by the chest wall: the tissue under it descends. So a plane through the motion
    of the posterior apex is followed up to the tip.
    """
    height = exhale[:, 2]
    apex = height > np.percentile(height, 85)
    apex &= exhale[:, 1] >= np.percentile(exhale[apex, 1], 30)
    tip = np.r_[exhale[height > np.percentile(height, 99), :2].mean(0), height.max()]
    displacement = inhale - exhale
    plane = np.linalg.lstsq(np.c_[np.ones(apex.sum()), exhale[apex] - tip], displacement[apex])[0]
    return np.asarray(displacement - plane[0])


@dataclass(frozen=True, eq=False)
class PopulationModel:
    mean: np.ndarray  # (term, 3)
    modes: np.ndarray  # (mode, term, 3), each one standard deviation long, largest first
    excursions_mm: np.ndarray  # of the patients that it was fitted to
    remainder: np.ndarray = field(default_factory=lambda: np.zeros(3))  # the deviation that no polynomial follows

    @classmethod
    def fit(cls, patients: Sequence[tuple[np.ndarray, np.ndarray]]) -> PopulationModel:
        """From each patient's (n, 3) exhale and inhale positions of the same points."""
        grams, moments, excursions = [], [], []
        for exhale, inhale in patients:
            displacement, terms = anchored(exhale, inhale), basis(lung_coordinates(exhale, exhale))
            excursions.append(excursion_mm(displacement[:, 2]))
            grams.append(terms.T @ terms / len(terms))
            moments.append(terms.T @ displacement / (len(terms) * excursions[-1]))
        # A shallow breath is mostly noise, so patients count by their excursion.
        weights = np.array(excursions) / np.sum(excursions)
        gram = np.tensordot(weights, grams, 1)
        mean = np.linalg.solve(gram, np.tensordot(weights, moments, 1))
        own = np.linalg.solve(np.array(grams) + SHRINKAGE * gram, np.array(moments) + SHRINKAGE * gram @ mean)

        # Principal components of the displacements themselves, and not of their coefficients.
        root = np.linalg.cholesky(gram).T
        spread = np.sqrt(weights / (1 - weights @ weights))[:, None, None] * (root @ (own - mean))
        _, lengths, directions = np.linalg.svd(spread.reshape(len(own), -1), full_matrices=False)
        modes = np.linalg.solve(root, (lengths[:, None] * directions).reshape(own.shape))
        left = [
            np.mean((anchored(exhale, inhale) / mm - basis(lung_coordinates(exhale, exhale)) @ fitted) ** 2, axis=0)
            for (exhale, inhale), mm, fitted in zip(patients, excursions, own, strict=True)
        ]
        return cls(mean, modes[:-1], np.array(excursions), np.sqrt(weights @ left))

    @property
    def amplitude_spread(self) -> float:
        """The deviation of the logarithm of a patient's excursion."""
        return float(np.log(self.excursions_mm).std(ddof=1))

    def in_lungs(self, lung_points: np.ndarray, scores: Sequence[float] = ()) -> np.ndarray:
        """Displacement per mm of excursion at (n, 3) points that fill the lungs.

        `scores` are standard deviations along the first modes; with none, the mean motion.
        """
        coefficients = self.mean + np.tensordot(scores, self.modes[: len(scores)], 1)
        displacement = basis(lung_coordinates(lung_points, lung_points)) @ coefficients
        return np.asarray(displacement / excursion_mm(displacement[:, 2]))
