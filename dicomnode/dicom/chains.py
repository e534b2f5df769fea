"""The ways from one frame of reference to another through REGs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dicomnode.dicom.collection import frames_of
from dicomnode.dicom.header import Header

MOST_CHAINS = 16


class Link(NamedTuple):
    header: Header
    from_frame: str
    to_frame: str

    @property
    def is_deformable(self) -> bool:
        ends = {self.from_frame, self.to_frame}
        return any(entry["grid"] and entry["frame"] in ends for entry in self.header.detail["deformed"])


Chain = tuple[Link, ...]


def links_of(registrations: Iterable[Header], deformable: bool = False) -> list[Link]:
    """Both ways, between every two frames that one of them joins."""
    found = []
    for header in registrations:
        frames = frames_of(header)
        if deformable and header.detail["deformed"]:
            frames = {header.frame, *(entry["frame"] for entry in header.detail["deformed"])}
        named = sorted(frames - {""})
        found += [Link(header, start, end) for start in named for end in named if start != end]
    return found


def shortest_chains(links: Sequence[Link], start: str, goals: set[str], avoiding: str = "") -> list[Chain]:
    """Those to the nearest of the goals. An empty chain if `start` is one; none if nothing joins them."""
    reached: dict[str, list[Chain]] = {start: [()]}
    seen = {start, avoiding}
    while reached and not goals & reached.keys():
        further: dict[str, list[Chain]] = defaultdict(list)
        for link in (link for link in links if link.to_frame not in seen):
            further[link.to_frame] += [(*chain, link) for chain in reached.get(link.from_frame, ())]
        reached = {frame: chains[:MOST_CHAINS] for frame, chains in further.items() if chains}
        seen |= reached.keys()
    return [chain for goal in sorted(goals) for chain in reached.get(goal, ())]


def reverse(chain: Chain) -> Chain:
    return tuple(Link(header, end, start) for header, start, end in reversed(chain))


def described(chain: Chain) -> str:
    return " and then ".join(f"{link.header.name} ({link.header.uid})" for link in chain)
