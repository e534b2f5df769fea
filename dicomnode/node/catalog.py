"""The data folder and its database: SQLite in the folder, or PostgreSQL where several machines share it."""

from __future__ import annotations

import os
import secrets
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import alembic.command
import alembic.config
import filelock
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError
from sqlalchemy import URL, Engine, create_engine, event, make_url, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import sessionmaker

from dicomnode.errors import Refusal
from dicomnode.node.tables import Event, Folder
from dicomnode.pipelines.staging import sync, write_whole

SQLITE, MARK, RESTORING = "catalog.sqlite", "postgresql.mark", "restoring"
# A server that has vanished must become an error within a minute, and not a wait without end.
POSTGRESQL = {"connect_timeout": 10, "tcp_user_timeout": 60_000, "keepalives_idle": 30, "client_encoding": "utf8"}


class Catalog:
    """Only the holder of the folder's `lock` may `create` it, which also brings it to this version's format."""

    def __init__(self, folder: Path, create: bool = False, database: str | None = None) -> None:
        self.folder, self.database = folder, database
        self.storing = threading.Lock()  # an object is catalogued under it, and deleted under it
        if not check_folder(folder, database) and not create:
            raise Refusal(f"No node has used {folder}. Give the --data-dir or --config that `serve` was given.")
        self.engine = _engine(make_url(database) if database else URL.create("sqlite", database=str(folder / SQLITE)))
        self.transaction = sessionmaker(self.engine, expire_on_commit=False).begin
        try:
            if create:
                migrate(self.engine)
            elif _revision(self.engine) != ScriptDirectory.from_config(_alembic()).get_current_head():
                with lock(folder, "A node of another version is using {}. Restart it, or use that version."):
                    migrate(self.engine)
            if database:
                self._check_mark(create)
        except DBAPIError as error:
            cause = str(error.orig).partition("\n")[0].rstrip(".")
            raise Refusal(f"The catalog, {self.engine.url.set(query={})}, cannot be opened: {cause}.") from error

    def result_of(self, job_id: str) -> Path:
        return self.folder / "results" / job_id

    def log_of(self, job_id: str) -> Path:
        return self.folder / "logs" / f"{job_id}.log"

    @property
    def is_mounted(self) -> bool:
        return os.access(self.folder / (MARK if self.database else SQLITE), os.R_OK)

    @property
    def free_gb(self) -> float:
        return shutil.disk_usage(self.folder).free / 1e9

    def _check_mark(self, create: bool) -> None:
        """The database gets its mark before the folder does, so that a crash in between leaves no doubt."""
        file = self.folder / MARK
        is_new = create and not file.exists()
        with self.transaction() as session:
            mark = session.scalar(select(Folder.mark))
            if is_new and mark is None:
                session.add(Folder(mark=(mark := secrets.token_hex(16))))
            is_new = is_new and session.scalar(select(Event.id).limit(1)) is None
        if is_new and mark:
            write_whole(file, mark.encode())
            sync(self.folder)
        elif not file.exists() and (self.folder / RESTORING).exists():
            raise Refusal("The database is not empty, and a restore overwrites nothing. Give an empty one.")
        if not file.exists() or file.read_text() != mark:
            raise Refusal(
                f"The database is not the catalog of {self.folder}. Check `database` and `data_dir`, and that the "
                "shared folder is mounted."
            )


def check_folder(folder: Path, database: str | None) -> bool:
    """Whether a node has used it. An empty catalog beside a full folder would forget every course."""
    try:
        in_sqlite, in_postgresql = (folder / SQLITE).exists(), (folder / MARK).exists()
    except OSError as error:
        raise Refusal(f"{folder} cannot be read: {error.strerror}. Run this as the node's user.") from error
    if in_sqlite and database:
        raise Refusal(f"{folder} has its catalog in SQLite. To move it, `backup` it and `restore` to a new folder.")
    if in_postgresql and not database:
        raise Refusal(f"{folder} has its catalog in PostgreSQL. Give the --config that names the `database`.")
    if not (in_sqlite or in_postgresql) and (folder / "objects").exists() and not (folder / RESTORING).exists():
        raise Refusal(f"{folder} has objects, but its catalog is gone. Restore a backup, or `send` them to a new node.")
    return in_sqlite or in_postgresql


@contextmanager
def lock(
    folder: Path, if_taken: str = "Another node is using {}. Stop it, or give another --data-dir."
) -> Iterator[None]:
    """The folder for this process alone. One that is new or empty is closed to other users."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if all(entry.name == "lost+found" for entry in folder.iterdir()) and folder.stat().st_uid == os.getuid():
            folder.chmod(0o700)
        held = filelock.FileLock(folder / "node.lock", timeout=0).acquire()
    except filelock.Timeout as error:
        raise Refusal(if_taken.format(folder)) from error
    except OSError as error:
        raise Refusal(
            f"{folder} cannot be written: {error.strerror}. Check who owns its files, or give another --data-dir."
        ) from error
    with held:
        yield


def migrate(engine: Engine) -> None:
    config = _alembic()
    with engine.begin() as connection:
        if engine.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")  # sqlite3 opens no transaction for DDL by itself
        config.attributes["connection"] = connection
        try:
            alembic.command.upgrade(config, "head")
        except CommandError as error:
            raise Refusal(f"The data folder was written by a newer dicomnode ({error}). Upgrade.") from error


def _alembic() -> alembic.config.Config:
    config = alembic.config.Config()
    config.set_main_option("script_location", "dicomnode.node:migrations")
    return config


def _revision(engine: Engine) -> str | None:
    with engine.connect() as connection:
        return MigrationContext.configure(connection).get_current_revision()


def _engine(url: URL) -> Engine:
    """A commit returns once it is on disk, whatever the server's default."""
    if url.get_backend_name() == "sqlite":
        options: dict[str, Any] = {"timeout": 60}
        settings = ["PRAGMA journal_mode = WAL", "PRAGMA synchronous = FULL", "PRAGMA foreign_keys = ON"]
    else:
        options, settings = POSTGRESQL, ["SET synchronous_commit = on"]
    engine = create_engine(url, connect_args=options, hide_parameters=True, pool_pre_ping=options is POSTGRESQL)

    @event.listens_for(engine, "connect")
    def _make_durable(connection: Any, _: object) -> None:
        for setting in settings:
            connection.execute(setting)
        connection.commit()

    return engine
