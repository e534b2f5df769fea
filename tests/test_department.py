"""The node among a department's systems: export targets, fetching, commitment, DICOMweb, and the commands for them."""

import base64
import json
import queue
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pydicom
import pytest
from pynetdicom import AE, build_context, evt

from dicomnode.node.commitment import PUSH_MODEL, WELL_KNOWN_INSTANCE
from dicomnode.node.config import Config
from dicomnode.node.network import Unavailable
from dicomnode.node.query import FIND, MOVE
from dicomnode.node.sections import Destination
from dicomnode.node.sender import send
from tests import builders
from tests.builders import edit
from tests.servers import LOOPBACK, free_port, orthanc, wait_for
from tests.stand_in import names, pacs

DICOMWEB = {"Plugins": ["/usr/share/orthanc/plugins/libOrthancDicomWeb.so"]}


@pytest.fixture
def archive(node, tmp_path):
    """Yields Orthanc as a source or a destination, and a function that calls it. It holds the files given."""

    @contextmanager
    def run(files, **settings):
        port = free_port()
        with orthanc(tmp_path / "orthanc", port, node.port, **settings) as call:
            for file in files:
                call("/instances", file.read_bytes())
            yield {"ae_title": "ORTHANC", "host": LOOPBACK, "port": port}, call

    return run


def configured(tmp_path, node, table, entry):
    lines = [f"port = {node.port}", f'data_dir = "{node.data}"', f"[[{table}]]"]
    (tmp_path / "node.toml").write_text("\n".join([*lines, *(f"{k} = {json.dumps(v)}" for k, v in entry.items())]))
    return "--config", tmp_path / "node.toml"


def test_sent_only_a_dose_and_a_cbct_with_its_reg_the_node_fetches_the_rest_and_finishes(
    node, archive, course, tmp_path
):
    course.add_cbct(error=(2, 0, 0))
    sent = [course.folder / "rtdose.dcm", *(course.folder / "day_0").rglob("*.dcm")]
    rest = set(course.folder.rglob("*.dcm")) - set(sent)
    builders.plan(tmp_path / "rival.dcm", course.structures, 5, SeriesInstanceUID=course.plan.SeriesInstanceUID)
    with archive([*rest, tmp_path / "rival.dcm"]) as (source, call):
        options = configured(tmp_path, node, "sources", source)
        node.start(*options, "--send-to", f"ORTHANC@{LOOPBACK}:{source['port']}")
        node.send(*sent)
        case = node.case("accumulate", "sent")
        assert call("/tools/find", b'{"Level": "Series", "Query": {"SeriesDescription": "ACCUM 1/30 fx"}}')
    assert node.status()["instances"] == len(sent) + len(rest)
    summary = json.loads((node.data / case["result"] / "summary.json").read_text())
    assert summary["structures"]["Cube"]["metrics"]["Dmean"]["delivered"] == pytest.approx(61 / 30, abs=0.01)


def test_a_case_says_why_its_source_did_not_help_and_finishes_once_it_does(node, serve, archive, course, cli):
    course.add_cbct()
    plan, rest = course.folder / "rtplan.dcm", [course.folder / name for name in ("rtdose.dcm", "day_0")]
    edit(course.folder / "ct", StudyInstanceUID="1.2.3.99")
    with archive([*course.folder.glob("ct/*"), course.folder / "rtstruct.dcm"]) as (source, call):
        with serve(sources=[source | {"port": free_port()}]):
            node.send(*rest)
            assert "ORTHANC could not be asked for what is missing" in node.case("accumulate", "held")["reason"]
            assert "a source that cannot be asked: 1." in cli("status", "--data-dir", node.data).out
        with serve(sources=[source]):
            case = node.case("accumulate", "held")
            assert "ORTHANC does not have 1 of the objects" in case["reason"]
            call("/instances", plan.read_bytes())
            assert cli("retry", case["id"], "--data-dir", node.data).status == 0
            node.case("accumulate", "kept")


