"""From bytes to a dataset, with or without preamble and file meta (PS3.10 7.1), and whatever the meta claims."""

import re
import zlib
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from pydicom import Dataset, uid
from pydicom.charset import convert_encodings, python_encoding
from pydicom.dataset import FileMetaDataset
from pydicom.filereader import read_dataset

from dicomnode.dicom import limits
from dicomnode.dicom.framing import TRUNCATED, is_explicit, top_level
from dicomnode.dicom.limits import Unreadable

START_BYTES = 2**20  # of an object, which hold its file meta and its identity
DEFLATED = uid.DeflatedExplicitVRLittleEndian, "1.2.840.10008.1.2.4.95", uid.JPIPHTJ2KReferencedDeflate
# By whether the VR is implicit and the byte order little endian.
PLAIN = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


def _letters(term: str) -> str:
    return re.sub(r"[\W_]", "", term).upper()


CHARACTER_SETS = {_letters(term): term for term in python_encoding} | {"UTF8": "ISO_IR 192", "ISO88591": "ISO_IR 100"}


def looks_like_dicom(start: bytes) -> bool:
    """Whether a file's first 132 bytes hold the DICOM prefix, or begin with a short element of the first groups."""
    if b"DICM" in (start[:4], start[128:132]):
        return True
    if start[:2] in (b"\x02\0", b"\x08\0") and start[3:4] == b"\0":
        return is_explicit(start) or not start[5:8].strip(b"\0")
    return start[:3] == b"\0\x08\0" and is_explicit(start)


def parse(source: Path | str | BytesIO, pixels: bool = True) -> Dataset:
    """An object that `read_header` found no damage in. Its transfer syntax is the one that its bytes are in."""
    with nullcontext(source) if isinstance(source, BytesIO) else Path(source).open("rb") as stream:
        meta, start = _file_meta(stream.read(START_BYTES))
        stream.seek(start)
        body = BytesIO(_inflated(stream.read())) if meta.get("TransferSyntaxUID") in DEFLATED else stream
        return _dataset(body, meta, pixels)


def parse_checked(content: bytes) -> Dataset:
    """Raises `Unreadable` for an object that is truncated, or past a limit on its structure."""
    meta, start = _file_meta(content[:START_BYTES])
    if meta.get("TransferSyntaxUID") in DEFLATED:
        content, start = _inflated(content[start:]), 0
    for _ in top_level(content, start, *_encoding(content[start : start + 6])):
        pass
    body = BytesIO(content)
    body.seek(start)
    return _dataset(body, meta)


def parse_start(content: bytes) -> Dataset:
    """Of any object, as much of its patient, study and series as comes before a fault."""
    meta, start = _file_meta(content[:START_BYTES])
    body, end = content[start:START_BYTES], 0
    if meta.get("TransferSyntaxUID") in DEFLATED:
        body = zlib.decompressobj(-zlib.MAX_WBITS).decompress(body, START_BYTES)
    with suppress(Unreadable):
        for tag, offset in top_level(body, 0, *_encoding(body)):
            end = offset
            if tag >> 16 > 0x0020:
                break
    return _dataset(BytesIO(body[:end]), meta)


def _file_meta(start: bytes) -> tuple[FileMetaDataset, int]:
    """With the offset of the dataset."""
    stream = BytesIO(start)
    stream.seek(132 if start[128:132] == b"DICM" else 4 if start[:4] == b"DICM" else 0)
    meta = read_dataset(stream, False, True, stop_when=lambda tag, _, length: tag.group != 2 or length > 0xFFFF)
    if meta.get("TransferSyntaxUID") not in DEFLATED:  # some receivers keep the command that brought the object
        read_dataset(stream, True, True, stop_when=lambda tag, _, length: tag.group != 0 or length > 0xFFFF)
    return FileMetaDataset(meta), stream.tell()


def _encoding(first_element: bytes) -> tuple[bool, bool]:
    explicit = is_explicit(first_element)
    return not explicit, not (explicit and first_element[0] < first_element[1])


def _dataset(body: BinaryIO, meta: FileMetaDataset, pixels: bool = True) -> Dataset:
    start = body.tell()
    encoding = _encoding(body.read(6))
    body.seek(start)
    # pydicom takes most misspelt character sets for Latin-1, and hands that down to the sequences as it reads.
    first = read_dataset(body, *encoding, stop_when=lambda tag, *_: tag > 0x00080005)
    given = first.get("SpecificCharacterSet") or []
    terms = [CHARACTER_SETS.get(_letters(term), term) for term in ([given] if isinstance(given, str) else given)]
    stop = None if pixels else lambda tag, *_: tag.group >= 0x7FE0
    dataset = read_dataset(body, *encoding, stop_when=stop, parent_encoding=convert_encodings(terms))
    if terms:
        dataset.SpecificCharacterSet = terms
    claimed = meta.get("TransferSyntaxUID")
    if not claimed or not isinstance(claimed, str) or claimed in PLAIN.values():
        meta.add_new("TransferSyntaxUID", "UI", PLAIN[encoding])
    dataset.file_meta = meta
    return dataset


def _inflated(deflated: bytes) -> bytes:
    """Measured before any of it is kept."""
    size = 0
    for piece in _pieces(deflated):
        limits.INFLATED.check(size := size + len(piece))
    return zlib.decompress(deflated, -zlib.MAX_WBITS, size)


def _pieces(deflated: bytes) -> Iterator[bytes]:
    inflater, step = zlib.decompressobj(-zlib.MAX_WBITS), 2**12  # which inflates to 4 MiB at most
    for start in range(0, len(deflated), step):
        yield inflater.decompress(deflated[start : start + step])
        if inflater.eof:
            return
    raise Unreadable(TRUNCATED)
