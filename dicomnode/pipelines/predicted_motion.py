"""A CT's breathing as a model predicts it, with all that is unsure of that."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from dicomnode.dicom.encoding import parse
from dicomnode.dicom.series import Series
from dicomnode.dicom.values import text
from dicomnode.geometry.grid import Grid
from dicomnode.geometry.structure import Structure
from dicomnode.geometry.volume import Volume
from dicomnode.motion.anatomy import Thorax
from dicomnode.motion.breathing import Breathing
from dicomnode.motion.cycle import Cycle, State
from dicomnode.motion.network import Generator
from dicomnode.motion.orbit import Orbit
from dicomnode.motion.population import excursion_mm
from dicomnode.motion.prediction import Model, predict
from dicomnode.motion.samples import Errors, Motions
from dicomnode.pipelines.amplitude import Amplitude
from dicomnode.pipelines.models import load_model, load_population, model_bytes, model_name
from dicomnode.pipelines.settings import Settings

STATES = {"exhale": State(0.0, 0.0), "mid": State(0.5, 0.5), "inhale": State(1.0, 1.0)}
END_MM = 5.0  # by which a solid can reach beyond its contours
STATE_ASSUMED = "assumed: a free-breathing CT has no known state"


@dataclass(frozen=True, eq=False)
class Predicted:
    series: Series
    breathing: Breathing
    cycle: Cycle
    model: Model
    name: str  # of the model
    digest: str  # of its weights
    diaphragm_mm: float
    amplitude: Amplitude
    state_source: str
    seed: int

    @classmethod
    def of(
        cls, series: Series, ct: Volume, thorax: Thorax, settings: Settings, cycle: Cycle | None, amplitude_is: str
    ) -> Predicted:
        """`cycle` is a trace's. `amplitude_is` says where the settings' amplitude came from."""
        weights, cycle = model_bytes(settings.model), cycle or Cycle.sinusoid()
        model = load_model(weights)
        amplitude = Amplitude.of(settings, model, amplitude_is)
        state, source = _input_state(series, settings, cycle)
        motion, diaphragm_mm = (
            predict(model, ct, thorax, amplitude.diaphragm_mm, settings.surface_mm),
            amplitude.diaphragm_mm,
        )
        if diaphragm_mm is None:
            diaphragm_mm = round(excursion_mm(motion.whole[2][thorax.lungs]), 1)
        about = model, model_name(settings.model, weights), hashlib.sha256(weights).hexdigest()
        breathing = Breathing(ct, thorax, motion, state)
        return cls(series, breathing, cycle, *about, diaphragm_mm, amplitude, source, settings.seed)

    def with_excursion(self, diaphragm_mm: float) -> Breathing:
        ct, thorax = self.breathing.ct, self.breathing.thorax
        return replace(self.breathing, motion=predict(self.model, ct, thorax, diaphragm_mm))

    @property
    def state_known(self) -> bool:
        return self.state_source != STATE_ASSUMED

    @cached_property
    def motions(self) -> Motions:
        return self._motions(None)

    def motions_of(self, targets: Sequence[Structure]) -> Motions:
        """The same, but they hold only around these."""
        vertices = np.concatenate([target.vertices() for target in targets])
        return self._motions(self.breathing.motion.nodes_around(vertices.min(0) - END_MM, vertices.max(0) + END_MM))

    def _motions(self, nodes: Grid | None) -> Motions:
        breathing, thorax = self.breathing, self.breathing.thorax
        orbit = Orbit.predicted(breathing, self.cycle, self.diaphragm_mm, nodes)
        lung_points, generator = thorax.grid.centres_of(thorax.lungs), torch.Generator().manual_seed(self.seed)
        errors = Errors.between_patients(load_population(), lung_points, self.diaphragm_mm, generator)
        errors = replace(
            errors, mobility=(torch.as_tensor(breathing.motion.mobility, device=breathing.ct.device), thorax.grid)
        )
        orbit = orbit.centred() if self.series.is_projection and len(self.series.averaged) == 100 else orbit
        return Motions.around(orbit, errors, self.amplitude.spread(self.cycle), self.state_known, self.seed)

    @property
    def facts(self) -> dict[str, Any]:
        return {
            "synthetic": True,
            "diaphragm_mm": self.diaphragm_mm,
            "diaphragm_source": self.amplitude.source,
            "amplitude_spread": round(self.amplitude.spread(self.cycle), 3),
            "model": self.name,
            "trace": self.cycle.facts or None,
            "input_state": round(self.breathing.ct_state.diaphragm, 3),
            "input_state_source": self.state_source,
        }

    @property
    def derivation(self) -> str:
        return (
            f"Synthetic: a prediction, not a measurement. Research use only. Motion model: {self.name}; diaphragm "
            f"excursion {self.diaphragm_mm:g} mm ({self.amplitude.source}); input state "
            f"{self.breathing.ct_state.diaphragm:.2f} of a breath ({self.state_source}); "
            f"{'traced' if self.cycle.facts else 'sinusoidal'} cycle."
        )

    def doubts(self) -> Iterator[str]:
        model, breathing = self.model, self.breathing
        yield from self.cycle.notes
        if isinstance(model, Generator) and not model.validated:
            yield "This model did not beat its baselines on held-out patients, or had none. Read its card before use."
        if isinstance(model, Generator) and self.diaphragm_mm > model.deepest_mm:
            yield f"The model was trained on breaths of up to {float(model.deepest_mm):.0f} mm; this one is scaled up."
        if (position := text(parse(self.series.first.path, pixels=False), "PatientPosition"))[2:] not in ("", "S"):
            yield f"The patient does not lie on the back ({position}). The motion takes no account of posture."
        points = breathing.ct.values.new_tensor(breathing.thorax.grid.centres_of(breathing.thorax.lungs)[::20])
        if (
            gone := float((~breathing.ct.grid.contains(breathing.moved(STATES["inhale"], points))).float().mean())
        ) > 0.005:
            yield f"At end-inhale, {gone:.0%} of the lung has moved out of the CT. Send a CT that reaches further down."


def _input_state(ct: Series, settings: Settings, cycle: Cycle) -> tuple[State, str]:
    if ct.is_projection:
        mean = np.mean([cycle.state_at(percent) for percent in ct.averaged], axis=0).round(9)
        return State(*mean.tolist()), "an average shows its phases' mean"
    if settings.input_state is not None:
        return STATES[settings.input_state], "given"
    if (gating := ct.gating) and not ct.is_breath_hold:
        timing = Cycle.sinusoid() if gating.limb else cycle  # a share of the amplitude holds whatever the timing
        return timing.state_at(gating.phase_percent), "from the series description"
    return STATES["mid"], STATE_ASSUMED
