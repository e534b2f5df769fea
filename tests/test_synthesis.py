import json

import numpy as np
import pytest
import torch
from scipy import ndimage

from dicomnode.geometry.grid import Grid
from dicomnode.geometry.sampling import resample
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.motion import phantom
from dicomnode.motion.anatomy import Thorax
from dicomnode.motion.breathing import EXHALE, INHALE, Breathing
from dicomnode.motion.cycle import State
from dicomnode.motion.density import Scanned
from dicomnode.motion.population import PopulationModel
from dicomnode.motion.prediction import predict
from dicomnode.motion.sliding import SlidingMotion
from dicomnode.pipelines.models import load_model, model_bytes
from tests import builders, scoring
from tests.real_data import unpacked

GRID = Grid.regular([-170, -125, -150], 4, [86, 66, 71], "a")


def thorax_hu(x, y, z):
    return phantom.hounsfield(torch.tensor(np.stack([x, y, z], axis=-1)).float()).numpy()


def thorax_ct(folder, heights=range(-150, 131, 5), position="HFS", **attributes):
    return builders.ct(folder, thorax_hu, heights, position, (70, 70), (5, 5), **attributes)


@pytest.fixture(scope="module", params=["network", "population"])
def model(request):
    return load_model(model_bytes(request.param))


@pytest.fixture(scope="module")
def breathing(model):
    """The phantom, scanned at end-exhale, with an excursion of 15 mm."""
    ct = Volume(phantom.hounsfield(GRID.points()), GRID)
    thorax = Thorax.of(ct)
    return Breathing(ct, thorax, predict(model, ct, thorax, 15), EXHALE)


def travel(breathing, *point):
    return breathing.travel_mm(torch.tensor(point).float())


def test_the_lungs_that_are_found_are_the_phantoms(breathing):
    depth = phantom.organs(breathing.thorax.grid.points())
    true, found = (depth["Lung_R"].maximum(depth["Lung_L"]) > 0).numpy(), breathing.thorax.lungs
    assert 2 * (true & found).sum() / (true.sum() + found.sum()) > 0.95


def test_the_diaphragm_moves_as_far_as_was_asked_and_nothing_folds(breathing):
    lungs = breathing.thorax.grid.points()[breathing.thorax.lungs]
    assert np.percentile(-breathing.travel_mm(lungs)[:, 2], 95) == pytest.approx(15, abs=0.2)
    assert breathing.at(INHALE).move.jacobian().values.min() > 0.2


def test_the_abdomen_follows_the_lung_slides_and_spine_and_couch_stay(breathing):
    assert travel(breathing, -55, 10, -90)[2] < -7
    assert travel(breathing, -104, 10, -60)[2] < -7
    assert abs(travel(breathing, -128, 10, -60)[2]) < 0.5
    for still in ((0, 56, -60), (0, 72, 20), (60, 110, -60)):
        assert travel(breathing, *still).norm() < 0.1


def test_the_lungs_keep_their_mass_as_they_fill(breathing):
    inside = ndimage.binary_erosion(phantom.organs(GRID.points())["Body"] > 12)
    exhale, inhale = (breathing.at(state).image().numpy()[inside] for state in (EXHALE, INHALE))
    exhale, inhale = (hu[hu < -500] + 1000 for hu in (exhale, inhale))
    assert len(inhale) > 1.08 * len(exhale)
    assert inhale.sum() == pytest.approx(exhale.sum(), rel=0.02)


def test_lung_is_diluted_where_it_swells_and_not_elsewhere(breathing):
    grid, lungs = breathing.thorax.grid, Volume.from_numpy(breathing.thorax.lungs, breathing.thorax.grid)
    even = Volume(torch.where(lungs.resampled_to(GRID).values > 0.5, -800.0, breathing.ct.values), GRID)
    still = DisplacementField(torch.zeros(3, *grid.shape), grid, "a")
    swelling = Volume(1 + 0.1 * (grid.points()[..., 2] < 10), grid)
    moved = Scanned(even, breathing.thorax).moved(still.vectors[2], still, swelling)
    upper, lower = moved.sample(torch.tensor([[-62.0, 2, 50], [-72, 2, -35]])) + 1000
    assert upper / lower == pytest.approx(1.1, abs=0.01)


def test_lung_that_leaves_the_scan_does_not_make_the_rest_denser(breathing):
    short = breathing.ct[GRID.window(np.r_[GRID.low[:2], -80], GRID.high)]
    thorax = Thorax.of(short)
    vectors = resample(torch.from_numpy(breathing.motion.whole), breathing.thorax.grid, thorax.grid).numpy()
    cut = Breathing(short, thorax, SlidingMotion(thorax.grid, short.device, 1.5 * vectors), EXHALE).at(INHALE).image()
    whole = breathing.at(State(1.5, 1.5)).image().resampled_to(short.grid).values
    lung = (whole < -700) & (phantom.organs(short.grid.points())["Body"] > 12)
    assert float(cut.values[lung].median()) == pytest.approx(float(whole[lung].median()), abs=4)


