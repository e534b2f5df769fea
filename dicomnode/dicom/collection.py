"""A set of objects, and the links between them. Links go by UID, never by name, date or order."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dicomnode.dicom.header import Header, same_content
from dicomnode.dicom.series import Series
from dicomnode.errors import Refusal


@dataclass(frozen=True)
class Waivers:
    """The risks that a person has accepted."""

    allow_incomplete: bool = False  # accepts whatever goes through `require`, doubtful links included
    accepted: Sequence[str] = ()  # `Refusal.waiver` of each hold that was released

    def require(self, waiver: str, fact: str, remedies: str) -> list[str]:
        """Refuses unless the fact was accepted, which is the last of the remedies. Then it becomes a note."""
        if not self.allow_incomplete and waiver not in self.accepted:
            raise Refusal(f"{fact} {remedies} (--allow-incomplete, or release).", waiver)
        return [fact]


class Collection:
    """Where two objects have one UID and different contents, the later stands and the UID is in conflict.

    `unfinished` are the series whose transfer has not come to an orderly end.
    """

    def __init__(
        self, headers: Iterable[Header], cbct_sources: Sequence[str] = (), unfinished: Sequence[str] = ()
    ) -> None:
        self.unfinished = unfinished
        self.by_uid: dict[str, Header] = {}
        self.conflicts: set[str] = set()
        damaged = []
        for header in headers:
            earlier = self.by_uid.get(header.uid)
            if header.damage:
                damaged.append(header)
            elif earlier is None:
                self.by_uid[header.uid] = header
            elif not same_content(earlier, header):
                self.conflicts.add(header.uid)
                self.by_uid[header.uid] = header
        self.damaged = [header for header in damaged if header.uid not in self.by_uid]
        images: dict[str, list[Header]] = defaultdict(list)
        for header in self.of_kind("CT"):
            images[header.series].append(header)
        self.series = {key: found for key, group in images.items() if (found := Series.of(group, cbct_sources))}

    def of_kind(self, kind: str) -> list[Header]:
        return sorted((h for h in self.by_uid.values() if h.kind == kind), key=lambda h: (h.when, h.uid))

    def cts(self) -> list[Series]:
        """Planning and diagnostic CTs from other systems."""
        return [s for s in self.series.values() if not s.is_cbct and not s.first.ours]

    def ct_frames(self) -> set[str]:
        """The frames of reference that hold a scan other than a CBCT."""
        return {s.frame for s in self.series.values() if not s.is_cbct}

    def cbcts(self) -> list[Series]:
        found = [s for s in self.series.values() if s.is_cbct and not s.first.ours]
        return sorted(found, key=lambda series: (series.when, series.uid))

    def structure_sets(self) -> list[Header]:
        """Those from other systems that outline something; a linac's setup set has only points."""
        return [h for h in self.of_kind("RTSTRUCT") if h.detail["volumes"] and not h.ours]

    def planned_sets(self) -> list[Header]:
        """Those of them that another system's plan uses."""
        used = {uid for plan in self.of_kind("RTPLAN") if not plan.ours for uid in plan.structure_sets}
        return [header for header in self.structure_sets() if header.uid in used]

    def plan_of(self, dose: Header) -> Header | None:
        return next((header for header in self.of_kind("RTPLAN") if header.uid in dose.plans), None)

    def all_series_of(self, structure_set: Header) -> list[Series]:
        """Those that it references or, if it references none, the only CT in its frame."""
        listed, named = set(structure_set.detail["images"]), structure_set.detail["series"]
        if listed or named:
            return [s for s in self.series.values() if s.uid in named or listed & s.uids]
        found = [s for s in self.cts() if s.frame == structure_set.frame]
        return found if len(found) == 1 else []

    def series_of(self, structure_set: Header) -> Series | None:
        found = self.all_series_of(structure_set)
        if len(found) > 1:
            raise Refusal(f"{structure_set.name} is drawn on {len(found)} series. Export one CT with its structures.")
        return found[0] if found else None

    def structure_set_on(self, series: Series) -> Header | None:
        """The one drawn on a series. Among several: the one that a plan uses, or else the newest."""
        found = [h for h in self.structure_sets() if h.frame == series.frame and series in self.all_series_of(h)]
        planned = self.planned_sets()
        found = [h for h in found if h in planned] or found
        if len(found) > 1 and (not found[0].when or found[-1].when == found[-2].when):
            raise Refusal(f"{series.name} has several structure sets: {listing(found)}. Leave out all but one.")
        if not found:
            return None
        self.series_of(found[-1])  # refuses a set that is drawn on other series too
        return found[-1]

    def check_whole(self, series: Series, listed: Sequence[str], lister: Header | None, waivers: Waivers) -> list[str]:
        """Refuses a series with a gap, or without the images that another object lists. Returns notes."""
        check_same_patient(series.images)
        lacking = set(listed) - series.uids
        series.check_geometry(bool(lacking), vouched_for=set(listed) == series.uids)
        notes = [f"{len(series.left_out)} localizers or images without a position were left out of {series.name}."]
        notes = (notes if series.left_out else []) + series.notes
        if lacking and lister is not None:
            fact = f"{series.name} lacks {len(lacking)} of the {len(set(listed))} slices that {lister.name} lists"
        elif series.uid in self.unfinished and not {image.uid for image in series.images} <= set(listed):
            fact = f"The transfer of {series.name} stopped without an orderly end, so slices may be missing"
        else:
            return notes
        fact += f"; it spans z = {series.z[0]:.1f} to {series.z[-1]:.1f} mm."
        return notes + waivers.require(f"incomplete:{series.uid}", fact, "Resend the series, or accept it")

    def check_undisputed(self, used: Sequence[Header], waivers: Waivers) -> None:
        """Refuses while an object that is used, or that might have been, is in doubt."""
        for header in self.damaged:
            remedy = header.remedy or "Resend it, or leave it out."
            if header.patient_id == used[0].patient_id and (header.kind != "CT" or header.series not in self.series):
                raise Refusal(f"Object {header.uid} cannot be read: {header.damage}. {remedy}")
            if any(header.series == other.series for other in used):
                raise Refusal(f"Slice {header.uid} cannot be read: {header.damage}. {remedy}")
        disputed = sorted(header.digest for header in used if header.uid in self.conflicts)
        waiver = f"conflict:{hashlib.sha256(str(disputed).encode()).hexdigest()}"
        if disputed and waiver not in waivers.accepted:
            example = next(header for header in used if header.uid in self.conflicts)
            raise Refusal(
                f"The same instance UID ({example.uid}, {example.kind}) came twice with different contents. "
                "Give only the right one; on the node both are kept, and release takes the later.",
                waiver,
            )


