"""The linear-quadratic model, without repopulation or incomplete repair."""

import fnmatch
import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from dicomnode.dose.dvh import Region
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.structure import Structure

TARGET_GY, OTHER_GY = 10.0, 3.0
TARGET = re.compile(r"I?[GCP]TV|ITV|target|tumou?r", re.IGNORECASE)  # how a target's name begins


def bed(dose: Tensor, squares: Tensor, alpha_beta_gy: float | Tensor) -> Tensor:
    """The sum over fractions of d (1 + d / (alpha/beta)), from the sums of d and of d^2."""
    return dose + squares / alpha_beta_gy


def eqd2(dose: Tensor, squares: Tensor, alpha_beta_gy: float | Tensor) -> Tensor:
    return bed(dose, squares, alpha_beta_gy) / (1 + 2 / alpha_beta_gy)


def names(pattern: str, structure: Structure) -> bool:
    """Whatever the letter case. `*` and `?` are wildcards."""
    return fnmatch.fnmatchcase(structure.name.casefold(), pattern.strip().casefold().replace("[", "[[]"))


def alpha_beta_of(structure: Structure, given: Mapping[str, float]) -> float:
    """Of the patterns that name it, the most specific: the one with the most plain characters."""
    if patterns := [pattern for pattern in given if names(pattern, structure)]:
        return given[max(sorted(patterns), key=lambda pattern: len(pattern) - 1.5 * len(re.findall("[*?]", pattern)))]
    return TARGET_GY if is_target(structure) else OTHER_GY


def is_target(structure: Structure) -> bool:
    """The type PTV says nothing: planners give it to margins and to what is left of an organ beside the target."""
    return structure.kind in ("GTV", "CTV") or bool(TARGET.match(structure.name))


def alpha_beta_map(regions: Sequence[Region], given: Mapping[str, float], grid: Grid, device: torch.device) -> Tensor:
    """Where targets or named ROIs overlap, the smallest one's value."""
    values = torch.full(grid.shape, OTHER_GY)
    for structure in (region.structure for region in sorted(regions, key=lambda region: -region.volume_cc)):
        value = alpha_beta_of(structure, given)
        if value != OTHER_GY or any(names(pattern, structure) for pattern in given):
            values[structure.mask(grid).values > 0.5] = value
    return values.to(device)
