"""Finished results become deliveries, one for each object that a destination wants and has not had."""

from pathlib import Path

from pydicom import uid
from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session

from dicomnode.dicom.writing import EXTRA_SERIES
from dicomnode.node import audit
from dicomnode.node.alerts import note_result
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.presence import NODE
from dicomnode.node.sections import Destination
from dicomnode.node.tables import STORED, UNAPPROVED, UNSENT, Case, Delivery, Job, Patient, lock_patient

# The class of each modality that is sent. Each references only what came before.
ORDER = {
    "CT": uid.CTImageStorage,
    "RTSTRUCT": uid.RTStructureSetStorage,
    "REG": uid.DeformableSpatialRegistrationStorage,
    "RTPLAN": uid.RTPlanStorage,
    "RTDOSE": uid.RTDoseStorage,
    "SEG": uid.SegmentationStorage,
    "SR": uid.ComprehensiveSRStorage,
    "DOC": uid.EncapsulatedPDFStorage,
}
EXTRA_OF_FOLDER = {
    folder: extra for extra, number in EXTRA_SERIES.values() for folder in (f"RTPLAN_{number}", f"RTDOSE_{number + 1}")
}
DELIVERED = "RTPLAN_5002", "RTDOSE_5003"
NO_DESTINATION = "The result is kept until a destination is set."
NO_TAKER = "The result is kept until a destination takes its kinds of object."


def publish(config: Config, catalog: Catalog) -> None:
    """A result is released only while it is its case's newest and nothing more is arriving for the patient."""
    due = select(Job).join(Case, Case.job_id == Job.id).join(Patient, Patient.id == Case.patient_id)
    due = due.where(Job.state == "computed", Job.reason == "", Patient.reviewed == Patient.changes)
    with catalog.transaction() as session:
        found = session.execute(due.with_only_columns(Job.id, Job.patient_id)).all()
    for job_id, patient_id in found:
        with catalog.transaction() as session:
            lock_patient(session, patient_id)
            if job := session.scalar(due.where(Job.id == job_id)):
                note_result(session, config, catalog, job)
                _publish(session, catalog, job, config.destinations_among(job.request["destinations"]))


def _publish(session: Session, catalog: Catalog, job: Job, destinations: list[Destination]) -> None:
    result = catalog.result_of(job.id)
    files = {to.ae_title: found for to in destinations if (found := files_for(to, result))}
    if destinations and not (result / "dicom").exists():
        job.state = "failed"
        job.reason = f"The result's files have been deleted. Delete what is left of {result}; then `retry`."
        return
    if job.is_unapproved:
        job.reason = UNAPPROVED
        return
    if not files:
        job.reason = NO_TAKER if destinations else NO_DESTINATION
        return
    of_case = select(Delivery.job_id, func.max(Delivery.id)).join(Job).where(Job.case_id == job.case_id)
    last_stored = dict(session.execute(of_case.where(Delivery.state.in_(STORED)).group_by(Delivery.job_id)).all())
    if job.id in last_stored and max(last_stored.values()) > last_stored[job.id]:
        # It goes once more, so that the last result to arrive is the one that stands.
        session.execute(delete(Delivery).filter_by(job_id=job.id))
        job.reason = "This earlier result stands again. Delete the one that followed it at the destinations."
    for title, paths in files.items():
        # Earlier fractions' objects are in every later result of a course, and go only once.
        these = Delivery.destination == title, Delivery.uid.in_([path.stem for path in paths])
        known = set(session.scalars(select(Delivery.uid).where(*these)))
        common = {"job_id": job.id, "destination": title, "state": "pending", "reason": ""}
        session.add_all(
            Delivery(**common, uid=path.stem, path=str(path.relative_to(catalog.folder)))
            for path in paths
            if path.stem not in known
        )
    job.state, superseded = "published", sorted(last_stored.keys() - {job.id})
    audit.record(session, "published", NODE, job.patient_id, job=job.id, to=list(files), supersedes=superseded)


def withdraw(session: Session, case_id: str) -> None:
    """What is unsent of a case's results stays so. Only a CT series that is under way is finished."""
    unsent = select(Delivery).join(Job).where(Job.case_id == case_id, Delivery.state.in_(UNSENT))
    under_way: dict[str, Path | None] = {}
    for delivery in session.scalars(unsent.order_by(Delivery.id)).all():
        series, title = Path(delivery.path).parent, delivery.destination
        if title not in under_way:
            stored = select(Delivery.id).filter_by(job_id=delivery.job_id, destination=title)
            has_begun = session.scalar(stored.where(Delivery.state.in_(STORED)).limit(1))
            under_way[title] = series if has_begun and series.name.startswith("CT_") else None
        if series != under_way[title] or delivery.state != "pending":
            session.execute(delete(Delivery).filter_by(id=delivery.id).where(Delivery.state.in_(UNSENT)))


def files_for(to: Destination, result: Path) -> list[Path]:
    """In the order of sending."""
    return [path for kind in ORDER for path in sorted(result.glob(f"dicom/{kind}_*/*.dcm")) if _wants(to, path)]


def _wants(to: Destination, path: Path) -> bool:
    if (kind := path.parent.name.partition("_")[0].lower().replace("doc", "pdf")) not in to.kinds:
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
        anew = update(Job).values(state="computed", reason="")
        session.execute(anew.where(Job.id.in_(select(Delivery.job_id).where(*stranded))))
        session.execute(anew.filter_by(state="computed", **({} if config.destinations else {"reason": UNAPPROVED})))
        session.execute(delete(Delivery).where(*stranded))
        for to in config.destinations:
            unsent = select(Delivery).where(Delivery.state.in_(UNSENT), Delivery.destination == to.ae_title)
            for delivery in session.scalars(unsent).all():
                if not _wants(to, catalog.folder / delivery.path):
                    session.delete(delivery)
                    session.execute(anew.filter_by(id=delivery.job_id))
