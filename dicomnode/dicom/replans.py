"""Which plan each CBCT was treated with, where a patient has several."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dicomnode.dicom.chains import links_of, shortest_chains
from dicomnode.dicom.collection import Collection, frames_of, is_online, listed_by
from dicomnode.dicom.header import Header
from dicomnode.dicom.planning import doses_by_plan, referenced_sets
from dicomnode.dicom.recalculated import doses_by_scan
from dicomnode.dicom.records import treatments
from dicomnode.dicom.series import Series, day_of
from dicomnode.errors import Refusal


@dataclass(frozen=True, eq=False)
class Plan:
    """A plan that has a planned dose, whether or not its RTPLAN is here."""

    anchor: str  # as in `doses_by_plan`
    doses: tuple[Header, ...]
    head: Header  # the RTPLAN, or else a dose
    ct: Series | None  # where references lead to one that is here

    @property
    def frame(self) -> str:
        return self.doses[0].frame

    @property
    def patient_id(self) -> str:
        return self.doses[0].patient_id

    @property
    def name(self) -> str:
        return f"{self.head.name} (dose {self.doses[0].uid})"


@dataclass(frozen=True)
class Claim:
    series: Series
    plans: tuple[Plan, ...]  # one, unless the evidence does not decide
    conflict: str = ""  # how the evidence contradicts itself


def plans_in(collection: Collection) -> list[Plan]:
    found = []
    for anchor, doses in doses_by_plan(collection).items():
        cts = [
            series for header in referenced_sets(collection, doses[0]) for series in collection.all_series_of(header)
        ]
        found.append(Plan(anchor, tuple(doses), collection.by_uid.get(anchor, doses[0]), cts[0] if cts else None))
    return found


def claims_on_cbcts(collection: Collection, plans: Sequence[Plan]) -> list[Claim]:
    """One for each CBCT that could be of some plan, oldest first."""
    registrations, doses = collection.of_kind("REG"), doses_by_scan(collection)
    planning_frames = {plan.frame for plan in plans} | {series.frame for series in collection.cts()}
    dosed, links = {plan.frame for plan in plans}, links_of(registrations)
    claims, untied = [], set()
    for series in collection.cbcts():
        # In a planning frame, a REG that does not list the CBCT is a fusion of the planning CT.
        in_planning_frame = series.frame in planning_frames
        joining = [h for h in registrations if series.frame in frames_of(h)]
        matches = [h for h in joining if series.uids.intersection(listed_by(h, series.frame))]
        if not in_planning_frame:
            matches += [h for h in joining if not listed_by(h, series.frame)]
        ties = {frame for h in (matches if in_planning_frame else joining) for frame in frames_of(h)} - {series.frame}
        ties |= {series.frame} & planning_frames
        if ties and not in_planning_frame and ties.isdisjoint(dosed):
            ties |= {chain[-1].to_frame for chain in shortest_chains(links, series.frame, dosed)}
        theirs = [plan for plan in plans if plan.patient_id == series.first.patient_id != ""]
        tied = [plan for plan in plans if plan.frame in ties] if ties else theirs
        if not ties:
            untied.add(series.uid)
        if tied:
            possible = [plan for plan in plans if plan in tied or plan in theirs]
            claims.append(_weigh(collection, series, possible, tied, matches, doses.get(series.uid, [])))
    return [_like_its_day(claim, claims) if claim.series.uid in untied else claim for claim in claims]


def cbcts_of(plan: Plan, claims: Sequence[Claim]) -> list[Series]:
    """Those that are the plan's, or might be."""
    return [claim.series for claim in claims if plan in claim.plans]


def check_decided(claims: Sequence[Claim]) -> None:
    for claim in claims:
        if claim.conflict:
            raise Refusal(
                f"The objects disagree on the plan that {claim.series.name} (series {claim.series.uid}) was treated "
                f"with: {claim.conflict}. Leave out the object that is wrong, or the CBCT."
            )
    if undecided := [claim for claim in claims if len(claim.plans) > 1]:
        names = dict.fromkeys(plan.name for claim in undecided for plan in claim.plans)
        days = dict.fromkeys(str(claim.series.day or "no date") for claim in undecided)
        raise Refusal(
            f"{len(names)} plans have a dose, and nothing says which one the CBCTs of {', '.join(days)} were treated "
            f"with: {', '.join(names)}. Send those days' treatment records, or their online REGs if the plans have "
            "different CTs. Or leave out those CBCTs, or the dose of a plan that was never treated. A dose that "
            "was recalculated on a CBCT in the planning frame needs its structure set on that CBCT."
        )


def _weigh(
    collection: Collection,
    series: Series,
    possible: Sequence[Plan],
    tied: Sequence[Plan],
    matches: Sequence[Header],
    doses: Sequence[Header],
) -> Claim:
    """What was recorded at treatment must agree. An offline match only chooses among the plans that it leaves."""
    if len(possible) == 1:
        return Claim(series, tuple(possible))
    records = [h for h in treatments(collection, [p.doses[0] for p in possible]) if day_of(h.when) == series.day]
    online = _matched_to(series, [header for header in matches if is_online(header)], possible)
    # A dose on a copy of a plan could be any plan's.
    of_doses = [[plan for plan in possible if plan.anchor in dose.plans] for dose in doses]
    evidence = {
        "the treatment records of its day name": [p for p in possible if any(p.anchor in h.plans for h in records)],
        "its online REG is to the CT of": online,
        "it is in the frame of reference of": [] if online else [p for p in possible if p.frame == series.frame],
        "its recalculated dose is of": [p for p in possible if all(of_doses) and any(p in each for each in of_doses)],
    }
    evidence = {words: plans for words, plans in evidence.items() if plans}
    left = [plan for plan in possible if all(plan in plans for plans in evidence.values())]
    if not left:
        conflict = "; ".join(f"{words} {' or '.join(p.name for p in plans)}" for words, plans in evidence.items())
        return Claim(series, tuple(p for p in possible if any(p in plans for plans in evidence.values())), conflict)
    for hint in (tied, _matched_to(series, matches, possible)):
        left = [plan for plan in left if plan in hint] or left
    return Claim(series, tuple(left))


def _matched_to(series: Series, matches: Sequence[Header], plans: Sequence[Plan]) -> list[Plan]:
    """The plans on the CTs that these REGs join a CBCT to. Two CTs in one frame are told by the images listed."""
    found = []
    for match in matches:
        for frame in frames_of(match) - {series.frame} or {series.frame}:
            in_frame, listed = [plan for plan in plans if plan.frame == frame], listed_by(match, frame)
            if any(plan.ct and plan.ct.uids.intersection(listed) for plan in in_frame):
                in_frame = [plan for plan in in_frame if not plan.ct or plan.ct.uids.intersection(listed)]
            found += in_frame
    return [plan for plan in plans if plan in found]


def _like_its_day(claim: Claim, claims: Sequence[Claim]) -> Claim:
    """A scan that was repeated before any match has no REG, and is of the same fraction as the day's other."""
    that_day = {c.plans[0] for c in claims if len(c.plans) == 1 and c.series.day == claim.series.day}
    follows = len(that_day) == 1 and that_day <= set(claim.plans) and not claim.conflict
    return Claim(claim.series, tuple(that_day)) if follows else claim
