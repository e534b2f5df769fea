"""What an operator asks of a node. These work on its catalog, whether it is running or not.

`by` is who asks, for the audit trail. By default it is whoever runs this process.
"""

import json
import time
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sqlalchemy import delete, or_, select, update
from sqlalchemy.orm import Session

from dicomnode.errors import Refusal
from dicomnode.node import audit
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.outbox import files_for
from dicomnode.node.overview import cases
from dicomnode.node.tables import (
    Amplitude,
    Case,
    Delivery,
    Fetch,
    Instance,
    Job,
    Patient,
    Trace,
    ask_for_review,
    lock_patient,
)
from dicomnode.pipelines.settings import AMPLITUDES, Settings
from dicomnode.pipelines.traces import read_trace


def release(
    catalog: Catalog,
    case_id: str,
    exclude: Sequence[str],
    include: Sequence[str],
    by: str = "",
    waiver: str | None = None,
    clear: bool = False,
    **settings: Any,
) -> None:
    """Gives a case settings, or leaves objects out or in. With none of these, accepts the risk that it is held for.

    `waiver` is the risk that was read. No other is then accepted in its place. `clear` takes back all that
    the case was given or has accepted.
    """
    given = {name: value for name, value in settings.items() if value is not None}
    Settings.checked(**given)
    with catalog.transaction() as session:
        case = _reopened(session, case_id)
        if not (given or exclude or include or clear):
            if not case.waiver:
                raise Refusal(
                    f"Case {case_id} is not held for something that can simply be accepted. `status` gives the "
                    "remedy, and `release --help` the values that can be set."
                )
            if waiver not in (None, case.waiver):
                raise Refusal(f"Case {case_id} is held for something else by now. Read its reason again.")
            given["accepted"] = [*case.overrides.get("accepted", ()), case.waiver]
        for uid in (*exclude, *include):
            named = Instance.patient_id == case.patient_id, or_(Instance.uid == uid, Instance.series == uid)
            rows = session.scalars(select(Instance).where(*named)).all()
            if not rows:
                raise Refusal(f"This patient has no object or series with the UID {uid}.")
            for row in rows:
                row.excluded = uid in exclude or (row.excluded and bool(row.header["damage"]))
        case.overrides = ({} if clear else case.overrides) | given
        if "delivered" in given:
            case.delivered_as_of = time.time()
        changes = {"given": given, "exclude": exclude, "include": include} | ({"clear": True} if clear else {})
        _record(session, "release", by, case.patient_id, case=case_id, **changes)


def set_amplitude(
    catalog: Catalog, patient_id: str, diaphragm_mm: float | None, surface_mm: float | None, by: str = ""
) -> bool:
    """For every CT of a patient's, or with neither value, for none. Returns whether the node knows the patient yet."""
    Settings.checked(diaphragm_mm=diaphragm_mm, surface_mm=surface_mm)
    patient_id = _someones(patient_id, "Give the case its amplitude with `release`.")
    with catalog.transaction() as session:
        ask_for_review(session, patient_id, time.time())
        row = session.get(Amplitude, patient_id) or Amplitude(patient_id=patient_id, revision=0)
        changed = (row.diaphragm_mm, row.surface_mm) != (diaphragm_mm, surface_mm)
        for case in session.scalars(select(Case).filter_by(patient_id=patient_id)):
            changed |= not case.overrides.keys().isdisjoint(AMPLITUDES)
            case.overrides = {name: value for name, value in case.overrides.items() if name not in AMPLITUDES}
        row.diaphragm_mm, row.surface_mm, row.revision = diaphragm_mm, surface_mm, row.revision + changed
        session.add(row)
        _record(session, "set-amplitude", by, patient_id, diaphragm_mm=diaphragm_mm, surface_mm=surface_mm)
        return session.get(Patient, patient_id) is not None


def set_trace(catalog: Catalog, patient_id: str, file: Path | None, by: str = "") -> bool:
    """As `set_amplitude`. What is kept is the trace's mean cycle, and not the file."""
    patient_id = _someones(patient_id, "Use `synthesize --trace` or `accumulate --trace` for them.")
    cycle = json.loads(json.dumps(asdict(read_trace(file, patient_id)))) if file else None
    with catalog.transaction() as session:
        ask_for_review(session, patient_id, time.time())
        if cycle != session.scalar(select(Trace.cycle).filter_by(patient_id=patient_id)):
            session.execute(delete(Trace).filter_by(patient_id=patient_id))
            session.add_all([Trace(patient_id=patient_id, cycle=cycle)] if cycle else [])
            amplitude = session.get(Amplitude, patient_id) or Amplitude(patient_id=patient_id, revision=0)
            amplitude.revision += 1
            session.add(amplitude)
        _record(session, "set-trace", by, patient_id, trace=cycle and cycle["facts"])
        return session.get(Patient, patient_id) is not None


