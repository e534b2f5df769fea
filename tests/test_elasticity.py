import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from dicomnode.geometry.grid import Grid
from dicomnode.registration import elasticity
from dicomnode.registration.cholesky import Cholesky
from dicomnode.registration.elasticity import ElasticPrior
from dicomnode.registration.mesh import Mesh

GRID, CPU = Grid.regular(0, 10, [4, 7, 5], "a"), torch.device("cpu")
NODES = GRID.points().reshape(-1, 3)
BLOCK = ElasticPrior(Mesh(GRID, CPU), torch.full((3 * 6 * 4,), 0.002))
SOLID = np.random.default_rng(0).random((4, 6, 3)) < 0.6
RAGGED = ElasticPrior(Mesh(GRID, CPU, SOLID), torch.linspace(0.001, 0.004, SOLID.sum()))


def noise(size_mm):
    return size_mm * torch.randn(NODES.shape, generator=torch.Generator().manual_seed(0))


def energy(displacement, prior=BLOCK):
    """Without the tether."""
    tether = elasticity.TETHER_PER_MM2 / 2 * displacement[prior.mesh.free].square().sum()
    return float(prior(displacement[None])[0] - tether)


def test_a_stretch_has_the_st_venant_kirchhoff_energy_and_a_rotation_none():
    green, mu, lame, volume = (1.2**2 - 1) / 2, 0.002, 0.003, 30 * 60 * 40
    assert energy(NODES * torch.tensor([0.2, 0, 0])) == pytest.approx((mu + lame / 2) * green**2 * volume, rel=1e-4)
    turned = NODES @ torch.tensor(Rotation.from_rotvec([0.3, 0.5, -0.2]).as_matrix()).float()
    assert energy(turned - NODES) == pytest.approx(0, abs=1e-4)


def test_a_folded_mesh_has_infinite_energy_and_steps_are_shortened_before_it():
    assert energy(noise(8)) == np.inf
    assert energy(BLOCK.mesh.without_folds(noise(0), noise(8))) < np.inf


def test_the_gradient_is_that_of_the_energy_also_against_the_barrier():
    at, direction = RAGGED.mesh.without_folds(noise(0), noise(3), 0.2), noise(1).flip(0)
    assert RAGGED.mesh.volume_ratios(at).min() < elasticity.CRUSHED
    (above, below, _), gradient = RAGGED(torch.stack([at + 0.01 * direction, at - 0.01 * direction, at]))
    assert float((gradient[2] * direction).sum()) == pytest.approx(float(above - below) / 0.02, rel=1e-2)


def test_the_compiled_kernel_gives_what_its_torch_twin_gives():
    at = torch.stack([RAGGED.mesh.without_folds(noise(0), noise(size), 0.2) for size in (1, 3)])
    quadratic = torch.tensor(np.array([RAGGED.coupling @ each.numpy() for each in at]))
    (total, gradient), (twin, twins_gradient) = RAGGED(at), RAGGED.strained(at)
    assert total == pytest.approx(twin + (quadratic * at).sum((1, 2)) / 2, rel=1e-5)
    assert gradient.numpy() == pytest.approx((twins_gradient + quadratic).numpy(), abs=1e-3)


def test_a_fold_exerts_no_force_in_the_twin_either():
    at = noise(8)[None]
    (twin,), (force,) = RAGGED.strained(at)
    assert twin == np.inf
    assert RAGGED(at)[1][0].numpy() == pytest.approx(
        force.numpy() + RAGGED.coupling @ at[0].numpy(), rel=1e-2, abs=1e-2
    )


def test_the_energy_of_the_cubes_is_the_whole():
    assert float(RAGGED.energy_by_cube(noise(0.5)).sum()) == pytest.approx(energy(noise(0.5), RAGGED), rel=1e-4)


def test_the_factor_inverts_the_hessian_and_its_draws_have_that_covariance():
    free = np.repeat(RAGGED.mesh.free, 3)
    steps = 0.01 * torch.eye(NODES.numel())[free].view(-1, *NODES.shape)
    dense = ((RAGGED(steps)[1] - RAGGED(-steps)[1]).flatten(1)[:, free] / 0.02).double() + 0.1 * torch.eye(free.sum())
    coupling = RAGGED.coupling + 0.1 * np.diag(RAGGED.mesh.free)
    factor = Cholesky(RAGGED.mesh, RAGGED.hessian(noise(0)), coupling)
    solved = dense.inverse() @ noise(1).flatten()[free].double()
    assert factor.solve(noise(1)).flatten()[free].numpy() == pytest.approx(solved.numpy(), abs=2e-3)
    drawn = factor.draw(20_000, torch.Generator().manual_seed(0)).flatten(1)[:, free].double()
    assert (drawn.T.cov() - dense.inverse()).abs().max() < 0.06 * dense.inverse().max()
