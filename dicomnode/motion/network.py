"""The generator and the discriminator of Cao et al., and the cube of a CT that they see."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dicomnode.geometry.grid import Grid
from dicomnode.geometry.volume import Volume
from dicomnode.motion.anatomy import Thorax

UNIT_MM = 15.0  # a usual breath: amplitudes and fields are given to the networks in this unit
BOTTLENECK = 4  # voxels along an edge
FORMAT = 1


def lung_box(thorax: Thorax) -> np.ndarray:
    """The low and high corner of the lungs' box, extended to 2 cm below them and to the anterior skin."""
    grid = thorax.grid
    # Percentiles, since the trachea and the tips of the recesses come and go with the voxel size.
    low, high = np.percentile(grid.centres_of(thorax.lungs), [0.2, 99.8], axis=0) + np.array([[-10], [10]])
    window = grid.window(np.r_[low[0], grid.y[0], low[2]], high - [0, 0, 60])  # an arm or the chin is not the chest
    assert window is not None
    return np.array([[low[0], grid[window].box_of(thorax.body[window])[0][1], low[2] - 20], high])


def cube(box: np.ndarray, size: int, frame: str) -> Grid:
    return Grid.regular(box[0], (box[1] - box[0]) / (size - 1), size, frame)


def voxel_mm(size: int) -> float:
    """What a CT is reduced to before its cube is cut out, and its phases before they are registered."""
    return min(256 / size, 6.0)


def reduced(ct: Volume, size: int) -> Volume:
    return ct.coarsened(voxel_mm(size), (-1000, 1000))


def _block(convolution: nn.Conv3d) -> nn.Module:
    channels = convolution.out_channels
    return nn.Sequential(convolution, nn.GroupNorm(channels, channels), nn.LeakyReLU(0.2))


class Generator(nn.Module):
    """A U-Net from an end-exhale cube and an amplitude to where each voxel's tissue goes, in mm."""

    size: Tensor
    by_surface: Tensor  # whether the amplitude is the body surface's, and not the diaphragm's
    diaphragm_per_surface: Tensor  # among the patients that it was trained on; 0 if unknown
    deepest_mm: Tensor  # beyond the deepest breath that it has seen, motion grows in proportion
    validated: Tensor  # whether it beat every baseline on held-out patients

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        facts = {"by_surface": False, "diaphragm_per_surface": 0.0, "deepest_mm": 40.0, "validated": False}
        for name, value in {"format": FORMAT, "size": size, **facts}.items():
            self.register_buffer(name, torch.tensor(value))
        widths = [width * min(2**level, 8) for level in range(int(np.log2(size / BOTTLENECK)))]
        self.width, pairs = width, list(itertools.pairwise(widths))
        self.first = nn.Conv3d(4, width, 4, 2, 1)
        self.down = nn.ModuleList(_block(nn.Conv3d(fine, coarse, 4, 2, 1)) for fine, coarse in pairs)
        self.middle = nn.Conv3d(widths[-1], widths[-1], 3, padding=1)
        self.style = nn.Sequential(nn.Linear(1, widths[-1]), nn.LeakyReLU(0.2), nn.Conv1d(1, 2, 3, padding=1))
        self.narrow = nn.ModuleList(nn.Conv3d(coarse, fine, 1) for fine, coarse in pairs)
        self.up = nn.ModuleList(_block(nn.Conv3d(2 * fine, fine, 3, padding=1)) for fine, _ in pairs)
        self.last = nn.Conv3d(width, 3, 1)
        if not self.last.weight.is_meta:  # where it would import much of torch for nothing
            nn.init.normal_(self.last.weight, std=0.02)

    @classmethod
    def holding(cls, tensors: Mapping[str, Tensor]) -> Generator:
        with torch.device("meta"):
            generator = cls(int(tensors["size"]), len(tensors["first.weight"]))
        generator.load_state_dict(tensors, assign=True)
        return generator.float()

    def forward(self, hu: Tensor, amplitude_mm: float) -> Tensor:
        """(3, z, y, x) from (z, y, x). The output is a multiple of the amplitude, so none gives no motion."""
        depth_mm = amplitude_mm * (float(self.diaphragm_per_surface) if self.by_surface else 1.0)
        axis = torch.linspace(-1, 1, len(hu), device=hu.device)
        x = torch.stack([hu.clamp(-1000, 1000) / 1000, *torch.meshgrid(axis, axis, axis, indexing="ij")], dim=-1)
        skips = [functional.leaky_relu(self.first(x[None].movedim(-1, 1)), 0.2)]
        for down in self.down:
            skips.append(down(skips[-1]))
        condition = hu.new_tensor([[min(depth_mm, float(self.deepest_mm)) / UNIT_MM - 1]])
        gamma, beta = self.style(condition)[..., None, None, None]
        x = functional.leaky_relu((1 + gamma) * functional.instance_norm(self.middle(skips.pop())) + beta, 0.2)
        for narrow, up in zip(self.narrow[::-1], self.up[::-1], strict=True):
            x = up(torch.cat([_doubled(narrow(x)), skips.pop()], dim=1))
        return depth_mm * _doubled(self.last(x).contiguous())[0]


def _doubled(x: Tensor) -> Tensor:
    return functional.interpolate(x, scale_factor=2, mode="trilinear")


class Discriminator(nn.Module):
    """A logit for each patch: is this phase, and if `joint` this size of motion, a real one for this CT?"""

    def __init__(self, width: int, joint: bool) -> None:
        super().__init__()
        self.joint = joint
        self.layers = nn.Sequential(
            nn.Conv3d(2 + joint, width, 4, 2, 1),
            nn.LeakyReLU(0.2),
            _block(nn.Conv3d(width, 2 * width, 4, 2, 1)),
            _block(nn.Conv3d(2 * width, 4 * width, 4, 2, 1)),
            nn.Conv3d(4 * width, 1, 3, padding=1),
        )

    def forward(self, hu: Tensor, phase_hu: Tensor, field_mm: Tensor) -> Tensor:
        magnitude = [(field_mm.square().sum(0) + 0.01).sqrt() / UNIT_MM] if self.joint else []
        return self.layers(torch.stack([hu / 1000, phase_hu / 1000, *magnitude], dim=-1)[None].movedim(-1, 1))
