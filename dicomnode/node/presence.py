"""Signs of life from the node and its workers, and the GPU that each has to itself."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
from sqlalchemy import Double, cast, delete, extract, func, select
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from dicomnode import __version__
from dicomnode.errors import Refusal
from dicomnode.node.catalog import Catalog
from dicomnode.node.loops import Dismissed
from dicomnode.node.tables import Process
from dicomnode.pipelines.devices import gpu_uuids

NODE = "node"
NOW = cast(extract("epoch", func.now()), Double)  # one clock for all machines


class Presence:
    def __init__(self, catalog: Catalog, name: str, device: str, timeout: float) -> None:
        self._catalog, self._timeout, self.name = catalog, timeout, name
        self._row = {"name": name, "run": secrets.token_hex(8), "version": __version__, "device": device}
        self._last = self._steady_since = -float("inf")
        self._has_begun = False

    def beat(self) -> None:
        if not self._catalog.is_mounted:
            raise Dismissed(f"{self._catalog.folder} is no longer the node's data folder. Check that it is mounted.")
        with self._catalog.transaction() as session:
            node = session.get(Process, NODE)
            if self.name != NODE and node and node.version != __version__:
                raise Dismissed(
                    f"The node runs version {node.version}, and this worker {__version__}. Install the same."
                )
            if self.name == NODE and node and self._has_begun and node.run != self._row["run"]:
                raise Dismissed("Another node has started on this database. Only one may receive: stop the other.")
            session.merge(Process(**self._row, seen_at=session.scalar(select(NOW))))
            session.execute(delete(Process).where(Process.seen_at < NOW - 24 * 3600, Process.name != NODE))
        now = time.monotonic()
        if now - self._last > self._timeout / 2:
            self._steady_since = now
        self._last, self._has_begun = now, True

    def living(self) -> set[str] | None:
        """None until we have had the database for a whole timeout: while it was away, nobody could show life."""
        now = time.monotonic()
        if now - self._last > self._timeout / 2 or now - self._steady_since < self._timeout:
            return None
        with self._catalog.transaction() as session:
            return {self.name, *(process.name for process in alive(session, self._timeout))}

    def leave(self) -> None:
        with suppress(SQLAlchemyError), self._catalog.transaction() as session:
            if (row := session.get(Process, self.name)) and row.run == self._row["run"]:
                row.seen_at = 0


def alive(session: Session, timeout: float) -> list[Process]:
    return list(session.scalars(select(Process).where(Process.seen_at >= NOW - timeout).order_by(Process.name)))


@contextmanager
def own_gpu(folder: Path) -> Iterator[str | None]:
    """The first that no other process of this node has, as CUDA_VISIBLE_DEVICES names it. None if there are none."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    uuids = gpu_uuids()
    for index, uuid in enumerate(uuids):
        try:
            held = filelock.FileLock(folder / f"gpu-{uuid}.lock", timeout=0).acquire()
        except filelock.Timeout:
            continue
        with held:
            yield visible.split(",")[index] if visible else str(index)
        return
    if uuids:
        raise Refusal(
            f"Each of this machine's {len(uuids)} GPUs already has a worker, or the node. Stop one, set "
            "compute = false for the node, or hide the GPUs with CUDA_VISIBLE_DEVICES= to compute on the CPU."
        )
    yield None
