"""What the API takes and gives."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from dicomnode.dicom.motion_management import Technique
from dicomnode.geometry.sections import Plane
from dicomnode.pipelines.settings import InputState

Number = Annotated[float, Field(strict=True)]  # or true would pass for 1
Count = Annotated[int, Field(strict=True)]


class Given(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Credentials(Given):
    token: str


class Release(Given):
    """With no value and no UID, the risk that the case is held for is accepted."""

    waiver: str | None = Field(None, description="The case's, as it was read. No other risk is then accepted.")
    fractions: Count | None = None
    delivered: Count | None = None
    diaphragm_mm: Number | None = None
    input_state: InputState | None = None
    breathing: Technique | None = None
    exclude: list[str] = Field([], description="UIDs of objects or series to leave out, such as a fraction's CBCT.")
    include: list[str] = Field([], description="Undoes `exclude`.")
    clear: bool = Field(False, description="Take back the values given, and the risks accepted.")


class Amplitude(Given):
    """One of the two or, to clear it, neither."""

    diaphragm_mm: Number | None = None
    surface_mm: Number | None = None


class Approval(Given):
    result: str = Field(description="The `id` of the result that was looked at.")


class Target(Given):
    destination: str | None = Field(None, description="An AE title. By default, all.")


class Done(BaseModel):
    message: str


class Alert(BaseModel):
    raised: bool
    level: Literal["alert", "caution", "clear"]
    headline: str
    rule: str
    basis: Literal["protocol", "tolerance"]
    missed: int
    at_risk: int
    unjudged: int
    probability: float | None


class Latest(BaseModel):
    id: str
    current: bool = Field(description="False once the case has moved on from it.")
    alert: Alert | None = Field(description="Null for a 4DCT, and for a course that was not judged.")


class Progress(BaseModel):
    doing: str
    share: float


class Case(BaseModel):
    id: str = Field(description="Empty while a patient's first objects arrive.")
    patient_id: str
    patient: str = Field(description="Name and birth date.")
    last_arrival: str
    pipeline: str
    subject: str
    state: str
    reason: str = Field(description="With the remedy, where there is one.")
    waiver: str | None = Field(description="The risk that a release would accept.")
    progress: Progress | None
    latest_result: Latest | None


class Cases(BaseModel):
    total: int = Field(description="That match.")
    states: dict[str, int] = Field(description="Of all that match the search.")
    cases: list[Case]


class Scan(BaseModel):
    series: str
    name: str
    date: str | None
    slices: int
    excluded: bool
    placed_by: str
    registered: bool = Field(description="Whether the latest result has its deformation.")


class Breathing(BaseModel):
    diaphragm_mm: float | None
    surface_mm: float | None
    trace: dict[str, Any] | None


class CaseDetail(Case):
    planning_ct: str | None
    scans: list[Scan] = Field(description="A course's CBCTs, or a 4DCT's phases.")
    left_out: dict[str, str] = Field(description="The patient's other objects and series that are excluded, by UID.")
    breathing: Breathing = Field(description="As set for the patient.")
    given: dict[str, Any] = Field(description="Settings that were given to this case.")
    destinations: list[str]
    files: list[str] = Field(description="Of the latest result.")
    history: list[dict[str, Any]] = Field(description="The patient's latest audit events, but for single objects.")


class Destination(BaseModel):
    ae_title: str
    address: str
    kinds: list[str]
    pending: int
    refused: int
    problem: str | None
    last_stored: str | None = Field(description="Null if nothing was stored in the last week.")


class Health(BaseModel):
    status: Literal["ok", "degraded", "failing"]
    problems: list[str]
    free_gb: float | None
    destinations: list[Destination]


class Slice(BaseModel):
    plane: Plane
    index: int
    count: int
    position_mm: float
    step_mm: float
    columns: int
    rows: int
    sides: str = Field(description="The patient's side at the left, right, top and bottom, such as RLAP.")
    ct: str = Field(description="HU as little-endian int16, row by row from the top, in base64. -32768 is unknown.")
    scan: str | None = Field(description="The same.")
    outline: list[list[list[float]]] = Field(description="The ROI as planned: lines of [column, row] points.")
