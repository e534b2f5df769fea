"""A node with PostgreSQL, and its workers."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from dicomnode.errors import Refusal
from dicomnode.node import presence
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.loops import Dismissed
from dicomnode.node.tables import Base
from dicomnode.pipelines.staging import staged_once
from tests.builders import edit
from tests.faults import children
from tests.servers import free_port, wait_for
from tests.test_mishaps import get

ROUTES = [{"pipeline": "accumulate", "settings": {"samples": 8, "sampler": "laplace"}}]


@pytest.fixture
def database(node, database_server):
    node.database = database_server.new_database()
    return Config(database=node.database).database


@pytest.fixture
def options(node, database, tmp_path):
    (tmp_path / "node.toml").write_text(f'data_dir = "data"\ndatabase = "{database}"\nworker_timeout_seconds = 4')
    return "--config", tmp_path / "node.toml"


def test_two_workers_share_a_courses_fractions_and_one_takes_over_from_the_dead(node, serve, course, options, cli):
    def workers():
        return [worker["name"] for worker in cli("status", *options, "--json").json["workers"]]

    for day in range(2):
        course.add_cbct(day)
    with serve(compute=False, routes=ROUTES, worker_timeout_seconds=4), ExitStack() as stack:
        assert "No worker is running" in cli("status", *options).out
        command, environment = [sys.executable, "-m", "dicomnode", "worker", *options], {"CUDA_VISIBLE_DEVICES": ""}
        first, second = (stack.enter_context(subprocess.Popen(command, env=os.environ | environment)) for _ in range(2))
        stack.callback(first.kill)
        stack.callback(second.kill)
        wait_for(lambda: len(workers()) == 2, "the workers", 120)
        node.send(course.folder)
        wait_for(lambda: children(first.pid) and children(second.pid), "both to compute", 120)
        first.kill()
        case = node.case("accumulate", "kept")
        (survivor,) = workers()
        second.send_signal(signal.SIGTERM)
        assert (second.wait(60), workers()) == (0, [])
    (dead,) = (event["party"] for event in node.events("takeover"))
    started = [(event["party"], event.get("series")) for event in node.events("started")]
    assert ({party for party, _ in started[:2]}, len({series for _, series in started[:2]})) == ({dead, survivor}, 2)
    assert started[2:] == [(survivor, dict(started)[dead]), (survivor, None)]
    summary = json.loads((node.data / case["result"] / "summary.json").read_text())
    assert (summary["fractions"]["imaged"], len(list(node.data.glob("fractions/[!.]*")))) == (2, 2)


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_the_node_refuses_objects_while_its_database_is_down_and_then_goes_on(
    node, serve, course, database, database_server
):
    course.add_cbct(SeriesDescription="With\0a NUL")
    edit(course.folder / "day_0/cbct", SeriesInstanceUID="1.2\0.3")
    edit(course.folder, PatientID="a\0b")
    port = free_port()
    with serve(monitoring={"port": port}):
        node.send(course.folder / "ct")
        database_server.stop()
        try:
            with pytest.raises(AssertionError):
                node.send(course.folder / "rtplan.dcm")
            assert get(port, "/health")[0] == 503
            assert "dicomnode_cases" not in get(port, "/metrics")[1]
        finally:
            database_server.start()
        node.send(course.folder / "day_0", *course.folder.glob("*.dcm"))
        node.case("accumulate", "kept")
        wait_for(lambda: get(port, "/health")[0] == 200, "health", 60)


def test_the_migrations_build_the_same_tables_in_postgresql(database, tmp_path):
    with Catalog(tmp_path, True, database).engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_a_folder_and_a_database_that_do_not_belong_together_are_refused(
    node, serve, options, cli, tmp_path, database_server
):
    assert "No node has used" in cli("worker", *options).refusal
    with serve():
        assert "Another node is using" in cli("serve", *options, "--port", free_port()).refusal
    assert "catalog in PostgreSQL" in cli("status", "--data-dir", node.data).refusal
    for wrong, cause in (
        ({"data_dir": tmp_path / "unmounted"}, "not the catalog of"),
        ({"database": database_server.new_database()}, "not the catalog of"),
        ({"database": f"postgresql://test:secret@127.0.0.1:{free_port()}/node"}, r"test:\*\*\*@.* cannot be opened"),
    ):
        with pytest.raises(Refusal, match=cause), serve(**wrong):
            pass
    Catalog(tmp_path, create=True)
    assert "`backup` it and `restore`" in cli("serve", *options, "--data-dir", tmp_path).refusal
    assert "needs the node's PostgreSQL" in cli("worker", "--data-dir", tmp_path).refusal


def test_a_worker_of_another_version_and_a_node_that_was_replaced_are_dismissed(tmp_path, monkeypatch):
    catalog = Catalog(tmp_path, create=True)
    old, worker, new = (presence.Presence(catalog, name, "cpu", 30) for name in ("node", "worker", "node"))
    for process in (old, worker, new):
        process.beat()
    with pytest.raises(Dismissed, match="Another node has started"):
        old.beat()
    monkeypatch.setattr(presence, "__version__", "0.0.1")
    with pytest.raises(Dismissed, match=r"this worker 0\.0\.1"):
        worker.beat()


def test_a_worker_that_loses_the_shared_folder_is_dismissed(tmp_path):
    worker = presence.Presence(Catalog(tmp_path, create=True), "worker", "cpu", 30)
    (tmp_path / "catalog.sqlite").unlink()
    with pytest.raises(Dismissed, match="Check that it is mounted"):
        worker.beat()


def test_each_process_gets_a_gpu_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(presence, "gpu_uuids", lambda: ["aa", "bb"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    with presence.own_gpu(tmp_path) as first:
        with presence.own_gpu(tmp_path) as second, pytest.raises(Refusal, match="2 GPUs"), presence.own_gpu(tmp_path):
            pass
        with presence.own_gpu(tmp_path) as again:
            assert (first, second, again) == ("3", "5", "5")


def test_of_two_workers_with_one_task_the_first_to_finish_stands(tmp_path):
    with staged_once(tmp_path / "result") as slow:
        (slow / "by").write_text("slow")
        with staged_once(tmp_path / "result") as quick:
            (quick / "by").write_text("quick")
    assert [path.read_text() for path in tmp_path.glob("*/*")] == ["quick"]
