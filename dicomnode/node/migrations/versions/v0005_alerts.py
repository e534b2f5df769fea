"""Stored format 5: alerts and their notices, approvals, and a patient's breathing trace."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("approved", sa.Boolean, nullable=False, server_default=sa.false()))
    op.add_column("cases", sa.Column("result_id", sa.String))
    op.add_column("cases", sa.Column("alert", sa.JSON))
    op.execute(
        "UPDATE cases SET result_id = job_id "
        "WHERE job_id IN (SELECT id FROM jobs WHERE state IN ('computed', 'published'))"
    )
    op.create_table(
        "notices",
        sa.Column("case_id", sa.String, primary_key=True),
        sa.Column("job_id", sa.String, nullable=False),
        sa.Column("body", sa.JSON, nullable=False),
        sa.Column("reason", sa.String, nullable=False),
    )
    op.create_table(
        "traces",
        sa.Column("patient_id", sa.String, primary_key=True),
        sa.Column("cycle", sa.JSON, nullable=False),
    )
