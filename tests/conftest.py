import json
import os
import signal
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import hypothesis
import pytest

from dicomnode.cli.main import main
from dicomnode.node import logs, loops
from dicomnode.node.config import Config
from dicomnode.node.daemon import running
from tests import builders, stand_in
from tests.postgresql import postgresql
from tests.servers import Node

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=25)
hypothesis.settings.load_profile("seeded")
SLOWEST = [
    "test_node",
    "test_faults",
    "test_install",
    "test_breathing_course",
    "test_course_with_dcmtk",
    "test_learning",
    "test_lung_with_orthanc",
    "test_measured",
]


def pytest_collection_modifyitems(items):
    """Those go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: SLOWEST.index(item.path.stem) if item.path.stem in SLOWEST else len(SLOWEST))


@dataclass
class Outcome:
    status: int
    out: str
    error: str

    @property
    def json(self):
        assert self.status == 0, self.error
        return json.loads(self.out)

    @property
    def refusal(self):
        assert self.status == 2, self.out
        assert len(self.error.splitlines()) == 1
        return self.error


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command through the real entry point, in this process."""

    monkeypatch.setattr(logs, "start_logging", lambda log_format: None)  # pytest keeps the log

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["dicomnode", *map(str, arguments)])
        handlers, mask = {n: signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT)}, os.umask(0o022)
        with pytest.raises(SystemExit) as ended:
            main()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        os.umask(mask)
        return Outcome(ended.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture
def in_torch(monkeypatch):
    """A context in which the CPU runs the torch twins of the kernels, as a GPU does."""

    @contextmanager
    def twins():
        with monkeypatch.context() as patch:
            for name, module in list(sys.modules.items()):
                if name.startswith("dicomnode.") and hasattr(module, "compiles"):
                    patch.setattr(module, "compiles", lambda *_: False)
            yield

    return twins


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path)
    yield node
    if node.process and node.process.poll() is None:
        node.stop()


@pytest.fixture
def runs(monkeypatch):
    return stand_in.install(monkeypatch)


@pytest.fixture
def serve(node, runs, monkeypatch):
    """Runs `node` in this process, with a stand-in for the registration and only the route for courses."""
    monkeypatch.setattr(loops, "TICK_SECONDS", 0.05)

    def run(*destinations, **options):
        usual = {"port": node.port, "data_dir": node.data, "database": node.database, "quiet_seconds": 0.5}
        usual |= {"routes": [{"pipeline": "accumulate"}], "web": {"enabled": False}}
        return running(Config(**usual | options, destinations=destinations))

    return run


@pytest.fixture(scope="session")
def database_server():
    with postgresql() as server:
        yield server


@pytest.fixture
def course(tmp_path):
    """A small planning set, to which a test adds CBCTs."""
    return builders.Course(tmp_path / "input")


@pytest.fixture
def accumulate(cli, course, tmp_path):
    def run(*options, out="out"):
        outcome = cli("accumulate", course.folder, "--out", tmp_path / out, *options)
        assert outcome.status == 0, outcome.error
        return json.loads((tmp_path / out / "summary.json").read_text())

    return run
