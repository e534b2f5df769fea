"""Elastic registration after Risholm et al.: Gauss-Newton to the mode, then Laplace samples around it."""

import numpy as np
import torch
from torch import Tensor

from dicomnode.errors import Refusal
from dicomnode.geometry.body import distance_to
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.transforms import RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.registration.cholesky import Cholesky
from dicomnode.registration.elasticity import ElasticPrior
from dicomnode.registration.images import Reference, Scan
from dicomnode.registration.mesh import Mesh, Quadrature
from dicomnode.registration.posterior import Posterior
from dicomnode.registration.similarity import Likelihood

FINEST_MESH_MM = 10.0
MOST_CUBES = 6500
SHEAR_PER_MM3 = 0.02
AIR_STIFFNESS = 0.25  # of air, gas and lung, as a share of tissue's
POISSON = 0.3
TETHER_LENGTH_MM = 150.0  # over which the tether matches the elastic stiffness
FADE_MM = 30.0
LEAST_CORRELATION = 0.35
# Mesh size and blur in units of the finest mesh; image points along a cube's edge; most iterations.
LEVELS = ((2.0, 0.5, 4, 16), (2.0, 0.25, 6, 12), (1.0, 0.17, 4, 8), (1.0, 0.1, 6, 8))


def register_elastically(
    reference: Reference, scan: Scan, to_scan: RigidTransform, samples: int, generator: torch.Generator
) -> Posterior:
    """The deformation that is left after the couch match, which is taken as it is."""
    imaged, (low, high) = _imaged_part(reference, scan, to_scan)
    finest_mm = max(FINEST_MESH_MM, float(np.cbrt(np.prod(high - low) / MOST_CUBES)))
    device, frame = reference.image.device, reference.image.grid.frame

    mesh = Mesh(Grid.covering(low, high, 2 * finest_mm, frame), device)
    mode = torch.zeros(mesh.count, 3, device=device)
    for size, blur, k, iterations in LEVELS:
        coarser, mesh = mesh, Mesh(Grid.covering(low, high, size * finest_mm, frame), device)
        carried = coarser.interpolate(mode, mesh.nodes.points(device).view(-1, 3))
        mode = mesh.without_folds(torch.zeros_like(carried), carried)
        points = Quadrature(mesh, k)
        likelihood = Likelihood(reference, scan, to_scan, points.grid, blur * finest_mm)
        prior = _prior(mesh, reference)
        mode = find_mode(likelihood, prior, points, mode, iterations)

    likelihood.adapt(points.at_points(mode))
    if likelihood.correlation < LEAST_CORRELATION:
        raise Refusal(
            f"The scan does not match the planning CT: after registration their local correlation is "
            f"{likelihood.correlation:.2f}, and at least {LEAST_CORRELATION} is needed. Check that it shows "
            "the same patient and site, and that the REG belongs to it."
        )
    factor = _hessian(likelihood.linearised()[1], prior, points, mode)
    drawn = torch.stack([mode + mesh.without_folds(mode, step) for step in factor.draw(samples, generator)])
    return Posterior(mesh, mode, drawn, imaged, to_scan, likelihood.correlation)


def find_mode(
    likelihood: Likelihood, prior: ElasticPrior, points: Quadrature, start: Tensor, iterations: int
) -> Tensor:
    """Gauss-Newton with a line search. Factoring the Hessian is most of the cost, so it serves several steps."""
    mesh, mode = points.mesh, start
    for iteration in range(iterations):
        at_points = points.at_points(mode)
        likelihood.adapt(at_points)
        force, slopes = likelihood.linearised()
        if iteration % 4 == 0:
            factor = _hessian(slopes, prior, points, mode)
        direction = -factor.solve(points.gradient(force) + prior.gradient(mode))

        best, step = likelihood.energy(at_points) + prior.energy(mode), torch.zeros_like(mode)
        for length in (1.0, 0.5, 0.2, 0.05):
            trial = mesh.without_folds(mode, length * direction)
            energy = likelihood.energy(points.at_points(mode + trial)) + prior.energy(mode + trial)
            if energy < best:
                step = trial
                break
        mode = mode + step
        if step.norm(dim=1).mean() < 0.01 * points.grid.spacing[0]:
            break
    return mode


def _hessian(slopes: Tensor, prior: ElasticPrior, points: Quadrature, at: Tensor) -> Cholesky:
    return Cholesky(points.mesh, points.hessian(slopes) + prior.hessian(at), prior.tether)


def _prior(mesh: Mesh, reference: Reference) -> ElasticPrior:
    density = reference.image.resampled_to(Quadrature(mesh, 1).grid, mesh.size_mm / 3).values.flatten()
    stiffness = (1 + density / 1000).clamp(AIR_STIFFNESS, 1.0)
    return ElasticPrior(mesh, SHEAR_PER_MM3 * stiffness, POISSON, SHEAR_PER_MM3 / TETHER_LENGTH_MM**2)


def _imaged_part(
    reference: Reference, scan: Scan, to_scan: RigidTransform
) -> tuple[Volume, tuple[np.ndarray, np.ndarray]]:
    """The weight of the registration across the planning CT, and the box of patient that the scan shows."""
    ct, device = reference.image.grid, reference.image.device
    grid = Grid.covering(ct.low - 3 * FADE_MM, ct.high + 3 * FADE_MM, 6.0, ct.frame)
    points = grid.points(device)
    seen = (scan.view_depth.sample(to_scan(points), 0.0) > 0) & ct.contains(points)
    patient = (seen & (reference.near_body.sample(points) > 0.5)).cpu().numpy()
    if not patient.any():
        raise Refusal(
            "At the recorded position the scan shows no part of the patient in the planning CT. Check that "
            "the REG belongs to these two images."
        )
    distance = distance_to(seen.cpu().numpy(), grid.spacing)
    imaged = np.where(distance < 3 * FADE_MM, np.exp(-((distance / FADE_MM) ** 2)), 0)
    low, high = grid.box_of(patient)
    return Volume.from_numpy(imaged, grid, device), (low - 6.0, high + 6.0)
