"""Received objects on their way to the disk. Each is named by its hash, so no sender chooses a path."""

import hashlib
import os
import secrets
from collections.abc import Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from dicomnode.pipelines.staging import PARTIAL, sync

OBJECTS = "objects"


def make_folders(folder: Path) -> None:
    """All at once, so that no slice waits for one."""
    for number in range(256):
        (folder / OBJECTS / f"{number:02x}").mkdir(parents=True, exist_ok=True)
    sync(folder / OBJECTS)
    sync(folder)


class Arriving:
    """Each wait for the disk is begun on a helper's thread, so that the caller can work meanwhile."""

    def __init__(self, folder: Path, partial: Path, content: bytes, written: Future[None], helpers: Executor) -> None:
        self._folder, self._partial, self._written, self._helpers = folder, partial, written, helpers
        name = hashlib.sha256(content).hexdigest()
        self.path = Path(OBJECTS, name[:2], f"{name}.dcm")  # within the data folder

    def wait(self) -> None:
        """Until its bytes are on the disk."""
        self._written.result()

    def settle(self) -> Future[None]:
        """Gives it its name. It is durable when what is returned is done."""
        self.wait()
        target = self._folder / self.path
        if not target.parent.exists():
            make_folders(self._folder)
        self._partial.rename(target)
        return self._helpers.submit(sync, target.parent)


@contextmanager
def arriving(folder: Path, content: bytes, helpers: Executor) -> Iterator[Arriving]:
    partial = folder / OBJECTS / f".{secrets.token_hex(8)}{PARTIAL}"
    if not partial.parent.exists():
        make_folders(folder)
    try:
        # With O_SYNC the write is the wait, and the helper needs Python only before it.
        with open(partial, "xb", 0, opener=lambda name, flags: os.open(name, flags | os.O_SYNC, 0o666)) as stream:
            written = helpers.submit(_write, stream, content)
            try:
                yield Arriving(folder, partial, content, written, helpers)
            finally:
                wait([written])
    finally:
        partial.unlink(missing_ok=True)


def _write(stream: BinaryIO, content: bytes) -> None:
    rest = memoryview(content)
    while rest:
        rest = rest[stream.write(rest) :]
