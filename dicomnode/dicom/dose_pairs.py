"""The dose and the structure set that a DVH is asked of, and the REGs between them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter

from dicomnode.dicom.chains import Chain, Link, described, links_of, shortest_chains
from dicomnode.dicom.collection import Collection, Waivers, check_same_patient, listing
from dicomnode.dicom.header import Header
from dicomnode.dicom.planning import doses_by_plan, structure_set_of
from dicomnode.dicom.reg import only_one
from dicomnode.dicom.series import Series
from dicomnode.dicom.summation import PlanDose, total_of
from dicomnode.errors import Refusal


@dataclass(frozen=True)
class Choice:
    """Labels or UIDs, for an input that holds several."""

    plan: str | None = None
    structures: str | None = None
    registrations: Sequence[str] = ()


@dataclass(frozen=True)
class DosePair:
    dose: PlanDose
    structure_set: Header
    ct: Series | None  # that the structures are drawn on
    chain: Chain  # from their frame to the dose's
    notes: tuple[str, ...]

    @property
    def inputs(self) -> list[Header]:
        plan = [self.dose.plan] if self.dose.plan else []
        return [*self.dose.parts, *plan, self.structure_set, *(link.header for link in self.chain)]


def link_pair(collection: Collection, choice: Choice) -> DosePair:
    doses, notes = _doses(collection, choice.plan), []
    plan = collection.plan_of(doses[0])
    if plan and plan.patient_id != doses[0].patient_id:
        notes.append(f"{plan.name} has another patient ID than its dose, and was not used.")
        plan = None
    dose = total_of(doses, plan)
    registrations = collection.of_kind("REG")
    chosen = [_named(registrations, wanted, "--registration") for wanted in choice.registrations]
    links = links_of(chosen or registrations, deformable=True)
    if choice.structures is not None:
        structure_set = _named(collection.of_kind("RTSTRUCT"), choice.structures, "--structures")
    else:
        frames = {header.frame for header in collection.of_kind("RTSTRUCT")}
        joined = {frame for frame in frames if shortest_chains(links, frame, {dose.first.frame})}
        structure_set, on_link = structure_set_of(collection, dose, exactly=False, joined=joined)
        notes += on_link
    chain = _chain(links, structure_set, dose.first)
    if chain:
        notes.append(f"The dose is in another frame of reference, and was read through {described(chain)}.")
    elif chosen:
        raise Refusal(
            "The dose and the structures share a frame of reference, so --registration cannot say which way to move "
            "them. Export the dose in its own frame, or leave the option out."
        )
    elif registrations:
        notes.append("The dose and the structures share a frame of reference, so no REG was used.")
    ct = collection.series_of(structure_set)
    ct = ct if ct and ct.frame == structure_set.frame else None
    pair = DosePair(dose, structure_set, ct, chain, ())
    notes += check_same_patient([*pair.inputs, *([ct.first] if ct else [])])
    collection.check_undisputed(pair.inputs, Waivers())
    if ct:
        notes += collection.check_whole(ct, structure_set.detail["images"], structure_set, Waivers(True))
    return replace(pair, notes=tuple(dict.fromkeys(notes)))


def _doses(collection: Collection, wanted: str | None) -> list[Header]:
    groups = doses_by_plan(collection, ours=True)
    grids = [dose for dose in collection.of_kind("RTDOSE") if dose.detail["grid"]]
    if not grids:
        raise Refusal("The input has no RTDOSE with a dose grid. Give one, with its structure set.")
    if one := next((dose for dose in grids if dose.uid == wanted), None):
        key, part = (one.plans, one.frame, one.detail["summation"], one.detail["type"]), itemgetter("groups", "beams")
        alike = [h for h in grids if (h.plans, h.frame, h.detail["summation"], h.detail["type"]) == key]
        return [one, *(other for other in alike if part(other.detail) != part(one.detail))]  # with its other parts
    heads = {collection.by_uid.get(anchor, doses[0]).uid: doses for anchor, doses in groups.items()}
    headers = [collection.by_uid[uid] for uid in heads]
    if wanted is not None:
        return heads[_named(headers, wanted, "--plan").uid]
    if len(groups) > 1:
        raise Refusal(f"The input has doses of several plans: {listing(headers)}. Choose one with --plan.")
    return heads[headers[0].uid]


def _named(headers: Sequence[Header], wanted: str, option: str) -> Header:
    found = [header for header in headers if wanted in (header.uid, header.label)]
    found = found or [header for header in headers if header.label.casefold() == wanted.strip().casefold()]
    if len(found) != 1:
        raise Refusal(
            f"{option} '{wanted}' names {len(found) or 'none'} of these: {listing(headers) or 'there are none'}. "
            "Give the label or the UID of one."
        )
    return found[0]


def _chain(links: Sequence[Link], structure_set: Header, dose: Header) -> Chain:
    """A deformable REG comes before a rigid one between the same frames, which was its start."""
    chains = shortest_chains(links, structure_set.frame, {dose.frame})
    if not chains or not dose.frame:
        raise Refusal(
            f"{structure_set.name} and {dose.name} are in different frames of reference, and no REG joins them. "
            "Add the REG, or give the dose's own structure set."
        )
    deformed = [sum(link.is_deformable for link in chain) for chain in chains]
    best = [chain for chain, count in zip(chains, deformed, strict=True) if count == max(deformed)]
    return only_one(best, "Choose with --registration.")
