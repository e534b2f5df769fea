"""One course in each of the eight patient positions."""

import json

import numpy as np
import pytest
from pydicom import uid

from dicomnode.cli.compute import accumulate
from tests import builders
from tests.builders import POSITIONS, limb, prism, square

PRESCRIPTION_GY, ERROR_MM = 60, np.array([2.5, -1.5, 1.0])


def planned(x, y, z):
    return PRESCRIPTION_GY + 0.5 * x + 0.3 * y - 0.2 * z


def delivered(folder, position):
    """Every grid is stored as that position has it. The CBCT's frame is the room's, so that its REG turns it too."""
    heights = np.arange(-30, 31, 3)
    ct = builders.ct(folder / "in/ct", limb, heights, position, (40, 48), (2.4, 2))
    ell = np.array([[-12, -12], [14, -12], [14, -4], [-4, -4], [-4, 10], [-12, 10]])
    rois = [("L", prism(ell, heights[7:13])), ("Cube", prism(square(5, (12, 14)), heights[9:14]))]
    plan = builders.plan(folder / "in/plan.dcm", builders.structure_set(folder / "in/rs.dcm", rois, ct), 1)
    builders.dose(folder / "in/dose.dcm", planned, heights, plan, position, size=(32, 44))
    row, column = np.reshape(POSITIONS[position], (2, 3))
    match = np.eye(4)
    match[:3] = np.column_stack([row, column, np.cross(row, column), [7, -4, 5]])

    def seen(*at):
        return 0.9 * limb(*np.moveaxis(np.stack(at, -1) @ match[:3, :3].T + match[:3, 3] - ERROR_MM, -1, 0)) - 100

    own = {"FrameOfReferenceUID": uid.generate_uid(), "SeriesDescription": "CBCT", "SeriesDate": "20260302"}
    cbct = builders.ct(folder / "in/cbct", seen, np.arange(-30, 31, 2.5), size=(56, 56), spacing=(2, 2), **own)
    builders.registration(folder / "in/reg.dcm", ct, cbct, match)
    accumulate([folder / "in"], folder / "out", samples=8, sampler="laplace")
    structures = json.loads((folder / "out/summary.json").read_text())["structures"]
    return {(roi, name): value["delivered"] for roi in structures for name, value in structures[roi]["metrics"].items()}


@pytest.fixture(scope="module")
def supine(tmp_path_factory):
    return delivered(tmp_path_factory.mktemp("HFS"), "HFS")


def test_head_first_supine_gives_the_true_dose(supine):
    assert supine["Cube", "Dmean"] == pytest.approx(planned(*np.add(ERROR_MM, [12, 14, 3])), abs=0.2)


@pytest.mark.parametrize("position", list(POSITIONS)[1:])
def test_every_other_position_gives_the_same_metrics(supine, tmp_path, position):
    assert delivered(tmp_path, position) == pytest.approx(supine, abs=0.005 * PRESCRIPTION_GY)
