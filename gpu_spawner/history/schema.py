"""The history's tables. Times are seconds since the epoch.

Every name has our prefix, so the tables can share a database with JupyterHub's own.
"""

from dataclasses import dataclass
from enum import StrEnum

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Computed,
    Double,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    text,
)

VERSION_TABLE = "gpu_spawner_version"
REVISION = "1"  # of the latest migration
LONG_RUN = 86400  # seconds
IS_LONG = text(f"ended - started > {LONG_RUN}")


class RunKind(StrEnum):
    NOTEBOOK = "notebook"
    WRAPPER = "wrapper"
    MODEL = "model"


class End(StrEnum):
    """Why a run ended, or why a request never ran."""

    FINISHED = "finished"
    STOPPED = "stopped"
    TIME_LIMIT = "time-limit"
    IDLE = "idle"
    RECLAIMED = "reclaimed"
    RESERVED = "reserved"
    MAINTENANCE = "maintenance"
    EVICTED = "evicted"
    FAILED = "failed"
    REFUSED = "refused"
    GAVE_UP = "gave-up"
    UNKNOWN = "unknown"  # it went while nothing was watching


@dataclass(frozen=True, slots=True)
class Run:
    """A row of `runs`: one request, and the time for which it held GPUs, if it did.

    Work that goes back to the queue has another row for each further wait and run.
    """

    id: str
    kind: str  # a RunKind
    name: str
    user: str
    team: str
    gpus: int
    submitted: float
    last_seen: float  # the latest that it is known to have been waiting or running
    started: float | None = None  # None while it waits, and for good if it never ran
    ended: float | None = None  # None while it waits or runs
    ending: str = ""  # an End, once it has ended
    estimated: bool = False  # whether `ended` is only the best known time
    model: str = ""  # that it was given
    models: str = ""  # that it asked for, separated by |
    cpu: int = 0  # millicores
    memory: int = 0  # bytes
    busy_seconds: float | None = None  # of the run, not multiplied by `gpus`; None if unmeasured


def unchecked(user: str, namespace: str) -> str:
    """A name that nothing vouches for. No hub user's has a slash, so none is charged for it."""
    return f"{namespace}/{user}"


metadata = MetaData()

runs = Table(
    "gpu_spawner_runs",
    metadata,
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
    # The database works these out as it writes, so that a report has only to add them up.
    Column(
        "wait", BigInteger, Computed("CAST(round(started - submitted) AS BIGINT)", persisted=True)
    ),
    Column("gpu_seconds", Double, Computed("gpus * (ended - started)", persisted=True)),
    Column("busy_gpu_seconds", Double, Computed("gpus * busy_seconds", persisted=True)),
    # Each index holds all that one kind of report reads, in the order that it reads it.
    Index(
        "gpu_spawner_runs_by_owner",
        *("team", "user", "model", "wait", "started", "ended", "gpu_seconds", "busy_gpu_seconds"),
    ),
    Index(
        "gpu_spawner_runs_unmet",
        *("team", "user", "models", "ending", "ended", "started"),
        sqlite_where=text("started IS NULL"),
        postgresql_where=text("started IS NULL"),
    ),
    Index("gpu_spawner_runs_long", "started", sqlite_where=IS_LONG, postgresql_where=IS_LONG),
    Index("gpu_spawner_runs_by_time", "ended", "submitted", "started", "gpus", "user"),
)

# A model has a row each time that its count changes, and that count holds until its next row.
capacity = Table(
    "gpu_spawner_capacity",
    metadata,
    Column("time", Double, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("gpus", Integer, nullable=False),
)

# What an erased user submitted before `time` may still be in the cluster, and must not come back.
erasures = Table(
    "gpu_spawner_erasures",
    metadata,
    Column("user_hash", Text, primary_key=True),
    Column("time", Double, nullable=False),
)
