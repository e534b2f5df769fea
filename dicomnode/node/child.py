"""The process of one computation: a crash or a lack of memory here cannot take the node down.

It is given its task as JSON in the open file whose descriptor is its argument. A refusal is printed as JSON, with
exit status 2.
"""

import json
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

from dicomnode.pipelines.process import tune_for_computing


def _end_with_the_node() -> None:
    """The node holds our standard input open for as long as it lives, however it dies."""
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_end_with_the_node, daemon=True).start()
    tune_for_computing()
    from dicomnode.dicom.header import silence_pydicom
    from dicomnode.node.compute import compute

    silence_pydicom()
    with os.fdopen(int(sys.argv[1]), "rb") as stream:
        given = json.load(stream)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # short of memory, the kernel takes us and not the node
    if refusal := compute(given):
        print(json.dumps(refusal))
        sys.exit(2)


if __name__ == "__main__":
    main()
