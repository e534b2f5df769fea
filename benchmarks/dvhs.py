"""DVHs against exact ones: Nelms et al.'s, and those of shapes that are turned and sliced at random."""

from collections.abc import Callable

import numpy as np
from scipy.spatial.transform import Rotation
from scipy.stats import qmc
from skimage import measure

from benchmarks.nelms import COLUMNS, relative_errors
from dicomnode.dicom.header import silence_pydicom
from dicomnode.dose.dvh import Region
from dicomnode.dose.metrics import Metric
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.solids import Plane
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.volume import Volume
from tests.real_data import unpacked

HALF_MM, EACH = 24, 10
# Positive inside.
SHAPES: dict[str, Callable[..., np.ndarray]] = {
    "Ellipsoid": lambda x, y, z: 1 - np.sqrt((x / 15) ** 2 + (y / 10) ** 2 + (z / 7) ** 2),
    "Box": lambda x, y, z: np.minimum(np.minimum(12 - abs(x), 9 - abs(y)), 6 - abs(z)),
    "Torus": lambda x, y, z: 4 - np.hypot(np.hypot(x, y) - 13, z),
    "Rod": lambda x, y, z: np.minimum(2.5 - np.hypot(x, y), 18 - abs(z)),
}


def errors_of(shape: Callable[..., np.ndarray], slice_mm: float, seed: int) -> np.ndarray:
    """Relative, of the volume and Nelms's six doses, in their gradient of 1 Gy/mm along any direction."""
    rng = np.random.default_rng(seed)
    turn, gradient = Rotation.random(rng=rng).as_matrix(), Rotation.random(rng=rng).as_matrix()[0]
    slices, fine = np.arange(-HALF_MM, HALF_MM, slice_mm) + rng.uniform(0, slice_mm), np.arange(-HALF_MM, HALF_MM, 0.2)
    planes = []
    for z in slices:
        values = shape(*np.tensordot(turn, np.meshgrid(fine, fine, [z], indexing="ij"), 1))[..., 0]
        if outlines := [0.2 * path[:-1] - HALF_MM for path in measure.find_contours(values, 0) if len(path) > 3]:
            planes.append(Plane(z, tuple(outlines)))
    grid = Grid.regular(-30, 3, 21, "")
    dose = Volume.from_numpy(22 + grid.points().numpy() @ gradient, grid)
    region = Region.of(Structure("", "", tuple(planes), slices), dose)
    ours = [region.volume_cc, *map(region.dvh(dose).metric, map(Metric.parse, COLUMNS.values()))]

    points = (2 * qmc.Sobol(3, rng=rng).random_base2(22) - 1) * HALF_MM
    gray = 22 + points[shape(*(turn @ points.T)) > 0] @ gradient
    volume_cc = len(gray) / len(points) * (2 * HALF_MM) ** 3 / 1000
    true = [volume_cc, gray.mean(), *np.quantile(gray, [1 - 0.03 / volume_cc, 0.01, 0.05, 0.95, 0.99])]
    return np.divide(ours, true) - 1


def main() -> None:
    silence_pydicom()
    errors = np.concatenate(list(relative_errors(unpacked("nelms")).values()))
    print(
        f"Nelms: {(errors > 0.03).sum()} of {len(errors)} values are more than 3% off; median {np.median(errors):.2%}"
    )
    for slice_mm in (1, 2, 3):
        found = np.array([errors_of(shape, slice_mm, seed) for shape in SHAPES.values() for seed in range(EACH)])
        print(
            f"Random shapes on {slice_mm} mm slices: {(abs(found) > 0.03).sum()} of {found.size} more than 3% off; "
            f"volume {found[:, 0].mean():+.2%} on average, {abs(found[:, 0]).max():.1%} at worst"
        )


if __name__ == "__main__":
    main()
