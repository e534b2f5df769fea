"""Each plan's dose, accumulated over the breathing cycle back onto the planning anatomy."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pydicom import Dataset

from dicomnode.dicom.encoding import parse
from dicomnode.dicom.phases import MeasuredScan
from dicomnode.dicom.rtdose import add_dvhs, mark_deformed, read_dose, write_dose
from dicomnode.dicom.rtplan import read_prescription, write_plan
from dicomnode.dicom.rtstruct import read_structures
from dicomnode.dicom.series import Series
from dicomnode.dicom.writing import fingerprint
from dicomnode.dose.bands import Band
from dicomnode.dose.breathing import BreathingDose
from dicomnode.dose.clouds import SKIN_MM, Cloud, depth_in
from dicomnode.dose.dvh import WHOLE, Asked, Region
from dicomnode.errors import Refusal
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.volume import Volume
from dicomnode.motion.samples import Motions
from dicomnode.pipelines import dose_notes
from dicomnode.pipelines.breathing_cases import MeasuredCase, Planned, SynthesisCase
from dicomnode.pipelines.dose_scale import scale_doubt
from dicomnode.pipelines.dose_tables import metric_table
from dicomnode.pipelines.measured_motion import check_shows
from dicomnode.pipelines.result import NOTICE, digests, rounded
from dicomnode.pipelines.settings import Settings
from dicomnode.pipelines.treatment import Treatment

SERIES_NUMBER = 4300
LIMITS = (
    "The 4D dose is the planned dose taken as unchanged by the anatomy (the static dose cloud), an approximation for "
    "photons only. It has no interplay between the motion and the delivery, and no setup error or daily correction."
)


@dataclass(frozen=True, eq=False)
class Dose4d:
    case: Planned
    treatment: Treatment
    planned: Volume
    dose: Volume
    bands: dict[Region, Band]
    facts: dict[str, Any]
    notes: list[str]

    @classmethod
    def of(
        cls,
        case: Planned,
        scan: MeasuredScan | None,
        treatment: Treatment,
        motions: Motions,
        depth: Volume,
        rois: Sequence[Structure],
        settings: Settings,
    ) -> Dose4d:
        """`depth` is below the skin."""
        source = case.dose
        planned, prescription = read_dose(source.parts).to(depth.device), read_prescription(source.plan)
        fractions, notes = source.fractions, [treatment.words, *dose_notes.on_parts(source)]
        if scan:
            check_shows(scan, planned)
        if source.per_session and not fractions:
            raise Refusal("It is the dose of one session, and no plan gives one number of fractions. Send the total.")
        if doubt := scale_doubt(source, float(planned.values.max()), fractions, prescription):
            notes += settings.waivers.require(f"scale:{source.first.uid}", doubt, "Export the total, or accept it")
        planned = Volume(planned.values * (fractions if source.per_session else 1), planned.grid)
        cloud = Cloud.of(planned, depth.resampled_to(planned.grid).values > SKIN_MM)
        moved = BreathingDose.of(planned, cloud, motions)
        asked = Asked.also(settings.metrics, None if source.of_several_plans else prescription.single_gy)
        asked = Asked(asked.metrics, settings.prescription_gy or asked.prescription_gy)
        regions = [Region.of(structure, planned) for structure in rois if structure.is_anatomy and structure.has_volume]
        bands = {region: moved.band(region, asked.answerable) for region in regions if region.coverage}
        table = {
            region.structure.name: {
                "volume_cc": rounded(region.volume_cc),
                "coverage": rounded(region.coverage),
                "left_dose_grid": rounded(region.mean_of(moved.beyond) if region.coverage else None),
                "metrics": metric_table(bands.get(region), "breathing", names=[m.name for m in asked.metrics]),
            }
            for region in regions
        }
        facts = {
            "plan": (source.plan or source.first).label or source.first.uid,
            "dose_uid": source.first.uid,
            "treatment": treatment.technique,
            "treatment_source": treatment.source,
            "prescription_gy": asked.prescription_gy,
            "structures": table,
        }
        notes += [*dose_notes.on_metrics(asked), *dose_notes.on_margins([region.structure for region in bands])]
        return cls(case, treatment, planned, moved.dose, bands, facts, notes)

    def objects(
        self, ct: Series, key: str, label: str, derivation: str, registrations: Sequence[str] = ()
    ) -> Iterator[Dataset]:
        """`key` is the motion's."""
        like, case, source = parse(ct.first.path, pixels=False), self.case, self.case.dose
        key = fingerprint(key, digests(case.inputs), self.treatment.technique, self.treatment.stated)
        label = f"{label} DOSE{', gated' * (self.treatment.technique == 'gated')}"
        about = f"Holds a dose with breathing and cannot be treated. {NOTICE} {LIMITS} {derivation}"[:1024]
        plan = write_plan(
            like, case.structure_set, source.plan, source.fractions or None, key, label, SERIES_NUMBER, about
        )
        dose = write_dose(self.dose, like, plan, key, label, SERIES_NUMBER + 1)
        mark_deformed(dose, registrations, by_fractions=False)
        dvhs = {region.structure.number: band.likely for region, band in self.bands.items() if region.coverage >= WHOLE}
        add_dvhs(dose, case.structure_set, dvhs)
        yield from (plan, dose)


def doses_4d(
    case: SynthesisCase,
    motions: Callable[[], Motions],
    body: Volume,
    structures: Sequence[Structure],
    settings: Settings,
) -> tuple[list[Dose4d], list[str]]:
    """With notes. A dose that cannot be used stops nothing else."""
    found, notes, scan = [], [], case.scan if isinstance(case, MeasuredCase) else None
    for planned in case.doses:
        try:
            treatment = Treatment.of(case.ct, planned.dose.plan, settings, scan is not None)
            if not treatment.moves:
                raise Refusal(treatment.words)
            is_same = planned.structure_set is case.structure_set
            rois = structures if is_same else read_structures(planned.structure_set, case.ct.z)
            found.append(
                Dose4d.of(planned, scan, treatment, treatment.during(motions()), depth_in(body), rois, settings)
            )
        except Refusal as refusal:
            notes.append(f"There is no 4D dose of {planned.name}. {refusal}")
    return found, [*dict.fromkeys([*[LIMITS] * bool(found), *(n for dose in found for n in dose.notes), *notes])]
