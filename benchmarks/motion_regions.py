"""How often the 95% motion regions hold the true end-inhale position, and their size beside plain margins."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.running import dicomnode
from tests import motion_scoring
from tests.motion_scoring import Regions
from tests.real_data import unpacked
from tests.scoring import mean_distance, table


def row(name: str, patients: list[Regions]) -> None:
    """Each patient counts alike."""
    held = [regions.held.mean() for regions in patients]
    weights = np.concatenate([np.full(len(regions.held), 1 / len(regions.held)) for regions in patients])

    def radius(lengths: list[np.ndarray]) -> float:
        return float(np.quantile(np.concatenate(lengths), np.mean(held), weights=weights, method="inverted_cdf"))

    volume = np.mean([regions.volumes_cc.mean() for regions in patients])
    axes = " x ".join(f"{mm:.1f}" for mm in np.mean([regions.half_widths_mm.mean(0) for regions in patients], axis=0))
    radii = radius([r.missed_mm for r in patients]), radius([r.moved_mm for r in patients])
    spheres = " | ".join(f"{mm:.1f} mm, {4 / 3 * np.pi * mm**3 / 1000:.1f} cc" for mm in radii)
    shares = f"{np.mean(held):.1%} | {min(held):.0%} to {max(held):.0%}"
    print(f"| {name} | {shares} | {axes} mm, {volume:.1f} cc | {spheres} |")


def main() -> None:
    print("| Points | Held | Single patients | Region | Sphere at the prediction | Sphere at the start |")
    row("Tidal, left out; amplitude unknown", motion_scoring.left_out_patients(told=False))
    row("Tidal, left out; amplitude given", motion_scoring.left_out_patients(told=True))
    popi = unpacked("popi")
    for model in ("network", "population"):
        for name, options in (("unknown", ()), ("given", ("--diaphragm-mm", 12))):
            with tempfile.TemporaryDirectory() as folder:
                start = "--input-state", "exhale", "--points", popi / "landmarks/60.csv", "--model", model
                dicomnode("synthesize", popi / "60", *start, *options, "--phases", 2, "--out", folder)
                row(f"POPI, `{model}`; amplitude {name}", [motion_scoring.popi_regions(Path(folder))])
    with tempfile.TemporaryDirectory() as folder:
        dicomnode("synthesize", *popi.glob("?0"), "--points", popi / "landmarks/50.csv", "--out", folder)
        paths = table(Path(folder, "points.csv"))
        row("POPI as measured, from 50%", [motion_scoring.popi_regions(Path(folder), 50, 10)])
    marks = {phase: table(popi / f"landmarks/{phase:02d}.csv") for phase in range(0, 100, 10)}
    errors = [mean_distance(paths[paths[:, 0] == phase, 1:], true) for phase, true in marks.items() if phase != 50]
    found, true = (
        np.ptp(np.reshape(each, (10, -1, 3))[..., 2], axis=0).mean() for each in (paths[:, 1:], [*marks.values()])
    )
    print(f"\nPOPI as measured: mean error {np.mean(errors):.2f} mm; excursion along z {found:.1f} mm of {true:.1f}")


if __name__ == "__main__":
    main()
