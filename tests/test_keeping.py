"""Retention, backup and restore."""

import shutil
import time

from sqlalchemy import update

from dicomnode.node import retention
from dicomnode.node.config import Config
from dicomnode.node.tables import Event, Patient
from tests import builders
from tests.builders import edit
from tests.scoring import objects_in
from tests.servers import BUSY, wait_for
from tests.stand_in import pacs


def course_of(folder, patient_id, planned, cbcts=1, **attributes):
    course = builders.Course(folder / patient_id)
    builders.plan(course.folder / "rtplan.dcm", course.structures, planned, SOPInstanceUID=course.plan.SOPInstanceUID)
    for day in range(cbcts):
        course.add_cbct(day, **attributes)
    edit(course.folder, PatientID=patient_id)
    return course.folder


def at_rest(node, busy=BUSY):
    def states():
        found = {case["patient_id"]: case["state"] for case in node.status()["cases"] if case["state"] != "skipped"}
        return set(found.values()).isdisjoint(busy) and found

    return wait_for(states, "every case to come to rest", 120)


def keep_house(node, after_days, **rules):
    """Returns the patients who are left."""
    with node.catalog() as catalog:
        with catalog.transaction() as session:
            session.execute(update(Patient).values(last_arrival=time.time() - after_days * 86400))
            session.execute(update(Event).values(at=time.time() - after_days * 86400))
        retention.keep_house(Config(retention=rules or None), catalog)
    return {case["patient_id"] for case in node.status()["cases"]}


def test_retention_deletes_a_finished_course_whole_and_never_an_open_one_or_an_unsent_result(node, serve, tmp_path):
    def answer(event):
        return {"refused": 0xA900, "sending": 0xA700}.get(event.dataset.PatientID, 0)

    planned = {"finished": 1, "open": 30, "refused": 1, "sending": 1, "kept": 1}
    folders = {name: course_of(tmp_path, name, count, StationName=name) for name, count in planned.items()}
    folders |= {
        "waiting": course_of(tmp_path, "waiting", 1, 0),
        "held": course_of(tmp_path, "held", 1, SeriesDescription="bad"),
    }
    routes = [
        {"pipeline": "accumulate", "tags": {"StationName": "kept"}, "destinations": []},
        {"pipeline": "accumulate"},
    ]
    expected = {name: name for name in folders} | {"finished": "sent", "open": "sent"}
    with pacs("PACS", answer=answer) as (to, _):
        with serve(to, routes=routes):
            node.send(*(folder for name, folder in folders.items() if name != "sending"))
            at_rest(node)
            node.send(folders["sending"])
            wait_for(lambda: at_rest(node, BUSY[:-1]) == expected, "the last to be sending", 60)
        entry = node.data / "fractions/key/REG_1"
        entry.mkdir(parents=True)
        for stray in (entry / "1.dcm", next(node.data.glob("objects/*")) / "never catalogued.dcm"):
            shutil.copy(folders["finished"] / "day_0/reg.dcm", stray)

        assert keep_house(node, 1000) == keep_house(node, 29, days=30) == set(folders)
        with retention.pause(node.data, 0):  # as during a backup
            assert keep_house(node, 1000, days=30) == set(folders)
        assert keep_house(node, 1000, days=30) == set(folders) - {"finished"}
        assert "finished" not in {
            each.PatientID for kind in ("CT", "RTDOSE", "REG") for each in objects_in(node.data, kind)
        }
        assert keep_house(node, 100, days=30, abandoned_days=180) == set(folders) - {"finished"}
        assert keep_house(node, 200, days=30, abandoned_days=180) == {"refused", "sending", "kept"}
        assert len(list(node.data.glob("objects/*/*"))) == node.status()["instances"] == 3 * 46
        assert node.events("deleted")[0]["patient_id"] == "finished"

        with serve(routes=routes[1:]):  # a patient who comes back is computed again, under the same job ID
            node.send(folders["finished"])
            assert at_rest(node)["finished"] == "kept"


