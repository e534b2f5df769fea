"""A PostgreSQL server of our own, on loopback."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.real_data import missing
from tests.servers import LOOPBACK, free_port, wait_for


class Server:
    def __init__(self, folder):
        found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        if not found:
            missing("Debian's postgresql")
        self.programs, self.folder, self.port, self.numbers = found[-1].parent, folder, free_port(), itertools.count()
        self.owner = {"user": "postgres", "group": "postgres"} if os.getuid() == 0 else {}  # it refuses to be root
        if self.owner:
            shutil.chown(folder, **self.owner)
        command = [self.programs / "initdb", "--auth=trust", "--username=test", "--no-sync", "--encoding=UTF8", "."]
        subprocess.run(command, cwd=folder, check=True, capture_output=True, **self.owner)

    def start(self):
        command = [self.programs / "postgres", "-D", ".", "-h", LOOPBACK, "-p", str(self.port), "-k", ""]
        self.process = subprocess.Popen(command, cwd=self.folder, stderr=subprocess.DEVNULL, **self.owner)
        self.wait()

    def wait(self):
        ready = [self.programs / "pg_isready", "--quiet", "-h", LOOPBACK, "-p", str(self.port), "-U", "test"]
        wait_for(lambda: subprocess.run(ready, check=False).returncode == 0, "PostgreSQL to start", 60)

    def stop(self):
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait(60)

    def new_database(self):
        url, name = f"postgresql://test@{LOOPBACK}:{self.port}", f"node_{next(self.numbers)}"
        with psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{url}/{name}"


@contextmanager
def postgresql():
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.stop()
