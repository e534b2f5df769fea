"""A static CT to a 4DCT, with its structures on every phase."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydicom import Dataset

from dicomnode.dicom.ct import derived_images, read_ct, write_ct
from dicomnode.dicom.encoding import parse
from dicomnode.dicom.rtstruct import read_structures, write_structures
from dicomnode.dicom.series import Series
from dicomnode.dicom.values import text
from dicomnode.dicom.writing import fingerprint
from dicomnode.errors import Refusal
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.volume import Volume
from dicomnode.motion.anatomy import Thorax
from dicomnode.motion.breathing import Breathing
from dicomnode.motion.cycle import Cycle, State
from dicomnode.motion.network import Generator
from dicomnode.motion.population import excursion_mm
from dicomnode.motion.prediction import Model, predict
from dicomnode.pipelines.amplitude import Amplitude
from dicomnode.pipelines.cases import SynthesisCase
from dicomnode.pipelines.devices import choose_device
from dicomnode.pipelines.models import load_model, model_bytes, model_name
from dicomnode.pipelines.result import Result, digests, provenance
from dicomnode.pipelines.settings import Progress, Settings, no_progress

FIRST_SERIES_NUMBER = 4000
STATES = {"exhale": State(0.0, 0.0), "mid": State(0.5, 0.5), "inhale": State(1.0, 1.0)}
STATE_ASSUMED = "assumed: a free-breathing CT has no known state"
TUMOUR = re.compile(r"gtv|tumou?r|lesion|nodule", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Synthesis(Result):
    breathing: Breathing
    targets: list[Structure]
    envelopes: list[Structure]


def synthesize(
    case: SynthesisCase,
    settings: Settings,
    points: np.ndarray | None = None,
    progress: Progress = no_progress,
    cycle: Cycle | None = None,
    amplitude_is: str = "given",
    revision: int = 0,
) -> Synthesis:
    """`cycle` is a trace's. `amplitude_is` says where the settings' amplitude came from.

    Another `revision` gives other UIDs.
    """
    device, weights, cycle = choose_device(settings.device), model_bytes(settings.model), cycle or Cycle.sinusoid()
    model = load_model(weights)
    amplitude = Amplitude.of(settings, model, amplitude_is)
    progress("Finding the lungs", 0.0)
    ct = read_ct(case.ct).to(device)
    thorax = Thorax.of(ct)
    ct_state, state_source = _input_state(case.ct, settings, cycle)
    structures = read_structures(case.structure_set, ct.grid.z) if case.structure_set else []
    targets = _targets(structures, settings.targets)

    progress("Modelling the motion", 0.1)
    motion = predict(model, ct, thorax, amplitude.diaphragm_mm, settings.surface_mm)
    breathing, diaphragm_mm = Breathing(ct, thorax, motion, ct_state), amplitude.diaphragm_mm
    if diaphragm_mm is None:
        diaphragm_mm = round(excursion_mm(motion.whole[2][thorax.lungs]), 1)
    phases = {100 * k / settings.phases: cycle.state_at(100 * k / settings.phases) for k in range(settings.phases)}
    reach, span = cycle.reach, cycle.reach[1] - cycle.reach[0]
    if state_source == STATE_ASSUMED:  # the CT may have caught either end of a breath
        reach = ct_state.diaphragm - span, ct_state.diaphragm + span
    named = {target: _envelope_of(target, k, len(targets)) for k, target in enumerate(targets, 1)}
    envelopes = breathing.envelopes(named, reach, list(phases.values()))

    derivation = (
        f"Synthetic: a prediction, not a measurement. Research use only. Motion model: "
        f"{model_name(settings.model, weights)}; diaphragm excursion {diaphragm_mm:g} mm ({amplitude.source}); input "
        f"state {ct_state.diaphragm:.2f} of a breath ({state_source}); "
        f"{'traced' if cycle.facts else 'sinusoidal'} cycle."
    )
    notes = [*case.notes, *cycle.notes, *_doubts(case.ct, model, breathing, diaphragm_mm)]
    if not targets:
        notes.append("No ROI is a GTV or is named as a tumour, so there is no envelope.")
    elif state_source == STATE_ASSUMED:
        notes.append(
            "The CT may have caught the tumour at either end of a breath, so the envelope reaches a whole breath "
            "each way, beyond the phases. If its state is known, give --input-state."
        )
    summary = provenance("synthesize", settings.of("synthesize"), device.type, case.inputs) | {
        "synthetic": True,
        "diaphragm_mm": diaphragm_mm,
        "diaphragm_source": amplitude.source,
        "model": model_name(settings.model, weights),
        "trace": cycle.facts or None,
        "input_state": round(ct_state.diaphragm, 3),
        "input_state_source": state_source,
        "lung_volume_cc": round(thorax.lung_volume_cc),
        "phases": list(phases),
        "states": [round(state.diaphragm, 3) for state in phases.values()],
        "structures": _motions(breathing, structures, dict(zip(targets, envelopes, strict=True))),
        "notes": notes,
    }
    breath = hashlib.sha256(weights).hexdigest(), list(phases.values()), reach, derivation, revision
    key = fingerprint(digests(case.inputs), settings.of("synthesize"), *breath, device.type)
    objects = _objects(case, breathing, structures, envelopes, phases, key, derivation, settings, progress)
    paths = None if points is None else _paths(breathing, points, phases)
    return Synthesis(summary, case.ct.first, objects, paths, breathing, targets, envelopes)


def _input_state(ct: Series, settings: Settings, cycle: Cycle) -> tuple[State, str]:
    if settings.input_state is not None:
        return STATES[settings.input_state], "given"
    if ct.is_breath_hold:
        raise Refusal(
            f"{ct.name} is described as a breath-hold scan, which is not a phase of free breathing. "
            "To go on, say which state is nearest with --input-state."
        )
    if gating := ct.gating:
        timing = Cycle.sinusoid() if gating.limb else cycle  # a share of the amplitude holds whatever the timing
        return timing.state_at(gating.phase_percent), "from the series description"
    return STATES["mid"], STATE_ASSUMED


def _doubts(ct: Series, model: Model, breathing: Breathing, diaphragm_mm: float) -> Iterator[str]:
    if isinstance(model, Generator) and not model.validated:
        yield "This model did not beat its baselines on held-out patients, or had none. See its card before using it."
    if isinstance(model, Generator) and diaphragm_mm > model.deepest_mm:
        yield f"The model was trained on breaths of up to {float(model.deepest_mm):.0f} mm; its motion was scaled up."
    if (position := text(parse(ct.first.path, pixels=False), "PatientPosition"))[2:] not in ("", "S"):
        yield f"The patient does not lie on the back ({position}). The motion takes no account of posture."
    points = breathing.thorax.grid.points(breathing.ct.device)[breathing.thorax.lungs][::20]
    if (gone := float((~breathing.ct.grid.contains(breathing.ends[1].move(points))).float().mean())) > 0.005:
        yield f"At end-inhale, {gone:.0%} of the lung has moved out of the CT. Send a CT that reaches further down."


def _targets(structures: Sequence[Structure], names: Sequence[str]) -> list[Structure]:
    solid = [structure for structure in structures if structure.has_volume]
    if unknown := set(names) - {structure.name for structure in solid}:
        raise Refusal(f"No ROI with contours is named {sorted(unknown)}. There are: {[s.name for s in solid]}.")
    if names:
        return [structure for structure in solid if structure.name in names]
    # An IGTV or ITV holds motion already, and Lung-GTV is lung.
    static = [s for s in solid if not re.match(r"i[gc]?tv|lungs?\W*(_[lr])?\s*(-|minus|sub)", s.name, re.IGNORECASE)]
    gross = [s for s in static if s.kind == "GTV" or (s.kind not in ("CTV", "PTV") and TUMOUR.match(s.name))]
    return gross or [s for s in static if s.kind == "CTV"]


def _envelope_of(target: Structure, number: int, count: int) -> Structure:
    kind = "CTV" if target.kind == "CTV" else "GTV"
    return Structure(f"I{kind}{number if count > 1 else ''}^synth", target.frame, kind=kind, colour=(255, 128, 0))


def _motions(
    breathing: Breathing, structures: Sequence[Structure], envelopes: dict[Structure, Structure]
) -> dict[str, Any]:
    motions: dict[str, Any] = {}
    for structure in structures:
        if structure.is_anatomy and structure.has_volume:
            travel = breathing.travel_mm(structure.interior().to(breathing.ct.device)).mean(0).tolist()
            motions[structure.name] = {"motion_mm": {a: round(v, 2) for a, v in zip("xyz", travel, strict=True)}}
            if structure in envelopes:
                motions[structure.name]["envelope"] = envelopes[structure].name
    return motions


def _paths(breathing: Breathing, points: np.ndarray, phases: Mapping[float, State]) -> list[dict[str, float]]:
    start = breathing.ct.values.new_tensor(points)
    return [
        {"phase": phase, "x": x, "y": y, "z": z}
        for phase, state in phases.items()
        for x, y, z in breathing.move(state)(start).tolist()
    ]


def _objects(
    case: SynthesisCase,
    breathing: Breathing,
    structures: Sequence[Structure],
    envelopes: Sequence[Structure],
    phases: Mapping[float, State],
    key: str,
    derivation: str,
    settings: Settings,
    progress: Progress,
) -> Iterator[Dataset]:
    """One phase at a time, so that only the running average and MIP stay in memory."""
    like = parse(case.ct.first.path, pixels=False)

    def series(number: int, label: str, image: Volume, drawn: Sequence[Structure]) -> Iterator[Dataset]:
        own_key = f"{key} {number}"
        yield from write_ct(image, case.ct, own_key, label, FIRST_SERIES_NUMBER + number, derivation)
        if drawn:
            images = derived_images(case.ct, own_key)
            yield write_structures(drawn, images, like, own_key, label, FIRST_SERIES_NUMBER + 100 + number, derivation)

    total, brightest = torch.zeros_like(breathing.ct.values), torch.full_like(breathing.ct.values, -torch.inf)
    distinct = list(dict.fromkeys(phases.values()))
    for done, state in enumerate(distinct):
        progress("Writing the phases", 0.2 + 0.8 * done / (len(distinct) + 1))
        phase = breathing.at(state)
        image, drawn = phase.image(), phase.structures(structures)
        torch.maximum(brightest, image.values, out=brightest)
        for number, percent in enumerate(phases):
            if phases[percent] == state:
                total += image.values
                label = settings.phase_description.format(percent=f"{percent:.1f}", rounded=f"{percent:.0f}")
                yield from series(number, label, image, drawn)

    progress("Writing the average and the MIP", 0.9)
    drawn = [*breathing.at(State(*np.mean(list(phases.values()), axis=0).round(9))).structures(structures), *envelopes]
    yield from series(len(phases), "SYNTH 4D, AVG", Volume(total / len(phases), breathing.ct.grid), drawn)
    yield from series(len(phases) + 1, "SYNTH 4D, MIP", Volume(brightest, breathing.ct.grid), drawn)
