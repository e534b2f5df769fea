"""The samplers against posteriors that are known in closed form, and against each other."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import signal, sparse, stats

from dicomnode.geometry.grid import Grid
from dicomnode.geometry.transforms import RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.pipelines.models import load_discrepancy
from dicomnode.registration.cholesky import Cholesky
from dicomnode.registration.convergence import Convergence, diagnose
from dicomnode.registration.density import Density
from dicomnode.registration.elastic import ElasticRegistration
from dicomnode.registration.images import Reference, Scan
from dicomnode.registration.mesh import Mesh
from dicomnode.registration.samplers import hamiltonian
from tests.builders import limb

CUBE = Mesh(Grid.regular(0, 10, 2, "a"), torch.device("cpu"))


def seeded():
    return torch.Generator().manual_seed(0)


def drawn(chains, count):
    """Shaped (draw, chain, unknown)."""
    return np.array([each.flatten(1).numpy().copy() for each in itertools.islice(chains, count)])


def from_a_unit_mass(energy, start):
    """The Hessian that the sampler is given is wrong, so only its kicks and its test can make it right."""
    unit = Cholesky(CUBE, torch.zeros(1, 8, 3, 8, 3), sparse.eye_array(8))
    return drawn(hamiltonian(energy, torch.full((8, 3), start), unit, seeded()), 1000).reshape(-1, 24)


def test_a_correlated_gaussian_is_reproduced():
    covariance = 0.7 * np.exp(-np.abs(np.subtract.outer(np.arange(24), np.arange(24))) / 1.5)
    precision, mean = torch.tensor(np.linalg.inv(covariance)).float(), torch.linspace(-1, 1, 24)

    def energy(u):
        gradient = (u.flatten(1) - mean) @ precision
        return ((u.flatten(1) - mean) * gradient).sum(1).double() / 2, gradient.view(u.shape)

    found = from_a_unit_mass(energy, 0.0)
    assert found.mean(0) == pytest.approx(mean.numpy(), abs=0.06)
    assert np.cov(found.T) == pytest.approx(covariance, abs=0.07)


def test_a_skewed_posterior_with_a_wall_is_reproduced():
    def energy(u):  # a gamma distribution of shape 6 and rate 2
        return torch.where(u > 0, 2 * u - 5 * u.log(), torch.inf).sum((1, 2)).double(), 2 - 5 / u

    levels = [0.025, 0.25, 0.5, 0.75, 0.975]
    found = np.quantile(from_a_unit_mass(energy, 2.5), levels)
    assert found == pytest.approx(stats.gamma.ppf(levels, 6, scale=0.5), rel=0.02)


@pytest.fixture(scope="module")
def registration():
    """A swaying limb in a noisy scan, on a mesh of 18 nodes."""
    grid = Grid.regular([-45, -45, -21], 3, [31, 31, 15], "a")
    x, y, z = grid.points().numpy().transpose(3, 0, 1, 2)
    noise = np.random.default_rng(0).normal(0, 150, x.shape)
    images = limb(x + 2 * np.sin(y / 25), y, z), (limb(x, y, z) + noise).clip(-1000)
    fixed, moving = (Volume.from_numpy(image, grid) for image in images)
    return ElasticRegistration.of(Reference.of(fixed), Scan.of(moving), RigidTransform.identity("a", "a"), seeded(), 48)


def test_hamiltonian_chains_agree_with_a_long_random_walk_on_a_small_mesh(registration):
    density = Density.at(registration.mode, seeded())
    ours, walk = (drawn(density.chains(name, seeded()), n) for name, n in (("hmc", 400), ("random-walk", 3000)))
    deviation, effective = ours.std((0, 1)), diagnose(walk)[1]
    assert effective.min() > 40
    assert (np.abs(ours.mean((0, 1)) - walk.mean((0, 1))) < 4 * deviation * np.sqrt(1 / effective + 1 / 1000)).all()
    assert np.median(walk.std((0, 1)) / deviation) == pytest.approx(1, abs=0.05)
    assert walk.std((0, 1)) == pytest.approx(deviation, rel=0.25)


def test_the_likelihoods_kernel_gives_what_its_torch_twin_gives_and_the_gradient_of_its_energy(registration):
    mode, observations = registration.mode.displacement, Density.at(registration.mode, seeded()).observations
    step, direction = torch.randn(2, *mode.shape, generator=seeded())
    steps = torch.stack([step + 0.01 * direction, step - 0.01 * direction, step])
    (energy, gradient), (twin, twins_gradient) = observations(mode + steps), observations.mismatched(steps)
    force = observations(mode[None])[1]
    assert energy == pytest.approx(twin + (force * steps).sum((1, 2)), rel=1e-4)
    assert gradient.numpy() == pytest.approx((twins_gradient + force).numpy(), rel=1e-3, abs=1e-2)
    assert float((gradient[2] * direction).sum()) == pytest.approx(float(energy[0] - energy[1]) / 0.02, rel=1e-2)


def test_no_sample_has_a_folded_element_however_wide_the_posterior(registration):
    draws, mesh = registration.draw("laplace", 16, seeded()), registration.likely.mesh
    size = draws.deviations.std() * load_discrepancy().sizes(draws.clues)[:, :1]
    wide = replace(draws, deviations=40 * draws.deviations / size)
    assert mesh.volume_ratios(wide.deviations).min() < 0
    assert mesh.volume_ratios(wide.calibrated(registration.likely, load_discrepancy(), seeded()).samples).min() > 0


@pytest.mark.parametrize("memory", [0.0, 0.8])
def test_the_effective_sample_size_is_that_of_an_autoregression(memory):
    chains = signal.lfilter([1], [1, -memory], np.random.default_rng(0).normal(size=(4000, 8, 5)), axis=0)
    rhat, effective = diagnose(chains)
    assert effective.mean() == pytest.approx(32_000 * (1 - memory) / (1 + memory), rel=0.1)
    assert rhat.max() < 1.01


def test_one_chain_that_is_stuck_or_drifting_is_seen():
    chains = np.random.default_rng(0).normal(size=(100, 8, 1))
    assert Convergence.of(chains).reached()
    for faulty in (np.full(100, 2.5), np.linspace(-4, 4, 100)):
        chains[:, 0, 0] = faulty
        assert not Convergence.of(chains).reached()


def test_chains_that_are_no_numbers_have_not_converged():
    values = np.random.default_rng(0).normal(size=(60, 8, 2))
    assert Convergence.of(values).reached()
    values[:, :, 1] = np.nan
    assert not Convergence.of(values).reached()
