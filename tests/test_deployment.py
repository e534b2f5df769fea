"""The files in docker/, as far as they can be checked without a Docker engine or a running systemd."""

import base64
import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
import urllib.error
import urllib.request
from configparser import ConfigParser
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from ipaddress import ip_network
from pathlib import Path
from threading import Thread

import pytest
import yaml

from dicomnode.node.checks import remarks
from dicomnode.node.config import Config, load_config
from tests import snippets
from tests.real_data import ROOT, program
from tests.servers import LOOPBACK, _peer, free_port, wait_for

DOCKER = ROOT / "docker"
LAYOUTS = ["with-orthanc", "with-workers"]
UNITS = {"dicomnode.service": "serve", "dicomnode-worker@.service": "worker"}
PASSWORD = "only-for-this-test"
PASSWORDS = {"ORTHANC_PASSWORD": PASSWORD, "POSTGRES_PASSWORD": PASSWORD}


def instructions(dockerfile=DOCKER / "Dockerfile"):
    """The last of each kind, which is the final image's."""
    lines = dockerfile.read_text().replace("\\\n", "").splitlines()
    return dict(line.split(" ", 1) for line in lines if line and not line.startswith("#"))


IMAGE = instructions()
IMAGE_ENV = dict(pair.split("=") for pair in IMAGE["ENV"].split())


def compose(layout, *files, variables=PASSWORDS):
    options = [word for name in ("compose.yaml", *files) for word in ("--file", name)]
    command = [program("docker-compose"), *options, "config"]
    environment = {"PATH": os.defpath} | variables
    return subprocess.run(command, cwd=DOCKER / layout, env=environment, capture_output=True, text=True, check=False)


def written(layout):
    return yaml.safe_load((DOCKER / layout / "compose.yaml").read_text())


def unit(name):
    parser = ConfigParser(interpolation=None)
    parser.read_string((DOCKER / "systemd" / name).read_text())
    return parser["Service"]


def arguments(service):
    """What follows `dicomnode` in a container."""
    name, *rest = json.loads(IMAGE["ENTRYPOINT"]) + service.get("command", json.loads(IMAGE["CMD"]))
    assert name == "dicomnode"
    return rest


class Here:
    """Stands in for the containers: addresses become loopback, ports free ones, and /var/lib a folder."""

    def __init__(self, folder):
        self.folder, self.ports = folder, {port: free_port() for port in (11112, 9112, 8112, 4242, 8042)}

    def mapped(self, text):
        text = re.sub(r"172\.29\.\d+\.\d+|0\.0\.0\.0", LOOPBACK, text)
        text = re.sub(r"\b(11112|9112|8112|4242|8042)\b", lambda port: str(self.ports[int(port[0])]), text)
        return text.replace("/var/lib", str(self.folder))

    def copy(self, file):
        (self.folder / file.name).write_text(self.mapped(file.read_text()))
        return self.folder / file.name

    def is_healthy(self):
        _, *options = json.loads(self.mapped(IMAGE["HEALTHCHECK"].partition("CMD")[2]))
        return subprocess.run([sys.executable, *options], capture_output=True, check=False).returncode == 0

    def get(self, port, path, body=None, password=None):
        login = {"Authorization": f"Basic {base64.b64encode(f'orthanc:{password}'.encode()).decode()}"}
        request = urllib.request.Request(f"http://{LOOPBACK}:{self.ports[port]}{path}", body, login if password else {})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)

    @contextmanager
    def started(self, words, config, until):
        log, environment = self.folder / f"{words[0]}.log", os.environ | {"DICOMNODE_CONFIG": str(config)}
        with log.open("w") as stream:
            process = subprocess.Popen([sys.executable, "-m", "dicomnode", *words], env=environment, stderr=stream)
        try:
            wait_for(lambda: process.poll() is not None or (log.read_text() and until()), words[0], 120)
            assert process.poll() is None, log.read_text()
            yield
        finally:
            process.terminate()
            status = process.wait(30)
        assert status == 0, log.read_text()


@pytest.fixture
def here(tmp_path):
    return Here(tmp_path)


