"""Whether and how a course's patient breathes, from a measured 4DCT or else from the motion model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from dicomnode.dicom.writing import fingerprint
from dicomnode.dose.daily_breathing import DailyBreathing
from dicomnode.errors import NotApplicable
from dicomnode.motion.cycle import Cycle
from dicomnode.motion.samples import USUAL_SPREAD
from dicomnode.pipelines.amplitude import daily_spread
from dicomnode.pipelines.cases import AccumulationCase
from dicomnode.pipelines.fraction_store import FractionStore
from dicomnode.pipelines.measured_motion import Measured
from dicomnode.pipelines.predicted_motion import Predicted
from dicomnode.pipelines.result import digests
from dicomnode.pipelines.settings import Settings
from dicomnode.pipelines.treatment import Treatment
from dicomnode.registration.images import Reference


@dataclass(frozen=True, eq=False)
class CourseBreathing:
    daily: DailyBreathing | None
    facts: dict[str, Any]
    notes: list[str]  # the first says what was assumed, and goes into the DICOM objects too
    key: str = ""  # names all that changes the dose

    @classmethod
    def of(
        cls,
        case: AccumulationCase,
        reference: Reference,
        settings: Settings,
        cycle: Cycle | None,
        amplitude_is: str,
        store: FractionStore | None,
        progress: Callable[[float], None],
    ) -> CourseBreathing:
        course = case.course
        treatment = Treatment.of(course.ct, course.dose.plan, settings, [image.series for image in course.images])
        facts: dict[str, Any] = {"included": False, "treatment": treatment.technique, "treatment_source": treatment.source}

        def left_out(why: str) -> CourseBreathing:
            return cls(None, facts, [f"Breathing is not included. {why}"], why)

        if not treatment.moves:
            return left_out(treatment.words)
        if not course.static_cloud_holds:
            return left_out("Moving tissue through a fixed dose holds only for physical photon dose.")
        if case.scan:
            found: Measured | Predicted = Measured.of(case.scan, course.ct, reference, settings.seed, store, progress)
            spread, parts = USUAL_SPREAD, digests(case.scan.images)
            source = "as measured in the 4DCT, whatever amplitude or trace was given"
        else:
            try:
                found = Predicted.of(course.ct, reference.image, settings, cycle, amplitude_is)
            except NotApplicable:
                return left_out("The planning CT does not show both lungs whole, and has no measured 4DCT.")
            spread, parts = daily_spread(found.cycle), [found.digest, found.derivation, *map(str, found.cycle.curve)]
            source = (
                f"as predicted by the model {found.name} and not measured, with a diaphragm excursion of "
                f"{found.diaphragm_mm:g} mm ({found.amplitude.source})"
            )
        motions, generator = treatment.during(found.motions).first(settings.samples), torch.Generator()
        daily = DailyBreathing.of(motions, spread, case.schedule.planned, generator.manual_seed(settings.seed + 1))
        notes = [
            f"Breathing is included, {source}. {treatment.words}",
            "The CBCTs are taken as blurred over the cycle: they give each day's mid-position, and only the swing "
            "about it is added. There is no interplay between the motion and the delivery.",
            *found.doubts(),
        ]
        facts |= {"included": True, **found.facts, "daily_spread": spread}
        return cls(daily, facts, notes, fingerprint(facts, parts))
