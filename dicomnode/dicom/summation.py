"""Which of a plan's doses make up its total, each part once, and whether that is for the course or one session."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from dicomnode.dicom.collection import Collection, check_same_patient, listing
from dicomnode.dicom.encoding import parse
from dicomnode.dicom.header import Header, same_content
from dicomnode.dicom.values import items
from dicomnode.errors import Refusal

ONE_PLANS = ("PLAN", "FRACTION", "FRACTION_SESSION")
TOTALS = (*ONE_PLANS, "MULTI_PLAN")
PREFERRED = (*ONE_PLANS, "BEAM", "BEAM_SESSION", "MULTI_PLAN")


@dataclass(frozen=True)
class PlanDose:
    parts: tuple[Header, ...]  # one total, or one dose for each fraction group or each beam
    plan: Header | None

    @property
    def first(self) -> Header:
        return self.parts[0]

    @property
    def inputs(self) -> list[Header]:
        return [*([self.plan] if self.plan else []), *self.parts]

    @property
    def fractions(self) -> int:
        """0 unless its plan gives one number."""
        counts = self.plan.detail["fractions"] if self.plan and not self.of_several_plans else []
        return int(counts[0]) if len(counts) == 1 else 0

    @property
    def per_session(self) -> bool:
        """Every other type is for the whole course, FRACTION and BEAM too (PS3.3 C.8.8.3)."""
        return str(self.first.detail["summation"]).endswith("_SESSION")

    @property
    def of_several_plans(self) -> bool:
        return self.first.detail["summation"] == "MULTI_PLAN" or len(set(self.first.plans)) > 1

    def check_one_fraction_group(self) -> None:
        later_group = self.first.detail["summation"] != "PLAN" and max(self.first.detail["groups"], default=0) > 1
        if self.of_several_plans or (len(self.plan.detail["fractions"]) > 1 if self.plan else later_group):
            raise Refusal(
                "The dose is of several plans or fraction groups, which have no one fraction. Send one plan's."
            )


def distinct(doses: Sequence[Header]) -> list[Header]:
    """A planning system may give the same dose a new UID at each export."""
    kept: list[Header] = []
    for dose in doses:
        alike = (other for other in kept if other.detail == dose.detail)
        if not any(same_content(other, dose, ("SOPInstanceUID", "SeriesInstanceUID")) for other in alike):
            kept.append(dose)
    return kept


def plan_dose(collection: Collection, doses: Sequence[Header]) -> PlanDose:
    return total_of(doses, collection.plan_of(doses[0]))


def total_of(doses: Sequence[Header], plan: Header | None) -> PlanDose:
    """Parts are summed only without a total, and only if each is here."""
    check_same_patient([*doses, *([plan] if plan else [])])
    if len({dose.frame for dose in doses}) > 1:
        raise Refusal(
            f"One plan has doses in several frames of reference: {listing(doses)}. Send the plan, or only one."
        )
    doses = [dose for dose in doses if dose.detail["units"] == "GY" and dose.detail["type"] != "ERROR"] or doses
    types = [_summation(dose, plan) for dose in doses]
    best = next((summation for summation in PREFERRED if summation in types), None)
    if best is None:
        raise Refusal(f"{doses[0].name} is a {types[0] or 'nameless kind of'} dose. Export the plan's total dose.")
    parts = distinct([dose for dose, summation in zip(doses, types, strict=True) if summation == best])
    in_groups = plan is not None and len(plan.detail["groups"]) > 1
    if best.startswith("BEAM"):
        _check_each_once(parts, plan, "beams")
    elif len(parts) > 1 and not (best == "FRACTION" and in_groups):
        raise Refusal(f"One plan has several total doses: {listing(parts)}. Give only one, with all its planes.")
    if in_groups and best in ("FRACTION", "BEAM"):
        _check_each_once(parts, plan, "groups", repeated=best == "BEAM")
    if plan and in_groups and (best == "BEAM_SESSION" or (best == "BEAM" and _shares_beams(plan))):
        raise Refusal("The beams' doses cannot be summed over the plan's fraction groups. Export its total dose.")
    if len(kinds := sorted({part.detail["type"] or "PHYSICAL" for part in parts})) > 1:
        raise Refusal(f"The plan's partial doses are {' and '.join(kinds)}, which cannot be added. Export its total.")
    return PlanDose(tuple(parts), plan)


def _shares_beams(plan: Header) -> bool:
    beams = items(parse(plan.path), "FractionGroupSequence", "ReferencedBeamSequence")
    used = [beam.get("ReferencedBeamNumber") for beam in beams]
    return any(used.count(number) > 1 for number in plan.detail["beams"])


def _summation(dose: Header, plan: Header | None) -> str:
    """A dose that calls itself a total, yet lists only some of the plan's beams, is those beams'."""
    said, beams = str(dose.detail["summation"]), set(dose.detail["beams"])
    single = plan is not None and len(plan.detail["groups"]) < 2 and len(dose.plans) == 1
    if plan and single and said in ONE_PLANS and beams and beams < set(plan.detail["beams"]):
        return "BEAM_SESSION" if said.endswith("_SESSION") else "BEAM"
    return said


def _check_each_once(parts: Sequence[Header], plan: Header | None, key: str, repeated: bool = False) -> None:
    given = sorted(number for dose in parts for number in dose.detail[key])
    given = sorted(set(given)) if repeated else given
    if plan is None or given != sorted(plan.detail[key]) or not all(dose.detail[key] for dose in parts):
        expected = f"the plan has {plan.detail[key]}" if plan else "the plan is not here to say which it has"
        remedy = "Export the plan's total dose." if plan else "Add the plan, or export its total dose."
        what = "beams" if key == "beams" else "fraction groups"
        unnamed = "" if all(dose.detail[key] for dose in parts) else " and for some that they do not name"
        raise Refusal(f"There are doses for {what} {given}{unnamed}, and {expected}. {remedy}")