def test_the_build_context_is_the_package_and_nothing_else():
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    everything, *exceptions = (line for line in lines if not line.startswith("#"))
    assert everything == "*"
    context = {path for line in exceptions for path in ROOT.glob(line.removeprefix("!"))}
    listed = [program("git"), "ls-files", "--cached", "--others", "--exclude-standard", "dicomnode", "models"]
    package = subprocess.run(listed, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split()
    needed = [*package, "LICENSE", "README.md", "constraints.txt", "pyproject.toml", "setup.cfg"]
    assert context == {ROOT / name for name in needed if (ROOT / name).exists()}


def test_the_image_installs_the_clone_at_the_pinned_versions():
    installs = re.findall(r"pip install ([^&\n]*)", (DOCKER / "Dockerfile").read_text().replace("\\\n", ""))
    assert [install.split()[-1] for install in installs] == ["torch", "."]
    assert all("--constraint constraints.txt" in install for install in installs)


def test_no_image_runs_as_root():
    assert IMAGE["USER"] == "10001:10001"
    assert instructions(DOCKER / "with-orthanc/orthanc.Dockerfile")["USER"] == "orthanc"


@pytest.mark.parametrize(("status", "healthy"), [(200, True), (503, False)])
def test_the_health_check_follows_the_status_of_health(here, status, healthy):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status if self.path == "/health" else 404)
            self.end_headers()

    assert not here.is_healthy()
    with HTTPServer((LOOPBACK, here.ports[9112]), Handler) as server:
        Thread(target=server.handle_request, daemon=True).start()
        assert here.is_healthy() == healthy


@pytest.mark.parametrize("layout", LAYOUTS)
def test_compose_takes_the_files_but_only_with_a_password(layout):
    for done in (compose(layout), with_gpus := compose(layout, "compose.cuda.yaml")):
        assert done.returncode == 0, done.stderr
    assert "nvidia" in with_gpus.stdout
    assert re.search(r"(\w+): https://pypi.org/simple", with_gpus.stdout)[1] == IMAGE["ARG"].partition("=")[0]
    refused = compose(layout, variables=dict.fromkeys(PASSWORDS, ""))
    assert refused.returncode != 0
    assert "Put one into .env" in refused.stderr


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_node_keeps_its_data_in_a_volume_and_is_published_on_loopback_only(layout):
    services, config = written(layout)["services"], load_config(DOCKER / layout / "dicomnode.toml")
    assert all(port.startswith(f"{LOOPBACK}:") for service in services.values() for port in service.get("ports", ()))
    assert {int(port.split(":")[2]) for port in services["node"]["ports"]} == {
        config.port,
        config.monitoring.port,
        config.web.port,
    }
    assert config.host.is_unspecified
    assert config.data_dir.parent == Path(IMAGE_ENV["HOME"])
    for name in services.keys() & {"node", "worker"}:
        build = services[name]["build"]
        assert (DOCKER / layout / build["context"] / build["dockerfile"]).resolve() == DOCKER.resolve() / "Dockerfile"
        mounts = [f"data:{IMAGE_ENV['HOME']}", f"./dicomnode.toml:{IMAGE_ENV['DICOMNODE_CONFIG']}:ro"]
        assert services[name]["volumes"] == mounts
        assert services[name]["init"]
    (network,) = written(layout)["networks"]["dicom"]["ipam"]["config"]
    assert [peer.ae_title for peer in config.peers if peer.is_at(network["gateway"])] == ["STORESCU"]
    assert all(peer.address.subnet_of(ip_network(network["subnet"])) for peer in config.peers)


def test_the_node_and_orthanc_know_each_other_by_the_addresses_that_compose_gives_them():
    services, config = written("with-orthanc")["services"], load_config(DOCKER / "with-orthanc/dicomnode.toml")
    node, orthanc = (services[name]["networks"]["dicom"]["ipv4_address"] for name in ("node", "orthanc"))
    settings = json.loads(re.sub(r"(?m)^ *//.*", "", (DOCKER / "with-orthanc/orthanc.json").read_text()))
    assert settings["DicomModalities"] == {"dicomnode": [config.ae_title, node, config.port]}
    expected = settings["DicomAet"], orthanc, settings["DicomPort"]
    assert [(to.ae_title, to.host, to.port) for to in (*config.sources, *config.destinations)] == [expected] * 2
    assert [(peer.ae_title, orthanc, peer.port) for peer in config.peers if peer.is_at(orthanc)] == [expected]


