"""Many senders at once while a job computes, beside Orthanc; and a large catalog beside a small one."""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid
from pynetdicom import AE
from sqlalchemy import insert, select

from dicomnode.dicom.header import header_of
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.network import PREPARED
from dicomnode.node.overview import status
from dicomnode.node.tables import Case, Delivery, Event, Instance, Job, Patient
from dicomnode.pipelines.phantom_course import write_course
from tests import builders
from tests.faults import children
from tests.postgresql import Server, postgresql
from tests.real_data import program
from tests.servers import DCMTK, LOOPBACK, Node, free_port, orthanc, wait_for

SENDERS, EACH = 20, 500
# Only for the phantom, and with work enough to outlast the senders.
ROUTES = """routes = [
    { pipeline = "accumulate", settings.samples = 1024 },
    { pipeline = "synthesize", tags.PatientID = "PHANTOM", settings.phases = 50 },
]"""
PER_PATIENT = 1000  # objects in, and as many out


def write_series(folder: Path) -> list[list[Path]]:
    """One patient's CT for each sender, in slices of 512 x 512."""
    noise = np.random.default_rng(0).normal(0, 200, (512, 512))
    (image,) = builders.ct(folder / "model", lambda *_: noise, [0], size=(512, 512), spacing=(1, 1))
    for sender in range(SENDERS):
        (folder / str(sender)).mkdir()
        image.update({"PatientID": f"load {sender}", "SeriesInstanceUID": uid.generate_uid()})
        for number in range(EACH):
            image.update({"SOPInstanceUID": uid.generate_uid(), "ImagePositionPatient": [0, 0, number]})
            image.save_as(folder / f"{sender}/{number:03}.dcm", enforce_file_format=True)
    return [sorted((folder / str(sender)).iterdir()) for sender in range(SENDERS)]


def flood(series: list[list[Path]], port: int, called: str, probe: Callable[[], None]) -> tuple[float, list[float]]:
    """The time for all senders, and that of each C-ECHO meanwhile, with its association."""
    titles, began, echoes = ["--aetitle", "DICOMNODE", "--call", called, LOOPBACK, str(port)], time.monotonic(), []
    senders = [subprocess.Popen([program("storescu"), *titles, *files], env=DCMTK) for files in series]
    while any(sender.poll() is None for sender in senders):
        echoes.append(seconds(lambda: subprocess.run([program("echoscu"), *titles], env=DCMTK, check=True)))
        probe()
        time.sleep(0.5)
    assert [sender.returncode for sender in senders] == [0] * SENDERS
    return time.monotonic() - began, echoes


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


@contextmanager
def started(node: Node, *options: object) -> Iterator[tuple[object, ...]]:
    """Yields the options that name it."""
    config = node.data.with_suffix(".toml")
    database = f'database = "{node.database}"' if node.database else ""
    config.write_text(f'data_dir = "{node.data}"\n{database}\n{ROUTES}')
    node.start("--config", config, *options)
    try:
        yield "--config", config
    finally:
        node.stop()


def senders(scratch: Path) -> None:
    series, node, megabytes, computing = write_series(scratch), Node(scratch), [], []
    write_course(scratch / "course")

    def probe() -> None:
        memory = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{node.process.pid}/status").read_text())
        megabytes.append(int(memory[1]) / 1024)
        computing.append(bool(children(node.process.pid)))

    with started(node):
        node.send(scratch / "course")
        before = wait_for(lambda: children(node.process.pid) and node.status()["instances"], "the job to begin")
        ours, echoes = flood(series, node.port, "DICOMNODE", probe)
        assert "failed" not in {case["state"] for case in node.status()["cases"]}
    with node.catalog() as catalog, catalog.transaction() as session:
        stored = {row.uid: row.header_in(catalog.folder).path for row in session.scalars(select(Instance))}
    assert len(stored) == before + SENDERS * EACH
    for sent in (pydicom.dcmread(file) for files in series for file in files):
        assert pydicom.dcmread(stored[sent.SOPInstanceUID]) == sent
    with orthanc(scratch / "orthanc", port := free_port(), node.port, DicomThreadsCount=SENDERS + 2):
        theirs, their_echoes = flood(series, port, "ORTHANC", lambda: None)
    quarters = ", ".join(f"{part.max():.0f}" for part in np.array_split(megabytes, 4))
    print(f"{SENDERS * EACH:,} slices, all intact. A job computed {np.mean(computing):.0%} of the time.")
    print(f"Time: {ours:.0f} s, which is {ours / theirs:.1f} times that of an idle Orthanc ({theirs:.0f} s).")
    for name, times in (("the node", echoes), ("Orthanc", their_echoes)):
        print(f"{len(times)} C-ECHOs to {name}: median {statistics.median(times):.2f} s, longest {max(times):.2f} s.")
    print(f"The node's largest resident memory in each quarter: {quarters} MB.", flush=True)


