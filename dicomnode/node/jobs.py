"""The job queue. All that we use of DBOS is in this module."""

import json
import logging
import subprocess
import sys
import threading

from dbos import DBOS, DBOSPortableJSONSerializer, SetWorkflowID
from sqlalchemy import URL, select, update

from dicomnode.node.catalog import Case, Catalog, Job

QUEUE = "compute"
# DBOS resumes only workflows of the same application version and executor, so neither may ever change.
APPLICATION_VERSION, EXECUTOR = "1", "node"
MOST_CRASHES = 3  # of the computation
MOST_RECOVERIES = 5  # restarts of the node during one job
UNFINISHED = ("queued", "running")

log = logging.getLogger(__name__)


class Interrupted(BaseException):
    """The node is stopping. DBOS records only an Exception, so the workflow stays pending and is resumed."""


class Jobs:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._stopping = catalog, threading.Event()
        self._idle = threading.Lock()

        @DBOS.step(name="compute")
        def step(job_id: str) -> None:
            with self._idle:
                self._run(job_id)

        @DBOS.workflow(name="job", max_recovery_attempts=MOST_RECOVERIES)
        def workflow(job_id: str) -> None:
            step(job_id)

        self._workflow = workflow

    def start(self) -> None:
        DBOS(
            config={
                "name": "dicomnode",
                "system_database_url": str(URL.create("sqlite", database=str(self._catalog.folder / "jobs.sqlite"))),
                "application_version": APPLICATION_VERSION,
                "executor_id": EXECUTOR,
                "serializer": DBOSPortableJSONSerializer(),
                "log_level": "WARNING",
            }
        )
        DBOS.launch()
        DBOS.register_queue(QUEUE, worker_concurrency=1, polling_interval_sec=0.5)

    def stop(self) -> None:
        self._stopping.set()
        with self._idle:
            DBOS.destroy(destroy_registry=True)

    def reconcile(self) -> None:
        """Gives DBOS each unfinished job that it lacks, and fails those that it has given up."""
        with self._catalog.transaction() as session:
            unfinished = session.scalars(select(Job).where(Job.state.in_(UNFINISHED))).all()
        for job in unfinished:
            name = f"{job.id}-{job.round}"
            status = DBOS.get_workflow_status(name)
            if status is None:
                with SetWorkflowID(name):
                    DBOS.enqueue_workflow(QUEUE, self._workflow, job.id)
            elif status.status not in ("ENQUEUED", "PENDING", "SUCCESS"):
                self._set(job.id, "failed", f"The job queue gave it up ({status.status}). `retry` runs it again.")

    def _run(self, job_id: str) -> None:
        with self._catalog.transaction() as session:
            current = session.scalar(select(Case.id).filter_by(job_id=job_id))
        if current is None:
            return self._set(job_id, "superseded")
        self._set(job_id, "running")
        for _ in range(MOST_CRASHES):
            if self._catalog.result_of(job_id).exists():
                break
            status, output = self._compute(job_id)
            if status == 2:
                return self._set(job_id, **json.loads(output.splitlines()[-1]))
        if self._catalog.result_of(job_id).exists():
            return self._set(job_id, "computed")
        cause = "was killed, perhaps for lack of memory" if status < 0 else "crashed"
        where = self._catalog.folder / "logs" / f"{job_id}.log"
        return self._set(job_id, "failed", f"The computation {cause}, {MOST_CRASHES} times. See {where}; then `retry`.")

    def _compute(self, job_id: str) -> tuple[int, bytes]:
        # A traceback can quote a patient's data, so it goes to the data folder and not to the node's log.
        errors = self._catalog.folder / "logs" / f"{job_id}.log"
        errors.parent.mkdir(exist_ok=True)
        command = [sys.executable, "-P", "-m", "dicomnode.node.compute", str(self._catalog.folder), job_id]
        pipe = subprocess.PIPE
        with (
            errors.open("ab") as stream,
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=stream, start_new_session=True) as child,
        ):
            while child.poll() is None and not self._stopping.wait(0.2):
                pass
            if self._stopping.is_set():
                child.kill()
                raise Interrupted
            assert child.stdout is not None
            return child.wait(), child.stdout.read()

    def _set(self, job_id: str, state: str, reason: str = "", waiver: str = "") -> None:
        log.info("Job %s is %s", job_id, state)
        with self._catalog.transaction() as session:
            unfinished = update(Job).where(Job.id == job_id, Job.state.in_(UNFINISHED))
            session.execute(unfinished.values(state=state, reason=reason))
            if waiver:
                session.execute(update(Case).filter_by(job_id=job_id).values(waiver=waiver))
