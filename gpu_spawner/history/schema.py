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
    String,
    Table,
    Text,
    text,
)

VERSION_TABLE = "gpu_spawner_version"
REVISION = "2"  # of the latest migration
LONG_RUN = 86400  # seconds
IS_LONG = text(f"ended - started > {LONG_RUN}")
LONGEST_NAME = 255
_NAME = Text().with_variant(String(LONGEST_NAME), "mysql")  # which cannot index a TEXT


class RunKind(StrEnum):
    NOTEBOOK = "notebook"
    JOB = "job"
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


class Cause(StrEnum):
    """Why runs are missing. Only the first two are for good, and are stored."""

    LOST = "lost"  # the history had them, and no longer does
    DROPPED = "dropped"  # the hub restarted before it could save them
    UNSAVED = "unsaved"  # the hub is still to save them
    UNIMPORTED = "unimported"  # they are in a file that is still to be brought in


@dataclass(frozen=True, slots=True)
class Gap:
    """A row of `gaps`: a stretch of time, with both its ends, for which runs may be missing."""

    cause: str
    since: float
    until: float


def unchecked(user: str, namespace: str) -> str:
    """Mark a name that nothing vouches for. No hub user's has a slash, so none is charged."""
    return f"{namespace}/{user}"


metadata = MetaData()

runs = Table(
    "gpu_spawner_runs",
    metadata,
    Column("id", _NAME, primary_key=True),
    Column("kind", _NAME, nullable=False),
    Column("name", Text, nullable=False),
    Column("user", _NAME, nullable=False),
    Column("team", _NAME, nullable=False),
    Column("gpus", Integer, nullable=False),
    Column("submitted", Double, nullable=False),
    Column("last_seen", Double, nullable=False),
    Column("started", Double),
    Column("ended", Double),
    Column("ending", _NAME, nullable=False),
    Column("estimated", Boolean, nullable=False),
    Column("model", _NAME, nullable=False),
    Column("models", _NAME, nullable=False),
    Column("cpu", BigInteger, nullable=False),
    Column("memory", BigInteger, nullable=False),
    Column("busy_seconds", Double),
    # The database works these out as it writes, so that a report has only to add them up.
    Column(
        "wait", BigInteger, Computed("CAST(round(started - submitted) AS BIGINT)", persisted=True)
    ),
    Column("gpu_seconds", Double, Computed("gpus * (ended - started)", persisted=True)),
    Column("busy_gpu_seconds", Double, Computed("gpus * busy_seconds", persisted=True)),
    # Each index holds all that one kind of report reads, in the order that it reads it. The first
    # two are too wide for MySQL, which does without them.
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
    Index("gpu_spawner_runs_by_last_seen", "last_seen"),
)

# A model has a row each time that its count changes, and that count holds until its next row.
capacity = Table(
    "gpu_spawner_capacity",
    metadata,
    Column("time", Double, primary_key=True),
    Column("model", _NAME, primary_key=True),
    Column("gpus", Integer, nullable=False),
)

# What an erased user submitted before `time` may still be in the cluster, and must not come back.
erasures = Table(
    "gpu_spawner_erasures",
    metadata,
    Column("user_hash", _NAME, primary_key=True),
    Column("time", Double, nullable=False),
)

gaps = Table(
    "gpu_spawner_gaps",
    metadata,
    Column("cause", String(32), primary_key=True),
    Column("since", Double, primary_key=True),
    Column("until", Double, nullable=False),
)
