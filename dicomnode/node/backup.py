"""A backup is a data folder with an SQLite catalog, whatever the node's database, and a list of checksums."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from sqlalchemy import func, select

from dicomnode import __version__
from dicomnode.errors import Refusal
from dicomnode.node import audit, retention
from dicomnode.node.catalog import RESTORING, SQLITE, Catalog, lock
from dicomnode.node.tables import Base, Discard, Folder, Instance, Job, Process
from dicomnode.pipelines.staging import checksum, staged, sync, write_whole

MANIFEST = "backup.json"
TABLES = [t for t in Base.metadata.sorted_tables if t not in (Process.__table__, Folder.__table__, Discard.__table__)]


def back_up(catalog: Catalog, out: Path) -> tuple[int, list[str]]:
    """Of a node that may be running. Returns the number of files, and the objects that are gone or damaged here.

    The catalog is copied first, as of one moment. The files that it names are whole by then, and never change.
    """
    if out.resolve().is_relative_to(catalog.folder):
        raise Refusal(f"{out} is inside the data folder. Name a folder on another disk.")
    if not out.resolve().parent.is_dir():
        raise Refusal(f"{out.resolve().parent} does not exist. Make it, or check that it is mounted.")
    try:
        with retention.pause(catalog.folder, -1) as pause, staged(out) as folder:
            if os.geteuid() == 0:  # the node needs this lock too
                os.chown(pause.lock_file, catalog.folder.stat().st_uid, -1)
            copy = Catalog(folder, create=True)
            _copy_tables(catalog, copy)
            with copy.transaction() as session:
                objects = list(session.scalars(select(Instance.header["path"].as_string())))
                entries = [catalog.result_of(job) for job in session.scalars(select(Job.id))]
            copy.engine.dispose()
            entries += catalog.folder.glob("fractions/[!.]*")
            others = [str(p.relative_to(catalog.folder)) for entry in entries for p in entry.rglob("*") if p.is_file()]
            here = [name for name in objects if (catalog.folder / name).exists()]
            files = dict(_copy_files(catalog.folder, folder, [*here, *others])) | {SQLITE: checksum(folder / SQLITE)}
            damaged = [name for name in objects if files.get(name) != Path(name).stem]
            manifest = {"version": __version__, "sha256": files, "damaged": damaged}
            (folder / MANIFEST).write_text(json.dumps(manifest, indent=0))
    except OSError as error:
        raise Refusal(
            f"The backup could not be made: {error.strerror} ({error.filename2 or error.filename or out})."
        ) from error
    with catalog.transaction() as session:
        audit.record(session, "backup", audit.operator(), to=str(out.resolve()), files=len(files))
    return len(files), damaged


def restore_from(backup: Path, folder: Path, database: str | None) -> tuple[int, list[str]]:
    """Into an empty folder and, with PostgreSQL, an empty database. Returns what `back_up` did."""
    try:
        manifest = json.loads((backup / MANIFEST).read_bytes())
        files, damaged = manifest["sha256"], manifest["damaged"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Refusal(f"{backup} has no readable {MANIFEST}. Give a folder that `dicomnode backup` wrote.") from error
    if SQLITE not in files or any(Path(name).is_absolute() or ".." in Path(name).parts for name in files):
        raise Refusal(f"{backup / MANIFEST} has been changed. Use another backup.")
    if folder.exists() and folder.stat().st_uid != os.geteuid():
        raise Refusal(f"{folder} belongs to another user, who could not read what is restored. Run this as its owner.")
    with lock(folder):
        if {entry.name for entry in folder.iterdir()} - {"node.lock", "lost+found"}:
            raise Refusal(f"{folder} is not empty, and a restore overwrites nothing. Give an empty data folder.")
        write_whole(folder / RESTORING, b"")
        sync(folder)
        try:
            _fill(backup, folder, database, files)
        except Refusal:
            for entry in (e for e in folder.iterdir() if e.name not in ("node.lock", "lost+found", RESTORING)):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
            (folder / RESTORING).unlink()
            raise
        (folder / RESTORING).unlink()
        sync(folder)
    return len(files), damaged


def check_not_restoring(folder: Path) -> None:
    if (folder / RESTORING).exists():
        raise Refusal(f"A restore into {folder} was cut off. Empty the folder and the database, and restore again.")


def _fill(backup: Path, folder: Path, database: str | None, files: dict[str, str]) -> None:
    try:
        for name, found in _copy_files(backup, folder, files):
            if found != files[name]:
                raise Refusal(f"{backup / name} has changed since the backup was made. Use another backup.")
        for path in folder.rglob("*"):
            sync(path)
    except OSError as error:
        raise Refusal(f"The backup could not be restored: {error.strerror} ({error.filename or folder}).") from error
    catalog = Catalog(folder, create=True)  # in this version's format
    with catalog.transaction() as session:
        audit.record(session, "restore", audit.operator(), source=str(backup.resolve()))
    catalog.engine.dispose()
    if database:
        with tempfile.TemporaryDirectory(dir=folder) as aside:
            (folder / SQLITE).rename(Path(aside, SQLITE))
            source, target = Catalog(Path(aside)), Catalog(folder, True, database)
            _copy_tables(source, target)
            for each in (source, target):
                each.engine.dispose()


def _copy_tables(source: Catalog, target: Catalog) -> None:
    with source.engine.connect() as reading, target.engine.begin() as writing:
        in_sqlite = source.engine.name == "sqlite"
        reading.exec_driver_sql("BEGIN" if in_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        for table in TABLES:
            for rows in reading.execute(select(table).execution_options(yield_per=1000)).mappings().partitions():
                writing.execute(table.insert(), [dict(row) for row in rows])
            if target.engine.name == "postgresql" and (number := table.autoincrement_column) is not None:
                sequence = func.pg_get_serial_sequence(table.name, number.name)
                writing.execute(select(func.setval(sequence, func.max(number))))


def _copy_files(source: Path, target: Path, names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """With each copy's checksum. The results of a course share their fractions' files, and so do the copies."""
    copied: dict[int, tuple[Path, str]] = {}
    for name in dict.fromkeys(names):
        found, copy = (source / name).stat(), target / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if found.st_nlink > 1 and found.st_ino in copied:
            copy.hardlink_to(copied[found.st_ino][0])
        else:
            copied[found.st_ino] = copy, checksum(shutil.copyfile(source / name, copy))
        yield name, copied[found.st_ino][1]
