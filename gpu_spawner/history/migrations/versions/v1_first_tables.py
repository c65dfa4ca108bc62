"""The first tables."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "gpu_spawner_runs",
        Column("id", Text, primary_key=True),
        Column("kind", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("user", Text, nullable=False),
        Column("team", Text, nullable=False),
        Column("gpus", Integer, nullable=False),
        Column("submitted", Double, nullable=False),
        Column("last_seen", Double, nullable=False),
        Column("started", Double),
        Column("ended", Double, index=True),
        Column("ending", Text, nullable=False),
        Column("estimated", Boolean, nullable=False),
        Column("model", Text, nullable=False),
        Column("models", Text, nullable=False),
        Column("cpu", BigInteger, nullable=False),
        Column("memory", BigInteger, nullable=False),
        Column("busy_seconds", Double),
    )
    op.create_table(
        "gpu_spawner_capacity",
        Column("time", Double, primary_key=True),
        Column("model", Text, primary_key=True),
        Column("gpus", Integer, nullable=False),
    )
    op.create_table(
        "gpu_spawner_erasures",
        Column("user_hash", Text, primary_key=True),
        Column("time", Double, nullable=False),
    )
