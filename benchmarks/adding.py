"""What a node computes when one more CBCT of a 35-fraction course has arrived, as the process that it starts."""

import json
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.running import Cost, timed
from dicomnode.dicom.header import silence_pydicom
from dicomnode.pipelines.accumulate import register_ahead
from dicomnode.pipelines.cases import AccumulationCase, only_case
from dicomnode.pipelines.fraction_store import FractionStore
from dicomnode.pipelines.fractions import unregistered
from dicomnode.pipelines.process import tune_for_computing
from dicomnode.pipelines.settings import Settings
from tests.builders import collect
from tests.real_data import CACHE, simulated_course

COURSE = "--seed", "7", "--cbcts", "35"
STORE = FractionStore(CACHE / "fractions")


def case_after(count: int) -> AccumulationCase:
    course = simulated_course(*COURSE) / "input"
    planning = [path for path in course.iterdir() if not path.name.startswith("fraction")]
    case = only_case(collect(*planning, *sorted(course.glob("fraction_*"))[:count]), "accumulate", Settings(delivered=count))
    assert isinstance(case, AccumulationCase)
    return case


def fill_store(case: AccumulationCase) -> None:
    """Once for each version, with a core for each CBCT."""
    with ProcessPoolExecutor(torch.get_num_threads(), get_context("spawn"), _on_one_core) as pool:
        missing = unregistered(case.course, Settings(), [""], STORE)
        list(pool.map(partial(register_ahead, case, settings=Settings(), store=STORE), missing))


def _on_one_core() -> None:
    silence_pydicom()
    tune_for_computing()
    torch.set_num_threads(1)


def last_of(case: AccumulationCase, scratch: Path) -> Cost:
    """The earlier fractions are in its store, as they would be. The last one is not."""
    images = case.course.images
    earlier = {image.series.uid for image in images[:-1]}
    for entry in STORE.folder.glob("[!.]*"):
        if json.loads((entry / "fraction.json").read_text())["facts"]["series"] in earlier:
            shutil.copytree(entry, scratch / "fractions" / entry.name, copy_function=lambda a, b: Path(b).hardlink_to(a))
    settings = Settings(delivered=len(images), device="cpu").model_dump(mode="json")
    request = {"pipeline": "accumulate", "anchor": case.course.dose.plan.uid, "settings": settings}
    task = {name: str(scratch / name) for name in ("result", "fractions", "progress")} | {
        "request": request | {"cbct_sources": [], "unfinished": []},
        "series": "",
        "headers": [asdict(header) for header in {header.path: header for header in case.inputs}.values()],
    }
    (scratch / "task.json").write_text(json.dumps(task))
    cost = timed("sh", "-c", 'exec "$0" -m dicomnode.node.child 9 9< "$1"', sys.executable, scratch / "task.json")
    assert len(list((scratch / "fractions").iterdir())) >= len(images)
    assert json.loads((scratch / "result/summary.json").read_text())["fractions"]["imaged"] == len(images)
    return cost