def test_the_node_and_orthanc_answer_each_other_and_orthanc_wants_a_login(here, cli, monkeypatch):
    services, config = written("with-orthanc")["services"], here.copy(DOCKER / "with-orthanc/dicomnode.toml")
    (variable,) = services["orthanc"]["environment"]
    monkeypatch.setattr("tests.servers.DCMTK", os.environ | {variable: PASSWORD})
    command = [program("Orthanc"), here.copy(DOCKER / "with-orthanc/orthanc.json")]
    with (
        _peer(command, here.ports[8042], here.folder / "orthanc"),
        here.started(arguments(services["node"]), config, until=here.is_healthy),
    ):
        assert [found["problem"] for found in cli("echo", "--config", config, "--json").json] == [None]
        assert here.get(8042, "/modalities/dicomnode/echo", b"{}", PASSWORD) == {}
        for password in (None, "orthanc"):
            with pytest.raises(urllib.error.HTTPError, match="401"):
                here.get(8042, "/system", password=password)


def test_the_node_is_healthy_before_its_first_worker_which_then_joins(here, database_server):
    services, config = written("with-workers")["services"], here.copy(DOCKER / "with-workers/dicomnode.toml")
    server = services["postgres"]["environment"]
    url = f"postgresql://{server['POSTGRES_USER']}@postgres:5432/{server['POSTGRES_DB']}"
    assert tomllib.loads(config.read_text())["database"] == url
    assert services["worker"]["environment"]["PGPASSWORD"] == server["POSTGRES_PASSWORD"]
    assert services["worker"]["depends_on"] == {"node": {"condition": "service_healthy"}}
    assert services["worker"]["healthcheck"] == {"disable": True}
    config.write_text(config.read_text().replace(url, database_server.new_database()))

    def lacks_workers():
        return any("No worker" in problem for problem in here.get(9112, "/health")["problems"])

    with here.started(arguments(services["node"]), config, until=here.is_healthy):
        assert lacks_workers()
        with here.started(arguments(services["worker"]), config, until=lambda: not lacks_workers()):
            assert here.is_healthy()


@pytest.mark.parametrize("name", UNITS)
def test_systemd_finds_no_fault_in_the_unit_and_rates_it_as_confined(name, tmp_path):
    text, analyze = (DOCKER / "systemd" / name).read_text(), program("systemd-analyze")
    (tmp_path / name).write_text(text.replace("/opt/dicomnode/bin/dicomnode", sys.executable))  # it must exist
    verified = subprocess.run([analyze, "verify", tmp_path / name], capture_output=True, text=True, check=False)
    assert verified.returncode == 0
    assert "dicomnode" not in verified.stderr  # an unknown key is only a warning
    rate = [analyze, "security", "--offline=true", "--threshold=25", tmp_path / name]
    assert subprocess.run(rate, capture_output=True, check=False).returncode == 0


@pytest.mark.parametrize(("name", "command"), UNITS.items())
def test_the_unit_may_write_the_data_folder_and_outlives_a_computation(name, command):
    service, config = unit(name), load_config(DOCKER / "systemd/dicomnode.toml")
    assert shlex.split(service["ExecStart"]) == ["/opt/dicomnode/bin/dicomnode", command]
    assert service["Environment"] == f"DICOMNODE_CONFIG={IMAGE_ENV['DICOMNODE_CONFIG']}"
    assert config.data_dir.parent == Path("/var/lib", service["StateDirectory"])
    assert config.host.is_loopback
    assert (service["User"], service["OOMPolicy"]) == ("dicomnode", "continue")


def test_the_guides_configuration_is_valid_and_has_no_route_that_is_never_taken(tmp_path):
    blocks = [*snippets.blocks("pacs.md", "toml"), *snippets.blocks("tps.md", "toml")]
    (tmp_path / "guide.toml").write_text("\n".join(blocks))
    config = load_config(tmp_path / "guide.toml")
    assert config.titles == {Config().ae_title, "SYNTH_DEEP", "COURSE_HN"}
    assert [to.ae_title for to in config.destinations] == ["PACS", "ARCHIVE", "TPS"]
    assert any(config.host in peer.address for peer in config.peers)
    assert [remark for remark in remarks(config) if "unencrypted" not in remark] == []
