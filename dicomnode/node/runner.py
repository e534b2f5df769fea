"""Takes a job from queued to its end, through a child process that computes."""

import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TypeVar

from sqlalchemy import select, update
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from dicomnode import __version__
from dicomnode.node import audit, progress
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.logs import cause_of
from dicomnode.node.tables import UNFINISHED, Case, Instance, Job, lock_patient
from dicomnode.pipelines.devices import FELL_BACK
from dicomnode.pipelines.goals import Goal

MOST_CRASHES = 3
NO_ROOM = "It waits for room on the disk."

T = TypeVar("T")
log = logging.getLogger(__name__)


class Interrupted(BaseException):
    """We are stopping. DBOS records only an Exception, so the workflow stays pending and is resumed."""


class Runner:
    def __init__(self, config: Config, catalog: Catalog, name: str, gpu: str | None, stopping: threading.Event) -> None:
        self._config, self._catalog, self._name, self._stopping = config, catalog, name, stopping
        self._environment = os.environ | ({} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu})

    def run(self, job_id: str, series: str = "") -> None:
        """With `series`, only that CBCT is registered. If that fails, the job meets the same fault and tells it."""
        self._await_folder()
        while self._catalog.free_gb < self._config.min_free_gb / 2:  # the other half is for what was acknowledged
            self._commit(lambda session: set_state(session, self._name, job_id, "queued", NO_ROOM))
            self._pause(1)
        if (task := self._commit(lambda session: self._begin(session, job_id, series))) is None:
            return
        if series:
            self._compute(job_id, task)
            return
        outcome = self._attempts(job_id, task)
        self._await_folder()
        progress.file_of(self._catalog.folder, job_id).unlink(missing_ok=True)
        self._commit(lambda session: set_state(session, self._name, job_id, **outcome))

    def _attempts(self, job_id: str, task: dict[str, Any]) -> dict[str, str]:
        result, status = self._catalog.result_of(job_id), 0
        for _ in range(MOST_CRASHES):
            if result.exists():
                break
            status, verdict = self._compute(job_id, task)
            if verdict:
                return verdict
        if result.exists():
            return {"state": "computed"}
        cause = "was killed, perhaps for lack of memory" if status < 0 else "crashed"
        reason = f"The computation {cause}, {MOST_CRASHES} times. See {self._catalog.log_of(job_id)}; then `retry`."
        return {"state": "failed", "reason": reason}

    def _begin(self, session: Session, job_id: str, series: str) -> dict[str, Any] | None:
        if (job := session.get(Job, job_id)) is None:
            return None
        lock_patient(session, job.patient_id)  # or a review might return the case to this job unseen
        session.refresh(job)
        case, folder = session.scalar(select(Case).filter_by(job_id=job_id)), self._catalog.folder
        if case is None:
            set_state(session, self._name, job_id, "superseded")
            return None
        if job.state not in UNFINISHED:
            return None
        set_state(session, self._name, job_id, "running")
        request = job.request
        rows = {row.id: row for row in session.scalars(select(Instance).filter_by(patient_id=case.patient_id))}
        about = {"job": job_id, "version": __version__, "pipeline": case.pipeline, "parameters": request["settings"]}
        about |= {"goals": [Goal.from_json(goal).text for goal in request["goals"]]} if "goals" in request else {}
        about |= {"series": series} if series else {"inputs": request.get("inputs")}
        audit.record(session, "started", self._name, case.patient_id, **about)
        return {
            "request": request,
            "series": series,
            "headers": [asdict(rows[number].header_in(folder)) for number in request["instances"]],
            "result": str(self._catalog.result_of(job_id)),
            "fractions": str(folder / "fractions"),
            "progress": str(progress.file_of(folder, job_id)),
        }

    def _compute(self, job_id: str, task: dict[str, Any]) -> tuple[int, dict[str, str] | None]:
        """The child's exit status, and the job's state if that is settled without a result."""
        # A traceback can quote a patient's data, so it goes to the data folder and not to the node's log.
        errors, hours = self._catalog.log_of(job_id), self._config.job_timeout_hours
        errors.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryFile(dir=errors.parent) as given, errors.open("ab") as stream:
            given.write(json.dumps(task).encode())
            given.seek(0)
            command = [sys.executable, "-P", "-m", "dicomnode.node.child", str(given.fileno())]
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stream}
            deadline = time.monotonic() + 3600 * hours
            with subprocess.Popen(
                command, **pipes, pass_fds=[given.fileno()], env=self._environment, start_new_session=True
            ) as child:
                try:
                    while child.poll() is None and time.monotonic() < deadline:
                        self._pause(0.1)
                    self._pause(0)  # a service manager signals the child with us
                    timed_out = child.poll() is None
                finally:
                    child.kill()
                assert child.stdout is not None
                status, output = child.wait(), child.stdout.read()
        if FELL_BACK.encode() in output:
            log.warning("Job %s: %s", job_id, FELL_BACK, extra={"event": "fallback", "job": job_id})
        if timed_out:
            reason = f"The computation was stopped after {hours:g} h. Raise job_timeout_hours; then `retry`."
            return status, {"state": "failed", "reason": reason}
        return status, json.loads(output.splitlines()[-1]) if status == 2 and output.endswith(b"}\n") else None

    def _commit(self, change: Callable[[Session], T]) -> T:
        """A database that is away is no fault of the job's."""
        while True:
            try:
                with self._catalog.transaction() as session:
                    return change(session)
            except OperationalError as error:
                log.warning("Trying again in 2 s after %s", cause_of(error), extra={"event": "error"})
                self._pause(2)

    def _await_folder(self) -> None:
        """A worker that has lost the shared folder is dismissed at its next sign of life, and must fail no job."""
        while not self._catalog.is_mounted:
            self._pause(1)

    def _pause(self, seconds: float) -> None:
        if self._stopping.wait(seconds):
            raise Interrupted


def set_state(session: Session, by: str, job_id: str, state: str, reason: str = "", waiver: str = "") -> None:
    """Of a job that is unfinished."""
    this = Job.id == job_id, Job.state.in_(UNFINISHED), (Job.state != state) | (Job.reason != reason)
    job = session.execute(update(Job).where(*this).values(state=state, reason=reason).returning(Job.patient_id)).first()
    if job is None:
        return
    level = logging.ERROR if state == "failed" else logging.INFO
    log.log(level, "Job %s is %s", job_id, state, extra={"event": "job", "job": job_id, "state": state})
    if waiver:
        session.execute(update(Case).filter_by(job_id=job_id).values(waiver=waiver))
    if state not in UNFINISHED:
        audit.record(session, state, by, job.patient_id, job=job_id, reason=reason)
