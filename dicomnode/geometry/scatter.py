"""Values between a list of places and the whole that they lie in. torch's own indexing is slow on the CPU."""

import numpy as np
import torch
from torch import Tensor

from dicomnode.geometry.compiled import Share, compiles, parallel, parts_of

AT_ONCE = 16_384


def kept(rows: Tensor, wanted: Tensor) -> Tensor:
    """`rows[wanted]`, for a mask."""
    return torch.from_numpy(np.compress(wanted.numpy(), rows.numpy(), 0)) if rows.is_cpu else rows[wanted]


def take(whole: Tensor, places: Tensor) -> Tensor:
    """(channel, place) of (channel, ...) values."""
    whole = whole.flatten(1)
    if not compiles(whole):
        return whole[:, places]
    out = whole.new_empty(len(whole), len(places))
    _move(parts_of(len(places), AT_ONCE), out, places, whole, False)
    return out


def take_between(whole: Tensor, places: Tensor, step: int, shares: Tensor) -> Tensor:
    """Each at its share of the way to the place that is `step` further on."""
    whole = whole.flatten(1)
    if not compiles(whole):
        return whole[:, places].lerp(whole[:, places + step], shares)
    out = whole.new_empty(len(whole), len(places))
    _blend(parts_of(len(places), AT_ONCE), whole, places, step, shares, out)
    return out


def put(values: Tensor, places: Tensor, whole: Tensor) -> Tensor:
    """(channel, place) values into the first channels of a contiguous whole, which are returned."""
    flat = whole.view(len(whole), -1)[: len(values)]
    if compiles(values, whole):
        _move(parts_of(len(places), AT_ONCE), values, places, flat, True)
    else:
        flat[:, places] = values
    return whole[: len(values)]


@parallel
def _blend(share: Share, whole: np.ndarray, places: np.ndarray, step: int, shares: np.ndarray, out: np.ndarray) -> None:
    for part in range(share[0], share[1], share[2]):
        some, along = places[part * AT_ONCE : (part + 1) * AT_ONCE], shares[part * AT_ONCE :]
        for channel in range(len(out)):
            found, first, second = out[channel, part * AT_ONCE :], whole[channel], whole[channel, step:]
            for k in range(len(some)):
                at = np.uintp(some[k])
                found[k] = first[at] + along[k] * (second[at] - first[at])


@parallel
def _move(share: Share, values: np.ndarray, places: np.ndarray, whole: np.ndarray, inward: bool) -> None:
    for part in range(share[0], share[1], share[2]):
        some = places[part * AT_ONCE : (part + 1) * AT_ONCE]
        for channel in range(len(values)):
            listed, dense = values[channel, part * AT_ONCE :], whole[channel]
            if inward:
                for k in range(len(some)):
                    dense[np.uintp(some[k])] = listed[k]
            else:
                for k in range(len(some)):
                    listed[k] = dense[np.uintp(some[k])]
