"""Made-up posteriors in a dose that rises by 0.5 Gy a millimetre, so that the spread of the samples is known."""

import numpy as np
import pytest
import torch

from dicomnode.dose.accumulation import Accumulation
from dicomnode.dose.course import follow_course, voxel_bounds
from dicomnode.dose.daily_breathing import BLUR_ERROR, DailyBreathing
from dicomnode.dose.dvh import USUAL, Region
from dicomnode.dose.schedule import Schedule
from dicomnode.dose.variation import Variation
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.solids import Plane
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.transforms import DisplacementField, RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.motion.orbit import Orbit
from dicomnode.motion.samples import Errors, Motions
from dicomnode.pipelines.dose_tables import structure_table
from dicomnode.registration.mesh import Mesh
from dicomnode.registration.posterior import Posterior
from tests.builders import square

GRID = Grid.regular(-40, 10, 9, "a")
SPOT = Structure("Spot", "a", (Plane(0.0, (square(1),)),), np.array([-2.0, 0.0, 2.0]))
DAY_MM = np.hypot(1.2, 1.6)  # the documented prior


def course(
    shifts_mm,
    deviation_mm=0.0,
    imaged=1.0,
    shared=0.0,
    every=1,
    planned=None,
    breathing=None,
    gray=lambda x: 60 + 0.5 * x,
):
    """A CBCT with each of those shifts at the middle of `every` fractions."""
    generator, mesh, posteriors = torch.Generator().manual_seed(0), Mesh(GRID, torch.device("cpu")), []
    for shift in shifts_mm:
        mode = torch.tensor([float(shift), 0.0, 0.0]).expand(mesh.count, 3)
        samples = mode + deviation_mm * torch.randn(1000, 1, 3, generator=generator)
        weight = Volume(torch.full(GRID.shape, imaged), GRID)
        posteriors.append(Posterior(mesh, mode, samples, weight, RigidTransform.identity("a", "b")))
    total = every * len(shifts_mm)
    schedule = Schedule(planned or total, total, (every,) * len(shifts_mm), "", tuple(range(every // 2, total, every)))
    plan, body = Volume(gray(GRID.points()[..., 0]), GRID), Volume(torch.ones(GRID.shape), GRID)
    accumulation = Accumulation(
        plan, body, schedule, posteriors, [each.field(GRID) for each in posteriors], breathing=breathing
    )
    variation = Variation(accumulation, shared, generator)
    return accumulation, variation, follow_course(accumulation, variation, [Region.of(SPOT, plan)], [3.0])


def deviation_mm(followed, stage="counted"):
    found = followed.outcomes[0].bands[stage].metric("Dmean")
    resolution = found["likely"] / 4000
    return ((found["high"] - found["low"]) / 2 - resolution) / 1.96 / 0.5


@pytest.mark.parametrize(
    ("count", "imaged", "shared", "expected_mm"),
    [
        (1, 1.0, 0.4, 1.0),
        (10, 1.0, 0.0, 1 / np.sqrt(10)),
        (10, 1.0, 0.4, np.sqrt(0.4 + 0.6 / 10)),  # what all registrations share does not average out
        (10, 0.0, 0.0, np.sqrt(1.5**2 + DAY_MM**2 / 10)),  # nor does a lasting change that no CBCT shows
    ],
)
def test_intervals_and_voxel_bounds_have_the_spread_of_the_model(count, imaged, shared, expected_mm):
    accumulation, variation, followed = course(range(count), 1.0, imaged, shared)
    assert deviation_mm(followed) == pytest.approx(expected_mm, rel=0.1)
    low, high = (float(bound.values[4, 4, 4]) for bound in voxel_bounds(accumulation, variation, followed.dose))
    assert (high - low) / 1.96 == pytest.approx(expected_mm, rel=0.1)
    assert (high + low) / 2 == pytest.approx(60 + 0.5 * imaged * (count - 1) / 2, abs=0.1 * expected_mm)


def test_the_days_around_one_cbct_have_the_prior_variation_and_its_own():
    # Two unimaged days less twice the imaged one, each with one fraction's drift, over three fractions.
    assert deviation_mm(course([0], every=3)[2]) == pytest.approx(DAY_MM * np.sqrt(2 + 4 + 0.2) / 3, rel=0.1)


def test_the_variation_between_the_cbcts_takes_over_from_the_prior():
    steady, restless = (deviation_mm(course(shifts, every=3)[2]) for shifts in ([0] * 6, [-4, 4] * 3))
    prior = DAY_MM * np.sqrt(2 / 3 / 6)
    assert steady < 0.7 * prior
    assert restless > 1.8 * prior


def test_the_projection_is_less_certain_than_the_fractions_that_were_imaged():
    followed = course([0, 0, 0], 0.2, planned=12)[2]
    assert deviation_mm(followed) == pytest.approx(0.2 / np.sqrt(3) * 3 / 12, rel=0.1)
    assert deviation_mm(followed, "projected") > 0.5


def test_the_envelope_holds_the_band_which_holds_the_most_likely_dvh():
    curves = course([0, 3], 1.0)[2].outcomes[0].bands["counted"].curves()
    assert (np.diff([curves[key] for key in ("min", "low", "likely", "high", "max")], axis=0) > 0).all()
    assert curves["likely"][[0, -1]] == pytest.approx([61.25, 60.25], abs=0.06)


def breathing(depth_mm, fractions, own_spread=0.0, daily_spread=0.0):
    """To the left and back, from a planning CT at end-exhale."""
    whole = DisplacementField(torch.tensor([depth_mm, 0.0, 0.0]).view(3, 1, 1, 1).repeat(1, *GRID.shape), GRID, "a")
    states = np.cos(np.pi * (np.arange(8) + 0.5) / 16) ** 2
    orbit = Orbit(tuple(map(whole.scaled, states)), np.full(8, 1 / 8), states, 0.0, whole)
    generator = torch.Generator().manual_seed(1)
    errors = Errors.of_registration(generator)
    motions = Motions.around(orbit, Errors(errors.terms, errors.coefficients, torch.zeros_like), own_spread, True, 0)
    return DailyBreathing.of(motions.first(1000), daily_spread, fractions, generator)


def split(*arguments, **options):
    accumulation, _, followed = course(*arguments, **options)
    regions = [outcome.region for outcome in followed.outcomes]
    roi = structure_table(regions, followed, accumulation.schedule, USUAL, None)["Spot"]
    return roi["metrics"]["Dmean"] | roi["split"]["Dmean"]


@pytest.mark.parametrize(("imaged", "expected_gy"), [(1.0, 63), (0.0, 62.5)])
def test_the_way_to_the_mid_position_is_counted_once_by_the_cbct_or_else_by_the_model(imaged, expected_gy):
    assert split([6], imaged=imaged, breathing=breathing(10, 1))["delivered"] == pytest.approx(expected_gy, abs=0.01)


def test_the_breathing_share_is_that_of_the_variance_and_falls_to_zero_with_the_amplitude():
    for depth_mm in (20, 10, 2, 0):
        found, own_mm = split([0, 0], 1.0, breathing=breathing(depth_mm, 2)), BLUR_ERROR * 0.98 * depth_mm
        assert found["breathing_share"] == pytest.approx(own_mm**2 / (own_mm**2 + 1 / 2), rel=0.12, abs=1e-4)
        width = found["registration"]["high"] - found["registration"]["low"]
        assert width == pytest.approx(1.96 / 2**0.5, rel=0.1)


def test_each_days_own_amplitude_averages_out_and_the_patients_does_not(monkeypatch):
    def width(count, **spreads):
        found = split([0] * count, breathing=breathing(20, count, **spreads), gray=lambda x: 60 - x**2 / 50)
        assert found["without_breathing"] - found["delivered"] == pytest.approx(20**2 / 8 / 50, abs=0.08)
        return found["breathing"]["high"] - found["breathing"]["low"]

    monkeypatch.setattr("dicomnode.dose.daily_breathing.BLUR_ERROR", 0.0)
    assert width(9, daily_spread=0.2) == pytest.approx(width(1, daily_spread=0.2) / 3, rel=0.2)
    assert width(9, own_spread=0.2) == pytest.approx(2 * np.sinh(2 * 1.96 * 0.2), rel=0.1)
