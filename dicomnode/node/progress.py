"""How far a computation has come. It passes through a file, since the computation never opens the catalog."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from dicomnode.pipelines.staging import PARTIAL


def file_of(folder: Path, job_id: str) -> Path:
    """Named as a partial file, so that housekeeping removes one that a crash leaves."""
    return folder / "logs" / f".{job_id}{PARTIAL}"


def tell(file: Path, doing: str, share: float) -> None:
    with suppress(OSError):  # no job fails for this
        file.parent.mkdir(exist_ok=True)
        fresh = file.with_suffix(f".new{PARTIAL}")
        fresh.write_text(json.dumps({"doing": doing, "share": round(share, 3)}))
        fresh.replace(file)


def read(file: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        return dict(json.loads(file.read_bytes()))
    return None
