"""A line for `inspect` on each series and object: what it is, what it links to, and why it cannot be used."""

from collections.abc import Sequence

from dicomnode.dicom.collection import Collection
from dicomnode.dicom.details import RAW_DATA
from dicomnode.dicom.header import Header
from dicomnode.dicom.planning import recalculated_doses
from dicomnode.dicom.recalculated import scans_of
from dicomnode.dicom.series import Series
from dicomnode.errors import Refusal

OF_ANOTHER_PATIENT = "{} that has another patient ID, and so is not linked"


def about_series(collection: Collection, series: Series) -> str:
    about = f"{_counted(len(series.images), 'slice')}, z = {series.z[0]:.1f} to {series.z[-1]:.1f} mm"
    about += f", {series.day}" if series.day else ""
    about += f", phase {series.phase_percent:.0f}%" if series.phase_percent is not None else ""
    about += ", enhanced multi-frame" if "frame_number" in series.first.detail else ""
    about += ", after lossy compression" if series.is_lossy else ""
    about += f"; {len(series.left_out)} left out, as localizers or without a position" if series.left_out else ""
    lists = [h.detail["images"] for h in collection.of_kind("RTSTRUCT")]
    lists += [entry["images"] for h in collection.of_kind("REG") for entry in h.detail["items"]]
    try:
        series.check_pixels()
        series.check_geometry(vouched_for=series.uids in map(frozenset, lists))
    except Refusal as refusal:
        about += f"; cannot be used: {str(refusal).replace(series.name, 'it')}"
    return about


def about_object(collection: Collection, header: Header) -> str:
    if header.kind:
        return _ABOUT[header.kind](collection, header)
    if header.sop_class == RAW_DATA and header.detail["modality"] == "REG":
        return "Elekta's RPS, a couch match in a private format; not used as input. Export a Spatial Registration."
    return "not used as input"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _linked(collection: Collection, header: Header, uids: Sequence[str], kind: str) -> str:
    def named(found: Header | None) -> str:
        if found is None:
            return f"a missing {kind}"
        return found.name if found.patient_id == header.patient_id else OF_ANOTHER_PATIENT.format(f"an {kind}")

    return ", ".join(named(collection.by_uid.get(uid)) for uid in uids) or f"no {kind}"


def _scans(header: Header, found: Sequence[Series]) -> str:
    own = header.patient_id
    return " and ".join(s.name if s.first.patient_id == own else OF_ANOTHER_PATIENT.format("a CT") for s in found)


def _structure_set(collection: Collection, header: Header) -> str:
    on = _scans(header, collection.all_series_of(header)) or "no CT that is here"
    return f"{'contours' if header.detail['volumes'] else 'points only'}, on {on}"


def _plan(collection: Collection, header: Header) -> str:
    count = sum(header.detail["fractions"])
    fractions = _counted(count, "fraction") if count else "no number of fractions"
    return f"{fractions}, uses {_linked(collection, header, header.structure_sets, 'RTSTRUCT')}"


def _dose(collection: Collection, header: Header) -> str:
    detail = header.detail
    about = f"{detail['summation']} dose in {detail['units']}, of {_linked(collection, header, header.plans, 'RTPLAN')}"
    if header in recalculated_doses(collection):
        scans = " or ".join(series.name for series in scans_of(collection, header))
        about += f"; recalculated on {scans or 'no CBCT that is here'}"
    if not detail["grid"]:
        return f"{about}; no dose grid, so it does not count as a dose"
    if detail["units"] != "GY" or detail["type"] == "ERROR":
        return f"{about}; cannot be used: it is {'a dose difference' if detail['type'] == 'ERROR' else 'not in gray'}"
    return f"{about}; cannot be used: it {header.unusable}" if header.unusable else about


def _registration(collection: Collection, header: Header) -> str:
    rigid, deformed = header.detail["items"], header.detail["deformed"]
    if not deformed and all(entry["of_2d"] for entry in rigid):
        return "rigid, of 2D images"
    frames = {header.frame, *(entry["frame"] for entry in (*rigid, *deformed))}
    joined = _scans(header, [series for series in collection.series.values() if series.frame in frames])
    return f"{'deformable' if deformed else 'rigid'}, of {joined or 'no series that is here'}"


def _record(collection: Collection, header: Header) -> str:
    plan = _linked(collection, header, header.plans, "RTPLAN")
    if fractions := sorted({beam["fraction"] for beam in header.detail["beams"]}):
        return f"fractions {fractions} of {plan}"
    return f"setup or imaging only, so it counts no fraction; of {plan}"


_ABOUT = {
    "CT": lambda collection, header: "a localizer, or without a position",
    "RTSTRUCT": _structure_set,
    "RTPLAN": _plan,
    "RTDOSE": _dose,
    "REG": _registration,
    "RTRECORD": _record,
}
