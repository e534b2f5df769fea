"""Our commands and the peers', each as a process of its own."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

COMPUTED = "computed in "
# A process starts with its parent's peak of memory, so a small one stands between. It holds standard input open.
BETWEEN = """
import json, os, subprocess, sys, time
start = time.perf_counter()
process = subprocess.Popen(sys.argv[2:], stdin=subprocess.PIPE)
_, status, usage = os.wait4(process.pid, 0)
with open(sys.argv[1], "w") as stream:
    json.dump([status, time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9], stream)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float  # from the process's start to its end
    gigabytes: float  # resident at the peak
    computing: float | None = None  # seconds, where the process tells them


def timed(*command: object) -> Cost:
    with tempfile.NamedTemporaryFile("r") as told:
        said = subprocess.check_output([sys.executable, "-S", "-c", BETWEEN, told.name, *map(str, command)], text=True)
        status, seconds, gigabytes = json.load(told)
    if status:
        raise SystemExit(f"failed: {command}\n{said[-2000:]}")
    inner = [float(line.removeprefix(COMPUTED)) for line in said.splitlines() if line.startswith(COMPUTED)]
    return Cost(seconds, gigabytes, inner[-1] if inner else None)


@contextmanager
def computing() -> Iterator[None]:
    """In a process that is `timed`: the work itself. If it is entered again, the last time counts."""
    start = time.perf_counter()
    yield
    print(f"\n{COMPUTED}{time.perf_counter() - start}")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """On the checkout's disk: a temporary folder may be in memory."""
    (cache := Path(__file__).parents[1] / ".cache").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as name:
        yield Path(name)


def module(name: str, *arguments: object) -> Cost:
    return timed(sys.executable, "-m", name, *arguments)


def dicomnode(*arguments: object) -> Cost:
    return module("dicomnode", *arguments)


def elastix(fixed: Path, moving: Path, out: Path, *options: object) -> Cost:
    return module("benchmarks.elastix", fixed, moving, out, *options)
