"""What goes wrong around a running node, and what it then says of itself."""

import errno
import json
import logging
import os
import signal
import sqlite3
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dicomnode import __version__
from dicomnode.node import compute, jobs, logs, loops
from dicomnode.node.catalog import Catalog
from dicomnode.node.runner import Runner
from tests import builders
from tests.encodings import listening
from tests.faults import children
from tests.servers import LOOPBACK, free_port, wait_for
from tests.stand_in import names, pacs
from tests.test_keeping import course_of

REAL_COMPUTE = Runner._compute


def get(port, path):
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{LOOPBACK}:{port}{path}")
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


def metrics(port):
    families = text_string_to_metric_families(get(port, "/metrics")[1])
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def child_runs(monkeypatch, code):
    """The first course's computations are that Python code."""
    stand_in, popen, children = Runner._compute, subprocess.Popen, []

    def instead(command, **options):
        if "dicomnode.node.child" in command:
            children.append(command := [sys.executable, "-c", code])
        return popen(command, **options)

    def run(runner, job_id, task):
        is_first = task["headers"][0]["patient_id"] == builders.PATIENT_ID
        return (REAL_COMPUTE if is_first else stand_in)(runner, job_id, task)

    monkeypatch.setattr(subprocess, "Popen", instead)
    monkeypatch.setattr(Runner, "_compute", run)
    return children


@pytest.mark.parametrize(
    ("code", "tries", "reason"),
    [
        ("raise ValueError", 3, "crashed, 3 times"),
        ("import os; os.kill(os.getpid(), 9)", 3, "for lack of memory"),
        ("import time; time.sleep(600)", 1, "was stopped after 0.0005 h"),
    ],
)
def test_a_case_that_always_crashes_fails_and_others_go_on(
    node, serve, course, tmp_path, monkeypatch, cli, code, tries, reason
):
    course.add_cbct()
    with serve(job_timeout_hours=0.0005):
        with monkeypatch.context() as patch:
            started = child_runs(patch, code)
            node.send(course.folder, course_of(tmp_path, "other", 30))
            case = node.case("accumulate", "failed")
            node.case("accumulate", "kept")
        assert (len(started), reason in case["reason"]) == (tries, True)
        assert "Cases that are failed: 1." in cli("status", "--data-dir", node.data).out
        assert cli("retry", case["id"], "--data-dir", node.data).status == 0
        wait_for(lambda: [case["state"] for case in node.status()["cases"]].count("kept") == 2, "the retry", 60)


def test_a_job_that_is_cut_off_again_and_again_lets_others_go_first_and_fails_in_the_end(
    node, serve, course, tmp_path, monkeypatch
):
    course.add_cbct()
    monkeypatch.setattr(jobs, "MOST_RECOVERIES", 0)
    monkeypatch.setattr(jobs, "MOST_SPELLS", 2)
    started = child_runs(monkeypatch, "import time; time.sleep(600)")
    with serve():
        node.send(course.folder)
        wait_for(lambda: started, "the first try", 60)
    with serve():
        node.send(course_of(tmp_path, "other", 30))
        node.case("accumulate", "kept")
        assert ("cut off again and again" in node.case("accumulate", "queued")["reason"], len(started)) == (True, 1)
        monkeypatch.setattr(jobs, "CALM_SECONDS", 0)
        wait_for(lambda: len(started) == 2, "the second try", 60)
    with serve():
        assert "kept ending while it ran" in node.case("accumulate", "failed")["reason"]


def test_a_nearly_full_disk_refuses_objects_and_holds_back_jobs_until_there_is_room(node, serve, course, monkeypatch):
    course.add_cbct()
    port = free_port()
    with serve(min_free_gb=10, quiet_seconds=1.5, monitoring={"port": port}):
        monkeypatch.setattr(Catalog, "free_gb", 100)
        node.send(course.folder)
        monkeypatch.setattr(Catalog, "free_gb", 4)
        wait_for(lambda: "waits for room" in node.case("accumulate", "queued")["reason"], "the job to wait", 60)
        status, body = get(port, "/health")
        assert (status, json.loads(body)["status"], "Only 4.0 GB are free" in body) == (503, "failing", True)
        monkeypatch.setattr(Catalog, "free_gb", 6)
        node.case("accumulate", "kept")


def test_out_of_resources_is_answered_before_the_disk_fills_and_nothing_is_kept(course, tmp_path):
    free_gb = Catalog(tmp_path, create=True).free_gb
    with listening(tmp_path, min_free_gb=2 * free_gb) as node:
        (response,) = node.send(course.folder / "rtplan.dcm")
    assert (response.Status, response.ErrorComment) == (0xA700, "the node's disk is nearly full")
    assert not list(tmp_path.glob("objects/**/*.*"))


