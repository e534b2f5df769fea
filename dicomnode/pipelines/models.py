"""Models as safetensors files, which hold numbers only: loading one never runs code."""

from dataclasses import asdict
from importlib import resources
from pathlib import Path

import numpy as np
import safetensors.numpy
import safetensors.torch
from safetensors import SafetensorError

from dicomnode.errors import Refusal
from dicomnode.motion.population import POWERS, PopulationModel
from dicomnode.registration.discrepancy import Discrepancy


def model_bytes(name_or_path: str) -> bytes:
    if name_or_path == "population":
        return resources.files("dicomnode.models").joinpath("population.safetensors").read_bytes()
    try:
        return Path(name_or_path).read_bytes()
    except OSError as error:
        raise Refusal(
            f"The motion model '{name_or_path}' cannot be read ({error.strerror}). Give 'population' or a file."
        ) from error


def load_model(content: bytes) -> PopulationModel:
    try:
        model = PopulationModel(**safetensors.numpy.load(content))
    except (SafetensorError, TypeError) as error:
        raise Refusal("The model file is not a population model in safetensors format.") from error
    if not model.mean.shape == model.modes.shape[1:] == (len(POWERS), 3) or not np.isfinite(model.mean).all():
        raise Refusal(f"The model file does not hold {len(POWERS)} x 3 finite coefficients. Fit it again.")
    return model


def load_discrepancy() -> Discrepancy:
    content = resources.files("dicomnode.models").joinpath("discrepancy.safetensors").read_bytes()
    return Discrepancy(**safetensors.torch.load(content))


def save_model(model: PopulationModel | Discrepancy, path: Path) -> None:
    path.write_bytes(safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in asdict(model).items()}))
