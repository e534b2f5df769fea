"""One computation of the node's, from its task. It never opens the catalog."""

import errno
from functools import partial
from pathlib import Path
from typing import Any

from dicomnode.dicom.collection import Collection
from dicomnode.dicom.header import Header
from dicomnode.errors import Refusal
from dicomnode.motion.cycle import Cycle
from dicomnode.node import progress
from dicomnode.pipelines.accumulate import accumulate, register_ahead
from dicomnode.pipelines.breathing_cases import SynthesisCase
from dicomnode.pipelines.cases import link
from dicomnode.pipelines.devices import or_on_the_cpu
from dicomnode.pipelines.fraction_store import FractionStore
from dicomnode.pipelines.goals import Goal
from dicomnode.pipelines.settings import Settings
from dicomnode.pipelines.staging import staged_once
from dicomnode.pipelines.synthesize import synthesize
from dicomnode.report.folder import write_result


def compute(task: dict[str, Any]) -> dict[str, str] | None:
    """The job's result, or with `series`, that CBCT's registration. Returns the job's state if it cannot be had."""
    request = task["request"]
    try:
        headers = [Header(**header) for header in task["headers"]]
        collection = Collection(headers, request["cbct_sources"], request["unfinished"])
        settings = Settings(**request["settings"])
        or_on_the_cpu(
            lambda device: _attempt(task, collection, settings.model_copy(update={"device": device})),
            settings.device,
            partial(print, flush=True),
        )
    except (Refusal, OSError) as error:
        if {getattr(each, "errno", None) for each in (error, error.__cause__)} & {errno.ENOSPC, errno.EDQUOT}:
            return {
                "state": "failed",
                "reason": "The disk filled up while the result was written. Make room; then `retry`.",
            }
        if isinstance(error, FileNotFoundError) and error.filename in {header["path"] for header in task["headers"]}:
            return {
                "state": "failed",
                "reason": f"{error.filename} is gone. Resend the patient's objects; then `retry`.",
            }
        if not isinstance(error, Refusal):
            raise
        return {"state": error.state, "reason": str(error), "waiver": error.waiver}
    return None


def _attempt(task: dict[str, Any], collection: Collection, settings: Settings) -> None:
    request, store = task["request"], FractionStore(Path(task["fractions"]))
    case = link(collection, request["pipeline"], request["anchor"], settings)
    cycle = Cycle.from_json(request["trace"]) if "trace" in request else None
    given = {"cycle": cycle, "progress": partial(progress.tell, Path(task["progress"]))} | request.get("amplitude", {})
    if task["series"] and not isinstance(case, SynthesisCase):
        register_ahead(case, task["series"], settings, store, cycle)
        return
    with staged_once(Path(task["result"])) as folder:
        if isinstance(case, SynthesisCase):
            write_result(synthesize(case, settings, store=store, **given), folder)
        else:
            goals = [*map(Goal.from_json, request.get("goals", ()))]
            write_result(accumulate(case, settings, store, goals=goals, **given), folder)
