"""The first tables."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Computed, Double, Index, Integer, Text, text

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
        Column("ended", Double),
        Column("ending", Text, nullable=False),
        Column("estimated", Boolean, nullable=False),
        Column("model", Text, nullable=False),
        Column("models", Text, nullable=False),
        Column("cpu", BigInteger, nullable=False),
        Column("memory", BigInteger, nullable=False),
        Column("busy_seconds", Double),
        Column(
            "wait",
            BigInteger,
            Computed("CAST(round(started - submitted) AS BIGINT)", persisted=True),
        ),
        Column("gpu_seconds", Double, Computed("gpus * (ended - started)", persisted=True)),
        Column("busy_gpu_seconds", Double, Computed("gpus * busy_seconds", persisted=True)),
        Index(
            "gpu_spawner_runs_by_owner",
            *(
                "team",
                "user",
                "model",
                "wait",
                "started",
                "ended",
                "gpu_seconds",
                "busy_gpu_seconds",
            ),
        ),
        Index(
            "gpu_spawner_runs_unmet",
            *("team", "user", "models", "ending", "ended", "started"),
            sqlite_where=text("started IS NULL"),
            postgresql_where=text("started IS NULL"),
        ),
        Index(
            "gpu_spawner_runs_long",
            "started",
            sqlite_where=text("ended - started > 86400"),
            postgresql_where=text("ended - started > 86400"),
        ),
        Index("gpu_spawner_runs_by_time", "ended", "submitted", "started", "gpus", "user"),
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
