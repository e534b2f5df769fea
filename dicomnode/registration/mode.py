"""The most likely deformation, by Gauss-Newton from coarse to fine, and the temperatures that go with it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dicomnode.errors import Refusal
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.sampling import resample
from dicomnode.geometry.threads import on_all_cores
from dicomnode.geometry.transforms import RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.registration.cholesky import Cholesky
from dicomnode.registration.elasticity import ElasticPrior
from dicomnode.registration.images import Reference, Scan
from dicomnode.registration.mesh import Mesh, Quadrature, Sites
from dicomnode.registration.similarity import Likelihood

FINEST_MESH_MM = 8.0
MOST_CUBES = 4000
# Mesh size and blur in units of the finest mesh; image points along a cube's edge; rounds of four steps.
LEVELS = ((2.0, 0.5, 4, 4), (2.0, 0.25, 6, 3), (1.4, 0.17, 6, 2), (1.0, 0.1, 6, 3))
SHEAR_PER_MM3 = 0.004  # of soft tissue, at an elastic temperature of 1
# Stiffness against soft tissue's, by Hounsfield units: gas, lung, soft tissue and bone.
TISSUES = ((-1000, 0.15), (-930, 0.15), (-880, 0.4), (-500, 0.4), (-150, 1.0), (120, 1.0), (300, 4.0))
TEMPERATURES = (0.02, 20.0)  # the least and the most
LOCAL_MM = 12.0  # sigma of the window in which the elastic temperature is estimated
LOCAL_PRIOR = 0.1  # the weight there of the whole mesh's estimate, against that of an average window


@dataclass(frozen=True, eq=False)
class Mode:
    points: Quadrature
    sites: Sites  # the likelihood's
    displacement: Tensor
    likelihood: Likelihood  # adapted to it
    prior: ElasticPrior
    temperature: Tensor  # elastic, in each cube of the solid


def find_mode(
    reference: Reference,
    scan: Scan,
    to_scan: RigidTransform,
    patient: Volume,
    mesh_mm: float | None,
    robust: bool,
    generator: torch.Generator,
    levels: Sequence[tuple[float, float, int, int]] = LEVELS,
) -> Mode:
    """`patient` is 1 in what the mesh must cover."""
    volume_mm3 = float(patient.values.sum()) * patient.grid.spacing.prod()
    usual_mm = max(FINEST_MESH_MM, float(np.cbrt(1.25 * volume_mm3 / MOST_CUBES)))
    finest_mm = mesh_mm or usual_mm
    detail_mm = min(finest_mm, 1.5 * usual_mm)  # a coarse mesh still needs sharp images
    if volume_mm3 / finest_mm**3 > 3 * MOST_CUBES:
        raise Refusal(
            f"A mesh of {finest_mm:g} mm is too fine for what this scan shows. Give --mesh-mm "
            f"{np.ceil(np.cbrt(volume_mm3 / (3 * MOST_CUBES))):.0f} or more, or leave it out."
        )

    def prepared(level: tuple[float, float, int, int]) -> tuple[Quadrature, Sites, Likelihood, Tensor]:
        size, blur, k, _ = level
        points = Quadrature(_covering(patient, size * finest_mm), round(k * finest_mm / detail_mm))
        likelihood = Likelihood(reference, scan, to_scan, points.grid, blur * detail_mm, points.in_solid(), robust)
        return points, Sites(points, likelihood.voxels), likelihood, SHEAR_PER_MM3 * _stiffness(points, reference)

    waiting = [*on_all_cores(prepared, levels[::-1])]  # the largest first
    mesh = waiting[-1][0].mesh
    displacement = torch.zeros(mesh.count, 3, device=mesh.device)
    temperature = Volume(torch.ones_like(patient.values), patient.grid)
    for level, (size, _, _, rounds) in enumerate(levels):
        points, sites, likelihood, shear = waiting.pop()
        coarser, mesh, factor = mesh, points.mesh, None
        carried = coarser.interpolate(coarser.filled(displacement), mesh.nodes.points(mesh.device).view(-1, 3))
        displacement = mesh.without_folds(torch.zeros_like(carried), carried)
        temperature = temperature.resampled_to(Quadrature(mesh, 1).grid)
        for _ in range(rounds):
            prior = ElasticPrior(mesh, shear / temperature.values.flatten()[mesh.cubes])
            displacement, data, factor = _descend(likelihood, prior, sites, displacement, factor)
            if level:  # until the images are roughly aligned, they say nothing of the stiffness
                temperature = _reheated(temperature, prior, displacement, data, factor.draw(16, generator))
            if size > 1:  # what a coarse mesh cannot follow looks like a stiff solid, which then follows even less
                temperature.values.clamp_(min=1)
    likelihood.adapt(sites.at(displacement))
    return Mode(points, sites, displacement, likelihood, prior, shear / prior.shear_per_mm3)


def _descend(
    likelihood: Likelihood, prior: ElasticPrior, sites: Sites, start: Tensor, factor: Cholesky | None
) -> tuple[Tensor, Tensor, Cholesky]:
    """Up to four steps with a line search. Factoring the Hessian is most of the cost, so one serves them all."""
    mesh, at, at_points = prior.mesh, start, sites.at(start)
    for iteration in range(4):
        likelihood.adapt(at_points)
        (force, slopes), (elastic, gradient) = likelihood.linearised(), prior(at[None])
        if not iteration or factor is None:
            data = sites.hessian(slopes)
            factor = Cholesky(mesh, data + prior.hessian(at), prior.coupling, factor)
        direction = -factor.solve(sites.gradient(force) + gradient[0])

        best, step = likelihood.energy() + elastic, torch.zeros_like(at)
        for length in (1.0, 0.5, 0.2, 0.05):
            trial = mesh.without_folds(at, length * direction)
            if likelihood.energy(there := sites.at(at + trial)) + prior((at + trial)[None])[0] < best:
                step, at_points = trial, there
                break
        at = at + step
        if step.norm(dim=1).sum() / mesh.free.sum() < 0.01 * likelihood.grid.spacing[0]:
            break
    assert factor
    return at, data, factor


def _reheated(temperature: Volume, prior: ElasticPrior, mode: Tensor, data: Tensor, draws: Tensor) -> Volume:
    """MacKay's update toward the greatest evidence, region by region.

    At the right temperature, twice the mode's energy is the number of unknowns that the images determine,
    which is the trace of H^-1 times the likelihood's part of H. Where they determine few, the whole's estimate holds.
    """
    mesh, grid, now = prior.mesh, temperature.grid, temperature.values.flatten()[prior.mesh.cubes]
    corners = draws[:, mesh.cells].flatten(2).transpose(0, 1)
    determined = (corners @ data.view(-1, 24, 24) * corners).sum((1, 2)) / len(draws)
    energy = 2 * prior.energy_by_cube(mode) * now
    sums = now.new_zeros(3, temperature.values.numel())
    sums[:, mesh.cubes] = torch.stack([energy, determined, torch.ones_like(now)])
    near_energy, near_determined, _ = resample(sums.view(3, *grid.shape), grid, grid, LOCAL_MM)
    weight = LOCAL_PRIOR * determined.mean() + 1e-9
    whole = energy.sum() / (determined.sum() + 1e-9)
    return Volume(((near_energy + weight * whole) / (near_determined + weight)).clamp(*TEMPERATURES), grid)


def _covering(patient: Volume, size_mm: float) -> Mesh:
    inside = patient.grid.centres_of(patient.numpy() > 0.5)
    nodes = Grid.covering(inside.min(0) - 2.0, inside.max(0) + 2.0, size_mm, patient.grid.frame)
    solid = np.zeros([n - 1 for n in nodes.shape], bool)
    solid[tuple(((inside - nodes.low) // size_mm).astype(int).T[::-1])] = True
    return Mesh(nodes, patient.device, solid)


def _stiffness(points: Quadrature, reference: Reference) -> Tensor:
    """Of each cube: the geometric mean over its tissues. The air around the patient only carries the skin along."""
    inside = reference.image.resampled_to(points.grid, 1.0).values * reference.body.resampled_to(points.grid).values
    hounsfield = points.by_cell(inside[..., None])[..., 0]
    logarithm = torch.full_like(hounsfield[:, 0], math.log(TISSUES[0][1]))
    for (low, below), (high, above) in itertools.pairwise(TISSUES):
        logarithm += math.log(above / below) / (high - low) * (hounsfield.clamp(low, high).mean(1) - low)
    return logarithm.exp()
