"""Breathing during the fractions of a course.

A free-breathing CBCT is blurred over the cycle, so its registration finds each day's mid-position. What is added here
is only the swing about that, whose mean is zero. The way from the planning CT's state to the mid-position is added
only where no CBCT shows it.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from dicomnode.motion.samples import MOST_DEVIATIONS, Motions

SWINGS = 4
BLUR_ERROR = 0.1  # the stated prior for how far off a blurred image's mid-position is found, as a share of a breath


@dataclass(frozen=True, eq=False)
class DailyBreathing:
    motions: Motions  # the patient's own, one for each sampled course
    ratios: Tensor  # (fraction, sample): each day's amplitude over the patient's own
    misses: Tensor  # (sample,): of the mid-position, as a share of a breath. Every CBCT is misread alike

    @classmethod
    def of(cls, motions: Motions, spread: float, fractions: int, generator: torch.Generator) -> DailyBreathing:
        """`spread` is of the logarithm of a day's amplitude."""
        drawn = torch.randn(fractions + 1, len(motions), generator=generator).clamp(-MOST_DEVIATIONS, MOST_DEVIATIONS)
        drawn, states = drawn.to(motions.ratios.device), motions.orbit.states
        return cls(motions, (spread * drawn[1:]).exp(), BLUR_ERROR * (states.max() - states.min()) * drawn[0])
