"""Whether the node is well. What it says names no patient."""

import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from sqlalchemy import func, select

from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.overview import cases
from dicomnode.node.presence import NODE, alive
from dicomnode.node.tables import Delivery, Fetch, Notice, Patient, Process

CERTIFICATE_NOTICE = timedelta(days=30)
OVERDUE_SECONDS = 900


@dataclass
class Health:
    free_gb: float | None = None  # None if nothing could be found out
    states: Counter[str] = field(default_factory=Counter)  # of the cases
    processes: list[Process] = field(default_factory=list)
    pending: Counter[str] = field(default_factory=Counter)  # objects, by destination
    unreachable: dict[str, str] = field(default_factory=dict)  # destinations, with the cause
    failing: list[str] = field(default_factory=list)  # the node cannot do its work
    degraded: list[str] = field(default_factory=list)  # it can, but someone must look

    @property
    def problems(self) -> list[str]:
        return [*self.failing, *self.degraded]

    @property
    def status(self) -> str:
        return "failing" if self.failing else "degraded" if self.degraded else "ok"


def examine(config: Config, catalog: Catalog, states: Counter[str] | None = None) -> Health:
    with catalog.transaction() as session:
        states = Counter(case["state"] for case in cases(session, catalog)) if states is None else states
        health = Health(free := catalog.free_gb, states, alive(session, config.worker_timeout_seconds))
        columns = Delivery.destination, Delivery.reason
        for to, why, count in session.execute(
            select(*columns, func.count()).filter_by(state="pending").group_by(*columns)
        ):
            health.pending[to] += count
            health.unreachable |= {to: why} if why else {}
        unasked = session.scalar(select(func.count()).where(Fetch.outcome.contains(Fetch.UNASKED)))
        unheard = session.scalar(select(Notice.reason).where(Notice.reason != "").limit(1))
        late = time.time() - OVERDUE_SECONDS
        overdue = Patient.review_at < late, Patient.last_arrival < late - config.quiet_seconds
        stuck = session.scalar(select(func.count()).where(*overdue))
    if all(process.name != NODE for process in health.processes):
        health.failing.append("The node is not running, or cannot write to its catalog.")
    elif stuck:
        health.failing.append(f"The objects of {stuck} patients should have been looked at long ago. Restart the node.")
    elif not any(process.device for process in health.processes):
        health.degraded.append("No worker is running, so nothing is computed.")
    if free < config.min_free_gb:
        health.failing.append(f"Only {free:.1f} GB are free, less than min_free_gb. Objects are refused.")
    elif free < 3 * config.min_free_gb:
        health.degraded.append(f"Only {free:.1f} GB are free. Below {config.min_free_gb:g}, objects are refused.")
    health.degraded += [f"Cannot send to {to}: {why}." for to, why in health.unreachable.items()]
    health.degraded += [f"An alert waits, since the webhook cannot be called: {unheard}."] if unheard else []
    health.degraded += [f"Patients who wait for a source that cannot be asked: {unasked}."] if unasked else []
    health.degraded += [f"Cases that are {state}: {states[state]}." for state in ("failed", "refused") if states[state]]
    return health


def on_certificate(health: Health, ends: datetime) -> None:
    if (left := ends - datetime.now(UTC)) < CERTIFICATE_NOTICE:
        verb, problems = ("ends", health.degraded) if left > timedelta(0) else ("ended", health.failing)
        problems.append(f"The node's certificate {verb} on {ends:%Y-%m-%d}. Renew it, and restart the node.")
