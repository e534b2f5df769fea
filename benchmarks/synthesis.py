"""Both shipped motion models: their errors, and what must hold of every synthetic phase."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from skimage.segmentation import clear_border

from benchmarks.carried_motion import HELD_OUT_ANATOMIES, HELD_OUT_MOTIONS, Anatomy, measured
from benchmarks.running import dicomnode
from dicomnode.geometry.volume import Volume
from dicomnode.motion.breathing import EXHALE, INHALE, Breathing
from dicomnode.motion.population import PopulationModel
from dicomnode.motion.prediction import predict
from dicomnode.pipelines.image_files import read_image
from dicomnode.pipelines.models import SHIPPED, load_model, model_bytes
from dicomnode.pipelines.register import Side
from tests import scoring
from tests.real_data import unpacked
from tests.scoring import mean_distance, table


def popi(scratch: Path) -> None:
    data = unpacked("popi")
    marks = {phase: table(data / f"landmarks/{phase:02d}.csv") for phase in range(0, 100, 10)}
    print("POPI phase:", *marks, "\nno motion:", *(f"{mean_distance(marks[60], true):.2f}" for true in marks.values()))
    for model in SHIPPED:
        options = "--diaphragm-mm", 12, "--input-state", "exhale", "--points", data / "landmarks/60.csv"
        dicomnode("synthesize", data / "60", *options, "--model", model, "--out", scratch / model)
        paths = table(scratch / model / "points.csv")
        # POPI's end-inhale is its 10% phase, and ours 0%.
        errors = (mean_distance(paths[paths[:, 0] == (p - 10) % 100, 1:], true) for p, true in marks.items())
        print(f"{model}:", *(f"{error:.2f}" for error in errors))
    dicomnode("evaluate", data, "--landmarks", data / "landmarks", "--diaphragm-mm", 12, "--out", scratch / "scores")
    summary = json.loads((scratch / "scores/summary.json").read_text())
    print(json.dumps({key: summary[key] for key in ("end_inhale", "all_phases")}))


def held_out() -> None:
    """Neither model has seen these patients' motion, nor the network these CTs. Each is given the true excursion."""
    tidal = measured("tidal")
    others = [(p.exhale, p.exhale + p.displacement) for p in tidal if p.name not in HELD_OUT_MOTIONS]
    models = {"population": PopulationModel.fit(others), "network": load_model(model_bytes("network"))}
    errors: dict[str, list[float]] = {name: [] for name in ("no motion", *models)}
    for name in HELD_OUT_ANATOMIES:
        anatomy = Anatomy.deflated(unpacked("chest_cts") / f"{name}.mha")
        points = torch.from_numpy(anatomy.lung_points[::20])
        for patient in (p for p in tidal if p.name in HELD_OUT_MOTIONS):
            true = anatomy.breathing(patient, patient.excursion_mm).move(INHALE)(points)
            errors["no motion"].append(mean_distance(points, true))
            for key, model in models.items():
                motion = predict(model, anatomy.ct, anatomy.thorax, patient.excursion_mm)
                errors[key].append(mean_distance(motion.between(EXHALE, INHALE)(points), true))
    for key, found in errors.items():
        print(f"Held out, {key}: {np.mean(found):.2f} mm; by patient", np.reshape(found, (2, -1)).mean(0).round(2))


def lung_mask(hu: np.ndarray) -> np.ndarray:
    """Not the product's: air below -500 HU that is cut off from the outside in its slice, in large pieces."""
    labels, _ = ndimage.label([clear_border(plane < -500) for plane in hu])
    sizes = np.bincount(labels[labels > 0])
    return ndimage.binary_closing((sizes > 0.2 * sizes.max())[labels])


def vertebrae(ct: Volume, lungs: np.ndarray) -> np.ndarray:
    """Bone within 12 mm of the lungs' midline, from 40 mm in front of their back edge, at every level of theirs."""
    grid, found = ct.grid, ndimage.binary_opening(ct.numpy() > 200, np.ones((1, 2, 2)))
    for plane, lung in zip(found, lungs, strict=True):
        if lung.sum() < 0.3 * lungs.sum((1, 2)).max():
            plane[:] = False
            continue
        back = grid.y[lung.any(1)][-1]
        middle = np.mean(grid.x[lung[grid.y > back - 50].any(0)][[0, -1]])
        plane &= (np.abs(grid.y - back + 10) < 30)[:, None] & (np.abs(grid.x - middle) < 12)
    return found


def invariants() -> None:
    cts = {path.stem: read_image(path, "ct") for path in sorted(unpacked("chest_cts").iterdir())}
    cts["lung"], model = Side.read(unpacked("lung") / "ct", "MOVING", Path()).image, load_model(model_bytes("network"))
    print("CT, mm: excursion / asked, least Jacobian, vertebrae's mean and 99th percentile (mm), mass, core's density")
    for name, ct in cts.items():
        anatomy, lungs, voxels = Anatomy(name, ct), lung_mask(ct.numpy()), ct.grid.points()
        spine = vertebrae(ct, lungs)
        if name == "lung":
            spine = scoring.mask(
                unpacked("lung") / "rtstruct.dcm", "vertebra_c40", scoring.ct_image(unpacked("lung") / "ct")
            )
        core = Volume.from_numpy(ndimage.distance_transform_edt(lungs, ct.grid.spacing[::-1]) > 6, ct.grid)
        for asked in (5, 15, 30):
            breathing = Breathing(ct, anatomy.thorax, predict(model, ct, anatomy.thorax, asked), EXHALE)
            inhale, after = breathing.at(INHALE), breathing.at(INHALE).image().numpy() + 1000
            descent = np.percentile(-breathing.travel_mm(voxels[lungs])[:, 2], 95)
            least = min(float(j.values.min()) for j in (inhale.move.jacobian(), inhale.move.forward().jacobian()))
            bone, before = breathing.travel_mm(voxels[spine]).norm(dim=1), ct.numpy() + 1000
            mass = after[lung_mask(after - 1000)].sum() / before[lungs].sum()
            inner = (after * inhale.backward.pull(core, ct.grid).numpy()).sum() / (before * core.numpy()).sum()
            figures = descent / asked, least, bone.mean(), bone.quantile(0.99), mass, inner
            print(f"{name}, {asked}:", *(f"{figure:.3f}" for figure in figures), flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        popi(Path(name))
    held_out()
    invariants()


if __name__ == "__main__":
    main()
