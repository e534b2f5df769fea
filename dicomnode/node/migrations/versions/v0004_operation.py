"""Stored format 4: the audit trail, workers, fetches, commitments, retention, and exports to a second AE title."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("instances", sa.Column("exports", sa.JSON))
    op.add_column("jobs", sa.Column("patient_id", sa.String, index=True))
    op.create_index("ix_jobs_case_id", "jobs", ["case_id"])
    jobs = sa.table("jobs", sa.column("patient_id"), sa.column("request", sa.JSON))
    instances = sa.table("instances", sa.column("id"), sa.column("patient_id"))
    of_first_input = sa.select(instances.c.patient_id).where(
        instances.c.id == jobs.c.request["instances", 0].as_integer()
    )
    op.execute(jobs.update().values(patient_id=of_first_input.scalar_subquery()))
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


def _texts(*names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.String, nullable=False) for name in names]
