"""One scan registered to a reference by total variation: one field, with no uncertainty."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from scipy import ndimage

from dicomnode.errors import Refusal
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.transforms import DisplacementField, RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.pipelines.alignment import Aligned, Propagated, positioned
from dicomnode.registration.checks import Checks, require_match
from dicomnode.registration.images import Reference, Scan
from dicomnode.registration.total_variation import local_correlation, register_tv

FINEST_MM, COARSEST_MM, MOST_VOXELS = 1.25, 6.0, 4e6
LEAST_CORRELATION = 0.45  # so free a field reaches 0.36 between a head and a chest
ROUND_TRIP_MM = 3.0
ROOM_MM = np.array([15, 15, 45])  # around the patient: a phantom's ends move by a whole breath


@dataclass(frozen=True, eq=False)
class TvAlignment(Aligned):
    @classmethod
    def of(
        cls,
        reference: Reference,
        image: Volume,
        to_scan: RigidTransform | None,
        progress: Callable[[float], None] = lambda share: None,
        finest_mm: float = FINEST_MM,
    ) -> TvAlignment:
        scan, to_scan = positioned(reference, image, to_scan)
        voxels = _voxels(reference, scan, to_scan, finest_mm)
        there = to_scan(voxels.points(scan.image.device))
        seen, moving = Volume(scan.view.sample(there, 0.0), voxels), scan.image
        if to_scan.from_frame != to_scan.to_frame:
            moving = Volume(scan.image.sample(there), voxels)
        field = register_tv(reference.image, moving, voxels, reference.image.grid.spacing, seen, progress=progress)
        fixed, moved = reference.image.resampled_to(voxels), field.pull(moving, voxels)
        checks = Checks.of(field, reference, seen, local_correlation(fixed, moved, seen))
        require_match(checks.correlation, LEAST_CORRELATION)
        return cls(reference, scan, to_scan, field, asdict(checks) | {"doubts": list(checks.doubts())})

    def propagate(self, structures: Sequence[Structure]) -> Propagated:
        found, anatomy = Propagated([], [], []), [structure for structure in structures if structure.is_anatomy]
        if not anatomy:
            return found
        forward, slices = self.field.then(self.to_scan), self.scan.image.grid
        low, high = self.scan.view.grid.box_of(self.scan.view.numpy() > 0)
        grid = Grid.covering(low - 5, high + 5, self.field.grid.spacing / 1.5, slices.frame)
        origins = self.field.nearest_preimage(self.to_scan.inverse()(grid.points(self.field.device)))[0]
        backward = DisplacementField.from_positions(origins, grid, self.to_scan.from_frame)
        for structure in anatomy:
            there = structure.propagated(forward, backward, slices, self.scan.view)
            found.structures.append(self.marked(structure, there, forward, found.cut_off))
            if structure.planes:
                drawn = forward.vectors.new_tensor(structure.vertices())
                missed = (backward(forward(drawn)) - drawn).norm(dim=1) * self.scan.view.sample(forward(drawn), 0.0)
                if (missed > ROUND_TRIP_MM).float().mean() > 0.01:
                    self.facts["doubts"].append(
                        f"Parts of ROI '{structure.name}' lie where the field is hard to invert, and may be off by "
                        f"up to {float(missed.max()):.0f} mm."
                    )
        return found

    def located(self, points: np.ndarray) -> list[dict[str, Any]]:
        moved = self.to_scan(self.field(self.field.vectors.new_tensor(points)))
        return [dict(zip("xyz", row, strict=True)) for row in moved.tolist()]


def _voxels(reference: Reference, scan: Scan, to_scan: RigidTransform, finest_mm: float) -> Grid:
    """Around what both images show of the patient, as finely as they and the limits allow."""
    own, coarse = reference.image.grid, reference.image.coarsened(5.0)
    # Not `reference.body`: in a small crop, the lung is not inside it.
    patient = ndimage.binary_opening(coarse.numpy() > -930, np.ones((1, 4, 4)))
    low, high = coarse.grid.box_of(patient) if patient.any() else (own.low, own.high)
    view = to_scan.inverse().box(*scan.view.grid.box_of(scan.view.numpy() > 0))
    low, high = np.max([low - ROOM_MM, view[0] - 15, own.low], 0), np.min([high + ROOM_MM, view[1] + 15, own.high], 0)
    if (high - low).min() < 25:
        raise Refusal("The two images have less than 25 mm in common along one axis. Check that they show one site.")
    spacing = own.spacing.clip(finest_mm, COARSEST_MM)
    while np.prod((high - low) / spacing) > MOST_VOXELS:
        spacing = np.maximum(spacing, 1.05 * spacing.min())
    # From a voxel's centre, so that where the spacing is the image's own, nothing is interpolated.
    start = np.array([axis[axis >= value][0] for axis, value in zip(own.axes, low, strict=True)])
    return Grid.regular(start, spacing, (high - start + 1e-3) // spacing + 1, own.frame)