def test_the_motion_has_no_seam_below_the_lungs_and_is_in_mm_at_any_resolution(breathing, model):
    column = torch.tensor([[-55.0, 10, z] for z in range(-70, -150, -5)])
    assert breathing.travel_mm(column).diff(dim=0).norm(dim=1).max() < 0.7
    grid = Grid.covering(GRID.low, GRID.high, [3, 3, 6], "a")
    ct = Volume(phantom.hounsfield(grid.points()), grid)
    other = predict(model, ct, Thorax.of(ct), 15).between(EXHALE, INHALE)(column) - column
    assert (other - breathing.travel_mm(column)).norm(dim=1).max() < 1


def test_no_field_folds_tissue_however_wild_it_is():
    grid, rng = Grid.regular(0, 2.5, 24, "a"), np.random.default_rng(0)
    whole, half = 300 * ndimage.gaussian_filter(rng.normal(size=(2, 3, *grid.shape)), (0, 0, 3, 3, 3)).astype("f4")
    assert DisplacementField(torch.from_numpy(whole), grid, "a").jacobian().values.min() < 0
    move = SlidingMotion(grid, torch.device("cpu"), whole, half).between(State(0.3, 0.2), State(1.7, 1.6))
    assert move.jacobian().values.min() > 0
    assert move.vectors[2].abs().max() > 3


def test_the_envelope_is_as_much_longer_than_the_target_as_the_breaths_reach(breathing):
    tumour = Structure("GTV", "a").outlining(Volume(phantom.organs(GRID.points())["GTV"], GRID), 0.0)
    whole_breath = -float(travel(breathing, *phantom.TUMOUR_CENTRE)[2])
    envelopes = (breathing.envelopes({tumour: tumour}, reach, [])[0] for reach in ((0, 1), (-0.5, 1.5)))
    growth = [np.ptp(envelope.vertices()[:, 2]) - np.ptp(tumour.vertices()[:, 2]) for envelope in envelopes]
    assert growth == pytest.approx([whole_breath, 2 * whole_breath], abs=5)  # each end is on a slice, 4 mm apart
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


def test_a_marker_blocks_amplitude_is_not_taken_for_the_surfaces(cli, tmp_path):
    thorax_ct(tmp_path / "ct")
    command = "synthesize", tmp_path / "ct", "--out", tmp_path / "out", "--surface-mm", 12
    assert "--diaphragm-per-surface" in cli(*command).refusal
    assert "not both" in cli(*command, "--diaphragm-mm", 12).refusal


def test_a_trace_times_the_phases_and_a_calibration_gives_their_depth(cli, tmp_path):
    """Breathing out takes 7 tenths of each cycle. The CT is sorted by amplitude, and is three quarters full."""
    thorax_ct(tmp_path / "ct", SeriesDescription="Thorax 75% In")
    seconds = np.arange(0, 60, 0.04)
    turn = np.interp(seconds % 4, [0, 2.8, 4], [0, np.pi, 2 * np.pi])
    np.savetxt(tmp_path / "trace.csv", np.c_[seconds, 5 * np.cos(turn)], "%.3f", ",", header="t,inhale_up", comments="")
    (tmp_path / "points.csv").write_text("x,y,z\n-62,22,-50\n")
    options = "--trace", tmp_path / "trace.csv", "--surface-mm", 8, "--diaphragm-per-surface", 1.5, "--phases", 3
    options += "--points", tmp_path / "points.csv", "--out", tmp_path / "out"
    assert cli("synthesize", tmp_path / "ct", *options).status == 0
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["states"] == pytest.approx([1, 0.54, 0.01], abs=0.06)
    rise = scoring.table(tmp_path / "out/points.csv")[:, 3] + 50
    assert summary["input_state"] == 0.75
    assert rise[2] > 5 and rise / rise[2] == pytest.approx(np.array([-0.25, 0.21, 0.74]) / 0.74, abs=0.12)
    image, *_ = scoring.objects_in(tmp_path / "out/dicom", "CT")
    assert "12 mm (8 mm at the body surface, given, times 1.5" in image.DerivationDescription


def test_popis_end_inhale_landmarks_are_predicted_within_3_4_mm(cli, tmp_path):
    popi = unpacked("popi")
    options = "--diaphragm-mm", 12, "--input-state", "exhale", "--points", popi / "landmarks/60.csv", "--phases", 2
    assert cli("synthesize", popi / "60", *options, "--out", tmp_path / "out").status == 0
    paths = scoring.table(tmp_path / "out/points.csv")
    assert scoring.mean_distance(paths[paths[:, 0] == 0, 1:], scoring.table(popi / "landmarks/10.csv")) < 3.4
