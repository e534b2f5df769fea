"""What the arrival of an object, and the orderly end of its association, change in the catalog."""

import time
from dataclasses import asdict, dataclass, field, replace

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from dicomnode.dicom.header import Header
from dicomnode.node.tables import Case, Delivery, Instance, Patient, Transfer, ask_for_review


@dataclass
class Visit:
    """An association that has stored something."""

    beside: list[str]  # the ids of those that were open when it began
    id: str = field(default_factory=lambda: f"{time.time_ns():020d}")
    series: set[str] = field(default_factory=set)


def catalogue(session: Session, header: Header, visit: Visit) -> None:
    now = time.time()
    visit.series.add(header.series)
    if session.scalar(select(Delivery.id).filter_by(uid=header.uid)):  # whatever manufacturer it names now
        header = replace(header, ours=True)
    patient = session.get(Patient, header.patient_id) or Patient(id=header.patient_id, changes=0, reviewed=0)
    # Our own output matters only to a case that is held: its plan may have been made on our average CT.
    held = select(Case.id).filter_by(patient_id=patient.id, state="held")
    if not header.ours or patient not in session or session.scalar(held):
        patient.last_arrival = now
        session.add(patient)
        ask_for_review(session, patient.id, now)

    versions = session.scalars(select(Instance).filter_by(uid=header.uid)).all()
    for version in versions:
        if version.digest == header.digest:
            elsewhere = [export for export in version.arrivals if export[2] != header.called_ae]
            version.exports = [*elsewhere, [now, header.calling_ae, header.called_ae]]
        if version.digest == header.digest and version.header["damage"] and not header.damage:  # its file was lost
            version.header, version.patient_id, version.series = asdict(header), patient.id, header.series
        elif version.digest == header.digest and len(versions) > 1:
            version.resent_at = now
        elif version.header["damage"] and not header.damage:  # it may be filed under no patient
            version.excluded = True
            ask_for_review(session, version.patient_id, now)
    if all(version.digest != header.digest for version in versions):
        excluded = any(v.excluded and not v.header["damage"] and v.patient_id == patient.id for v in versions)
        known = {name: getattr(header, name) for name in ("patient_id", "uid", "digest", "series")}
        session.add(Instance(**known, header=asdict(header), received_at=now, excluded=excluded))
        if header.kind == "CT":
            session.merge(Transfer(series=header.series, patient_id=patient.id, association=visit.id))


def end_visit(session: Session, visit: Visit) -> None:
    """It finishes its own transfers and, as a resend, those of its series that broke off before it began."""
    theirs = Transfer.association <= visit.id, Transfer.association.not_in(visit.beside)
    ended = delete(Transfer).where(Transfer.series.in_(visit.series), *theirs)
    for patient_id in set(session.scalars(ended.returning(Transfer.patient_id))):
        ask_for_review(session, patient_id, time.time())
