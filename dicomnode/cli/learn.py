"""The commands that fit and score a motion model."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dicomnode import api
from dicomnode.choices import Loss
from dicomnode.cli import options
from dicomnode.cli.terminal import print_json, print_notes, print_table, progress_bar
from dicomnode.pipelines.process import tune_for_computing
from dicomnode.pipelines.settings import DEFAULT_MODEL, Amplitude

Scans = Annotated[list[Path], Argument(metavar="INPUT...", help="Measured 4DCTs: DICOM files, folders and zip files.")]


def train(
    inputs: Scans,
    out: Annotated[Path, Option(metavar="DIR", help="For the model and its card. The same command resumes in it.")],
    epochs: Annotated[int, Option(help="Passes over every pair of phases.")] = 20,
    start: Annotated[
        str | None, Option("--from", metavar="network|FILE", help="Weights to go on from. Default: from scratch.")
    ] = None,
    amplitude: Annotated[Amplitude, Option(help="What the model is told of a breath's depth.")] = "diaphragm",
    loss: Annotated[Loss, Option(help="The paper's, or one of its ablations.")] = "field+joint-gan",
    size: Annotated[
        int | None, Option(help="The cube's edge in voxels: 32, 64 or the paper's 128. Default: 64.")
    ] = None,
    width: Annotated[int | None, Option(help="Channels of the first layer. Default: 16; the paper has 64.")] = None,
    held_out: Annotated[
        list[str] | None, Option(metavar="PATIENT_ID", help="Scored, not trained on. Repeatable. Default: a fifth.")
    ] = None,
    cache: Annotated[Path | None, Option(metavar="DIR", help="For the registrations. Default: in --out.")] = None,
    json: options.Json = False,
    device: options.OnDevice = "auto",
    seed: options.Seed = 0,
) -> None:
    """Fit a motion model to a clinic's own 4DCTs.

    Example: dicomnode train 4dcts/ --from network --out model
    """
    settings: dict[str, Any] = {
        "epochs": epochs,
        "start": start,
        "amplitude": amplitude,
        "loss": loss,
        "size": size,
        "width": width,
        "held_out": sorted({patient.strip() for patient in held_out or ()}),
    }
    tune_for_computing()
    with progress_bar(logged=True) as progress:
        summary = api.train(inputs, out, cache=cache, progress=progress, device=device, seed=seed, **settings)
    from dicomnode.pipelines.train import MODEL

    if json:
        print_json(summary)
        return
    print_table(["Model", "Error on held-out patients (mm)"], summary["held_out_error_mm"].items())
    print_notes([*summary["left_out"], *summary["notes"]])
    print(f"Model: {out / MODEL}")


def evaluate(
    inputs: Scans,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for summary.json and report.html.")],
    model: options.Model = DEFAULT_MODEL,
    landmarks: Annotated[
        Path | None, Option(metavar="DIR", help="A CSV (x,y,z) for each phase of one 4DCT, named like 00.csv, 10.csv.")
    ] = None,
    diaphragm_mm: Annotated[float | None, Option(help="The excursion to predict. Default: as measured.")] = None,
    json: options.Json = False,
    device: options.OnDevice = "auto",
    seed: options.Seed = 0,
) -> None:
    """Score a motion model against measured 4DCTs, beside no motion and the population model.

    Example: dicomnode evaluate 4dct/ --model model/model.safetensors --out scores
    """
    settings: dict[str, Any] = {"model": model, "diaphragm_mm": diaphragm_mm, "device": device, "seed": seed}
    tune_for_computing()
    with progress_bar() as progress:
        summary = api.evaluate(inputs, out, landmarks=landmarks, progress=progress, **settings)
    from dicomnode.pipelines.evaluate import rows_of

    if json:
        print_json(summary)
        return
    for key, title in (("end_inhale", "At end-inhale"), ("all_phases", "Mean of the phases")):
        print_table([title, *summary[key]], rows_of(summary[key]))
    print_notes(summary["notes"])
    print(f"Report: {out / 'report.html'}")
