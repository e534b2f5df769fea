"""One scan registered to a reference, and what follows from it. `register` and `accumulate` share this."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from pydicom import Dataset

from dicomnode.dicom.header import parse
from dicomnode.dicom.reg import write_deformable
from dicomnode.dicom.rtstruct import write_structures
from dicomnode.dicom.series import Series
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.transforms import DisplacementField, RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.registration.elastic import register_elastically
from dicomnode.registration.images import Reference, Scan
from dicomnode.registration.posterior import Posterior
from dicomnode.registration.rigid import match_rigidly

FIELD_MM = 4.0
SERIES_NUMBER = 5000


def field_grid(reference: Reference) -> Grid:
    low, high = reference.body.grid.box_of(reference.body.numpy() > 0)
    return Grid.covering(low - 3 * FIELD_MM, high + 3 * FIELD_MM, FIELD_MM, reference.body.grid.frame)


@dataclass(frozen=True, eq=False)
class Alignment:
    reference: Reference
    scan: Scan
    posterior: Posterior
    field: DisplacementField  # the mode, within the reference's frame

    @classmethod
    def of(
        cls, reference: Reference, image: Volume, to_scan: RigidTransform | None, samples: int, seed: int
    ) -> Alignment:
        """Without a recorded position, from a rigid match."""
        scan = Scan.of(image.to(reference.image.device))
        to_scan = to_scan or match_rigidly(reference, scan)
        scan = scan.with_air_restored(reference, to_scan)
        posterior = register_elastically(reference, scan, to_scan, samples, torch.Generator().manual_seed(seed))
        return cls(reference, scan, posterior, posterior.field(field_grid(reference)))

    def checks(self) -> dict[str, Any]:
        """Within the patient and the field of view."""
        grid = self.field.grid
        judged = self.reference.body.resampled_to(grid).values * self.posterior.imaged.resampled_to(grid).values > 0.5
        moved, jacobian = self.field.vectors.norm(dim=0)[judged], self.field.jacobian().values[judged]
        return {
            "correlation": round(self.posterior.correlation, 3),
            "mean_displacement_mm": round(float(moved.mean()), 2),
            "max_displacement_mm": round(float(moved.max()), 2),
            "min_jacobian": round(float(jacobian.min()), 3),
            "mesh_mm": round(self.posterior.mesh.size_mm, 1),
        }

    def propagate(self, structures: Sequence[Structure]) -> tuple[list[Structure], list[str]]:
        """The anatomy on the scan's slices, and the names of the ROIs that an image's edge cuts off.

        Those get TG-263's `~`, and are contoured only inside the field of view.
        """
        to_scan, view, image = self.posterior.to_scan, self.scan.view, self.scan.image.grid
        forward = self.field.then(to_scan)
        low, high = view.grid.box_of(view.numpy() > 0)
        grid = Grid.covering(low - 5, high + 5, FIELD_MM, image.frame)
        positions = self.field.preimage(to_scan.inverse()(grid.points(self.field.device)))
        backward = DisplacementField.from_positions(positions, grid, to_scan.from_frame)
        moved, cut_off = [], []
        for structure in (structure for structure in structures if structure.is_anatomy):
            there = structure.propagated(forward, backward, image, view)
            if structure.planes:
                vertices = forward.vectors.new_tensor(structure.vertices())
                if not (self.reference.image.grid.contains(vertices) & (view.sample(forward(vertices), 0.0) > 0)).all():
                    cut_off.append(structure.name)
                    there = replace(there, name=f"{structure.name[:63].removesuffix('~')}~")
            moved.append(there)
        return moved, cut_off

    def objects(self, moved: Sequence[Structure], fixed: Series, moving: Series, key: str) -> list[Dataset]:
        """The deformable REG and, if there are structures, their set on the moving series."""
        label = f"DEFORM {moving.day or ''}".strip().replace("-", "")
        found = [write_deformable(self.field, self.posterior.to_scan, fixed, moving, key, label, SERIES_NUMBER)]
        if moved:
            description = "Propagated by deformable registration and not reviewed. Research use only."
            like = parse(moving.first.path)
            found.append(write_structures(moved, moving.images, like, key, label, SERIES_NUMBER + 1, description))
        return found

    def located(self, points: np.ndarray) -> list[dict[str, float]]:
        centres, covariances = self.posterior.locate(self.field.vectors.new_tensor(points))
        rows, columns = np.triu_indices(3)
        names = ["x", "y", "z", *(f"c{'xyz'[a]}{'xyz'[b]}" for a, b in zip(rows, columns, strict=True))]
        table = torch.cat([centres, covariances[:, rows, columns]], dim=1)
        return [dict(zip(names, row, strict=True)) for row in table.tolist()]
