"""The doses that go only to destinations that ask: the bounds of the delivered dose, EQD2 and BED."""

from collections.abc import Sequence

from pydicom import Dataset

from dicomnode.dicom.header import Header
from dicomnode.dicom.rtdose import mark_deformed, write_dose
from dicomnode.dicom.rtplan import write_plan
from dicomnode.dicom.writing import EXTRA_SERIES, fingerprint
from dicomnode.geometry.volume import Volume

BOUND = "percentile of the delivered dose in each voxel. No course gives it everywhere at once, so its DVH is no bound."
MEANINGS = {
    "low": f"The 2.5th {BOUND}",
    "high": f"The 97.5th {BOUND}",
    "eqd2": "The equivalent dose in 2 Gy fractions (EQD2), not a physical dose.",
    "bed": "The biologically effective dose (BED), not a physical dose.",
}


def extra_objects(
    name: str,
    dose: Volume,
    like: Dataset,
    structure_set: Header,
    original_plan: Header | None,
    fractions: int,
    key: str,
    label: str,
    description: str,
    registration_uids: Sequence[str],
    effective: bool = False,
) -> tuple[Dataset, Dataset]:
    """An RTPLAN and its RTDOSE. The plan is its own, since a planning system sums the doses of one plan.

    `key` and `label` may be the delivered dose's. `effective` says that the course's dose is RBE-weighted.
    """
    extra, number = EXTRA_SERIES[name]
    key, label, biological = fingerprint(key, name), f"{name.upper()} {label}", extra != "bounds"
    description = f"{MEANINGS[name]} Never add it to another dose. {description}"[:1024]
    plan = write_plan(like, structure_set, original_plan, fractions, key, label, number, description)
    written = write_dose(dose, like, plan, key, label, number + 1, effective or biological)
    mark_deformed(written, registration_uids, biological)
    return plan, written
