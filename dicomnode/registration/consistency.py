"""AAPM TG-132's inverse consistency: the images are registered once more, the other way round and from the start."""

from __future__ import annotations

import numpy as np
import torch

from dicomnode.errors import Refusal
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.volume import Volume
from dicomnode.registration.elastic import ElasticRegistration
from dicomnode.registration.images import MASK_MM, Reference, Scan
from dicomnode.registration.mode import LEVELS, find_mode
from dicomnode.registration.similarity import RIM_MM

ROOM_MM = 20.0  # of the CT, around what the scan shows


def inverse_consistency(forward: ElasticRegistration, mesh_mm: float | None, robust: bool) -> dict[str, float] | None:
    """TG-132's tolerance is the largest dimension of a voxel, which it takes to be 2 to 3 mm."""
    if (errors := _round_trip_mm(forward, mesh_mm, robust)) is None:
        return None
    voxel_mm = max(side.image.grid.spacing.max() for side in (forward.reference, forward.scan))
    found = {"mean": errors.mean(), "p95": np.percentile(errors, 95), "tolerance": np.clip(voxel_mm, 2, 3)}
    return {name: round(float(value), 3) for name, value in found.items()}


def _round_trip_mm(forward: ElasticRegistration, mesh_mm: float | None, robust: bool) -> np.ndarray | None:
    """How far from its start each point of the imaged tissue ends, going there by one and back by the other.

    The way back stops before the finest mesh, which has most of the cost. None if the scan cannot be the reference.
    """
    ct, scan, to_scan = forward.reference, forward.scan, forward.likely.to_scan
    nodes = forward.likely.mesh.nodes
    near_it = Grid.covering(
        np.maximum(nodes.low - ROOM_MM, ct.image.grid.low),
        np.minimum(nodes.high + ROOM_MM, ct.image.grid.high),
        MASK_MM,
        nodes.frame,
    )
    shown = Volume(ct.body.values.new_ones(near_it.shape), near_it)
    try:
        seen = Reference.of(scan.image)
        grid, device = seen.body.grid, seen.body.device
        points = grid.points(device)
        # The edge of the field of view is not the skin.
        shared = (scan.view_depth.sample(points, 0.0) > RIM_MM) & ct.image.grid.contains(to_scan.inverse()(points))
        near = Volume(seen.near_body.values * shared, grid)
        if not near.values.any():
            return None
        sides = Reference(seen.image, seen.body, near), Scan(ct.image, shown)
        generator = torch.Generator().manual_seed(0)
        back = find_mode(*sides, to_scan.inverse(), near, mesh_mm, robust, generator, LEVELS[:-1])
    except Refusal:
        return None
    field, mesh = forward.field, back.points.mesh
    starts = field.grid.points(device)[ct.body.resampled_to(field.grid).values > 0.9]
    there = to_scan(field(starts))
    judged = near.sample(there, 0.0) > 0.9
    starts, there = starts[judged], there[judged]
    ends = to_scan.inverse()(there + mesh.interpolate(mesh.continued(back.displacement), there))
    return (ends - starts).norm(dim=1).cpu().numpy() if len(starts) else None
