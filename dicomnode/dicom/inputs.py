"""Finding the DICOM objects in any mix of files, folders and zip files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dicomnode.dicom.encoding import looks_like_dicom
from dicomnode.dicom.header import Header, header_of
from dicomnode.dicom.zips import is_named_dicom, is_zip, unzipped
from dicomnode.errors import Refusal

IMAGE_SUFFIXES = (".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd")
NOT_DICOM = {
    IMAGE_SUFFIXES: "an image file, which `register` takes",
    (".csv", ".tsv", ".vxp"): "a text table, which no command takes as INPUT",
    (".7z", ".bz2", ".gz", ".rar", ".tar", ".tgz", ".xz"): "an archive that is not a zip file: unpack it first",
}


@dataclass
class Inputs:
    headers: list[Header] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)  # by a header's path: the file as the user knows it
    strays: dict[str, str] = field(default_factory=dict)  # by the name of a file that is no DICOM object: what it is

    def require_readable(self) -> list[Header]:
        for header in self.headers:
            if header.damage:
                remedy = header.remedy or "Export it again."
                raise Refusal(f"{self.names[header.path]} cannot be read: {header.damage}. {remedy}")
        return self.headers

    def add(self, file: Path | None, name: str) -> None:
        if file and looks_like_dicom(_start(file)):
            header = header_of(file)
        elif file and is_named_dicom(file.name):
            header = Header(str(file), name, damage="it is not DICOM, or is truncated")
        else:
            own = str(file or name.partition(" in ")[0]).lower()
            self.strays[name] = next((what for ends, what in NOT_DICOM.items() if own.endswith(ends)), "")
            return
        if header:
            self.headers.append(header)
            self.names[header.path] = name
        else:
            self.strays[name] = "a DICOMDIR, which only lists other files"


def read_inputs(paths: Sequence[Path], scratch: Path) -> Inputs:
    """A DICOMDIR stands for its folder, and the paths in it are not followed. Zip files are unpacked into `scratch`."""
    inputs = Inputs()
    try:
        for path in paths:
            for file in _walk(path.parent if path.name.upper() == "DICOMDIR" and path.is_file() else path, set()):
                for found in unzipped(file, scratch) if is_zip(_start(file), file.name) else [(file, str(file))]:
                    inputs.add(*found)
    except OSError as error:
        raise Refusal(f"{error.filename} cannot be read: {error.strerror}.") from error
    if not inputs.headers:
        known = "".join([f" {name} is {what}." for name, what in inputs.strays.items() if what][:1])
        given = ", ".join(map(str, paths[:5]))
        raise Refusal(f"Not DICOM: {given}.{known} Give DICOM files, or folders or zips of them.")
    return inputs


def _start(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(132)


def _walk(path: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, and passes over nothing that might be a CBCT: a broken link is an error when it is opened."""
    if not path.is_dir():
        yield from [path] if path.is_file() or not path.exists() else []
    elif path.resolve() not in seen:
        seen.add(path.resolve())
        for entry in sorted(path.iterdir()):
            yield from _walk(entry, seen)
