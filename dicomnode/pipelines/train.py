"""Measured 4DCTs to a motion model."""

from __future__ import annotations

import hashlib
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dicomnode.dicom.collection import Collection
from dicomnode.dicom.writing import fingerprint
from dicomnode.errors import Refusal
from dicomnode.geometry.sampling import sample
from dicomnode.motion.augmentation import augmented
from dicomnode.motion.measured import LEAST_SURFACE_MM, Example
from dicomnode.motion.network import Generator, cube
from dicomnode.motion.population import PopulationModel
from dicomnode.motion.prediction import Model
from dicomnode.motion.training import Trainer
from dicomnode.pipelines.devices import choose_device
from dicomnode.pipelines.labels import Label
from dicomnode.pipelines.models import load_model, model_bytes, read_tensors, save_tensors
from dicomnode.pipelines.result import provenance
from dicomnode.pipelines.settings import Progress, Training, no_progress
from dicomnode.pipelines.training_set import Scan, TrainingSet

CHECKPOINT_SECONDS = 60
CHECKPOINT, MODEL = "checkpoint.safetensors", "model.safetensors"


def train(
    collection: Collection, settings: Training, out: Path, cache: Path, progress: Progress = no_progress
) -> tuple[dict[str, Any], list[str]]:
    """Writes the model into `out`, going on from the checkpoint there if there is one.

    Returns the summary, and why each 4DCT that was left out was.
    """
    device = choose_device(settings.device)
    generator, origin = _first_weights(settings)
    found = TrainingSet.of(collection, settings, int(generator.size), cache, device, progress)
    learnt, unseen, notes = found.learnt, found.unseen, list(found.notes)

    progress("Scoring the held-out patients", 0.0)
    baselines = {"no motion": None, "population": load_model(model_bytes("population")), "start": generator.to(device)}
    errors = {name: held_out_error(model, unseen, device) for name, model in baselines.items()}
    _describe(generator, learnt, settings)
    trainer, labels = Trainer(generator, settings.loss, device), [label for scan in learnt for label in scan.labels]
    sides = [label.path.name for label in labels], [scan.inhale.path.name for scan in unseen]
    key = fingerprint(*sides, settings.model_dump(exclude={"device", "epochs"}), origin)
    history = _fit(trainer, labels, unseen, settings, key, out / CHECKPOINT, progress)
    trained = errors["trained"] = history[-1]["held_out_mm"]
    better = [name for name, error in errors.items() if error is not None and error < trained]
    generator.validated.fill_(bool(unseen) and not better)
    save_tensors(generator.state_dict(), out / MODEL)

    if not unseen:
        notes.append("Only one patient could be used, so none was held out and the model is not validated at all.")
    elif better:
        notes.append(
            f"On the held-out patients, the trained model is worse than: {', '.join(better)}. "
            "Do not use it. More patients, or fewer epochs from --from network, may help."
        )
    if unseen and settings.start not in (None, "network"):
        notes.append("If the starting model was trained on a patient who is now held out, these errors are too low.")
    inhales = [scan.inhale.diaphragm_mm for scan in learnt]
    parameters = settings.model_dump(exclude={"device", "held_out", "start"})
    parameters |= {"size": int(generator.size), "width": generator.width}
    summary = provenance("train", parameters, device.type, []) | {
        "started_from": origin,
        "sha256": hashlib.sha256((out / MODEL).read_bytes()).hexdigest(),
        "weights": sum(part.numel() for part in generator.parameters()),
        "training": _counts(learnt),
        "held_out": _counts(unseen),
        "diaphragm_mm": [round(value, 1) for value in np.percentile(inhales, [0, 50, 100]).tolist()],
        "diaphragm_per_surface": round(float(generator.diaphragm_per_surface), 2) or None,
        "held_out_error_mm": errors,
        "history": history,
        "notes": notes,
    }
    return summary, found.left_out


def _first_weights(settings: Training) -> tuple[Generator, str]:
    torch.manual_seed(settings.seed)
    if settings.start is None:
        return Generator(settings.size or 64, settings.width or 16), "scratch"
    model = load_model(content := model_bytes(settings.start))
    if not isinstance(model, Generator):
        raise Refusal("Training can go on only from a network. Give --from network, or a file that `train` wrote.")
    if settings.size not in (None, int(model.size)) or settings.width not in (None, model.width):
        raise Refusal(f"That model has size {int(model.size)} and width {model.width}. Leave out --size and --width.")
    name = "the shipped network" if settings.start == "network" else "a model file"
    return model, f"{name} (SHA-256 {hashlib.sha256(content).hexdigest()[:12]})"


