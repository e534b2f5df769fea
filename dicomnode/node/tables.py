"""What the node knows, as tables. Every change to them needs a migration in migrations/versions."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from sqlalchemy import JSON, Dialect, Double, ForeignKey, String, TypeDecorator, UniqueConstraint, false, update
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from dicomnode.dicom.header import Header

UNFINISHED = ("queued", "running")  # of a job
UNSENT, STORED = ("pending", "refused", "declined"), ("sent", "warned")  # of a delivery
UNAPPROVED = "It is sent once someone has read its report and approved it."  # a job's reason


class Text(TypeDecorator[str]):
    """A DICOM value can hold a NUL, and PostgreSQL's text cannot."""

    impl, cache_ok = String, True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value.replace("\0", "\u2400") if value and dialect.name == "postgresql" else value


class Base(DeclarativeBase):
    type_annotation_map: ClassVar = {dict[str, Any]: JSON, list[Any]: JSON, float: Double, str: Text}


class Patient(Base):
    """The unit of quiet and of review. Objects without a patient ID share a row, and link by UID alone."""

    __tablename__ = "patients"
    id: Mapped[str] = mapped_column(primary_key=True)
    last_arrival: Mapped[float]  # all times are seconds since the epoch
    changes: Mapped[int]
    reviewed: Mapped[int]  # `changes` as it stood at the last review
    review_at: Mapped[float | None] = mapped_column(index=True)  # at the earliest; None if there is no need


class Instance(Base):
    __tablename__ = "instances"
    __table_args__ = (UniqueConstraint("uid", "digest"),)
    id: Mapped[int] = mapped_column(primary_key=True)
    patient_id: Mapped[str] = mapped_column(ForeignKey("patients.id"), index=True)
    uid: Mapped[str]
    digest: Mapped[str]
    series: Mapped[str]
    header: Mapped[dict[str, Any]]  # its path is relative to the data folder
    received_at: Mapped[float]
    resent_at: Mapped[float | None]  # kept only where the UID has several versions
    excluded: Mapped[bool] = mapped_column(default=False)
    # [time, calling AE title, called AE title] of its latest arrival at each title, once it has been resent
    exports: Mapped[list[Any] | None]

    @property
    def arrivals(self) -> list[Any]:
        return self.exports or [[self.received_at, self.header["calling_ae"], self.header["called_ae"]]]

    def header_in(self, folder: Path) -> Header:
        return replace(Header(**self.header), path=str(folder / self.header["path"]))


class Transfer(Base):
    """A series that got a new slice in an association which has not been released: it is open, or broke off."""

    __tablename__ = "transfers"
    series: Mapped[str] = mapped_column(primary_key=True)
    patient_id: Mapped[str] = mapped_column(ForeignKey("patients.id"), primary_key=True)
    association: Mapped[str] = mapped_column(primary_key=True)


class Case(Base):
    __tablename__ = "cases"
    id: Mapped[str] = mapped_column(primary_key=True)
    patient_id: Mapped[str] = mapped_column(ForeignKey("patients.id"), index=True)
    pipeline: Mapped[str]
    subject: Mapped[str]
    state: Mapped[str]  # waiting, held, skipped, or ready: then its job says the rest
    reason: Mapped[str]
    waiver: Mapped[str]  # what `release` would accept, whether the review or the job holds it
    overrides: Mapped[dict[str, Any]]  # settings that a person gave
    delivered_as_of: Mapped[float | None]  # when they gave `delivered`
    job_id: Mapped[str | None] = mapped_column(index=True)
    result_id: Mapped[str | None]  # the last of its jobs whose result stood
    alert: Mapped[dict[str, Any] | None]  # as that result's summary has it


class Amplitude(Base):
    """How deeply a patient breathes, by one of the two measures. It may be set before anything of theirs arrives."""

    __tablename__ = "amplitudes"
    patient_id: Mapped[str] = mapped_column(primary_key=True)
    diaphragm_mm: Mapped[float | None]
    surface_mm: Mapped[float | None]
    revision: Mapped[int]  # counts the changes, so that the last 4DCT sent is the valid one even if a value returns


class Trace(Base):
    """The mean cycle of a patient's breathing trace. A change counts in their amplitude's revision."""

    __tablename__ = "traces"
    patient_id: Mapped[str] = mapped_column(primary_key=True)
    cycle: Mapped[dict[str, Any]]