def fill(catalog: Catalog, count: int, like: Path) -> None:
    """Finished patients, each with two cases, as rows without files."""
    model = header_of(like)
    for patient in map(str, range(count // PER_PATIENT)):
        headers = [replace(model, patient_id=patient, uid=uid.generate_uid()) for _ in range(PER_PATIENT)]
        of, jobs = {"patient_id": patient, "reason": ""}, [f"{patient}-{k}" for k in range(2)]
        case = {"pipeline": "accumulate", "subject": "Plan", "state": "ready", "waiver": "", "overrides": {}}
        sent = {"job_id": jobs[0], "destination": "PACS", "path": "", "state": "sent", "reason": ""}
        known = {"patient_id": patient, "digest": "", "series": "", "received_at": 0}
        tables = {
            Patient: [{"id": patient, "last_arrival": 0, "changes": 1, "reviewed": 1}],
            Instance: [known | {"uid": header.uid, "header": asdict(header)} for header in headers],
            Case: [of | case | {"id": job, "job_id": job} for job in jobs],
            Job: [of | {"id": job, "case_id": job, "request": {}, "state": "published", "round": 1} for job in jobs],
            Delivery: [sent | {"uid": uid.generate_uid()} for _ in headers],
            Event: [{"at": 0, "action": "received", "party": "", "patient_id": patient, "details": {}}]
            * 2
            * PER_PATIENT,
        }
        with catalog.transaction() as session:
            for table, rows in tables.items():
                session.execute(insert(table), rows)


def timings(folder: Path, count: int, server: Server | None) -> list[float]:
    """Medians, in ms: of storing an object, of the command `status`, and of its queries alone."""
    (image,) = builders.ct(folder / "model", builders.slope, [0], size=(512, 512))
    node = Node(folder)
    node.data.mkdir()
    node.database = server and server.new_database()
    catalog = Catalog(node.data, True, Config(database=node.database).database)
    fill(catalog, count, folder / "model/001.dcm")
    entity = AE()
    entity.add_requested_context(image.SOPClassUID, uid.ImplicitVRLittleEndian)
    with started(node, "--quiet-seconds", "600") as options:
        association = entity.associate(LOOPBACK, node.port, ae_title="DICOMNODE", evt_handlers=[PREPARED])

        def store() -> None:
            image.SOPInstanceUID = uid.generate_uid()
            assert association.send_c_store(image).Status == 0

        def command() -> None:
            subprocess.run([sys.executable, "-m", "dicomnode", "status", *options], check=True, capture_output=True)

        work = (store, 200), (command, 7), (lambda: status(catalog), 50)
        found = [1000 * statistics.median(seconds(action) for _ in range(times)) for action, times in work]
        association.release()
    catalog.engine.dispose()
    return found


def growth(scratch: Path) -> None:
    print("| Catalog | Work | With 1,000 objects | With 100,000 | Ratio |\n" + "| --- " * 5 + "|")
    for database in ("SQLite", "PostgreSQL"):
        with postgresql() if database == "PostgreSQL" else nullcontext() as server:
            small, large = (timings(scratch / f"{database}_{count}", count, server) for count in (1000, 100_000))
        for work, few, many in zip(("Storing a slice", "`status`", "Its queries alone"), small, large, strict=True):
            print(f"| {database} | {work} | {few:,.1f} ms | {many:,.1f} ms | {many / few:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["senders", "growth"])
    only = parser.parse_args().only
    for part in (senders, growth):
        if only in (None, part.__name__):
            with tempfile.TemporaryDirectory() as name:
                part(Path(name))


if __name__ == "__main__":
    main()
