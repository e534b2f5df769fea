"""One pair of images."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dicomnode.dicom.chains import Chain
from dicomnode.dicom.collection import Collection, Waivers, check_same_patient, frames_of
from dicomnode.dicom.ct import read_ct
from dicomnode.dicom.header import Header
from dicomnode.dicom.inputs import IMAGE_SUFFIXES, read_inputs
from dicomnode.dicom.matches import couch_match
from dicomnode.dicom.reg import read_rigid
from dicomnode.dicom.rtstruct import read_structures
from dicomnode.dicom.series import Series
from dicomnode.dicom.writing import fingerprint
from dicomnode.errors import Refusal
from dicomnode.geometry.transforms import RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.pipelines.alignment import Aligned, Alignment
from dicomnode.pipelines.devices import choose_device
from dicomnode.pipelines.result import Result, digests, provenance
from dicomnode.pipelines.settings import Method, Progress, Settings, no_progress
from dicomnode.pipelines.tv_alignment import TvAlignment
from dicomnode.registration.images import Reference


@dataclass(frozen=True, eq=False)
class Side:
    image: Volume
    series: Series | None = None
    headers: tuple[Header, ...] = ()
    structure_set: Header | None = None
    notes: tuple[str, ...] = ()

    @classmethod
    def read(cls, path: Path, role: str, scratch: Path) -> Side:
        """A DICOM folder or zip with one series, or an image file. Only FIXED's structures are used."""
        if path.name.lower().endswith(IMAGE_SUFFIXES):
            from dicomnode.pipelines.image_files import read_image  # SimpleITK is slow to import

            return cls(read_image(path, role))
        headers = read_inputs([path], scratch).require_readable()
        collection = Collection(headers)
        if len(collection.series) != 1:
            raise Refusal(f"{role} must hold one CT series, and {path} has {len(collection.series)}.")
        (series,) = collection.series.values()
        structure_set = collection.structure_set_on(series) if role == "FIXED" else None
        if role == "FIXED" and structure_set is None and (others := collection.structure_sets()):
            raise Refusal(f"{others[0].name} is not drawn on {series.name}. Leave it out, or give its own CT.")
        listed = structure_set.detail["images"] if structure_set else []
        notes = collection.check_whole(series, listed, structure_set, Waivers(allow_incomplete=True))
        collection.check_undisputed(headers, Waivers())
        return cls(read_ct(series), series, tuple(headers), structure_set, tuple(notes))

    @property
    def inputs(self) -> list[Header]:
        return [
            *(self.series.images if self.series else ()),
            *([self.structure_set] if self.structure_set else []),
        ]


@dataclass(frozen=True, eq=False)
class Registration(Result):
    alignment: Aligned


def register(
    fixed: Side,
    moving: Side,
    settings: Settings,
    points: np.ndarray | None = None,
    progress: Progress = no_progress,
    method: Method = "elastic",
) -> Registration:
    device = choose_device(settings.device)
    to_scan, match, notes = start_of(fixed, moving)
    inputs = [*fixed.inputs, *moving.inputs, *(link.header for link in match)]
    notes += [*fixed.notes, *moving.notes, *check_same_patient(inputs)]
    structures = read_structures(fixed.structure_set, fixed.image.grid.z) if fixed.structure_set else []

    progress("Registering", 0.1)
    reference = Reference.of(fixed.image.to(device))
    alignment: Alignment | TvAlignment
    if method == "tv":
        alignment = TvAlignment.of(
            reference, moving.image, to_scan, lambda done: progress("Registering", 0.1 + 0.7 * done)
        )
    else:
        alignment = Alignment.of(reference, moving.image, to_scan, settings, settings.seed, lambda doubts: None)
    progress("Propagating the structures", 0.8)
    moved = alignment.propagate(structures)
    # One pair may well differ more than a CBCT should, and no dose rests on it: doubts become notes.
    notes += alignment.facts["doubts"]
    objects, parameters = [], settings.of("register") if method == "elastic" else {}
    if fixed.series and moving.series:
        key = fingerprint(digests(inputs), method, parameters, device.type)
        objects = alignment.objects(moved, fixed.series, moving.series, key)
    elif moved.structures:
        notes.append("MOVING is not DICOM, so no structure set is written on it.")
    summary = provenance("register", parameters, device.type, inputs) | {
        "method": method,
        "start": "REG" if match else "same frame" if to_scan else "rigid match",
        "rigid_matrix": alignment.to_scan.matrix.round(6).tolist(),
        **alignment.facts,
        "cut_off": moved.cut_off,
        "notes": notes,
    }
    located = None if points is None else alignment.located(points)
    return Registration(summary, inputs[0] if inputs else None, objects, located, alignment)


def start_of(fixed: Side, moving: Side) -> tuple[RigidTransform | None, Chain, list[str]]:
    frames = fixed.image.grid.frame, moving.image.grid.frame
    if frames[0] == frames[1]:
        return RigidTransform.identity(*frames), (), []
    if moving.series is None:
        return None, (), []
    collection = Collection([*fixed.headers, *moving.headers])
    match, notes = couch_match(collection, moving.series, frames[0])
    if not match and any(frames_of(header) for header in collection.of_kind("REG")):
        notes.append("No REG here joins the two images, so a rigid match was the start.")
    return (read_rigid(match).inverse() if match else None), match, notes
