"""What is here, how it links, what would run, and what is missing."""

from typing import Any

from dicomnode.dicom.collection import Collection, frames_of
from dicomnode.dicom.header import Header
from dicomnode.dicom.inputs import Inputs
from dicomnode.dicom.planning import recalculated_doses
from dicomnode.dicom.recalculated import scans_of
from dicomnode.dicom.series import Series
from dicomnode.errors import Refusal
from dicomnode.pipelines.cases import AccumulationCase, Candidate, candidates
from dicomnode.pipelines.settings import Settings


def inspect(inputs: Inputs, collection: Collection, settings: Settings) -> dict[str, Any]:
    in_series = {uid for series in collection.series.values() for uid in series.uids}
    others = [header for header in collection.by_uid.values() if header.uid not in in_series]
    return {
        "objects": [*map(_series, collection.series.values()), *(_object(collection, h) for h in others)],
        "cases": [_case(collection, candidate, settings) for candidate in candidates(collection)],
        "unreadable": [{"file": inputs.names[h.path], "reason": h.damage} for h in inputs.headers if h.damage],
        "not_dicom": inputs.strays,
    }


def _row(header: Header, kind: str, uid: str, about: str) -> dict[str, Any]:
    about += "; written by dicomnode" if header.ours else ""
    return {"kind": kind, "label": header.label, "patient_id": header.patient_id, "uid": uid, "about": about}


def _series(series: Series) -> dict[str, Any]:
    about = f"{len(series.images)} slices, z = {series.z[0]:.1f} to {series.z[-1]:.1f} mm"
    about += f", {series.day}" if series.day else ""
    about += f", phase {series.phase_percent:.0f}%" if series.phase_percent is not None else ""
    return _row(series.first, "CBCT" if series.is_cbct else "CT", series.uid, about)


def _object(collection: Collection, header: Header) -> dict[str, Any]:
    def named(uids: list[str], kind: str) -> str:
        names = [collection.by_uid[uid].name if uid in collection.by_uid else f"a missing {kind}" for uid in uids]
        return ", ".join(names) or f"no {kind}"

    detail = header.detail
    if header.kind == "RTSTRUCT":
        on = [s.name for s in collection.series.values() if s.uid in detail["series"] or s.uids & set(detail["images"])]
        about = f"{'contours' if detail['volumes'] else 'points only'}, on {', '.join(on) or 'no CT that is here'}"
    elif header.kind == "RTPLAN":
        about = f"{sum(detail['fractions']) or 'unknown'} fractions, uses {named(header.structure_sets, 'RTSTRUCT')}"
    elif header.kind == "RTDOSE":
        about = f"{detail['summation']} dose in {detail['units']}, of {named(header.plans, 'RTPLAN')}"
        about += "" if detail["grid"] else "; no dose grid"
        if header in recalculated_doses(collection):
            scans = " or ".join(series.name for series in scans_of(collection, header))
            about += f"; recalculated on {scans or 'no CBCT that is here'}"
    elif header.kind == "REG":
        joined = [series.name for series in collection.series.values() if series.frame in frames_of(header)]
        about = f"rigid, of {' and '.join(joined) or 'no series that is here'}"
    elif header.kind == "RTRECORD":
        about = f"fractions {sorted({beam['fraction'] for beam in detail['beams']})} of {named(header.plans, 'RTPLAN')}"
    else:
        about = "a localizer, or without a position" if header.kind else "not used as input"
    return _row(header, header.kind_name, header.uid, about)


def _case(collection: Collection, candidate: Candidate, settings: Settings) -> dict[str, Any]:
    try:
        case = candidate.link(collection, settings)
    except Refusal as refusal:
        state, reason = refusal.state, str(refusal)
    else:
        state, reason = "ready", "Runs if the CT holds both lungs from apex to dome."
        if isinstance(case, AccumulationCase):
            schedule = case.schedule
            delivered = schedule.delivered or "an unknown number"
            doses = sum(image.dose is not None for image in case.course.images)
            reason = f"{len(case.course.images)} CBCTs" + (f", {doses} with a recalculated dose" if doses else "")
            reason += f"; {delivered} of {schedule.planned} fractions delivered."
    return {"pipeline": candidate.pipeline, "subject": candidate.subject, "state": state, "reason": reason}
