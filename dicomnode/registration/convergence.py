"""Whether chains have converged, after Vehtari et al., Bayesian Analysis 16 (2021)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import fft, special

AIMED_RHAT, MOST_RHAT, LEAST_EFFECTIVE = 1.05, 1.1, 100.0


@dataclass(frozen=True)
class Convergence:
    """The worst over some quantities."""

    rhat: float
    effective: float
    draws: int

    @classmethod
    def of(cls, values: np.ndarray) -> Convergence:
        """`values` are shaped (draw, chain, quantity)."""
        rhat, effective = diagnose(values)
        return cls(float(rhat.max()), float(effective.min()), values.shape[0] * values.shape[1])

    def reached(self, rhat: float = MOST_RHAT) -> bool:
        return self.rhat <= rhat and self.effective >= LEAST_EFFECTIVE


def diagnose(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rank-normalised split R-hat and bulk effective sample size of (draw, chain, quantity) values."""
    half = len(values) // 2
    split = np.concatenate([values[:half], values[-half:]], axis=1)
    total = split.shape[0] * split.shape[1]
    quantities = split.reshape(total, -1).T
    ends = [[np.searchsorted(np.sort(each), each, side) for side in ("left", "right")] for each in quantities]
    ranks = np.mean(ends, axis=1).T + 0.5  # equal values share their mean rank
    ranks[:, np.isnan(quantities).any(1)] = np.nan
    split = special.ndtri((ranks - 0.375) / (total + 0.25)).reshape(split.shape)

    within = split.var(0, ddof=1).mean(0) + 1e-12
    pooled = within * (half - 1) / half + split.mean(0).var(0, ddof=1)
    power = np.abs(fft.rfft(split - split.mean(0), 2 * half, axis=0)) ** 2
    covariance = fft.irfft(power, axis=0)[:half].mean(1) / half
    correlation = 1 - (within - covariance) / pooled
    correlation[0] = 1
    # Geyer's initial monotone sequence, of the sums of pairs of lags.
    pairs = correlation[: half // 2 * 2].reshape(half // 2, 2, -1).sum(1)
    time = 2 * np.minimum.accumulate(pairs).clip(0).sum(0) - 1
    return np.sqrt(pooled / within), total / time.clip(1 / np.log10(total))
