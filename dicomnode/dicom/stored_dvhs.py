"""The DVHs that a planning system put into its RTDOSE (PS3.3 C.8.8.4)."""

from typing import NamedTuple

import numpy as np
from pydicom import Dataset

from dicomnode.dicom.collection import Collection
from dicomnode.dicom.dose_pairs import DosePair
from dicomnode.dicom.encoding import parse
from dicomnode.dicom.values import items, numbers, referenced, text
from dicomnode.dose.dvh import Dvh


class StoredDvh(NamedTuple):
    dvh: Dvh
    in_cc: bool  # or else its volumes are percentages


def stored_dvhs(collection: Collection, pair: DosePair) -> tuple[dict[int, StoredDvh], list[str]]:
    """By ROI number, from the dose or from an RTDOSE of the same kind and plan that holds only DVHs. With notes."""
    first, found, unread = pair.dose.first, dict[int, StoredDvh](), 0
    if len(pair.dose.parts) > 1:  # each part's DVHs are not the sum's
        return found, []
    key = first.plans, first.patient_id, first.detail["summation"], first.detail["type"]
    beside = [h for h in collection.of_kind("RTDOSE") if first.plans and not h.detail["grid"]]
    beside = [h for h in beside if (h.plans, h.patient_id, h.detail["summation"], h.detail["type"]) == key]
    for header in (first, *beside):
        dataset, planned = parse(header.path), pair.dose.plan.structure_sets if pair.dose.plan else []
        of_this_set = pair.structure_set.uid in (referenced(dataset, "ReferencedStructureSetSequence") or planned)
        for entry in items(dataset, "DVHSequence"):
            try:
                (roi,) = items(entry, "DVHReferencedROISequence")
                if not of_this_set or text(roi, "DVHROIContributionType") == "EXCLUDED":
                    raise ValueError("it is not of one of these ROIs")
                found.setdefault(int(text(roi, "ReferencedROINumber")), _read(entry))
            except ValueError:
                unread += 1
    note = f"{unread} DVHs in the dose are not shown: they are not in gray, or not of one ROI of this structure set."
    return found, [note] if unread else []


def _read(entry: Dataset) -> StoredDvh:
    kind, units = text(entry, "DVHType"), text(entry, "DVHVolumeUnits")
    if (
        text(entry, "DoseUnits") != "GY"
        or kind not in ("CUMULATIVE", "DIFFERENTIAL")
        or units not in ("CM3", "PERCENT")
    ):
        raise ValueError("its units are unknown")
    widths, volumes = numbers(entry, "DVHData").reshape(-1, 2).T
    edges = np.r_[0, widths.cumsum()] * numbers(entry, "DVHDoseScaling").prod()
    reached = np.r_[volumes if kind == "CUMULATIVE" else volumes[::-1].cumsum()[::-1], 0].clip(0)
    rising = np.diff(reached).max(initial=0) > 1e-3 * reached[0]
    if rising or not (np.isfinite(edges + reached).all() and (np.diff(edges) >= 0).all() and reached[0] > 0):
        raise ValueError("it is no DVH")
    reached = np.minimum.accumulate(reached)
    mean = float(np.trapezoid(reached, edges) / reached[0])
    occupied = slice(np.flatnonzero(reached >= reached[0] * (1 - 1e-12))[-1], np.flatnonzero(reached)[-1] + 2)
    edges, reached = edges[occupied].copy(), reached[occupied]

    def stated(keyword: str, low: float, high: float, otherwise: float) -> float:
        """Finer than the bins, but some systems give it in percent."""
        return next((float(value) for value in numbers(entry, keyword) if low <= value <= high), otherwise)

    edges[0] = stated("DVHMinimumDose", edges[0], edges[1], edges[0])
    edges[-1] = stated("DVHMaximumDose", edges[-2], edges[-1], edges[-1])
    width = float(np.diff(edges).max())
    return StoredDvh(Dvh(edges, reached, stated("DVHMeanDose", mean - width, mean + width, mean)), units == "CM3")
