"""A 4DCT's breathing, found by registration and followed from the planning anatomy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydicom import Dataset

from dicomnode.dicom.ct import grid_of, read_ct
from dicomnode.dicom.phases import MeasuredScan, gating_of
from dicomnode.dicom.reg import write_deformable
from dicomnode.dicom.series import Series
from dicomnode.dicom.writing import fingerprint
from dicomnode.errors import Refusal
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.transforms import DisplacementField, RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.motion.anatomy import Thorax
from dicomnode.motion.orbit import Orbit, bony_offset, from_mid_position, time_shares
from dicomnode.motion.population import excursion_mm
from dicomnode.motion.samples import USUAL_SPREAD, Errors, Motions
from dicomnode.pipelines.fraction_store import FractionStore, PhaseField
from dicomnode.pipelines.result import digests
from dicomnode.pipelines.tv_alignment import TvAlignment
from dicomnode.registration.checks import LARGEST_SHIFT_MM, MOST_DISTORTED
from dicomnode.registration.images import Reference

FIRST_SERIES_NUMBER = 4400
VOXEL_MM, NOTED_SHIFT_MM = 2.0, 1.0
CALM_VOXELS, CALM_MM = 0.8, 2.5  # the sigma by which a phase is smoothed: the smaller of the two
SHOWN = 0.9  # the least share of a target or of the high dose that the phases must show
UNSEEN_FACTOR, UNSEEN_MM = 6.0, 30.0  # by which the error has grown at this distance beyond the phases
DERIVATION = "From the motion in a measured 4DCT, by deformable registration, and not reviewed. Research use only."


@dataclass(frozen=True, eq=False)
class Measured:
    scan: MeasuredScan
    reference: Reference  # the planning anatomy
    orbit: Orbit  # with an instant for each phase, for a patient who lies as in the planning anatomy
    fields: list[DisplacementField]  # to the phases themselves
    shifted: DisplacementField  # how the patient lay in them, if the planning anatomy is another scan
    registered: dict[Series, PhaseField]
    seed: int

    @classmethod
    def of(
        cls,
        scan: MeasuredScan,
        ct: Series,
        reference: Reference,
        seed: int,
        store: FractionStore | None,
        progress: Callable[[float], None],
    ) -> Measured:
        """Phases are registered to a phase, since no other CT is as like them. A static CT is then tied to that one."""
        start, fixed, device = ct, reference, reference.image.device
        if ct not in scan.series:
            start = min(scan.series, key=lambda series: abs(gating_of(series).phase_percent - 50))
            fixed = Reference.of(read_ct(start).to(device))
        registered = {}
        for number, series in enumerate(scan.series):
            progress(number / len(scan.series))
            if series is not start:
                registered[series] = _register(start, fixed, series, number, store)
            elif start is not ct and not ct.is_projection:
                registered[series] = _register(ct, reference, start, number, store)
        like = next(found.field for series, found in registered.items() if series is not start)
        fields = [like.scaled(0) if s is start else registered[s].field.resampled_to(like.grid) for s in scan.series]
        percents, shifted = [gating_of(series).phase_percent for series in scan.series], like.scaled(0)
        if ct.is_projection:
            weights = time_shares(percents) * np.isin(np.round(percents) % 100, ct.averaged)
            if not weights.any():
                raise Refusal(f"{ct.name} is an average of phases that the 4DCT does not have. Send those.")
            fields = from_mid_position(fields, weights)
        elif start in registered:
            fields = [registered[start].field.then(field) for field in fields]
            shifted = bony_offset(Orbit.measured(fields, percents, reference.body), reference.body)
        unshifted = [replace(field, vectors=field.vectors - shifted.vectors) for field in fields]
        return cls(
            scan, reference, Orbit.measured(unshifted, percents, reference.body), fields, shifted, registered, seed
        )

    @cached_property
    def shift_mm(self) -> float:
        """The mean over the body."""
        inside = self.reference.body.resampled_to(self.shifted.grid).values > 0.5
        return float(self.shifted.vectors[:, inside].norm(dim=0).mean())

    @cached_property
    def motions(self) -> Motions:
        own, device = self.reference.image.grid, self.reference.image.device
        grid, (low, high) = Grid.covering(own.low, own.high, 10.0, own.frame), grid_of(self.scan.series[0]).bounds
        beyond = np.linalg.norm((points := grid.points().numpy()) - points.clip(low, high), axis=-1)
        growth = Volume.from_numpy(np.interp(beyond, [0, UNSEEN_MM], [1, UNSEEN_FACTOR]), grid, device).values
        errors = replace(
            Errors.of_registration(torch.Generator().manual_seed(self.seed)), mobility=(growth[None], grid)
        )
        return Motions.around(self.orbit, errors, USUAL_SPREAD, True, self.seed).from_exhale()

    @cached_property
    def lung_points(self) -> torch.Tensor | None:
        """None where the images do not show both lungs whole."""
        try:
            thorax = Thorax.of(self.reference.image)
        except Refusal:
            return None
        points = thorax.grid.points(self.reference.image.device)[thorax.lungs]
        return points if share_shown(self.scan, points) >= 0.99 else None

    @property
    def diaphragm_mm(self) -> float | None:
        if (points := self.lung_points) is None:
            return None
        return round(max(excursion_mm(self.orbit.travel_mm(points)[:, 2].cpu().numpy()), 0.0), 1)

    @property
    def facts(self) -> dict[str, Any]:
        return {
            "synthetic": False,
            "diaphragm_mm": self.diaphragm_mm,
            "diaphragm_source": "measured in the 4DCT",
            "amplitude_spread": USUAL_SPREAD,
            "input_state": round(self.orbit.own_state, 3) + 0.0,
            "input_state_source": "measured in the 4DCT",
        }

    @property
    def objects(self) -> list[Dataset | Path]:
        return [found.registration for found in self.registered.values()]

    @property
    def registration_uids(self) -> list[str]:
        return [found.facts["registration_uid"] for found in self.registered.values()]

    def doubts(self) -> list[str]:
        shift = f"The patient lay {self.shift_mm:.1f} mm apart in the planning CT and the 4DCT. That is left out."
        return [shift] * (self.shift_mm > NOTED_SHIFT_MM) + [
            f"The registration of {series.name} may have failed, or the phase has artefacts: the patient as a whole "
            f"moved {found.facts['shift_mm']:.0f} mm, and {found.facts['distorted']:.0%} of the tissue halved or "
            "doubled. Check the contours on it."
            for series, found in self.registered.items()
            if found.facts["shift_mm"] > LARGEST_SHIFT_MM or found.facts["distorted"] > MOST_DISTORTED
        ]


def share_shown(scan: MeasuredScan, points: torch.Tensor) -> float:
    """Beyond the phases, the motion at their edge is all that is known."""
    return float(grid_of(scan.series[0]).contains(points).float().mean())


def check_shows(scan: MeasuredScan, dose: Volume) -> None:
    share = share_shown(scan, dose.grid.points(dose.device)[dose.values >= 0.8 * dose.values.max()])
    if share < SHOWN:
        raise Refusal(f"The 4DCT shows only {share:.0%} of the plan's high dose. Send one that covers the target.")


def _calmed(image: Volume) -> Volume:
    """A phase is noisy, and noise draws a registration toward half a voxel, where interpolation averages it."""
    return image.resampled_to(image.grid, np.minimum(CALM_VOXELS * image.grid.spacing, CALM_MM))


def _register(start: Series, fixed: Reference, phase: Series, number: int, store: FractionStore | None) -> PhaseField:
    device = fixed.image.device
    key = fingerprint("phase", digests(start.images), digests(phase.images), number, device.type)
    if store and key in store:
        return store.get_phase(key, device)
    identity = RigidTransform.identity(start.frame, phase.frame)
    try:
        found = TvAlignment.of(
            replace(fixed, image=_calmed(fixed.image)), _calmed(read_ct(phase)), identity, finest_mm=VOXEL_MM
        )
    except Refusal as refusal:
        raise Refusal(f"{phase.name} (series {phase.uid}): {refusal}") from refusal
    label = f"DEFORM 4DCT {gating_of(phase).name}"
    registration = write_deformable(found.field, identity, start, phase, key, label, FIRST_SERIES_NUMBER + number)
    facts = {name: found.facts[name] for name in ("correlation", "shift_mm", "distorted", "min_jacobian")}
    result = PhaseField(found.field, registration, facts | {"registration_uid": str(registration.SOPInstanceUID)})
    if store:
        store.put_phase(key, result)
    return store.get_phase(key, device) if store else result
