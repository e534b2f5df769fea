"""A planning CT and the maps that move it, for the hard courses. Points are (..., xyz) in mm, volumes (z, y, x)."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from tests import scoring

STEP_MM = 3.0


def distance_to(mask: np.ndarray) -> np.ndarray:
    return ndimage.distance_transform_edt(~mask, STEP_MM)


def signed_depth(mask: np.ndarray) -> np.ndarray:
    """The distance in mm to the mask's surface, positive inside."""
    return np.where(mask, distance_to(~mask) - STEP_MM / 2, STEP_MM / 2 - distance_to(mask))


def inward(depth: np.ndarray) -> np.ndarray:
    """The surface's unit normal, which fades on the ridges where it has no direction."""
    slope = np.stack(np.gradient(depth, STEP_MM)[::-1], axis=-1)
    return slope / np.linalg.norm(slope, axis=-1, keepdims=True).clip(0.5)


def largest(mask: np.ndarray) -> np.ndarray:
    labels, _ = ndimage.label(mask)
    return labels == np.bincount(labels[mask]).argmax()


class Patient:
    """The CT without its noise and its couch, and a grid of `STEP_MM` around the body for masks and fields."""

    def __init__(self, inputs: Path, height: float) -> None:
        self.inputs, self.image = inputs, scoring.ct_image(inputs / "ct")
        raw = sitk.GetArrayFromImage(self.image).clip(-1000)
        sharp, flat = (ndimage.gaussian_filter(raw, sigma) for sigma in ((0, 1, 1), (0.7, 2.5, 2.5)))
        solid = largest(ndimage.minimum_filter(sharp > -400, (1, 5, 5)))
        body = np.array([ndimage.binary_fill_holes(plane) for plane in ndimage.maximum_filter(solid, (1, 5, 5))])
        smooth = sharp + (flat - sharp) * np.exp(-(((flat - sharp) / 40) ** 2))
        self.ct = np.where(ndimage.maximum_filter(body, (1, 5, 5)), smooth, -1000)

        voxels = np.argwhere(body)[:, ::-1]
        low, high = np.array([voxels.min(0), voxels.max(0)]) * self.image.GetSpacing() + self.image.GetOrigin()
        low, high = np.r_[low[:2] - 18, max(low[2], height - 135)], np.r_[high[:2] + 18, min(high[2], height + 135)]
        index = np.indices(((high - low) // STEP_MM + 1).astype(int)[::-1])
        self.origin, self.grid = low, np.moveaxis(index[::-1], 0, -1) * STEP_MM + low
        self.hounsfield = self.in_ct(self.ct, self.grid)
        self.depth = ndimage.gaussian_filter(signed_depth(self.on_grid(body)), 0.7)

    def in_ct(self, values: np.ndarray, points: np.ndarray) -> np.ndarray:
        return scoring.interpolated(values, self.image.GetOrigin(), self.image.GetSpacing(), points)

    def on_grid(self, mask: np.ndarray) -> np.ndarray:
        return self.in_ct(np.float32(mask), self.grid) > 0.5

    def like_ct(self, values: np.ndarray) -> np.ndarray:
        """From the grid to the CT's voxels, with 0 beyond the grid."""
        image = sitk.GetImageFromArray(np.float32(values))
        image.SetOrigin(self.origin.tolist())
        image.SetSpacing([STEP_MM] * 3)
        return sitk.GetArrayFromImage(sitk.Resample(image, self.image))

    def at(self, values: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Scalars or vectors on the grid, interpolated."""
        if values.ndim == 4:
            return np.stack([self.at(values[..., k], points) for k in range(3)], axis=-1)
        return scoring.interpolated(values, self.origin, [STEP_MM] * 3, points)

    def roi(self, name: str) -> np.ndarray:
        return self.on_grid(scoring.mask(self.inputs / "rtstruct.dcm", name, self.image))

    @cached_property
    def bone(self) -> np.ndarray:
        return self.hounsfield > 250

    def cavity(
        self, wall_mm: float, flank_mm: float, rib_hu: float, spine_x: float, spine_y: dict[int, int]
    ) -> np.ndarray:
        """The depth in the space that a ball of 26 mm radius reaches inside ribs, spine and body wall.

        `spine_y` gives the centres of the vertebral bodies by height. Bone further than `flank_mm` to the side of
        them is rib however deep it lies; other deep bright things (clips, calcium, contrast) move with the organs.
        """
        x, y, z = np.moveaxis(self.grid, -1, 0)
        in_front = (np.interp(z, list(spine_y), list(spine_y.values())) - y).clip(0)
        ribs = (self.hounsfield > rib_hu) & ((self.depth < 62) | (np.abs(x - spine_x) > flank_mm))
        wall = (np.hypot(x - spine_x, in_front) < 22) | ribs | (self.depth < wall_mm)
        air = (self.hounsfield < -500) & (self.depth > 12)
        centres = largest(distance_to(wall & ~air) > 26)
        inside = np.array([ndimage.binary_fill_holes(plane) for plane in distance_to(centres) <= 25.5])
        return ndimage.gaussian_filter(signed_depth(inside), (2, 1, 1), mode="nearest")


@dataclass
class Warp:
    """Tissue now at p was at p + pull(p) in the plan. Given a `cavity`, only its inside moves, and so slides."""

    patient: Patient
    pull: np.ndarray
    cavity: np.ndarray | None = None

    def _moving(self, points: np.ndarray) -> np.ndarray:
        if self.cavity is None:
            return np.arange(len(points))
        return np.flatnonzero(self.patient.at(self.cavity, points) > 0)

    def backward(self, points: np.ndarray) -> np.ndarray:
        planned, moving = points.copy(), self._moving(points)
        planned[moving] += self.patient.at(self.pull, points[moving])
        return planned

    def forward(self, points: np.ndarray) -> np.ndarray:
        found, unsettled = points.copy(), self._moving(points)
        for damping in [1.0] * 3 + [0.6] * 40:
            miss = found[unsettled] + self.patient.at(self.pull, found[unsettled]) - points[unsettled]
            found[unsettled] -= damping * miss
            unsettled = unsettled[np.abs(miss).max(1) > 0.005]
        return found


def flow(patient: Patient, velocity: np.ndarray, cavity: np.ndarray | None = None) -> Warp:
    """Tissue carried by `velocity` for unit time, which cannot fold it. At a cavity's wall it runs along the wall."""
    if cavity is not None:
        normal, near = inward(cavity), np.exp(-((cavity.clip(0) / 18) ** 2))
        velocity = velocity - (near * (velocity * normal).sum(-1))[..., None] * normal
    pull = -velocity / 16
    for _ in range(4):
        pull = pull + patient.at(pull, patient.grid + pull)
    return Warp(patient, pull, cavity)


def swelling(rate: np.ndarray) -> np.ndarray:
    """The velocity whose divergence is `rate`: tissue elsewhere gives way and keeps its volume.

    A region with a rate below 0 keeps exp(rate) of its volume, and one above 0 grows to 1 + rate times it.
    """
    shape = [size + 24 for size in rate.shape]
    frequencies = [np.fft.fftfreq(n, STEP_MM) for n in shape[:2]] + [np.fft.rfftfreq(shape[2], STEP_MM)]
    waves = np.meshgrid(*(2 * np.pi * f for f in frequencies), indexing="ij", sparse=True)
    potential = np.fft.rfftn(ndimage.gaussian_filter(rate, 0.6), shape, (0, 1, 2)) / sum(k**2 for k in waves).clip(1e-9)
    velocity = np.stack([np.fft.irfftn(-1j * k * potential, shape, (0, 1, 2)) for k in waves[::-1]], axis=-1)
    return velocity[: rate.shape[0], : rate.shape[1], : rate.shape[2]]
