"""Deliveries are tried until the destination takes or refuses them."""

import logging
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from dicomnode.node import audit, metrics
from dicomnode.node.answers import Answer
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.loops import Backoff
from dicomnode.node.network import Stalled, Unavailable
from dicomnode.node.sections import Destination
from dicomnode.node.sender import send
from dicomnode.node.tables import Delivery, Job

BATCH = 500
FAILURES_IN_TURN = 3  # then the objects that fail go behind the others, and are still tried

log = logging.getLogger(__name__)


def record_answer(session: Session, job_id: str, path: Path, to: Destination, answer: Answer, **more: str) -> None:
    patient_id = session.scalar(select(Job.patient_id).filter_by(id=job_id))
    about = {"job": job_id, "uid": path.stem, "kind": path.parent.name.partition("_")[0], "remark": answer.remark}
    audit.record(session, answer.state, f"{to.ae_title}@{to.where}", patient_id, **about, **more)


class Courier:
    """Serves one destination, so that one that is down delays no other."""

    def __init__(self, config: Config, catalog: Catalog, to: Destination, stopping: Callable[[], bool]) -> None:
        self._config, self._catalog, self._to, self._stopping = config, catalog, to, stopping
        self._pause = Backoff()

    def deliver(self) -> None:
        if not self._pause.is_over:
            return
        title = self._to.ae_title
        pending = Delivery.state == "pending", Delivery.destination == title
        with self._catalog.transaction() as session:
            in_turn = select(Delivery).where(*pending).order_by(Delivery.failures // FAILURES_IN_TURN, Delivery.id)
            batch = session.scalars(in_turn.limit(BATCH)).all()
        if not batch:
            return
        paths, done = [self._catalog.folder / delivery.path for delivery in batch], 0
        try:
            with closing(send(paths, self._config, self._to)) as answers:
                for delivery, answer in zip(batch, answers, strict=True):
                    self._finish(delivery, answer, is_first=not done)
                    done += 1
                    if self._stopping() or (done < len(batch) and self._is_withdrawn(batch[done])):
                        return
        except Unavailable as cause:
            self._pause.lengthen()
            fields = {"event": "send_failed", "peer": title}
            log.warning("Cannot send to %s: %s. Next try in %.0f s", title, cause, self._pause.seconds, extra=fields)
            with self._catalog.transaction() as session:
                session.execute(
                    update(Delivery).where(*pending, Delivery.reason != str(cause)).values(reason=str(cause))
                )
                if isinstance(cause, Stalled):
                    alike = Delivery.path.startswith(batch[done].path.rsplit("_", 1)[0])  # up to the modality
                    session.execute(update(Delivery).where(*pending, alike).values(failures=Delivery.failures + 1))
        else:
            self._pause.reset()
            log.info("Offered %d objects to %s", len(batch), title, extra={"event": "offered", "peer": title})

    def _finish(self, delivery: Delivery, answer: Answer, is_first: bool) -> None:
        title, job_id = self._to.ae_title, delivery.job_id
        metrics.SENT.labels(title, answer.state).inc()
        if answer.state in ("refused", "warned"):
            fields = {"event": answer.state, "peer": title, "job": job_id}
            log.warning("An object of job %s for %s: %s", job_id, title, answer.remark, extra=fields)
        with self._catalog.transaction() as session:
            to_it = update(Delivery).filter_by(destination=title)
            if is_first:  # it is back
                session.execute(
                    to_it.filter_by(state="pending", failures=0).where(Delivery.reason != "").values(reason="")
                )
            session.execute(to_it.filter_by(uid=delivery.uid).values(state=answer.state, reason=answer.remark))
            record_answer(session, job_id, Path(delivery.path), self._to, answer)

    def _is_withdrawn(self, delivery: Delivery) -> bool:
        this = {name: getattr(delivery, name) for name in ("uid", "destination", "job_id")}
        with self._catalog.transaction() as session:
            return session.scalar(select(Delivery.id).filter_by(**this)) is None
