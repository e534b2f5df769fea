"""The likelihood of a scan, given the planning CT and where its tissue lies.

    scan(x + u(x)) = gain(x) * softened ct(x) + offset(x) + scale(x) * Student-t noise

Gain, offset and scale vary slowly, so they absorb shading and not anatomy. The heavy tails let
streaks, and gas that came or went, be outliers. The softening, one number for each axis, is the
difference in the two scanners' sharpness, which would otherwise be read as a shift of the skin.

The scan's values are the data and stay put; it is the CT that moves against them. Forces therefore
come from edges of the CT alone, and an artefact, which has no edge there, cannot push tissue away.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dicomnode.errors import Refusal
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.sampling import Resampling, among, bands, gradient
from dicomnode.geometry.scatter import put, take, take_between
from dicomnode.geometry.transforms import RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.registration.autocorrelation import autocorrelation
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

    residual: Tensor
    gain: Tensor
    spread: Tensor  # the variance times the degrees of freedom
    weight: Tensor  # of log(1 + residual^2 / spread) in the energy


class Likelihood:
    """Evaluated at the voxel centres of an even grid in the planning frame, at one resolution.

    Vectors are shaped (3, point), at the `voxels` that it uses. `adapt` reads the scan where a displacement puts
    them and estimates the slow fields. Until its next call the energy is one fixed function, which holds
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
        windows = Grid.covering(grid.low, grid.high, WINDOW_MM / 1.5, grid.frame)
        # The first step to the windows and the last one back are along y, and are taken at the points alone.
        rows_of_windows, window_mm = replace(grid, y=windows.y), max(WINDOW_MM, 4 * blur_mm)
        self._along_y = bands(grid, windows, window_mm, False)[1]
        self._to_windows = Resampling(rows_of_windows, windows, [window_mm, 0, window_mm])
        self._from_windows = Resampling(windows, rows_of_windows)
        self._view_depth = scan.view_depth
        self._sharpness_mm = max(blur_mm, 0.4 * coarser_voxel_mm(reference, scan))

        near, device = reference.near_body.resampled_to(grid).values > 0.5, reference.image.device
        in_ct, used = grid.window(reference.image.grid.low + blur_mm, reference.image.grid.high - blur_mm), near & False
        if in_ct:
            used[in_ct] = (near & within)[in_ct]
        self.voxels = used.flatten().nonzero()[:, 0]
        self.points = take(grid.points(device).movedim(-1, 0), self.voxels)
        self.ct_image = _at_resolution(reference.image, grid, blur_mm)
        values = self.ct_image.values
        (self._ct,), self._ct_slope = (take(v, self.voxels) for v in (values[None], gradient(values[None], grid)[0]))
        bends = [values.diff(2, k, values.narrow(k, 0, 1), values.narrow(k, -1, 1)) for k in range(3)]
        self._ct_bend = torch.cat([take(bend[None], self.voxels) for bend in bends])
        self._edges, self._softening = EDGE_MM**2 * self._ct_slope.square().sum(0), values.new_zeros(3)

        # Values go into the same places each time, so the others stay zero. A lag must not wrap to another row.
        self._lags = int(LONGEST_CORRELATION_MM / grid.spacing[0])
        _, height, width = grid.shape
        rows = self.voxels // width
        self._spaced = values.new_zeros(3, len(grid.z), height + self._lags, width + self._lags)
        self._spaced_voxels = self.voxels + self._lags * (rows + rows // height * (width + self._lags))
        below, shares = among(grid.y, windows.y)
        moved = (
            np.arange(len(grid.z))[:, None] * (len(windows.y) - height) + below - np.arange(height)
        ).ravel() * width
        self._among_windows = (
            self.voxels + rows.new_tensor(moved)[rows],
            width,
            values.new_tensor(np.tile(shares, len(grid.z)))[rows],
        )

        low, high = scan.view.grid.box_of(scan.view.numpy() > 0)
        scan_grid = Grid.covering(low, high, 0.75 * grid.spacing[0], scan.image.grid.frame)
        self._scan = _at_resolution(scan.image, scan_grid, blur_mm)

    def dense(self, values: Tensor) -> Tensor:
        """(channel, point) values on the whole grid."""
        return put(values, self.voxels, values.new_zeros(len(values), *self.grid.shape))

    def _local_sums(self, *terms: Tensor) -> Tensor:
        return self._to_windows(self._along_y.of_sparse(terms, self.voxels, self.grid.shape))

    def _local_means(self, *weighted: Tensor) -> Tensor:
        """Of terms that are multiplied by how well each point is seen."""
        return take_between(
            self._from_windows(self._local_sums(*weighted) / self._seen_in_windows), *self._among_windows
        )

    def adapt(self, displacement: Tensor) -> None:
        self._adapted, positions = displacement, self._to_scan((self.points + displacement).T)
        # The rim of the field of view is unreliable, and blurring mixes the padding into it.
        seen = self._view_depth.sample(positions, 0.0).sub_(1.5 * self._blur_mm).div_(RIM_MM).clamp_(0, 1)
        if seen.sum() * self.grid.spacing.prod() < 20_000:
            raise Refusal(
                "The two images share less than 20 cc of the patient, away from their edges. Check that the scan is "
                "at least 3 cm long, that they show the same anatomy, and that the REG belongs to them."
            )
        self._seen_in_windows = self._local_sums(seen) + 1e-9
        ct, scan = torch.addmv(self._ct, self._ct_bend.T, self._softening), self._scan.sample(positions)
        seen_ct = seen * ct
        ct_mean, scan_mean, ct_square, product = self._local_means(seen_ct, seen * scan, seen_ct * ct, seen_ct * scan)
        ct_var = ct_square.addcmul_(ct_mean, ct_mean, value=-1).clamp_(min=0)
        covariance = product.addcmul_(ct_mean, scan_mean, value=-1)
        self._gain = covariance.add_(GAIN_PRIOR_HU**2).div_(ct_var + GAIN_PRIOR_HU**2).clamp_(0.3, 2.0)
        detail = (ct - ct_mean).mul_(self._gain)
        residual = (scan - scan_mean).sub_(detail)
        for _ in range(2):  # a window's mean lags behind the steep shading at the rim; these catch up
            residual -= self._local_means(seen * residual)[0]
        self._residual = residual
        (spread,) = self._local_means(residual.abs().mul_(seen))
        self._variance = spread.square_().addcmul_(self._gain.square(), self._edges).add_(NOISE_FLOOR_HU**2)
        self._compared = seen, detail, residual, ct_var
        if self._robust:
            self._soften(seen)
        else:
            self._gain, self._residual = torch.ones_like(ct), scan - ct
            self._variance = self._gain * ((seen * self._residual**2).sum() / seen.sum() + NOISE_FLOOR_HU**2)
        spread = self._freedom * self._variance
        self._precision = torch.addcmul(spread, self._residual, self._residual).reciprocal_().mul_(seen)
        self.temperature = self._points_per_observation()
        self.fit = Fit(self._residual, self._gain, spread, seen * ((self._freedom + 1) / 2 / self.temperature))

    def _points_per_observation(self) -> float:
        """Neighbouring points' forces are not independent: the product of their correlation lengths along the axes."""
        forces = (self._precision * self._gain).mul_(self._residual) * self._ct_slope
        scores = put(forces, self._spaced_voxels, self._spaced).flatten(1)
        power, *sums = autocorrelation(
            scores, np.r_[0, np.outer(self._spaced.stride()[1:], np.arange(1, self._lags + 1)).flat]
        )
        agreements = np.reshape(sums, (3, -1))
        count = float(np.prod(1 + 2 * (agreements * (agreements > 0).cumprod(1)).sum(1) / (power + 1e-12)))
        return min(count * ABSORBED, max(1.0, MOST_BLURS * self._sharpness_mm / self.grid.spacing[0]) ** 3)

    def correlation(self) -> float:
        """The local correlation of the two images' detail, once shading is out, where the CT has any."""
        seen, detail, residual, ct_var = self._compared
        products = detail**2, (detail + residual) ** 2, detail * (detail + residual)
        ct_power, scan_power, shared = self._local_means(*(seen * product for product in products))
        contrast = seen * ct_var / (ct_var + GAIN_PRIOR_HU**2)
        local = shared / (ct_power * scan_power + 1).sqrt()
        return float((contrast * local).sum() / contrast.sum().clamp(min=1e-9))

    def _soften(self, seen: Tensor) -> None:
        """One step of weighted least squares. The gain follows at the next `adapt`."""
        terms = self._gain * self._ct_bend
        weighted = terms * (seen / (DEGREES_OF_FREEDOM * self._variance).addcmul_(self._residual, self._residual))
        sums = torch.stack([row @ term for row in weighted for term in (*terms, self._residual)]).view(3, 4)
        step = torch.linalg.solve(sums[:, :3] + torch.eye(3, device=seen.device), sums[:, 3])
        softening = (self._softening + step).clamp(*SOFTENING)
        self._residual = torch.addmv(self._residual, terms.T, self._softening - softening)
        self._softening = softening

    def energy(self, displacement: Tensor | None = None) -> float:
        """By default, of the adapted displacement."""
        residual = self._residual
        if displacement is not None:
            moved = self.ct_image.sample((self._adapted - displacement).add_(self.points).T)
            residual = torch.addcmul(residual, self._gain, moved.sub_(self._ct), value=-1)
        return float(residual.square().div_(self.fit.spread).log1p_().mul_(self.fit.weight).sum(dtype=torch.float64))

    def linearised(self) -> tuple[Tensor, Tensor]:
        """At the adapted displacement: the energy's gradient, and slopes whose outer products are its Hessian."""
        root = (self._precision * ((self._freedom + 1) / self.temperature)).sqrt_()
        slopes = (root * self._gain) * self._ct_slope
        return root.mul_(self._residual) * slopes, slopes


def _at_resolution(image: Volume, grid: Grid, blur_mm: float) -> Volume:
    """Blurred so that, with the blur of its own voxels, it has about the given one."""
    return image.resampled_to(grid, np.sqrt(np.maximum(blur_mm**2 - (0.4 * image.grid.spacing) ** 2, 0)))
