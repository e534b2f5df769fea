"""What an operator asks of a node. These work on its catalog, whether it is running or not."""

import time
from typing import Any

from sqlalchemy import func, or_, select, update
from sqlalchemy.orm import Session

from dicomnode.errors import Refusal
from dicomnode.node.catalog import Amplitude, Case, Catalog, Delivery, Instance, Job, Patient, ask_for_review, migrate
from dicomnode.pipelines.settings import AMPLITUDES, Settings

RECEIVING = "Objects have arrived, and are looked at once the patient has been quiet."


def status(catalog: Catalog) -> dict[str, Any]:
    with catalog.transaction() as session:
        rows = session.execute(
            select(Patient, Case, Job)
            .select_from(Patient)
            .outerjoin(Case)
            .outerjoin(Job, Job.id == Case.job_id)
            .order_by(Patient.last_arrival, Case.pipeline, Case.subject)
        )
        cases = [
            _describe(session, catalog, patient, case, job)
            for patient, case, job in rows.all()
            if case or patient.changes != patient.reviewed
        ]
        return {"cases": cases, "instances": session.scalar(select(func.count(Instance.id)))}


def _describe(
    session: Session, catalog: Catalog, patient: Patient, case: Case | None, job: Job | None
) -> dict[str, Any]:
    finished = job is not None and job.state in ("computed", "published")
    if case is None or patient.changes != patient.reviewed:
        state, reason = "receiving", RECEIVING
    elif job is None:
        state, reason = case.state, case.reason
    elif job.state == "computed":
        state, reason = "kept", "The result is kept until a destination is set."
    else:
        state, reason = _sending(session, job) if finished else (job.state, job.reason)
    return {
        "id": case.id if case else "",
        "patient_id": patient.id,
        "pipeline": case.pipeline if case else "",
        "subject": case.subject if case else "",
        "state": state,
        "reason": reason,
        "result": str(catalog.result_of(job.id)) if job and finished else None,
    }


def _sending(session: Session, job: Job) -> tuple[str, str]:
    columns = Delivery.state, Delivery.destination, Delivery.reason
    of_case = select(*columns, func.count()).join(Job).where(Job.case_id == job.case_id, Delivery.state != "sent")
    unsent = session.execute(of_case.group_by(*columns)).all()
    reason = " ".join(f"{n} {state} for {to}{f': {why}' if why else ''}." for state, to, why, n in unsent)
    states = {row.state for row in unsent} - {"declined"}
    return "sending" if "pending" in states else "refused" if states else "sent", reason


def release(catalog: Catalog, case_id: str, exclude: list[str], include: list[str], **settings: Any) -> None:
    """Gives a case settings, or leaves objects out or in. With none of these, accepts the risk that it is held for."""
    given = {name: value for name, value in settings.items() if value is not None}
    Settings.checked(**given)
    with catalog.transaction() as session:
        case = _case(session, case_id)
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
        ask_for_review(session, case.patient_id, time.time())


def set_amplitude(catalog: Catalog, patient_id: str, diaphragm_mm: float | None, surface_mm: float | None) -> bool:
    """For every CT of a patient's, or with neither value, for none. Returns whether the node knows the patient yet."""
    Settings.checked(diaphragm_mm=diaphragm_mm, surface_mm=surface_mm)
    if not (patient_id := patient_id.strip()):
        raise Refusal("Objects without a patient ID may be anyone's. Give the case its amplitude with `release`.")
    migrate(catalog.engine)  # the node may not have been started since an upgrade
    with catalog.transaction() as session:
        row = session.get(Amplitude, patient_id) or Amplitude(patient_id=patient_id, revision=0)
        changed = (row.diaphragm_mm, row.surface_mm) != (diaphragm_mm, surface_mm)
        for case in session.scalars(select(Case).filter_by(patient_id=patient_id)):
            changed |= not case.overrides.keys().isdisjoint(AMPLITUDES)
            case.overrides = {name: value for name, value in case.overrides.items() if name not in AMPLITUDES}
        row.diaphragm_mm, row.surface_mm, row.revision = diaphragm_mm, surface_mm, row.revision + changed
        session.add(row)
        ask_for_review(session, patient_id, time.time())
        return session.get(Patient, patient_id) is not None


def retry(catalog: Catalog, case_id: str) -> None:
    """Looks at a case again, runs its job again if that failed, and offers refused objects again."""
    with catalog.transaction() as session:
        case = _case(session, case_id)
        job = session.get(Job, case.job_id) if case.job_id else None
        if job and job.state in ("failed", "held", "skipped"):
            job.queue_again()
        of_case = Delivery.job_id.in_(select(Job.id).filter_by(case_id=case.id))
        refused = update(Delivery).where(of_case, Delivery.state.in_(("refused", "declined")))
        session.execute(refused.values(state="pending"))
        ask_for_review(session, case.patient_id, time.time())


def _case(session: Session, case_id: str) -> Case:
    case = session.get(Case, case_id)
    if case is None:
        raise Refusal(f"There is no case {case_id}. `dicomnode status` lists them.")
    return case
