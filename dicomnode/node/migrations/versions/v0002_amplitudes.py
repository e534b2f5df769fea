"""Stored format 2: a patient's breathing amplitude."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "amplitudes",
        sa.Column("patient_id", sa.String, primary_key=True),
        sa.Column("diaphragm_mm", sa.Double),
        sa.Column("surface_mm", sa.Double),
        sa.Column("revision", sa.Integer, nullable=False),
    )
