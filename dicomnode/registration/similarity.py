"""The likelihood of a scan, given the planning CT and where its tissue lies.

    scan(x + u(x)) = gain(x) * ct(x) + offset(x) + scale(x) * Student-t noise

Gain, offset and scale vary slowly, so they absorb shading and not anatomy. The heavy tails let
streaks, and gas that came or went, be outliers.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from dicomnode.errors import Refusal
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.sampling import gradient, resample, sample
from dicomnode.geometry.transforms import RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.registration.images import Reference, Scan

DEGREES_OF_FREEDOM = 4.0
WINDOW_MM = 12.0  # sigma of the window for gain, offset and scale
GAIN_PRIOR_HU = 40.0  # with less contrast than this in a window, the gain stays near 1
NOISE_FLOOR_HU = 4.0
EDGE_MM = 0.3  # two scanners draw the same edge differently by about this much
VOXELS_PER_OBSERVATION = 5.0  # in blur widths, along each axis: neighbouring residuals are not independent


class Likelihood:
    """Evaluated at the voxel centres of an even grid in the planning frame, at one resolution.

    Displacements are shaped (z, y, x, 3). `adapt` estimates the slow fields and must come first;
    between two calls of it, the energy is one fixed function.
    """

    def __init__(
        self, reference: Reference, scan: Scan, to_scan: RigidTransform, grid: Grid, blur_mm: float
    ) -> None:
        self.grid, self._to_scan, self._blur_mm = grid, to_scan, blur_mm
        self._windows = Grid.covering(grid.low, grid.high, WINDOW_MM / 1.5, grid.frame)
        self._window_mm = max(WINDOW_MM, 4 * blur_mm)
        self._view_depth = scan.view_depth

        points = grid.points(reference.image.device)
        low, high = (points.new_tensor(end) for end in (reference.image.grid.low, reference.image.grid.high))
        in_ct = ((points >= low + blur_mm) & (points <= high - blur_mm)).all(-1)
        self._used = (in_ct & (reference.near_body.resampled_to(grid).values > 0.5)).flatten().nonzero()[:, 0]
        self._points = points.view(-1, 3)[self._used]
        ct = _at_resolution(reference.image, grid, blur_mm)
        self._ct = ct.flatten()[self._used]
        self._ct_slope = gradient(ct[None], grid)[0].flatten(1).T[self._used]

        low, high = scan.view.grid.box_of(scan.view.numpy() > 0)
        self._scan_grid = Grid.covering(low, high, 0.75 * grid.spacing[0], scan.image.grid.frame)
        self._scan = _at_resolution(scan.image, self._scan_grid, blur_mm)[None]
        self._scan_slope = gradient(self._scan, self._scan_grid)[0]

    def _positions(self, displacement: Tensor) -> Tensor:
        return self._to_scan(self._points + displacement.view(-1, 3)[self._used])

    def _scan_at(self, positions: Tensor) -> Tensor:
        return sample(self._scan, self._scan_grid, positions)[:, 0]

    def _dense(self, values: Tensor) -> Tensor:
        """(used point, channel) values on the whole grid."""
        dense = values.new_zeros(int(np.prod(self.grid.shape)), values.shape[1])
        return dense.index_copy_(0, self._used, values).view(*self.grid.shape, -1)

    def _local_means(self, weight: Tensor, *terms: Tensor) -> Tensor:
        weighted = self._dense(torch.stack([weight, *(weight * term for term in terms)], dim=1))
        sums = resample(weighted.movedim(-1, 0), self.grid, self._windows, self._window_mm)
        return resample(sums[1:] / (sums[0] + 1e-9), self._windows, self.grid).flatten(1)[:, self._used]

    def adapt(self, displacement: Tensor) -> None:
        positions = self._positions(displacement)
        # Blurring mixes the padding into what lies near the edge of the field of view.
        seen = ((self._view_depth.sample(positions, 0.0) - 1.5 * self._blur_mm) / 2).clamp(0, 1)
        if seen.sum() * self.grid.spacing.prod() < 20_000:
            raise Refusal(
                "The two images share less than 20 cc of the patient. Check that they show the same "
                "anatomy and that the REG belongs to them."
            )
        ct, scan = self._ct, self._scan_at(positions)
        ct_mean, scan_mean, ct2, scan2, product = self._local_means(seen, ct, scan, ct**2, scan**2, ct * scan)
        ct_var, scan_var = (ct2 - ct_mean**2).clamp(min=0), (scan2 - scan_mean**2).clamp(min=0)
        covariance = product - ct_mean * scan_mean
        self._gain = ((covariance + GAIN_PRIOR_HU**2) / (ct_var + GAIN_PRIOR_HU**2)).clamp(0.3, 2.0)
        self._expected = scan_mean + self._gain * (ct - ct_mean)
        (spread,) = self._local_means(seen, (scan - self._expected).abs())
        edges = (EDGE_MM * self._gain) ** 2 * self._ct_slope.square().sum(1)
        self._variance = spread**2 + edges + NOISE_FLOOR_HU**2
        self._weight = seen * min(1.0, (self.grid.spacing[0] / (VOXELS_PER_OBSERVATION * self._blur_mm)) ** 3)

        contrast = seen * ct_var / (ct_var + GAIN_PRIOR_HU**2)
        local = covariance / (ct_var * scan_var + 1).sqrt()
        self.correlation = float((contrast * local).sum() / contrast.sum().clamp(min=1e-9))

    def energy(self, displacement: Tensor) -> float:
        residual = self._scan_at(self._positions(displacement)) - self._expected
        terms = self._weight * torch.log1p(residual**2 / (DEGREES_OF_FREEDOM * self._variance))
        return float((DEGREES_OF_FREEDOM + 1) / 2 * terms.sum(dtype=torch.float64))

    def linearised(self, displacement: Tensor) -> tuple[Tensor, Tensor]:
        """The energy's gradient at each point, and slopes whose outer products sum to its Hessian."""
        positions = self._positions(displacement)
        residual = self._scan_at(positions) - self._expected
        rotation = positions.new_tensor(self._to_scan.matrix[:3, :3])
        slope = sample(self._scan_slope, self._scan_grid, positions) @ rotation
        precision = self._weight * (DEGREES_OF_FREEDOM + 1) / (DEGREES_OF_FREEDOM * self._variance + residual**2)
        # The scan's noise has slopes too, which are no information: the Hessian takes the CT's.
        informative = (precision.sqrt() * self._gain)[:, None] * self._ct_slope
        return self._dense((precision * residual)[:, None] * slope), self._dense(informative)


def _at_resolution(image: Volume, grid: Grid, blur_mm: float) -> Tensor:
    """Blurred so that, with the blur of its own voxels, it has about the given one."""
    return image.resampled_to(grid, np.sqrt(np.maximum(blur_mm**2 - (0.4 * image.grid.spacing) ** 2, 0))).values
