"""A walk over a dataset's tags and lengths (PS3.5 7), which builds nothing.

pydicom parses sequences by recursion, makes an object of every item, and takes what is left of a truncated value.
This finds such input first, and follows pydicom wherever that is lenient.
"""

import itertools
from collections.abc import Iterator
from struct import Struct
from struct import error as OutOfBytes
from typing import Literal, NamedTuple

from pydicom.datadict import DicomDictionary
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32

from dicomnode.dicom import limits
from dicomnode.dicom.limits import Unreadable

UNDEFINED = 0xFFFFFFFF
ITEM, ITEM_END, SEQUENCE_END = 0xFFFEE000, 0xFFFEE00D, 0xFFFEE0DD
ROI_NUMBER, CONTOUR_DATA, PIXEL_DATA = 0x30060022, 0x30060050, 0x7FE00010
SEQUENCES = {tag for tag, entry in DicomDictionary.items() if entry[0] == "SQ"}
LONG_VRS = {vr.encode() for vr in EXPLICIT_VR_LENGTH_32}
TRUNCATED, MALFORMED = "it is truncated", "its sequences are malformed"


class _Order(NamedTuple):
    head: Struct
    short: Struct
    long: Struct


_ORDERS = {little: _Order(*(Struct("><"[little] + form) for form in ("HHL", "H", "L"))) for little in (False, True)}


class _Open(NamedTuple):
    """The dataset, a sequence, an item, or compressed pixels."""

    end: int  # its own or, if it is `delimited`, that of what holds it
    delimited: bool
    holds: Literal["elements", "items", "fragments"]
    implicit: bool
    order: _Order


def is_explicit(element: bytes) -> bool:
    return element[4:6].isalpha() and element[4:6].isupper()


def top_level(content: bytes, start: int, implicit: bool, little: bool) -> Iterator[tuple[int, int]]:
    """The tag and the offset of each element of the dataset itself, once all before it is known to be sound."""
    try:
        yield from _walk(content, start, _Open(len(content), False, "elements", implicit, _ORDERS[little]))
    except OutOfBytes as error:
        raise Unreadable(TRUNCATED) from error


def _walk(content: bytes, at: int, dataset: _Open) -> Iterator[tuple[int, int]]:
    stack, rois, contours, points = [dataset], 0, 0, 0
    past_pixels = False
    for elements in itertools.count():
        limits.ELEMENTS.check(elements)
        while len(stack) > 1 and at == stack[-1].end and not stack[-1].delimited:
            stack.pop()
        end, delimited, holds, implicit, order = stack[-1]
        holds_items = holds != "elements"
        if len(stack) == 1 and end - at < 8 and (past_pixels or not content[at:].strip(b"\0 \r\n")):
            return
        group, number, length = order.head.unpack_from(content, at)
        tag, vr = group << 16 | number, b""
        if len(stack) == 1:
            past_pixels = tag >= PIXEL_DATA
            yield tag, at
        at += 8
        if tag == (SEQUENCE_END if holds_items else ITEM_END) and (delimited or at == end):
            del stack[max(len(stack) - 1, 1) :]
            continue
        if holds_items != (tag == ITEM) or tag == ITEM_END:
            raise Unreadable(MALFORMED)
        if not implicit and not holds_items and b"AA" <= content[at - 4 : at - 2] <= b"ZZ":
            if (vr := content[at - 4 : at - 2]) in LONG_VRS:
                (length,), at = order.long.unpack_from(content, at), at + 4
            else:
                (length,) = order.short.unpack_from(content, at - 2)
        stop = end if length == UNDEFINED else at + length
        if max(at, stop) > end:
            raise Unreadable(TRUNCATED if len(stack) == 1 or delimited else MALFORMED)

        if holds == "items":
            implicit = implicit or not is_explicit(content[at : at + 6])
            stack.append(_Open(stop, length == UNDEFINED, "elements", implicit, order))
        elif holds == "fragments":
            at = stop
        elif _is_parsed_as_sequence(tag, vr, length):
            limits.NESTING.check(len(stack) // 2 + 1)
            if vr == b"UN" and length != UNDEFINED:  # PS3.5 6.2.2
                order = _ORDERS[True]
            stack.append(_Open(stop, length == UNDEFINED, "items", implicit, order))
        elif length == UNDEFINED:
            stack.append(_Open(stop, True, "fragments", implicit, order))
        else:
            if tag == ROI_NUMBER:
                limits.ROIS.check(rois := rois + 1)
            elif tag == CONTOUR_DATA:
                limits.CONTOURS.check(contours := contours + 1)
                limits.POINTS.check(points := points + (content.count(b"\\", at, stop) + 1) // 3)
            at = stop


def _is_parsed_as_sequence(tag: int, vr: bytes, length: int) -> bool:
    """A private sequence of defined length is not: nothing of ours opens it."""
    if length == UNDEFINED:
        return vr in (b"SQ", b"UN") or (not vr and (tag in SEQUENCES or tag not in DicomDictionary))
    return (vr == b"SQ" and not tag & 0x10000) or (vr in (b"", b"UN") and tag in SEQUENCES)
