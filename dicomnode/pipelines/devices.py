"""Where the computing happens."""

import torch

from dicomnode.errors import Refusal
from dicomnode.pipelines.settings import Device


def choose_device(wanted: Device) -> torch.device:
    if wanted == "cuda" and not torch.cuda.is_available():
        raise Refusal("The device 'cuda' was asked for, but PyTorch finds no usable GPU. Use --device cpu or auto.")
    return torch.device("cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu")


def gpu_uuids() -> list[str]:
    """Of those that this process may use, in CUDA's order."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
