"""Stored format 4: the audit trail, workers, fetches, commitments, retention, and exports to a second AE title."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("instances", sa.Column("exports", sa.JSON))
    op.add_column("jobs", sa.Column("patient_id", sa.String, index=True))
    op.create_index("ix_jobs_case_id", "jobs", ["case_id"])
    _carry_over()
    op.create_table(
        "fetches",
        sa.Column("patient_id", sa.String, sa.ForeignKey("patients.id"), primary_key=True),
        sa.Column("wanted", sa.JSON, nullable=False),
        sa.Column("tries", sa.Integer, nullable=False),
        sa.Column("due_at", sa.Double, index=True),
        *_texts("outcome"),
    )
    op.create_table(
        "commitments",
        sa.Column("transaction", sa.String, primary_key=True),
        sa.Column("ae_title", sa.String, primary_key=True),
        *_texts("address", "called"),
        sa.Column("objects", sa.JSON, nullable=False),
        sa.Column("asked_at", sa.Double, nullable=False),
    )
    op.create_table(
        "processes",
        sa.Column("name", sa.String, primary_key=True),
        *_texts("run", "version", "device"),
        sa.Column("seen_at", sa.Double, nullable=False),
    )
    op.create_table(
        "events",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("at", sa.Double, nullable=False, index=True),
        *_texts("action", "party"),
        sa.Column("patient_id", sa.String, index=True),
        sa.Column("details", sa.JSON, nullable=False),
    )
    op.create_table("discards", sa.Column("path", sa.String, primary_key=True), *_texts("uid"))
    op.create_table("folders", sa.Column("mark", sa.String, primary_key=True))


def _carry_over() -> None:
    jobs = sa.table(
        "jobs", *map(sa.column, ("id", "case_id", "patient_id", "state", "reason")), sa.column("request", sa.JSON)
    )
    instances = sa.table("instances", sa.column("id"), sa.column("patient_id"))
    deliveries = sa.table("deliveries", sa.column("job_id"), sa.column("state"))
    first_input = instances.c.id == jobs.c.request["instances", 0].as_integer()
    op.execute(jobs.update().values(patient_id=sa.select(instances.c.patient_id).where(first_input).scalar_subquery()))
    kept = "The result is kept until a destination is set."
    op.execute(jobs.update().where(jobs.c.state == "computed").values(reason=kept))

    # What is unsent of a superseded result is dropped. The newest is published again, for what it shares with that.
    cases = sa.table("cases", sa.column("job_id"))
    current = sa.select(cases.c.job_id).where(cases.c.job_id.is_not(None))
    outdated = sa.and_(deliveries.c.state != "sent", deliveries.c.job_id.not_in(current))
    their_cases = sa.select(jobs.c.case_id).where(jobs.c.id.in_(sa.select(deliveries.c.job_id).where(outdated)))
    newest = jobs.c.state == "published", jobs.c.id.in_(current), jobs.c.case_id.in_(their_cases.correlate(None))
    op.execute(jobs.update().where(*newest).values(state="computed"))
    op.execute(deliveries.delete().where(outdated))


def _texts(*names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.String, nullable=False) for name in names]
