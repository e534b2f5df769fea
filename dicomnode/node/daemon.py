"""The running node and the running worker: their parts, started and stopped in order."""

import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from sqlalchemy import delete, select, update

from dicomnode import __version__
from dicomnode.errors import Refusal
from dicomnode.node import audit, retention
from dicomnode.node.backup import check_not_restoring
from dicomnode.node.catalog import Catalog, lock
from dicomnode.node.checks import check_files
from dicomnode.node.config import Config
from dicomnode.node.courier import Courier
from dicomnode.node.fetcher import fetch_due
from dicomnode.node.jobs import Jobs
from dicomnode.node.loops import Dismissed, Loops
from dicomnode.node.outbox import publish, readdress, withdraw
from dicomnode.node.presence import NODE, Presence, own_gpu
from dicomnode.node.receiver import Receiver
from dicomnode.node.review import review_due
from dicomnode.node.runner import Runner
from dicomnode.node.tables import UNFINISHED, Case, Delivery, Fetch, Job, Notice, Patient, ask_for_review
from dicomnode.node.webhook import Caller

log = logging.getLogger(__name__)


@contextmanager
def running(config: Config, stopping: threading.Event | None = None) -> Iterator[int]:
    """Yields the port that the node listens on. On leaving, unfinished work is kept for the next start.

    `stopping` is set if the node must end of its own accord.
    """
    stopping = stopping or threading.Event()
    with ExitStack() as stack:
        check_files(config)
        stack.enter_context(lock(config.folder))
        check_not_restoring(config.folder)
        catalog = Catalog(config.folder, True, config.database)
        stack.callback(catalog.engine.dispose)
        _pick_up(config, catalog)
        loops, presence, jobs = stack.enter_context(_taking_part(config, catalog, NODE, config.compute, stopping))

        receiver = Receiver(config, catalog)
        stack.callback(receiver.listener.stop)
        port = receiver.listener.start()
        if config.monitoring:
            from dicomnode.node.monitoring import monitored  # FastAPI is slow to import

            stack.enter_context(monitored(config, catalog, loops))
        page = None
        if config.web.enabled:
            from dicomnode.node.web.server import served

            page = stack.enter_context(served(config, catalog, loops))
        if config.webhook:
            loops.start("calling the webhook", Caller(config, catalog, page).call)
        loops.start("reviewing", partial(review_due, config, catalog))
        loops.start("queueing", lambda: jobs.reconcile(presence.living()))
        loops.start("publishing", partial(publish, config, catalog))
        loops.start("committing", receiver.commitments.call_back)
        loops.start("housekeeping", partial(retention.keep_house, config, catalog), 3600)
        if config.sources:
            loops.start("fetching", partial(fetch_due, config, catalog))
        for to in config.destinations:
            loops.start(f"sending to {to.ae_title}", Courier(config, catalog, to, stopping.is_set).deliver)
        where = config.ae_title, config.host, port, config.folder
        log.info("%s is listening on %s:%d, with its data in %s", *where, extra={"event": "started", "port": port})
        yield port
    log.info("Stopped", extra={"event": "stopped"})


@contextmanager
def working(config: Config, stopping: threading.Event) -> Iterator[None]:
    if not config.database:
        raise Refusal("A worker needs the node's PostgreSQL `database`. With SQLite, `serve` does all the computing.")
    catalog, name = Catalog(config.folder, False, config.database), f"{socket.gethostname()}-{os.getpid()}"
    name += f"-{secrets.token_hex(2)}"  # each container's process may be number 1
    with _taking_part(config, catalog, name, True, stopping):
        log.info("Worker %s is ready", name, extra={"event": "started", "worker": name})
        yield
    log.info("Stopped", extra={"event": "stopped"})


@contextmanager
def _taking_part(
    config: Config, catalog: Catalog, name: str, computes: bool, stopping: threading.Event
) -> Iterator[tuple[Loops, Presence, Jobs]]:
    with ExitStack() as stack:
        gpu = stack.enter_context(own_gpu(config.folder)) if computes else None
        device = "" if not computes else "cpu" if gpu is None else f"cuda:{gpu}"
        loops, presence = Loops(stopping), Presence(catalog, name, device, config.worker_timeout_seconds)
        try:
            presence.beat()
        except Dismissed as why:
            raise Refusal(str(why)) from why
        stack.callback(presence.leave)
        with catalog.transaction() as session:
            audit.record(session, "launched", name, version=__version__, device=device, by=audit.operator())
        jobs = Jobs(catalog, name, Runner(config, catalog, name, gpu, stopping) if computes else None)
        stack.callback(jobs.stop)
        stack.callback(loops.stop)
        loops.start("showing life", presence.beat, config.worker_timeout_seconds / 6)
        jobs.start()
        yield loops, presence, jobs
    if loops.dismissal:
        raise Refusal(loops.dismissal)


def _pick_up(config: Config, catalog: Catalog) -> None:
    """After a stop, a crash, an upgrade, or a change of the configuration."""
    retention.clear_partial(config, catalog, alone=not config.database)
    readdress(config, catalog)
    now = time.time()
    with catalog.transaction() as session:
        # Senders that were cut off get a quiet time to come back in, before what they brought is judged.
        cut_off = session.scalars(select(Patient.id).where(Patient.review_at.is_not(None))).all()
        unsettled = select(Case.patient_id).where(Case.state.in_(("held", "waiting", "failed"))).distinct()
        for patient_id in session.scalars(unsettled).all():
            ask_for_review(session, patient_id, now)
        waiting = select(Delivery.job_id).filter_by(state="pending")
        unsent = select(Case.patient_id, Job).join(Job, Job.id == Case.job_id)
        unsent = unsent.where(Job.state.in_((*UNFINISHED, "computed")) | Job.id.in_(waiting))
        for patient_id, job in session.execute(unsent).all():
            if _may_be_misaddressed(config, job.request):
                ask_for_review(session, patient_id, now)
            asks = any(route.approve for route in config.routes if route.pipeline == job.request["pipeline"])
            if asks and job.state == "published" and not job.approved:  # until the review has found its route
                withdraw(session, job.case_id)
                job.state, job.reason = "computed", ""
        for patient_id in cut_off:
            session.execute(update(Patient).filter_by(id=patient_id).values(review_at=now + config.quiet_seconds))
        session.execute(update(Fetch).values(tries=0, due_at=now) if config.sources else delete(Fetch))
        if not config.webhook:
            session.execute(delete(Notice))


def _may_be_misaddressed(config: Config, request: dict[str, Any]) -> bool:
    """Whether its route may have other destinations by now, or they may want more doses, or it an approval."""
    titles, pipeline = request["destinations"], request["pipeline"]
    if pipeline == "accumulate" and config.extras_for(titles).difference(request["settings"].get("extras", ())):
        return True
    now = {(route.destinations, route.approve) for route in config.routes if route.pipeline == pipeline}
    return bool(now - {(None if titles is None else tuple(titles), request.get("approve", False))})
