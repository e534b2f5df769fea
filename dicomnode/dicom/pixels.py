"""The pixels of a CT or a dose: whether they are what the header says, and their stored values."""

import struct

import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import pixel_array

from dicomnode.dicom import limits
from dicomnode.dicom.encoding import PLAIN
from dicomnode.dicom.limits import Unreadable
from dicomnode.dicom.values import text
from dicomnode.errors import Refusal

# pydicom's plugin for each. Left to itself it tries GDCM first, which ends the process on some damaged streams.
DECODERS = {
    **dict.fromkeys((*PLAIN.values(), uid.DeflatedExplicitVRLittleEndian), ""),
    uid.RLELossless: "pydicom",
    **dict.fromkeys((uid.JPEGLSLossless, uid.JPEGLSNearLossless), "pyjpegls"),
    **dict.fromkeys((uid.JPEG2000Lossless, uid.JPEG2000), "pylibjpeg"),
    **dict.fromkeys((uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K), "pylibjpeg"),
    **dict.fromkeys((uid.JPEGLossless, uid.JPEGLosslessSV1), "gdcm"),
}
LOSSY = uid.JPEGLSNearLossless, uid.JPEG2000, uid.HTJ2K  # or free to be
JPEG_FRAMES, JPEG_SCAN = {0xC0, 0xC1, 0xC3, 0xF7}, 0xDA
JPEG_OTHERS = {0xC4, 0xDB, 0xDD, *range(0xE0, 0xF0), 0xF8, 0xFE, 0xFF}  # tables, comments and fill
DAMAGED = "its pixels are damaged or cannot be decoded"


def frame_count(dataset: Dataset) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def is_lossy(dataset: Dataset) -> bool:
    return dataset.file_meta.TransferSyntaxUID in LOSSY or text(dataset, "LossyImageCompression") == "01"


