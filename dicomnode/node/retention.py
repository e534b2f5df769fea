"""Deletes the patients whose work is done and sent, and what crashes have left behind.

A patient goes whole or not at all. Rows go first, in one transaction that lists the files; then the files go.
"""

import json
import logging
import secrets
import shutil
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock
from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from dicomnode.dicom.header import Header, header_of
from dicomnode.node import audit
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.overview import cases
from dicomnode.node.presence import NODE
from dicomnode.node.sections import Retention
from dicomnode.node.tables import (
    UNFINISHED,
    Amplitude,
    Case,
    Delivery,
    Discard,
    Event,
    Fetch,
    Instance,
    Job,
    Notice,
    Patient,
    Trace,
    Transfer,
)
from dicomnode.pipelines.staging import PARTIAL

DAY = 24 * 3600

log = logging.getLogger(__name__)


def pause(folder: Path, timeout: float) -> filelock.BaseFileLock:
    """While it is held, nothing is deleted."""
    return filelock.FileLock(folder / "retention.lock", timeout=timeout)


def keep_house(config: Config, catalog: Catalog) -> None:
    clear_partial(config, catalog, alone=False)
    with suppress(filelock.Timeout), pause(catalog.folder, 0):  # a backup is being made
        patients = expired(config.retention, catalog) if config.retention else []
        strays = _unlisted_by_patient(catalog) if patients else {}
        for patient in patients:
            with catalog.storing, catalog.transaction() as session:
                _forget(session, patient, strays.get(patient.id, {}))
        _discard(catalog)


def clear_partial(config: Config, catalog: Catalog, alone: bool) -> None:
    """Unless we are `alone`, one may be a worker's for as long as a job may run."""
    before = time.time() - 3600 * (config.job_timeout_hours + 1)
    for leftover in catalog.folder.glob(f"*/.*{PARTIAL}"):
        with suppress(FileNotFoundError):
            if alone or leftover.stat().st_mtime < before:
                _remove(leftover)


def expired(retention: Retention, catalog: Catalog) -> list[Patient]:
    now = time.time()
    with catalog.transaction() as session:
        # Read before their cases: whatever happens to a patient from here on changes this row, and spares them.
        quiet = Patient.last_arrival <= now - retention.days * DAY, Patient.review_at.is_(None)
        patients = session.scalars(select(Patient).where(*quiet)).all()
        theirs = defaultdict(list)
        for case in cases(session, catalog):
            theirs[case["patient_id"]].append(case)
        active = select(Event.patient_id).where(Event.at > now - retention.days * DAY)
        recent = set(session.scalars(active.where(Event.action != "received").distinct()))
        busy = select(Job.patient_id).outerjoin(Delivery)
        busy = busy.where(Job.state.in_(UNFINISHED) | Delivery.state.in_(("pending", "refused")))
        spared = recent.union(session.scalars(busy.distinct()))
        abandoned = now - DAY * (retention.abandoned_days or float("inf"))
        return [
            patient
            for patient in patients
            if patient.id not in spared
            and all(_is_over(case, patient.last_arrival < abandoned) for case in theirs[patient.id])
            and (patient.last_arrival < abandoned or not _awaits_a_dose(session, patient.id))
        ]


def _is_over(case: dict[str, Any], abandoned: bool) -> bool:
    is_course = case["pipeline"] == "accumulate"
    if case["state"] in ("waiting", "held", "failed", "skipped"):
        return abandoned or (case["state"] == "skipped" and not is_course)
    if case["state"] != "sent" or not is_course or abandoned:
        return bool(case["state"] == "sent")
    with suppress(OSError, ValueError):
        counts = json.loads(Path(case["result"], "summary.json").read_bytes())["fractions"]
        return counts["delivered"] is not None and counts["delivered"] >= counts["planned"]
    return False


def _awaits_a_dose(session: Session, patient_id: str) -> bool:
    """A plan has no case until its dose comes."""
    rows = session.scalars(select(Instance.header).filter_by(patient_id=patient_id, excluded=False))
    headers = [Header(**row) for row in rows]
    dosed = {uid for header in headers if header.kind == "RTDOSE" for uid in header.plans}
    return any(header.kind == "RTPLAN" and not header.ours and header.uid not in dosed for header in headers)


def _forget(session: Session, patient: Patient, strays: dict[str, str]) -> None:
    unchanged = update(Patient).filter_by(id=patient.id, changes=patient.changes).values(review_at=None)
    if session.scalar(unchanged.returning(Patient.changes)) is None:
        return
    theirs, jobs = {"patient_id": patient.id}, select(Job.id).filter_by(patient_id=patient.id)
    objects = {row.header["path"]: row.uid for row in session.scalars(select(Instance).filter_by(**theirs))}
    results = {path: job for job in session.scalars(jobs) for path in (f"results/{job}", f"logs/{job}.log")}
    for path, uid in (objects | results | strays).items():
        session.merge(Discard(path=path, uid=uid))
    session.execute(delete(Delivery).where(Delivery.job_id.in_(jobs)))
    session.execute(delete(Notice).where(Notice.job_id.in_(jobs)))
    for table in (Job, Case, Instance, Transfer, Fetch, Amplitude, Trace):
        session.execute(delete(table).filter_by(**theirs))
    session.execute(delete(Patient).filter_by(id=patient.id))
    audit.record(session, "deleted", NODE, patient.id, objects=len(objects), jobs=sorted(set(results.values())))
    log.info("Retention deleted a patient with %d objects", len(objects), extra={"event": "deleted"})


def _discard(catalog: Catalog) -> None:
    with catalog.transaction() as session:
        discards = session.scalars(select(Discard)).all()
    for discard in discards:
        with catalog.storing, catalog.transaction() as session:
            versions = session.scalars(select(Instance).filter_by(uid=discard.uid))
            is_back = session.get(Job, discard.uid) or any(row.header["path"] == discard.path for row in versions)
            if not is_back:
                _remove(catalog.folder / discard.path)
            session.execute(delete(Discard).filter_by(path=discard.path))


def _unlisted_by_patient(catalog: Catalog) -> dict[str, dict[str, str]]:
    """What no row names, with its UID: registrations, and objects whose row was never committed or has a twin."""
    folder, found = catalog.folder, defaultdict[str, dict[str, str]](dict)
    files = {entry: next(entry.glob("REG_*/*.dcm"), None) for entry in folder.glob("fractions/[!.]*")}
    with catalog.transaction() as session:
        listed = {row["path"] for row in session.scalars(select(Instance.header).execution_options(yield_per=1000))}
    files |= {path: path for path in folder.glob("objects/*/*.dcm") if str(path.relative_to(folder)) not in listed}
    for entry, file in files.items():
        if file and (header := header_of(file)):
            found[header.patient_id][str(entry.relative_to(folder))] = header.uid
    return found


def _remove(path: Path) -> None:
    """A folder that is half gone must not pass for a result."""
    if path.is_dir():
        shutil.rmtree(path.rename(path.with_name(f".{secrets.token_hex(8)}{PARTIAL}")))
    else:
        path.unlink(missing_ok=True)