def is_online(registration: Header) -> bool:
    return "ONLINE" in registration.label.upper()


def frames_of(registration: Header) -> set[str]:
    entries = registration.detail["items"]
    return {registration.frame, *(entry["frame"] for entry in entries)} if entries else set()


def listed_by(registration: Header, frame: str) -> list[str]:
    return [uid for entry in registration.detail["items"] if entry["frame"] == frame for uid in entry["images"]]


def listing(headers: Iterable[Header]) -> str:
    return ", ".join(f"{h.name} ({h.uid})" if h.label else h.name for h in headers)


def of_one_patient(first: Header, second: Header) -> bool:
    """Without a patient ID, only a UID that they share can say so."""
    shared = first.study == second.study != "" or first.frame == second.frame != ""
    return first.patient_id == second.patient_id and (first.patient_id != "" or shared)


def check_same_patient(headers: Sequence[Header]) -> list[str]:
    """Refuses a link across patient IDs. Returns a note if only names or birth dates differ."""
    for header in headers:
        if header.patient_id != headers[0].patient_id:
            raise Refusal(
                f"{header.name} belongs to another patient: its patient ID is not that of {headers[0].name}. "
                "Objects are never linked across patient IDs. Leave it out, or correct it at its source."
            )
    differing = sorted({header.kind for header in headers if header.patient != headers[0].patient})
    if not differing:
        return []
    kinds = " and ".join(differing)
    return [f"The patient's name or birth date in some {kinds} differs from that in {headers[0].name}."]
