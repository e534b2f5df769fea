"""A measured 4DCT as training examples, which are registered once and kept in a folder."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dicomnode.dicom.ct import grid_of, read_ct
from dicomnode.dicom.phases import MeasuredScan, gating_of
from dicomnode.dicom.series import Series
from dicomnode.dicom.writing import fingerprint
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.motion.anatomy import Thorax
from dicomnode.motion.measured import DiaphragmGauge, Example, Exhale
from dicomnode.motion.network import reduced, voxel_mm
from dicomnode.pipelines.models import read_tensors, save_tensors
from dicomnode.pipelines.result import digests

FRAME = "example"


def end_exhale(scan: MeasuredScan, size: int, device: torch.device) -> tuple[Series, Exhale, dict[Series, Volume]]:
    """The phase with the highest diaphragm, whatever its percentage says, and every phase's reduced image."""
    images = {series: reduced(read_ct(series).to(device), size) for series in scan.series}
    likely = min(scan.series, key=lambda series: abs(gating_of(series).phase_percent - 50))
    thorax = Thorax.of(read_ct(likely).to(device))
    gauge = DiaphragmGauge(thorax)
    found = max(scan.series, key=lambda series: gauge.height_mm(images[series]))
    thorax = thorax if found is likely else Thorax.of(read_ct(found).to(device))
    return found, Exhale(images[found], thorax, grid_of(found).spacing), images


@dataclass(frozen=True)
class Label:
    path: Path
    diaphragm_mm: float
    surface_mm: float

    def load(self, device: torch.device) -> Example:
        found = read_tensors(self.path)
        grids = (found[name].numpy() for name in ("voxels", "nodes"))
        voxels, nodes = (Grid.regular(origin, spacing, size, FRAME) for origin, spacing, size in grids)
        exhale, phase, vectors, points = (found[k].to(device).float() for k in ("exhale", "phase", "field", "lungs"))
        images, field = (Volume(exhale, voxels), Volume(phase, voxels)), DisplacementField(vectors, nodes, FRAME)
        return Example(*images, field, points, found["box"].numpy(), self.diaphragm_mm, self.surface_mm)


def labels_of(scan: MeasuredScan, size: int, cache: Path, device: torch.device) -> list[Label]:
    """One for each phase but end-exhale."""
    key = fingerprint(digests(scan.images), voxel_mm(size))[:24]
    paths = [cache / f"{key}_{number}.safetensors" for number in range(1, len(scan.series))]
    if not all(path.exists() for path in paths):
        reference, exhale, images = end_exhale(scan, size, device)
        del images[reference]
        for path, image in zip(paths, images.values(), strict=True):
            if not path.exists():
                _save(exhale.to(image), path)
    return [Label(path, *read_tensors(path)["amplitudes"].tolist()) for path in paths]


def _save(example: Example, path: Path) -> None:
    grids = {"voxels": example.exhale.grid, "nodes": example.field.grid}
    tensors = {name: torch.tensor(np.array([g.low, g.spacing, g.shape[::-1]])) for name, g in grids.items()} | {
        "exhale": example.exhale.values.round().short(),
        "phase": example.phase.values.round().short(),
        "field": example.field.vectors.half(),
        "lungs": example.lung_points,
        "box": torch.tensor(example.box),
        "amplitudes": torch.tensor([example.diaphragm_mm, example.surface_mm]),
    }
    save_tensors(tensors, path)