def _describe(generator: Generator, scans: Sequence[Scan], settings: Training) -> None:
    inhales = [scan.inhale for scan in scans]
    shown = [(label.diaphragm_mm, label.surface_mm) for label in inhales if math.isfinite(label.surface_mm)]
    diaphragm_mm, surface_mm = np.mean(shown or [(0, 0)], axis=0)
    generator.diaphragm_per_surface.fill_(diaphragm_mm / surface_mm if surface_mm >= LEAST_SURFACE_MM else 0)
    generator.by_surface.fill_(settings.amplitude == "surface")
    generator.deepest_mm.fill_(max(label.diaphragm_mm for label in inhales))
    if settings.amplitude == "surface" and not generator.diaphragm_per_surface:
        raise Refusal("The skin hardly moves in these 4DCTs. Train with --amplitude diaphragm.")


def _fit(
    trainer: Trainer,
    labels: Sequence[Label],
    unseen: Sequence[Scan],
    settings: Training,
    key: str,
    checkpoint: Path,
    progress: Progress,
) -> list[dict[str, Any]]:
    """Each step's random numbers come from its own number, so that a resumed run is the same as an unbroken one."""
    generator, steps, first = trainer.generator, settings.epochs * len(labels), 0
    device, mark = generator.size.device, torch.tensor(list(bytes.fromhex(key)), dtype=torch.uint8)
    errors: list[float] = []
    held_out: list[float] = []
    if checkpoint.exists():
        state = read_tensors(checkpoint)
        if not state["key"].equal(mark) or len(state["errors"]) > steps:
            raise Refusal(
                f"{checkpoint} is from other 4DCTs, other options, more epochs or another version. Give the same "
                "command to go on with it, or name a new folder; --cache reuses the registrations."
            )
        trainer.restore(state)
        errors, held_out, first = state["errors"].tolist(), state["held out"].tolist(), len(state["errors"])
    saved_at = time.monotonic()
    for step in range(first, steps):
        epoch, position = divmod(step, len(labels))
        so_far = f", held-out error {held_out[-1]:.2f} mm" if unseen and held_out else ""
        progress(f"Training, epoch {epoch + 1} of {settings.epochs}{so_far}", step / steps)
        example = labels[np.random.default_rng([settings.seed, 0, epoch]).permutation(len(labels))[position]].load(
            device
        )
        cubes = augmented(example, int(generator.size), np.random.default_rng([settings.seed, 1, step]))
        errors.append(trainer.step(cubes, _amplitude_mm(generator, example), step / steps))
        if not math.isfinite(errors[-1]):
            raise Refusal("Training has diverged. Name a new folder, and try another --seed or --loss field.")
        if position == len(labels) - 1:
            held_out.append(held_out_error(generator, unseen, device) or math.nan)
        if step in (0, steps - 1) or time.monotonic() - saved_at > CHECKPOINT_SECONDS:
            record = {"key": mark, "errors": torch.tensor(errors), "held out": torch.tensor(held_out)}
            save_tensors(trainer.state() | record, checkpoint)
            saved_at = time.monotonic()
    return [
        {"epoch": k + 1, "training_mm": round(float(mean), 3), "held_out_mm": round(held_out[k], 3) if unseen else None}
        for k, mean in enumerate(np.reshape(errors, (settings.epochs, -1)).mean(1))
    ]


def _amplitude_mm(generator: Generator, example: Example) -> float:
    return example.surface_mm if generator.by_surface else example.diaphragm_mm


@torch.no_grad()
def held_out_error(model: Model | None, scans: Sequence[Scan], device: torch.device) -> float | None:
    """The mean distance within the lungs from the registered motion to end-inhale."""
    errors = []
    for example in (scan.inhale.load(device) for scan in scans):
        points = example.lung_points
        error = example.field(points) - points
        if isinstance(model, PopulationModel):
            error -= points.new_tensor(model.in_lungs(points.cpu().numpy()) * example.diaphragm_mm)
        elif model:
            box = cube(example.box, int(model.size), example.exhale.grid.frame)
            error -= sample(model(example.exhale.resampled_to(box).values, _amplitude_mm(model, example)), box, points)
        errors.append(float(error.norm(dim=1).mean()))
    return round(float(np.mean(errors)), 3) if errors and np.isfinite(errors).all() else None


def _counts(scans: Sequence[Scan]) -> dict[str, int]:
    pairs = sum(len(scan.labels) for scan in scans)
    return {"patients": len({scan.patient for scan in scans}), "4dcts": len(scans), "phase_pairs": pairs}
