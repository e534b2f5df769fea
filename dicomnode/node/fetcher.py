"""Gets from the sources what a case references and lacks, or all that they have of a patient."""

import logging
import time
from collections.abc import Collection, Iterable, Sequence

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from dicomnode.dicom.header import Header
from dicomnode.dicom.references import lacking
from dicomnode.node import audit
from dicomnode.node.arrivals import Visit
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.logs import cause_of
from dicomnode.node.network import Unavailable
from dicomnode.node.query import Archive, Listed, archive
from dicomnode.node.sections import Remote
from dicomnode.node.tables import Delivery, Fetch, Instance, Patient, Transfer, ask_for_review

# In a transfer's place for an association. It sorts after their ids, so no sender's release ends it. Once a move has
# failed it follows an id of that moment, and a resend does.
FETCHING = "fetch"
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS, MOST_TRIES = 5, 3600, 180  # a week

log = logging.getLogger(__name__)


def wanted_for(session: Session, patient_id: str) -> set[str]:
    rows = session.execute(select(Instance.header, Instance.excluded).filter_by(patient_id=patient_id))
    headers = [(Header(**header), excluded) for header, excluded in rows]
    in_use, known = [header for header, excluded in headers if not excluded], [header for header, _ in headers]
    return lacking(in_use, known) | _begun(session, patient_id)


def ask(session: Session, patient_id: str, wanted: set[str]) -> None:
    """What has not been asked for before is due at once."""
    row = session.get(Fetch, patient_id)
    if row and not wanted:
        session.delete(row)
    elif wanted and not (row and wanted.issubset(row.wanted)):
        session.merge(Fetch(patient_id=patient_id, wanted=sorted(wanted), tries=0, due_at=time.time(), outcome=""))


def fetch_due(config: Config, catalog: Catalog) -> None:
    with catalog.transaction() as session:
        due = session.scalar(select(Fetch).where(Fetch.due_at <= time.time()).order_by(Fetch.tries, Fetch.due_at))
    if due is None:
        return
    outcomes = []
    for source in config.sources:
        try:
            outcome = _fetch_lacking(config, catalog, source, due.patient_id)
        except Exception as error:  # one patient's answers must not stop the others'
            cause = error if isinstance(error, Unavailable) else cause_of(error)
            outcome = f"{Fetch.UNASKED}: {cause}"
            log.warning("%s %s", source.ae_title, outcome, extra={"event": "fetch_failed", "peer": source.ae_title})
        outcomes += [f"{source.ae_title} {outcome}."] if outcome else []
    pause, goes_on = min(FIRST_PAUSE_SECONDS * 2**due.tries, LONGEST_PAUSE_SECONDS), due.tries < MOST_TRIES
    with catalog.transaction() as session:
        this, wanted = {"patient_id": due.patient_id, "due_at": due.due_at}, wanted_for(session, due.patient_id)
        if not wanted:
            session.execute(delete(Fetch).filter_by(**this))
        outcomes.append("The node will ask again." if goes_on else "`retry` asks again.")
        values = {"wanted": sorted(wanted), "tries": due.tries + 1, "outcome": " ".join(outcomes)}
        session.execute(
            update(Fetch).filter_by(**this).values(**values, due_at=time.time() + pause if goes_on else None)
        )


def fetch_patient(config: Config, catalog: Catalog, source: Remote, patient_id: str) -> tuple[int, int, int]:
    """How many of the patient's objects the source has, how many of those the node lacked, and lacks still."""
    with archive(config, source) as pacs:
        listed = list(pacs.series_in(pacs.studies_of(patient_id)))
        with catalog.transaction() as session:
            listed = [s for s in listed if not s.ours and not _among(session, Delivery, s.instances)]
            everything = {uid for series in listed for uid in series.instances}
            new = everything - _among(session, Instance, everything)
            new |= _begun(session, patient_id)
        lost = _move(catalog, pacs, source, patient_id, listed, new, audit.operator())
    return len(everything), len(new & everything), lost


def _fetch_lacking(config: Config, catalog: Catalog, source: Remote, patient_id: str) -> str:
    """Follows the references of what comes, too. Returns what is wrong, if anything is."""
    with catalog.transaction() as session:
        if not (wanted := wanted_for(session, patient_id)):
            return ""
        headers = session.scalars(select(Instance.header).filter_by(patient_id=patient_id))
        studies = {header["study"] for header in headers}
    asked: set[str] = set()
    with archive(config, source) as pacs:
        # An empty ID would match every patient.
        listed, lost = list(pacs.series_in(pacs.studies_of(patient_id) if patient_id else studies)), 0
        while wanted - asked:
            lost += _move(catalog, pacs, source, patient_id, listed, wanted - asked, config.ae_title)
            asked |= wanted
            with catalog.transaction() as session:
                wanted = wanted_for(session, patient_id)
    if lost:
        return f"has {lost} of the missing objects, but they did not arrive: check that it may send to this node"
    return f"does not have {len(wanted)} of the objects that are referenced" if wanted else ""


def _move(
    catalog: Catalog,
    pacs: Archive,
    source: Remote,
    patient_id: str,
    listed: Sequence[Listed],
    wanted: set[str],
    by: str,
) -> int:
    """A CT comes whole, since a REG may list only some of its slices. Returns how many objects did not come."""
    lost = 0
    for series in listed:
        whole = series.modality == "CT"
        uids = series.instances if whole else series.instances & wanted
        if series.uid not in wanted and wanted.isdisjoint(uids):
            continue
        with catalog.transaction() as session:
            if session.get(Patient, patient_id) is None:
                session.add(Patient(id=patient_id, last_arrival=time.time(), changes=0, reviewed=0))
            if whole:
                session.merge(Transfer(series=series.uid, patient_id=patient_id, association=FETCHING))
            audit.record(session, "fetch", by, patient_id, source=source.ae_title, series=series.uid, objects=len(uids))
        failed = 1
        try:
            failed = pacs.move(series) if whole else sum(pacs.move(series, instance) for instance in sorted(uids))
        finally:
            with catalog.transaction() as session:
                arrived = _among(session, Instance, uids)
                lost += (missing := max(len(uids - arrived), failed))
                if whole:
                    _end_transfer(session, patient_id, series.uid, is_partial=bool(arrived and missing))
    return lost


def _end_transfer(session: Session, patient_id: str, series: str, is_partial: bool) -> None:
    this = {"patient_id": patient_id, "series": series}
    if not is_partial:
        ask_for_review(session, patient_id, time.time())
    session.execute(delete(Transfer).filter_by(**this).where(Transfer.association.endswith(FETCHING)))
    if is_partial:
        session.add(Transfer(**this, association=f"{Visit([]).id}{FETCHING}"))


def _begun(session: Session, patient_id: str) -> set[str]:
    theirs = select(Transfer.series).filter_by(patient_id=patient_id)
    return set(session.scalars(theirs.where(Transfer.association.endswith(FETCHING))))


def _among(session: Session, table: type[Instance] | type[Delivery], uids: Collection[str]) -> set[str]:
    ordered = sorted(uids)
    parts: Iterable[list[str]] = (ordered[start : start + 1000] for start in range(0, len(ordered), 1000))
    return {uid for part in parts for uid in session.scalars(select(table.uid).where(table.uid.in_(part)))}
