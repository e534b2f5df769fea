"""Folders that appear whole or not at all, and survive a power cut once they have."""

import errno
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from pydicom import Dataset

from dicomnode.dicom.writing import fit_character_set
from dicomnode.errors import Refusal

PARTIAL = ".partial"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A hidden folder to fill, which becomes `folder` if the block ends without an error."""
    folder = folder.resolve()
    try:
        is_taken = folder.exists() and any(folder.iterdir())
    except OSError as error:
        raise Refusal(f"{folder} cannot be written: {error.strerror}. Name another folder.") from error
    if is_taken:
        raise Refusal(f"{folder} is not empty, and results are never overwritten. Name a new folder.")
    with _staging(folder) as staging:
        yield staging
        _settle(staging, folder)


@contextmanager
def staged_once(folder: Path) -> Iterator[Path]:
    """For a folder whose name says what it holds. If another process has made it meanwhile, that one stands."""
    with _staging(folder) as staging:
        yield staging
        try:
            _settle(staging, folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    staging = folder.with_name(f".{folder.name[:100]}.{secrets.token_hex(4)}{PARTIAL}")
    try:
        staging.mkdir(parents=True)
    except OSError as error:
        raise Refusal(f"{folder} cannot be written: {error.strerror}. Name another folder.") from error
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _settle(staging: Path, folder: Path) -> None:
    for path in (*staging.rglob("*"), staging):
        sync(path)
    staging.rename(folder)
    sync(folder.parent)


def save_object(source: Dataset | Path, folder: Path) -> None:
    """As MODALITY_SERIESNUMBER/UID.dcm. One that was saved so before is linked, and takes no more room."""
    if isinstance(source, Path):
        target = folder / source.parent.name / source.name
    else:
        target = folder / f"{source.Modality}_{source.SeriesNumber}" / f"{source.SOPInstanceUID}.dcm"
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(source, Path):
        target.hardlink_to(source)
    else:
        fit_character_set(source)
        source.save_as(target, enforce_file_format=True)


def write_whole(path: Path, content: bytes) -> None:
    """The file is the old one or the new one, whenever the power goes."""
    staging = path.with_name(f".{path.name}{PARTIAL}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        staging.write_bytes(content)
        sync(staging)
        staging.replace(path)
    except OSError as error:
        raise Refusal(f"{path} cannot be written: {error.strerror}.") from error


@contextmanager
def resumable(folder: Path) -> Iterator[None]:
    """A folder that is new, or that an earlier run of ours began, held against a second run."""
    mark = folder / ".resumable"
    try:
        if folder.exists() and any(folder.iterdir()) and not mark.exists():
            raise Refusal(f"{folder} is not empty, and holds no run to go on with. Name a new folder.")
        folder.mkdir(parents=True, exist_ok=True)
        mark.touch()
        lock = FileLock(folder / ".lock", timeout=0).acquire()
    except Timeout as error:
        raise Refusal(f"Another run is using {folder}. Wait for it, or name another folder.") from error
    except OSError as error:
        raise Refusal(f"{folder} cannot be written: {error.strerror}. Name another folder.") from error
    with lock:
        yield
