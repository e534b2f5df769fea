"""Where the computing happens. Importing this does not import torch."""

from __future__ import annotations

import gc
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from dicomnode.errors import Refusal
from dicomnode.pipelines.settings import Device

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
FELL_BACK = "The GPU's memory is full, so this is computed on the CPU."
# torch raises its OutOfMemoryError only for its own arrays, and not where the driver or a library finds no room.
NO_ROOM = re.compile(r"CUDA (error: )?out of memory|CU[A-Z]+_STATUS_(ALLOC(ATION)?_FAILED|NOT_INITIALIZED)")

log = logging.getLogger(__name__)


def choose_device(wanted: Device) -> torch.device:
    import torch

    if wanted == "cuda" and not torch.cuda.is_available():
        raise Refusal("The device 'cuda' was asked for, but PyTorch finds no usable GPU. Use --device cpu or auto.")
    return torch.device("cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu")


def or_on_the_cpu(attempt: Callable[[Device], T], wanted: Device, tell: Callable[[str], None] = log.warning) -> T:
    """Once more from the start if the GPU is full. An attempt that fails must leave nothing behind."""
    try:
        return attempt(wanted)
    except RuntimeError as error:
        if wanted == "cpu" or not NO_ROOM.search(str(error)):
            raise
    import torch

    gc.collect()
    with suppress(RuntimeError):  # a card without room for a context has none to clear
        torch.cuda.empty_cache()
    tell(FELL_BACK)
    return attempt("cpu")


def gpu_uuids() -> list[str]:
    """Of those that this process may use, in CUDA's order."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
