"""The likelihood of a scan, given the planning CT and where its tissue lies.

    scan(x + u(x)) = gain(x) * softened ct(x) + offset(x) + scale(x) * Student-t noise

Gain, offset and scale vary slowly, so they absorb shading and not anatomy. The heavy tails let
streaks, and gas that came or went, be outliers. The softening, one number for each axis, is the
difference in the two scanners' sharpness, which would otherwise be read as a shift of the skin.

The scan's values are the data and stay put; it is the CT that moves against them. Forces therefore
come from edges of the CT alone, and an artefact, which has no edge there, cannot push tissue away.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dicomnode.errors import Refusal
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.sampling import gradient, resample
from dicomnode.geometry.transforms import RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.registration.images import Reference, Scan, coarser_voxel_mm

DEGREES_OF_FREEDOM = 4.0
WINDOW_MM = 12.0  # sigma of the window for gain, offset and scale
GAIN_PRIOR_HU = 40.0  # with less contrast than this in a window, the gain stays near 1
NOISE_FLOOR_HU = 4.0
RIM_MM = 6.0
EDGE_MM = 0.3  # two scanners draw the same edge differently by about this much
SOFTENING = (-0.15, 0.33)  # the least and most of a second difference that is added; a third makes a box filter
ABSORBED = 2.0  # the fit has absorbed the smoothest part of the noise, so the residuals understate its correlation
# Forces that agree over more widths of the images' blur than this are not noise, but tissue that is still out of place.
MOST_BLURS = 7.0
GAUSSIAN = 1000.0  # degrees of freedom that make the noise so
LONGEST_CORRELATION_MM = 10.0  # residuals that agree over more than this are shading, which the offset takes


@dataclass(frozen=True, eq=False)
class Fit:
    """The likelihood's state at each point that it uses."""

    voxels: Tensor  # the points' numbers in the grid
    residual: Tensor
    gain: Tensor
    spread: Tensor  # the variance times the degrees of freedom
    weight: Tensor  # of log(1 + residual^2 / spread) in the energy


