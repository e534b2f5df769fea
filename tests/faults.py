"""A fault run: `kill -9` at seeded random moments, while courses are sent, computed and sent back."""

import hashlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import pydicom
from sqlalchemy import select
from sqlalchemy.exc import OperationalError

from dicomnode.errors import Refusal
from dicomnode.node.tables import Instance
from tests import builders
from tests.real_data import program
from tests.servers import BUSY, DCMTK, LOOPBACK, Node, wait_for
from tests.stand_in import pacs
from tests.test_synthesis import thorax_ct

CONFIG = """
port = {node.port}
data_dir = "{node.data}"
quiet_seconds = 1
worker_timeout_seconds = 4
{cluster}
[[destinations]]
ae_title = "PACS"
host = "127.0.0.1"
port = {to.port}
[[routes]]
pipeline = "synthesize"
tags.SeriesDescription = "thorax"
settings = {{ phases = 2, model = "population" }}
[[routes]]
pipeline = "accumulate"
settings = {{ samples = 8, sampler = "laplace" }}
"""


def write_batches(folder, courses, days, thoraxes):
    """Lists of files, each sent in one go. A course's first holds its planning set and two CBCTs."""
    batches = defaultdict(list)
    for number in range(courses):
        course = builders.Course(folder / f"course_{number}")
        for day in range(days):
            course.add_cbct(day, error=(day - 1, number % 3, 0))
        builders.edit(course.folder, PatientID=f"course {number}")
        for file in sorted(course.folder.rglob("*.dcm")):
            day = re.match(r"day_(\d+)", str(file.relative_to(course.folder)))
            batches[max(int(day[1]), 1) if day else 1, number].append(file)
    for number in range(thoraxes):
        where, patient = folder / f"thorax_{number}", {"PatientID": f"thorax {number}"}
        slices = thorax_ct(where, range(-150, 131, 10), SeriesDescription="thorax", **patient)
        tumour = [("GTV", builders.prism(builders.circle(12, (-70, 10)), [-10, 0]))]
        builders.structure_set(where / "rtstruct.dcm", tumour, slices, {"GTV": "GTV"}, **patient)
        batches[number + 1, courses] = sorted(where.iterdir())
    return [batches[key] for key in sorted(batches)]


def children(pid):
    """None if it has just ended."""
    with suppress(OSError):
        return [int(n) for task in Path(f"/proc/{pid}/task").iterdir() for n in (task / "children").read_text().split()]
    return []


@dataclass
class Outcome:
    finals: dict  # for each case: the SHA-256 of each object of its last result, and the fractions that it counts
    acknowledged: int
    kills: Counter = field(default_factory=Counter)  # by victim
    during: Counter = field(default_factory=Counter)  # by what the victim was doing
    takeovers: int = 0
    workers_of: dict = field(default_factory=dict)  # for each job: who registered its fractions ahead


