"""RT Plan Storage. All that is read of a plan is in its header."""

from pydicom import Dataset, uid

from dicomnode.dicom.header import Header
from dicomnode.dicom.writing import item, new_object, reference


def write_plan(
    like: Dataset,
    structure_set: Header | Dataset,
    original: Header | None,
    fractions: int,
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
