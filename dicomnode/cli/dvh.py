"""The `dvh` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dicomnode import api
from dicomnode.cli import options
from dicomnode.cli.terminal import print_json, print_notes, print_table, progress_bar
from dicomnode.pipelines.process import tune_for_computing

NAMED = "LABEL|UID"


def dvh(
    inputs: options.Inputs,
    metric: options.Metrics = None,
    goals: options.Goals = None,
    prescription_gy: options.PrescriptionGy = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="A new folder for the curves as CSV and as a plot, and a report.")
    ] = None,
    plan: Annotated[str | None, Option(metavar=NAMED, help="The plan, or the dose, where there are several.")] = None,
    structures: Annotated[str | None, Option(metavar=NAMED, help="The structure set. Default: the plan's.")] = None,
    registration: Annotated[
        list[str] | None, Option(metavar=NAMED, help="Use only this REG to reach the dose's frame. Repeatable.")
    ] = None,
    json: options.Json = False,
    device: options.OnDevice = "auto",
    seed: options.Seed = 0,
) -> None:
    """Print DVH metrics for a structure set and a dose, beside the planning system's own.

    Example: dicomnode dvh rtstruct.dcm rtdose.dcm --metric V20Gy --out dvhs
    """
    tune_for_computing()
    chosen: dict[str, Any] = {"plan": plan, "structures": structures, "registrations": registration or ()}
    with progress_bar() as progress:
        summary = api.dvh(
            inputs,
            out,
            goals=goals,
            **chosen,
            progress=progress,
            metrics=metric or (),
            prescription_gy=prescription_gy,
            device=device,
            seed=seed,
        )
    if json:
        print_json(summary)
        return
    from dicomnode.pipelines.dose_tables import shown_metrics
    from dicomnode.pipelines.dvh import SHOWN

    _print(summary, shown_metrics(summary, SHOWN))
    if out:
        print(f"Report: {out / 'report.html'}")


def _print(summary: dict[str, Any], shown: list[str]) -> None:
    rows = []
    for name, roi in summary["structures"].items():
        rows.append([name, roi["volume_cc"], roi["coverage"], *map(roi["metrics"].get, shown)])
        if tps := roi.get("tps"):
            rows.append(["  in the RTDOSE", tps["volume_cc"], "", *map(tps["metrics"].get, shown)])
    print_table(["ROI", "cc", "Coverage", *shown], rows)
    if summary["goals"]:
        judged = [[goal[key] for key in ("goal", "value", "verdict", "reason")] for goal in summary["goals"]]
        print_table(["Goal", "Value", "Verdict", "Reason"], judged)
    print_notes(summary["notes"])
