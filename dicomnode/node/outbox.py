"""Finished results become deliveries, which are tried until the destination takes or refuses them."""

import logging
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from pydicom import uid
from sqlalchemy import delete, select, update

from dicomnode.dicom.writing import EXTRA_SERIES
from dicomnode.node.catalog import Case, Catalog, Delivery, Job, Patient
from dicomnode.node.config import Config, Destination
from dicomnode.node.sender import NO_SEGMENTATIONS, Stalled, Unavailable, send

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
LONGEST_PAUSE_SECONDS = 60.0
BATCH = 500
FAILURES_IN_TURN = 3  # then the objects that fail go behind the others, and are still tried

log = logging.getLogger(__name__)


def publish(config: Config, catalog: Catalog) -> None:
    """A result is released only while it is its case's newest and nothing more is arriving for the patient."""
    current = select(Job).join(Case, Case.job_id == Job.id).join(Patient)
    with catalog.transaction() as session:
        for job in session.scalars(current.where(Job.state == "computed", Patient.reviewed == Patient.changes)).all():
            destinations = config.destinations_among(job.request["destinations"])
            if not destinations:
                continue
            files = [p for kind in ORDER for p in sorted(catalog.result_of(job.id).glob(f"dicom/{kind}_*/*.dcm"))]
            for to in destinations:
                # Earlier fractions' objects are in every later result of a course, and go only once.
                these = Delivery.destination == to.ae_title, Delivery.uid.in_([path.stem for path in files])
                known = set(session.scalars(select(Delivery.uid).where(*these)))
                session.add_all(
                    Delivery(
                        job_id=job.id,
                        destination=to.ae_title,
                        uid=path.stem,
                        path=str(path.relative_to(catalog.folder)),
                        state="pending",
                        reason="",
                    )
                    for path in files
                    if path.stem not in known and _wants(to, path)
                )
            job.state = "published"


def _wants(to: Destination, path: Path) -> bool:
    if path.parent.name.startswith("SEG_"):
        return to.probability_maps
    if path.parent.name in DELIVERED and "clinical" in to.extras:  # in their place, if the course has a plan
        return not (path.parents[1] / f"RTDOSE_{EXTRA_SERIES['clinical'][1] + 1}").exists()
    return EXTRA_OF_FOLDER.get(path.parent.name) in (None, *to.extras)


def readdress(config: Config, catalog: Catalog) -> None:
    """What waits for a destination that is gone is published anew, and what one no longer wants is dropped."""
    titles = [destination.ae_title for destination in config.destinations]
    stranded = Delivery.state != "sent", Delivery.destination.not_in(titles)
    with catalog.transaction() as session:
        session.execute(
            update(Job).where(Job.id.in_(select(Delivery.job_id).where(*stranded))).values(state="computed")
        )
        session.execute(delete(Delivery).where(*stranded))
        for to in config.destinations:
            unsent = select(Delivery).where(Delivery.state != "sent", Delivery.destination == to.ae_title)
            for delivery in session.scalars(unsent).all():
                if not _wants(to, catalog.folder / delivery.path):
                    session.delete(delivery)


class Courier:
    """Serves one destination, so that one that is down delays no other."""

    def __init__(self, config: Config, catalog: Catalog, to: Destination, stopping: Callable[[], bool]) -> None:
        self._config, self._catalog, self._to, self._stopping = config, catalog, to, stopping
        self._pause, self._resume_at = 0.0, 0.0

    def deliver(self) -> None:
        if time.monotonic() < self._resume_at:
            return
        pending = Delivery.state == "pending", Delivery.destination == self._to.ae_title
        with self._catalog.transaction() as session:
            in_turn = select(Delivery).where(*pending).order_by(Delivery.failures // FAILURES_IN_TURN, Delivery.id)
            batch = session.scalars(in_turn.limit(BATCH)).all()
        if not batch:
            return
        paths = [self._catalog.folder / delivery.path for delivery in batch]
        if lost := [delivery for delivery, path in zip(batch, paths, strict=True) if not path.exists()]:
            for delivery in lost:
                self._finish(delivery, "the result's file was deleted before it was sent")
            return
        done = 0
        try:
            with closing(send(paths, self._config.ae_title, self._to)) as outcomes:
                for delivery, refusal in zip(batch, outcomes, strict=True):
                    self._finish(delivery, refusal)
                    done += 1
                    if self._stopping():
                        return
        except Unavailable as cause:
            self._pause = min(max(2 * self._pause, 1.0), LONGEST_PAUSE_SECONDS)
            self._resume_at = time.monotonic() + self._pause
            log.warning("Cannot send to %s: %s. Next try in %.0f s", self._to.ae_title, cause, self._pause)
            with self._catalog.transaction() as session:
                session.execute(
                    update(Delivery).where(*pending, Delivery.reason != str(cause)).values(reason=str(cause))
                )
                if isinstance(cause, Stalled):
                    alike = Delivery.path.startswith(batch[done].path.rsplit("_", 1)[0])  # up to the modality
                    session.execute(update(Delivery).where(*pending, alike).values(failures=Delivery.failures + 1))
        else:
            self._pause = 0.0
            log.info("Offered %d objects to %s", len(batch), self._to.ae_title)

    def _finish(self, delivery: Delivery, refusal: str) -> None:
        # Many planning systems have no use for a SEG, and nothing is wrong with them.
        state = "declined" if refusal == NO_SEGMENTATIONS else "refused" if refusal else "sent"
        if state == "refused":
            log.warning("%s refused an object of job %s: %s", self._to.ae_title, delivery.job_id, refusal)
        with self._catalog.transaction() as session:
            session.execute(update(Delivery).filter_by(id=delivery.id).values(state=state, reason=refusal))