class Job(Base):
    """One computation. Its id follows from its inputs and settings, and names its result folder."""

    __tablename__ = "jobs"
    id: Mapped[str] = mapped_column(primary_key=True)
    case_id: Mapped[str] = mapped_column(index=True)
    patient_id: Mapped[str | None] = mapped_column(index=True)  # a job can outlive its case
    request: Mapped[dict[str, Any]]
    # queued, running; then computed and published, or held, skipped, failed or superseded
    state: Mapped[str] = mapped_column(index=True)
    reason: Mapped[str]
    round: Mapped[int]  # how often it has been queued
    approved: Mapped[bool] = mapped_column(server_default=false())

    @property
    def is_unapproved(self) -> bool:
        return self.state == "computed" and self.request.get("approve", False) and not self.approved

    def queue_again(self) -> None:
        self.state, self.reason, self.round = "queued", "", self.round + 1


class Delivery(Base):
    """One object for one destination, sent in the order of the ids unless it keeps failing."""

    __tablename__ = "deliveries"
    __table_args__ = (UniqueConstraint("uid", "destination"),)
    id: Mapped[int] = mapped_column(primary_key=True)
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), index=True)
    destination: Mapped[str]
    uid: Mapped[str]
    path: Mapped[str]
    state: Mapped[str] = mapped_column(index=True)  # declined: a SEG or a report that it has no use for
    reason: Mapped[str]
    failures: Mapped[int] = mapped_column(default=0)  # of its kind of object in its job, over open associations


class Notice(Base):
    """A case's alert, until the webhook has taken it or a newer result stands."""

    __tablename__ = "notices"
    case_id: Mapped[str] = mapped_column(primary_key=True)
    job_id: Mapped[str]
    body: Mapped[dict[str, Any]]
    reason: Mapped[str]  # why the last try failed


class Fetch(Base):
    """What a patient's objects reference and the node lacks, to be asked of the sources."""

    __tablename__ = "fetches"
    UNASKED = "could not be asked for what is missing"  # in the outcome
    patient_id: Mapped[str] = mapped_column(ForeignKey("patients.id"), primary_key=True)
    wanted: Mapped[list[Any]]  # UIDs, as of the last review
    tries: Mapped[int]
    due_at: Mapped[float | None] = mapped_column(index=True)  # None once it is given up
    outcome: Mapped[str]


class Commitment(Base):
    """A request for Storage Commitment, until its peer has been called back."""

    __tablename__ = "commitments"
    transaction: Mapped[str] = mapped_column(primary_key=True)
    ae_title: Mapped[str] = mapped_column(primary_key=True)
    address: Mapped[str]
    called: Mapped[str]
    objects: Mapped[list[Any]]  # [SOP class, instance UID]
    asked_at: Mapped[float]


class Process(Base):
    """The node or a worker, for as long as it shows signs of life."""

    __tablename__ = "processes"
    name: Mapped[str] = mapped_column(primary_key=True)
    run: Mapped[str]  # differs with each start
    version: Mapped[str]
    device: Mapped[str]  # empty if it computes nothing
    seen_at: Mapped[float]  # by the database's clock


class Event(Base):
    """The audit trail. Rows are only ever added."""

    __tablename__ = "events"
    id: Mapped[int] = mapped_column(primary_key=True)
    at: Mapped[float] = mapped_column(index=True)
    action: Mapped[str]
    party: Mapped[str]
    patient_id: Mapped[str | None] = mapped_column(index=True)
    details: Mapped[dict[str, Any]]


class Discard(Base):
    """A file or folder whose rows retention has deleted. It is listed here until it is gone too."""

    __tablename__ = "discards"
    path: Mapped[str] = mapped_column(primary_key=True)
    uid: Mapped[str]  # of the object or the job


class Folder(Base):
    """With PostgreSQL: the mark of the one data folder that these tables describe."""

    __tablename__ = "folders"
    mark: Mapped[str] = mapped_column(primary_key=True)


def ask_for_review(session: Session, patient_id: str, at: float) -> None:
    changed = {"changes": Patient.changes + 1, "review_at": at}
    session.execute(update(Patient).where(Patient.id == patient_id).values(changed))


def lock_patient(session: Session, patient_id: str | None) -> None:
    """Until the transaction ends, no review of theirs is recorded."""
    session.execute(update(Patient).filter_by(id=patient_id).values(changes=Patient.changes))
