"""A thorax made of formulae, and how it lies on each day of a course."""

import numpy as np
import torch
from torch import Tensor

TUMOUR_CENTRE = (-62.0, 22.0, -15.0)
TUMOUR_RADIUS_MM = 14.0
PRESCRIPTION_GY = 60.0


def ellipsoid(points: Tensor, centre: tuple[float, ...], radii: tuple[float, ...]) -> Tensor:
    """Roughly the depth below its surface in mm; negative outside."""
    return (1 - ((points - torch.tensor(centre)) / torch.tensor(radii)).norm(dim=-1)) * min(radii)


def organs(points: Tensor) -> dict[str, Tensor]:
    """The depth in each, at (..., 3) points."""
    endless = 1e4
    heart = ellipsoid(points, (18, -28, -25), (52, 42, 48))
    lungs = {
        name: ellipsoid(points, (side * 62, 2, -35), (50, 72, 145))
        .minimum(-ellipsoid(points, (side * 55, -15, -135), (85, 95, 80)))
        .minimum(-heart)
        .minimum(points[..., 2] + 105)
        for name, side in (("Lung_R", -1), ("Lung_L", 1))
    }
    tumour = ellipsoid(points, TUMOUR_CENTRE, (TUMOUR_RADIUS_MM,) * 3)
    return {
        "Body": ellipsoid(points, (0, 0, 0), (145, 105, endless)),
        **lungs,
        "Heart": heart,
        "SpinalCord": ellipsoid(points, (0, 72, 0), (6, 6, endless)),
        "GTV": tumour,
        "PTV": tumour + 6,
    }


def hounsfield(points: Tensor) -> Tensor:
    x, y, z = points.unbind(-1)
    depth = organs(points)
    rng = np.random.default_rng(0)
    waves = zip(torch.tensor(rng.normal(0, 0.2, (16, 3))).float(), rng.uniform(0, 7, 16), strict=True)
    texture = torch.stack([torch.sin(points @ wave + phase) for wave, phase in waves]).sum(0) / 8**0.5
    ribs = (4 - (ellipsoid(points, (0, 0, 0), (127, 89, 1e4))).abs()).minimum(5 * torch.cos((z - 0.3 * y) / 4) - 1)
    vertebrae = ellipsoid(points, (0, 56, 0), (19, 27, 1e4)).minimum(4 * torch.cos(z / 4) + 3)
    layers: list[tuple[Tensor, Tensor | float]] = [
        ((3 - (y - 110).abs()).minimum(165 - x.abs()), 200.0),  # the couch
        (depth["Body"], -90.0),
        (depth["Body"] - 9, 30 + 25 * texture),
        (ribs.minimum(z + 110), 550.0),
        (depth["Lung_R"].maximum(depth["Lung_L"]), -800 + 450 * torch.sigmoid(4 * (texture - 1.4))),
        (depth["Heart"], 55.0),
        (vertebrae, 450.0),
        (depth["SpinalCord"], 30.0),
        (depth["GTV"], 40.0),
    ]
    hu = torch.full_like(x, -1000.0)
    for inside, value in layers:
        hu += torch.sigmoid(1.5 * inside) * (value - hu)
    return hu


def planned_gray(points: Tensor) -> Tensor:
    beyond = (-ellipsoid(points, TUMOUR_CENTRE, (TUMOUR_RADIUS_MM + 6,) * 3)).clamp(min=0)
    return PRESCRIPTION_GY * (0.65 * torch.sigmoid((7 - beyond) / 2) + 0.35 * torch.exp(-beyond / 35))


def displacement(points: Tensor, day: int) -> Tensor:
    """To where planning tissue lay on that day, after the couch match: the tumour drifts inward and down."""
    near = torch.exp(-(points - torch.tensor(TUMOUR_CENTRE)).square().sum(-1, keepdim=True) / (2 * 45**2))
    setup_error = torch.tensor(np.random.default_rng(day).normal(0, 0.8, 3)).float()
    return setup_error + near * torch.tensor([2.2, -0.8, -2.4]) * min(day, 4)
