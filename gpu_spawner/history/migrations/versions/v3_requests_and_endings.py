"""The rest of what a run asked for, how it came to be stopped, and an index of each user's runs."""

from alembic import op
from sqlalchemy import (
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    false,
    inspect,
)

revision = "3"
down_revision = "2"

_NAME = Text().with_variant(String(255), "mysql")
_RUNS = "gpu_spawner_runs"


def upgrade() -> None:
    connection = op.get_bind()
    stored = {column["name"] for column in inspect(connection).get_columns(_RUNS)}
    for column in (
        Column("resource", _NAME, nullable=False, server_default=""),
        Column("gpu_memory", Integer, nullable=False, server_default="0"),
        Column("whole_cards", Boolean, nullable=False, server_default=false()),
        Column("pods", Integer, nullable=False, server_default="1"),
        Column("priority", Integer, nullable=False, server_default="0"),
        Column("time_limit", Double),
        Column("spare", Boolean, nullable=False, server_default=false()),
        Column("first_submitted", Double),
        Column("warned", Double),
        Column("made_way_for", _NAME, nullable=False, server_default=""),
        Column("made_way_for_name", _NAME, nullable=False, server_default=""),
        Column("stopped_by", _NAME, nullable=False, server_default=""),
    ):
        if column.name not in stored:
            op.add_column(_RUNS, column)
    runs = Table(_RUNS, MetaData(), Column("user", _NAME), Column("submitted", Double))
    Index("gpu_spawner_runs_by_user", *runs.c).create(connection, checkfirst=True)
