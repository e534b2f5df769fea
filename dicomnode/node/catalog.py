"""What the node knows, as tables. Every change to them needs a migration in migrations/versions."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import alembic.command
import alembic.config
from alembic.util import CommandError
from sqlalchemy import JSON, URL, Double, Engine, ForeignKey, UniqueConstraint, create_engine, event, update
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker

from dicomnode.dicom.header import Header
from dicomnode.errors import Refusal


class Base(DeclarativeBase):
    type_annotation_map: ClassVar = {dict[str, Any]: JSON, float: Double}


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


class Amplitude(Base):
    """How deeply a patient breathes, by one of the two measures. It may be set before anything of theirs arrives."""

    __tablename__ = "amplitudes"
    patient_id: Mapped[str] = mapped_column(primary_key=True)
    diaphragm_mm: Mapped[float | None]
    surface_mm: Mapped[float | None]
    revision: Mapped[int]  # counts the changes, so that the last 4DCT sent is the valid one even if a value returns


class Job(Base):
    """One computation. Its id follows from its inputs and settings, and names its result folder."""

    __tablename__ = "jobs"
    id: Mapped[str] = mapped_column(primary_key=True)
    case_id: Mapped[str]
    request: Mapped[dict[str, Any]]
    # queued, running; then computed and published, or held, skipped, failed or superseded
    state: Mapped[str] = mapped_column(index=True)
    reason: Mapped[str]
    round: Mapped[int]  # how often it has been queued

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
    state: Mapped[str] = mapped_column(index=True)  # pending, sent, refused, or declined: a SEG that it has no use for
    reason: Mapped[str]
    failures: Mapped[int] = mapped_column(default=0)  # of its kind of object in its job, over open associations


def ask_for_review(session: Session, patient_id: str, at: float) -> None:
    changed = {"changes": Patient.changes + 1, "review_at": at}
    session.execute(update(Patient).where(Patient.id == patient_id).values(changed))


class Catalog:
    """The data folder, and the database in it."""

    def __init__(self, folder: Path, create: bool = False) -> None:
        self.folder, file = folder, folder / "catalog.sqlite"
        if not create and not file.exists():
            raise Refusal(f"No node has used {folder}. Give the --data-dir or --config that `serve` was given.")
        self.engine = create_engine(
            URL.create("sqlite", database=str(file)), connect_args={"timeout": 60}, hide_parameters=True
        )
        event.listen(self.engine, "connect", _make_durable)
        self.transaction = sessionmaker(self.engine, expire_on_commit=False).begin
        if create:
            migrate(self.engine)

    def result_of(self, job_id: str) -> Path:
        return self.folder / "results" / job_id


def migrate(engine: Engine) -> None:
    config = alembic.config.Config()
    config.set_main_option("script_location", "dicomnode.node:migrations")
    with engine.begin() as connection:
        connection.exec_driver_sql("BEGIN IMMEDIATE")  # sqlite3 opens no transaction for DDL by itself
        config.attributes["connection"] = connection
        try:
            alembic.command.upgrade(config, "head")
        except CommandError as error:
            raise Refusal(f"The data folder was written by a newer dicomnode ({error}). Upgrade.") from error


def _make_durable(connection: Any, _: object) -> None:
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")
