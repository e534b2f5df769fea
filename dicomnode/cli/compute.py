"""The commands that write a result folder."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from dicomnode import api
from dicomnode.cli import options
from dicomnode.cli.terminal import print_notes, printable, progress_bar
from dicomnode.errors import Refusal
from dicomnode.pipelines.process import tune_for_computing
from dicomnode.pipelines.settings import DEFAULT_MODEL, PHASE_DESCRIPTION, Method


def synthesize(
    inputs: options.Inputs,
    out: options.Out,
    diaphragm_mm: options.Diaphragm = None,
    surface_mm: options.Surface = None,
    diaphragm_per_surface: options.PerSurface = None,
    trace: options.Trace = None,
    input_state: options.State = None,
    phases: Annotated[int, Option(help="How many, evenly in time from end-inhale.")] = 10,
    model: options.Model = DEFAULT_MODEL,
    target: Annotated[
        list[str] | None, Option(metavar="ROI", help="Gets a motion envelope. Repeatable. Default: the GTVs.")
    ] = None,
    phase_description: Annotated[
        str, Option(metavar="TEXT", help="Of each phase's series, with {percent} (30.0) or {rounded} (30).")
    ] = PHASE_DESCRIPTION,
    confidence: Annotated[
        int, Option(metavar="PERCENT", help="With which the envelope holds each target: 50 to 99.")
    ] = 95,
    breathing: options.Breathing = None,
    metric: options.Metrics = None,
    prescription_gy: options.PrescriptionGy = None,
    points: options.Points = None,
    allow_incomplete: options.AllowIncomplete = False,
    device: options.OnDevice = "auto",
    seed: options.Seed = 0,
) -> None:
    """Predict a 4DCT, with structures, from a static CT of the thorax, or follow a measured 4DCT.

    Each target gets its excursion and envelopes, and each plan's dose is accumulated over the cycle.

    Example: dicomnode synthesize ct/ rtstruct.dcm --diaphragm-mm 12 --out 4dct
    """
    _run(
        partial(api.synthesize, inputs),
        out,
        trace=trace,
        points=points,
        diaphragm_mm=diaphragm_mm,
        surface_mm=surface_mm,
        diaphragm_per_surface=diaphragm_per_surface,
        input_state=input_state,
        phases=phases,
        model=model,
        targets=target or (),
        phase_description=phase_description,
        confidence=confidence,
        breathing=breathing,
        metrics=metric or (),
        prescription_gy=prescription_gy,
        allow_incomplete=allow_incomplete,
        device=device,
        seed=seed,
    )


def accumulate(
    inputs: options.Inputs,
    out: options.Out,
    fractions: options.Fractions = None,
    delivered: options.Delivered = None,
    spread_evenly: Annotated[
        bool,
        Option("--spread-evenly", help="Give each CBCT an equal share of the fractions, whatever its date."),
    ] = False,
    plan: Annotated[
        str | None, Option(metavar="LABEL|UID", help="The plan whose course is wanted, where there are several.")
    ] = None,
    alpha_beta: Annotated[
        list[str] | None,
        Option(
            metavar="ROI=GY", help="For EQD2 and BED; * matches any text. Repeatable. Default: targets 10, others 3."
        ),
    ] = None,
    extra: Annotated[
        list[str] | None, Option(metavar="bounds|eqd2|bed|clinical", help="Also write this as an RTDOSE. Repeatable.")
    ] = None,
    goals: options.Goals = None,
    tolerance_percent: Annotated[
        float, Option(help="Without goals: how far from the plan a metric may end, in percent of the prescription.")
    ] = 5,
    alert_percent: Annotated[int, Option(help="The probability of a miss from which an alert is raised.")] = 50,
    metric: options.Metrics = None,
    prescription_gy: options.PrescriptionGy = None,
    breathing: options.Breathing = None,
    diaphragm_mm: options.Diaphragm = None,
    surface_mm: options.Surface = None,
    diaphragm_per_surface: options.PerSurface = None,
    trace: options.Trace = None,
    input_state: options.State = None,
    model: options.Model = DEFAULT_MODEL,
    samples: options.Samples = 128,
    sampler: options.WithSampler = "hmc",
    similarity: options.WithSimilarity = "robust",
    mesh_mm: options.MeshMm = None,
    accept_registration: Annotated[
        list[str] | None, Option(metavar="UID", help="Count this CBCT series although it fails its checks. Repeatable.")
    ] = None,
    cbct_source: options.CbctSource = None,
    allow_incomplete: options.AllowIncomplete = False,
    device: options.OnDevice = "auto",
    seed: options.Seed = 0,
) -> None:
    """Estimate the delivered dose from a planning set and its CBCTs.

    Example: dicomnode accumulate planning/ cbcts/ --delivered 12 --out delivered
    """
    _run(
        partial(api.accumulate, inputs),
        out,
        goals=goals,
        trace=trace,
        plan=plan,
        cbct_sources=cbct_source or (),
        fractions=fractions,
        delivered=delivered,
        spread_evenly=spread_evenly,
        alpha_beta=dict(map(_alpha_beta, alpha_beta or ())),
        extras=sorted({name.lower() for name in extra or ()}),
        tolerance_percent=tolerance_percent,
        alert_percent=alert_percent,
        metrics=metric or (),
        prescription_gy=prescription_gy,
        breathing=breathing,
        diaphragm_mm=diaphragm_mm,
        surface_mm=surface_mm,
        diaphragm_per_surface=diaphragm_per_surface,
        input_state=input_state,
        model=model,
        samples=samples,
        sampler=sampler,
        similarity=similarity,
        mesh_mm=mesh_mm,
        accept_registrations=accept_registration or (),
        allow_incomplete=allow_incomplete,
        device=device,
        seed=seed,
    )


def register(
    fixed: Annotated[Path, Argument(metavar="FIXED", help="A DICOM folder, or a NIfTI, NRRD or MHA file.")],
    moving: Annotated[Path, Argument(metavar="MOVING", help="The same.")],
    out: options.Out,
    method: Annotated[
        Method, Option(help="elastic gives an uncertainty. tv lets organs slide, as in breathing.")
    ] = "elastic",
    points: options.Points = None,
    samples: options.Samples = 256,
    sampler: options.WithSampler = "hmc",
    similarity: options.WithSimilarity = "robust",
    mesh_mm: options.MeshMm = None,
    device: options.OnDevice = "auto",
    seed: options.Seed = 0,
) -> None:
    """Register one pair of images.

    A structure set in FIXED is propagated to MOVING, and a REG in either is the start.

    Example: dicomnode register planning/ fraction_01/ --points landmarks.csv --out registered
    """
    _run(
        partial(api.register, fixed, moving),
        out,
        method=method,
        points=points,
        samples=samples,
        sampler=sampler,
        similarity=similarity,
        mesh_mm=mesh_mm,
        device=device,
        seed=seed,
    )


def _alpha_beta(given: str) -> tuple[str, str]:
    name, _, value = given.rpartition("=")
    if not name.strip() or re.search(r"=\s*[\d.]+\s*(gy)?\s*[,; ]", name, re.IGNORECASE):
        raise Refusal(f"--alpha-beta '{given}' is not one ROI=GY. Write each like --alpha-beta 'Spinal Cord=2'.")
    return name.strip(), value.lower().strip().removesuffix("gy").strip().replace(",", ".")


def _run(pipeline: Callable[..., api.Summary], out: Path, **given: Any) -> None:
    tune_for_computing()
    with progress_bar() as progress:
        summary = pipeline(out, progress=progress, **given)
    print_notes(summary["notes"])
    if "alert" in summary:
        print(printable(summary["alert"]["headline"]))
    print(f"Report: {out / 'report.html'}")