def _someones(patient_id: str, remedy: str) -> str:
    if not (patient_id := unicodedata.normalize("NFC", patient_id.strip())):
        raise Refusal(f"Objects without a patient ID may be anyone's. {remedy}")
    return patient_id


def retry(catalog: Catalog, case_id: str, by: str = "") -> None:
    """Looks at a case again, runs its job again if that failed, and asks again for what is lacking or was refused."""
    with catalog.transaction() as session:
        case = _reopened(session, case_id)
        job = session.get(Job, case.job_id) if case.job_id else None
        if job and job.state in ("failed", "held", "skipped"):
            job.queue_again()
        of_case = Delivery.job_id.in_(select(Job.id).filter_by(case_id=case.id))
        refused = update(Delivery).where(of_case, Delivery.state.in_(("refused", "declined")))
        session.execute(refused.values(state="pending", reason=""))
        session.execute(update(Fetch).filter_by(patient_id=case.patient_id).values(tries=0, due_at=time.time()))
        _record(session, "retry", by, case.patient_id, case=case_id)


def approve(catalog: Catalog, result_id: str, by: str = "") -> None:
    """It names the result and not the case, so that a newer one cannot be approved unseen."""
    with catalog.transaction() as session:
        if (job := session.get(Job, result_id)) is None:
            raise Refusal(f"There is no result {result_id}. Give the name of the result's folder, from `status`.")
        if _newest(session, catalog, job.case_id).name != result_id:
            raise Refusal(f"Case {job.case_id} has a newer result than {result_id}. Look at that one first.")
        session.refresh(job)
        if not job.is_unapproved:
            raise Refusal(f"Result {result_id} does not wait for approval.")
        job.approved, job.reason = True, ""
        _record(session, "approve", by, job.patient_id, case=job.case_id, job=result_id)


def resend(config: Config, catalog: Catalog, case_id: str, title: str | None = None, by: str = "") -> None:
    """The node sends the whole result once more, to one of the case's destinations or to all."""
    with catalog.transaction() as session:
        job = session.get_one(Job, (result := _sendable(session, catalog, case_id)).name)
        own = config.destinations_among(job.request["destinations"])
        if not (targets := [to for to in own if title in (None, to.ae_title)]):
            raise Refusal(f"Case {case_id} has no destination{f' named {title}' if title else ''}.")
        for to in targets:
            uids = [path.stem for path in files_for(to, result)]
            session.execute(delete(Delivery).where(Delivery.destination == to.ae_title, Delivery.uid.in_(uids)))
        job.state, job.reason = "computed", ""
        _record(session, "resend", by, job.patient_id, case=case_id, job=job.id, to=[to.ae_title for to in targets])


def result_of(catalog: Catalog, case_id: str) -> Path:
    """One that may be sent."""
    with catalog.transaction() as session:
        return _sendable(session, catalog, case_id)


def _sendable(session: Session, catalog: Catalog, case_id: str) -> Path:
    result = _newest(session, catalog, case_id)
    if session.get_one(Job, result.name).is_unapproved:
        raise Refusal(f"The result of case {case_id} waits for approval. Read its report, and approve it.")
    return result


def _newest(session: Session, catalog: Catalog, case_id: str) -> Path:
    """It stays so until the transaction ends."""
    lock_patient(session, _case(session, case_id).patient_id)
    (case,) = cases(session, catalog, Case.id == case_id)
    if case["state"] == "receiving" or not case["result"] or not Path(case["result"]).exists():
        raise Refusal(f"Case {case_id} is {case['state']}, and has no result that is up to date. See `status`.")
    return Path(case["result"])


def _record(session: Session, action: str, by: str, patient_id: str | None, **details: object) -> None:
    audit.record(session, action, by or audit.operator(), patient_id, **details)


def _reopened(session: Session, case_id: str) -> Case:
    """The patient's row is locked before the case's, as in a review."""
    ask_for_review(session, _case(session, case_id).patient_id, time.time())
    session.expire_all()
    return _case(session, case_id)


def _case(session: Session, case_id: str) -> Case:
    case = session.get(Case, case_id)
    if case is None:
        raise Refusal(f"There is no case {case_id}. `dicomnode status` lists them.")
    return case