def test_fetch_takes_one_patient_exactly_and_only_what_is_new(node, serve, archive, course, cli, tmp_path):
    course.add_cbct()
    edit(course.folder, PatientID="Müller*", SpecificCharacterSet="ISO_IR 100")
    other = {"PatientID": "Müllerin", "SpecificCharacterSet": "ISO_IR 100", "StudyInstanceUID": "1.2.9"}
    builders.plan(tmp_path / "other.dcm", course.structures, 5, **other)
    files = list(course.folder.rglob("*.dcm"))
    with archive([*files, tmp_path / "other.dcm"]) as (source, _):
        fetch = "fetch", *configured(tmp_path, node, "sources", source)
        with serve():
            pass
        assert "Check that the node is running" in cli(*fetch, "Müller*").refusal
        with serve(source):
            assert f"{len(files)} were new" in cli(*fetch, "Müller*").out
            node.case("accumulate", "sent")
            assert (
                f"has {len(files)} objects of this patient that the node can use. 0 were" in cli(*fetch, "Müller*").out
            )
            assert "Nothing was found" in cli(*fetch, "*").refusal
            assert "empty patient ID" in cli(*fetch, " ").refusal
    assert node.status()["instances"] == len(files)


def test_a_fetch_that_breaks_off_holds_its_series_until_it_is_fetched_or_sent_whole(node, serve, course, cli):
    def find(event):
        keys = {"PatientID": builders.PATIENT_ID, "StudyInstanceUID": builders.STUDY, "Modality": "CT"}
        keys["SeriesInstanceUID"] = course.ct[0].SeriesInstanceUID
        for image in course.ct[: 15 if event.identifier.QueryRetrieveLevel == "IMAGE" else 1]:  # it caps its answers
            yield 0xFF00, builders.item(**keys, SOPInstanceUID=image.SOPInstanceUID)

    def move(event):
        yield LOOPBACK, node.port, {"contexts": [build_context(course.ct[0].SOPClassUID)]}
        yield len(course.ct)
        yield from ((0xFF00, image) for image in course.ct[:15])
        yield 0xA702, None

    entity = AE("PACS")
    for service in (FIND, MOVE):
        entity.add_supported_context(service)
    server = entity.start_server((LOOPBACK, 0), False, None, [(evt.EVT_C_FIND, find), (evt.EVT_C_MOVE, move)])
    with server, serve(routes=[{"pipeline": "synthesize", "tags": {"Modality": "CT"}}]):
        source = f"PACS@{LOOPBACK}:{server.server_address[1]}"
        assert "did not arrive" in cli("fetch", builders.PATIENT_ID, "--from", source, "--data-dir", node.data).refusal
        assert "without an orderly end" in node.case("synthesize", "held")["reason"]
        node.send(course.folder / "ct")
        assert "lung" in node.case("synthesize", "skipped")["reason"]
        entity.shutdown()


def test_a_pacs_that_routes_everything_back_causes_no_loop(node, serve, runs, archive, course, tmp_path):
    course.add_cbct()
    (tmp_path / "route.lua").write_text("function OnStoredInstance(id) SendToModality(id, 'dicomnode') end")
    with archive([], LuaScripts=[str(tmp_path / "route.lua")]) as (to, call), serve(to):
        node.send(course.folder)
        sent = node.status()["instances"]
        case = node.case("accumulate", "sent")
        wait_for(lambda: node.status()["instances"] == sent + 3, "our three objects to come back", 60)
        assert node.case("accumulate", "sent") == case
        assert (len(runs), len(call("/instances")), len(node.events("sent"))) == (1, 3, 3)


def test_orthanc_is_told_on_a_new_association_what_is_committed(node, serve, archive, course):
    files = [course.folder / name for name in ("rtplan.dcm", "rtdose.dcm", "rtstruct.dcm")]
    asked = [[each.SOPClassUID, each.SOPInstanceUID] for each in map(pydicom.dcmread, files)]
    asked += [[course.ct[0].SOPClassUID, "1.2.3.404"], [course.ct[0].SOPClassUID, course.plan.SOPInstanceUID]]
    with archive(files) as (to, call):
        with serve(peers=[{"ae_title": "ORTHANC", "address": LOOPBACK, "port": to["port"]}]):
            call("/modalities/dicomnode/store", call("/studies")[0].encode())
            rotten = max(node.data.glob("objects/*/*.dcm"), key=lambda path: path.stat().st_size)
            rotten.write_bytes(rotten.read_bytes()[:-1] + b"\xff")
            path = call("/modalities/dicomnode/storage-commitment", json.dumps({"DicomInstances": asked}).encode())
        with serve(peers=[{"ae_title": "ORTHANC", "address": LOOPBACK, "port": to["port"]}]):  # it outlasts a restart
            wait_for(lambda: call(path["Path"])["Status"] != "Pending", "the report", 60)
        report = call(path["Path"])
    assert {entry["SOPInstanceUID"] for entry in report["Success"]} == {asked[0][1], asked[2][1]}
    failures = {entry["SOPInstanceUID"]: entry["FailureReason"] for entry in report["Failures"]}
    assert failures == {asked[1][1]: 0x0110, "1.2.3.404": 0x0112, asked[0][1]: 0x0119}


