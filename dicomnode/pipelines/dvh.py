"""DVH metrics for a structure set and a dose."""

from typing import Any

from dicomnode.dicom.collection import Collection, Waivers, listing
from dicomnode.dicom.planning import doses_by_plan, plan_dose, structure_set_of
from dicomnode.dicom.rtdose import read_dose
from dicomnode.dicom.rtstruct import read_structures
from dicomnode.dose.dvh import Region
from dicomnode.dose.metrics import STANDARD
from dicomnode.errors import Refusal
from dicomnode.pipelines.devices import choose_device
from dicomnode.pipelines.result import rounded
from dicomnode.pipelines.settings import Progress, Settings, no_progress


def dvh_metrics(collection: Collection, settings: Settings, progress: Progress = no_progress) -> dict[str, Any]:
    groups = list(doses_by_plan(collection, ours=True).values())
    if not groups:
        raise Refusal("The input has no RTDOSE with a dose grid. Give one, with its structure set.")
    if len(groups) > 1:
        raise Refusal(f"The input has doses of several plans: {listing(g[0] for g in groups)}. Give one at a time.")
    chosen = plan_dose(collection, groups[0])
    structure_set, notes = structure_set_of(collection, chosen, exactly=False)
    collection.check_undisputed([*chosen.parts, structure_set], Waivers())
    ct = collection.series_of(structure_set)
    if ct:
        notes += collection.check_whole(ct, structure_set.detail["images"], structure_set, Waivers(True))
    if chosen.first.detail["summation"] == "FRACTION_SESSION":
        notes.append("This is the dose of one session, not of the course.")
    if chosen.first.detail["type"] == "EFFECTIVE":
        notes.append("This dose is biologically weighted.")

    dose = read_dose(chosen.parts).to(choose_device(settings.device))
    structures = read_structures(structure_set, ct.z if ct else None)
    found: dict[str, Any] = {}
    for done, structure in enumerate(structures):
        progress("Computing DVHs", done / len(structures))
        if not structure.has_volume:
            if structure.planes:
                notes.append(f"'{structure.name}' has one contour and no known slice spacing. Add the CT.")
            continue
        region = Region.of(structure, dose)
        dvh = region.dvh(dose) if region.coverage else None
        found[structure.name] = {
            "volume_cc": rounded(region.volume_cc),
            "coverage": rounded(region.coverage),
            "metrics": {metric.name: rounded(dvh.metric(metric) if dvh else None) for metric in STANDARD},
        }
    if any(entry["coverage"] < 0.999 for entry in found.values()):
        notes.append("Where coverage is below 1, the metrics are of the part inside the dose grid alone.")
    return {"structures": found, "notes": notes}
