"""A series of images that we write. What they share is encoded once, and not for each of a thousand slices."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
from pydicom import DataElement, Dataset
from pydicom.dataset import validate_file_meta
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_data_element

from dicomnode.dicom.writing import fit_character_set

Encoded = dict[int, bytes]  # elements by their tags, in Explicit VR Little Endian
PREFIX = bytes(128) + b"DICM"


def encoded(elements: Iterable[DataElement], character_set: str | list[str] | None = None) -> Encoded:
    found = {}
    for element in elements:
        stream = DicomBytesIO()
        stream.is_implicit_VR, stream.is_little_endian = False, True
        write_data_element(stream, element, character_set)
        found[int(element.tag)] = stream.getvalue()
    return found


@dataclass(frozen=True, eq=False)
class Slices:
    shared: Dataset
    own: Sequence[Encoded]  # what each has instead, or besides
    uids: Sequence[str]
    pixels: Callable[[int], np.ndarray]  # of each, like the shared PixelData and in its place

    def files(self) -> Iterator[tuple[str, list[bytes | memoryview]]]:
        """Each one's UID, and its bytes in pieces."""
        fit_character_set(self.shared)
        self.shared["PixelData"].VR = "OW"
        shared, meta = encoded(self.shared, self.shared.get("SpecificCharacterSet")), deepcopy(self.shared.file_meta)
        meta.MediaStorageSOPClassUID = self.shared.SOPClassUID
        meta.MediaStorageSOPInstanceUID = self.shared.SOPInstanceUID
        validate_file_meta(meta)  # which adds the rest
        in_meta = encoded(meta)
        before_pixels = shared.pop(self.shared["PixelData"].tag)[: -len(self.shared.PixelData)]
        for index, (own, uid) in enumerate(zip(self.own, self.uids, strict=True)):
            start = _joined(in_meta | encoded([DataElement("MediaStorageSOPInstanceUID", "UI", uid)]))
            length = _joined(encoded([DataElement("FileMetaInformationGroupLength", "UL", len(start))]))
            body = _joined(shared | own | encoded([DataElement("SOPInstanceUID", "UI", uid)]))
            yield uid, [PREFIX + length + start + body + before_pixels, self.pixels(index).data]


def _joined(elements: Encoded) -> bytes:
    return b"".join(elements[tag] for tag in sorted(elements))