def test_a_disk_that_fills_under_a_job_fails_it_with_that_reason(node, serve, course, monkeypatch):
    def write_result(result, folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    course.add_cbct()
    monkeypatch.setattr(compute, "write_result", write_result)
    with serve():
        node.send(course.folder)
        assert "The disk filled up" in node.case("accumulate", "failed")["reason"]
    assert list((node.data / "results").iterdir()) == []


def test_a_destination_that_aborts_half_way_gets_the_rest_and_a_warning_is_shown(node, serve, course):
    def answer(event):
        offered.append(event.dataset.Modality)
        if len(offered) == 2:
            event.assoc.abort()
            return 0xC000
        return {"SEG": 0xB000, "RTDOSE": 0x0111}.get(event.dataset.Modality, 0)

    course.add_cbct()
    offered = []
    with pacs("PACS", answer=answer) as (to, _), serve(to):
        node.send(course.folder)
        reason = node.case("accumulate", "sent")["reason"]
    assert offered == ["RTPLAN", "RTDOSE", "RTDOSE", "SEG"]
    assert "1 stored with a warning for PACS: it warned of status 0xB000 for Segmentation Storage." in reason
    assert "it had the object already" in reason


def test_the_pause_between_tries_stays_at_a_minute_however_long_a_destination_is_down():
    pause, seconds = loops.Backoff(), []
    while sum(seconds) < 24 * 3600:
        pause.lengthen()
        seconds.append(pause.seconds)
    assert (seconds[:3], max(seconds)) == ([1, 2, 4], 60)


def test_a_destination_that_was_down_gets_only_the_newest_result_and_delayed_no_other(node, serve, course, monkeypatch):
    monkeypatch.setattr(loops, "LONGEST_PAUSE_SECONDS", 0.5)
    port, http = free_port(), free_port()
    with (
        pacs("UP") as (up, got_up),
        serve(up, up.model_copy(update={"ae_title": "DOWN", "port": port}), monitoring={"port": http}),
    ):
        assert json.loads(get(http, "/health")[1]) == {"status": "ok", "version": __version__, "problems": []}
        for day in range(2):
            course.add_cbct(day)
            node.send(course.folder)
            wait_for(lambda day=day: len(got_up) == 3 * (day + 1), "the result", 60)
        wait_for(lambda: "Cannot send to DOWN" in get(http, "/health")[1], "a try", 60)
        found, pages = metrics(http), get(http, "/health")[1] + get(http, "/metrics")[1]
        assert (found["dicomnode_health", "degraded"], found["dicomnode_cases", "sending"]) == (1, 1)
        assert (found["dicomnode_objects_pending", "DOWN"], found["dicomnode_destination_failing", "UP"]) == (3, 0)
        assert (found["dicomnode_objects_sent_total", "UP", "sent"], builders.PATIENT_ID in pages) == (6, False)
        with pacs("DOWN", port=port) as (_, got_down):
            node.case("accumulate", "sent")
        assert json.loads(get(http, "/health")[1])["status"] == "ok"
    assert got_down == got_up[3:]
    first, second = node.events("published")
    assert (second["supersedes"], got_down[1].SeriesDescription) == ([first["job"]], "ACCUM 2")


def test_a_damaged_queue_and_a_lost_object_are_named(node, serve, course, cli):
    course.add_cbct()
    with serve():
        node.send(course.folder / "ct", *course.folder.glob("*.dcm"))
        max(node.data.glob("objects/*/*"), key=lambda path: path.stat().st_size).unlink()
        node.send(course.folder / "day_0")
        assert "is gone. Resend" in node.case("accumulate", "failed")["reason"]
    (node.data / "jobs.sqlite").write_text("rot" * 1000)
    assert "job queue cannot be used" in cli("serve", "--data-dir", node.data, "--port", 0).refusal


def test_no_object_is_acknowledged_into_a_folder_that_is_no_longer_mounted(course, tmp_path):
    with listening(tmp_path / "node") as node:
        (tmp_path / "node").rename(tmp_path / "elsewhere")
        (tmp_path / "node").mkdir()
        assert node.send(course.folder / "rtplan.dcm")[0].Status == 0xA700
    assert list((tmp_path / "node").iterdir()) == []


def test_a_damaged_result_file_stops_no_other(node, serve, course):
    course.add_cbct()
    with serve():
        node.send(course.folder)
        node.case("accumulate", "kept")
    next(node.data.glob("results/*/dicom/RTPLAN*/*")).write_bytes(b"")
    with pacs("PACS") as (to, stored), serve(to):
        assert "cannot be read" in node.case("accumulate", "refused")["reason"]
    assert names(stored) == ["RTDOSE ACCUM", "SEG PROBABILITY"]


def test_a_job_in_flight_in_format_3_is_finished_after_the_upgrade(node, serve, course, monkeypatch):
    course.add_cbct()
    with monkeypatch.context() as patch, serve():
        started = child_runs(patch, "import time; time.sleep(600)")
        node.send(course.folder)
        wait_for(lambda: started, "the job to begin", 60)
    with closing(sqlite3.connect(node.data / "catalog.sqlite")) as catalog:
        tables = "fetches", "commitments", "processes", "events", "discards", "folders", "notices", "traces"
        catalog.executescript(f"""
            {"".join(f"DROP TABLE {table};" for table in tables)}
            DROP INDEX ix_jobs_case_id; DROP INDEX ix_jobs_patient_id;
            ALTER TABLE jobs DROP patient_id; ALTER TABLE instances DROP exports;
            ALTER TABLE jobs DROP approved; ALTER TABLE cases DROP result_id; ALTER TABLE cases DROP alert;
            UPDATE jobs SET request = json_remove(request, '$.inputs', '$.approve');
            UPDATE alembic_version SET version_num = '0003'""")
    with closing(sqlite3.connect(node.data / "jobs.sqlite")) as queue:  # as version 0.4.0 wrote it
        queue.executescript("""
            UPDATE workflow_status SET name = 'job', executor_id = 'node', application_version = '1',
                queue_name = 'compute', application_name = 'dicomnode';
            UPDATE workflow_input SET inputs = json_remove(inputs, '$.positionalArgs[1]')""")
    with serve():
        node.case("accumulate", "kept")
    assert [event["patient_id"] for event in node.events("computed")] == [builders.PATIENT_ID]


def test_a_real_node_logs_json_audits_all_keeps_its_files_private_and_outlives_its_computation(
    node, course, cli, tmp_path
):
    course.add_cbct()
    route = '[[routes]]\npipeline = "accumulate"\nsettings = { samples = 8, sampler = "laplace" }'
    (tmp_path / "node.toml").write_text(f'log_format = "json"\n{route}')
    node.data.mkdir(mode=0o755)
    with pacs("PACS") as (to, stored):
        node.start("--config", tmp_path / "node.toml", "--send-to", f"PACS@{to.where}")
        node.send(course.folder, calling="LINAC")
        (child,) = wait_for(lambda: children(node.process.pid), "the computation", 60)
        os.kill(child, signal.SIGKILL)
        case = node.case("accumulate", "sent")
    assert [path for path in (node.data, *node.data.rglob("*")) if path.stat().st_mode & 0o077] == []
    assert node.stop() == 0
    assert "The node is not running" in cli("status", "--data-dir", node.data).out
    lines = [json.loads(line) for line in node.logged().splitlines()]
    assert [line["state"] for line in lines if line["event"] == "job"] == ["running", "computed"]
    assert not any(word in node.logged() for word in (builders.PATIENT_ID, "Zebra", course.plan.SOPInstanceUID))

    audit = "audit", "--data-dir", node.data, "--patient", builders.PATIENT_ID
    events = [json.loads(line) for line in cli(*audit, "--json").out.splitlines()]
    by_action = {action: [e for e in events if e["action"] == action] for action in ("received", "started", "sent")}
    assert {(e["party"], e["called"]) for e in by_action["received"]} == {("LINAC@127.0.0.1", "DICOMNODE")}
    assert len({e["uid"] for e in by_action["received"]}) == len(list(course.folder.rglob("*.dcm")))
    (started,) = by_action["started"]
    assert (started["version"], started["parameters"]["samples"]) == (__version__, 8)
    assert started["inputs"] == json.loads((node.data / case["result"] / "summary.json").read_text())["inputs"]
    assert [(e["party"], e["uid"]) for e in by_action["sent"]] == [
        (f"PACS@{to.where}", d.SOPInstanceUID) for d in stored
    ]
    assert (len(cli(*audit).out.splitlines()), cli(*audit, "--since", "2999-01-01").out) == (len(events), "")


@pytest.mark.parametrize("logger", ["dicomnode.node", "dbos", "sqlalchemy.pool"])
def test_an_errors_own_words_stay_out_of_the_log(logger):
    try:
        raise KeyError(builders.PATIENT_ID)
    except KeyError:
        words = "An error" if logger.startswith("dicomnode") else builders.PATIENT_ID
        record = logging.LogRecord(logger, logging.ERROR, __file__, 1, words, (), sys.exc_info())
    assert logs._without_values(record)
    line = logging.Formatter().format(record)
    assert ("KeyError" in line, builders.PATIENT_ID in line) == (True, False)


def test_a_warning_is_repeated_once_a_minute():
    times, once = [(logging.WARNING, second) for second in (0, 30, 61)] + [(logging.INFO, 62)] * 2, logs._OnceAMinute()
    records = [logging.makeLogRecord({"msg": "Down", "levelno": level, "created": at}) for level, at in times]
    assert list(map(once.filter, records)) == [True, False, True, True, True]
