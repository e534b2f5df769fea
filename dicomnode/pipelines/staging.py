"""Folders that appear whole or not at all, and survive a power cut once they have."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydicom import Dataset

from dicomnode.errors import Refusal

PARTIAL = ".partial"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A hidden folder to fill, which becomes `folder` if the block ends without an error."""
    folder = folder.resolve()
    staging = folder.with_name(f".{folder.name[:100]}.{secrets.token_hex(4)}{PARTIAL}")
    try:
        if folder.exists() and any(folder.iterdir()):
            raise Refusal(f"{folder} is not empty, and results are never overwritten. Name a new folder.")
        staging.mkdir(parents=True)
    except OSError as error:
        raise Refusal(f"{folder} cannot be written: {error.strerror}. Name another folder.") from error
    try:
        yield staging
        for path in (*staging.rglob("*"), staging):
            sync(path)
        staging.rename(folder)
        sync(folder.parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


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
        source.save_as(target, enforce_file_format=True)
