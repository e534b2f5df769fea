"""An example as the network's cubes, varied as patients and scanners vary."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dicomnode.geometry.grid import Grid
from dicomnode.geometry.noise import SmoothNoise
from dicomnode.geometry.sampling import gradient, resample, sample
from dicomnode.motion.measured import Example
from dicomnode.motion.network import cube


class Cubes(NamedTuple):
    exhale: Tensor
    phase: Tensor
    field: Tensor
    grid: Grid
    noisy: Tensor  # what the generator sees. In the images that are compared, noise would reward standing still


def augmented(example: Example, size: int, rng: np.random.Generator) -> Cubes:
    generator, source = torch.Generator().manual_seed(int(rng.integers(2**32))), example.exhale.grid
    images = _with_tumours(example, rng)
    if rng.random() < 0.5:  # larger voxels
        images = resample(images, source, source, rng.uniform(0, 2.2) * np.array([1, 1, rng.uniform(1, 1.3)]))

    # Size and shape: each face of the box moves, and the patient is bent within it.
    grid = cube(example.box + np.ptp(example.box, axis=0) * rng.uniform(-0.04, 0.04, (2, 3)), size, source.frame)
    bend = SmoothNoise(grid, 70.0, images.device).draw(1, generator)[0] * rng.uniform(0, 6)
    points = grid.points(images.device) + bend.movedim(0, -1)
    field = sample(example.field.vectors, example.field.grid, points).movedim(-1, 0)
    field = field - (gradient(bend, grid) * field).sum(1)

    if rng.random() < 0.25:  # a scan that ends just below the lungs
        points[..., 2].clamp_(min=example.box[0, 2] + rng.uniform(0, 30))
    images = sample(images, source, points).movedim(-1, 0)
    if rng.random() < 0.25:  # a field of view that cuts the flanks
        radius = (points - points.new_tensor(example.box.mean(0)))[..., :2].norm(dim=-1)
        images = torch.where(radius < np.ptp(example.box[:, 0]) * rng.uniform(0.52, 0.65), images, -1000)

    # Contrast agent and kilovolts change what is dense; inflation and disease change the lung.
    dense, lung = (images - 50).clamp(min=0), ((images + 1000) * (-200 - images) / 600).clamp(min=0)
    images = images + rng.uniform(-0.5, 0.4) * dense + rng.uniform(-0.4, 0.9) * lung
    noise = rng.uniform(0, 25) * torch.randn(size, size, size, generator=generator).to(images.device)
    exhale, phase = images.clamp_(-1000, 1000)
    return Cubes(exhale, phase, field, grid, exhale + noise)


def _with_tumours(example: Example, rng: np.random.Generator) -> Tensor:
    """Both images, with up to two masses that move with the lung around them."""
    images, grid = torch.stack([example.exhale.values, example.phase.values]), example.exhale.grid
    for _ in range(rng.integers(3)):
        centre, radii = example.lung_points[rng.integers(len(example.lung_points))], rng.uniform(0.7, 1.3, 3)
        radii *= rng.uniform(5, 28)
        for image, at in zip(images, (centre, example.field(centre)), strict=True):
            if window := grid.window(at.cpu().numpy() - 2 * radii, at.cpu().numpy() + 2 * radii):
                distance = ((grid[window].points(image.device) - at) / at.new_tensor(radii)).norm(dim=-1)
                inside = ((1 - distance) * radii.mean() / 5 + 0.5).clamp(0, 1)
                image[window] += inside * (30 - image[window]).clamp(min=0)
    return images
