"""A case's images, as far as they link. A held case has them too, since that is when they are looked at."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sqlalchemy import select

from dicomnode.dicom.collection import Collection
from dicomnode.dicom.ct import grid_of
from dicomnode.dicom.header import Header
from dicomnode.dicom.matches import couch_match
from dicomnode.dicom.phases import breathing_scans
from dicomnode.dicom.planning import referenced_sets
from dicomnode.dicom.reg import read_rigid
from dicomnode.dicom.replans import cbcts_of, claims_on_cbcts, plans_in
from dicomnode.dicom.rtstruct import read_structures
from dicomnode.dicom.series import Series
from dicomnode.errors import Refusal
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.transforms import RigidTransform
from dicomnode.node.catalog import Catalog
from dicomnode.node.config import Config
from dicomnode.node.review import as_they_came, case_id_of
from dicomnode.node.tables import Instance
from dicomnode.pipelines.cases import candidates


@dataclass(frozen=True, eq=False)
class Scans:
    collection: Collection  # with the images that were left out
    ct: Series | None
    structure_set: Header | None
    others: list[Series]  # CBCTs or phases
    excluded: dict[str, str]  # names, by the UIDs of series of images and of other objects

    @classmethod
    def of(cls, config: Config, catalog: Catalog, patient_id: str, case_id: str) -> Scans:
        with catalog.transaction() as session:
            theirs = session.scalars(select(Instance).filter_by(patient_id=patient_id)).all()
        left_out = {row: Header(**row.header) for row in theirs if row.excluded and not row.header["damage"]}
        excluded = {h.series if h.kind == "CT" else h.uid: h.name for h in left_out.values()}
        rows = as_they_came(
            [row for row in theirs if not row.excluded or (row in left_out and left_out[row].kind == "CT")]
        )
        found = Collection([row.header_in(catalog.folder) for row in rows], config.cbct_sources)
        anchor = next((c.anchor for c in candidates(found) if case_id_of(patient_id, c) == case_id), "")
        plans = plans_in(found)
        if plan := next((plan for plan in plans if plan.anchor == anchor), None):
            drawn = next(iter(referenced_sets(found, plan.doses[0])), None)
            return cls(found, plan.ct, drawn, cbcts_of(plan, claims_on_cbcts(found, plans)), excluded)
        phases = next(([*scan.series] for scan in breathing_scans(found) if scan.key == anchor), [])
        sets = {series: header for header in found.structure_sets() for series in found.all_series_of(header)}
        ct = min(phases, key=lambda phase: phase not in sets) if phases else found.series.get(anchor)
        if ct and ct.is_cbct:
            return cls(found, None, None, [ct], excluded)
        return cls(found, ct, sets.get(ct) if ct else None, [phase for phase in phases if phase is not ct], excluded)

    @cached_property
    def structures(self) -> list[Structure]:
        if not (self.ct and self.structure_set):
            return []
        return [roi for roi in read_structures(self.structure_set, self.ct.z) if roi.has_volume]

    @cached_property
    def placements(self) -> dict[str, tuple[RigidTransform | None, str]]:
        """By series: from the CT's frame to its own, and where that comes from."""
        return {series.uid: self._placement(series) for series in self.others}

    def _placement(self, series: Series) -> tuple[RigidTransform | None, str]:
        if self.ct is None:
            return None, "nothing: it has no planning CT"
        frames = self.ct.frame, series.frame
        try:
            if chain := couch_match(self.collection, series, self.ct.frame)[0]:
                return read_rigid(chain).inverse(), f"the couch match, {chain[0].header.name}"
            if series.frame == self.ct.frame:
                return RigidTransform.identity(*frames), "the frame of reference that it shares with the CT"
            matrix, (start, end) = np.eye(4), (grid.low + grid.high for grid in map(grid_of, (self.ct, series)))
        except Refusal as refusal:
            return None, f"nothing. {refusal}"
        matrix[:3, 3] = (end - start) / 2
        return RigidTransform(matrix, *frames), "its centre alone, since it has no REG"
