"""`dicomnode serve` as a process, with DCMTK on the other side."""

import json
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from pydicom import uid
from pynetdicom import AE, StoragePresentationContexts, _config, evt

from tests import builders
from tests.builders import edit
from tests.real_data import program
from tests.scoring import objects_in
from tests.servers import LOOPBACK, free_port, storescp, storescu, wait_for


@pytest.fixture
def start(node, tmp_path):
    """Starts the node with only the route for courses, after any other lines of configuration."""

    def run(*options, config=""):
        route = '[[routes]]\npipeline = "accumulate"\nsettings = { samples = 8, sampler = "laplace" }'
        (tmp_path / "node.toml").write_text(f"{config}\n{route}")
        node.start("--config", tmp_path / "node.toml", *options)

    return run


@contextmanager
def destination(port, answer):
    """An SCP that gives each object the status `answer(dataset)`. Yields the modalities stored, SEG aside."""
    stored = []

    def store(event):
        status = answer(event.dataset)
        if not status and event.dataset.Modality != "SEG":
            stored.append(event.dataset.Modality)
        return status

    entity = AE("PACS")
    entity.supported_contexts = StoragePresentationContexts
    entity.start_server((LOOPBACK, port), block=False, evt_handlers=[(evt.EVT_C_STORE, store)])
    try:
        yield stored
    finally:
        entity.shutdown()


def associate(node, *sop_classes):
    entity = AE()
    for sop_class in sop_classes:
        entity.add_requested_context(sop_class, uid.ImplicitVRLittleEndian)
    return entity.associate(LOOPBACK, node.port, ae_title="DICOMNODE")


def delivered_mean(case):
    summary = json.loads(Path(case["result"], "summary.json").read_text())
    return summary["structures"]["Cube"]["metrics"]["Dmean"]["delivered"]


def results(node):
    return list((node.data / "results").glob("[!.]*"))


def test_it_answers_an_echo_admits_only_its_peers_and_has_its_data_to_itself(node, start, course, cli):
    start(config='[[peers]]\nae_title = "PACS"\naddress = "127.0.0.1"')
    echo = [program("echoscu"), "--aetitle", "PACS", "--call", "DICOMNODE", LOOPBACK, str(node.port)]
    assert subprocess.run(echo, check=False).returncode == 0
    assert storescu(node.port, [course.folder / "rtplan.dcm"], calling="STRANGER") != 0
    assert storescu(node.port, [course.folder / "rtplan.dcm"], calling="PACS", called="ANOTHER") != 0
    assert cli("status", "--data-dir", node.data, "--json").json["instances"] == 0
    second = subprocess.run(node.process.args, capture_output=True, text=True, check=False)
    assert (second.returncode, "Another node is using" in second.stderr) == (2, True)
    assert node.data.stat().st_mode & 0o077 == 0
    assert node.stop() == 0


def test_a_held_case_runs_once_when_it_is_whole_and_a_new_cbct_costs_one_registration(node, start, course, tmp_path):
    course.add_cbct(0)
    late, port = (course.folder / "ct/010.dcm").rename(tmp_path / "late.dcm"), free_port()
    with storescp(tmp_path / "back", port):
        start("--send-to", f"STORESCP@{LOOPBACK}:{port}")
        node.send(course.folder)
        assert "missing between z = -6.0 and 0.0 mm" in node.case("accumulate", "held")["reason"]
        assert results(node) == []

        node.send(late)
        node.case("accumulate", "sent")
        (first,) = (node.data / "fractions").iterdir()
        written = first.stat().st_mtime_ns
        restamped = [
            Path(shutil.copy(file, tmp_path / f"again_{file.name}")) for file in (late, *(tmp_path / "back").iterdir())
        ]
        edit(restamped[0], InstanceCreationDate="20260303")
        for returned in restamped[1:]:
            edit(returned, Manufacturer="A planning system")
        node.send(*restamped, course.folder, late)  # resends, and our own output routed back
        node.case("accumulate", "sent")
        assert len(results(node)) == 1

        course.add_cbct(1)
        node.send(course.folder / "day_1")
        node.case("accumulate", "sent")
    assert (len(list((node.data / "fractions").iterdir())), first.stat().st_mtime_ns) == (2, written)
    labels = sorted(dose.SeriesDescription for dose in objects_in(tmp_path / "back", "RTDOSE"))
    assert labels == ["ACCUM 1/30 fx", "ACCUM 2/30 fx"]
    assert builders.PATIENT_ID not in node.logged()
    assert "Zebra" not in node.logged()


