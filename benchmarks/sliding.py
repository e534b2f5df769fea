"""`register --method tv` beside elastix, on lungs that slide."""

import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from benchmarks.accuracy import through_field
from benchmarks.hard_anatomy import Patient, flow
from benchmarks.hard_deformations import CHEST
from benchmarks.running import dicomnode, elastix
from dicomnode.dicom.writing import item
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.volume import Volume
from dicomnode.pipelines.phantom_course import save_series
from tests.real_data import unpacked
from tests.scoring import table

NOISE_HU = 25


def beside_elastix(name: str, fixed: Path, moving: Path, points: Path, true: np.ndarray, out: Path) -> list[np.ndarray]:
    ours = dicomnode("register", fixed, moving, "--method", "tv", "--points", points, "--device", "cpu", "--out", out)
    theirs = elastix(fixed, moving, out / "peer.mha", "--grid-mm", 15, "--metric", "AdvancedNormalizedCorrelation")
    found = table(points), table(out / "points.csv"), through_field(out / "peer.mha", table(points))
    errors = [np.linalg.norm(positions - true, axis=1) for positions in found]
    print("{}: before {:.2f}, ours {:.2f}, elastix {:.2f} mm".format(name, *np.mean(errors, axis=1)), ours, theirs)
    return errors


def popi(scratch: Path) -> None:
    data = unpacked("popi")
    inhale, exhale = (data / f"landmarks/{phase}.csv" for phase in (10, 60))
    beside_elastix("POPI 10% to 60%", data / "10", data / "60", inhale, table(exhale), scratch / "popi")


def known_field(scratch: Path) -> None:
    """The lungs and abdomen descend unevenly by up to about 18 mm inside a still wall. None of our code moves them."""
    patient, rng = Patient(unpacked("lung"), -985), np.random.default_rng(0)
    cavity, (_, y, z) = patient.cavity(**CHEST), np.moveaxis(patient.grid, -1, 0)
    descent = 16 * np.interp(z, [-1020, -870], [1, 0]) * np.interp(y, [0, 130], [0.55, 1])
    bumps = ndimage.gaussian_filter(rng.normal(size=patient.grid.shape), (7, 7, 7, 0))
    warp = flow(patient, descent[..., None] * [0, -0.12, -1] + 1.5 * bumps / bumps.std(), cavity)
    grid = Grid.regular(patient.image.GetOrigin(), patient.image.GetSpacing(), patient.image.GetSize(), "1.2.3")
    planes = grid.points().numpy()
    inhale = np.array([patient.in_ct(patient.ct, warp.backward(p.reshape(-1, 3))).reshape(p.shape[:2]) for p in planes])
    for name, values in (("inhale", inhale), ("exhale", patient.ct)):
        noisy = Volume.from_numpy(values + rng.normal(0, NOISE_HU, values.shape), grid)
        save_series(noisy, item(StudyInstanceUID="1.2.4", FrameOfReferenceUID=grid.frame), scratch / name, name)
    points = rng.choice(planes[(inhale < -600) & (patient.like_ct(cavity) > 2)], 3000)
    np.savetxt(scratch / "points.csv", points, "%.3f", ",", header="x,y,z", comments="")
    sides = scratch / "inhale", scratch / "exhale", scratch / "points.csv"
    errors = beside_elastix("Known sliding field", *sides, warp.backward(points), scratch / "known")
    near = patient.at(cavity, points) < 10
    print("  within 10 mm of the wall: {:.2f}, {:.2f}, {:.2f} mm".format(*(error[near].mean() for error in errors)))


def real_crop(scratch: Path) -> None:
    fixed, moving = (unpacked("lung_crops") / f"118_frame{frame}.mha" for frame in (1, 6))
    dicomnode("register", fixed, moving, "--method", "tv", "--out", scratch / "crop")
    image = sitk.ReadImage(fixed)
    field = sitk.GetArrayFromImage(sitk.Resample(sitk.ReadImage(scratch / "crop/field.mha"), image))
    hu = sitk.GetArrayFromImage(image)
    ribs, (z, y, _) = ndimage.binary_opening(hu > 300), np.indices(hu.shape)
    lung, low_back = hu < -600, (z < len(hu) / 2) & (y > 0.75 * hu.shape[1])
    for name, part in (
        ("ribs", ribs),
        ("lung", lung),
        ("lung by the ribs", lung & (ndimage.distance_transform_edt(~ribs) < 15)),
    ):
        descent = np.percentile(-field[part & low_back, 2], [50, 95])
        print("Crop 118, low at the back, {}: median descent {:.1f} mm, 95th percentile {:.1f}".format(name, *descent))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        for measure in (popi, real_crop, known_field):
            measure(Path(name))


if __name__ == "__main__":
    main()
