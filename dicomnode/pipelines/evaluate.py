"""A motion model against measured 4DCTs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dicomnode.dicom.collection import Collection
from dicomnode.dicom.ct import read_ct
from dicomnode.dicom.phases import NO_4DCT, MeasuredScan, gating_of, measured_scans
from dicomnode.dicom.rtstruct import read_structures
from dicomnode.dicom.series import Gating, Series
from dicomnode.errors import Refusal
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.volume import Volume
from dicomnode.motion.anatomy import SPACING_MM
from dicomnode.motion.breathing import EXHALE, Breathing
from dicomnode.motion.cycle import State
from dicomnode.motion.measured import LEAST_SURFACE_MM, Example
from dicomnode.motion.metrics import Appearance, Scores, compare, regularity
from dicomnode.motion.network import Generator
from dicomnode.motion.prediction import Model, predict, takes_surface
from dicomnode.pipelines.devices import choose_device
from dicomnode.pipelines.labels import end_exhale
from dicomnode.pipelines.models import load_model, model_bytes, model_name
from dicomnode.pipelines.points import read_points
from dicomnode.pipelines.result import Result, provenance, rounded
from dicomnode.pipelines.settings import Progress, Settings, no_progress

STILL = "no motion"
MOST_APART_MM = 8.0
NUMBER = re.compile(r"(\d+(?:\.\d+)?)[\s%_-]*(in|ex)?(?![a-z])", re.IGNORECASE)
TITLES = {
    "landmark_error_mm": "Landmark error (mm)",
    "field_error_mm": "Error against the registration, in the lungs (mm)",
    "mae_hu": "Mean absolute error (HU)",
    "ssim": "SSIM",
    "lung_volume_variation_percent": "Lung volume variation (%)",
    "dice": "Dice",
    "centre_error_mm": "centre of mass error (mm)",
    "total_variation": "Total variation of the field (mm/mm)",
    "lung_jacobian": "Mean Jacobian in the lungs",
    "least_jacobian": "Least Jacobian",
}


@dataclass(frozen=True, eq=False)
class Evaluation(Result):
    inhales: list[dict[str, Volume]]  # of each 4DCT, by model and as "measured"


def evaluate(
    collection: Collection, settings: Settings, landmarks: Path | None = None, progress: Progress = no_progress
) -> Evaluation:
    device, scans = choose_device(settings.device), list(measured_scans(collection))
    weights = {name: model_bytes(name) for name in ("population", settings.model)}
    models = {model_name(name, content): load_model(content) for name, content in weights.items()}
    if not scans:
        raise Refusal(NO_4DCT)
    if landmarks and len(scans) > 1:
        raise Refusal(f"--landmarks is for one 4DCT, and the input has {len(scans)}. Give only that one.")
    scored, inhales, notes = [], [], []
    for number, scan in enumerate(scans):
        progress(f"Scoring 4DCT {number + 1} of {len(scans)}", number / len(scans))
        try:
            scan.check(collection)
            points = _landmarks(landmarks, scan, device) if landmarks else {}
            found, images = _score(scan, collection, models, points, settings.diaphragm_mm, device)
        except Refusal as refusal:
            notes.append(f"{scan.name} cannot be scored. {refusal}")
        else:
            scored.append(found)
            inhales.append(images)
    if not scored:
        raise Refusal(" ".join(notes[:3]))
    notes.append("Scores would be too good for a patient whom the model was trained on.")
    phases = [phase for found in scored for phase in found["phases"]]
    deepest = [phase for found in scored for phase in found["phases"] if phase["phase"] == found["end_inhale"]]
    parameters = settings.model_dump(include={"model", "diaphragm_mm"})
    summary = provenance("evaluate", parameters, device.type, [image for scan in scans for image in scan.images]) | {
        "end_inhale": _means(deepest),
        "all_phases": _means(phases),
        "4dcts": scored,
        "notes": notes,
    }
    return Evaluation(summary, None, [], None, inhales)


def rows_of(means: Mapping[str, Scores]) -> Iterator[list[Any]]:
    """A title, and each model's score."""
    for key in means[STILL]:
        owner, colon, metric = key.rpartition(": ")
        yield [owner + colon + TITLES[metric], *(scores.get(key) for scores in means.values())]


