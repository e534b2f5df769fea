"""Sorting doses with their places."""

import numpy as np
import torch
from torch import Tensor

from dicomnode.geometry.compiled import compiles


def ascending(doses: Tensor) -> tuple[Tensor, Tensor]:
    """Along the last axis, and stably, as `torch.sort` gives them. numpy's vector sort is five times as quick."""
    if not compiles(doses) or not doses.numel() or not doses.min() >= 0:
        return doses.sort(dim=-1, stable=True)
    # The bits of a number that is not negative rise with it.
    pairs = np.empty((*doses.shape, 2), "<u4")
    pairs[..., 0], pairs.view("<f4")[..., 1] = np.arange(doses.shape[-1]), np.abs(doses.numpy())
    pairs.view("<u8")[..., 0].sort()
    return torch.from_numpy(pairs.view("<f4")[..., 1]), torch.from_numpy(pairs[..., 0].astype(np.int64))
