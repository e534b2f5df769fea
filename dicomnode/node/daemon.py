"""The running node: its parts, started and stopped in order."""

import logging
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import filelock
from sqlalchemy import select

from dicomnode.errors import Refusal
from dicomnode.node.catalog import Case, Catalog, Job, ask_for_review
from dicomnode.node.config import Config
from dicomnode.node.jobs import UNFINISHED, Jobs
from dicomnode.node.outbox import Courier, publish, readdress
from dicomnode.node.receiver import Receiver
from dicomnode.node.review import review_due
from dicomnode.pipelines.staging import PARTIAL

TICK_SECONDS = 0.25

log = logging.getLogger(__name__)


@contextmanager
def running(config: Config) -> Iterator[int]:
    """Yields the port that the node listens on. On leaving, unfinished work is kept for the next start."""
    with ExitStack() as stack:
        try:
            config.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(config.folder / "node.lock", timeout=0))
        except filelock.Timeout as error:
            raise Refusal(f"Another node is using {config.folder}. Stop it, or give another --data-dir.") from error
        except OSError as error:
            raise Refusal(f"{config.folder} cannot be written: {error.strerror}. Give another --data-dir.") from error
        catalog = Catalog(config.folder, create=True)
        stack.callback(catalog.engine.dispose)
        _pick_up(config, catalog)

        jobs, receiver, stopping = Jobs(catalog), Receiver(config, catalog), threading.Event()
        stack.callback(jobs.stop)
        jobs.start()

        def supervise() -> None:
            review_due(config, catalog)
            jobs.reconcile()
            publish(config, catalog)

        couriers = [Courier(config, catalog, to, stopping.is_set).deliver for to in config.destinations]
        port = receiver.start()
        for task in (supervise, *couriers):
            thread = threading.Thread(target=_repeat, args=(task, stopping), daemon=True)
            thread.start()
            stack.callback(thread.join, 5)
        stack.callback(stopping.set)
        stack.callback(receiver.stop)
        log.info("%s is listening on %s:%d, with its data in %s", config.ae_title, config.host, port, config.folder)
        yield port
    log.info("Stopped")


def _pick_up(config: Config, catalog: Catalog) -> None:
    """After a stop, a crash, or a change of the configuration."""
    for leftover in config.folder.glob(f"*/.*{PARTIAL}"):
        shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
    readdress(config, catalog)
    with catalog.transaction() as session:
        unsettled = select(Case.patient_id).where(Case.state.in_(("held", "waiting", "failed"))).distinct()
        for patient_id in session.scalars(unsettled).all():
            ask_for_review(session, patient_id, time.time())
        unsent = select(Case.patient_id, Job.request).join(Job, Job.id == Case.job_id)
        unsent = unsent.where(Case.pipeline == "accumulate", Job.state.in_((*UNFINISHED, "computed")))
        for patient_id, request in session.execute(unsent).all():
            if config.extras_for(request["destinations"]).difference(request["settings"].get("extras", ())):
                ask_for_review(session, patient_id, time.time())


def _repeat(task: Callable[[], None], stopping: threading.Event) -> None:
    while not stopping.wait(TICK_SECONDS):
        try:
            task()
        except Exception:  # a full disk or a locked database passes; the loop must outlive it
            log.exception("Trying again in 10 s after an error")
            stopping.wait(10)
