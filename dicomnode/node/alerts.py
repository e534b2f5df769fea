"""A result's alert goes onto its case, and into a notice for the webhook."""

import json
import logging

from sqlalchemy import delete
from sqlalchemy.orm import Session

from dicomnode.node import audit
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.presence import NODE
from dicomnode.node.tables import Case, Job, Notice

# Of a result, the webhook gets these numbers alone. Even an ROI's name could name the patient.
TOLD = ("basis", "missed", "at_risk", "unjudged", "probability")

log = logging.getLogger(__name__)


def note_result(session: Session, config: Config, catalog: Catalog, job: Job) -> None:
    """Once it stands. The alert then stays on the case while the next result is awaited, and waits for no approval."""
    case = session.get_one(Case, job.case_id)
    file = catalog.result_of(job.id) / "summary.json"
    if case.result_id == job.id or not file.exists():
        return
    summary = json.loads(file.read_bytes())
    case.result_id, case.alert = job.id, summary.get("alert")
    session.execute(delete(Notice).filter_by(case_id=case.id))
    if not case.alert or not case.alert["raised"]:
        return
    log.info("Case %s has an alert", case.id, extra={"event": "alert", "case": case.id})
    audit.record(session, "alert", NODE, case.patient_id, case=case.id, job=job.id, reason=case.alert["headline"])
    if config.webhook:
        body = {name: case.alert[name] for name in TOLD} | {"fractions": summary["fractions"]}
        session.add(Notice(case_id=case.id, job_id=job.id, body=body, reason=""))
