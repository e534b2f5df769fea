"""A region of interest: contours on axial planes, and the solid that they stand for."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from dicomnode.geometry import polygons
from dicomnode.geometry.grid import Grid, cell_edges, require_frame
from dicomnode.geometry.solids import Plane, Run, Solid, solid_of
from dicomnode.geometry.threads import remembered
from dicomnode.geometry.transforms import DisplacementField, Motion
from dicomnode.geometry.volume import Volume

NOT_ANATOMY = frozenset({"SUPPORT", "FIXATION", "BOLUS", "ISOCENTER"})


@dataclass(frozen=True, eq=False)
class Structure:
    name: str
    frame: str
    planes: tuple[Plane, ...] = ()  # ascending
    slices: np.ndarray = field(default_factory=lambda: np.empty(0))  # z of every slice, contoured or not
    points: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))  # of a point of interest
    kind: str = ""  # GTV, ORGAN, EXTERNAL, ...
    colour: tuple[int, int, int] = (255, 255, 0)
    number: int = 0
    renamed_from: str = ""  # a name that another ROI of its set has too

    @property
    def is_anatomy(self) -> bool:
        return self.kind not in NOT_ANATOMY

    @property
    def has_volume(self) -> bool:
        """A lone contour has no thickness unless the slices around it are known."""
        return bool(self.planes) and len(self.slices) > 1

    def vertices(self) -> np.ndarray:
        heights, outlines = zip(*((p.z, outline) for p in self.planes for outline in p.polygons), strict=True)
        return np.column_stack([np.concatenate(outlines), np.repeat(heights, [*map(len, outlines)])])

    def runs(self) -> list[Run]:
        """A slice without a contour is a gap."""
        steps = np.diff(self.slices)

        def step_at(z: float) -> float:
            return float(steps[min(max(int(self.slices.searchsorted(z)) - 1, 0), len(steps) - 1)])

        runs: list[list[Plane]] = []
        for plane in self.planes:
            if runs and plane.z - runs[-1][-1].z < 1.25 * step_at((plane.z + runs[-1][-1].z) / 2):
                runs[-1].append(plane)
            else:
                runs.append([plane])

        def end(planes: list[Plane], outward: int) -> float:
            # An ROI may be drawn more finely than the CT's slices.
            own = abs(planes[1].z - planes[0].z) if len(planes) > 1 else np.inf
            step = step_at(planes[0].z + 0.1 * outward)
            finer = own < 0.8 * step_at(planes[0].z - 0.1 * outward)
            return planes[0].z + outward * (own if finer else step) / 2

        return [Run(end(run, -1), run, end(run[::-1], 1)) for run in runs]

    @remembered
    def _solid(self) -> Solid:
        return solid_of(self.runs(), float(np.median(np.diff(self.slices))), self.frame)

    @property
    def solid(self) -> Volume:
        """Depth below the surface in mm, within the axial plane: positive inside, negative outside."""
        return self._solid.depth

    @property
    def volume_cc(self) -> float:
        return self._solid.volume_cc

    def interior(self) -> torch.Tensor:
        """(n, 3) points spread evenly through the solid, or its vertices if it is too thin to hold any."""
        low, high = self.solid.grid.low, self.solid.grid.high
        grid = Grid.covering(low, high, (high - low) / 40, self.frame)
        inside = grid.points()[self.solid.resampled_to(grid).values > 0]
        return inside if len(inside) else inside.new_tensor(self.vertices())

    def mask(self, grid: Grid) -> Volume:
        """The share of each voxel that is inside, taking each contour as a slab one slice thick."""
        require_frame(self.frame, grid.frame)
        values, faces = np.zeros(grid.shape, np.float32), cell_edges(grid.z)
        raster = polygons.Raster(grid.x, grid.y)
        for bottom, run, top in self.runs():
            heights = np.array([plane.z for plane in run])
            limits = np.r_[bottom, (heights[1:] + heights[:-1]) / 2, top]
            for plane, lower, upper in zip(run, limits[:-1], limits[1:], strict=True):
                share = np.diff(faces.clip(lower, upper)) / np.diff(faces)
                values[share > 0] += share[share > 0, None, None] * raster.coverage(plane.polygons)
        return Volume.from_numpy(values, grid)

    def outlining(self, volume: Volume, level: float = 0.5, slices: np.ndarray | None = None) -> Structure:
        """This ROI's name, type and colour, with contours around where a volume exceeds a level."""
        grid = volume.grid
        planes = tuple(
            Plane(float(z), tuple(found))
            for z, values in zip(grid.z, volume.numpy(), strict=True)
            if (found := polygons.outlines(values - level, grid.x, grid.y))
        )
        return replace(self, frame=grid.frame, planes=planes, slices=grid.z if slices is None else slices)

    def on_slices(self, z: np.ndarray) -> Structure:
        """Unmoved, with the nearest contour on each slice that one of its runs reaches."""
        runs = self.runs() if self.planes else []
        planes = [
            Plane(float(height), min(run, key=lambda plane: abs(plane.z - height)).polygons)
            for bottom, run, top in runs
            for height in z[(z >= bottom) & (z < top)]
        ]
        return replace(self, planes=tuple(planes), slices=z)

    def shifted_by(self, forward: DisplacementField, image: Grid) -> Structure:
        """For an ROI that would fall between two slices: its largest plane, moved whole onto the nearest."""
        plane = max(self.planes, key=lambda plane: np.ptp(np.concatenate(plane.polygons), axis=0).prod())
        centre = forward.vectors.new_tensor([[*np.concatenate(plane.polygons).mean(0), plane.z]])
        there = forward(centre)
        shift, z = (there - centre)[0, :2].cpu().numpy(), image.z[np.abs(image.z - float(there[0, 2])).argmin()]
        planes = (Plane(float(z), tuple(polygon + shift for polygon in plane.polygons)),)
        return replace(self, frame=image.frame, planes=planes if image.contains(there).all() else (), slices=image.z)

    def contouring_grid(self, image: Grid, positions: torch.Tensor) -> Grid | None:
        """The image's slices around the moved vertices, with pixels that suit this ROI's size."""
        margin = np.array([3.0, 3.0, max(image.spacing[2], float(np.diff(self.slices).max()))])
        flat = positions.reshape(-1, 3).cpu().numpy()
        window = image.window(flat.min(0) - margin - image.spacing, flat.max(0) + margin + image.spacing)
        if window is None:
            return None
        part = image[window]
        pixel = max(self.solid.grid.spacing[0], 0.4)
        x, y = (np.linspace(c[0], c[-1], int(np.ceil((c[-1] - c[0]) / pixel)) + 1) for c in (part.x, part.y))
        return Grid(x, y, part.z, image.frame)

    def depth_on(self, grid: Grid, backward: DisplacementField) -> Volume:
        """The solid as seen from another image, given the map from that image to ours."""
        return backward.pull(self.solid.to(backward.device), grid, outside=-1.0)

    def propagated(
        self, forward: Motion, backward: DisplacementField, image: Grid, view: Volume | None = None
    ) -> Structure:
        """Contoured anew on another image's slices, given the maps to it and back, where its `view` is 1."""
        require_frame(self.frame, forward.grid.frame)
        points = forward(forward.vectors.new_tensor(self.points)).cpu().numpy()
        moved = replace(self, frame=image.frame, planes=(), slices=image.z, points=points)
        if not self.has_volume:
            return moved
        grid = self.contouring_grid(image, forward(forward.vectors.new_tensor(self.vertices())))
        if grid is None:
            return moved
        depth = self.depth_on(grid, backward).values
        if view:
            depth = depth.minimum((view.resampled_to(grid).values - 0.5) * 100)
        return moved.outlining(Volume(depth, grid), 0.0, image.z)
