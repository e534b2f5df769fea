"""Alerts are posted to the webhook until it takes them."""

import logging

import requests
from sqlalchemy import delete, select, update

from dicomnode.errors import Refusal
from dicomnode.node import audit, stow
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.loops import Backoff
from dicomnode.node.tables import Job, Notice

log = logging.getLogger(__name__)


class Caller:
    def __init__(self, config: Config, catalog: Catalog, page: str | None) -> None:
        self._config, self._catalog, self._page, self._pause = config, catalog, page, Backoff()

    def call(self) -> None:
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
