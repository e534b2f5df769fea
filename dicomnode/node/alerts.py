"""A result's alert goes onto its case, and to the webhook until that takes it."""

import json
import logging
from contextlib import suppress

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from dicomnode.node import audit
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.loops import Backoff
from dicomnode.node.presence import NODE
from dicomnode.node.tables import Case, Job, Notice

# Of a result, the webhook gets these numbers alone. Even an ROI's name could name the patient.
TOLD = ("basis", "missed", "at_risk", "unjudged", "probability")

log = logging.getLogger(__name__)


def note_result(session: Session, config: Config, catalog: Catalog, job: Job) -> None:
    """Once it stands. The alert then stays on the case while the next result is awaited, and waits for no approval."""
    case = session.get_one(Case, job.case_id)
    if case.result_id == job.id:
        return
    summary = {}
    with suppress(FileNotFoundError):
        summary = json.loads((catalog.result_of(job.id) / "summary.json").read_bytes())
    case.result_id, case.alert = job.id, summary.get("alert")
    session.execute(delete(Notice).filter_by(case_id=case.id))
    if not case.alert or not case.alert["raised"]:
        return
    log.warning("Case %s has an alert", case.id, extra={"event": "alert", "case": case.id})
    audit.record(session, "alert", NODE, case.patient_id, case=case.id, job=job.id, reason=case.alert["headline"])
    if config.webhook:
        body = {name: case.alert[name] for name in TOLD} | {"fractions": summary["fractions"]}
        session.add(Notice(case_id=case.id, job_id=job.id, body=body, reason=""))


class Herald:
    def __init__(self, config: Config, catalog: Catalog, page: str | None) -> None:
        self._config, self._catalog, self._page, self._pause = config, catalog, page, Backoff()

    def announce(self) -> None:
        if not self._pause.is_over:
            return
        with self._catalog.transaction() as session:
            notices = session.scalars(select(Notice)).all()
        for notice in notices:
            problem = self._post(notice)
            with self._catalog.transaction() as session:
                this = {"case_id": notice.case_id, "job_id": notice.job_id}
                if problem:
                    session.execute(update(Notice).filter_by(**this).values(reason=problem))
                else:
                    session.execute(delete(Notice).filter_by(**this))
                    patient_id = session.scalar(select(Job.patient_id).filter_by(id=notice.job_id))
                    audit.record(session, "notified", "webhook", patient_id, case=notice.case_id, job=notice.job_id)
            if problem:
                log.warning("Cannot call the webhook: %s", problem, extra={"event": "webhook_failed"})
                self._pause.lengthen()
                return
            self._pause.reset()

    def _post(self, notice: Notice) -> str:
        """Why it failed, or nothing. The address may hold a secret, so no message quotes it."""
        import requests

        from dicomnode.errors import Refusal
        from dicomnode.node import stow

        hook, url = self._config.webhook, self._page and f"{self._page}/cases/{notice.case_id}"
        assert hook
        text = f"{self._config.ae_title}: review the plan of case {notice.case_id}. {url or ''}".strip()
        about = {"event": "alert", "node": self._config.ae_title, "case": notice.case_id, "result": notice.job_id}
        try:
            with stow.direct_session() as session:
                headers = {"Authorization": login} if (login := stow.authorization(hook.authorization_file)) else {}
                body = about | notice.body | {"url": url, "text": text}
                options = {"timeout": 10, "allow_redirects": False, "stream": True}
                status = session.post(str(hook.url), json=body, headers=headers, **options).status_code  # type: ignore[arg-type]
        except Refusal as refusal:
            return str(refusal).rstrip(".")
        except requests.TooManyRedirects:
            return "it redirects elsewhere"
        except requests.exceptions.SSLError:
            return "its certificate is not trusted"
        except requests.RequestException:
            return "it does not answer"
        return "" if 200 <= status < 300 else f"it answers HTTP {status}"
