"""Structures on the scan: the probability of each voxel, from the inverses of the sampled deformations."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dicomnode.geometry.ensemble import Displacing, by_node
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.masks import grown
from dicomnode.geometry.scatter import take
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.registration.images import Scan
from dicomnode.registration.posterior import Posterior

MOST_SAMPLES = 63
MAP_MM, MOST_PIXELS = 0.5, 120  # the finest pixel of a map, and the most along its side
LATTICE_MM = 8.0
AT_ONCE = 4000


class Propagation:
    """Nothing is drawn beyond the scan's field of view."""

    def __init__(self, posterior: Posterior, field: DisplacementField, scan: Scan) -> None:
        self._posterior, self._scan, to_scan = posterior, scan, posterior.to_scan
        self.forward = field.then(to_scan)
        low, high = scan.view.grid.box_of(scan.view.numpy() > 0)
        grid = Grid.covering(low - 5, high + 5, field.grid.spacing, to_scan.to_frame)
        positions = field.preimage(to_scan.inverse()(grid.points(field.device)))
        self._backward = DisplacementField.from_positions(positions, grid, to_scan.from_frame)
        self._lattice = Grid.covering(low, high, LATTICE_MM, to_scan.to_frame)
        self._offsets = self._sampled_offsets()
        # Three standard deviations, along the least certain axis.
        self._reach = Volume(3 * self._offsets.square().mean(0).amax(0).sqrt(), self._lattice)

    def _sampled_offsets(self) -> Tensor:
        """Each sample's inverse less the mode's, shaped (sample, 3, z, y, x). Exact to first order in the error."""
        posterior, points = self._posterior, self._lattice.points(self.forward.device).reshape(-1, 3)
        origins = self._backward(points)
        errors = posterior.mesh.interpolate(posterior.samples[:MOST_SAMPLES] - posterior.mode, origins)
        offsets = self._backward(points - errors @ errors.new_tensor(posterior.to_scan.matrix[:3, :3]).T) - origins
        return by_node(offsets.mT.reshape(-1, 3, *self._lattice.shape))

    def of(self, structure: Structure) -> tuple[Structure, Volume | None]:
        """Contoured where the probability is one half, and that probability if the scan shows any of it."""
        image, device = self._scan.image.grid, self.forward.device
        moved = replace(structure, planes=()).propagated(self.forward, self._backward, image)
        if not structure.has_volume:
            return moved, None
        surface = self.forward(self.forward.vectors.new_tensor(structure.vertices()))
        reach = self._reach.sample(surface)[:, None]
        fine = structure.contouring_grid(image, torch.cat([surface - reach, surface + reach]))
        if fine is None:
            return moved, None
        pixel = max(MAP_MM, float(np.sqrt(np.prod((fine.high - fine.low)[:2]))) / MOST_PIXELS)
        flat = Grid.covering(fine.low, fine.high, pixel, fine.frame)
        grid, solid = Grid(flat.x, flat.y, fine.z, fine.frame), structure.solid.to(device)
        origins = self._backward.resampled_to(grid).positions()
        depth, seen = solid.sample(origins, -1.0), self._scan.view.resampled_to(grid).values > 0.5
        probability, shift = (depth > 0).float(), torch.zeros_like(depth)

        where = (_near_the_surface(depth > 0, self._reach.resampled_to(grid)) & seen).flatten().nonzero()[:, 0]
        points, origins = (each.movedim(-1, 0) for each in (grid.points(device), origins))
        for part in where.split(AT_ONCE) if len(where) else ():
            moved_back = Displacing(self._lattice, take(points, part).T)(self._offsets, take(origins, part).T)
            depths = solid.sample(moved_back, -1.0)
            probability.view(-1)[part] = (depths > 0).sum(1) / depths.shape[1]
            shift.view(-1)[part] = _medians(depths) - depth.view(-1)[part]

        # The median of the depths is zero where the probability is a half, and places that within a pixel.
        median = structure.depth_on(fine, self._backward).values + Volume(shift, grid).resampled_to(fine).values
        median = median.minimum((self._scan.view.resampled_to(fine).values - 0.5) * 100)
        probability *= seen
        return moved.outlining(Volume(median, fine), 0.0, image.z), Volume(
            probability, grid
        ) if probability.any() else None


def _medians(rows: Tensor) -> Tensor:
    """The lower one, as torch's."""
    return (
        torch.from_numpy(np.sort(rows.numpy())[:, (rows.shape[1] - 1) // 2]) if rows.is_cpu else rows.median(1).values
    )


def _near_the_surface(inside: Tensor, reach: Volume) -> Tensor:
    """Voxels with both sides of a mask within their reach, which is rounded up to a power of two."""
    mask, near = inside.cpu().numpy(), torch.zeros_like(inside)
    if mask.any():
        level = reach.values.clamp(min=1).log2().ceil()
        for power in range(int(level.min()), int(level.max()) + 1):
            sides = np.stack([mask, ~mask])
            for axis, voxels in enumerate(np.ceil(2**power / reach.grid.spacing[::-1] - 0.2).astype(int), 1):
                sides = grown(sides, min(voxels, sides.shape[axis]), (axis,))
            both = sides[0] & sides[1]
            near |= torch.from_numpy(both).to(near.device) & (level == power)
    return near
