"""What can be seen of a registration, without the truth, that tells where its model is wrong."""

import torch
from torch import Tensor

from dicomnode.geometry.sampling import resample
from dicomnode.registration.mode import Mode

CLUES = ("spread", "misfit", "voxel", "temperature", "strain", "kinks nearby", "kinks around")


def clues(mode: Mode, deviations: Tensor, voxel_mm: float) -> Tensor:
    """The logarithm of each of CLUES, shaped (node, clue). They mean something only at the solid's nodes."""
    mesh, likelihood, u = mode.points.mesh, mode.likelihood, mode.displacement
    free = torch.from_numpy(mesh.free).to(mesh.device)

    # What is left of the displacement once its affine part is out, and twice what is smooth over 10 mm.
    places = mesh.nodes.points(mesh.device).reshape(-1, 3)
    places = torch.cat([places - places.mean(0), torch.ones_like(places[:, :1])], dim=1).double()
    kinks = u - (places @ (torch.linalg.pinv(places[free]) @ u[free].double())).float()
    for _ in range(2):
        kinks = kinks - mesh.smoothed(kinks, 10.0)
    kinks = kinks.square().sum(1, keepdim=True) + 0.02**2

    slope = mesh.deformation_gradients(u) - torch.eye(3, device=u.device)
    strain = mesh.mean_at_nodes(((slope + slope.mT) / 2).square().sum((-2, -1)).mean(1))
    weight = likelihood.fit.weight / likelihood.fit.weight.max()
    residuals = likelihood.dense(torch.stack([weight * likelihood.fit.residual.abs(), weight]))
    total, seen = resample(residuals, likelihood.grid, mesh.nodes, 15.0).flatten(1)
    sizes = (
        (deviations.square().mean((0, 2)) + 0.01**2).sqrt(),
        (total + 1e-3 * total.sum() / seen.sum()) / (seen + 1e-3) + 3,
        torch.full_like(total, voxel_mm),
        mesh.mean_at_nodes(mode.temperature.log()).exp(),
        (strain + 0.02**2).sqrt(),
        *(mesh.smoothed(kinks, mm)[:, 0].sqrt() for mm in (10.0, 40.0)),
    )
    return torch.stack(sizes, dim=1).clamp(min=1e-3).log()
