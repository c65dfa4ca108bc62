"""The rest of what a run asked for, how it came to be stopped, and indexes to match."""

from alembic import op
from sqlalchemy import Boolean, Column, Double, Integer, String, Text, false, inspect

revision = "3"
down_revision = "2"

_NAME = Text().with_variant(String(255), "mysql")
_RUNS = "gpu_spawner_runs"
_INDEXES = {
    "gpu_spawner_runs_by_owner": [
        *("team", "user", "model", "spare", "wait", "started", "ended"),
        *("gpu_seconds", "busy_gpu_seconds"),
    ],
    "gpu_spawner_runs_by_time": ["ended", "submitted", "started", "gpus", "user", "spare"],
    "gpu_spawner_runs_by_user": ["user", "submitted"],
}


def upgrade() -> None:
    connection = op.get_bind()
    stored = {column["name"] for column in inspect(connection).get_columns(_RUNS)}
    for column in (
        Column("resource", _NAME, nullable=False, server_default=""),
        Column("gpu_memory", Integer, nullable=False, server_default="0"),
        Column("whole_cards", Boolean, nullable=False, server_default=false()),
        Column("pods", Integer, nullable=False, server_default="1"),
        Column("priority", Integer, nullable=False, server_default="0"),
        Column("asked_time_limit", Double),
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
    made = {
        index["name"]: index["column_names"] for index in inspect(connection).get_indexes(_RUNS)
    }
    for name, columns in _INDEXES.items():
        is_too_wide = connection.dialect.name == "mysql" and name.endswith("by_owner")
        if made.get(name) != columns and not is_too_wide:
            if name in made:
                op.drop_index(name, _RUNS)
            op.create_index(name, _RUNS, columns)
