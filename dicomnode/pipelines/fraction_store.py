"""Finished registrations kept on disk, so that a new CBCT costs one registration and a 4DCT's are made once."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from pydicom import Dataset

from dicomnode.geometry.grid import Grid
from dicomnode.geometry.transforms import DisplacementField, RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.pipelines.staging import save_object, staged_once
from dicomnode.pipelines.views import View
from dicomnode.registration.mesh import Mesh
from dicomnode.registration.posterior import Posterior


@dataclass(frozen=True, eq=False)
class Fraction:
    posterior: Posterior
    objects: list[Dataset] | list[Path]
    facts: dict[str, Any]
    views: dict[str, View]


@dataclass(frozen=True, eq=False)
class PhaseField:
    field: DisplacementField
    registration: Dataset | Path
    facts: dict[str, Any]


@dataclass(frozen=True)
class FractionStore:
    """A cache: each key holds the program's version, and deleting an entry costs only time."""

    folder: Path

    def __contains__(self, key: str) -> bool:
        return (self.folder / key).exists()

    def put(self, key: str, fraction: Fraction) -> None:
        posterior = fraction.posterior
        tensors = {
            "mode": posterior.mode,
            "samples": posterior.samples.permute(2, 1, 0),
            "imaged": posterior.imaged.values,
        }
        described = {
            "facts": fraction.facts,
            "nodes": [axis.tolist() for axis in posterior.mesh.nodes.axes],
            "imaged": [axis.tolist() for axis in posterior.imaged.grid.axes],
            "matrix": posterior.to_scan.matrix.tolist(),
            "frames": [posterior.to_scan.from_frame, posterior.to_scan.to_frame],
            "views": {name: [v.plane, v.position_mm, v.step_mm, [*v.layers]] for name, v in fraction.views.items()},
        }
        layers = {f"{name} {k}": layer for name, view in fraction.views.items() for k, layer in view.layers.items()}
        with staged_once(self.folder / key) as entry:
            safetensors.torch.save_file(
                {k: v.contiguous() for k, v in tensors.items()}, entry / "posterior.safetensors"
            )
            safetensors.numpy.save_file({k: v.copy() for k, v in layers.items()}, entry / "views.safetensors")
            (entry / "fraction.json").write_text(json.dumps(described))
            for dataset in fraction.objects:
                save_object(dataset, entry)

    def get(self, key: str, device: torch.device) -> Fraction:
        entry = self.folder / key
        tensors = safetensors.torch.load_file(entry / "posterior.safetensors", str(device))
        described = json.loads((entry / "fraction.json").read_text())
        planning, scan = described["frames"]

        def grid(name: str) -> Grid:
            x, y, z = map(np.array, described[name])
            return Grid(x, y, z, planning)

        posterior = Posterior(
            Mesh(grid("nodes"), device),
            tensors["mode"],
            tensors["samples"].permute(2, 1, 0),
            Volume(tensors["imaged"], grid("imaged")),
            RigidTransform(np.array(described["matrix"]), planning, scan),
        )
        layers = safetensors.numpy.load_file(entry / "views.safetensors")
        views = {
            name: View(plane, position_mm, step_mm, {k: layers[f"{name} {k}"] for k in names})
            for name, (plane, position_mm, step_mm, names) in described["views"].items()
        }
        return Fraction(posterior, sorted(entry.glob("*/*.dcm")), described["facts"], views)

    def put_phase(self, key: str, phase: PhaseField) -> None:
        grid = phase.field.grid
        described = {"facts": phase.facts, "nodes": [axis.tolist() for axis in grid.axes], "frame": grid.frame}
        with staged_once(self.folder / key) as entry:
            safetensors.torch.save_file({"vectors": phase.field.vectors.contiguous()}, entry / "field.safetensors")
            (entry / "phase.json").write_text(json.dumps(described))
            save_object(phase.registration, entry)  # which also tells retention whose this is

    def get_phase(self, key: str, device: torch.device) -> PhaseField:
        entry = self.folder / key
        described = json.loads((entry / "phase.json").read_text())
        x, y, z = map(np.array, described["nodes"])
        vectors = safetensors.torch.load_file(entry / "field.safetensors", str(device))["vectors"]
        field = DisplacementField(vectors, Grid(x, y, z, described["frame"]), described["frame"])
        return PhaseField(field, next(entry.glob("*/*.dcm")), described["facts"])
