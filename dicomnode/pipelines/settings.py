"""Every parameter of the pipelines. A command's options and a route's `settings` both end up here."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from dicomnode.choices import Loss, Sampler
from dicomnode.dicom.collection import Waivers
from dicomnode.dicom.motion_management import Technique
from dicomnode.dose.metrics import Metric
from dicomnode.errors import Refusal

Pipeline = Literal["synthesize", "accumulate"]
InputState = Literal["exhale", "mid", "inhale"]
Device = Literal["auto", "cpu", "cuda"]
Similarity = Literal["robust", "ssd"]
Extra = Literal["bounds", "eqd2", "bed", "clinical"]  # doses that a planning system must not be given unasked
Method = Literal["elastic", "tv"]
Amplitude = Literal["diaphragm", "surface"]
Progress = Callable[[str, float], None]  # what is being done, and the share of the work that is
AMPLITUDES = ("diaphragm_mm", "surface_mm")
MOST_DIAPHRAGM_MM = 40
FROM_ROUTE = "from the route"  # an amplitude's source that is no measurement of the patient
# They add to a course's result, and change none of its objects but the reports.
ADDITIONS = {"extras", "metrics", "prescription_gy", "tolerance_percent", "alert_percent"}
BREATHING = {*AMPLITUDES, "diaphragm_per_surface", "input_state", "model", "breathing", "assume_breathing"}
OF_DOSES = {"breathing", "assume_breathing", "metrics", "prescription_gy"}  # they change no phase of a 4DCT
DEFAULT_MODEL = "network"
PHASE_DESCRIPTION = "SYNTH 4D, {percent}%"


def no_progress(doing: str, share: float) -> None:
    """For callers that show nothing."""


def _description(template: str) -> str:
    """Planning systems group phases by this text, each in its own way. It must still say first what the scan is."""
    plain = r"[ !#-$&-\[\]-z|~]*"
    if len(template) > 64 or not re.fullmatch(rf"SYNTH{plain}\{{(percent|rounded)\}} ?%?{plain}", template):
        raise ValueError(
            "begin it with SYNTH, give {percent} or {rounded} once and no other percentage, and keep to 64 ASCII "
            "characters"
        )
    return template


def _metric_name(text: str) -> str:
    try:
        return Metric.parse(text).name
    except Refusal as refusal:
        raise ValueError(str(refusal).removesuffix(".")) from refusal


class Checked(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    device: Device = "auto"
    seed: int = Field(default=0, ge=0, lt=2**32)

    @classmethod
    def checked(cls, **values: Any) -> Self:
        try:
            return cls(**values)
        except ValidationError as error:
            raise Refusal(f"A setting is out of range. {explain(error)}") from error


class Training(Checked):
    amplitude: Amplitude = "diaphragm"
    loss: Loss = "field+joint-gan"
    epochs: int = Field(default=20, ge=1, le=10_000)
    start: str | None = None
    size: Literal[32, 64, 128] | None = None
    width: int | None = Field(default=None, ge=2, le=96)
    held_out: tuple[str, ...] = ()


class Settings(Checked):
    allow_incomplete: bool = False
    accepted: tuple[str, ...] = ()

    # synthesize and accumulate
    diaphragm_mm: float | None = Field(default=None, ge=0, le=MOST_DIAPHRAGM_MM)
    surface_mm: float | None = Field(default=None, ge=0)
    diaphragm_per_surface: float | None = Field(default=None, gt=0, le=50)
    input_state: InputState | None = None
    model: str = DEFAULT_MODEL
    breathing: Technique | None = None
    assume_breathing: Technique = "free"

    # synthesize
    phases: int = Field(default=10, ge=2, le=50)
    confidence: int = Field(default=95, ge=50, le=99)
    targets: tuple[str, ...] = ()
    phase_description: Annotated[str, AfterValidator(_description)] = PHASE_DESCRIPTION

    # accumulate and register
    fractions: int | None = Field(default=None, ge=1, le=200)
    delivered: int | None = Field(default=None, ge=1, le=200)
    spread_evenly: bool = False
    extras: tuple[Extra, ...] = ()
    alpha_beta: dict[str, Annotated[float, Field(ge=0.5, le=50)]] = {}
    metrics: Annotated[tuple[Annotated[str, AfterValidator(_metric_name)], ...], Field(max_length=50)] = ()
    prescription_gy: float | None = Field(default=None, gt=0, le=300)
    tolerance_percent: float = Field(default=5, ge=0.5, le=50)
    alert_percent: int = Field(default=50, ge=5, le=99)
    samples: int = Field(default=128, ge=8, le=1024)
    sampler: Sampler = "hmc"
    similarity: Similarity = "robust"
    mesh_mm: float | None = Field(default=None, ge=5, le=60)

    @model_validator(mode="after")
    def _one_amplitude(self) -> Self:
        if self.diaphragm_mm is not None and self.surface_mm is not None:
            raise ValueError("give the diaphragm's amplitude or the surface's, and not both")
        return self

    @property
    def waivers(self) -> Waivers:
        return Waivers(self.allow_incomplete, self.accepted)

    def of(self, pipeline: str) -> dict[str, Any]:
        """The values that can change that pipeline's result."""
        return self.model_dump(mode="json", include=_PARAMETERS[pipeline])


_REGISTRATION = {"samples", "sampler", "similarity", "mesh_mm", "seed"}
_PARAMETERS = {
    "synthesize": {*BREATHING, *OF_DOSES, "phases", "targets", "phase_description", "confidence", "seed"},
    "accumulate": {"fractions", "delivered", "spread_evenly", "alpha_beta", *ADDITIONS, *_REGISTRATION, *BREATHING},
    "register": _REGISTRATION,
    "evaluate": {"model", "diaphragm_mm"},
    "dvh": {"metrics", "prescription_gy"},
}


def explain(error: ValidationError) -> str:
    return " ".join(
        f"{'.'.join(map(str, fault['loc'])) or 'Configuration'}: {fault['msg'].removeprefix('Value error, ')}."
        for fault in error.errors()
    )
