"""The accuracy of the elastic registration and the delivered dose."""

import json
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from benchmarks.running import dicomnode, elastix
from tests import scoring
from tests.real_data import simulated_course, unpacked
from tests.scoring import mean_distance, table


def through_field(path: Path, points: np.ndarray) -> np.ndarray:
    transform = sitk.DisplacementFieldTransform(sitk.ReadImage(path, sitk.sitkVectorFloat64))
    return np.array([transform.TransformPoint(point) for point in points])


def courses(scratch: Path) -> None:
    for number, options in enumerate([(), ("--seed", "1"), ("--seed", "2", "--zero-outside")]):
        course, out = simulated_course(*options), scratch / f"course_{number}"
        dicomnode("accumulate", course / "input", "--out", out)
        print(f"Course {options}: point error of couch match and ours, by fraction (mm):", end=" ")
        print(scoring.point_errors(course, out).round(2).tolist(), end="; ")
        print("dose error of plan and ours: {:.2f}, {:.2f} Gy".format(*scoring.dose_errors(course, out)))
    for seed in ((), ("--seed", "1")):
        out = scratch / f"still_{len(seed)}"
        dicomnode("accumulate", simulated_course("--scale", "0", *seed) / "input", "--out", out)
        shifts = scoring.mean_dose_shifts(json.loads((out / "summary.json").read_text()))
        print(f"No deformation {seed}: largest shift of a mean dose {max(map(abs, shifts.values())):.2f} Gy")


def one_fraction(scratch: Path) -> None:
    course = simulated_course()
    name, _, to_cbct = list(scoring.couch_matches(course))[1]
    ct, fraction, points = course / "input/ct", course / "input" / name, course / "truth/points.csv"
    true = table(course / f"truth/{name}.csv")
    dicomnode("register", ct, fraction, "--points", points, "--out", scratch / "fraction")
    found = table(scratch / "fraction/points.csv")
    np.savetxt(scratch / "match.txt", to_cbct)
    elastix(ct, fraction / "cbct", scratch / "peer.mha", "--to-cbct", scratch / "match.txt")
    theirs = mean_distance(scoring.moved(to_cbct, through_field(scratch / "peer.mha", table(points))), true)
    print(f"Fraction 2: ours {mean_distance(found[:, :3], true):.2f} mm, elastix {theirs:.2f} mm")


def popi(scratch: Path) -> None:
    data = unpacked("popi")
    inhale, exhale = (data / f"landmarks/{phase}.csv" for phase in (10, 60))
    dicomnode("register", data / "10", data / "60", "--points", inhale, "--out", scratch / "pair")
    elastix(
        data / "10", data / "60", scratch / "peer.mha", "--grid-mm", 15, "--metric", "AdvancedNormalizedCorrelation"
    )
    errors = {
        "no motion": mean_distance(table(exhale), table(inhale)),
        "register": mean_distance(table(scratch / "pair/points.csv")[:, :3], table(exhale)),
        "elastix": mean_distance(through_field(scratch / "peer.mha", table(inhale)), table(exhale)),
    }
    print("POPI landmarks:", ", ".join(f"{name} {error:.2f} mm" for name, error in errors.items()))
    for phase in (10, 0, 20, 30, 80, 90):
        start, out = data / f"landmarks/{phase:02d}.csv", scratch / ("pair" if phase == 10 else f"pair_{phase}")
        if phase != 10:
            dicomnode("register", data / f"{phase:02d}", data / "60", "--points", start, "--out", out)
        found = table(out / "points.csv")
        held = ", ".join(f"{scoring.in_ellipsoids(found, table(exhale), level):.0%}" for level in (0.5, 0.95))
        error, spread = mean_distance(found[:, :3], table(exhale)), np.sqrt(found[:, [3, 6, 8]].sum(1)).mean()
        print(f"POPI {phase}% to 60%: error {error:.2f} mm, predicted {spread:.2f} mm; in 50%, 95% ellipsoids: {held}")


def pancreas(scratch: Path) -> None:
    data = unpacked("pancreas")
    dicomnode("register", data / "planning", data / "cbct", "--out", scratch / "pancreas")
    cbct = scoring.ct_image(data / "cbct")
    seen = np.array([ndimage.binary_fill_holes(plane > -1000) for plane in sitk.GetArrayFromImage(cbct)])
    (ours,) = (scratch / "pancreas").glob("dicom/RTSTRUCT*/*")
    for organ in ("stomach", "bowel_sm"):
        true, *others = (
            scoring.mask(path, organ, cbct) & seen
            for path in (data / "cbct_reference_rtstruct.dcm", data / "planning/rtstruct.dcm", ours)
        )
        dice = (2 * (true & other).sum() / (true.sum() + other.sum()) for other in others)
        print("Pancreas CBCT, Dice of {}: unregistered {:.2f}, ours {:.2f}".format(organ, *dice))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        for measure in (pancreas, popi, one_fraction, courses):
            measure(Path(name))


if __name__ == "__main__":
    main()
