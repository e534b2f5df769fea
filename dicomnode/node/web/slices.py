"""The viewer's slices. Windowing and blending are the browser's."""

import base64
import threading
import time
from functools import lru_cache
from pathlib import Path

import numpy as np

from dicomnode.dicom.ct import read_ct
from dicomnode.dicom.header import header_of
from dicomnode.dicom.reg import PointMap, read_deformation
from dicomnode.errors import Refusal
from dicomnode.geometry.sections import CUTS, SIDES, Plane, Section, lines_of, outline
from dicomnode.node.web.scans import Scans
from dicomnode.node.web.schemas import Slice

UNKNOWN, MOST_PIXELS = -32768, 640
IDLE_SECONDS = 300


class Slicer:
    """One slice at a time, from a few volumes that stay in memory while someone looks."""

    def __init__(self) -> None:
        self._lock, self._used = threading.Lock(), 0.0
        self._volume, self._deformation = lru_cache(3)(read_ct), lru_cache(2)(_deformation)

    def forget_if_idle(self) -> None:
        if time.monotonic() > self._used + IDLE_SECONDS:
            self._volume.cache_clear()
            self._deformation.cache_clear()

    def cut(
        self, scans: Scans, plane: Plane, index: int | None, series: str | None, deformed: Path | None, roi: str | None
    ) -> Slice:
        """`deformed` is the scan's REG. Without an index, it goes through the ROI, or else the scan, or the CT."""
        scan = next((each for each in scans.others if each.uid == series), None)
        if scans.ct is None or (series and scan is None):
            raise Refusal("This case has no such scan." if scans.ct else "This case has no planning CT to show.")
        with self._lock:
            self._used = time.monotonic()
            structure = next((each for each in scans.structures if each.name == roi), None) if roi else None
            if roi and structure is None:
                raise Refusal("This case has no such ROI.")
            ct, image = self._volume(scans.ct), self._volume(scan) if scan else None
            rigid, placed_by = scans.placements[scan.uid] if scan else (None, "")
            if scan and rigid is None:
                raise Refusal(f"{scan.name} is placed by {placed_by}")
            box, positions = ct.grid, ct.grid.axes[CUTS[plane]]
            if index is None:
                middle = (box.low + box.high) / 2
                if structure:
                    inside = structure.interior().numpy()
                    middle = inside[np.linalg.norm(inside - inside.mean(0), axis=1).argmin()]
                elif image and rigid:
                    middle = np.mean(rigid.inverse().box(image.grid.low, image.grid.high), axis=0)
                index = int(np.abs(positions - middle[CUTS[plane]]).argmin())
            if not 0 <= index < len(positions):
                raise Refusal(f"The {plane} slices are numbered from 0 to {len(positions) - 1}.")
            step_mm = max(float(box.spacing[:2].min()), float((box.high - box.low).max()) / MOST_PIXELS)
            section = Section.through(plane, np.full(3, positions[index]), box, step_mm)
            other = None
            if scan and image and rigid:
                moved = (self._deformation(deformed, scan.frame) if deformed else rigid)(section.points())
                other = _encoded(section.values(image, at=moved.nan_to_num(1e6)))
            lines = lines_of(outline(section.values(structure.solid, -1.0))) if structure else []
            return Slice(
                plane=plane,
                index=index,
                count=len(positions),
                position_mm=section.position_mm,
                step_mm=step_mm,
                columns=len(section.across),
                rows=len(section.down),
                sides=SIDES[plane],
                ct=_encoded(section.values(ct)),
                scan=other,
                outline=[line.astype(float).round(2).tolist() for line in lines],
            )


def _deformation(path: Path, frame: str) -> PointMap:
    header = header_of(path)
    assert header
    return read_deformation(header, frame, backward=False)


def _encoded(hounsfield: np.ndarray) -> str:
    whole = np.nan_to_num(hounsfield.round().clip(UNKNOWN + 1, 32767), nan=UNKNOWN).astype("<i2")
    return base64.b64encode(whole.tobytes()).decode()
