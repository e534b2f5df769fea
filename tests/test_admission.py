"""Who is let in, in TLS and without, with DCMTK and Orthanc on the other side."""

import socket
import struct
import subprocess
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
import trustme
from pydicom import uid

from dicomnode.node.audit import trail
from dicomnode.node.config import Config
from dicomnode.node.network import Unavailable, echo
from dicomnode.node.overview import status
from dicomnode.node.sections import Remote
from tests import builders
from tests.encodings import listening
from tests.real_data import program
from tests.servers import DCMTK, LOOPBACK, free_port, orthanc, storescu, wait_for

ECHO = "1.2.840.10008.1.1", uid.ImplicitVRLittleEndian
PEERS = [{"ae_title": "STORESCU", "address": LOOPBACK}]


@pytest.fixture
def pki(tmp_path):
    """Certificates as the keys of [tls]: of the hospital's authority, of another, for another host, and expired."""
    hospital, other = trustme.CA(), trustme.CA()
    hospital.cert_pem.write_to_path(tmp_path / "ca.pem")

    def issue(name, authority=hospital, host=LOOPBACK, **validity):
        issued = authority.issue_cert(host, **validity)
        issued.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.pem")
        issued.private_key_pem.write_to_path(tmp_path / f"{name}.key")
        files = {"certificate": f"{name}.pem", "key": f"{name}.key", "authorities": "ca.pem"}
        (tmp_path / f"{name}.key").chmod(0o644)
        return {key: tmp_path / file for key, file in files.items()}

    now = datetime.now(UTC)
    return SimpleNamespace(
        node=issue("node"),
        peer=issue("peer"),
        foreign=issue("foreign", other),
        elsewhere=issue("elsewhere", host="elsewhere.example"),
        expired=issue("expired", not_after=now - timedelta(1)),
        ending=issue("ending", not_after=now + timedelta(5)),
    )


def dcmtk_store(port, file, *options):
    command = [program("storescu"), *options, "--call", "DICOMNODE", LOOPBACK, str(port), file]
    return subprocess.run(command, env=DCMTK, capture_output=True, check=False, timeout=8).returncode


def as_client(files):
    return "--enable-tls", files["key"], files["certificate"], "--add-cert-file", files["authorities"]


def causes(node):
    return [event["cause"] for event in trail(node.catalog) if event["action"] == "rejected"]


def test_an_unknown_title_a_known_one_elsewhere_and_a_wrong_called_title_are_rejected_and_audited(course, tmp_path):
    plan = [course.folder / "rtplan.dcm"]
    peers = [{"ae_title": "STORESCU", "address": "127.0.0.0/30"}, {"ae_title": "TPS", "address": "192.0.2.1"}]
    with listening(tmp_path / "node", peers=peers) as node:
        assert storescu(node.config.port, plan, calling="STRANGER") != 0
        assert storescu(node.config.port, plan, calling="TPS") != 0
        assert storescu(node.config.port, plan, called="ANOTHER") != 0
        assert status(node.catalog)["instances"] == 0
        assert storescu(node.config.port, plan) == 0
        wait_for(lambda: len(set(causes(node))) == 2, "the audit", 10)
        assert set(causes(node)) == {"it is not among the peers", "it called 'ANOTHER', and this is 'DICOMNODE'"}


def test_tls_needs_a_valid_certificate_of_our_authority_and_a_silent_caller_blocks_nobody(course, tmp_path, pki):
    plan = course.folder / "rtplan.dcm"
    with listening(tmp_path / "node", peers=PEERS, tls=pki.node) as node:
        port = node.config.port
        assert dcmtk_store(port, plan, "--anonymous-tls", "--add-cert-file", pki.peer["authorities"]) != 0
        assert wait_for(lambda: causes(node), "the audit", 10) == [
            "the TLS handshake failed (peer did not return a certificate)"
        ]
        for options in ((), as_client(pki.foreign), as_client(pki.expired), (*as_client(pki.peer), "-aet", "OTHER")):
            assert dcmtk_store(port, plan, *options) != 0
        assert status(node.catalog)["instances"] == 0
        with socket.create_connection((LOOPBACK, port)):
            assert dcmtk_store(port, plan, *as_client(pki.peer)) == 0
        assert status(node.catalog)["instances"] == 1


def test_the_plain_port_is_only_for_peers_that_are_excused_from_tls(course, tmp_path, pki):
    plain, plan = free_port(), [course.folder / "rtplan.dcm"]
    peers = [*PEERS, {"ae_title": "OLD_TPS", "address": LOOPBACK, "tls": False}]
    with listening(tmp_path / "node", peers=peers, tls=pki.node | {"plain_port": plain}):
        assert (storescu(plain, plan) != 0, storescu(plain, plan, calling="OLD_TPS")) == (True, 0)


