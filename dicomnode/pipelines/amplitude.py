"""How deep the breath is, and who said so."""

import math
from dataclasses import dataclass

from dicomnode.errors import Refusal
from dicomnode.motion.cycle import Cycle
from dicomnode.motion.network import Generator
from dicomnode.motion.prediction import Model, takes_surface
from dicomnode.motion.samples import USUAL_SPREAD
from dicomnode.pipelines.models import load_model, load_population, model_bytes
from dicomnode.pipelines.settings import FROM_ROUTE, MOST_DIAPHRAGM_MM, Settings

TYPICAL_DIAPHRAGM_MM = 15.0


@dataclass(frozen=True)
class Amplitude:
    diaphragm_mm: float | None  # None where the model takes the surface's amplitude, and finds the excursion itself
    source: str
    own: bool = False  # whether it was measured on this patient

    @classmethod
    def of(cls, settings: Settings, model: Model, given: str) -> "Amplitude":
        """`given` says where the settings' amplitude came from, if they have one."""
        if settings.diaphragm_mm is not None:
            return cls(settings.diaphragm_mm, given, given != FROM_ROUTE)
        if settings.surface_mm is None:
            return cls(TYPICAL_DIAPHRAGM_MM, "the population's median")
        ratio, whose = _calibration(settings, model)
        if settings.surface_mm * ratio > MOST_DIAPHRAGM_MM:
            raise Refusal(
                f"A surface amplitude of {settings.surface_mm:g} mm times {ratio:.3g} is more than the limit of "
                f"{MOST_DIAPHRAGM_MM} mm at the diaphragm. The mean rise of the whole chest is seldom over 3.5 mm. "
                "A marker's or a belt's amplitude needs a smaller --diaphragm-per-surface."
            )
        surface = f"{settings.surface_mm:g} mm at the body surface, {given}"
        if takes_surface(model) and settings.diaphragm_per_surface is None:
            return cls(None, f"predicted from {surface}")
        own = given != FROM_ROUTE and settings.diaphragm_per_surface is not None
        return cls(round(settings.surface_mm * ratio, 2), f"{surface}, times {ratio:.3g}, {whose}", own)

    def spread(self, cycle: Cycle) -> float:
        """The deviation of the logarithm of the true amplitude."""
        if self.own:
            return daily_spread(cycle)
        return math.hypot(load_population().amplitude_spread, cycle.facts.get("amplitude_cv", 0.0))


def daily_spread(cycle: Cycle) -> float:
    """The same, of one day's about the patient's own. However steady a trace, other days will differ."""
    return max(float(cycle.facts.get("amplitude_cv", USUAL_SPREAD)), USUAL_SPREAD / 2)


def _calibration(settings: Settings, model: Model) -> tuple[float, str]:
    if settings.diaphragm_per_surface is not None:
        return settings.diaphragm_per_surface, "the calibration given"
    if isinstance(model, Generator) and model.diaphragm_per_surface:
        return float(model.diaphragm_per_surface), "the ratio in the model's training set"
    shipped = load_model(model_bytes("network"))
    assert isinstance(shipped, Generator)
    return float(shipped.diaphragm_per_surface), "the ratio in the shipped network's training set"
