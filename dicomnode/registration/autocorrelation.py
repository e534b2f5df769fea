"""The sum of the products of values that are a given distance apart in memory."""

import numpy as np
import torch
from torch import Tensor

from dicomnode.geometry.compiled import Share, compiles, parallel, parts_of

AT_ONCE = 4096


def autocorrelation(values: Tensor, lags: np.ndarray) -> np.ndarray:
    """For each lag, over all rows of (row, place) values."""
    if not compiles(values):
        return (
            torch.stack([(values[:, lag:] * values[:, : max(values.shape[1] - lag, 0)]).sum() for lag in lags])
            .cpu()
            .numpy()
        )
    sums = np.zeros((parts_of(values.shape[1], AT_ONCE), len(lags)))
    _products(len(sums), values, lags.astype(np.intp), sums)
    return np.asarray(sums.sum(0))


@parallel
def _products(share: Share, values: np.ndarray, lags: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(values)):
        for part in range(share[0], share[1], share[2]):
            here = values[row, part * AT_ONCE :]
            for k, lag in enumerate(lags):
                there, total = here[lag:], np.float32(0)
                for place in range(min(len(there), AT_ONCE)):
                    total += here[place] * there[place]
                sums[part, k] += total
