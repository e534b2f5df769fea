"""Finding the DICOM objects in any mix of files, folders and zip files."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dicomnode.dicom.header import Header, looks_like_dicom, read_header
from dicomnode.errors import Refusal

LARGEST_OBJECT = 2 * 2**30  # bytes
LARGEST_UNZIPPED = 32 * 2**30


@dataclass
class Inputs:
    headers: list[Header] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)  # by a header's path: the file as the user knows it
    strays: list[str] = field(default_factory=list)  # files that are not DICOM

    def require_readable(self) -> list[Header]:
        for header in self.headers:
            if header.damage:
                raise Refusal(f"{self.names[header.path]} cannot be read: {header.damage}. Export it again.")
        return self.headers


def read_inputs(paths: Sequence[Path], scratch: Path) -> Inputs:
    """Members of zip files are unpacked into `scratch`, under names of our own."""
    inputs = Inputs()
    try:
        for path in paths:
            for file, name in _files(path, scratch):
                with file.open("rb") as stream:
                    is_dicom = looks_like_dicom(stream.read(132))
                if is_dicom and file.stat().st_size > LARGEST_OBJECT:
                    raise Refusal(f"{name} is larger than the limit of {LARGEST_OBJECT >> 30} GiB for one object.")
                if is_dicom and (header := read_header(file.read_bytes(), file)):
                    inputs.headers.append(header)
                    inputs.names[header.path] = name
                elif file.suffix.lower() == ".dcm" and not file.name.startswith("._") and not is_dicom:
                    inputs.headers.append(Header(str(file), name, damage="it is not DICOM, or is truncated"))
                    inputs.names[str(file)] = name
                else:
                    inputs.strays.append(name)
    except OSError as error:
        raise Refusal(f"{error.filename} cannot be read: {error.strerror}.") from error
    if not inputs.headers:
        raise Refusal(f"Not DICOM: {', '.join(map(str, paths[:5]))}. Give DICOM files, or folders or zips of them.")
    return inputs


def _files(path: Path, scratch: Path) -> Iterator[tuple[Path, str]]:
    for file in _walk(path, set()):
        with file.open("rb") as stream:
            zipped = stream.read(4) == b"PK\x03\x04"
        yield from _unzipped(file, scratch) if zipped else [(file, str(file))]


def _walk(path: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, and passes over nothing that might be a CBCT: a broken link is an error when it is opened."""
    if not path.is_dir():
        yield from [path] if path.is_file() or not path.exists() else []
    elif path.resolve() not in seen:
        seen.add(path.resolve())
        for entry in sorted(path.iterdir()):
            yield from _walk(entry, seen)


def _unzipped(file: Path, scratch: Path) -> Iterator[tuple[Path, str]]:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    try:
        with zipfile.ZipFile(file) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            if sum(member.file_size for member in members) > LARGEST_UNZIPPED:
                raise Refusal(f"{file} unpacks to more than the limit of {LARGEST_UNZIPPED >> 30} GiB.")
            for number, member in enumerate(members):
                named_dicom = member.filename.lower().endswith(".dcm") and "__MACOSX" not in member.filename
                target = folder / f"{number}{'.dcm' if named_dicom else ''}"
                with archive.open(member) as source, target.open("wb") as copy:
                    shutil.copyfileobj(source, copy)
                yield target, f"{member.filename} in {file}"
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise Refusal(f"{file} cannot be unzipped: {error}. Unpack it, or copy it again.") from error
