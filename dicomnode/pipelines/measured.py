"""A measured 4DCT: its structures on every phase, and its targets and doses under its own motion."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from pydicom import Dataset

from dicomnode.dicom.ct import grid_of, read_ct
from dicomnode.dicom.encoding import parse
from dicomnode.dicom.phases import gating_of
from dicomnode.dicom.rtstruct import read_structures, write_structures
from dicomnode.dicom.series import Series
from dicomnode.dicom.writing import fingerprint
from dicomnode.errors import Refusal
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.motion.cycle import Cycle
from dicomnode.motion.targets import swept_by
from dicomnode.pipelines.breathing_cases import MeasuredCase, not_compared
from dicomnode.pipelines.commissioning import Commissioning
from dicomnode.pipelines.devices import choose_device
from dicomnode.pipelines.dose_4d import doses_4d
from dicomnode.pipelines.dose_notes import on_average
from dicomnode.pipelines.fraction_store import FractionStore
from dicomnode.pipelines.measured_motion import DERIVATION, SHOWN, Measured, share_shown
from dicomnode.pipelines.motion_result import MotionResult, followed
from dicomnode.pipelines.result import digests, provenance
from dicomnode.pipelines.settings import Progress, Settings
from dicomnode.pipelines.targets import (
    NO_STRUCTURES,
    NO_TARGET,
    Target,
    blank_envelopes,
    occupancies,
    structure_table,
    targets_among,
)
from dicomnode.pipelines.views import Loop
from dicomnode.registration.images import Reference

FIRST_SERIES_NUMBER = 4100
LABEL = "4DCT"


def follow_measured(
    case: MeasuredCase,
    settings: Settings,
    points: np.ndarray | None,
    progress: Progress,
    cycle: Cycle | None,
    amplitude_is: str,
    store: FractionStore | None,
) -> MotionResult:
    """The trace, the amplitude and the model serve only the comparison with a static CT."""
    device, scan = choose_device(settings.device), case.scan
    progress("Reading the planning anatomy", 0.0)
    reference, grid = Reference.of(read_ct(case.ct).to(device)), grid_of(case.ct)
    structures = read_structures(case.structure_set, grid.z) if case.structure_set else []
    shown = {roi: share_shown(scan, roi.interior()) for roi in structures if roi.is_anatomy and roi.has_volume}
    wanted = targets_among(structures, settings.targets)
    drawn = [target for target in wanted if shown.get(target, 0) >= SHOWN]
    measured = Measured.of(
        scan, case.ct, reference, settings.seed, store, lambda done: progress("Registering the phases", 0.7 * done)
    )
    orbit, motions = measured.orbit, measured.motions

    progress("Sampling the motion", 0.7)
    on_phases = [
        structures if series is case.ct else _propagated(structures, field, grid_of(series), drawn)
        for series, field in zip(scan.series, measured.fields, strict=True)
    ]
    targets = [
        Target.of(target, swept_by(target, orbit, swept, grid), envelope, motions, settings.confidence, grid)
        for target, swept, envelope in zip(
            drawn, *blank_envelopes(drawn, structures, "4dct", settings.confidence), strict=True
        )
    ]
    doses, on_doses = doses_4d(case, lambda: motions, reference.body, structures, settings)
    notes = [*(n for target in targets for n in target.notes(grid)), *case.notes, *measured.doubts(), *on_doses]
    notes += [*_on_what_is_shown(shown, wanted), *_notes(case, settings, cycle, bool(wanted))]
    commissioning = None
    if case.static:
        progress("Comparing with the motion model", 0.85)
        try:
            commissioning = Commissioning.of(measured, case.ct, case.static, drawn, settings, cycle, amplitude_is)
        except Refusal as refusal:
            notes.append(not_compared(case.static, refusal))

    table = structure_table(structures, targets, orbit.travel_mm, measured.fields, device)
    for roi, share in shown.items():
        table[roi.name] |= {
            "in_4dct": round(share, 3),
            **({"motion_mm": dict.fromkeys("xyz")} if share < SHOWN else {}),
        }
    percents = [round(gating_of(series).phase_percent, 1) for series in scan.series]
    summary = provenance("synthesize", settings.of("synthesize"), device.type, case.inputs) | {
        **measured.facts,
        "drawn_on": case.ct.name,
        "phases": percents,
        "states": (orbit.states.round(3) + 0.0).tolist(),
        "time_shares": orbit.shares.round(4).tolist(),
        "registrations": [found.facts | {"series": series.uid} for series, found in measured.registered.items()],
        "structures": table,
        "doses": [dose.facts for dose in doses],
        "comparison": commissioning and commissioning.facts,
        "notes": notes,
    }
    key = fingerprint(digests(case.anatomy), settings.targets, settings.confidence, settings.seed, device.type)
    envelopes = [roi for target in targets for roi in (target.swept, target.envelope)]
    shifted = _propagated(envelopes, measured.shifted, grid_of(scan.series[0])) if measured.shift_mm else envelopes
    sets = {series: [*rois, *shifted] for series, rois in zip(scan.series, on_phases, strict=True)}
    sets[case.ct] = [*structures, *envelopes]

    def objects() -> Iterator[Dataset | Path]:
        yield from _structure_sets(sets if structures else {}, key)
        yield from measured.objects
        for dose in doses:
            yield from dose.objects(case.ct, key, LABEL, DERIVATION, measured.registration_uids)
        yield from occupancies(targets, case.ct, key, LABEL)

    paths = regions = None
    if points is not None:
        start = orbit.breath.vectors.new_tensor(points)
        moved = zip(percents, orbit.states, (field(start) for field in measured.fields), strict=True)
        paths, regions = followed(start, moved, motions, settings.confidence)
    centre = drawn[0].interior().mean(0).numpy() if drawn else _where_it_moves(orbit.breath, reference)
    loop = Loop(reference.image, centre, structures, drawn, shifted)
    for percent, state, series, field in zip(percents, orbit.states, scan.series, measured.fields, strict=True):
        loop.add([percent], state, read_ct(series).to(device), field.approximate_preimage)
    about = regions, reference.image, centre, loop, None, targets, doses, commissioning
    return MotionResult(summary, case.ct.first, objects(), paths, *about)


def _propagated(
    structures: Sequence[Structure], forward: DisplacementField, image: Grid, targets: Sequence[Structure] = ()
) -> list[Structure]:
    """Couch, bolus and isocentre stay. A target, or an ROI that was whole, gets TG-263's `~` if it leaves the scan."""
    if not structures:
        return []
    nodes = Grid.covering(forward.grid.low, forward.grid.high, forward.grid.spacing / 1.5, image.frame)
    backward = DisplacementField.from_positions(
        forward.approximate_preimage(nodes.points(forward.device)), nodes, image.frame
    )
    found = []
    for roi in structures:
        moved = roi.propagated(forward, backward, image) if roi.is_anatomy else roi.on_slices(image.z)
        moved = moved if moved.planes or not (roi.is_anatomy and roi.has_volume) else roi.shifted_by(forward, image)
        whole = (
            roi.is_anatomy and roi.has_volume and roi.slices[0] < roi.planes[0].z <= roi.planes[-1].z < roi.slices[-1]
        )
        cut = (whole or roi in targets) and not image.contains(
            forward(forward.vectors.new_tensor(roi.vertices()))
        ).all()
        found.append(replace(moved, name=f"{roi.name[:63].removesuffix('~')}~") if cut else moved)
    return found


