"""Folders that appear whole or not at all, and survive a power cut once they have."""

import errno
import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from filelock import FileLock, Timeout
from pydicom import Dataset

from dicomnode.dicom.slices import Slices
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


def save_object(source: Dataset | Slices | Path, folder: Path) -> list[Path]:
    """As MODALITY_SERIESNUMBER/UID.dcm. One that was saved so before is linked, and takes no more room."""
    if isinstance(source, Path):
        (series := folder / source.parent.name).mkdir(parents=True, exist_ok=True)
        (series / source.name).hardlink_to(source)
        return [series / source.name]
    dataset = source.shared if isinstance(source, Slices) else source
    (series := folder / f"{dataset.Modality}_{dataset.SeriesNumber}").mkdir(parents=True, exist_ok=True)
    if isinstance(source, Dataset):
        fit_character_set(source)
        source.save_as(target := series / f"{source.SOPInstanceUID}.dcm", enforce_file_format=True)
        return [target]
    for uid, pieces in source.files():
        with (series / f"{uid}.dcm").open("wb") as stream:
            stream.writelines(pieces)
    return [series / f"{uid}.dcm" for uid in source.uids]


@contextmanager
def saving(folder: Path) -> Iterator[Callable[[Dataset | Slices | Path], None]]:
    """`save_object`, while another thread waits for the disk, so that little is left to wait for at the end."""
    with ThreadPoolExecutor(1) as pool:
        waits: list[Iterator[None]] = []
        yield lambda source: waits.append(pool.map(sync, save_object(source, folder)))
        list(chain(*waits))  # the system tells of a failed write only once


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
