"""Stored format 1."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "patients",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("last_arrival", sa.Double, nullable=False),
        sa.Column("changes", sa.Integer, nullable=False),
        sa.Column("reviewed", sa.Integer, nullable=False),
        sa.Column("review_at", sa.Double, index=True),
    )
    op.create_table(
        "instances",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("patient_id", sa.String, sa.ForeignKey("patients.id"), nullable=False, index=True),
        *_texts("uid", "digest", "series"),
        sa.Column("header", sa.JSON, nullable=False),
        sa.Column("received_at", sa.Double, nullable=False),
        sa.Column("resent_at", sa.Double),
        sa.Column("excluded", sa.Boolean, nullable=False),
        sa.UniqueConstraint("uid", "digest"),
    )
    op.create_table(
        "transfers",
        sa.Column("series", sa.String, primary_key=True),
        sa.Column("patient_id", sa.String, sa.ForeignKey("patients.id"), primary_key=True),
        sa.Column("association", sa.String, primary_key=True),
    )
    op.create_table(
        "cases",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("patient_id", sa.String, sa.ForeignKey("patients.id"), nullable=False, index=True),
        *_texts("pipeline", "subject", "state", "reason", "waiver"),
        sa.Column("overrides", sa.JSON, nullable=False),
        sa.Column("delivered_as_of", sa.Double),
        sa.Column("job_id", sa.String, index=True),
    )
    op.create_table(
        "jobs",
        sa.Column("id", sa.String, primary_key=True),
        *_texts("case_id", "reason"),
        sa.Column("request", sa.JSON, nullable=False),
        sa.Column("state", sa.String, nullable=False, index=True),
        sa.Column("round", sa.Integer, nullable=False),
    )
    op.create_table(
        "deliveries",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("job_id", sa.String, sa.ForeignKey("jobs.id"), nullable=False, index=True),
        *_texts("destination", "uid", "path", "reason"),
        sa.Column("state", sa.String, nullable=False, index=True),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.UniqueConstraint("uid", "destination"),
    )


def _texts(*names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.String, nullable=False) for name in names]
