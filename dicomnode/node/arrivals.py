"""What the arrival of an object, and the orderly end of its association, change in the catalog."""

import time
from dataclasses import asdict, dataclass, field, replace

from sqlalchemy import bindparam, delete, exists, insert, select, update
from sqlalchemy.orm import Session

from dicomnode.dicom.header import Header
from dicomnode.node.tables import Case, Delivery, Instance, Patient, Text, Transfer, ask_for_review


@dataclass
class Visit:
    """An association that has stored something."""

    beside: list[str]  # the ids of those that were open when it began
    id: str = field(default_factory=lambda: f"{time.time_ns():020d}")
    series: set[str] = field(default_factory=set)


# Built once: a CT has hundreds of slices, and building a statement takes longer than running it.
_UID, _PATIENT = bindparam("of", type_=Text), bindparam("whose", type_=Text)
_KNOWN = select(
    exists().where(Delivery.uid == _UID), exists().where(Instance.uid == _UID), exists().where(Patient.id == _PATIENT)
)
_ARRIVED = (
    update(Patient)
    .where(Patient.id == _PATIENT)
    .values(last_arrival=bindparam("now"), review_at=bindparam("now"), changes=Patient.changes + 1)
)
_TRANSFER = {name: bindparam(name, type_=Text) for name in ("series", "patient_id", "association")}
_BEGUN = insert(Transfer).from_select(
    [*_TRANSFER], select(*_TRANSFER.values()).where(~select(Transfer.series).filter_by(**_TRANSFER).exists())
)
_STORED = insert(Instance)


def catalogue(session: Session, header: Header, visit: Visit) -> None:
    now, patient_id, run = time.time(), header.patient_id, session.connection().execute
    visit.series.add(header.series)
    was_sent, has_versions, has_patient = run(_KNOWN, {"of": header.uid, "whose": patient_id}).one()
    if was_sent:  # whatever manufacturer it names now
        header = replace(header, ours=True)
    # Our own output matters only to a case that is held: its plan may have been made on our average CT.
    if not has_patient:
        run(insert(Patient).values(id=patient_id, changes=1, reviewed=0, last_arrival=now, review_at=now))
    elif not header.ours or session.scalar(select(Case.id).filter_by(patient_id=patient_id, state="held")):
        run(_ARRIVED, {"whose": patient_id, "now": now})

    versions = session.scalars(select(Instance).filter_by(uid=header.uid)).all() if has_versions else ()
    for version in versions:
        if version.digest == header.digest:
            elsewhere = [export for export in version.arrivals if export[2] != header.called_ae]
            version.exports = [*elsewhere, [now, header.calling_ae, header.called_ae]]
        if version.digest == header.digest and version.header["damage"] and not header.damage:  # its file was lost
            version.header, version.patient_id, version.series = asdict(header), patient_id, header.series
        elif version.digest == header.digest and len(versions) > 1:
            version.resent_at = now
        elif version.header["damage"] and not header.damage:  # it may be filed under no patient
            version.excluded = True
            ask_for_review(session, version.patient_id, now)
    if all(version.digest != header.digest for version in versions):
        excluded = any(v.excluded and not v.header["damage"] and v.patient_id == patient_id for v in versions)
        known = {name: getattr(header, name) for name in ("patient_id", "uid", "digest", "series")}
        run(_STORED, known | {"header": vars(header), "received_at": now, "excluded": excluded})
        if header.kind == "CT":
            run(_BEGUN, {"series": header.series, "patient_id": patient_id, "association": visit.id})


def end_visit(session: Session, visit: Visit) -> None:
    """It finishes its own transfers and, as a resend, those of its series that broke off before it began."""
    theirs = Transfer.association <= visit.id, Transfer.association.not_in(visit.beside)
    ended = delete(Transfer).where(Transfer.series.in_(visit.series), *theirs)
    for patient_id in set(session.scalars(ended.returning(Transfer.patient_id))):
        ask_for_review(session, patient_id, time.time())
