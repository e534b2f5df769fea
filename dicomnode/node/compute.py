"""One computation, as a process of its own: a crash or a lack of memory here cannot take the node down.

It is given its task as JSON in the open file whose descriptor is its argument, and never opens the catalog.
A refusal is printed as JSON, with exit status 2.
"""

import errno
import json
import os
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from dicomnode.dicom.collection import Collection
from dicomnode.dicom.header import Header, silence_pydicom
from dicomnode.errors import Refusal
from dicomnode.motion.cycle import Cycle
from dicomnode.node import progress
from dicomnode.pipelines.accumulate import accumulate, register_ahead
from dicomnode.pipelines.breathing_cases import SynthesisCase
from dicomnode.pipelines.cases import link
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
        settings, store = Settings(**request["settings"]), FractionStore(Path(task["fractions"]))
        case = link(collection, request["pipeline"], request["anchor"], settings)
        cycle = Cycle.from_json(request["trace"]) if "trace" in request else None
        given = {"cycle": cycle, "progress": partial(progress.tell, Path(task["progress"]))} | request.get(
            "amplitude", {}
        )
        if task["series"] and not isinstance(case, SynthesisCase):
            register_ahead(case, task["series"], settings, store, cycle)
            return None
        with staged_once(Path(task["result"])) as folder:
            if isinstance(case, SynthesisCase):
                write_result(synthesize(case, settings, store=store, **given), folder)
            else:
                goals = [*map(Goal.from_json, request.get("goals", ()))]
                write_result(accumulate(case, settings, store, goals=goals, **given), folder)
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


def _end_with_the_node() -> None:
    """The node holds our standard input open for as long as it lives, however it dies."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_node, daemon=True).start()
    silence_pydicom()
    with os.fdopen(int(sys.argv[1]), "rb") as stream:
        given = json.load(stream)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # short of memory, the kernel takes us and not the node
    if refusal := compute(given):
        print(json.dumps(refusal))
        sys.exit(2)
