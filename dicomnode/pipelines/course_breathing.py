"""Whether and how a course's patient breathes, from a measured 4DCT or else from the motion model."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from dicomnode.dicom.rtdose import read_dose
from dicomnode.dicom.writing import fingerprint
from dicomnode.dose.daily_breathing import DailyBreathing
from dicomnode.errors import Refusal
from dicomnode.motion.anatomy import Thorax
from dicomnode.motion.cycle import Cycle
from dicomnode.motion.orbit import smeared
from dicomnode.motion.samples import USUAL_SPREAD
from dicomnode.pipelines.amplitude import daily_spread
from dicomnode.pipelines.cases import AccumulationCase
from dicomnode.pipelines.dose_notes import on_average
from dicomnode.pipelines.fraction_store import FractionStore
from dicomnode.pipelines.measured_motion import Measured, check_shows
from dicomnode.pipelines.models import model_bytes
from dicomnode.pipelines.predicted_motion import Predicted
from dicomnode.pipelines.result import digests
from dicomnode.pipelines.settings import AMPLITUDES, Settings
from dicomnode.pipelines.treatment import Treatment
from dicomnode.registration.images import Reference

BLURS = (1.0, 1.8)  # the depths, over the most likely one, by which the planning CT is blurred to match a CBCT
LEAST_BLUR_MM = 3.0
CLEAR_BLUR_MM = 10.0  # at the diaphragm: a CBCT that does not show so much is worth a note


def possible_keys(case: AccumulationCase, settings: Settings, cycle: Cycle | None = None) -> dict[str, str]:
    """What the most likely motion would be named by each source, without computing it."""
    treatment = _treatment(case, settings)
    given = settings.model_dump(include={*AMPLITUDES, "diaphragm_per_surface", "input_state"})
    model = hashlib.sha256(model_bytes(settings.model)).hexdigest(), given, cycle and [cycle.curve, cycle.lag_percent]
    sources = {"model": model, "4DCT": digests(case.scan.images if case.scan else ())}
    return {"none": ""} | {name: fingerprint(treatment.technique, treatment.stated, it) for name, it in sources.items()}


def _treatment(case: AccumulationCase, settings: Settings) -> Treatment:
    course, cbcts = case.course, [image.series for image in case.course.images]
    return Treatment.of(course.ct, course.dose.plan, settings, case.scan is not None, cbcts)


@dataclass(frozen=True, eq=False)
class CourseBreathing:
    key: str  # names the most likely motion
    facts: dict[str, Any]
    notes: list[str]  # the first says what was assumed, and goes into the DICOM objects too
    daily: DailyBreathing | None = None
    sharp: Reference | None = None  # the planning CT, if it is of one moment and moves enough to blur
    _blurred: dict[float, Reference] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        case: AccumulationCase,
        reference: Reference,
        settings: Settings,
        cycle: Cycle | None,
        amplitude_is: str,
        store: FractionStore | None,
        progress: Callable[[float], None] = lambda done: None,
    ) -> CourseBreathing:
        course, treatment = case.course, _treatment(case, settings)
        facts: dict[str, Any] = {
            "included": False,
            "treatment": treatment.technique,
            "treatment_source": treatment.source,
        }
        unused: list[str] = []

        def left_out(why: str) -> CourseBreathing:
            return cls("", facts, [f"Breathing is not included. {why}", *unused])

        if not treatment.moves:
            return left_out(treatment.words)
        if not course.static_cloud_holds:
            return left_out("Moving tissue through a fixed dose holds only for physical photon dose.")
        if course.ct.is_extreme:
            return left_out(f"{course.ct.name} is a MIP or a MinIP, so its structures hold their motion already.")
        found: Measured | Predicted | None = None
        if case.scan:
            try:
                check_shows(case.scan, read_dose(course.dose.parts))
                found = Measured.of(case.scan, course.ct, reference, settings.seed, store, progress)
            except Refusal as refusal:
                unused.append(f"The measured 4DCT went unused. {refusal}")
            spread, source = USUAL_SPREAD, "as measured in the 4DCT, which comes before any given amplitude or trace"
        if found is None:
            try:
                thorax = Thorax.of(reference.image)
            except Refusal:
                return left_out("The motion model needs a planning CT with both lungs whole, and the spine.")
            found = Predicted.of(course.ct, reference.image, thorax, settings, cycle, amplitude_is)
            spread = daily_spread(found.cycle)
            source = (
                f"as predicted by the model {found.name} and not measured, with a diaphragm excursion of "
                f"{found.diaphragm_mm:g} mm ({found.amplitude.source})"
            )
        motions, generator = treatment.during(found.motions).first(settings.samples), torch.Generator()
        daily = DailyBreathing.of(motions, spread, case.schedule.planned, generator.manual_seed(settings.seed + 1))
        notes = [
            f"Breathing is included, {source}. {treatment.words}",
            "The CBCTs are taken in the same way of breathing: they give each day's mid-position, and only the swing "
            "about it is added. There is no interplay between the motion and the delivery.",
            *[on_average(course.ct)] * course.ct.is_projection,
            *unused,
            *found.doubts(),
        ]
        swing_mm = float(motions.orbit.breath.vectors.abs().max()) * np.ptp(motions.orbit.states)
        sharp = reference if swing_mm > LEAST_BLUR_MM and not course.ct.is_projection else None
        key = possible_keys(case, settings, cycle)["4DCT" if isinstance(found, Measured) else "model"]
        return cls(key, facts | {"included": True, **found.facts, "daily_spread": spread}, notes, daily, sharp)

    @property
    def blur_key(self) -> str:
        """Names what a registration depends on."""
        return self.key if self.sharp else ""

    def blurred(self) -> Iterator[tuple[float, Reference]]:
        """Each is made when a registration first asks for it."""
        for depth in BLURS:
            if self.sharp and self.daily:
                if depth not in self._blurred:
                    image = smeared(self.sharp.image, self.daily.motions.orbit, depth)
                    self._blurred[depth] = replace(self.sharp, image=image)
                yield depth, self._blurred[depth]

    def on_cbcts(self, cbcts: Sequence[dict[str, Any]]) -> Iterator[str]:
        """Where their blur speaks against what was assumed."""
        blur = np.median([cbct.get("breathing_blur", 0) for cbct in cbcts])
        if blur == BLURS[-1]:
            yield "The CBCTs are more blurred than this breathing would make them. The patient may breathe more deeply."
        is_clear = self.facts["treatment"] == "free" and (self.facts.get("diaphragm_mm") or 0) >= CLEAR_BLUR_MM
        if self.sharp and is_clear and not blur:
            yield (
                "The CBCTs are sharper than this breathing would make them. Check the amplitude, and whether the "
                "patient is gated or holds their breath."
            )
