"""RT Plan Storage."""

from dataclasses import dataclass

from pydicom import Dataset, uid

from dicomnode.dicom.encoding import parse
from dicomnode.dicom.header import Header
from dicomnode.dicom.values import items, numbers, text
from dicomnode.dicom.writing import item, new_object, reference


@dataclass(frozen=True)
class Prescription:
    targets_gy: tuple[float, ...] = ()  # each level, for the whole course
    beams_gy: float | None = None  # in one fraction, at the points where the beams' doses are specified

    @property
    def single_gy(self) -> float | None:
        return self.targets_gy[0] if len(self.targets_gy) == 1 else None


def read_prescription(plan: Header | None) -> Prescription:
    """Plans need not state one, and a value that is no number states none."""
    dataset = parse(plan.path) if plan else Dataset()
    references = (r for r in items(dataset, "DoseReferenceSequence") if text(r, "DoseReferenceType") == "TARGET")
    beams = items(dataset, "FractionGroupSequence", "ReferencedBeamSequence")
    try:
        targets = {float(gray) for target in references for gray in numbers(target, "TargetPrescriptionDose")}
        total = sum(float(numbers(beam, "BeamDose").sum()) for beam in beams)
    except ValueError:
        return Prescription()
    return Prescription(tuple(sorted(gray for gray in targets if 0 < gray < 1e4)), total if 0 < total < 1e4 else None)


def write_plan(
    like: Dataset,
    structure_set: Header | Dataset,
    original: Header | None,
    fractions: int | None,
    key: str,
    label: str,
    series_number: int,
    description: str,
) -> Dataset:
    """An unapproved plan with no beams, for a dose that must not be taken for the clinical plan's own."""
    plan = new_object(like, uid.RTPlanStorage, "RTPLAN", key, label, series_number)
    group = item(
        FractionGroupNumber=1,
        NumberOfFractionsPlanned=fractions,
        NumberOfBeams=0,
        NumberOfBrachyApplicationSetups=0,
    )
    plan.update(
        item(
            OperatorsName=None,
            RTPlanLabel=f"{label} "[:17].rsplit(" ", 1)[0][:16],  # whole words: 12/35 must not become 12/3
            RTPlanName=label[:64],
            RTPlanDescription=description,
            RTPlanDate=None,
            RTPlanTime=None,
            PlanIntent="RESEARCH",
            RTPlanGeometry="PATIENT",
            ReferencedStructureSetSequence=[reference(structure_set)],
            FractionGroupSequence=[group],
            ApprovalStatus="UNAPPROVED",
        )
    )
    if original is not None:
        plan.ReferencedRTPlanSequence = [reference(original, RTPlanRelationship="PREDECESSOR")]
    return plan