@pytest.mark.parametrize(
    ("theirs", "ours", "cause"),
    [
        ("foreign", "node", "unable to get local issuer"),
        ("elsewhere", "node", "IP address mismatch"),
        ("expired", "node", "has expired"),
        ("peer", "foreign", "may not trust our certificate"),
    ],
)
def test_we_call_only_a_server_that_proves_who_it_is(tmp_path, pki, theirs, ours, cause):
    with listening(tmp_path / "other", tls=getattr(pki, theirs)) as other, pytest.raises(Unavailable, match=cause):
        echo(Config(tls=getattr(pki, ours)), Remote(ae_title="DICOMNODE", host=LOOPBACK, port=other.config.port))


def test_a_course_goes_from_orthanc_and_back_in_tls(node, serve, course, tmp_path, pki):
    course.add_cbct()
    port = free_port()
    settings = {
        "DicomTlsEnabled": True,
        "DicomTlsCertificate": str(pki.peer["certificate"]),
        "DicomTlsPrivateKey": str(pki.peer["key"]),
        "DicomTlsTrustedCertificates": str(pki.peer["authorities"]),
        "DicomModalities": {"dicomnode": {"AET": "DICOMNODE", "Host": LOOPBACK, "Port": 0, "UseDicomTls": True}},
    }
    to = {"ae_title": "ORTHANC", "host": LOOPBACK, "port": port}
    with orthanc(tmp_path / "orthanc", port, node.port, **settings) as call, serve(to, tls=pki.node):
        files = list(course.folder.rglob("*.dcm"))
        for file in files:
            call("/instances", file.read_bytes())
        call("/modalities/dicomnode/store", call("/studies")[0].encode())
        node.case("accumulate", "sent")
        assert len(call("/instances")) == len(files) + 3


def test_check_config_tries_the_certificate_and_tells_of_its_end(cli, tmp_path, pki):
    def check(files):
        (tmp_path / "node.toml").write_text("[tls]\n" + "\n".join(f'{key} = "{v.name}"' for key, v in files.items()))
        return cli("check-config", "--config", tmp_path / "node.toml", "--data-dir", tmp_path / "data", "--json")

    assert "Anyone on this machine can read" in check(pki.node).json["notes"][0]
    pki.node["key"].chmod(0o600)
    assert check(pki.node).json["notes"] == []
    assert "certificate ended on" in check(pki.expired).refusal
    assert "Renew it" in check(pki.ending).json["notes"][0]
    assert "key values mismatch" in check(pki.node | {"key": pki.peer["key"]}).refusal
    assert "No such file" in check(pki.node | {"authorities": tmp_path / "gone.pem"}).refusal
    assert not (tmp_path / "data").exists()


def test_associations_past_the_limit_are_told_to_come_back_and_idle_ones_are_ended(tmp_path):
    with listening(tmp_path / "node", max_associations=2, idle_seconds=1) as node:
        first, second, third = (node.associate(ECHO) for _ in range(3))
        assert (first.is_established, second.is_established, third.is_rejected) == (True, True, True)
        assert (third.acceptor.primitive.result, third.acceptor.primitive.diagnostic) == (2, 2)
        wait_for(lambda: first.is_aborted and second.is_aborted, "the idle ones to be ended", 20)
        assert wait_for(lambda: node.associate(ECHO).is_established, "room", 20)


def test_a_strangers_open_connections_leave_room_for_the_peers(tmp_path):
    peers = [{"ae_title": "PYNETDICOM", "address": LOOPBACK}]
    with listening(tmp_path / "node", peers=peers, max_associations=1) as node, ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(socket.create_connection((LOOPBACK, node.config.port), 5, ("127.0.0.2", 0)))
        assert node.associate(ECHO).send_c_echo().Status == 0


@pytest.mark.parametrize(("length", "idle"), [(2**31, 60), (100, 1)], ids=["too long", "stops half way"])
def test_a_pdu_that_is_too_long_or_stops_half_way_ends_its_connection(tmp_path, length, idle):
    with listening(tmp_path / "node", idle_seconds=idle) as node:
        with socket.create_connection((LOOPBACK, node.config.port), 20) as connection:
            connection.sendall(struct.pack(">BBL", 1, 0, length))
            assert connection.recv(1) == b""
        assert node.associate(ECHO).send_c_echo().Status == 0


def test_an_object_past_the_configured_size_is_refused_and_shown(tmp_path):
    large = builders.dose(tmp_path / "large.dcm", builders.slope, range(8), size=(200, 200), spacing=(0.1, 0.1))
    with listening(tmp_path / "node", max_object_mb=1) as node:
        assert node.send(tmp_path / "large.dcm")[0].Status == 0xC000
        (case,) = node.cases()
    assert (case["state"], case["patient_id"]) == ("held", large.PatientID)
    assert "Raise max_object_mb" in case["reason"]
