"""Whether two datasets say the same, whatever their transfer syntaxes, private attributes and bookkeeping."""

from collections.abc import Collection

import numpy as np
from pydicom import Dataset
from pydicom.datadict import DicomDictionary

from dicomnode.dicom.pixels import stored_values
from dicomnode.dicom.values import floats, items, numbers, text
from dicomnode.errors import Refusal

# What an export, a retrieval or a codec stamps on an object anew.
BOOKKEEPING = (
    "BitsStored",
    "DerivationCodeSequence",
    "DerivationDescription",
    "HighBit",
    "InstanceAvailability",
    "InstanceCoercionDateTime",
    "InstanceCreationDate",
    "InstanceCreationTime",
    "InstanceCreatorUID",
    "LossyImageCompression",
    "LossyImageCompressionMethod",
    "LossyImageCompressionRatio",
    "QueryRetrieveLevel",
    "RetrieveAETitle",
    "SpecificCharacterSet",
)


def same_values(a: Dataset, b: Dataset, ignoring: Collection[str]) -> bool:
    ignoring = {*BOOKKEEPING, *ignoring, ""}  # a few retired attributes have no keyword
    return _values(a, ignoring) == _values(b, ignoring) and _same_pixels(a, b)


def _same_pixels(a: Dataset, b: Dataset) -> bool:
    if a.get("PixelData") == b.get("PixelData"):
        return True
    try:
        return np.array_equal(stored_values(a, ""), stored_values(b, ""))
    except Refusal:  # undecodable, so not known to be the same
        return False


def _values(dataset: Dataset, ignoring: Collection[str]) -> dict[str, object]:
    """The standard's attributes. Private ones are not even decoded, since their lengths may contradict their VRs."""
    entries = [DicomDictionary[tag] for tag in dataset.keys() & DicomDictionary.keys() if 2 < tag >> 16 < 0x7FE0]
    found = {keyword: _value(dataset, keyword, vr, ignoring) for vr, *_, keyword in entries if keyword not in ignoring}
    return {keyword: value for keyword, value in found.items() if value != []}


def _value(dataset: Dataset, keyword: str, vr: str, ignoring: Collection[str]) -> object:
    try:
        if vr == "SQ":
            return [_values(entry, ignoring) for entry in items(dataset, keyword)]
        if vr in ("DS", "IS", "OF"):
            return ((floats if vr == "OF" else numbers)(dataset, keyword) + 0).tobytes()  # adding makes 0 of -0
        return text(dataset, keyword)
    except Exception:  # pydicom has no one exception for a malformed value
        return getattr(dataset.get_item(keyword, keep_deferred=True), "value", None)
