"""The node and its peers as real processes, all on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from dicomnode.node.audit import trail
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.overview import status
from tests.real_data import ROOT, program

LOOPBACK = "127.0.0.1"
BUSY = ("receiving", "fetching", "queued", "running", "sending")
DCMTK = os.environ | {"TCP_NODELAY": "1"}


def free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, what, seconds=600):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return found


@contextmanager
def _peer(command, port, folder):
    folder.mkdir(parents=True, exist_ok=True)
    shim = folder.with_suffix(".so")
    subprocess.run([program("cc"), "-shared", "-fPIC", "-o", shim, Path(__file__).with_name("loopback.c")], check=True)
    with folder.with_suffix(".log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=DCMTK | {"LD_PRELOAD": str(shim)}, stdout=log, stderr=log)
    try:
        listening = f"0100007F:{port:04X} 00000000:0000 0A"
        wait_for(lambda: listening in Path("/proc/net/tcp").read_text(), f"{command[0]} to listen on loopback", 60)
        yield
    finally:
        process.terminate()
        process.wait()


def storescp(folder, port):
    return _peer([program("storescp"), "--aetitle", "STORESCP", "--disable-host-lookup", str(port)], port, folder)


def storescu(port, files, calling="STORESCU", called="DICOMNODE"):
    command = [program("storescu"), "--required", "--aetitle", calling, "--call", called, LOOPBACK, str(port), *files]
    return subprocess.run(command, env=DCMTK, capture_output=True, check=False).returncode


@contextmanager
def orthanc(folder, dicom_port, node_port, **more):
    """With the settings that we ship. Yields a function that calls its REST API."""
    settings = json.loads(re.sub(r"(?m)^//.*", "", (ROOT / "storescp_config/orthanc.json").read_text()))
    settings |= {"DicomPort": dicom_port, "HttpPort": free_port()} | more
    modality = settings["DicomModalities"]["dicomnode"]
    modality["Port" if isinstance(modality, dict) else 2] = node_port
    folder.with_suffix(".json").write_text(json.dumps(settings))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(path, body=None):
        with direct.open(f"http://{LOOPBACK}:{settings['HttpPort']}{path}", body) as response:
            return response.read() if path.endswith("/file") else json.load(response)

    with _peer([program("Orthanc"), folder.with_suffix(".json")], settings["HttpPort"], folder):
        yield call


class Node:
    """`dicomnode serve`, which may be stopped and started again on the same data."""

    def __init__(self, folder):
        self.data, self.log, self.port, self.process = folder / "data", folder / "node.log", free_port(), None
        self.database, self.web = None, {"port": free_port()}
        self.page = f"http://{LOOPBACK}:{self.web['port']}"

    def start(self, *options):
        started = self.logged().count("is listening")
        command = [sys.executable, "-m", "dicomnode", "serve", "--data-dir", self.data, "--port", str(self.port)]
        command += ["--web-port", str(self.web["port"])]
        with self.log.open("a") as log:
            self.process = subprocess.Popen([*command, "--quiet-seconds", "2", *options], stderr=log)
        wait_for(lambda: self.logged().count("is listening") > started or self.process.poll(), "the node to start")
        assert self.process.poll() is None, self.logged()

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60)

    def logged(self):
        return self.log.read_text() if self.log.exists() else ""

    def send(self, *paths, **titles):
        files = [file for path in paths for file in (sorted(path.rglob("*.dcm")) if path.is_dir() else [path])]
        assert storescu(self.port, files, **titles) == 0

    @contextmanager
    def catalog(self):
        catalog = Catalog(self.data, database=Config(database=self.database).database)
        try:
            yield catalog
        finally:
            catalog.engine.dispose()

    def status(self):
        with self.catalog() as catalog:
            return status(catalog)

    def events(self, *actions):
        with self.catalog() as catalog:
            return [event for event in trail(catalog) if event["action"] in actions]

    def case(self, pipeline, *states):
        """The pipeline's one case, once it is in one of the states. Fails if it comes to rest in another."""

        def reached():
            cases = self.status()["cases"]
            found = [case for case in cases if case["pipeline"] == pipeline and case["state"] in states]
            assert found or any(case["state"] in BUSY for case in cases), cases
            return found

        (case,) = wait_for(reached, f"{pipeline} to be {states}")
        return case
