"""One scan registered to a reference, and what follows from it. `register` and `accumulate` share this."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from pydicom import Dataset

from dicomnode.dicom.encoding import parse
from dicomnode.dicom.reg import write_deformable
from dicomnode.dicom.rtstruct import write_structures
from dicomnode.dicom.seg import write_probabilities
from dicomnode.dicom.series import Series
from dicomnode.errors import Refusal
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.threads import on_all_cores
from dicomnode.geometry.transforms import DisplacementField, RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.pipelines.models import load_discrepancy
from dicomnode.pipelines.settings import Settings
from dicomnode.registration.consistency import inverse_consistency
from dicomnode.registration.convergence import LEAST_EFFECTIVE, MOST_RHAT
from dicomnode.registration.elastic import ElasticRegistration
from dicomnode.registration.images import Reference, Scan
from dicomnode.registration.posterior import Posterior
from dicomnode.registration.propagation import Propagation
from dicomnode.registration.rigid import match_rigidly

SERIES_NUMBER, SEG_SERIES_NUMBER = 5000, 5004


def positioned(reference: Reference, image: Volume, to_scan: RigidTransform | None) -> tuple[Scan, RigidTransform]:
    """Where every method starts: the recorded position or, without one, a rigid match."""
    scan = Scan.of(image.to(reference.image.device))
    to_scan = to_scan or match_rigidly(reference, scan)
    return scan.with_air_restored(reference, to_scan), to_scan


@dataclass(frozen=True, eq=False)
class Propagated:
    structures: list[Structure]
    probabilities: list[tuple[Structure, Volume]]
    cut_off: list[str]


@dataclass(frozen=True, eq=False)
class Aligned:
    """What every method finds."""

    reference: Reference
    scan: Scan
    to_scan: RigidTransform
    field: DisplacementField  # within the reference's frame, before `to_scan`
    facts: dict[str, Any]

    def marked(self, drawn: Structure, moved: Structure, forward: DisplacementField, cut_off: list[str]) -> Structure:
        """An ROI that an image's edge cuts off gets TG-263's `~`, and is added to the list."""
        if drawn.planes:
            vertices = self.field.vectors.new_tensor(drawn.vertices())
            seen = self.scan.view.sample(forward(vertices), 0.0) > 0
            if not (self.reference.image.grid.contains(vertices) & seen).all():
                cut_off.append(drawn.name)
                return replace(moved, name=f"{drawn.name[:63].removesuffix('~')}~")
        return moved

    def objects(self, moved: Propagated, fixed: Series, moving: Series, key: str) -> list[Dataset]:
        """The deformable REG and, if there are structures, their set and their probabilities on the moving series."""
        label = f"DEFORM {moving.day or ''}".strip().replace("-", "")
        found = [write_deformable(self.field, self.to_scan, fixed, moving, key, label, SERIES_NUMBER)]
        if moved.structures:
            description = "Propagated by deformable registration and not reviewed. Research use only."
            like, number = parse(moving.first.path, pixels=False), SERIES_NUMBER + 1
            found.append(write_structures(moved.structures, moving.images, like, key, label, number, description))
        if moved.probabilities:
            found.append(write_probabilities(moved.probabilities, moving, key, label, SEG_SERIES_NUMBER))
        return found


@dataclass(frozen=True, eq=False)
class Alignment(Aligned):
    """The elastic registration, whose field is the posterior's mode."""

    posterior: Posterior

    @classmethod
    def of(
        cls,
        reference: Reference,
        image: Volume,
        to_scan: RigidTransform | None,
        settings: Settings,
        seed: int,
        judge: Callable[[list[str]], None],
        blurred: Iterable[tuple[float, Reference]] = (),
        both_ways: bool = False,
    ) -> Alignment:
        """`judge` hears the doubts as they arise, and may refuse.

        A sharp CT locks onto whichever end of the breath it shows, where a blurred scan has a sharp ghost. So the CT
        is tried `blurred` by ever deeper breaths, for as long as it fits better. `both_ways` adds the inverse
        consistency, which costs a second registration.
        """
        scan, to_scan = positioned(reference, image, to_scan)
        generator, robust = torch.Generator().manual_seed(seed), settings.similarity == "robust"
        found = ElasticRegistration.of(reference, scan, to_scan, generator, settings.mesh_mm, robust)
        blur = 0.0
        for depth, image_like in blurred:
            tried = ElasticRegistration.of(image_like, scan, to_scan, generator, settings.mesh_mm, robust)
            if tried.mode.likelihood.correlation() <= found.mode.likelihood.correlation():
                break
            blur, found = depth, tried
        judge(doubts := list(found.checks.doubts()))
        draws = found.draw(settings.sampler, settings.samples, generator)
        if (chains := draws.convergence) and not chains.reached():
            doubts.append(
                f"The sampler has not converged after {chains.draws} draws: R-hat is {chains.rhat:.2f} (limit "
                f"{MOST_RHAT}) and the effective sample size {chains.effective:.0f} (at least {LEAST_EFFECTIVE:.0f}), "
                "so the intervals may be too narrow."
            )
            judge(doubts)
        mesh = found.likely.mesh
        facts = asdict(found.checks) | {
            "mesh_mm": round(mesh.size_mm, 1),
            "mesh_nodes": int(mesh.free.sum()),
            "similarity_temperature": round(found.mode.likelihood.temperature, 1),
            "elastic_temperature": round(float(found.mode.temperature.median()), 3),
            "rhat": chains and round(chains.rhat, 3),
            "effective_samples": chains and round(chains.effective),
            "doubts": doubts,
            **({"breathing_blur": blur} if blur else {}),
            **({"inverse_consistency_mm": inverse_consistency(found, settings.mesh_mm, robust)} if both_ways else {}),
        }
        posterior = draws.calibrated(found.likely, load_discrepancy(), generator)
        return cls(reference, scan, posterior.to_scan, found.field, facts, posterior)

    def propagate(self, structures: Sequence[Structure]) -> Propagated:
        """The anatomy on the scan's slices."""
        found = Propagated([], [], [])
        anatomy = [structure for structure in structures if structure.is_anatomy]
        if not anatomy:
            return found
        try:
            propagation = Propagation(self.posterior, self.field, self.scan)
        except ArithmeticError as error:
            raise Refusal(
                "The deformation cannot be inverted, so no structure can follow it. Check that the scan shows the "
                "same patient and site, and that the REG belongs to it."
            ) from error
        for structure, (there, probability) in zip(anatomy, [*on_all_cores(propagation.of, anatomy)], strict=True):
            there = self.marked(structure, there, propagation.forward, found.cut_off)
            found.structures.append(there)
            if probability is not None:
                found.probabilities.append((there, probability))
        return found

    def located(self, points: np.ndarray) -> list[dict[str, float]]:
        centres, covariances = self.posterior.locate(self.field.vectors.new_tensor(points))
        rows, columns = np.triu_indices(3)
        names = ["x", "y", "z", *(f"c{'xyz'[a]}{'xyz'[b]}" for a, b in zip(rows, columns, strict=True))]
        table = torch.cat([centres, covariances[:, rows, columns]], dim=1)
        return [dict(zip(names, row, strict=True)) for row in table.tolist()]
