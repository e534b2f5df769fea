"""An attribute's value, whatever the transfer syntax, and also where a system that did not know it made it UN."""

import re
from collections.abc import Iterator

import numpy as np
from pydicom import Dataset
from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue
from pydicom.values import convert_SQ

TO_GB_2312 = "\x1b$)A"  # the one escape sequence that pydicom leaves in what it decodes
ONE_PLAIN_VALUE = re.compile(rb"([ -\[\]-}]*)\0?")  # in JIS X 0201, the tilde is another letter


def text(dataset: Dataset, keyword: str) -> str:
    if (tag := tag_for_keyword(keyword)) is None or (element := dataset.get_item(tag)) is None:
        return ""
    # Printable ASCII is the same in every character set. pydicom takes long to find that out for each slice anew.
    is_raw_text = isinstance(element, RawDataElement) and (element.VR or dictionary_VR(tag)) in ("UI", "CS", "LO", "SH")
    if is_raw_text and element.value and (found := ONE_PLAIN_VALUE.fullmatch(element.value)):
        return found[1].decode().strip()
    value = dataset[tag].value
    joined = "\\".join(map(str, value)) if isinstance(value, MultiValue) else "" if value is None else str(value)
    return joined.replace(TO_GB_2312, "").strip()


def items(dataset: Dataset, *path: str) -> Iterator[Dataset]:
    """The items at the end of a path of nested sequences, any of which may be absent or empty."""
    raw = dataset.get_item(path[0])
    if isinstance(raw, RawDataElement) and raw.VR == "UN":  # pydicom would leave a long one as bytes
        found = convert_SQ(raw.value or b"", False, True, dataset.original_character_set)
        dataset.add_new(raw.tag, "SQ", found)
    for entry in dataset.get(path[0]) or ():
        yield from items(entry, *path[1:]) if path[1:] else (entry,)


def referenced(dataset: Dataset, *path: str) -> list[str]:
    return [found for entry in items(dataset, *path) if (found := text(entry, "ReferencedSOPInstanceUID"))]


def numbers(dataset: Dataset, keyword: str) -> np.ndarray:
    """A decimal string's values. Long ones are parsed in bulk, and may have become UN in Explicit VR."""
    value = getattr(dataset.get_item(keyword), "value", None)
    if isinstance(value, bytes):
        value = value.strip(b" \0").split(b"\\")
    return np.empty(0) if value in (None, "", [b""]) else np.array(value, float, ndmin=1)


def floats(dataset: Dataset, keyword: str) -> np.ndarray:
    """The values of an OF attribute, as float32 in this machine's byte order. Bytes left over are dropped."""
    element = dataset.get_item(keyword)
    if element is None or not isinstance(element.value, bytes):
        return np.empty(0, np.float32)
    big = dataset.original_encoding[1] is False and element.VR != "UN"  # PS3.5 6.2.2
    return np.frombuffer(element.value, ">f4" if big else "<f4", len(element.value) // 4).astype(np.float32)
