"""What the objects say of how a patient breathed during treatment."""

from collections.abc import Sequence
from typing import Literal

from dicomnode.dicom.encoding import parse
from dicomnode.dicom.header import Header
from dicomnode.dicom.series import Series
from dicomnode.dicom.values import items, text

Technique = Literal["free", "gated", "breath-hold", "tracked"]
# Respiratory Motion Compensation Technique, in the RT Patient Setup module (PS3.3 C.8.8.12).
IN_PLANS: dict[str, Technique] = {
    "BREATH_HOLD": "breath-hold",
    "TRACKING": "tracked",
    "GATING": "gated",
    "NONE": "free",
}


def technique_in(ct: Series, plan: Header | None, cbcts: Sequence[Series] = ()) -> tuple[Technique, str] | None:
    """With what says so. A breath-hold scan comes first, since a plan calls that treatment gating too."""
    for scans in ([ct], cbcts):
        if scans and all(series.is_breath_hold and not series.gating for series in scans):
            return "breath-hold", f"the description of {scans[0].name}"
    setups = items(parse(plan.path), "PatientSetupSequence", "MotionSynchronizationSequence") if plan else ()
    stated = {text(entry, "RespiratoryMotionCompensationTechnique") for entry in setups}
    for term, technique in IN_PLANS.items():
        if plan and term in stated:
            return technique, plan.name
    if len(ct.averaged) < 100:
        return "gated", f"the description of {ct.name}"
    return None
