"""Made-up posteriors in a dose that rises by 0.5 Gy a millimetre, so that the spread of the samples is known."""

import numpy as np
import pytest
import torch

from dicomnode.dose.accumulation import Accumulation
from dicomnode.dose.schedule import Schedule
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.transforms import RigidTransform
from dicomnode.geometry.volume import Volume
from dicomnode.registration.mesh import Mesh
from dicomnode.registration.posterior import Posterior

GRID = Grid.regular(-40, 10, 9, "a")


def posterior(shift_mm, deviation_mm, imaged, generator):
    mesh = Mesh(GRID, torch.device("cpu"))
    mode = torch.tensor([shift_mm, 0.0, 0.0]).expand(mesh.count, 3)
    samples = mode + deviation_mm * torch.randn(400, 1, 3, generator=generator)
    weight = Volume(torch.full(GRID.shape, imaged), GRID)
    return Posterior(mesh, mode, samples, weight, RigidTransform.identity("a", "b"), 1.0)


@pytest.mark.parametrize(
    ("counts", "deviation_mm", "imaged", "expected_mm"),
    [
        ((1,), 1.0, 1.0, 1.0),
        ((1,) * 10, 1.0, 1.0, 1 / np.sqrt(10)),
        ((1,) * 10, 1.0, 0.0, 3.0),  # what no CBCT shows does not average out
        ((5, 5, 5, 5), 0.0, 1.0, 2 * np.sqrt(4 / 5) / 2),  # the days between the CBCTs
    ],
)
def test_the_samples_have_the_mean_and_the_spread_of_the_model(counts, deviation_mm, imaged, expected_mm):
    generator, total = torch.Generator().manual_seed(0), sum(counts)
    posteriors = [posterior(float(day), deviation_mm, imaged, generator) for day in range(len(counts))]
    plan, body = Volume(60 + 0.5 * GRID.points()[..., 0], GRID), Volume(torch.ones(GRID.shape), GRID)
    fields = [each.field(GRID) for each in posteriors]
    accumulation = Accumulation(plan, body, Schedule(total, total, counts, ""), posteriors, fields)
    drawn = np.array([float(dose.values[4, 4, 4]) for dose in accumulation.samples(generator)])
    assert drawn.std() == pytest.approx(0.5 * expected_mm, rel=0.1)
    assert drawn.mean() == pytest.approx(60 + 0.5 * imaged * (len(counts) - 1) / 2, abs=0.1 * expected_mm)
