"""The state of a node's cases, from its catalog."""

from collections import defaultdict
from typing import Any

from sqlalchemy import ColumnElement, Row, func, select
from sqlalchemy.orm import Session

from dicomnode.node import progress
from dicomnode.node.catalog import Catalog
from dicomnode.node.tables import UNAPPROVED, UNSENT, Case, Delivery, Fetch, Instance, Job, Patient

STATES = (
    *("receiving", "fetching", "waiting", "held", "skipped", "queued", "running"),
    *("failed", "unapproved", "kept", "sending", "refused", "sent"),
)
RECEIVING = "Objects or settings have arrived, and are looked at once the patient has been quiet."
FETCHING = "What it references and lacks is being asked of the sources."


def status(catalog: Catalog) -> dict[str, Any]:
    with catalog.transaction() as session:
        return {
            "cases": cases(session, catalog),
            "instances": session.scalar(select(func.count()).select_from(Instance)),
        }


def cases(session: Session, catalog: Catalog, *only: ColumnElement[bool]) -> list[dict[str, Any]]:
    unreviewed = Patient.changes != Patient.reviewed
    of_case: tuple[Any, ...] = Case.id, Case.pipeline, Case.subject, Case.state, Case.reason, Case.job_id
    of_case += Case.waiver, Case.result_id, Case.alert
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
        .where(unreviewed | Case.id.is_not(None), *only)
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
        about |= {"subject": row.subject or "", "state": state, "reason": reason, "result": result}
        is_current = row.result_id == row.job_id and not row.unreviewed
        about |= {
            "progress": progress.read(progress.file_of(catalog.folder, row.job_id)) if state == "running" else None,
            "waiver": row.waiver if state in ("held", "waiting") and row.waiver else None,
            "latest_result": row.result_id and {"id": row.result_id, "current": is_current, "alert": row.alert},
        }
        found.append(about)
    return found


def _state(row: Row[*tuple[Any, ...]], remarks: list[list[Any]]) -> tuple[str, str]:
    if row.unreviewed:
        return "receiving", RECEIVING
    if row.state in ("held", "waiting") and row.tries is not None:
        return (row.state, f"{row.reason} {row.outcome}") if row.tries else ("fetching", FETCHING)
    if row.job_state is None:
        return row.state, row.reason
    if row.job_state == "computed":
        return "unapproved" if row.job_reason == UNAPPROVED else "kept" if row.job_reason else "sending", row.job_reason
    if row.job_state != "published":
        return row.job_state, row.job_reason
    words = {"warned": "stored with a warning"}
    told = (f"{n} {words.get(state, state)} for {to}{f': {why}' if why else ''}." for state, to, why, n in remarks)
    reason = " ".join([row.job_reason, *told]).strip()
    states = {state for state, *_ in remarks}
    return "sending" if "pending" in states else "refused" if "refused" in states else "sent", reason
