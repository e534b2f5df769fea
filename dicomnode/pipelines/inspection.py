"""What is here, how it links, what would run, and what is missing."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from dicomnode.dicom.collection import Collection
from dicomnode.dicom.header import Header
from dicomnode.dicom.inputs import Inputs
from dicomnode.errors import Refusal
from dicomnode.pipelines.breathing_cases import MeasuredCase
from dicomnode.pipelines.cases import AccumulationCase, Candidate, candidates
from dicomnode.pipelines.descriptions import about_object, about_series
from dicomnode.pipelines.settings import Settings


def inspect(inputs: Inputs, collection: Collection, settings: Settings) -> dict[str, Any]:
    files: dict[str, list[str]] = defaultdict(list)
    for header in inputs.headers:
        if not header.damage:
            files[header.uid].append(inputs.names[header.path])

    def row(header: Header, kind: str, uid: str, about: str, of: Iterable[str]) -> dict[str, Any]:
        if collection.conflicts.intersection(of):
            about = f"{about.rstrip('.')}; its files have one instance UID and different contents: give one at a time"
        return _row(header, kind, uid, about, [name for each in of for name in files[each]])

    in_series = {uid for series in collection.series.values() for uid in series.uids}
    objects = [
        row(series.first, "CBCT" if series.is_cbct else "CT", series.uid, about_series(collection, series), series.uids)
        for series in collection.series.values()
    ]
    objects += [
        row(header, header.kind_name, header.uid, about_object(collection, header), [header.uid])
        for header in collection.by_uid.values()
        if header.uid not in in_series
    ]
    objects += [
        _row(header, header.kind_name, header.uid, f"cannot be used: {header.damage}", [inputs.names[header.path]])
        for header in filter(only_lacks_attributes, inputs.headers)
    ]
    return {
        "objects": objects,
        "cases": [_case(collection, candidate, settings) for candidate in candidates(collection)],
        "unreadable": [
            {"file": inputs.names[h.path], "kind": h.kind_name, "reason": h.damage, "remedy": h.remedy}
            for h in inputs.headers
            if h.damage
        ],
        "not_dicom": list(inputs.strays),
        "recognised": {name: what for name, what in inputs.strays.items() if what},
    }


def only_lacks_attributes(header: Header) -> bool:
    """It is whole, and says what it is."""
    return "lacks" in header.detail and bool(header.sop_class or header.detail["modality"])


def _row(header: Header, kind: str, uid: str, about: str, files: Iterable[str]) -> dict[str, Any]:
    about += "; written by dicomnode" if header.ours else ""
    known = {"kind": kind, "label": header.label, "patient_id": header.patient_id, "uid": uid}
    return known | {"about": about, "files": sorted(set(files))}


def _case(collection: Collection, candidate: Candidate, settings: Settings) -> dict[str, Any]:
    try:
        case = candidate.link(collection, settings)
        _check_pixels(collection, case.inputs)
    except Refusal as refusal:
        state, reason = refusal.state, str(refusal)
    else:
        state, reason = "ready", "Runs if the CT holds both lungs from apex to dome."
        if isinstance(case, MeasuredCase):
            reason = f"Measured, so nothing is synthesised. The planning anatomy is {case.ct.name}."
        if not isinstance(case, AccumulationCase):
            reason += "".join(f" 4D dose of {dose.name}." for dose in case.doses)
        else:
            schedule = case.schedule
            delivered = schedule.delivered or "an unknown number"
            doses = sum(image.dose is not None for image in case.course.images)
            reason = f"{len(case.course.images)} CBCTs" + (f", {doses} with a recalculated dose" if doses else "")
            reason += f"; {delivered} of {schedule.planned} fractions delivered."
    return {"pipeline": candidate.pipeline, "subject": candidate.subject, "state": state, "reason": reason}


def _check_pixels(collection: Collection, inputs: Sequence[Header]) -> None:
    """What the job would refuse as soon as it read them."""
    for uid in dict.fromkeys(header.series for header in inputs if header.kind == "CT"):
        collection.series[uid].check_pixels()
    for header in inputs:
        if header.unusable:
            raise Refusal(f"{header.name} {header.unusable}")
