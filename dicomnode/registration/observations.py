"""The likelihood as the sampler sees it: one fixed function, on the image points that say most."""

from __future__ import annotations

import torch
from torch import Tensor

from dicomnode.geometry.compiled import compiles
from dicomnode.registration import kernels
from dicomnode.registration.mode import Mode

POINTS_PER_CUBE = 30


class Observations:
    """Gain, offset, noise and temperature stay as they are at the mode, and so does the weight of each outlier.

    A step from the mode changes the deformed CT by c, and a point's squared residual by 2 r c + c^2. The first
    term is taken to first order, as the constant force of all points: beyond that it is only noise, with false
    minima that trap a chain. The second is exact, on points that are kept in proportion to what they say.
    """

    def __init__(self, mode: Mode, generator: torch.Generator) -> None:
        likelihood, mesh, self._sites, self._mode = mode.likelihood, mode.points.mesh, mode.sites, mode.displacement
        fit, grid = likelihood.fit, likelihood.grid
        force, slopes = likelihood.linearised()
        # By the size of the slope and not its square, or the skin would leave no points for the soft tissue.
        says = slopes.square().sum(0).sqrt()
        chance = (says * (POINTS_PER_CUBE * len(mesh.cells) / (says.sum() + 1e-12))).clamp(max=1)
        kept = (torch.rand(len(chance), generator=generator).to(chance.device) < chance).nonzero()[:, 0]
        self._kept, self._count = kept, len(says)

        self._spacing_mm, image = float(grid.spacing[0]), likelihood.ct_image.values
        self._image = torch.nn.functional.pad(image[None], (1,) * 6, "replicate")[0]
        positions = likelihood.points.T[kept].contiguous()
        self._nodes, self._shares = mesh.locate(positions)
        self._index = grid.index(positions).round() + 1
        value, self._slope = self._interpolated(self._index)
        precision = (2 * fit.weight / (fit.spread + fit.residual**2))[kept] / chance[kept]
        self._terms = torch.stack([value, fit.gain[kept] * precision.sqrt()], dim=1)
        self._tilt = mode.sites.gradient(force)

    def __call__(self, displacement: Tensor) -> tuple[Tensor, Tensor]:
        """The energy and its gradient, for each of (chain, node, 3) displacements."""
        further = displacement - self._mode
        if compiles(further):
            constants = self._nodes, self._shares, self._index, self._terms, self._image, self._spacing_mm
            energy, gradient = kernels.mismatch(further, *constants)
        else:
            energy, gradient = self.mismatched(further)
        return energy + (further * self._tilt).sum((1, 2), dtype=torch.float64), gradient + self._tilt

    def mismatched(self, further: Tensor) -> tuple[Tensor, Tensor]:
        """The twin of `kernels.mismatch`."""
        moved = (further[:, self._nodes] * self._shares[..., None]).sum(2)
        value, slope = self._interpolated(self._index - moved / self._spacing_mm)
        at_mode, gain = self._terms.T
        residual = gain * (at_mode - value)
        force = (gain * residual)[..., None] * slope
        by_node = (force[:, :, None] * self._shares[..., None]).flatten(1, 2)
        gradient = torch.zeros_like(further).index_add_(1, self._nodes.flatten(), by_node)
        return residual.square().sum(1, dtype=torch.float64) / 2, gradient

    def _interpolated(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """The CT and its slope per mm, by a quadratic B-spline: the kinks of linear interpolation stall a sampler."""
        depth, height, width = self._image.shape
        index = index.nan_to_num(1.0).clamp(min=1).minimum(index.new_tensor([width, height, depth]) - 2)
        nearest = (index + 0.5).floor()
        t, (x, y, z) = index - nearest, nearest.long().unbind(-1)
        steps = torch.arange(-1, 2, device=index.device)
        around = (steps[:, None, None] * height + steps[:, None]) * width + steps
        cube = self._image.flatten()[((z * height + y) * width + x)[..., None, None, None] + around]
        wx, wy, wz = torch.stack([(0.5 - t) ** 2 / 2, 0.75 - t**2, (0.5 + t) ** 2 / 2], dim=-1).unbind(-2)
        dx, dy, dz = (torch.stack([t - 0.5, -2 * t, t + 0.5], dim=-1) / self._spacing_mm).unbind(-2)

        def summed(along_x: Tensor, along_y: Tensor, along_z: Tensor) -> Tensor:
            return (((cube * along_x[..., None, None, :]).sum(-1) * along_y[..., None, :]).sum(-1) * along_z).sum(-1)

        return summed(wx, wy, wz), torch.stack([summed(dx, wy, wz), summed(wx, dy, wz), summed(wx, wy, dz)], dim=-1)

    def hessian(self) -> Tensor:
        """Gauss-Newton element matrices at the mode."""
        slopes = self._slope.new_zeros(3, self._count)
        slopes[:, self._kept] = (self._terms[:, 1:] * self._slope).T
        return self._sites.hessian(slopes)
