"""What a cone-beam scanner does to a clean picture: (z, y, x) volumes of 256 x 256 pixels of 1 mm, in HU."""

from functools import cache

import numpy as np
from numpy.random import Generator
from scipy import ndimage, sparse

SIZE, VIEWS, BINS = 256, 120, 368
AXIS = np.arange(SIZE) - (SIZE - 1) / 2
RADIUS = np.hypot(AXIS, AXIS[:, None])


@cache
def _projector() -> sparse.csr_array:
    """From a slice's pixels to its parallel projections over half a turn."""
    angles = np.linspace(0, np.pi, VIEWS, endpoint=False) + 0.01
    across = AXIS[:, None] * np.cos(angles) + AXIS[:, None, None] * np.sin(angles) + BINS / 2
    ray, part = np.divmod(across + BINS * np.arange(VIEWS), 1)
    weights, rays = np.stack([1 - part, part], -1).astype(np.float32), np.stack([ray, ray + 1], -1).astype(np.int32)
    starts = np.arange(SIZE**2 + 1, dtype=np.int32) * 2 * VIEWS
    return sparse.csr_array((weights.ravel(), rays.ravel(), starts), (SIZE**2, VIEWS * BINS))


def _streaks(clean: np.ndarray, rng: Generator) -> np.ndarray:
    """The back-projected error of rays that bone hardens, and of rays past edges that move during the scan."""

    def project(volume: np.ndarray) -> np.ndarray:
        return (_projector().T @ np.float32(volume).reshape(len(volume), -1).T).reshape(VIEWS, BINS, -1)

    bone, air = project((clean - 200).clip(0) / 1000), project((-200 - clean).clip(0) / 1000)
    tremor_mm = ndimage.gaussian_filter1d(rng.normal(0, 2.2, VIEWS), 1)[:, None, None]
    error = tremor_mm * np.gradient(air - bone, axis=1) - 0.008 * bone**2 / (1 + bone / 100)
    frequency = np.fft.rfftfreq(BINS)[:, None]
    filtered = np.fft.irfft(np.fft.rfft(error, axis=1) * frequency * np.cos(np.pi * frequency) ** 2, axis=1)
    image = _projector() @ np.float32(filtered).reshape(VIEWS * BINS, -1)
    return 1000 * np.pi / VIEWS * image.T.reshape(clean.shape)


def _random_field(rng: Generator, shape: tuple[int, ...], sigma: tuple[float, ...]) -> np.ndarray:
    field = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), sigma, mode="wrap")
    return field / field.std()


def scanned(clean: np.ndarray, diameter: float, noise: float, in_hounsfield: bool, rng: Generator) -> np.ndarray:
    """With less soft-tissue contrast, cupping, shading, a bright cut edge, streaks, rings and noise."""
    radius = RADIUS / (diameter / 2)
    density = 1000 + clean - 0.35 * 120 * np.tanh(clean / 120) * (np.abs(clean) / 1000 - 1).clip(-1, 0) ** 2
    coarse = _random_field(rng, (16, 32, 32), (3, 3.5, 3.5))
    shading = ndimage.zoom(coarse, np.divide(clean.shape, coarse.shape), order=1)
    gain = 1 - rng.uniform(0.08, 0.15) * (1 - radius**2) + 0.035 * shading + 0.08 * np.exp((radius.clip(0, 1) - 1) * 25)
    scatter = 0.08 * (ndimage.uniform_filter(density, (9, 61, 61)) - density)
    rings = _random_field(rng, (len(clean), SIZE), (4, 0.8))[:, np.rint(RADIUS).astype(int)] * 18 * np.exp(-radius)
    grain = noise * (1.2 - 0.4 * radius) * _random_field(rng, clean.shape, (0.3, 0.7, 0.7))
    values = (density * gain + scatter + _streaks(clean, rng) + rings + grain).clip(0, 4000) * (radius <= 1)
    return values - 1000 if in_hounsfield else 640 * (values / 1000) ** 0.8 + 150 * (radius <= 1)
