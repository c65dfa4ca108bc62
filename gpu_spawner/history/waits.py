"""How long requests have waited lately, for a user whose own start cannot be estimated.

That user is known to have to wait, so only requests that had to wait are like theirs. A request
that gave up, or still waits, shows that its wait was at least so long. Leaving those out, or
counting them as starts, would make waits look short, so the figures are Kaplan-Meier estimates.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from gpu_spawner.core.messages.phrases import duration, rough_duration
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats.kind import Meta
from gpu_spawner.history.answers import PROMPT
from gpu_spawner.history.demands import Demands, least_memory
from gpu_spawner.history.report import STILL_WATCHED
from gpu_spawner.history.schema import End, RunKind, runs
from gpu_spawner.history.stops import team_of

LATELY = 14 * 86400
# How many waits must be over before they say anything, and before they say what a long one is.
ENOUGH, ENOUGH_FOR_LONG = 5, 10
_MOST = 50_000  # of the latest, which bounds the memory that a refresh takes


class Likeness(NamedTuple):
    """What requests must share to be alike, in the terms of a `Run`."""

    gpus: int
    models: str = ""
    gpu_memory: int = 0
    team: str | None = None  # None for all teams together


class Likenesses:
    """Reads requests against one snapshot, in the same way as they are recorded."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self._demands = snapshot, Demands(snapshot)

    def of(self, workload: Workload, meta: Meta) -> Likeness:
        """Return the likeness of a workload whose claims have been counted."""
        pod_sets = self._demands.gpu_pods(workload)
        memory = least_memory(pod_sets, meta)
        return Likeness(
            self.snapshot.settings.gpu_count(workload.request.demand),
            "|".join(self._demands.models(pod_sets, memory)),
            memory,
            team_of(workload, self.snapshot),
        )


class _Wait(NamedTuple):
    seconds: float
    unmet: bool  # it has not started. Such a wait sorts after a start of the same length
    goes_on: bool


@dataclass(frozen=True, slots=True)
class PastWaits:
    """A sentence for each likeness of which there are enough requests."""

    sentences: Mapping[Likeness, str] = field(default_factory=dict)
    only_model: str = ""  # if no other was waited for, so that naming it is like naming none

    def of(self, request: Likeness) -> str:
        """Return what its own team's waits say, or else everybody's, or else nothing."""
        own = _plain(request, self.only_model)
        return self.sentences.get(own) or self.sentences.get(own._replace(team=None), "")


def past_waits(connection: Connection, now: float) -> PastWaits:
    end = func.coalesce(runs.c.started, runs.c.ended, runs.c.last_seen)
    query = select(
        *runs.c["gpus", "models", "gpu_memory", "team", "model", "started", "ended"],
        (end - runs.c.submitted).label("seconds"),
    ).where(
        end - runs.c.submitted >= PROMPT,
        end > now - LATELY,
        runs.c.kind != RunKind.MODEL.value,
        ~runs.c.spare,
        runs.c.started.is_not(None) | runs.c.ending.in_(("", End.GAVE_UP.value)),
    )
    # Each of these is a short range of one index, which their union would not be.
    still_open = runs.c.ended.is_(None) & (runs.c.last_seen > now - STILL_WATCHED)
    rows = [
        row
        for part in (still_open, runs.c.ended > now - LATELY)
        for row in connection.execute(query.where(part).order_by(runs.c.ended.desc()).limit(_MOST))
    ]
    models = {row.model or row.models for row in rows} - {""}
    only_model = models.pop().lower() if len(models) == 1 else ""
    groups: defaultdict[Likeness, list[_Wait]] = defaultdict(list)
    for row in rows:
        like, unmet = _plain(Likeness(*row[:4]), only_model), row.started is None
        wait = _Wait(row.seconds, unmet, unmet and row.ended is None)
        groups[like].append(wait)
        groups[like._replace(team=None)].append(wait)
    sentences = {
        like: _sentence(sorted(waits), of_team=like.team is not None)
        for like, waits in groups.items()
        if sum(not wait.goes_on for wait in waits) >= ENOUGH
    }
    return PastWaits(sentences, only_model)


def _plain(like: Likeness, only_model: str) -> Likeness:
    models = "|".join(sorted(like.models.lower().split("|")))
    return like._replace(models="" if models == only_model else models)


def _sentence(waits: list[_Wait], of_team: bool) -> str:
    gave_up = sum(wait.unmet and not wait.goes_on for wait in waits)
    count = f"{len(waits):,} requests like yours{' in your team' * of_team} had to wait"
    if typical := _time_until(waits, left=0.5):
        figures = f"A typical wait was {rough_duration(typical)}"
        long = len(waits) >= ENOUGH_FOR_LONG and _time_until(waits, left=0.1)
        if long and rough_duration(long) != rough_duration(typical):
            figures += f", and a long one {rough_duration(long)}"
    else:
        figures = f"Most got no turn, in waits of up to {rough_duration(waits[-1].seconds)}"
    return (
        f"In the last {duration(LATELY)}, {count}{f', and {gave_up:,} gave up' * bool(gave_up)}. "
        f"{figures}. These are past waits, not a promise."
    )


def _time_until(waits: list[_Wait], left: float) -> float | None:
    """Return how long it takes until this share would be left waiting, if none gave up."""
    waiting = 1.0
    for shorter, wait in enumerate(waits):
        if not wait.unmet:
            waiting *= 1 - 1 / (len(waits) - shorter)
            if round(waiting, 9) <= left:
                return wait.seconds
    return None
