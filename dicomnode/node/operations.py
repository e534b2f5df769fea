"""What an operator asks of a node. These work on its catalog, whether it is running or not."""

import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from sqlalchemy import Row, func, or_, select, update
from sqlalchemy.orm import Session

from dicomnode.errors import Refusal
from dicomnode.node import audit
from dicomnode.node.catalog import Catalog
from dicomnode.node.tables import UNSENT, Amplitude, Case, Delivery, Fetch, Instance, Job, Patient, ask_for_review
from dicomnode.pipelines.settings import AMPLITUDES, Settings

STATES = (
    *("receiving", "fetching", "waiting", "held", "skipped", "queued", "running"),
    *("failed", "kept", "sending", "refused", "sent"),
)
RECEIVING = "Objects have arrived, and are looked at once the patient has been quiet."
FETCHING = "What it references and lacks is being asked of the sources."


def status(catalog: Catalog) -> dict[str, Any]:
    with catalog.transaction() as session:
        return {
            "cases": cases(session, catalog),
            "instances": session.scalar(select(func.count()).select_from(Instance)),
        }


def cases(session: Session, catalog: Catalog) -> list[dict[str, Any]]:
    unreviewed = Patient.changes != Patient.reviewed
    of_case = Case.id, Case.pipeline, Case.subject, Case.state, Case.reason, Case.job_id
    of_job = Job.state.label("job_state"), Job.reason.label("job_reason")
    rows = session.execute(
        select(
            Patient.id.label("patient_id"),
            unreviewed.label("unreviewed"),
            *of_case,
            *of_job,
            Fetch.tries,
            Fetch.outcome,
        )
        .select_from(Patient)
        .outerjoin(Case)
        .outerjoin(Job, Job.id == Case.job_id)
        .outerjoin(Fetch, Fetch.patient_id == Patient.id)
        .where(unreviewed | Case.id.is_not(None))
        .order_by(Patient.last_arrival, Case.pipeline, Case.subject)
    ).all()
    # After the jobs, so that one that is published meanwhile cannot pass for sent.
    columns, remarks = (Job.case_id, Delivery.state, Delivery.destination, Delivery.reason), defaultdict(list)
    unusual = select(*columns, func.count()).join(Job).where(Delivery.state.in_((*UNSENT, "warned")))
    for case_id, *remark in session.execute(unusual.group_by(*columns).order_by(*columns)):
        remarks[case_id].append(remark)
    found = []
    for row in rows:
        state, reason = _state(row, remarks[row.id])
        result = str(catalog.result_of(row.job_id)) if row.job_state in ("computed", "published") else None
        about = {"id": row.id or "", "patient_id": row.patient_id, "pipeline": row.pipeline or ""}
        found.append(about | {"subject": row.subject or "", "state": state, "reason": reason, "result": result})
    return found


def _state(row: Row[*tuple[Any, ...]], remarks: list[list[Any]]) -> tuple[str, str]:
    if row.unreviewed:
        return "receiving", RECEIVING
    if row.state in ("held", "waiting") and row.tries is not None:
        return (row.state, f"{row.reason} {row.outcome}") if row.tries else ("fetching", FETCHING)
    if row.job_state is None:
        return row.state, row.reason
    if row.job_state == "computed":
        return "kept" if row.job_reason else "sending", row.job_reason
    if row.job_state != "published":
        return row.job_state, row.job_reason
    words = {"warned": "stored with a warning"}
    told = (f"{n} {words.get(state, state)} for {to}{f': {why}' if why else ''}." for state, to, why, n in remarks)
    reason = " ".join([row.job_reason, *told]).strip()
    states = {state for state, *_ in remarks}
    return "sending" if "pending" in states else "refused" if "refused" in states else "sent", reason


def release(catalog: Catalog, case_id: str, exclude: list[str], include: list[str], **settings: Any) -> None:
    """Gives a case settings, or leaves objects out or in. With none of these, accepts the risk that it is held for."""
    given = {name: value for name, value in settings.items() if value is not None}
    Settings.checked(**given)
    with catalog.transaction() as session:
        case = _reopened(session, case_id)
        if not given and not exclude and not include:
            if not case.waiver:
                raise Refusal(
                    f"Case {case_id} is not held for something that can simply be accepted. `status` gives the "
                    "remedy, and `release --help` the values that can be set."
                )
            given["accepted"] = [*case.overrides.get("accepted", ()), case.waiver]
        for uid in (*exclude, *include):
            named = Instance.patient_id == case.patient_id, or_(Instance.uid == uid, Instance.series == uid)
            rows = session.scalars(select(Instance).where(*named)).all()
            if not rows:
                raise Refusal(f"This patient has no object or series with the UID {uid}.")
            for row in rows:
                row.excluded = uid in exclude or (row.excluded and bool(row.header["damage"]))
        case.overrides = case.overrides | given
        if "delivered" in given:
            case.delivered_as_of = time.time()
        audit.record(
            session,
            "release",
            audit.operator(),
            case.patient_id,
            case=case_id,
            given=given,
            exclude=exclude,
            include=include,
        )


def set_amplitude(catalog: Catalog, patient_id: str, diaphragm_mm: float | None, surface_mm: float | None) -> bool:
    """For every CT of a patient's, or with neither value, for none. Returns whether the node knows the patient yet."""
    Settings.checked(diaphragm_mm=diaphragm_mm, surface_mm=surface_mm)
    if not (patient_id := patient_id.strip()):
        raise Refusal("Objects without a patient ID may be anyone's. Give the case its amplitude with `release`.")
    with catalog.transaction() as session:
        ask_for_review(session, patient_id, time.time())
        row = session.get(Amplitude, patient_id) or Amplitude(patient_id=patient_id, revision=0)
        changed = (row.diaphragm_mm, row.surface_mm) != (diaphragm_mm, surface_mm)
        for case in session.scalars(select(Case).filter_by(patient_id=patient_id)):
            changed |= not case.overrides.keys().isdisjoint(AMPLITUDES)
            case.overrides = {name: value for name, value in case.overrides.items() if name not in AMPLITUDES}
        row.diaphragm_mm, row.surface_mm, row.revision = diaphragm_mm, surface_mm, row.revision + changed
        session.add(row)
        audit.record(
            session, "set-amplitude", audit.operator(), patient_id, diaphragm_mm=diaphragm_mm, surface_mm=surface_mm
        )
        return session.get(Patient, patient_id) is not None


def retry(catalog: Catalog, case_id: str) -> None:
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
        audit.record(session, "retry", audit.operator(), case.patient_id, case=case_id)


def result_of(catalog: Catalog, case_id: str) -> Path:
    """Only while it is the case's newest."""
    with catalog.transaction() as session:
        _case(session, case_id)
        (case,) = (each for each in cases(session, catalog) if each["id"] == case_id)
    if case["state"] == "receiving" or not case["result"] or not Path(case["result"]).exists():
        raise Refusal(f"Case {case_id} is {case['state']}, and has no result that is up to date. See `status`.")
    return Path(case["result"])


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
