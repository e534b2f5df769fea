"""Models as safetensors files, which hold numbers only: loading one never runs code."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict
from importlib import resources
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from dicomnode.errors import Refusal
from dicomnode.motion.network import FORMAT, Generator
from dicomnode.motion.population import POWERS, PopulationModel
from dicomnode.pipelines.staging import write_whole
from dicomnode.registration.discrepancy import Discrepancy

SHIPPED = ("network", "population")
LARGEST_BYTES = 2**30


def model_bytes(name_or_path: str) -> bytes:
    if name_or_path in SHIPPED:
        return resources.files("dicomnode.models").joinpath(f"{name_or_path}.safetensors").read_bytes()
    path = Path(name_or_path)
    try:
        path = path / "model.safetensors" if path.is_dir() else path
        if path.stat().st_size > LARGEST_BYTES:
            raise Refusal(f"The motion model '{path}' is larger than the limit of {LARGEST_BYTES >> 30} GiB.")
        return path.read_bytes()
    except OSError as error:
        raise Refusal(
            f"The motion model '{path}' cannot be read ({error.strerror}). Give {', '.join(SHIPPED)} or a file."
        ) from error


def model_name(name_or_path: str, content: bytes) -> str:
    """For objects that leave the machine, to which a path means nothing."""
    return name_or_path if name_or_path in SHIPPED else f"file {hashlib.sha256(content).hexdigest()[:12]}"


def load_model(content: bytes) -> PopulationModel | Generator:
    try:
        tensors = safetensors.torch.load(content)
        if int(tensors.get("format", FORMAT)) > FORMAT:
            raise Refusal("The model file was made by a later dicomnode. Upgrade, or train it again with this one.")
        if not all(values.isfinite().all() for values in tensors.values()):
            raise Refusal("The model file holds values that are not finite. Train it again.")
        if "format" in tensors:
            return Generator.holding(tensors)
        model = PopulationModel(**{name: values.numpy() for name, values in tensors.items()})
    except (SafetensorError, ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise Refusal(
            "The model file is not a motion model in safetensors format. Give the model.safetensors that `train` wrote."
        ) from error
    if not model.mean.shape == model.modes.shape[1:] == (len(POWERS), 3):
        raise Refusal(f"The model file does not hold {len(POWERS)} x 3 coefficients. Fit it again.")
    return model


def load_population() -> PopulationModel:
    """The shipped one, whose patients' variation is the uncertainty of every model."""
    model = load_model(model_bytes("population"))
    assert isinstance(model, PopulationModel)
    return model


def load_discrepancy() -> Discrepancy:
    content = resources.files("dicomnode.models").joinpath("discrepancy.safetensors").read_bytes()
    return Discrepancy(**safetensors.torch.load(content))


def save_model(model: PopulationModel | Discrepancy, path: Path) -> None:
    save_tensors({name: torch.from_numpy(np.array(values)) for name, values in asdict(model).items()}, path)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Of a file that can be made again."""
    try:
        return safetensors.torch.load_file(path)
    except (OSError, SafetensorError) as error:
        raise Refusal(f"{path} is damaged or cannot be read. Delete it, and give the command again.") from error


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    write_whole(path, safetensors.torch.save({name: values.cpu().contiguous() for name, values in tensors.items()}))
