"""Smooth random displacement fields."""

import numpy as np
import torch
from torch import Tensor

from dicomnode.geometry.grid import Grid


class SmoothNoise:
    """Unit variance everywhere, and a correlation of exp(-(distance / length)^2 / 2)."""

    def __init__(self, grid: Grid, length_mm: float, device: torch.device) -> None:
        self._roots = []
        for axis in grid.axes[::-1]:
            values, vectors = np.linalg.eigh(np.exp(-(((axis[:, None] - axis) / length_mm) ** 2) / 2))
            root = (vectors * np.sqrt(values.clip(0)))[:, values > 0.01 * values[-1]]
            root *= np.sign(root[0]) / np.linalg.norm(root, axis=1, keepdims=True)
            self._roots.append(torch.tensor(root, dtype=torch.float32, device=device))

    def white(self, *shape: int, generator: torch.Generator) -> Tensor:
        """The few independent numbers that make each of so many fields."""
        noise = torch.randn(*shape, 3, *(root.shape[1] for root in self._roots), generator=generator)
        return noise.to(self._roots[0].device)

    def fields(self, white: Tensor) -> Tensor:
        """Shaped (..., 3, z, y, x)."""
        z, y, x = self._roots
        rows = x @ white.flatten(0, -5).movedim(0, -1).contiguous()  # the fields of a node lie together
        planes = y @ rows.flatten(-2)
        whole = (z @ planes.flatten(-2)).view(3, len(z), len(y), len(x), -1)
        return whole.movedim(-1, 0).unflatten(0, white.shape[:-4])

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        return self.fields(self.white(count, generator=generator))
