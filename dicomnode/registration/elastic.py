"""Elastic registration after Risholm et al.: the mode, samples around it, then the model's discrepancy."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from dicomnode.choices import Sampler
from dicomnode.errors import Refusal
from dicomnode.geometry.distances import distance_to
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.transforms import DisplacementField, RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.registration.checks import Checks, require_match
from dicomnode.registration.clues import clues
from dicomnode.registration.convergence import Convergence
from dicomnode.registration.density import Density
from dicomnode.registration.discrepancy import Discrepancy
from dicomnode.registration.images import Reference, Scan, coarser_voxel_mm
from dicomnode.registration.mode import Mode, find_mode
from dicomnode.registration.posterior import FADE_MM, Posterior

FIELD_MM = 4.0


@dataclass(frozen=True, eq=False)
class Draws:
    """Samples of the model's own posterior."""

    deviations: Tensor  # (sample, node, 3), from the mode
    clues: Tensor
    convergence: Convergence | None  # of chains
    pull: Tensor  # (node, 3): the Newton step from the mode under the images' force alone

    def calibrated(self, likely: Posterior, discrepancy: Discrepancy, generator: torch.Generator) -> Posterior:
        """The mode, with samples that include the discrepancy. None of them has a folded element."""
        mesh, mode = likely.mesh, likely.mode
        errors = discrepancy.errors(mesh, self.deviations, self.pull, self.clues, generator)
        samples = mode + mesh.filled(torch.stack([mesh.without_folds(mode, error) for error in errors]))
        samples = samples.permute(2, 1, 0).contiguous().permute(2, 1, 0)
        return Posterior(mesh, mode, samples, likely.imaged, likely.to_scan)


@dataclass(frozen=True, eq=False)
class ElasticRegistration:
    """The deformation that is left after the couch match, which is taken as it is."""

    reference: Reference
    scan: Scan
    mode: Mode
    likely: Posterior  # with the mode as its only sample

    @classmethod
    def of(
        cls,
        reference: Reference,
        scan: Scan,
        to_scan: RigidTransform,
        generator: torch.Generator,
        mesh_mm: float | None = None,
        robust: bool = True,
    ) -> ElasticRegistration:
        imaged, patient = _imaged_part(reference, scan, to_scan)
        mode = find_mode(reference, scan, to_scan, patient, mesh_mm, robust, generator)
        require_match(mode.likelihood.correlation())
        mesh = mode.points.mesh
        everywhere = mesh.continued(mode.displacement)
        return cls(reference, scan, mode, Posterior(mesh, everywhere, everywhere[None], imaged, to_scan))

    @cached_property
    def field(self) -> DisplacementField:
        return self.likely.field(field_grid(self.reference))

    @cached_property
    def checks(self) -> Checks:
        return Checks.of(self.field, self.reference, self.likely.imaged, self.mode.likelihood.correlation())

    def draw(self, sampler: Sampler, count: int, generator: torch.Generator) -> Draws:
        density = Density.at(self.mode, generator)
        samples, convergence = density.sample(sampler, count, generator)
        voxel_mm = coarser_voxel_mm(self.reference, self.scan)
        deviations = samples - self.mode.displacement
        pull = density.factor.solve(self.mode.prior(self.mode.displacement[None])[1][0])
        return Draws(deviations, clues(self.mode, deviations, voxel_mm), convergence, pull)


def field_grid(reference: Reference) -> Grid:
    low, high = reference.body.grid.box_of(reference.body.numpy() > 0)
    return Grid.covering(low - 3 * FIELD_MM, high + 3 * FIELD_MM, FIELD_MM, reference.body.grid.frame)


def _imaged_part(reference: Reference, scan: Scan, to_scan: RigidTransform) -> tuple[Volume, Volume]:
    """The weight of the registration across the planning CT, and the part of the patient that the scan shows."""
    ct, device = reference.image.grid, reference.image.device

    def seen(grid: Grid) -> Tensor:
        found = torch.zeros(grid.shape, dtype=torch.bool, device=device)
        if window := grid.window(*to_scan.inverse().box(*scan.view_depth.grid.bounds)):
            points = grid[window].points(device)
            found[window] = (scan.view_depth.sample(to_scan(points), 0.0) > 0) & ct.contains(points)
        return found

    patient = seen(reference.near_body.grid) & (reference.near_body.values > 0.5)
    if not patient.any():
        raise Refusal(
            "At the recorded position the scan shows no part of the patient in the planning CT. Check that "
            "the REG belongs to these two images."
        )
    grid = Grid.covering(ct.low - 3 * FADE_MM, ct.high + 3 * FADE_MM, 6.0, ct.frame)
    distance = distance_to(seen(grid).cpu().numpy(), grid.spacing)
    imaged = np.where(distance < 3 * FADE_MM, np.exp(-((distance / FADE_MM) ** 2)), 0)
    return Volume.from_numpy(imaged, grid, device), Volume(patient.float(), reference.near_body.grid)