class Likelihood:
    """Evaluated at the voxel centres of an even grid in the planning frame, at one resolution.

    Displacements are shaped (z, y, x, 3). `adapt` reads the scan where a displacement puts the points
    and estimates the slow fields. Until its next call the energy is one fixed function, which holds
    for displacements near that one.

    Without `robust` it is the paper's sum of squared differences: no gain or offset, and one Gaussian noise.
    """

    def __init__(
        self,
        reference: Reference,
        scan: Scan,
        to_scan: RigidTransform,
        grid: Grid,
        blur_mm: float,
        within: Tensor | bool = True,
        robust: bool = True,
    ) -> None:
        self.grid, self._to_scan, self._blur_mm, self._robust = grid, to_scan, blur_mm, robust
        self._freedom = DEGREES_OF_FREEDOM if robust else GAUSSIAN
        self._windows = Grid.covering(grid.low, grid.high, WINDOW_MM / 1.5, grid.frame)
        self._window_mm = max(WINDOW_MM, 4 * blur_mm)
        self._view_depth = scan.view_depth
        self._sharpness_mm = max(blur_mm, 0.4 * coarser_voxel_mm(reference, scan))

        points = grid.points(reference.image.device)
        first, last = (points.new_tensor(end) for end in (reference.image.grid.low, reference.image.grid.high))
        in_ct = ((points >= first + blur_mm) & (points <= last - blur_mm)).all(-1) & within
        self._used = (in_ct & (reference.near_body.resampled_to(grid).values > 0.5)).flatten().nonzero()[:, 0]
        self._points = points.view(-1, 3)[self._used]
        self.ct_image = _at_resolution(reference.image, grid, blur_mm)
        self._ct = self.ct_image.values.flatten()[self._used]
        self._ct_slope = gradient(self.ct_image.values[None], grid)[0].flatten(1).T[self._used]
        values = self.ct_image.values
        bends = [values.diff(2, k, values.narrow(k, 0, 1), values.narrow(k, -1, 1)) for k in range(3)]
        self._ct_bend = torch.stack([bend.flatten()[self._used] for bend in bends], dim=1)
        self._softening = values.new_zeros(3)

        low, high = scan.view.grid.box_of(scan.view.numpy() > 0)
        scan_grid = Grid.covering(low, high, 0.75 * grid.spacing[0], scan.image.grid.frame)
        self._scan = _at_resolution(scan.image, scan_grid, blur_mm)

    def dense(self, values: Tensor) -> Tensor:
        """(used point, channel) values on the whole grid."""
        dense = values.new_zeros(int(np.prod(self.grid.shape)), values.shape[1])
        return dense.index_copy_(0, self._used, values).view(*self.grid.shape, -1)

    def _local_means(self, weight: Tensor, *terms: Tensor) -> Tensor:
        weighted = self.dense(torch.stack([weight, *(weight * term for term in terms)], dim=1))
        sums = resample(weighted.movedim(-1, 0), self.grid, self._windows, self._window_mm)
        return resample(sums[1:] / (sums[0] + 1e-9), self._windows, self.grid).flatten(1)[:, self._used]

    def adapt(self, displacement: Tensor) -> None:
        self._adapted = displacement.view(-1, 3)[self._used]
        positions = self._to_scan(self._points + self._adapted)
        # The rim of the field of view is unreliable, and blurring mixes the padding into it.
        seen = ((self._view_depth.sample(positions, 0.0) - 1.5 * self._blur_mm) / RIM_MM).clamp(0, 1)
        if seen.sum() * self.grid.spacing.prod() < 20_000:
            raise Refusal(
                "The two images share less than 20 cc of the patient, away from their edges. Check that the scan is "
                "at least 3 cm long, that they show the same anatomy, and that the REG belongs to them."
            )
        ct, scan = self._ct + self._ct_bend @ self._softening, self._scan.sample(positions)
        ct_mean, scan_mean, ct_square, product = self._local_means(seen, ct, scan, ct**2, ct * scan)
        ct_var = (ct_square - ct_mean**2).clamp(min=0)
        covariance = product - ct_mean * scan_mean
        self._gain = ((covariance + GAIN_PRIOR_HU**2) / (ct_var + GAIN_PRIOR_HU**2)).clamp(0.3, 2.0)
        residual = scan - scan_mean - self._gain * (ct - ct_mean)
        for _ in range(2):  # a window's mean lags behind the steep shading at the rim; these catch up
            residual -= self._local_means(seen, residual)[0]
        self._residual = residual
        (spread,) = self._local_means(seen, residual.abs())
        edges = (EDGE_MM * self._gain) ** 2 * self._ct_slope.square().sum(1)
        self._variance = spread**2 + edges + NOISE_FLOOR_HU**2
        self._compared = seen, self._gain * (ct - ct_mean), residual, ct_var
        if self._robust:
            self._soften(seen)
        else:
            self._gain, self._residual = torch.ones_like(ct), scan - ct
            self._variance = self._gain * ((seen * self._residual**2).sum() / seen.sum() + NOISE_FLOOR_HU**2)
        self.temperature = self._points_per_observation(seen)
        spread, weight = self._freedom * self._variance, seen * ((self._freedom + 1) / 2 / self.temperature)
        self.fit = Fit(self._used, self._residual, self._gain, spread, weight)

    def _points_per_observation(self, seen: Tensor) -> float:
        """Neighbouring points' forces are not independent: the product of their correlation lengths along the axes."""
        spread = self._freedom * self._variance
        scores = self.dense(
            (seen * self._gain * self._residual / (spread + self._residual**2))[:, None] * self._ct_slope
        )
        power, count = float(scores.square().sum()) + 1e-12, 1.0
        for axis, size in enumerate(self.grid.shape):
            length = 1.0
            for lag in range(1, min(size, int(LONGEST_CORRELATION_MM / self.grid.spacing[0]) + 1)):
                agreement = float((scores.narrow(axis, lag, size - lag) * scores.narrow(axis, 0, size - lag)).sum())
                if agreement <= 0:
                    break
                length += 2 * agreement / power
            count *= length
        return min(count * ABSORBED, max(1.0, MOST_BLURS * self._sharpness_mm / self.grid.spacing[0]) ** 3)

    def correlation(self) -> float:
        """The local correlation of the two images' detail, once shading is out, where the CT has any."""
        seen, detail, residual, ct_var = self._compared
        ct_power, scan_power, shared = self._local_means(
            seen, detail**2, (detail + residual) ** 2, detail * (detail + residual)
        )
        contrast = seen * ct_var / (ct_var + GAIN_PRIOR_HU**2)
        local = shared / (ct_power * scan_power + 1).sqrt()
        return float((contrast * local).sum() / contrast.sum().clamp(min=1e-9))

    def _soften(self, seen: Tensor) -> None:
        """One step of weighted least squares. The gain follows at the next `adapt`."""
        terms = self._gain[:, None] * self._ct_bend
        weighted = terms.T * (seen / (DEGREES_OF_FREEDOM * self._variance + self._residual**2))
        step = torch.linalg.solve(weighted @ terms + torch.eye(3, device=seen.device), weighted @ self._residual)
        softening = (self._softening + step).clamp(*SOFTENING)
        self._residual = self._residual - terms @ (softening - self._softening)
        self._softening = softening

    def energy(self, displacement: Tensor) -> float:
        further = displacement.view(-1, 3)[self._used] - self._adapted
        residual = self._residual - self._gain * (self.ct_image.sample(self._points - further) - self._ct)
        return float((self.fit.weight * torch.log1p(residual**2 / self.fit.spread)).sum(dtype=torch.float64))

    def linearised(self) -> tuple[Tensor, Tensor]:
        """At the adapted displacement: the energy's gradient, and slopes whose outer products are its Hessian."""
        root = (2 * self.fit.weight / (self.fit.spread + self._residual**2)).sqrt()
        slopes = (root * self._gain)[:, None] * self._ct_slope
        return self.dense((root * self._residual)[:, None] * slopes), self.dense(slopes)


def _at_resolution(image: Volume, grid: Grid, blur_mm: float) -> Volume:
    """Blurred so that, with the blur of its own voxels, it has about the given one."""
    return image.resampled_to(grid, np.sqrt(np.maximum(blur_mm**2 - (0.4 * image.grid.spacing) ** 2, 0)))