def why_unusable(dataset: Dataset) -> str:
    """For pixels that are whole: a sentence without its subject, and the remedy."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax not in DECODERS:
        return f"is in the transfer syntax {syntax.name}, which cannot be decoded here. Export it uncompressed."
    if dataset.SOPClassUID == uid.RTDoseStorage and is_lossy(dataset):
        how = syntax.name if syntax in LOSSY else "by its LossyImageCompression"
        return (
            f"went through lossy compression ({how}), so its values may not be the computed ones. "
            "Export it from the planning system, uncompressed."
        )
    return ""


def check_pixels(dataset: Dataset, voxels: limits.Limit) -> None:
    """Raises `Unreadable` unless they are within the limits and of the size claimed. Nothing is decoded."""
    rows, columns, frames, bits = int(dataset.Rows), int(dataset.Columns), frame_count(dataset), dataset.BitsAllocated
    limits.FRAMES.check(frames)
    limits.PIXELS.check(rows * columns)
    voxels.check(rows * columns * frames)
    if min(rows, columns, frames) < 1 or bits not in (8, 16, 32) or dataset.get("SamplesPerPixel") != 1:
        raise Unreadable("its pixels are not single values of 8, 16 or 32 bits")
    syntax, frame_bytes = dataset.file_meta.TransferSyntaxUID, rows * columns * bits // 8
    if syntax not in DECODERS:
        return
    element = dataset["PixelData"]
    if not element.value:
        raise Unreadable("its PixelData is empty")
    if element.is_undefined_length != bool(DECODERS[syntax]):
        raise Unreadable(f"its pixels are not in the transfer syntax that it names, {syntax.name}")
    if not element.is_undefined_length:
        if not 0 <= len(element.value) - frames * frame_bytes < max(frame_bytes, 2):
            raise Unreadable(
                f"it claims {frames} x {rows} x {columns} pixels of {bits} bits, but holds {len(element.value):,} bytes"
            )
        return
    found = 0
    for frame in generate_frames(element.value, number_of_frames=frames):
        found += 1
        if syntax == uid.RLELossless:
            sound = frame_bytes // 64 <= len(frame) <= 2 * frame_bytes + 128  # PS3.5 G.3.1: runs of 1 to 128 bytes
        else:
            *size, precision = _own_size(frame)
            limits.PIXELS.check(size[0] * size[1])
            sound = size == [rows, columns, 1] and 0 < precision <= bits
        if not sound:
            raise Unreadable(f"{DAMAGED}: a compressed frame is not of the size that the header gives")
    if found != frames:
        raise Unreadable(f"it claims {frames} frames, but holds {found}")


def _own_size(frame: bytes) -> tuple[int, int, int, int]:
    """Rows, columns, components and bits by a JPEG, JPEG-LS or JPEG 2000 stream, which is what a decoder allocates."""
    if frame[:2] == b"\xff\xd8":
        return _jpeg_size(frame)
    if 0 <= (at := _codestream(frame)) <= len(frame) - 43 and frame.startswith(b"\xff\x4f\xff\x51", at):
        right, bottom, left, top, components, depth = struct.unpack_from(">4L16xHB", frame, at + 8)  # T.800 A.5.1
        return bottom - top, right - left, components, (depth & 0x7F) + 1
    raise Unreadable(DAMAGED)


def _jpeg_size(frame: bytes) -> tuple[int, int, int, int]:
    """The segments up to the scan must be sound (ITU-T T.81 B.2): GDCM ends the process where libjpeg warns of one."""
    sizes: list[tuple[int, ...]] = []
    at = 2
    while at + 10 <= len(frame) and frame[at] == 0xFF:
        marker = frame[at + 1]
        if marker == JPEG_SCAN and len(sizes) == 1:
            bits, rows, columns, components = sizes[0]
            return rows, columns, components, bits
        if marker in JPEG_FRAMES:
            sizes.append(struct.unpack_from(">BHHB", frame, at + 4))
        elif marker not in JPEG_OTHERS or (frame[at + 4 : at + 9] == b"JFIF\0" and frame[at + 9] != 1):
            break
        at += 1 if marker == 0xFF else 2 + int.from_bytes(frame[at + 2 : at + 4])
    raise Unreadable(DAMAGED)


def _codestream(frame: bytes) -> int:
    """Its offset. Against PS3.5 A.4.4, some systems wrap it in the boxes of a JP2 file."""
    at = 0
    while frame[4:8] == b"jP  " and frame[at + 4 : at + 8] != b"jp2c":
        if (length := int.from_bytes(frame[at : at + 4])) < 8:
            return -1
        at += length
    return at + 8 if at else 0


def stored_values(dataset: Dataset, name: str) -> np.ndarray:
    """In this machine's byte order, of an object that `read_header` found no damage in."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if why := why_unusable(dataset):
        raise Refusal(f"{name} {why}")
    try:
        values = pixel_array(dataset, decoding_plugin=DECODERS[syntax])
    except Exception as error:  # neither pydicom nor its decoders have one exception for malformed bytes
        raise Refusal(
            f"The pixels of {name} ({syntax.name}) are damaged or cannot be decoded. Export it again, uncompressed."
        ) from error
    if syntax == uid.ExplicitVRBigEndian and values.itemsize == 4:
        return _in_word_order(values, name)
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _in_word_order(values: np.ndarray, name: str) -> np.ndarray:
    """Big endian pixels of 32 bits, which pydicom reads with the high word first.

    OW is a stream of 16-bit words, so the low word comes first (PS3.5 8.2 and D), as from DCMTK and GDCM. Other
    writers swap all four bytes, and no attribute tells. The values do: the high word is the smooth one.
    """
    first, second = np.moveaxis(values.view(">u2").reshape(*values.shape, 2), -1, 0)
    rough = [
        sum(np.abs(np.diff(word.astype(np.int32), axis=axis)).sum() for axis in range(word.ndim))
        for word in (first, second)
    ]
    if rough[1] <= rough[0]:
        high, low = second, first
    elif rough[1] > 4 * rough[0] and len(np.unique(second)) > len(np.unique(first)):
        high, low = first, second
    else:
        raise Refusal(
            f"{name} has 32-bit pixels in Explicit VR Big Endian, whose word order differs between systems and "
            "cannot be told from these values. Export it in a little endian transfer syntax."
        )
    return (high.astype(np.uint32) << 16 | low).view(values.dtype.newbyteorder("="))