def test_a_peer_without_a_port_is_told_on_the_association_that_asked(node, serve, course):
    reports, entity = queue.Queue(), AE()
    entity.add_requested_context(PUSH_MODEL)
    entity.add_requested_context(course.ct[0].SOPClassUID)

    def reported(event):
        time.sleep(0.1)
        reports.put((event.event_type, event.event_information))
        return 0, None

    with serve():
        node.send(course.folder / "rtplan.dcm")
        handlers = [(evt.EVT_N_EVENT_REPORT, reported)]
        association = entity.associate(LOOPBACK, node.port, ae_title="DICOMNODE", evt_handlers=handlers)
        asked = builders.item(TransactionUID="1.2.3.5", ReferencedSOPSequence=[builders.reference(course.plan)])
        assert association.send_n_action(asked, 2, PUSH_MODEL, WELL_KNOWN_INSTANCE)[0].Status == 0x0123
        assert association.send_n_action(asked, 1, PUSH_MODEL, WELL_KNOWN_INSTANCE)[0].Status == 0
        assert [association.send_c_store(image).Status for image in course.ct] == [0] * 21  # while it has the report
        assert reports.get(timeout=30) == (1, asked)
        assert wait_for(lambda: node.events("commitment"), "the audit", 30)[0]["committed"] == 1
        association.release()


def test_a_dicomweb_destination_gets_its_kinds_once_the_login_is_right(node, serve, course, tmp_path, cli):
    course.add_cbct()
    token, port = tmp_path / "token", free_port()
    token.write_text("Bearer wrong\n")
    settings = DICOMWEB | {"HttpPort": port, "AuthenticationEnabled": True, "RegisteredUsers": {"node": "word"}}
    to = {"ae_title": "WEB", "url": f"http://{LOOPBACK}:{port}/dicom-web/", "authorization_file": str(token)}
    echo = "echo", *configured(tmp_path, node, "destinations", to)
    with orthanc(tmp_path / "orthanc", free_port(), node.port, **settings), serve(to | {"kinds": ["rtdose", "seg"]}):
        node.send(course.folder)
        wait_for(lambda: "HTTP 401: check the login" in node.case("accumulate", "sending")["reason"], "a first try")
        assert "HTTP 401" in cli(*echo).refusal
        token.write_text(f"\ufeffBasic {base64.b64encode(b'node:word').decode()}\r\n")
        node.case("accumulate", "sent")
        assert cli(*echo).status == 0
    stored = [path for path in tmp_path.glob("OrthancStorage/*/*/*") if path.read_bytes()[128:132] == b"DICM"]
    assert sorted(names(map(pydicom.dcmread, stored))) == ["RTDOSE ACCUM", "SEG PROBABILITY"]


def stow_answer(sequence, tag, code):
    entry = {"00081155": {"vr": "UI", "Value": ["1.2"]}, tag: {"vr": "US", "Value": [code]}}
    return "application/dicom+json", json.dumps({sequence: {"vr": "SQ", "Value": [entry]}})