class Run:
    """A node, its workers if it has a database, a sender that tries until each file is acknowledged, and a PACS."""

    def __init__(self, folder, server):
        self.folder, self.server, self.node = folder, server, Node(folder)
        self.node.database = server and server.new_database()
        self.processes, self.unsent, self.acknowledged, self.ended = {}, [], [], threading.Event()
        self.contents, self.last_stored = defaultdict(set), 0.0

    def launch(self, name):
        command = [sys.executable, "-m", "dicomnode", name.split()[0], "--config", self.folder / "node.toml"]
        with self.node.log.open("a") as log:
            environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
            self.processes[name] = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def revive(self):
        """As a service manager would: a process that starts while the database recovers ends with status 2."""
        if self.server and self.server.process.poll() is not None:  # it gives up if its recovery is killed too
            self.server.start()
        for name, process in list(self.processes.items()):
            if (status := process.poll()) is not None:
                assert status == -signal.SIGKILL or self.server, self.node.logged()
                self.launch(name)

    def wait(self, condition, seconds):
        deadline = time.monotonic() + seconds
        while not (found := condition()) and time.monotonic() < deadline:
            self.revive()
            time.sleep(0.01)
        return found

    def keep_sending(self):
        """A file that was acknowledged is never sent again, so the node has no second chance at it."""
        while not self.ended.wait(0.05):
            if files := self.unsent[:]:
                command = [program("storescu"), "--verbose", "--call", "DICOMNODE", LOOPBACK, str(self.node.port)]
                pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
                with subprocess.Popen([*command, *files], env=DCMTK, **pipes) as sender:
                    for line in sender.stderr:
                        if "Sending file: " in line:
                            file = Path(line.split("Sending file: ")[1].strip())
                        elif "Received Store Response (Success)" in line:
                            self.acknowledged.append(file)
                            self.unsent.remove(file)

    def store(self, event):
        self.contents[event.request.AffectedSOPInstanceUID].add(
            hashlib.sha256(event.request.DataSet.getvalue()).digest()
        )
        self.last_stored = time.monotonic()
        time.sleep(0.03)
        return 0

    def cases(self):
        with suppress(Refusal, OperationalError):  # the database may be recovering
            return self.node.status()["cases"]

    def is_at_rest(self):
        cases = None if self.unsent else self.cases()
        time.sleep(0.2)
        return cases and all(case["state"] not in BUSY for case in cases)

    @contextmanager
    def going(self):
        with pacs("PACS", answer=self.store) as (to, _):
            cluster = f'database = "{self.node.database}"\ncompute = false' if self.server else ""
            (self.folder / "node.toml").write_text(CONFIG.format(node=self.node, to=to, cluster=cluster))
            sender = threading.Thread(target=self.keep_sending)
            try:
                self.launch("serve")
                wait_for(lambda: "is listening" in self.node.logged(), "the node to start", 120)
                for name in ("worker 1", "worker 2") if self.server else ():
                    self.launch(name)
                sender.start()
                yield
            finally:
                self.ended.set()
                for process in self.processes.values():
                    process.kill()
                    process.wait()

    def kill(self, aim, batch, rng):
        """Returns the victim, and what it was doing."""
        victim, began, before = "serve", time.monotonic(), len(self.acknowledged)
        if batch:
            self.unsent += batch
            count = rng.randrange(1, len(batch))
            self.wait(lambda: len(self.acknowledged) >= before + count, 120)
            time.sleep(rng.uniform(0, 0.02))
        elif aim == "sending" and self.wait(lambda: self.last_stored > began, 30):
            time.sleep(rng.uniform(0, 0.1))
        else:
            self.wait(lambda: False, rng.uniform(0, 12))
            victim = rng.choice([*self.processes, "computation", *(["database"] if self.server else [])])
        self.revive()
        computing = {name: children(process.pid) for name, process in self.processes.items()}
        if victim == "database" and (pids := children(self.server.process.pid)):
            pid, doing = rng.choice(pids), "serving"  # the server then ends all connections, and recovers
        elif victim == "computation" and (pids := [pid for pids in computing.values() for pid in pids]):
            pid, doing = rng.choice(pids), "computing"
        else:
            victim = victim if victim in self.processes else "serve"
            pid, doing = self.processes[victim].pid, "computing" if computing[victim] else "starting or idle"
            if victim == "serve" and time.monotonic() - self.last_stored < 0.15:
                doing = "sending"
            elif batch and self.unsent:
                doing = "receiving"
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        return victim.split()[0], doing

    def outcome(self):
        """Fails if an acknowledged object is lost, a result is not at the PACS, or a fraction is counted twice."""
        assert self.wait(self.is_at_rest, 1200), self.cases()
        cases = [case for case in self.cases() if case["state"] != "skipped"]
        assert {case["state"] for case in cases} == {"sent"}, cases
        with self.node.catalog() as catalog, catalog.transaction() as session:
            stored = [row.header_in(catalog.folder) for row in session.scalars(select(Instance))]
        paths = {header.uid: header.path for header in stored}
        assert len(stored) == len(paths) == len(self.acknowledged)
        for sent in map(pydicom.dcmread, self.acknowledged):
            assert pydicom.dcmread(paths[sent.SOPInstanceUID]) == sent
        assert {len(contents) for contents in self.contents.values()} == {1}
        for summary in (json.loads(path.read_text()) for path in self.node.data.glob("results/[!.]*/summary.json")):
            if cbcts := summary.get("cbcts"):
                assert len({cbct["date"] for cbct in cbcts}) == len(cbcts) == summary["fractions"]["imaged"]
                assert sum(cbct["fractions"] for cbct in cbcts) == summary["fractions"]["delivered"]
        finals, workers_of = {}, defaultdict(set)
        for case in cases:
            files = Path(case["result"]).glob("dicom/*/*.dcm")
            objects = {path.stem: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
            assert objects.keys() <= self.contents.keys()
            finals[case["id"]] = objects, json.loads(Path(case["result"], "summary.json").read_text()).get("fractions")
        for event in (event for event in self.node.events("started") if "series" in event):
            workers_of[event["job"]].add(event["party"])
        return Outcome(finals, len(stored), takeovers=len(self.node.events("takeover")), workers_of=workers_of)


def fault_run(folder, batches, kills, seed=0, server=None):
    """With no kills, everything is sent at once. Nobody retries or releases anything."""
    folder.mkdir()
    run, rng, waiting, log = Run(folder, server), random.Random(seed), list(batches), []
    with run.going():
        for number in range(kills):
            is_due = waiting and len(batches) - len(waiting) <= number * len(batches) / kills
            log.append(run.kill(rng.choice(["sending", "any", "any"]), waiting.pop(0) if is_due else None, rng))
        run.unsent += [file for batch in waiting for file in batch]
        outcome = run.outcome()
    outcome.kills, outcome.during = (Counter(entry[column] for entry in log) for column in (0, 1))
    return outcome
