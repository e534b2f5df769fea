"""A node's computation for a course of 35 planned fractions, as the process that the node starts."""

import json
import shutil
import sys
from dataclasses import asdict
from functools import cache
from pathlib import Path

from benchmarks.running import Cost, timed
from dicomnode.pipelines.cases import AccumulationCase, only_case
from dicomnode.pipelines.fraction_store import FractionStore
from dicomnode.pipelines.fractions import unregistered
from dicomnode.pipelines.settings import Settings
from tests.builders import collect
from tests.real_data import CACHE, simulated_course

COURSE = "--seed", "7", "--cbcts", "35"
STORE = FractionStore(CACHE / "fractions")


@cache
def case_after(count: int) -> AccumulationCase:
    course = simulated_course(*COURSE) / "input"
    planning = [path for path in course.iterdir() if not path.name.startswith("fraction")]
    collection = collect(*planning, *sorted(course.glob("fraction_*"))[:count])
    case = only_case(collection, "accumulate", Settings(delivered=count))
    assert isinstance(case, AccumulationCase)
    return case


def job(count: int, scratch: Path, store: Path | None = None) -> Cost:
    """It registers each of so many CBCTs that the store lacks: by default, all."""
    case, settings = case_after(count), Settings(delivered=count, device="cpu").model_dump(mode="json")
    request = {"pipeline": "accumulate", "anchor": case.course.dose.plan.uid, "settings": settings}
    task = {name: str(scratch / name) for name in ("result", "progress")} | {
        "fractions": str(store or scratch / "fractions"),
        "request": request | {"cbct_sources": [], "unfinished": []},
        "series": "",
        "headers": [asdict(header) for header in case.inputs],
    }
    (scratch / "task.json").write_text(json.dumps(task))
    cost = timed("sh", "-c", 'exec "$0" -m dicomnode.node.child 9 9< "$1"', sys.executable, scratch / "task.json")
    assert json.loads((scratch / "result/summary.json").read_text())["fractions"]["imaged"] == count
    return cost


def last_of(count: int, scratch: Path) -> Cost:
    """With the earlier fractions in the store, as they would be."""
    course, store = case_after(count).course, FractionStore(scratch / "fractions")
    if unregistered(course, Settings(), [""], STORE):
        (scratch / "earlier").mkdir()
        job(count, scratch / "earlier", STORE.folder)
    earlier = {image.series.uid for image in course.images[:-1]}
    for entry in STORE.folder.glob("[!.]*"):
        if json.loads((entry / "fraction.json").read_text())["facts"]["series"] in earlier:
            shutil.copytree(entry, store.folder / entry.name, copy_function=lambda a, b: Path(b).hardlink_to(a))
    assert len(unregistered(course, Settings(), [""], store)) == 1
    return job(count, scratch)
