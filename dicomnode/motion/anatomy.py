"""The parts of a thorax that breathing treats differently, found by density and shape alone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from skimage.morphology import convex_hull_image

from dicomnode.errors import NotApplicable, Refusal
from dicomnode.geometry.body import SKIN_HU, find_body
from dicomnode.geometry.distances import distance_to, nearest_in
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.masks import (
    closed,
    component_sizes,
    grown,
    opened,
    opened_by_squares,
    shrunk,
    shrunk_by_squares,
)
from dicomnode.geometry.volume import Volume

SPACING_MM = 2.5
BONE_HU = 170.0
LEAST_LUNGS_CC = 700.0
LEAST_LUNG_CC = 150.0
GAS_HU = -960.0  # lung holds blood and tissue, and is denser than gas in the gut
ABDOMINAL_WALL_MM = 14.0


@dataclass(frozen=True, eq=False)
class Thorax:
    """Masks on one even grid around the patient."""

    grid: Grid
    body: np.ndarray
    lungs: np.ndarray
    cavity: np.ndarray  # what moves with the diaphragm: lungs, mediastinum and abdominal organs
    spine: np.ndarray
    support: np.ndarray  # the couch, the immobilisation, and whatever else is not the patient

    @classmethod
    def of(cls, ct: Volume) -> Thorax:
        coarse = ct.coarsened(SPACING_MM, (-1000, 2000))
        body = find_body(coarse)
        low, high = coarse.grid.box_of(body)
        window = coarse.grid.window(low - 30, high + 30)
        assert window is not None
        grid, hu, body = coarse.grid[window], coarse.numpy()[window], body[window]
        lungs = _find_lungs(hu, body)
        _require_whole(lungs, grid)
        spine = _find_spine(hu, body, lungs, grid)
        support = (hu > SKIN_HU - 300) & (distance_to(body, grid.spacing) > 2 * SPACING_MM)
        return cls(grid, body, lungs, _find_cavity(hu, body, lungs, spine, grid), spine, support)

    @property
    def lung_volume_cc(self) -> float:
        return float(self.lungs.sum() * self.grid.spacing.prod() / 1000)


def lungs_in(ct: Volume) -> Volume:
    """The share of each voxel that is lung, on an even grid: finer than a mask, for comparing volumes."""
    coarse = ct.coarsened(SPACING_MM, (-1000, 2000))
    hu = coarse.numpy()
    lungs = _find_lungs(hu, find_body(coarse))
    edge = grown(lungs) * ((SKIN_HU - hu) / 300 + 0.5).clip(0, 1)
    return Volume.from_numpy(np.maximum(shrunk(lungs), edge), coarse.grid, ct.device)


def _find_lungs(hu: np.ndarray, body: np.ndarray) -> np.ndarray:
    air = (hu < SKIN_HU) & shrunk_by_squares(body)
    # An opening cuts the airways off, and the bridges that blur makes across the diaphragm to the gut.
    labels, sizes = component_sizes(opened(air, 2))
    voxel_cc = SPACING_MM**3 / 1000
    parts = [labels == label for label in np.flatnonzero(sizes * voxel_cc > LEAST_LUNG_CC)]
    parts = [part for part in parts if np.percentile(hu[shrunk(part)], 60) > GAS_HU]
    if parts:
        # Lungs lie side by side; gas that is lower than the middle of the largest part is in the gut.
        middle = np.average(np.arange(len(hu)), weights=np.count_nonzero(max(parts, key=np.count_nonzero), (1, 2)))
        parts = [part for part in parts if part[int(middle) :].any()]
    found_cc = sum(np.count_nonzero(part) for part in parts) * voxel_cc
    if found_cc < LEAST_LUNGS_CC:
        raise NotApplicable(
            f"This CT has no lungs to move: {found_cc:.0f} cc of lung were found, and at least "
            f"{LEAST_LUNGS_CC:.0f} are needed. A 4DCT is synthesised only from a CT of the whole thorax."
        )
    lungs = grown(np.any(parts, axis=0), 2, within=air)
    return lungs | closed(lungs, 2)  # with their vessels


def _require_whole(lungs: np.ndarray, grid: Grid) -> None:
    """The model is placed by the lungs' extent, so cut lungs would get another region's motion."""
    area = lungs.sum((1, 2))
    for end, part, share in ((-1, "apex", 0.15), (0, "base", 0.3)):
        if area[end] > share * area.max():
            raise NotApplicable(
                f"The CT ends at z = {grid.z[end]:.0f} mm, inside the lungs: their {part} is missing. "
                "A 4DCT needs both lungs from apex to dome. Send the whole thorax."
            )


def _find_spine(hu: np.ndarray, body: np.ndarray, lungs: np.ndarray, grid: Grid) -> np.ndarray:
    """A column around the vertebral bodies and all that lies behind them."""
    # Contrast makes the heart and aorta as dense as bone, so look only beside the backs of the lungs.
    levels = np.flatnonzero(lungs.sum((1, 2)) > 0.15 * lungs.sum((1, 2)).max())
    backs = np.array([grid.y[lungs[k].any(1)][-1] for k in levels])
    lordosis = 0.35 * np.abs(grid.z - grid.z.clip(*grid.z[levels[[0, -1]]]))
    ahead = np.interp(grid.z, grid.z[levels], backs)[:, None] - grid.y
    plausible = (ahead > 15) & (ahead < 50 + lordosis[:, None])
    centre_x = float(np.average(grid.x, weights=body[levels].sum((0, 1))))
    bone = hu > BONE_HU - 60
    dense = ndimage.uniform_filter(np.float32(bone), (13, 11, 11)) * body
    dense *= plausible[:, :, None]
    dense *= np.exp(-0.5 * ((grid.x - centre_x) / 40) ** 2).astype(np.float32)
    levels = np.flatnonzero(dense.max((1, 2)) > 0.02)
    if not len(levels):
        raise Refusal("No spine was found in this CT. Check that its values are Hounsfield units.")
    peaks = np.array([np.unravel_index(dense[k].argmax(), dense[k].shape) for k in levels], float)
    course = ndimage.gaussian_filter1d(ndimage.median_filter(peaks, (21, 1), mode="nearest"), 4, axis=0)
    row, column = (np.interp(np.arange(len(hu)), levels, part).round().astype(int) for part in course.T)
    across = (grid.x - grid.x[column, None])[:, None, :] ** 2
    forward = (grid.y[row, None] - grid.y)[:, :, None].clip(0) ** 2
    vertebrae = grown(closed(bone, 2)) | (forward == 0)
    core, near = across < 15**2 - forward, across / 26**2 < 1 - forward / 32**2
    return np.asarray((core | (near & vertebrae)) & body & ~lungs)


def _find_cavity(hu: np.ndarray, body: np.ndarray, lungs: np.ndarray, spine: np.ndarray, grid: Grid) -> np.ndarray:
    """The convex hull of the lungs, carried down into the abdomen, inside the wall and its bones."""
    cavity, above = np.zeros_like(lungs), np.zeros_like(lungs[0])
    for k in reversed(range(len(lungs))):
        above |= lungs[k]
        if lungs[k].any():
            above = convex_hull_image(above)
        cavity[k] = above
    # Below the lungs the back is as thick as it is at their nearest edge; the front may be thinner.
    depth = distance_to(~body, grid.spacing)
    pleura = lungs & ~shrunk_by_squares(cavity)
    _, nearest = nearest_in(pleura)
    behind = (grid.y - np.average(grid.y, weights=lungs.sum((0, 2)))).clip(0)[:, None]
    cavity &= (depth > depth.take(nearest)) | (depth > ABDOMINAL_WALL_MM + behind)
    # Ribs are the bone that reaches in from outside; contrast in the heart and vessels does not.
    bone = (hu > BONE_HU) & ~lungs
    ribs = grown(bone & ~cavity, 8, within=bone)
    wall = grown(ribs | spine)
    # What lies between two ribs, or between a rib and the skin, is wall too.
    wall |= closed(wall, 6, (0,))
    cavity = opened_by_squares((cavity & ~wall) | lungs, 2)
    return np.asarray(cavity | lungs)