def _score(
    scan: MeasuredScan,
    collection: Collection,
    models: Mapping[str, Model],
    landmarks: Mapping[Series, Tensor],
    diaphragm_mm: float | None,
    device: torch.device,
) -> tuple[dict[str, Any], dict[str, Volume]]:
    """As in the paper, each phase is predicted from end-exhale and that phase's measured amplitude."""
    size = max([64, *(int(model.size) for model in models.values() if isinstance(model, Generator))])
    reference, exhale, reduced = end_exhale(scan, size, device)
    if landmarks and reference not in landmarks:
        raise Refusal(f"Its end-exhale phase is {gating_of(reference).name}, which has no landmarks. Add them.")
    examples = {series: exhale.to(image) for series, image in reduced.items() if series is not reference}
    inhale = max(examples, key=lambda series: examples[series].diaphragm_mm)
    deepest, thorax, points = examples[inhale], exhale.thorax, exhale.lung_points
    if deepest.diaphragm_mm < 1:
        raise Refusal("Its diaphragm moves less than 1 mm, so there is no breath to predict.")

    if landmarks:
        _check_landmarks(landmarks, reference, examples)

    def appearance(series: Series, lung_points: Tensor) -> Appearance:
        return Appearance(_image(series, device), _drawn(collection, series), lung_points, landmarks.get(series))

    start, breaths = appearance(reference, points), {}
    for name, model in models.items():
        if takes_surface(model) and diaphragm_mm is None:
            if not deepest.surface_mm >= LEAST_SURFACE_MM or np.isnan([e.surface_mm for e in examples.values()]).any():
                raise Refusal("Its anterior skin is out of view or does not move, and this model needs its amplitude.")
            motion = predict(model, start.image, thorax, None, deepest.surface_mm)
            shares = {series: example.surface_mm / deepest.surface_mm for series, example in examples.items()}
        else:
            motion = predict(model, start.image, thorax, deepest.diaphragm_mm if diaphragm_mm is None else diaphragm_mm)
            shares = {series: example.diaphragm_mm / deepest.diaphragm_mm for series, example in examples.items()}
        breaths[name] = Breathing(start.image, thorax, motion, EXHALE), shares

    pictures: dict[str, Volume] = {}
    box, phases = start.image.grid.window(*exhale.box), []
    assert box is not None
    at_rest = regularity(deepest.field.scaled(0).resampled_to(thorax.grid), thorax)
    for series, example in examples.items():
        true = appearance(series, example.field(points))
        scores = {STILL: compare(start, true, start, box) | at_rest}
        images = {"measured": true.image, STILL: start.image}
        for name, (breathing, shares) in breaths.items():
            phase = breathing.at(State(shares[series], shares[series]))
            drawn = dict(zip(start.structures, phase.structures(start.structures.values()), strict=True))
            marks = None if start.landmarks is None else phase.move(start.landmarks)
            predicted = Appearance(phase.image(), drawn, phase.move(points), marks)
            scores[name] = compare(predicted, true, start, box) | regularity(phase.forward, thorax)
            images[name] = predicted.image
        if series is inhale:
            pictures = {name: Volume(v.values[box].cpu().clone(), v.grid[box]) for name, v in images.items()}
        amplitudes = _plain({"diaphragm_mm": example.diaphragm_mm, "surface_mm": example.surface_mm})
        scores = {name: _plain(found) for name, found in scores.items()}
        phases.append({"phase": gating_of(series).name, **amplitudes, "scores": scores})
    ends = {"end_exhale": gating_of(reference).name, "end_inhale": gating_of(inhale).name}
    return {"series": reference.uid, **ends, "phases": phases}, pictures


def _image(series: Series, device: torch.device) -> Volume:
    """No finer than the paper's cube, which is what its scores were taken on."""
    ct = read_ct(series).to(device)
    return ct.coarsened(np.maximum(ct.grid.spacing, SPACING_MM))


def _drawn(collection: Collection, series: Series) -> dict[str, Structure]:
    """The solid anatomy on a phase, by its name without the phase, where that is still its own."""
    header = collection.structure_set_on(series)
    found = [s for s in read_structures(header, series.z) if s.is_anatomy and s.has_volume] if header else []
    suffix = rf"([\s_-]+[cpt]?|(?<!\d))0*{gating_of(series).percent:.0f}(\.0)?\s*%?[\s_]*(in|ex)?$"
    stems = [re.sub(suffix, "", structure.name, flags=re.IGNORECASE) for structure in found]
    return {stem if stem and stems.count(stem) == 1 else s.name: s for stem, s in zip(stems, found, strict=True)}


def _landmarks(folder: Path, scan: MeasuredScan, device: torch.device) -> dict[Series, Tensor]:
    files = [file for file in sorted(folder.glob("*.[cC][sS][vV]")) if not file.name.startswith(".")]
    found, phases = {}, {gating_of(series): series for series in scan.series}
    for file in files:
        named = [Gating(float(percent), limb.title()) for percent, limb in NUMBER.findall(file.stem)]
        if not named or named[-1] not in phases:
            names = ", ".join(gating.name for gating in phases)
            raise Refusal(f"{file.name} is not named after one of its phases ({names}). Rename it, or leave it out.")
        if phases[named[-1]] in found:
            raise Refusal(f"{file.name} is the second file of landmarks for {named[-1].name}. Leave one out.")
        found[phases[named[-1]]] = torch.tensor(read_points(file), dtype=torch.float32, device=device)
    if len(found) < 2:
        raise Refusal(f"{folder} is not a folder with the landmarks of two or more phases, named like 50.csv.")
    if len({len(points) for points in found.values()}) > 1:
        raise Refusal(f"The files in {folder} differ in length. Each must list the same landmarks in the same order.")
    return found


def _check_landmarks(landmarks: Mapping[Series, Tensor], exhale: Series, examples: Mapping[Series, Example]) -> None:
    """Voxel indices, other axes or another order would all give a figure that looks like an error."""
    start = landmarks[exhale]
    for series in landmarks.keys() & examples.keys():
        example = examples[series]
        if example.exhale.grid.contains(start).float().mean() < 0.8:
            raise Refusal("Its landmarks do not lie around its lungs. Give them in patient (LPS) millimetres.")
        if (apart := float((example.field(start) - landmarks[series]).norm(dim=1).mean())) > MOST_APART_MM:
            raise Refusal(
                f"Its landmarks at {gating_of(series).name} lie {apart:.0f} mm on average from where the images show "
                "that they went. List them in the same order in each file, in patient (LPS) millimetres."
            )


def _plain(scores: Scores) -> Scores:
    return {key: rounded(value) if value is not None and np.isfinite(value) else None for key, value in scores.items()}


def _means(phases: Sequence[dict[str, Any]]) -> dict[str, Scores]:
    """Each score over the phases where every model has it, so that the models are compared on the same ones."""
    means: dict[str, Scores] = {name: {} for name in phases[0]["scores"]}
    for key in dict.fromkeys(key for phase in phases for key in phase["scores"][STILL]):
        rows = [row for phase in phases if None not in (row := [s.get(key) for s in phase["scores"].values()])]
        for k, scores in enumerate(means.values()):
            scores[key] = rounded(float(np.mean([row[k] for row in rows]))) if rows else None
    return means
