"""The two images of a registration, each with the part of it that can be believed."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import spatial

from dicomnode.errors import Refusal
from dicomnode.geometry.body import AIR_HU, find_body
from dicomnode.geometry.distances import distance_to
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.masks import grown
from dicomnode.geometry.polygons import Raster
from dicomnode.geometry.transforms import RigidTransform
from dicomnode.geometry.volume import Volume

DENSEST_HU = 1500.0  # metal above this says more about streaks than about anatomy
MASK_MM = 3.0


@dataclass(frozen=True, eq=False)
class Reference:
    """The planning CT, or the fixed image."""

    image: Volume
    body: Volume  # 0 or 1, on an even grid
    near_body: Volume  # with enough air around it to show the skin

    @classmethod
    def of(cls, ct: Volume) -> Reference:
        image = Volume(ct.values.clamp(AIR_HU, DENSEST_HU), ct.grid)
        coarse = image.coarsened(MASK_MM)
        body = find_body(coarse)
        near = grown(body, 1, (1,))
        near = grown(near | grown(body, 1, (2,)), 1, (0,)) | grown(near, 1, (2,))  # across faces and edges
        return cls(image, *(Volume.from_numpy(mask, coarse.grid, ct.device) for mask in (body, near)))


@dataclass(frozen=True, eq=False)
class Scan:
    """The CBCT, or the moving image."""

    image: Volume
    view: Volume  # 1 inside the field of view, on the image's own slices

    @classmethod
    def of(cls, scan: Volume) -> Scan:
        """A scanner pads with its lowest value, so the field of view is each slice's convex hull of the rest."""
        grid, values = scan.grid, scan.numpy()
        flat = Grid.covering(grid.low, grid.high, 2.0, grid.frame)
        view = np.zeros((len(values), *flat.shape[1:]), np.float32)
        raster = Raster(flat.x, flat.y)
        for plane, measured in zip(view, values > max(values.min(), -1024.0), strict=True):
            rows = np.flatnonzero(measured.any(1))
            if len(rows) > 2 and measured.any(0).sum() > 2:
                ends = np.r_[measured.argmax(1)[rows], len(grid.x) - 1 - measured[:, ::-1].argmax(1)[rows]]
                rim = np.c_[grid.x[ends], grid.y[np.r_[rows, rows]]]
                hull = rim[spatial.ConvexHull(rim, qhull_options="QJ").vertices]
                plane[:] = raster.coverage([hull])
        if not view.any():
            raise Refusal("The image to be registered is blank. Export it again.")
        # Grey values that are not HU are brought to their scale: air near -1000, soft tissue near 0.
        air, tissue = _air_and_tissue(values)
        image = (scan.values - air).mul_(1000 / (tissue - air)).add_(AIR_HU).clamp_(AIR_HU, DENSEST_HU)
        seen = Volume.from_numpy(view, Grid(flat.x, flat.y, grid.z, grid.frame), scan.device)
        return cls(Volume(image, grid), seen)

    def with_air_restored(self, reference: Reference, to_scan: RigidTransform) -> Scan:
        """Where air has the padding's value, the hull is the skin and not the edge of a field of view.

        That is taken to be so when the hull is not round and the patient does not reach beyond it.
        """
        view, grid = self.view.numpy() > 0.5, self.view.grid
        silhouette = np.argwhere(view.any(0))
        radius = np.linalg.norm(silhouette - silhouette.mean(0), axis=1).max()
        if len(silhouette) > 0.93 * np.pi * radius**2:
            return self
        exposed = np.broadcast_to(view.any((1, 2), keepdims=True), view.shape)
        beyond = exposed & (distance_to(view, grid.spacing) > 15)
        positions = to_scan.inverse()(grid.points(self.image.device))
        if (reference.body.sample(positions, 0.0).cpu().numpy()[beyond] > 0.5).sum() > 0.002 * view.sum():
            return self
        return Scan(self.image, Volume.from_numpy(exposed, grid, self.image.device))

    @cached_property
    def view_depth(self) -> Volume:
        """Millimetres to the edge of the field of view: positive inside, negative outside."""
        grid = self.view.grid
        low, high = grid.bounds
        even = Grid.covering(low - 2.0, high + 2.0, 2.0, grid.frame)
        inside = self.view.sample(even.points(self.view.device), 0.0).cpu().numpy() > 0.5
        depth = distance_to(~inside, 2.0) - 1.0
        return Volume.from_numpy(depth, even, self.view.device)


def coarser_voxel_mm(reference: Reference, scan: Scan) -> float:
    return max(float(np.cbrt(side.image.grid.spacing.prod())) for side in (reference, scan))


def _air_and_tissue(values: np.ndarray) -> tuple[float, float]:
    """The grey values to be taken as -1000 and 0. Values that could be HU are left alone."""
    thinned = values[:, ::4, ::4]
    if thinned.min() < -700:
        return AIR_HU, 0.0
    air = float(values.min())
    return air, float(np.median(values[values > values.mean()]))
