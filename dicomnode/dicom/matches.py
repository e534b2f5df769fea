"""The REGs of a CBCT: its couch match, which says where the patient lay, and another system's deformation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dicomnode.dicom.chains import Chain, Link, described, links_of, shortest_chains
from dicomnode.dicom.collection import Collection, frames_of, is_online, listed_by
from dicomnode.dicom.header import Header
from dicomnode.dicom.reg import only_one
from dicomnode.dicom.series import Series
from dicomnode.errors import Refusal


class OtherRegistration(NamedTuple):
    header: Header
    source_frame: str
    backward: bool  # it maps the CBCT to the planning CT


def couch_match(collection: Collection, series: Series, frame: str) -> tuple[Chain, list[str]]:
    """From the scan's frame to the planning frame, and notes. Empty if it is in that frame, or nothing leads there."""
    if series.frame == frame:
        _check_not_moved(collection, series)
        return (), []
    links = links_of(collection.of_kind("REG"))
    own = [link for link in links if link.from_frame == series.frame]
    found = _of_scan([link for link in own if link.to_frame == frame], series)
    found = found or _of_scan([k for k in own if shortest_chains(links, k.to_frame, {frame}, series.frame)], series)
    if not found:
        return (), []
    online = [link for link in found if is_online(link.header)]
    first, notes = online[-1] if online else found[0], []
    if (count := len({link.header.uid for link in found})) > 1:
        why = "the last online match" if online else "the earliest, since a later one is an offline review"
        notes.append(f"{series.name} has {count} REGs. {first.header.name} was taken as the couch match: {why}.")
    chain = first, *only_one(shortest_chains(links, first.to_frame, {frame}, series.frame), "Leave out all but one.")
    if len(chain) > 1:
        notes.append(f"No REG joins {series.name} to the planning CT. It was placed by {described(chain)}.")
    return chain, notes


def other_registration(collection: Collection, series: Series, ct: Series) -> OtherRegistration | None:
    """The newest deformable REG between the two. Where frames do not tell scans apart, its lists of images must."""
    alone = all(other is series or other.frame != series.frame for other in collection.series.values())
    found = []
    for header in collection.of_kind("REG"):
        listed = {uid for entry in header.detail["deformed"] for uid in entry["images"]}
        if header.patient_id != ct.first.patient_id or not (alone or listed & series.uids):
            continue
        for entry in (entry for entry in header.detail["deformed"] if entry["grid"]):
            for registered, source in ((ct, series), (series, ct)):
                in_frames = (header.frame, entry["frame"]) == (registered.frame, source.frame)
                if in_frames and (ct.frame != series.frame or source.uids.intersection(entry["images"])):
                    found.append(OtherRegistration(header, source.frame, source is ct))
    return max(reversed(found), key=lambda other: not other.header.ours, default=None)


def _of_scan(links: Sequence[Link], series: Series) -> list[Link]:
    """The scans of one session can share a frame: a REG that lists this one's images comes first."""
    listing_it = [link for link in links if series.uids.intersection(listed_by(link.header, series.frame))]
    return listing_it or [link for link in links if not listed_by(link.header, series.frame)]


def _check_not_moved(collection: Collection, series: Series) -> None:
    for header in collection.of_kind("REG"):
        shifts = [entry["matrix"] for entry in header.detail["items"] if frames_of(header) == {series.frame}]
        listed = listed_by(header, series.frame)
        if series.uids.intersection(listed) and not np.allclose(shifts, shifts[:1], atol=1e-3):
            raise Refusal(
                f"{series.name} is in the planning frame of reference, yet {header.name} ({header.uid}) moves it. "
                "If it is already in its treated position, leave the REG out. If not, export it in its own frame."
            )
