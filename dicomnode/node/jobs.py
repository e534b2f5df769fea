"""The job queue. All that we use of DBOS is in this module."""

import hashlib
import logging
import threading
import time
from collections.abc import Collection

from dbos import DBOS, DBOSPortableJSONSerializer, SetWorkflowID
from sqlalchemy import URL, select, update

from dicomnode.node import audit
from dicomnode.node.catalog import Catalog
from dicomnode.node.runner import Runner, set_state
from dicomnode.node.tables import UNFINISHED, Event, Job

QUEUE = "compute"
APPLICATION_VERSION = "1"  # DBOS resumes only workflows of the same one, so it may never change
# A job may be what ends its node or worker, or they may be ended for another cause. So one that is cut off too often
# stands back until nothing has been restarted for a while, and fails only once that has happened several times.
MOST_RECOVERIES, CALM_SECONDS, MOST_SPELLS = 5, 60, 3
ACTIVE, CUT_OFF = ["ENQUEUED", "PENDING"], "MAX_RECOVERY_ATTEMPTS_EXCEEDED"
STANDING_BACK = f"It was cut off again and again. It goes on once no node or worker has started for {CALM_SECONDS} s."

log = logging.getLogger(__name__)


class Jobs:
    """A process without a runner takes no work."""

    def __init__(self, catalog: Catalog, executor: str, runner: Runner | None) -> None:
        self._catalog, self._executor, self._runner = catalog, executor, runner
        self._idle = threading.Lock()

        @DBOS.step(name="compute")
        def step(job_id: str, series: str) -> None:
            assert runner is not None
            with self._idle:
                runner.run(job_id, series)

        @DBOS.workflow(name="job", max_recovery_attempts=MOST_RECOVERIES)
        def workflow(job_id: str, series: str = "") -> None:
            step(job_id, series)

        self._workflow = workflow

    def start(self) -> None:
        logging.getLogger("dbos").handlers = [logging.NullHandler()]  # or it adds its own, and bypasses our log
        beside = str(URL.create("sqlite", database=str(self._catalog.folder / "jobs.sqlite")))
        DBOS(
            config={
                "name": "dicomnode",
                "system_database_url": self._catalog.database or beside,
                "sys_db_pool_size": 4,
                "application_version": APPLICATION_VERSION,
                "executor_id": self._executor,
                "serializer": DBOSPortableJSONSerializer(),
                "log_level": "WARNING",
            }
        )
        DBOS.listen_queues([QUEUE] if self._runner else [])
        DBOS.launch()
        DBOS.register_queue(QUEUE, worker_concurrency=1, polling_interval_sec=0.5)

    def stop(self) -> None:
        """After the runner has been told to."""
        with self._idle:
            DBOS.destroy(destroy_registry=True)

    def reconcile(self, living: Collection[str] | None) -> None:
        """Gives DBOS each unfinished job that it lacks, and takes back those of executors that are not `living`."""
        with self._catalog.transaction() as session:
            unfinished = session.execute(select(Job.id, Job.round).where(Job.state.in_(UNFINISHED))).all()
        if not unfinished:
            return
        active = DBOS.list_workflows(status=ACTIVE, load_input=False, load_output=False)
        names = {workflow.workflow_id.partition("/")[0] for workflow in active}
        for job_id, turn in unfinished:
            if f"{job_id}-{turn}" not in names:
                self._advance(job_id, turn)
        busy = {workflow.executor_id for workflow in active if workflow.status == "PENDING" and workflow.executor_id}
        for executor in () if living is None else busy.difference(living):
            if taken := DBOS.recover_workflows([executor]):
                log.warning("%s is gone, and its work is queued again", executor, extra={"event": "takeover"})
                with self._catalog.transaction() as session:
                    audit.record(session, "takeover", executor, tasks=[handle.workflow_id for handle in taken])

    def _advance(self, job_id: str, turn: int) -> None:
        """First its registrations, side by side, and then the job itself."""
        with self._catalog.transaction() as session:
            name, cbcts = f"{job_id}-{turn}", session.get_one(Job, job_id).request.get("spread", ())
        ahead = {f"{name}/{hashlib.sha256(series.encode()).hexdigest()[:12]}": series for series in cbcts}
        found = DBOS.list_workflows(workflow_ids=[name, *ahead], load_input=False, load_output=False)
        known = {workflow.workflow_id: workflow.status for workflow in found}
        if name not in known:
            for new, series in {k: v for k, v in ahead.items() if k not in known}.items() or [(name, "")]:
                with SetWorkflowID(new):
                    DBOS.enqueue_workflow(QUEUE, self._workflow, job_id, series)
        elif known[name] not in ACTIVE:
            self._settle(job_id, turn, known[name])

    def _settle(self, job_id: str, turn: int, status: str) -> None:
        """Its workflow has ended, and the job has not. After SUCCESS, it was deleted or restored in between."""
        spells = [f"{job_id}-{turn - back}" for back in range(MOST_SPELLS)]
        cut_off = len(DBOS.list_workflows(workflow_ids=spells, status=CUT_OFF, load_input=False, load_output=False))
        this = Job.id == job_id, Job.round == turn, Job.state.in_(UNFINISHED)
        launched = select(Event.id).where(Event.at > time.time() - CALM_SECONDS, Event.action == "launched")
        with self._catalog.transaction() as session:
            if session.scalar(select(Job.id).where(*this)) is None:
                return
            if status not in ("SUCCESS", CUT_OFF) or cut_off == MOST_SPELLS:
                cause = "Its node or worker kept ending while it ran" if status == CUT_OFF else "It met an error"
                set_state(session, self._executor, job_id, "failed", f"{cause}. `retry` runs it again.")
            elif status == CUT_OFF and session.scalar(launched.limit(1)):
                set_state(session, self._executor, job_id, "queued", STANDING_BACK)
            else:
                session.execute(update(Job).where(*this).values(state="queued", reason="", round=turn + 1))
