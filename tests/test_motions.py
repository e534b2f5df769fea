"""Sampled motions, on a known sinusoidal translation and on measured patients."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import special

from dicomnode.dose.breathing import BreathingDose
from dicomnode.dose.clouds import Cloud
from dicomnode.dose.dvh import USUAL, Region
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.transforms import DisplacementField
from dicomnode.geometry.volume import Volume
from dicomnode.motion.anatomy import Thorax
from dicomnode.motion.breathing import Breathing
from dicomnode.motion.cycle import Cycle, State
from dicomnode.motion.orbit import Orbit, from_mid_position, time_shares
from dicomnode.motion.samples import Errors, Motions
from dicomnode.motion.sliding import SlidingMotion
from dicomnode.motion.targets import Reach, Track
from tests.motion_scoring import left_out_patients, popi_regions
from tests.real_data import unpacked

GRID = Grid.regular([-30, -30, -80], 2.0, [31, 31, 81], "a")
BODY = Volume(torch.ones(GRID.shape), GRID)
RADIUS_MM = 8.0
BALL = Structure("Ball", "a").outlining(Volume(RADIUS_MM - GRID.points().norm(dim=-1), GRID), 0.0)
TIMES = np.cos(np.pi * (np.arange(2000) + 0.5) / 2000) ** 2


def sinking(mm):
    return DisplacementField(torch.tensor([0.0, 0.0, -float(mm)]).view(3, 1, 1, 1).repeat(1, *GRID.shape), GRID, "a")


def predicted(depth_mm, state=0.5):
    everywhere = np.ones(GRID.shape, bool)
    motion = SlidingMotion(GRID, torch.device("cpu"), sinking(depth_mm).vectors.numpy())
    breathing = Breathing(BODY, Thorax(GRID, *[everywhere] * 5), motion, State(state, state))
    return Orbit.predicted(breathing, Cycle.sinusoid(), depth_mm)


def measured(depth_mm, state=0.5, percents=range(0, 100, 10)):
    fields = [sinking(depth_mm * (np.cos(np.pi * percent / 100) ** 2 - state)) for percent in percents]
    return Orbit.measured(fields, percents, BODY)


def sampled(orbit, spread=0.0, state_known=True, error_mm=0.0, seed=0):
    errors = Errors.of_registration(torch.Generator().manual_seed(seed))
    errors = Errors(errors.terms, errors.coefficients, lambda ratios: error_mm + 0 * ratios)
    return Motions.around(orbit, errors, spread, state_known, seed)


def edge(z):
    """A penumbra of 5 mm from 80% to 20%."""
    return 60 * special.ndtr(z / 3.0)


def dose_4d(motions, gray=edge):
    planned = Volume.from_numpy(gray(GRID.points()[..., 2].numpy()), GRID)
    return BreathingDose.of(planned, Cloud.of(planned, torch.ones(GRID.shape, dtype=torch.bool)), motions)


@pytest.mark.parametrize("orbit", [predicted, measured])
@pytest.mark.parametrize(("depth_mm", "state"), [(0, 0.5), (5, 0.5), (15, 0.0), (25, 0.8)])
def test_the_4d_dose_is_the_analytic_blur_of_an_edge(orbit, depth_mm, state):
    expected = edge(GRID.z[:, None] - depth_mm * (TIMES - state)).mean(1)
    found = dose_4d(sampled(orbit(depth_mm, state))).dose.numpy()
    assert np.abs(found - expected[:, None, None]).max() < (0.6 if depth_mm else 1e-3)
    assert (np.abs(expected - edge(GRID.z)).max() > 2) == (depth_mm > 0)


def test_the_band_is_the_blur_of_the_shallowest_and_the_deepest_breaths():
    moved = dose_4d(sampled(predicted(12, 0.0), spread=0.3), lambda z: edge(z + 14))
    found = moved.band(Region.of(BALL, moved.planned), USUAL).metric("Dmean")
    heights = BALL.interior()[::20, 2, None].numpy()
    expected = [edge(heights + 14 - 12 * np.exp(0.3 * z) * TIMES[::20]).mean() for z in (1.96, 0, -1.96)]
    assert [found[key] for key in ("low", "likely", "high")] == pytest.approx(expected, abs=0.7)
    assert expected[2] - expected[0] > 15


def test_a_phase_stands_for_the_time_to_its_neighbours_and_a_gate_keeps_the_time_at_exhale():
    assert time_shares([50, 100, 10, 70]) == pytest.approx([0.3, 0.2, 0.25, 0.25])
    gated = measured(20, 0.0).gated(0.0)
    assert np.sort(gated.states) == pytest.approx([0, 0.095, 0.095, 0.345, 0.345], abs=1e-3)
    assert gated.shares == pytest.approx(0.2)


def test_a_gate_has_its_motion_even_where_only_one_phase_is_in_it():
    gated = measured(20, 0.0, range(0, 100, 25)).gated(0.0)
    assert gated.mean(torch.zeros(1, 3))[0, 2] == pytest.approx(-20 * TIMES[TIMES < 0.35].mean(), abs=0.1)


def test_end_exhale_is_found_by_the_motion_and_an_average_is_the_mid_position():
    fields = [sinking(mm) for mm in (-2, 2, 10, 2)]
    orbit = Orbit.measured(from_mid_position(fields, np.ones(4)), [0, 25, 50, 75], BODY)
    assert orbit.states == pytest.approx([0, 1 / 3, 1, 1 / 3], abs=1e-4)
    assert orbit.at(torch.zeros(1, 3))[:, 0, 2].tolist() == pytest.approx([5, 1, -7, 1], abs=0.01)
    assert orbit.own_state == pytest.approx(orbit.mean_state)


def test_an_unknown_state_moves_the_mid_position_and_not_the_excursion():
    known, unknown = (Track.of(BALL, sampled(predicted(10), 0.2, state_known)) for state_known in (True, False))
    for track in (known, unknown):
        ends = np.percentile(track.excursions_mm[1:, 2], [2.5, 97.5])
        assert ends == pytest.approx(10 * np.exp([-0.392, 0.392]), abs=0.1)
    assert known.mid_positions[:, 2].std() < 0.01
    assert unknown.mid_positions[:, 2].std() == pytest.approx(10 * np.exp(0.04) / 8**0.5, rel=0.05)


def test_another_days_breath_starts_at_the_same_end_exhale():
    track = Track.of(BALL, sampled(measured(10, 0.9), 0.3).from_exhale())
    assert np.ptp(track.positions[:, 5, 2]) < 0.01 < 10 < np.ptp(track.positions[:, 0, 2])


@pytest.mark.parametrize("confidence", [0.7, 0.95, 0.99])
def test_the_envelope_holds_the_whole_target_in_that_share_of_fresh_motions(confidence):
    orbit, slices = predicted(10), Grid.regular([-30, -30, -80], [2, 2, 1], [31, 31, 161], "a")
    envelope = Reach(BALL, sampled(orbit, 0.3, False, 1.5), confidence).envelope(Structure("E", "a"), slices)
    surface = torch.tensor(BALL.vertices()[::8]).float()
    breaths = sampled(orbit, 0.3, False, 1.5, seed=1).breaths(surface)
    ends = [orbit.at(surface)[k, :, None] + breaths.deviations(orbit.states[k]) for k in (0, -1)]
    held = (envelope.solid.sample(torch.cat(ends), -1.0) > 0).all(0).float().mean()
    assert float(held) == pytest.approx(confidence, abs=0.01 + (1 - confidence) / 5)


def test_the_occupancy_is_the_time_in_the_target():
    occupancy = Reach(BALL, sampled(predicted(24)), 0.95).occupancy(GRID)
    heights = np.array([0.0, 8, 16, 24])  # the tolerance is one instant's share of the time
    expected = (np.abs(heights[:, None] + 24 * (TIMES - 0.5)) < RADIUS_MM).mean(1)
    assert occupancy.sample(torch.tensor(np.c_[np.zeros((4, 2)), heights]).float(), 0.0) == pytest.approx(
        expected, abs=0.08
    )
    spread = Reach(BALL, sampled(predicted(12), 0.3, False, 1.0), 0.95).occupancy(GRID)
    assert float(spread.values.sum()) * spread.grid.spacing.prod() / 1000 == pytest.approx(BALL.volume_cc, rel=0.05)


def test_without_the_amplitude_the_regions_hold_88_to_99_percent_of_patients_left_out():
    assert 0.88 <= np.mean([regions.held.mean() for regions in left_out_patients(told=False, points=300)]) <= 0.99


def test_without_the_amplitude_the_regions_hold_popis_landmarks_and_are_smaller_than_a_margin(cli, tmp_path):
    popi = unpacked("popi")
    options = "--input-state", "exhale", "--points", popi / "landmarks/60.csv", "--phases", 2
    assert cli("synthesize", popi / "60", *options, "--out", tmp_path / "out").status == 0
    regions = popi_regions(tmp_path / "out")
    assert regions.held.mean() >= 0.85
    assert regions.volumes_cc.mean() < 4 / 3 * np.pi * np.percentile(regions.moved_mm, 95) ** 3 / 1000


def test_phases_that_differ_only_by_noise_give_the_planning_anatomy_their_mean_state():
    fields = [replace(sinking(0), vectors=sinking(0).vectors + mm) for mm in (0.05, 0.051)]
    orbit = Orbit.measured(fields, [0, 50], Volume(torch.ones(GRID.shape), GRID))
    assert orbit.own_state == pytest.approx(0.5, abs=0.2)
