"""How far the anatomy of each fraction may have been from that of the CBCT that stands for it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from dicomnode.dose.accumulation import Accumulation
from dicomnode.geometry.ensemble import by_node, resampled
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.noise import SmoothNoise
from dicomnode.geometry.sampling import resample
from dicomnode.registration.posterior import UNSEEN_CORRELATION_MM, UNSEEN_MM, unseen_variance

LATTICE_MM, MOST_NODES = 10.0, 30_000
# The stated prior for a day without a CBCT, along each axis. It counts as much as two differences between CBCTs.
SHIFT_MM, DEFORMATION_MM, PRIOR_DIFFERENCES = 1.2, 1.6, 2.0
DEFORMATION_CORRELATION_MM = 30.0
DRIFT = 0.1  # the variance that lasting change adds with each fraction, as a share of one day's own


class Variation:
    """Sampled displacements, to be added to the most likely ones, shaped (sample, 3, z, y, x) on a lattice.

    A day's anatomy is the patient's own offset, plus a random walk, plus that day's own variation. A fraction
    without a CBCT is drawn from that process, given all the CBCTs.
    """

    def __init__(self, accumulation: Accumulation, shared: float, generator: torch.Generator) -> None:
        """`shared` is the share of a registration's error variance that all the course's registrations have."""
        self._accumulation, self._shared, self._generator = accumulation, shared, generator
        posteriors, dose, body = accumulation.posteriors, accumulation.plan.grid, accumulation.fields[0].grid
        low, high = np.maximum(dose.low, body.low), np.minimum(dose.high, body.high)
        step = max(LATTICE_MM, float(np.cbrt(np.abs(np.prod(high - low)) / MOST_NODES)))
        self.lattice, self.count = Grid.covering(low, high, step, dose.frame), len(posteriors[0].samples)
        self._modes = torch.stack([mode.resampled_to(self.lattice).vectors for mode in accumulation.fields])
        self._imaged = torch.stack([p.imaged.resampled_to(self.lattice).values for p in posteriors])
        self._inside = accumulation.body.resampled_to(self.lattice).values
        self._shift_mm, self._deformation_mm = self._day_to_day()

    @property
    def shift_mm(self) -> float:
        return float(self._shift_mm.square().mean().sqrt())

    @property
    def deformation_mm(self) -> float:
        """The root mean square over the patient and the axes."""
        return float(((self._deformation_mm**2).mean(0) * self._inside).sum() / (self._inside.sum() + 1e-9)) ** 0.5

    def _day_to_day(self) -> tuple[Tensor, Tensor]:
        """The deviation along each axis of the whole patient's shift, and at each node of the rest."""
        gaps = self._modes.new_tensor(np.diff(self._accumulation.schedule.places))
        changes = self._modes.diff(dim=0) / (2 + DRIFT * gaps).sqrt().view(-1, 1, 1, 1, 1)
        seen = (self._inside * (self._imaged[1:] * self._imaged[:-1] > 0.99))[:, None]
        voxels = seen.sum((2, 3, 4), keepdim=True)
        shifts = (changes * seen).sum((2, 3, 4), keepdim=True) / voxels.clamp(min=1e-9)
        shift = (PRIOR_DIFFERENCES * SHIFT_MM**2 + shifts.square().sum(0)) / (PRIOR_DIFFERENCES + (voxels > 0).sum())
        sums = torch.cat([((changes - shifts) ** 2 * seen).sum(0), seen.sum(0), self._inside[None]])
        near = resample(sums, self.lattice, self.lattice, 20.0)
        weight = PRIOR_DIFFERENCES * near[4] + 1e-6
        return shift.sqrt(), ((weight * DEFORMATION_MM**2 + near[:3]) / (weight + near[3])).sqrt()

    def _lasting_mm(self, daily_mm: Tensor) -> Tensor:
        """Beyond the CBCTs, along each axis: half from the stated prior, and half from what they show elsewhere."""
        prior = UNSEEN_MM**2 - SHIFT_MM**2 - DEFORMATION_MM**2
        seen = self._inside * (self._imaged > 0.99).all(0)
        squares = (self._modes.mean(0) ** 2 - daily_mm**2 / len(self._modes)) * seen
        shown = (squares.sum((1, 2, 3), keepdim=True) + 1e-6 * prior) / (seen.sum() + 1e-6)
        return ((prior + shown.clamp(min=0)) / 2).sqrt()

    def _registration_error(self, number: int) -> Tensor:
        posterior = self._accumulation.posteriors[number]
        return resampled(posterior.deviations(), posterior.mesh.nodes, self.lattice)

    def __iter__(self) -> Iterator[Tensor]:
        """For every planned fraction in turn."""
        schedule, device, generator = self._accumulation.schedule, self._modes.device, self._generator
        # One planning CT and one algorithm serve all CBCTs, so a part of their error never averages out. It is
        # drawn as their errors are, from other samples. Nor does a lasting change where no CBCT shows it.
        used = sorted(set(schedule.images))
        common = self._registration_error(used[0]).mul_(self._imaged[used[0]])
        for k in used[1:]:
            common.addcmul_(self._registration_error(k), self._imaged[k])
        common = by_node(common.div_((self._imaged[used].square().sum(0) + 1e-6).sqrt()).roll(self.count // 2, 0))
        far = SmoothNoise(self.lattice, UNSEEN_CORRELATION_MM, device)
        daily_mm = torch.hypot(self._shift_mm, self._deformation_mm)
        lasting = far.draw(self.count, generator).mul_(self._lasting_mm(daily_mm))

        unimaged = [j for j, number in enumerate(schedule.images) if schedule.places[number] != j]
        weights, root = (self._modes.new_tensor(m) for m in _given_the_images(unimaged, schedule.places))
        noise = SmoothNoise(self.lattice, DEFORMATION_CORRELATION_MM, device)
        white = noise.white(len(unimaged), self.count, generator=generator)
        shifts = torch.randn(len(unimaged), self.count, 3, 1, 1, 1, generator=generator).to(device)

        latest = None
        for fraction, number in enumerate(schedule.images):
            if number != latest:
                latest, imaged = number, self._imaged[number]
                error = self._registration_error(number).mul_((1 - self._shared) ** 0.5 * imaged)
                error.addcmul_(common, imaged, value=self._shared**0.5)
                error.addcmul_(
                    far.draw(self.count, generator).mul_(daily_mm).add_(lasting), unseen_variance(imaged).sqrt()
                )
            if fraction not in unimaged:
                yield error
                continue
            k = unimaged.index(fraction)
            expected = torch.tensordot(weights[k], self._modes, 1) - self._modes[number]
            varied = noise.fields(torch.tensordot(root[k, : k + 1], white[: k + 1], 1)).mul_(self._deformation_mm)
            yield varied.add_(by_node(self._shift_mm * torch.tensordot(root[k], shifts, 1))).add_(error).add_(expected)


def _given_the_images(unimaged: list[int], places: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Each CBCT's weight in the mean of each unimaged fraction, and a root of their covariance, in days' variance."""
    times, count = np.r_[places, unimaged] - min(0, *places), len(places)
    covariance = 1e6 + DRIFT * np.minimum.outer(times, times) + np.eye(len(times))  # 1e6: any offset is possible
    weights = np.linalg.solve(covariance[:count, :count], covariance[:count, count:]).T
    return weights, np.linalg.cholesky(covariance[count:, count:] - weights @ covariance[:count, count:])