def test_a_person_resolves_holds_and_the_result_is_kept_until_there_is_a_destination(
    node, start, course, cli, tmp_path
):
    def release(cause, *options, state="held"):
        case = node.case("accumulate", state)
        assert cause in case["reason"]
        assert cli("release", case["id"], "--data-dir", node.data, *options).status == 0

    course.add_cbct(matched=False)
    (course.folder / "rtplan.dcm").unlink()
    (course.folder / "ct/021.dcm").unlink()
    start()
    node.send(course.folder)
    release("lacks 1 of the 21 slices")
    release("number of fractions is unknown", "--fractions", 20, "--delivered", 4)
    release("has no REG", state="waiting")
    assert node.case("accumulate", "kept")["result"] in cli("status", "--data-dir", node.data).out
    assert node.stop() == 0

    port = free_port()
    with storescp(tmp_path / "back", port):
        start("--send-to", f"STORESCP@{LOOPBACK}:{port}")
        node.case("accumulate", "sent")
    assert objects_in(tmp_path / "back", "RTDOSE")[0].SeriesDescription == "ACCUM 4/20 fx, ideal setup assumed"


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_job_that_was_cut_off_is_finished_after_a_restart(node, start, course, ending):
    course.add_cbct()
    start()
    node.send(course.folder)
    wait_for(lambda: list(node.data.glob("results/.*")), "the computation to begin")
    assert node.stop(ending) == (0 if ending == signal.SIGTERM else -ending)
    assert results(node) == []
    start()
    node.case("accumulate", "kept")
    assert len(objects_in(node.data / "results", "RTDOSE")) == len(list((node.data / "results").iterdir())) == 1


def test_the_outbox_outlasts_a_destination_that_is_down_or_full_and_a_refusal_stops_nothing_else(
    node, start, course, cli
):
    course.add_cbct()
    port, full = free_port(), iter([0xA700])
    start("--send-to", f"PACS@{LOOPBACK}:{port}")
    node.send(course.folder)
    wait_for(lambda: "does not answer" in node.case("accumulate", "sending")["reason"], "a first try")
    with destination(port, lambda dataset: next(full, 0xA900 if dataset.Modality == "REG" else 0)) as stored:
        case = node.case("accumulate", "refused")
    assert stored == ["RTSTRUCT", "RTPLAN", "RTDOSE", "SR", "DOC"]
    assert "0xA900" in case["reason"]
    with destination(port, lambda dataset: 0) as stored:
        assert cli("retry", case["id"], "--data-dir", node.data).status == 0
        node.case("accumulate", "sent")
    assert stored == ["REG"]


def test_an_object_that_always_fails_blocks_no_other(node, start, course):
    course.add_cbct()
    port = free_port()
    with destination(port, lambda dataset: 0x0110 if dataset.Modality == "REG" else 0) as stored:
        start("--send-to", f"PACS@{LOOPBACK}:{port}")
        node.send(course.folder)
        wait_for(lambda: stored == ["RTSTRUCT", "RTPLAN", "RTDOSE", "SR", "DOC"], "the others to go", 180)
    node.case("accumulate", "sending")


def test_a_truncated_object_is_kept_and_refused_and_holds_its_case(node, start, course, tmp_path, monkeypatch):
    course.add_cbct()
    cut = (course.folder / "rtdose.dcm").rename(tmp_path / "dose.dcm").read_bytes()[:-1000]
    (tmp_path / "cut.dcm").write_bytes(cut)
    start()
    monkeypatch.setattr(_config, "STORE_SEND_CHUNKED_DATASET", True)  # sends the file's bytes as they are
    association = associate(node, uid.RTDoseStorage)
    assert association.send_c_store(tmp_path / "cut.dcm").Status == 0xC000
    association.release()
    assert "truncated" in node.case("", "held")["reason"]
    assert next(node.data.glob("objects/*/*.dcm")).read_bytes().endswith(cut[-5000:])
    node.send(course.folder, tmp_path / "dose.dcm")
    node.case("accumulate", "running", "kept")
    assert [case["state"] for case in node.status()["cases"] if not case["pipeline"]] == []


