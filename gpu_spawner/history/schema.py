"""The history's tables. Times are seconds since the epoch.

Every name has our prefix, so the tables can share a database with JupyterHub's own.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Computed,
    Connection,
    Double,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    false,
    inspect,
    literal,
    text,
)

VERSION_TABLE = "gpu_spawner_version"
REVISION = "3"  # of the latest migration
LONG_RUN = 86400  # seconds
IS_LONG = text(f"ended - started > {LONG_RUN}")
LONGEST_NAME = 255
_NAME = Text().with_variant(String(LONGEST_NAME), "mysql")  # which cannot index a TEXT
_MODEL_AND_GPUS = re.compile(r"([^|]+)=([1-9][0-9]{0,9})")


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
    OVER_BUDGET = "over-budget"
    IDLE = "idle"
    RECLAIMED = "reclaimed"
    RESERVED = "reserved"
    MAINTENANCE = "maintenance"
    EVICTED = "evicted"
    FAILED = "failed"
    REFUSED = "refused"
    GAVE_UP = "gave-up"
    UNKNOWN = "unknown"  # it went while nothing was watching


class Preemptor(StrEnum):
    """The kind of thing that a run made way for."""

    NOTEBOOK = RunKind.NOTEBOOK
    JOB = RunKind.JOB
    WRAPPER = RunKind.WRAPPER
    MODEL = RunKind.MODEL
    WORK = "work"  # of a kind that is not known
    RESERVATION = "reservation"
    MAINTENANCE = "maintenance"


class Actor(StrEnum):
    """Who stopped a run, other than its own user."""

    ADMIN = "admin"
    CULLER = "culler"  # JupyterHub's idle culler
    SERVICE = "service"  # any other service of the hub


@dataclass(frozen=True, slots=True)
class Run:
    """A row of `runs`: one request, and the time for which it held GPUs, if it did.

    Work that goes back to the queue has another row for each further wait and run. Only `user`
    and `name` have a user's name, unless a team or a reservation is called after one.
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
    model: str = ""  # that it was given, or several, which `model_shares` reads
    models: str = ""  # that would have done, separated by |; empty if any would
    cpu: int = 0  # millicores
    memory: int = 0  # bytes
    busy_seconds: float | None = None  # of the run, not multiplied by `gpus`; None if unmeasured
    resource: str = ""  # that it asked for its GPUs by, such as nvidia.com/gpu
    gpu_memory: int = 0  # the least MiB of each GPU
    whole_cards: bool = False  # whether a share or a slice of a card would not have done
    pods: int = 1  # that have GPUs
    priority: int = 0
    asked_time_limit: float | None = None  # seconds
    time_limit: float | None = None  # that it last had, once extended or cut
    spare: bool = False
    first_submitted: float | None = None  # of work that went back to its place in the line
    warned: float | None = None  # when its user was warned of the stop that ended it
    made_way_for: str = ""  # a Preemptor
    made_way_for_name: str = ""  # the team of that work, or the name of that reservation
    stopped_by: str = ""  # an Actor


def model_text(gpus: Mapping[str, int]) -> str:
    """Return a run's `model` from its GPUs by model: `T4`, or with the most first, `L4=2|T4=1`."""
    ordered = sorted(gpus, key=lambda model: (-gpus[model], model))
    return "|".join(f"{model}={gpus[model]}" if len(gpus) > 1 else model for model in ordered)


def model_gpus(model: str) -> dict[str, int]:
    """Return the counts in a run's `model`. One model alone has no count written, and gets 1."""
    parts = filter(None, map(_MODEL_AND_GPUS.fullmatch, model.split("|")))
    return {part[1]: int(part[2]) for part in parts} or {model: 1}


def model_shares(model: str) -> dict[str, float]:
    """Return each model in a run's `model`, with its share of the GPUs. The largest is first.

    So a report can group by the column, and then divide each group's sums.
    """
    gpus = model_gpus(model)
    return {name: count / sum(gpus.values()) for name, count in gpus.items()}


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
        *("team", "user", "model", "spare", "wait", "started", "ended"),
        *("gpu_seconds", "busy_gpu_seconds"),
    ),
    Index(
        "gpu_spawner_runs_unmet",
        *("team", "user", "models", "ending", "ended", "started"),
        sqlite_where=text("started IS NULL"),
        postgresql_where=text("started IS NULL"),
    ),
    Index("gpu_spawner_runs_long", "started", sqlite_where=IS_LONG, postgresql_where=IS_LONG),
    Index("gpu_spawner_runs_by_time", "ended", "submitted", "started", "gpus", "user", "spare"),
    Index("gpu_spawner_runs_by_last_seen", "last_seen"),
    Index("gpu_spawner_runs_by_user", "user", "submitted"),
)


def run_fields(connection: Connection) -> list[ColumnElement[Any]]:
    """Return what to select for a `Run`, with a default for each column that an older table lacks.

    Commands read a history without migrating it, so they select these in place of `runs`.
    """
    stored = {column["name"] for column in inspect(connection).get_columns(runs.name)}
    return [
        runs.c[one.name] if one.name in stored else literal(one.default).label(one.name)
        for one in fields(Run)
    ]


# A model has a row each time that its count changes, and that count holds until its next row.
capacity = Table(
    "gpu_spawner_capacity",
    metadata,
    Column("time", Double, primary_key=True),
    Column("model", _NAME, primary_key=True),
    Column("gpus", Integer, nullable=False),
)

# What an erased user submitted before `time` may still be in the cluster, and must stay nameless.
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
