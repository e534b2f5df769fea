"""Our commands and the peers', each as a process of its own."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cost:
    seconds: float
    gigabytes: float


def timed(*command: object) -> Cost:
    """Wall time from start to exit, and the peak resident memory of the largest process."""
    start = time.perf_counter()
    process = subprocess.Popen([str(part) for part in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {command}")
    return Cost(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9)


def dicomnode(*arguments: object) -> Cost:
    return timed(sys.executable, "-m", "dicomnode", *arguments)


def elastix(fixed: Path, moving: Path, out: Path, *options: object) -> Cost:
    return timed(sys.executable, "-m", "benchmarks.elastix", fixed, moving, out, *options)