def test_another_patients_cbct_and_a_changed_resend_are_held_and_nothing_is_lost(node, start, course):
    course.add_cbct(PatientID="someone else")
    start()
    node.send(course.folder)
    wait_for(lambda: all(case["state"] != "receiving" for case in node.status()["cases"]), "both reviews")
    assert "another patient's" in node.case("accumulate", "held")["reason"]

    course.add_cbct(1)
    edit(course.folder / "rtdose.dcm", DoseGridScaling=2e-5)
    node.send(course.folder / "day_1", course.folder / "rtdose.dcm")
    wait_for(lambda: "different contents" in str(node.status()), "the conflict to be held", 60)
    assert sorted(float(dose.DoseGridScaling) for dose in objects_in(node.data / "objects", "RTDOSE")) == [1e-5, 2e-5]
    assert results(node) == []


def test_a_series_whose_transfer_broke_off_is_held_and_runs_once_after_the_resend(node, start, course):
    slices = course.add_cbct(error=(7, -4, 5), matched=False, FrameOfReferenceUID=builders.FRAME)
    start()
    node.send(course.folder / "ct", *course.folder.glob("*.dcm"))
    orderly, broken = (associate(node, uid.CTImageStorage) for _ in range(2))
    assert [(broken if k > 9 else orderly).send_c_store(slices[k]).Status for k in range(15)] == [0] * 15
    broken.abort()
    orderly.release()
    assert "without an orderly end" in node.case("accumulate", "held")["reason"]
    node.send(course.folder / "day_0")
    node.case("accumulate", "kept")
    assert len(results(node)) == 1


def test_the_last_content_to_arrive_stands_and_an_exclusion_outlasts_a_resend(node, start, course, cli, tmp_path):
    course.add_cbct()
    edit(shutil.copy(course.folder / "rtdose.dcm", tmp_path / "doubled.dcm"), DoseGridScaling=2e-5)
    start()
    node.send(course.folder, tmp_path / "doubled.dcm")
    release = "release", node.case("accumulate", "held")["id"], "--data-dir", node.data
    assert cli(*release, "--exclude", course.dose.SOPInstanceUID).status == 0
    node.send(course.folder / "rtdose.dcm")
    orphan = node.case("accumulate", "held")
    assert f"`release --include`: {course.dose.SOPInstanceUID}" in orphan["reason"]
    assert cli("release", orphan["id"], "--data-dir", node.data, "--include", course.dose.SOPInstanceUID).status == 0
    assert "different contents" in node.case("accumulate", "held")["reason"]
    assert cli(*release).status == 0
    assert delivered_mean(node.case("accumulate", "kept")) == pytest.approx(2, abs=0.01)


def test_a_varian_private_plan_on_a_ct_of_ours_is_accumulated_and_records_replace_a_given_count(
    node, start, course, cli
):
    course.add_cbct()
    edit(course.folder / "ct", Manufacturer="dicomnode")
    course.plan.SOPClassUID = "1.2.246.352.70.1.70"
    start()
    association = associate(node, course.plan.SOPClassUID)
    assert association.send_c_store(course.plan).Status == 0
    association.release()
    node.send(course.folder / "rtstruct.dcm", course.folder / "rtdose.dcm", course.folder / "day_0")
    assert cli("release", node.case("accumulate", "held")["id"], "--data-dir", node.data, "--delivered", 7).status == 0
    node.case("accumulate", "held")
    node.send(course.folder / "ct")
    assert delivered_mean(node.case("accumulate", "kept")) == pytest.approx(14, abs=0.05)
    builders.record(course.folder / "record.dcm", course.plan, 9, builders.MONDAY)
    node.send(course.folder / "record.dcm")
    assert delivered_mean(node.case("accumulate", "kept")) == pytest.approx(18, abs=0.05)


def test_a_route_is_chosen_by_ae_title_and_tags(node, start, course):
    course.add_cbct(StationName="Linac 2")
    (course.folder / "rtplan.dcm").unlink()
    route = '[[routes]]\npipeline = "accumulate"\ncalled_ae_title = "SBRT"\n'
    route += 'tags.StationName = "{}"\nsettings.fractions = {}\n'
    start(config=route.format("linac 1", 3) + route.format("linac ?", 5))
    node.send(course.folder, called="SBRT")
    node.case("accumulate", "kept")
    assert objects_in(node.data / "results", "RTDOSE")[0].SeriesDescription == "ACCUM 1/5 fx"
    assert "No route" in node.case("synthesize", "skipped")["reason"]