def test_retention_spares_a_course_that_no_route_takes_and_a_plan_whose_dose_is_to_come(node, serve, tmp_path):
    unrouted, undosed = course_of(tmp_path, "unrouted", 30), course_of(tmp_path, "undosed", 30, 0)
    (undosed / "rtdose.dcm").unlink()
    with serve(routes=[]):
        node.send(unrouted, undosed)
        wait_for(lambda: {case["state"] for case in node.status()["cases"]} == {"skipped"}, "the reviews", 60)
    assert keep_house(node, 100, days=1) == {"unrouted", "undosed"}
    assert keep_house(node, 100, days=1, abandoned_days=90) == set()


def test_a_folder_that_has_lost_its_catalog_is_not_taken_for_a_new_one(cli, tmp_path):
    (tmp_path / "objects").mkdir()
    assert "its catalog is gone" in cli("serve", "--data-dir", tmp_path, "--port", 0).refusal


def test_an_object_that_comes_back_while_its_patient_is_being_deleted_stays(node, serve, course, monkeypatch):
    with serve():
        node.send(course.folder / "ct")
        node.case("synthesize", "skipped")
        with monkeypatch.context() as patch:
            patch.setattr(retention, "_discard", lambda catalog: None)  # as after a crash
            assert keep_house(node, 2, days=1) == set()
        node.send(course.folder / "ct/001.dcm")
    keep_house(node, 0)
    assert [each.SOPInstanceUID for each in objects_in(node.data, "CT")] == [course.ct[0].SOPInstanceUID]


def comparable(node):
    return [case | {"result": case["result"] and case["result"].rsplit("/")[-1]} for case in node.status()["cases"]]


def test_a_running_node_is_backed_up_and_goes_on_from_a_restore_to_postgresql_and_back(
    node, serve, runs, course, cli, tmp_path, database_server
):
    def options():
        database = f'database = "{node.database}"' if node.database else ""
        (tmp_path / "node.toml").write_text(f'data_dir = "{node.data}"\n{database}')
        return "--config", tmp_path / "node.toml"

    course.add_cbct(0)
    with pacs("PACS") as (to, stored):
        with serve():
            node.send(course.folder)
            node.case("accumulate", "kept")
            assert cli("backup", tmp_path / "backup_0", *options()).status == 0
        for day, database in enumerate([database_server.new_database(), None], 1):
            before, received = comparable(node), node.events("received")
            shutil.rmtree(node.data)
            node.data, node.database = tmp_path / f"restored_{day}", database
            assert cli("restore", tmp_path / f"backup_{day - 1}", *options()).status == 0
            assert (comparable(node), node.events("received")) == (before, received)
            assert "is not empty" in cli("restore", tmp_path / "backup_0", *options()).refusal
            with serve(to):
                wait_for(lambda: stored, "the kept result", 60)
                course.add_cbct(day)
                node.send(course.folder / f"day_{day}")
                node.case("accumulate", "sent")
                assert cli("backup", tmp_path / f"backup_{day}", *options()).status == 0
    assert [each.SeriesDescription for each in stored if each.Modality == "RTDOSE"] == ["ACCUM 1", "ACCUM 2", "ACCUM 3"]
    assert (len(runs), (tmp_path / "backup_2").stat().st_mode & 0o077) == (3, 0)


def test_damage_is_found_by_the_backup_and_by_the_restore(node, serve, course, cli, tmp_path):
    with serve():
        node.send(course.folder)
    assert "inside the data folder" in cli("backup", node.data / "copy", "--data-dir", node.data).refusal
    assert "that it is mounted" in cli("backup", tmp_path / "mnt/copy", "--data-dir", node.data).refusal
    assert cli("backup", tmp_path / "backup", "--data-dir", node.data).status == 0
    for folder in (node.data, tmp_path / "backup"):
        next(folder.glob("objects/*/*")).write_bytes(b"rot")
    assert "made, but 1 of the objects" in cli("backup", tmp_path / "second", "--data-dir", node.data).refusal
    restore = "restore", "--data-dir", tmp_path / "new"
    assert "has changed since the backup" in cli(*restore, tmp_path / "backup").refusal
    assert "no readable backup.json" in cli(*restore, node.data).refusal
    assert "done, but 1 of the objects" in cli(*restore, tmp_path / "second").refusal
