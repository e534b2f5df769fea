"""The planes of a patient that the reports show, cut while the volumes are at hand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dicomnode.dose.radiobiology import is_target
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.sections import PLANES, Plane, Section, outline
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.volume import Volume
from dicomnode.pipelines.alignment import Alignment, Propagated

PIXELS, CLOSE_PIXELS, MARGIN_MM = 380, 110, 10.0
MAPPED_POINTS = 12_000  # at which a course's sampled doses are followed for its map of uncertainty


@dataclass(frozen=True, eq=False)
class View:
    plane: Plane
    position_mm: float
    step_mm: float
    layers: dict[str, np.ndarray]  # images, NaN where nothing is known, and outlines. Every view has an "image"

    @classmethod
    def of(cls, section: Section, **layers: np.ndarray) -> View:
        return cls(section.plane, section.position_mm, section.step_mm, layers)


def sections(point: np.ndarray, box: Grid, planes: Sequence[Plane] = PLANES, pixels: int = PIXELS) -> list[Section]:
    return [Section.through(plane, point, box, float((box.high - box.low).max()) / pixels) for plane in planes]


def around_the_patient(ct: Volume, within: Grid | None = None) -> Grid:
    coarse, within = ct.coarsened(10.0), within or ct.grid
    low, high = coarse.grid.box_of(coarse.numpy() > -400)
    return Grid.covering(np.maximum(low - 20, within.low), np.minimum(high + 20, within.high), 1.0, ct.grid.frame)


def outlines_of(section: Section, structures: Sequence[Structure], at: Tensor | None = None) -> np.ndarray:
    return outline(*(section.values(s.solid, -1.0, at) for s in structures if s.has_volume))


def of_fraction(alignment: Alignment, structures: Sequence[Structure], moved: Propagated) -> dict[str, View]:
    """Three planes by their names, and a close-up of each ROI as `roi NUMBER`.

    All show the patient as treated: the CBCT is moved by the couch match alone.
    """
    scan, to_scan, device = alignment.scan, alignment.to_scan, alignment.field.device

    def seen(points: Tensor) -> np.ndarray:
        return (scan.view.sample(to_scan(points.float().to(device)), 0.0) > 0.5).cpu().numpy()

    def view(section: Section, **layers: np.ndarray) -> View:
        points = section.points(device)
        cbct = np.where(seen(points), section.values(scan.image, at=to_scan(points)), np.nan)
        return View.of(section, image=cbct.astype(np.float16), **layers)

    box, found = alignment.posterior.mesh.nodes, dict[str, View]()
    targets = [s for s in structures if s.has_volume and is_target(s)]
    centres = (s.interior().mean(0) for s in sorted(targets, key=lambda s: -s.volume_cc))
    centre = next((c.numpy() for c in centres if seen(c[None]).all()), (box.low + box.high) / 2)
    for section in sections(centre, box):
        origins = alignment.field.approximate_preimage(section.points(device))
        deformed = section.values(alignment.reference.image, at=origins)
        found[section.plane] = view(section, deformed=deformed.astype(np.float16))

    drawn = {structure.number: structure for structure in structures}
    for there, probability in moved.probabilities:
        section, planned = _close_up(drawn[there.number], seen)
        chance = section.values(probability, 0.0, to_scan(section.points(device))).astype(np.float16)
        found[f"roi {there.number}"] = view(section, probability=chance, planned=planned)
    return found


def _close_up(structure: Structure, seen: Callable[[Tensor], np.ndarray]) -> tuple[Section, np.ndarray]:
    """Through the widest of its contours that the scan shows, with that contour."""
    outlines = [np.concatenate(plane.polygons) for plane in structure.planes]
    shown = np.split(seen(torch.from_numpy(structure.vertices())), np.cumsum([*map(len, outlines)])[:-1])
    best = int(np.argmax([np.ptp(xy, axis=0).prod() * part.mean() for xy, part in zip(outlines, shown, strict=True)]))
    plane, low, high = structure.planes[best], outlines[best].min(0), outlines[best].max(0)
    centre, half = np.r_[(low + high) / 2, plane.z], (high - low).max() / 2 + MARGIN_MM
    box = Grid.covering(centre - half, centre + half, 2 * half, structure.frame)
    (section,) = sections(centre, box, ["axial"], CLOSE_PIXELS)
    closed = np.concatenate([np.r_[polygon, polygon[:1], np.full((1, 2), np.nan)] for polygon in plane.polygons])
    return section, ((closed - section.grid.low[:2]) / section.step_mm).astype(np.float32)


class DoseMaps:
    """Three planes through the middle of the high dose."""

    def __init__(self, ct: Volume, planned: Volume) -> None:
        self._ct, self._box = ct, around_the_patient(ct, planned.grid)
        hot = planned.grid.points(planned.device)[planned.values >= 0.9 * planned.values.max()]
        self._centre = hot.mean(0).cpu().numpy()
        x, y, z = self._box.high - self._box.low
        step_mm = max(float(np.sqrt((x * y + x * z + y * z) / MAPPED_POINTS)), float(planned.grid.spacing.min()))
        self._coarse = [Section.through(plane, self._centre, self._box, step_mm).grid for plane in PLANES]

    @property
    def points(self) -> Tensor:
        return torch.cat([grid.points(self._ct.device).reshape(-1, 3) for grid in self._coarse])

    def views(self, planned: Volume, dose: Volume, spread: Tensor | None = None) -> list[View]:
        """`spread` is at the `points`."""
        found, difference = [], Volume(dose.values - planned.values, planned.grid)
        parts = () if spread is None else spread.split([int(np.prod(grid.shape)) for grid in self._coarse])
        for k, section in enumerate(sections(self._centre, self._box)):
            layers = {"image": section.values(self._ct), "difference": section.values(difference)}
            if parts:
                layers["spread"] = section.values(Volume(parts[k].view(self._coarse[k].shape), self._coarse[k]))
            found.append(View.of(section, **layers))
        return found


class Loop:
    """A coronal and a sagittal plane that stay where they are, in each phase of the breath."""

    def __init__(
        self,
        ct: Volume,
        centre: np.ndarray,
        structures: Sequence[Structure],
        targets: Sequence[Structure],
        envelopes: Sequence[Structure],
    ) -> None:
        """`envelopes` has each target's sweep, then its envelope."""
        self._sections = sections(centre, around_the_patient(ct), ("coronal", "sagittal"), 520)
        others = [s for s in structures if s.is_anatomy and s.kind != "EXTERNAL" and s not in targets]
        self._moving = {"others": others, "targets": targets}
        self._still = [
            {"swept": outlines_of(section, envelopes[::2]), "envelopes": outlines_of(section, envelopes[1::2])}
            for section in self._sections
        ]
        self.frames: dict[float, tuple[float, list[View]]] = {}  # by percentage: the state of breath, and the planes

    def add(self, percents: Sequence[float], state: float, image: Volume, to_drawn: Callable[[Tensor], Tensor]) -> None:
        views = []
        for section, still in zip(self._sections, self._still, strict=True):
            origins = to_drawn(section.points(image.device))
            moving = {name: outlines_of(section, rois, origins) for name, rois in self._moving.items()}
            views.append(View.of(section, image=section.values(image), **still, **moving))
        self.frames.update(dict.fromkeys(percents, (state, views)))
