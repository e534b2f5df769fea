"""Finished results become deliveries, which are tried until the destination takes or refuses them."""

import logging
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from pydicom import uid
from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from dicomnode.dicom.writing import EXTRA_SERIES
from dicomnode.node import audit, metrics
from dicomnode.node.answers import Answer
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.loops import Backoff
from dicomnode.node.network import Stalled, Unavailable
from dicomnode.node.presence import NODE
from dicomnode.node.sections import Destination
from dicomnode.node.sender import send
from dicomnode.node.tables import STORED, UNSENT, Case, Delivery, Job, Patient

# The class of each modality that is sent. Each references only what came before.
ORDER = {
    "CT": uid.CTImageStorage,
    "RTSTRUCT": uid.RTStructureSetStorage,
    "REG": uid.DeformableSpatialRegistrationStorage,
    "RTPLAN": uid.RTPlanStorage,
    "RTDOSE": uid.RTDoseStorage,
    "SEG": uid.SegmentationStorage,
}
EXTRA_OF_FOLDER = {
    folder: extra for extra, number in EXTRA_SERIES.values() for folder in (f"RTPLAN_{number}", f"RTDOSE_{number + 1}")
}
DELIVERED = "RTPLAN_5002", "RTDOSE_5003"
BATCH = 500
FAILURES_IN_TURN = 3  # then the objects that fail go behind the others, and are still tried

log = logging.getLogger(__name__)


def publish(config: Config, catalog: Catalog) -> None:
    """A result is released only while it is its case's newest and nothing more is arriving for the patient."""
    current = select(Job).join(Case, Case.job_id == Job.id).join(Patient, Patient.id == Case.patient_id)
    with catalog.transaction() as session:
        due = current.where(Job.state == "computed", Patient.reviewed == Patient.changes)
        jobs = session.scalars(due).all() if config.destinations else []
    for job in jobs:
        if destinations := config.destinations_among(job.request["destinations"]):
            with catalog.transaction() as session:
                _publish(session, catalog, job, destinations)


def _publish(session: Session, catalog: Catalog, job: Job, destinations: list[Destination]) -> None:
    result, this = catalog.result_of(job.id), update(Job).filter_by(id=job.id, state="computed")
    if not (result / "dicom").exists():
        reason = f"The result's files have been deleted. Delete what is left of {result}; then `retry`."
        session.execute(this.values(state="failed", reason=reason))
        return
    session.execute(this.values(state="published"))
    earlier = select(Job.id).where(Job.case_id == job.case_id, Job.id != job.id, Job.state == "published")
    superseded = session.scalars(earlier).all()
    for to in destinations:
        # An outdated result of which the destination has had nothing yet is not sent at all.
        theirs = Delivery.destination == to.ae_title
        begun = select(Delivery.job_id).where(theirs, Delivery.job_id.in_(superseded), Delivery.state.in_(STORED))
        unbegun = set(superseded).difference(session.scalars(begun.distinct()))
        session.execute(delete(Delivery).where(theirs, Delivery.job_id.in_(unbegun)))
        # Earlier fractions' objects are in every later result of a course, and go only once.
        files = files_for(to, result)
        known = set(session.scalars(select(Delivery.uid).where(theirs, Delivery.uid.in_([p.stem for p in files]))))
        common = {"job_id": job.id, "destination": to.ae_title, "state": "pending", "reason": ""}
        session.add_all(
            Delivery(**common, uid=path.stem, path=str(path.relative_to(catalog.folder)))
            for path in files
            if path.stem not in known
        )
    titles = [to.ae_title for to in destinations]
    audit.record(session, "published", NODE, job.patient_id, job=job.id, to=titles, supersedes=list(superseded))


def files_for(to: Destination, result: Path) -> list[Path]:
    """In the order of sending."""
    return [path for kind in ORDER for path in sorted(result.glob(f"dicom/{kind}_*/*.dcm")) if _wants(to, path)]


def _wants(to: Destination, path: Path) -> bool:
    if (kind := path.parent.name.partition("_")[0].lower()) not in to.kinds:
        return False
    if kind == "seg":
        return to.probability_maps
    if path.parent.name in DELIVERED and "clinical" in to.extras:  # in their place, if the course has a plan
        return not (path.parents[1] / f"RTDOSE_{EXTRA_SERIES['clinical'][1] + 1}").exists()
    return EXTRA_OF_FOLDER.get(path.parent.name) in (None, *to.extras)


def readdress(config: Config, catalog: Catalog) -> None:
    """What waits for a destination that is gone is published anew, and what one no longer wants is dropped."""
    titles = [destination.ae_title for destination in config.destinations]
    stranded = Delivery.state.in_(UNSENT), Delivery.destination.not_in(titles)
    with catalog.transaction() as session:
        session.execute(
            update(Job).where(Job.id.in_(select(Delivery.job_id).where(*stranded))).values(state="computed")
        )
        session.execute(delete(Delivery).where(*stranded))
        for to in config.destinations:
            unsent = select(Delivery).where(Delivery.state.in_(UNSENT), Delivery.destination == to.ae_title)
            for delivery in session.scalars(unsent).all():
                if not _wants(to, catalog.folder / delivery.path):
                    session.delete(delivery)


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
                    is_current = self._finish(delivery, answer, is_first=not done)
                    done += 1
                    if self._stopping() or not is_current:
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

    def _finish(self, delivery: Delivery, answer: Answer, is_first: bool) -> bool:
        """Returns whether it was still to be sent: a newer result may have taken its place meanwhile."""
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
            this = to_it.filter_by(uid=delivery.uid).values(state=answer.state, reason=answer.remark)
            record_answer(session, job_id, Path(delivery.path), self._to, answer)
            return session.scalar(this.returning(Delivery.job_id)) == job_id
