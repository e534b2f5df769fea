"""What a course is treated with, and whether its dose stays put when the anatomy moves."""

from collections.abc import Sequence

from pydicom import uid

from dicomnode.dicom.encoding import parse
from dicomnode.dicom.header import Header
from dicomnode.dicom.summation import PlanDose
from dicomnode.dicom.values import items, text
from dicomnode.errors import Refusal

ION_CLASSES = {uid.RTIonPlanStorage, uid.RTIonBeamsTreatmentRecordStorage}


def radiation_of(dose: PlanDose, copies: Sequence[Header], records: Sequence[Header]) -> frozenset[str]:
    """From the plan and its copies or, where none says, from the classes of the objects. Refuses brachytherapy."""
    plans = [*([dose.plan] if dose.plan else []), *copies]
    radiation = frozenset(kind for plan in plans for kind in plan.detail["radiation"])
    if "BRACHY" in radiation:
        raise Refusal("The plan uses BRACHY sources, which move with the anatomy. Give an external-beam plan.")
    if radiation:
        return radiation
    classes = {header.sop_class for header in (*plans, *records)}
    if dose.first.plans and dose.plan is None:
        references = items(parse(dose.first.path, pixels=False), "ReferencedRTPlanSequence")
        classes |= {text(reference, "ReferencedSOPClassUID") for reference in references}
    return frozenset({"ION"} if classes & ION_CLASSES else ())


def why_no_static_cloud(radiation: frozenset[str], dose: PlanDose) -> str:
    """Empty where it holds."""
    if particles := sorted(radiation - {"PHOTON"}):
        return f"The plan uses {' and '.join(particles)}"
    return "The dose is biologically weighted" if dose.first.detail["type"] == "EFFECTIVE" else ""
