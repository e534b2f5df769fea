"""Each command that computes, as a function. docs/python.md has an example of each.

All take paths, write the same folder as their command, return its summary, and raise `Refusal` for input that cannot
give a right result. `settings` are the command's options, by their names in a route.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import wraps
from os import PathLike
from pathlib import Path
from typing import Any, ParamSpec

from dicomnode.dicom.collection import Collection
from dicomnode.dicom.inputs import read_inputs
from dicomnode.errors import Refusal
from dicomnode.pipelines.devices import or_on_the_cpu
from dicomnode.pipelines.points import read_points
from dicomnode.pipelines.result import Result
from dicomnode.pipelines.settings import Method, Progress, Settings, Training, no_progress
from dicomnode.pipelines.staging import resumable, staged

__all__ = ["Refusal", "accumulate", "dvh", "evaluate", "register", "synthesize", "train"]

File = str | PathLike[str]
Inputs = File | Iterable[File]
Summary = dict[str, Any]
P = ParamSpec("P")


def _with_fallback(command: Callable[P, Summary]) -> Callable[P, Summary]:
    untyped: Callable[..., Summary] = command

    def again(given: Any) -> Any:
        return [*given] if isinstance(given, Iterator) else given

    @wraps(command)
    def run(*arguments: Any, **named: Any) -> Summary:
        arguments, named = (*map(again, arguments),), {name: again(value) for name, value in named.items()}
        wanted = named.pop("device", "auto")
        return or_on_the_cpu(lambda device: untyped(*arguments, **named, device=device), wanted)

    return run


@_with_fallback
def synthesize(
    inputs: Inputs,
    out: File,
    *,
    trace: File | None = None,
    points: File | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> Summary:
    """A static CT to a 4DCT, or a measured 4DCT to its motion."""
    from dicomnode.pipelines.breathing_cases import SynthesisCase
    from dicomnode.pipelines.cases import only_case
    from dicomnode.pipelines.traces import read_trace

    checked = _settings("synthesize", settings)
    with scratch_folder() as scratch, staged(Path(out)) as folder:
        positions = read_points(Path(points)) if points else None
        case = only_case(_collected(inputs, scratch), "synthesize", checked)
        assert isinstance(case, SynthesisCase)
        from dicomnode.pipelines.synthesize import synthesize

        cycle = read_trace(Path(trace), case.ct.first.patient_id) if trace else None
        return _written(synthesize(case, checked, positions, progress, cycle), folder)


@_with_fallback
def accumulate(
    inputs: Inputs,
    out: File,
    *,
    goals: File | None = None,
    trace: File | None = None,
    plan: str | None = None,
    cbct_sources: Sequence[str] = (),
    accept_registrations: Sequence[str] = (),
    progress: Progress = no_progress,
    **settings: Any,
) -> Summary:
    """A planning set and its CBCTs to the delivered dose, with the verdict on the plan."""
    from dicomnode.pipelines.cases import AccumulationCase, only_case
    from dicomnode.pipelines.protocol import read_goals
    from dicomnode.pipelines.traces import read_trace

    checked = _settings(
        "accumulate", settings | {"accepted": [f"registration:{uid}" for uid in _list(accept_registrations)]}
    )
    with scratch_folder() as scratch, staged(Path(out)) as folder:
        protocol = read_goals(Path(goals)) if goals else []
        case = only_case(_collected(inputs, scratch, cbct_sources), "accumulate", checked, plan)
        assert isinstance(case, AccumulationCase)
        from dicomnode.pipelines.accumulate import accumulate

        cycle = read_trace(Path(trace), case.course.ct.first.patient_id) if trace else None
        return _written(accumulate(case, checked, progress=progress, cycle=cycle, goals=protocol), folder)


@_with_fallback
def register(
    fixed: File,
    moving: File,
    out: File,
    *,
    method: Method = "elastic",
    points: File | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> Summary:
    """One pair of images."""
    if method not in ("elastic", "tv"):
        raise Refusal(f"The method {method!r} is neither elastic nor tv.")
    checked = _settings("register", {"samples": 256} | settings)
    with scratch_folder() as scratch, staged(Path(out)) as folder:
        positions = read_points(Path(points)) if points else None
        from dicomnode.pipelines.register import Side, register

        sides = Side.read(Path(fixed), "FIXED", scratch), Side.read(Path(moving), "MOVING", scratch)
        return _written(register(*sides, checked, positions, progress, method), folder)


@_with_fallback
def dvh(
    inputs: Inputs,
    out: File | None = None,
    *,
    goals: File | None = None,
    plan: str | None = None,
    structures: str | None = None,
    registrations: Sequence[str] = (),
    progress: Progress = no_progress,
    **settings: Any,
) -> Summary:
    """A structure set's DVH metrics in a dose."""
    from dicomnode.dicom.dose_pairs import Choice, link_pair
    from dicomnode.pipelines.protocol import read_goals

    checked, protocol = _settings("dvh", settings), read_goals(Path(goals)) if goals else []
    from dicomnode.pipelines.dvh import histograms

    with scratch_folder() as scratch, staged(Path(out)) if out else nullcontext() as folder:
        collection = _collected(inputs, scratch)
        pair = link_pair(collection, Choice(plan, structures, _list(registrations)))
        result = histograms(collection, pair, checked, protocol, progress)
        return _written(result, folder) if folder else result.summary


