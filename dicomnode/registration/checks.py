"""Whether a deformation can be believed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from dicomnode.errors import Refusal
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.registration.images import Reference

LEAST_CORRELATION = 0.35
VOLUME_RATIOS, MOST_DISTORTED = (0.5, 2.0), 0.03
LARGEST_DEFORMATION_MM = 20.0
LARGEST_SHIFT_MM, LARGEST_ROTATION_DEGREES = 12.0, 7.0


def require_match(correlation: float, least: float = LEAST_CORRELATION) -> None:
    if correlation < least:
        raise Refusal(
            f"The scan does not match the planning CT: after registration their local correlation is "
            f"{correlation:.2f}, and at least {least} is needed. Check that it shows "
            "the same patient and site, and that any REG belongs to it."
        )


@dataclass(frozen=True)
class Checks:
    """Within the patient and the field of view."""

    correlation: float  # local, between the scan and the deformed CT
    mean_displacement_mm: float
    max_displacement_mm: float
    min_jacobian: float
    distorted: float  # the share of the tissue, gas and lung aside, whose volume changed by more than VOLUME_RATIOS
    shift_mm: float  # this and the next: the rigid part of the displacement, which the couch match left
    rotation_degrees: float
    deformation_mm: float  # the 95th percentile of the rest

    @classmethod
    def of(cls, field: DisplacementField, reference: Reference, imaged: Volume, correlation: float) -> Checks:
        grid = field.grid
        judged = reference.body.resampled_to(grid).values * imaged.resampled_to(grid).values > 0.9
        tissue = (reference.image.resampled_to(grid).values[judged] > -300).cpu().numpy()
        moved, jacobian = field.vectors[:, judged].T.cpu().numpy(), field.jacobian().values[judged].cpu().numpy()
        arms = grid.points(field.device)[judged].double().cpu().numpy()
        arms, shift = arms - arms.mean(0), moved.mean(0)
        rotation, _ = Rotation.align_vectors(arms + moved - shift, arms)
        rest = np.linalg.norm(arms + moved - shift - rotation.apply(arms), axis=1)
        distorted = (tissue & (jacobian != jacobian.clip(*VOLUME_RATIOS))).sum() / max(tissue.sum(), 1)
        lengths = np.linalg.norm(moved, axis=1)
        figures = lengths.mean(), lengths.max(), jacobian.min(), distorted, np.linalg.norm(shift)
        rigid = np.degrees(rotation.magnitude()), np.percentile(rest, 95)
        return cls(*(round(float(figure), 3) for figure in (correlation, *figures, *rigid)))

    def doubts(self) -> Iterator[str]:
        """Each is possible in a real patient, but is more often a wrong REG or a failed registration."""
        if self.shift_mm > LARGEST_SHIFT_MM or self.rotation_degrees > LARGEST_ROTATION_DEGREES:
            yield (
                f"It disagrees with the couch match: the whole patient lies {self.shift_mm:.0f} mm and "
                f"{self.rotation_degrees:.0f} degrees from there (limits {LARGEST_SHIFT_MM:.0f} and "
                f"{LARGEST_ROTATION_DEGREES:.0f})."
            )
        if self.deformation_mm > LARGEST_DEFORMATION_MM:
            yield (
                f"The deformation is too large: a twentieth of the tissue moved {self.deformation_mm:.0f} mm or more "
                f"against the rest (limit {LARGEST_DEFORMATION_MM:.0f})."
            )
        if self.min_jacobian <= 0:
            yield f"The deformation folds: its least Jacobian is {self.min_jacobian:.2f}."
        if self.distorted > MOST_DISTORTED:
            yield (
                f"The Jacobian is not plausible: {self.distorted:.0%} of the tissue halved or doubled its volume "
                f"(limit {MOST_DISTORTED:.0%})."
            )
