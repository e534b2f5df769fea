"""What sampled motions mean for a target: how far it moves, where it is on average, and where it may be."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import fft, ndimage
from torch import Tensor

from dicomnode.geometry.distances import distance_to
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.motion.orbit import Orbit
from dicomnode.motion.samples import Motions

MANAGED_MM = 5.0  # AAPM TG-76 asks that more motion than this be managed
POINTS = 250  # inside a target, and as many on its contours
FINEST_MM, MOST_VOXELS = 1.0, 400_000


@dataclass(frozen=True, eq=False)
class Track:
    """Of a target's centre. Row 0 is the most likely motion, and the others are the samples."""

    positions: np.ndarray  # (row, instant, 3)
    shares: np.ndarray

    @classmethod
    def of(cls, target: Structure, motions: Motions) -> Track:
        orbit, interior = motions.orbit, target.interior().to(motions.ratios.device)
        breaths, likely = motions.breaths(_some(interior)), orbit.at(interior).mean(1)
        sampled = likely + torch.stack([breaths.deviations(state).mean(0) for state in orbit.states], dim=1)
        return cls(torch.cat([likely[None], sampled]).double().cpu().numpy(), orbit.shares)

    @property
    def excursions_mm(self) -> np.ndarray:
        """Along x, y and z, and in the direction in which it is largest."""
        apart = np.linalg.norm(self.positions[:, :, None] - self.positions[:, None], axis=-1)
        return np.c_[np.ptp(self.positions, axis=1), apart.max((1, 2))]

    @property
    def mid_positions(self) -> np.ndarray:
        return np.asarray(self.shares @ self.positions)


class Reach:
    """A target on a grid that holds its envelope."""

    def __init__(self, target: Structure, motions: Motions, confidence: float) -> None:
        self._target, self._motions, self._confidence, device = target, motions, confidence, motions.ratios.device
        contours = motions.ratios.new_tensor(target.vertices())
        self._points = torch.cat([_some(target.interior().to(device)), _some(contours)])
        self._breaths, self._likely = motions.breaths(self._points), motions.orbit.at(self._points)
        # Each sample at another point, which pools the deviations of the whole target.
        samples = torch.arange(len(motions), device=device)
        pooled = [self._breaths.deviations(t)[samples % len(self._points), samples] for t in motions.orbit.states]
        self._deviations = torch.stack(pooled).cpu().numpy()
        self._spreads = np.sqrt((self._deviations**2).mean(1))
        swept = motions.orbit.at(contours).cpu().numpy()
        scales = motions.ratios.new_tensor(np.hypot(self._spreads, FINEST_MM / 2))
        strays = [
            (self._breaths.deviations(t) / scale).norm(dim=-1)
            for t, scale in zip(motions.orbit.states, scales, strict=True)
        ]
        margin = (self._level(strays) * scales).cpu().numpy() + 3 + np.diff(target.slices).max()
        low, high = (swept.min(1) - margin).min(0), (swept.max(1) + margin).max(0)
        self._step = max(FINEST_MM, float(np.cbrt(np.prod(high - low) / MOST_VOXELS)))
        self.grid = Grid.covering(low, high, self._step, target.frame)

    def _level(self, scores: list[Tensor]) -> Tensor:
        """Below which a sample stays, at all points and all instants, with the confidence. Each is (point, sample)."""
        return torch.stack([each.amax(0) for each in scores]).amax(0).quantile(self._confidence)

    @cached_property
    def _masks(self) -> list[np.ndarray]:
        """The target at each instant of the most likely motion."""
        masks = [_moved(self._target, field, self.grid).numpy() > 0 for field in self._motions.orbit.fields]
        for mask, points in zip(masks, self._likely, strict=True):
            if not mask.any():  # thinner than a voxel
                mask[tuple(self.grid.index(points).round().long().flip(1).T.cpu().numpy())] = True
        return masks

    def occupancy(self, image: Grid) -> Volume:
        """The probability that a voxel is in the target at a random time, in a random one of the motions."""
        total = np.zeros(self.grid.shape, np.float32)
        for mask, deviations, share in zip(self._masks, self._deviations, self._motions.orbit.shares, strict=True):
            steps = deviations[:, ::-1] / self._step
            edges = [np.arange(-half - 0.5, half + 1) for half in np.ceil(np.abs(steps).max(0)).clip(max=mask.shape)]
            kernel = np.histogramdd(steps, edges)[0].astype(np.float32) / len(steps)
            total += share * _convolved(mask.astype(np.float32), kernel)
        return Volume.from_numpy(total.clip(0, 1), self.grid).resampled_to(self._on_slices(image))

    def _on_slices(self, image: Grid) -> Grid:
        near = (image.z >= self.grid.z[0]) & (image.z <= self.grid.z[-1])
        return Grid(self.grid.x, self.grid.y, image.z[near], image.frame)

    def envelope(self, named: Structure, image: Grid) -> Structure:
        """On the image's slices. It holds the whole target, all through the cycle, with the confidence.

        Its shape is the most likely sweep, widened at each instant and along each axis by the samples' spread there.
        Its size is counted from the samples, at points of the target.
        """
        distance = np.full(self.grid.shape, np.inf)
        for mask, spread in zip(self._masks, np.hypot(self._spreads, self._step / 2), strict=True):
            np.minimum(distance, distance_to(mask, self._step / spread), out=distance)
        score = Volume.from_numpy(ndimage.gaussian_filter(distance, 0.7), self.grid, self._points.device)
        furthest = [
            score.sample(likely[:, None] + self._breaths.deviations(state))
            for likely, state in zip(self._likely, self._motions.orbit.states, strict=True)
        ]
        level = self._level(furthest).maximum(score.sample(self._likely).max())
        on_slices = score.resampled_to(self._on_slices(image))
        return named.outlining(Volume(level - on_slices.values, on_slices.grid), 0.0, image.z)


def swept_by(target: Structure, orbit: Orbit, named: Structure, image: Grid) -> Structure:
    """The union of the target at every instant, on the image's slices."""
    grid = target.contouring_grid(image, orbit.at(orbit.breath.vectors.new_tensor(target.vertices())))
    if grid is None:
        return named
    depth = torch.stack([_moved(target, field, grid).values for field in orbit.fields]).amax(0)
    return named.outlining(Volume(depth, grid), 0.0, image.z)


def _moved(target: Structure, field: DisplacementField, grid: Grid) -> Volume:
    nodes = Grid.covering(grid.low, grid.high, max(2.5, 2 * grid.spacing[0]), grid.frame)
    origins = field.approximate_preimage(nodes.points(field.device))
    return target.depth_on(grid, DisplacementField.from_positions(origins, nodes, nodes.frame))


def _convolved(values: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """With one of odd sizes. scipy.signal has this, but takes longer to import than all else here to compute."""
    half = np.array(kernel.shape) // 2
    shape = [fft.next_fast_len(int(n), True) for n in values.shape + 2 * half]
    whole = fft.irfftn(fft.rfftn(values, shape) * fft.rfftn(kernel, shape), shape)
    return np.asarray(whole[tuple(map(slice, half, half + values.shape))])


def _some(points: Tensor) -> Tensor:
    """With the outermost along each axis."""
    chosen = torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[:POINTS].to(points.device)
    return points[torch.cat([chosen, points.argmin(0), points.argmax(0)])]