@_with_fallback
def train(
    inputs: Inputs, out: File, *, cache: File | None = None, progress: Progress = no_progress, **settings: Any
) -> Summary:
    """A motion model from measured 4DCTs. `left_out` in what is returned says which went unused, and why."""
    checked, folder = Training.checked(**settings), Path(out)
    from dicomnode.pipelines.train import train
    from dicomnode.report.folder import write_card

    with scratch_folder() as scratch, resumable(folder):
        collection = Collection(read_inputs(_paths(inputs), scratch).headers)
        summary, left_out = train(collection, checked, folder, Path(cache or folder / "labels"), progress)
        write_card(summary, folder)
    return summary | {"left_out": left_out}


@_with_fallback
def evaluate(
    inputs: Inputs, out: File, *, landmarks: File | None = None, progress: Progress = no_progress, **settings: Any
) -> Summary:
    """A motion model against measured 4DCTs."""
    checked, marks = _settings("evaluate", settings), Path(landmarks) if landmarks else None
    from dicomnode.pipelines.evaluate import evaluate

    with scratch_folder() as scratch, staged(Path(out)) as folder:
        return _written(evaluate(_collected(inputs, scratch), checked, marks, progress), folder)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="dicomnode-") as name:
        yield Path(name)


def _settings(pipeline: str, given: dict[str, Any]) -> Settings:
    settings = Settings.checked(**given)
    if idle := given.keys() - settings.of(pipeline).keys() - {"device", "seed", "allow_incomplete", "accepted"}:
        raise Refusal(f"{min(idle)} has no effect on {pipeline}. Leave it out.")
    if settings.diaphragm_per_surface is not None and settings.surface_mm is None:
        raise Refusal("--diaphragm-per-surface calibrates --surface-mm, and not a trace. Give that amplitude too.")
    return settings


def _list(names: Sequence[str]) -> list[str]:
    """One name alone would pass for a list of its letters."""
    return [names] if isinstance(names, str) else [*names]


def _paths(inputs: Inputs) -> list[Path]:
    return [Path(inputs)] if isinstance(inputs, str | PathLike) else [*map(Path, inputs)]


def _collected(inputs: Inputs, scratch: Path, cbct_sources: Sequence[str] = ()) -> Collection:
    return Collection(read_inputs(_paths(inputs), scratch).require_readable(), _list(cbct_sources))


def _written(result: Result, folder: Path) -> Summary:
    from dicomnode.report.folder import write_result

    write_result(result, folder)
    return result.summary