@pytest.mark.parametrize(
    ("status", "body", "outcome"),
    [
        (202, stow_answer("00081199", "00081196", 0xB000), "warned"),
        (202, stow_answer("00081198", "00081197", 0xA900), "refused"),
        (409, stow_answer("00081198", "00081197", 0xA700), "cannot store an object now"),
        (415, ("text/plain", "No"), "refused"),
        (200, ("text/html", "<p>Please log in"), "does not confirm"),
        (200, ("application/dicom+json", "{"), "not DICOMweb's"),
        (302, ("text/html", ""), "redirects"),
        (503, ("text/html", ""), "HTTP 503"),
    ],
)
def test_only_a_confirmed_object_counts_as_stored_by_dicomweb(course, monkeypatch, status, body, outcome):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(status)
            self.send_header("Content-Type", body[0])
            self.send_header("Location", "/login")
            self.end_headers()
            self.wfile.write(body[1].encode())

    posted = []
    monkeypatch.setenv("http_proxy", f"http://{LOOPBACK}:{free_port()}")  # which must not be used
    monkeypatch.setenv("no_proxy", "")
    with HTTPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        to = Destination(ae_title="WEB", url=f"http://{LOOPBACK}:{server.server_port}")
        try:
            (found,) = (answer.state for answer in send([course.folder / "rtplan.dcm"], Config(), to))
        except Unavailable as cause:
            found = str(cause)
    assert outcome in found
    assert (course.folder / "rtplan.dcm").read_bytes() in posted[0]


def test_the_export_target_picks_the_job_also_for_objects_that_the_node_has(node, serve, runs, course):
    course.add_cbct()
    routes = [
        {"pipeline": "accumulate", "called_ae_title": "DOSE_TPS", "destinations": ["TPS"]},
        {"pipeline": "accumulate", "called_ae_title": "DOSE_BED", "settings": {"extras": ["bed"]}},
        {"pipeline": "accumulate", "destinations": ["PACS"]},
    ]
    with pacs("PACS") as (archive, in_pacs), pacs("TPS", kinds=["rtdose"]) as (tps, in_tps):
        with serve(archive, tps, routes=routes):
            node.send(course.folder)
            node.case("accumulate", "sent")
            assert (len(in_pacs), in_tps) == (3, [])
            node.send(course.folder / "rtdose.dcm", called="DOSE_TPS")
            node.case("accumulate", "sent")
            assert (len(runs), names(in_tps)) == (1, ["RTDOSE ACCUM"])
            node.send(course.folder / "rtplan.dcm", called="DOSE_BED")
            node.send(course.folder)  # a resend to the node's own title undoes no choice
            node.case("accumulate", "sent")
        assert [settings.extras for settings in runs] == [(), ("bed",)]


def test_echo_and_send_reach_the_node_and_its_destinations(node, serve, course, cli, tmp_path):
    course.add_cbct()
    with pacs("PACS") as (to, stored), pacs("TPS", seg_status=0xA900) as (picky, _):
        options = configured(tmp_path, node, "destinations", to.model_dump(include={"ae_title", "host", "port"}))
        assert "does not answer" in cli("send", course.folder, *options).refusal
        with serve(to):
            assert [row["problem"] for row in cli("echo", "PACS", "DICOMNODE", *options, "--json").json] == [None, None]
            assert "check the AE titles" in cli("echo", f"OTHER@{LOOPBACK}:{node.port}").refusal
            assert "only DICOMNODE, PACS" in cli("echo", "PAKS", *options).refusal
            assert "has stored 46 objects" in cli("send", course.folder, "--calling", "LINAC", *options).out
            again = "send", "--case", node.case("accumulate", "sent")["id"], *options
        assert cli(*again).status == 0
        assert "TPS did not store 1: it answered status 0xA900" in cli(*again, "--to", f"TPS@{picky.where}").refusal
    assert stored[:3] == stored[3:]
    assert {event["party"] for event in node.events("received")} == {"LINAC@127.0.0.1"}
    assert ["by" in event for event in node.events("sent")] == [False] * 3 + [True] * 5


def test_check_config_names_a_route_that_is_never_taken_and_a_model_that_is_not_there(cli, tmp_path):
    route = '[[routes]]\npipeline = "synthesize"\n'
    (tmp_path / "node.toml").write_text(f'data_dir = "data"\n{route}{route}called_ae_title = "DEEP"')
    assert "Route #2 is never taken" in cli("check-config", tmp_path / "node.toml").out
    (tmp_path / "node.toml").write_text(f'data_dir = "data"\n{route}settings.model = "/no/such.safetensors"')
    assert "such.safetensors" in cli("check-config", tmp_path / "node.toml").refusal
