import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from dicomnode.geometry.grid import Grid
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.volume import Volume
from dicomnode.motion.anatomy import Thorax
from dicomnode.motion.breathing import Breathing
from dicomnode.motion.continuation import continue_motion
from dicomnode.motion.population import PopulationModel
from dicomnode.pipelines import phantom
from dicomnode.pipelines.models import load_model, model_bytes
from tests import builders, scoring
from tests.real_data import unpacked

GRID = Grid.regular([-170, -125, -150], 4, [86, 66, 71], "a")


def thorax_hu(x, y, z):
    return phantom.hounsfield(torch.tensor(np.stack([x, y, z], axis=-1)).float()).numpy()


def thorax_ct(folder, heights=range(-150, 131, 5), position="HFS", **attributes):
    return builders.ct(folder, thorax_hu, heights, position, (70, 70), (5, 5), **attributes)


@pytest.fixture(scope="module")
def breathing():
    """The phantom, scanned at end-exhale, with an excursion of 15 mm."""
    ct = Volume(phantom.hounsfield(GRID.points()), GRID)
    thorax = Thorax.of(ct)
    in_lungs = load_model(model_bytes("population")).in_lungs(thorax.grid.points().numpy()[thorax.lungs])
    return Breathing(ct, thorax, continue_motion(thorax, in_lungs, 15, ct.device), 0.0)


def travel(breathing, *point):
    return breathing.travel_mm(torch.tensor(point).float())


def test_the_lungs_that_are_found_are_the_phantoms(breathing):
    depth = phantom.organs(breathing.thorax.grid.points())
    true, found = (depth["Lung_R"].maximum(depth["Lung_L"]) > 0).numpy(), breathing.thorax.lungs
    assert 2 * (true & found).sum() / (true.sum() + found.sum()) > 0.95


def test_the_diaphragm_moves_as_far_as_was_asked_and_nothing_folds(breathing):
    lungs = breathing.thorax.grid.points()[breathing.thorax.lungs]
    assert np.percentile(-breathing.travel_mm(lungs)[:, 2], 95) == pytest.approx(15, abs=0.2)
    assert breathing.motion.jacobian(1).values.min() > 0.2


def test_the_abdomen_follows_the_lung_slides_and_spine_and_couch_stay(breathing):
    assert travel(breathing, -55, 10, -90)[2] < -7
    assert travel(breathing, -104, 10, -60)[2] < -7
    assert abs(travel(breathing, -128, 10, -60)[2]) < 0.5
    for still in ((0, 56, -60), (0, 72, 20), (60, 110, -60)):
        assert travel(breathing, *still).norm() < 0.1


def test_the_parenchyma_keeps_its_mass_as_the_lungs_fill(breathing):
    lungs = Volume.from_numpy(breathing.thorax.lungs, breathing.thorax.grid)
    core = Volume.from_numpy(ndimage.binary_erosion(lungs.numpy(), iterations=2), lungs.grid)  # clear of the wall
    even = Volume(torch.where(lungs.resampled_to(GRID).values > 0, -800.0, breathing.ct.values), GRID)
    breathing, masses, volumes = replace(breathing, ct=even), [], []
    for state in (0.0, 1.0):
        hu = breathing.image(state).values
        inside = breathing.backward(state).pull(core, GRID).values
        volumes.append(float(inside.sum()))
        masses.append(float((inside * (hu + 1000)).sum()))
    assert volumes[1] > 1.08 * volumes[0]
    assert masses[1] == pytest.approx(masses[0], rel=0.01)


def test_the_envelope_of_a_ct_in_an_unknown_state_reaches_a_whole_breath_each_way(breathing):
    tumour = Structure("GTV", "a").outlining(Volume(phantom.organs(GRID.points())["GTV"], GRID), 0.0)
    whole_breath = -float(travel(breathing, *phantom.TUMOUR_CENTRE)[2])
    growth = []
    for known in (True, False):
        mid = Breathing(breathing.ct, breathing.thorax, breathing.motion, 0.5, known)
        growth.append(np.ptp(mid.envelope(tumour, tumour, []).vertices()[:, 2]) - np.ptp(tumour.vertices()[:, 2]))
    assert growth == pytest.approx([whole_breath, 2 * whole_breath], abs=4)
    assert growth[1] > growth[0]


def test_fitting_recovers_a_known_motion_whatever_each_patients_shift_size_and_depth():
    rng = np.random.default_rng(0)
    cube = rng.uniform(-1, 1, (3000, 3))
    descent = np.outer((0.9 - cube[:, 2]).clip(0) ** 2, [0, 0, -1])
    patients = [
        (cube * size, cube * size + depth * descent + rng.normal(0, 30, 3)) for size, depth in [(90, 3), (120, 5)]
    ]
    expected = descent / np.percentile(-descent[:, 2], 95)
    within = np.abs(cube).max(1) < 0.97  # beyond the lungs' box the motion is held constant
    assert PopulationModel.fit(patients).in_lungs(cube * 100)[within] == pytest.approx(expected[within], abs=0.02)


def test_the_patient_position_does_not_change_the_motion(cli, tmp_path):
    (tmp_path / "points.csv").write_text("x,y,z\n-62,22,-15\n70,30,-60\n")
    paths = []
    for position in ("HFS", "FFDL"):
        thorax_ct(tmp_path / position, position=position)
        options = "--phases", 2, "--points", tmp_path / "points.csv", "--out", tmp_path / f"{position}_out"
        assert cli("synthesize", tmp_path / position, *options).status == 0
        paths.append(scoring.table(tmp_path / f"{position}_out/points.csv"))
    assert paths[0][:, 0].tolist() == [0, 0, 50, 50]
    assert paths[0][0, 3] < -17 < -13 < paths[0][2, 3]
    assert paths[1] == pytest.approx(paths[0], abs=1e-3)
    summary = json.loads((tmp_path / "HFS_out/summary.json").read_text())
    assert (summary["diaphragm_mm"], summary["input_state"]) == (15, 0.5)


def test_a_ct_without_lungs_is_refused(cli, course, tmp_path):
    assert "has no lungs" in cli("synthesize", course.folder, "--out", tmp_path / "out").refusal


def test_a_ct_that_cuts_the_lungs_is_refused(cli, tmp_path):
    thorax_ct(tmp_path / "ct", range(-150, 30, 5))
    assert "apex is missing" in cli("synthesize", tmp_path / "ct", "--out", tmp_path / "out").refusal


def test_a_breath_hold_scan_needs_its_state(cli, tmp_path):
    thorax_ct(tmp_path / "ct", SeriesDescription="Thorax DIBH")
    assert "--input-state" in cli("synthesize", tmp_path / "ct", "--out", tmp_path / "out").refusal


def test_popis_end_inhale_landmarks_are_predicted_within_4_2_mm(cli, tmp_path):
    popi = unpacked("popi")
    options = "--diaphragm-mm", 12, "--input-state", "exhale", "--points", popi / "landmarks/60.csv"
    assert cli("synthesize", popi / "60", *options, "--out", tmp_path / "out").status == 0
    paths = scoring.table(tmp_path / "out/points.csv")
    assert scoring.mean_distance(paths[paths[:, 0] == 0, 1:], scoring.table(popi / "landmarks/10.csv")) < 4.2
