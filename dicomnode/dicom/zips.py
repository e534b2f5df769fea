"""The DICOM objects in a zip file, and in the zip files inside it, unpacked under names of our own."""

import io
import lzma
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from dicomnode.dicom import limits
from dicomnode.dicom.encoding import looks_like_dicom
from dicomnode.errors import Refusal

DOCUMENTS = (".docx", ".npz", ".odp", ".ods", ".odt", ".pptx", ".xlsm", ".xlsx")  # are zip files too
# Not bzip2: zipfile expands each read of it whole, and 4 kB can hold gigabytes.
METHODS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA
# What zipfile raises for malformed bytes. A false offset gives OSError, and a name that is not UTF-8 ValueError.
FAULTS = zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, OverflowError, RuntimeError, ValueError
STEP_BYTES = 2**14


def is_zip(start: bytes, name: str) -> bool:
    return start[:4] == b"PK\x03\x04" and start[128:132] != b"DICM" and not name.lower().endswith(DOCUMENTS)


def is_named_dicom(name: str) -> bool:
    """macOS puts a file's attributes beside it, under its name with ._ in front."""
    path = PurePosixPath(name.replace("\\", "/"))
    return path.suffix.lower() == ".dcm" and not path.name.startswith("._") and "__MACOSX" not in path.parts


def unzipped(file: Path, scratch: Path) -> Iterator[tuple[Path | None, str]]:
    """Each member's copy, or None where it is not meant to be DICOM, and its name for messages."""
    return _Unpacking(file, scratch).members(file, str(file), 1)


class _Archive(io.BufferedReader):
    """Counts the directory's entries as zipfile reads it, which is in one piece and before it builds them all."""

    def read(self, size: int | None = -1) -> bytes:
        content = super().read(size)
        limits.MEMBERS.check(content.count(b"PK\x01\x02"), str(self.name))
        return content


class _Unpacking:
    """The zip files inside one count towards its limits."""

    def __init__(self, file: Path, scratch: Path) -> None:
        self._file, self._folder = file, Path(tempfile.mkdtemp(dir=scratch))
        self._members = self._bytes = self._copies = 0

    def members(self, file: Path, name: str, depth: int) -> Iterator[tuple[Path | None, str]]:
        limits.ZIP_NESTING.check(depth, str(self._file))
        try:
            with _Archive(io.FileIO(file)) as stream, zipfile.ZipFile(stream) as archive:
                self._members += len(archive.infolist())
                limits.MEMBERS.check(self._members, str(self._file))
                members = [member for member in archive.infolist() if not member.filename.endswith("/")]
                starts = [_start(archive, member, name) for member in members]
                zips = [is_zip(start, member.filename) for member, start in zip(members, starts, strict=True)]
                wanted = [
                    zipped or looks_like_dicom(start) or is_named_dicom(member.filename)
                    for member, start, zipped in zip(members, starts, zips, strict=True)
                ]
                self._allow(sum(member.file_size for member, want in zip(members, wanted, strict=True) if want))
                if not any(wanted):
                    yield None, name
                    return
                for member, want, zipped in zip(members, wanted, zips, strict=True):
                    own = f"{member.filename} in {name}"
                    if zipped:
                        yield from self.members(self._copy(archive, member), own, depth + 1)
                    elif want:
                        limits.OBJECT.check(member.file_size, own)
                        yield self._copy(archive, member), own
                    else:
                        yield None, own
        except FAULTS as error:
            raise Refusal(
                f"{name} cannot be unzipped: {error}. If it was cut short, copy it again. If not, unpack it."
            ) from error

    def _allow(self, size: int) -> None:
        """zipfile gives no more of a member than the size that the directory claims."""
        self._bytes += size
        limits.UNZIPPED.check(self._bytes, str(self._file))
        if self._bytes > limits.ANY_EXPANSION_BYTES:
            limits.EXPANSION.check(self._bytes / self._file.stat().st_size, str(self._file))

    def _copy(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Path:
        self._copies += 1
        target = self._folder / f"{self._copies}.dcm"
        with archive.open(member) as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy, STEP_BYTES)
        return target


def _start(archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str) -> bytes:
    if member.flag_bits & 1:
        raise Refusal(f"{name} is encrypted. Unpack it with its password, and give the folder.")
    if member.compress_type not in METHODS:
        method = zipfile.compressor_names.get(member.compress_type, member.compress_type)  # type: ignore[attr-defined]
        raise Refusal(f"{name} is packed by method {method}, which is not read. Unpack it, and give the folder.")
    with archive.open(member) as source:
        return source.read(132)