def _structure_sets(sets: dict[Series, list[Structure]], key: str) -> Iterator[Dataset]:
    for number, (series, structures) in enumerate(sets.items()):
        name = gating_of(series).name if series.gating and not series.is_projection else "planning CT"
        rois = [roi.on_slices(series.z) for roi in structures]
        like, own_key = parse(series.first.path, pixels=False), f"{key} {number}"
        yield write_structures(
            rois, series.images, like, own_key, f"{LABEL}, {name}", FIRST_SERIES_NUMBER + number, DERIVATION
        )


def _on_what_is_shown(shown: dict[Structure, float], targets: Sequence[Structure]) -> Iterator[str]:
    for target in (target for target in targets if shown.get(target, 0) < SHOWN):
        yield f"The 4DCT does not show all of '{target.name}', so its motion is unknown and it has no envelope."
    if partly := [f"{1 - share:.0%} of '{roi.name}'" for roi, share in shown.items() if share < 0.99]:
        yield f"The 4DCT does not reach {', '.join(partly)}. There its edge's motion stands in, with a wider error."


def _notes(case: MeasuredCase, settings: Settings, cycle: Cycle | None, has_targets: bool) -> Iterator[str]:
    if not has_targets:
        yield NO_TARGET if case.structure_set else NO_STRUCTURES
    if case.ct.is_projection and case.structure_set:
        yield on_average(case.ct)
    if cycle or settings.input_state or settings.diaphragm_mm is not None or settings.surface_mm is not None:
        yield "The motion is the 4DCT's own. A given amplitude, state or trace serves only to compare a static CT."


def _where_it_moves(breath: DisplacementField, reference: Reference) -> np.ndarray:
    weight = (breath.vectors.square().sum(0) + 1e-6) * reference.body.resampled_to(breath.grid).values
    points = breath.grid.points(breath.device)
    right = weight * (points[..., 0] < (points[..., 0] * weight).sum() / weight.sum())  # and not the midline
    return np.asarray((torch.tensordot(right, points, 3) / right.sum()).cpu().numpy())
