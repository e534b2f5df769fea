"""A static CT to a 4DCT, with its structures on every phase, its targets' reach and its plans' doses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial

import numpy as np
import torch
from pydicom import Dataset

from dicomnode.dicom.ct import derived_images, read_ct, write_ct
from dicomnode.dicom.encoding import parse
from dicomnode.dicom.rtstruct import read_structures, write_structures
from dicomnode.dicom.slices import Slices
from dicomnode.dicom.writing import fingerprint
from dicomnode.errors import Refusal
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.threads import on_all_cores
from dicomnode.geometry.volume import Volume
from dicomnode.motion.anatomy import Thorax
from dicomnode.motion.breathing import Breathing
from dicomnode.motion.cycle import Cycle, State
from dicomnode.pipelines.breathing_cases import MeasuredCase, SynthesisCase
from dicomnode.pipelines.devices import choose_device
from dicomnode.pipelines.dose_4d import doses_4d
from dicomnode.pipelines.fraction_store import FractionStore
from dicomnode.pipelines.measured import follow_measured
from dicomnode.pipelines.motion_result import MotionResult, followed
from dicomnode.pipelines.predicted_motion import Predicted
from dicomnode.pipelines.result import digests, provenance
from dicomnode.pipelines.settings import OF_DOSES, Progress, Settings, no_progress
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

FIRST_SERIES_NUMBER = 4000
LABEL = "SYNTH 4D"
MOST_VOXELS_AT_ONCE = 100_000_000  # of the phases that are made side by side


def synthesize(
    case: SynthesisCase,
    settings: Settings,
    points: np.ndarray | None = None,
    progress: Progress = no_progress,
    cycle: Cycle | None = None,
    amplitude_is: str = "given",
    revision: int = 0,
    store: FractionStore | None = None,
) -> MotionResult:
    """`cycle` is a trace's. `amplitude_is` says where the settings' amplitude came from.

    Another `revision` gives other UIDs. A measured 4DCT's registrations are kept in the `store`.
    """
    if isinstance(case, MeasuredCase):
        return follow_measured(case, settings, points, progress, cycle, amplitude_is, store)
    progress("Modelling the motion", 0.0)
    ct = read_ct(case.ct).to(choose_device(settings.device))
    thorax = Thorax.of(ct)
    if case.ct.is_breath_hold and settings.input_state is None:
        raise Refusal(
            f"{case.ct.name} is described as a breath-hold scan, which is not a phase of free breathing. "
            "To go on, say which state is nearest with --input-state."
        )
    predicted = Predicted.of(case.ct, ct, thorax, settings, cycle, amplitude_is)
    breathing, cycle = predicted.breathing, predicted.cycle
    structures = read_structures(case.structure_set, ct.grid.z) if case.structure_set else []
    drawn = targets_among(structures, settings.targets)

    progress("Sampling the motion", 0.1)
    phases = {100 * k / settings.phases: cycle.state_at(100 * k / settings.phases) for k in range(settings.phases)}
    reach, span = cycle.reach, cycle.reach[1] - cycle.reach[0]
    if not predicted.state_known:  # the CT may have caught either end of a breath
        reach = breathing.ct_state.diaphragm - span, breathing.ct_state.diaphragm + span
    swept, blanks = blank_envelopes(drawn, structures, "synth", settings.confidence)
    swept = breathing.envelopes(dict(zip(drawn, swept, strict=True)), reach, list(phases.values()))
    targets = []
    if drawn:
        motions = predicted.motions_of(drawn)
        targets = [
            Target.of(*rois, motions, settings.confidence, ct.grid) for rois in zip(drawn, swept, blanks, strict=True)
        ]
    body = Volume.from_numpy(thorax.body, thorax.grid, ct.device)
    doses, on_doses = doses_4d(case, lambda: predicted.motions, body, structures, settings)

    notes = [*(n for target in targets for n in target.notes(ct.grid)), *case.notes, *predicted.doubts(), *on_doses]
    if not targets:
        notes.append(NO_TARGET if case.structure_set else NO_STRUCTURES)
    elif predicted.diaphragm_mm and not predicted.state_known:
        notes.append(
            "The CT may have caught the tumour at either end of a breath, so the envelopes reach a whole breath "
            "each way, beyond the phases. If its state is known, give --input-state."
        )
    moves = [partial(breathing.moved, state) for state in phases.values()]
    summary = provenance("synthesize", settings.of("synthesize"), ct.device.type, case.inputs) | {
        **predicted.facts,
        "lung_volume_cc": round(thorax.lung_volume_cc),
        "phases": list(phases),
        "states": [round(state.diaphragm, 3) for state in phases.values()],
        "structures": structure_table(structures, targets, breathing.travel_mm, moves, ct.device),
        "doses": [dose.facts for dose in doses],
        "notes": notes,
    }
    # What does not change an object must not change its UID: a dose that comes later adds only its own.
    parameters = {name: value for name, value in settings.of("synthesize").items() if name not in OF_DOSES}
    breath = predicted.digest, list(phases.values()), reach, predicted.facts, revision
    key = fingerprint(digests(case.anatomy), parameters, *breath, ct.device.type)
    envelopes = [roi for target in targets for roi in (target.swept, target.envelope)]
    low, high = thorax.grid.box_of(thorax.lungs)
    centre = drawn[0].interior().mean(0).numpy() if drawn else low + (high - low) * [0.25, 0.6, 0.5]
    loop = Loop(ct, centre, structures, drawn, envelopes)

    def objects() -> Iterator[Dataset | Slices]:
        yield from _phases(
            case, breathing, structures, envelopes, phases, key, predicted.derivation, settings, progress, loop
        )
        for dose in doses:
            yield from dose.objects(case.ct, key, LABEL, predicted.derivation)
        yield from occupancies(targets, case.ct, key, LABEL)

    paths = regions = None
    if points is not None:
        start = ct.values.new_tensor(points)
        moved = ((percent, state.diaphragm, breathing.moved(state, start)) for percent, state in phases.items())
        paths, regions = followed(start, moved, predicted.motions, settings.confidence)
    return MotionResult(summary, case.ct.first, objects(), paths, regions, ct, centre, loop, cycle, targets, doses)


def _phases(
    case: SynthesisCase,
    breathing: Breathing,
    structures: Sequence[Structure],
    envelopes: Sequence[Structure],
    phases: Mapping[float, State],
    key: str,
    derivation: str,
    settings: Settings,
    progress: Progress,
    loop: Loop,
) -> Iterator[Dataset | Slices]:
    """A few phases at a time, so that only the running average and MIP stay in memory."""
    like, ct = parse(case.ct.first.path, pixels=False), breathing.ct

    def series(number: int, label: str, image: Volume, drawn: Sequence[Structure]) -> Iterator[Dataset | Slices]:
        own_key = f"{key} {number}"
        yield write_ct(image, case.ct, own_key, label, FIRST_SERIES_NUMBER + number, derivation)
        if drawn:
            images = derived_images(case.ct, own_key)
            yield write_structures(drawn, images, like, own_key, label, FIRST_SERIES_NUMBER + 100 + number, derivation)

    def made(state: State | None) -> tuple[Volume | None, list[Structure]]:
        """Without a state, the average's structures."""
        phase = breathing.at(state or State(*np.mean(list(phases.values()), axis=0).round(9)))
        if state is None:
            return None, [*phase.structures(structures), *envelopes]
        image = phase.image()
        loop.add([percent for percent in phases if phases[percent] == state], state.diaphragm, image, phase.backward)
        return image, phase.structures(structures)

    total, brightest = torch.zeros_like(ct.values), torch.full_like(ct.values, -torch.inf)
    distinct = [*dict.fromkeys(phases.values()), None]
    at_once = MOST_VOXELS_AT_ONCE // ct.values.numel() if ct.values.is_cpu else 1
    with closing(on_all_cores(made, distinct, at_once)) as found:
        for done, (state, (image, drawn)) in enumerate(zip(distinct, found, strict=True)):
            progress("Writing the phases", 0.2 + 0.75 * done / len(distinct))
            for number, percent in enumerate(phases):
                if image and phases[percent] == state:
                    total += image.values
                    torch.maximum(brightest, image.values, out=brightest)
                    label = settings.phase_description.format(percent=f"{percent:.1f}", rounded=f"{percent:.0f}")
                    yield from series(number, label, image, drawn)

    yield from series(len(phases), f"{LABEL}, AVG", Volume(total.div_(len(phases)), ct.grid), drawn)
    yield from series(len(phases) + 1, f"{LABEL}, MIP", Volume(brightest, ct.grid), drawn)
