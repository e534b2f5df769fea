"""The audit trail: what came from whom, what ran, what went where, and what people asked for.

It names patients, so it is in the catalog and not in the log. An event is committed with the change that it tells of.
"""

import os
import pwd
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import insert, select
from sqlalchemy.orm import Session

from dicomnode.node.catalog import Catalog
from dicomnode.node.tables import Event

_RECORDED = insert(Event)


def record(session: Session, action: str, party: str, patient_id: str | None = None, **details: object) -> None:
    event = {"at": time.time(), "action": action, "party": party, "patient_id": patient_id, "details": details}
    session.flush()
    session.connection().execute(_RECORDED, event)


def operator() -> str:
    """Whoever runs this command."""
    user = str(os.getuid())
    with suppress(KeyError):  # a container's user may have no name
        user = pwd.getpwuid(os.getuid()).pw_name
    behind = f" (sudo by {os.environ['SUDO_USER']})" if "SUDO_USER" in os.environ else ""
    return f"{user}@{socket.gethostname()}{behind}"


def trail(catalog: Catalog, patient_id: str | None = None, since: float = 0) -> Iterator[dict[str, Any]]:
    query = select(Event).where(Event.at >= since).order_by(Event.id).limit(1000)
    if patient_id is not None:
        query = query.where(Event.patient_id == patient_id)
    last = 0
    while True:  # in pages: a reader who pauses must not hold a transaction open
        with catalog.transaction() as session:
            events = session.scalars(query.where(Event.id > last)).all()
        if not events:
            return
        last = events[-1].id
        for event in events:
            when = datetime.fromtimestamp(event.at, UTC).isoformat(timespec="milliseconds")
            yield {
                "time": when,
                "action": event.action,
                "party": event.party,
                "patient_id": event.patient_id,
            } | event.details
