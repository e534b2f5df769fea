"""One series from DCMTK into a fresh node, and into a fresh Orthanc. The time is the sender's."""

import re
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.running import Cost
from tests.servers import Node, free_port, orthanc, storescu


def into_the_node(files: Sequence[Path], scratch: Path) -> Cost:
    node = Node(scratch)
    node.start("--quiet-seconds", "600")
    try:
        seconds = _sent(files, node.port, "DICOMNODE")
        assert node.status()["instances"] == len(files)
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{node.process.pid}/status").read_text())
        return Cost(seconds, int(peak[1]) * 1024 / 1e9)
    finally:
        node.stop()


def into_orthanc(files: Sequence[Path], scratch: Path) -> Cost:
    with orthanc(scratch / "orthanc", port := free_port(), free_port()) as call:
        seconds = _sent(files, port, "ORTHANC")
        assert call("/statistics")["CountInstances"] == len(files)
    return Cost(seconds, float("nan"))


def _sent(files: Sequence[Path], port: int, called: str) -> float:
    start = time.perf_counter()
    assert storescu(port, files, "DICOMNODE", called) == 0
    return time.perf_counter() - start
