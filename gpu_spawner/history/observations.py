"""Observations of work, the rows that they become, and the backlog in which they wait.

The latest row of a piece of work has its uid as its id. So a hub that restarts goes on with that
row, and an observation that is applied twice changes nothing.
"""

import json
import logging
import re
from collections.abc import Iterable, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from gpu_spawner.formats.kind import MIN_INT, clamped
from gpu_spawner.history.schema import LONGEST_NAME, End, Run, model_gpus, runs
from gpu_spawner.history.store import IDS_AT_ONCE, Store

log = logging.getLogger(__name__)

SPOOL_FILE = "gpu-history-unsaved.json"
_BACK_TOGETHER = 10  # seconds by which a dispatcher may be back sooner than the hub
_LARGEST_AMOUNT = 2**62
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
# What a run asked for. Admission may narrow these, as when it holds a request to one model.
_ASKED = ("models", "resource", "gpu_memory", "pods", "priority", "asked_time_limit")
_UNWARNED = (End.FINISHED, End.FAILED, End.STOPPED)


@dataclass(frozen=True, slots=True)
class Stop:
    """How a run was stopped, or is about to be. The last four fields are those of a `Run`."""

    ending: str = ""
    at: float = 0  # if that is known
    warned: float | None = None
    made_way_for: str = ""
    made_way_for_name: str = ""
    stopped_by: str = ""


@dataclass(frozen=True, slots=True)
class Observation:
    """One look at one piece of work.

    In `run`, `last_seen` is the time of the look, and `busy_seconds` counts from the look before.
    `started` and `ended` are set where the cluster has them, and `ending` once it is over.
    """

    run: Run
    in_line: bool = False  # as against admitted, with or without a node
    cause: str = ""  # why it is ending or was sent back to the line, if the cluster says
    resource: str = ""  # stands for the model where no pod shows it
    watched_since: float = 0  # from then on, no change in the cluster was missed
    stop: Stop = Stop()  # of the present run
    requeue: Stop | None = None  # of the run before it
    warning_due: float = 0  # when its user is to be warned of its time limit

    @property
    def at(self) -> float:
        return self.run.last_seen

    def with_run(self, **changes: Any) -> "Observation":
        return replace(self, run=replace(self.run, **changes))

    def is_like(self, other: "Observation") -> bool:
        """Return whether the two differ only by the time that has passed."""
        return self.with_run(last_seen=other.at, busy_seconds=other.run.busy_seconds) == other

    def with_busy(self, seconds: float | None) -> "Observation":
        return self.with_run(busy_seconds=plus(self.run.busy_seconds, seconds))

    def ended_by(self, stop: Stop) -> "Observation":
        """Return it with the hub's own reason for its end, unless the cluster gives the same."""
        is_known = stop.ending == self.stop.ending and stop == Stop(stop.ending)
        return replace(self, stop=self.stop if is_known else stop).with_run(ending=stop.ending)

    def gone(self, at: float, stop: Stop | None = None) -> "Observation":
        """Return the observation that this work has been deleted."""
        seen = self.ended_by(stop or Stop(self.cause or End.STOPPED))
        return replace(seen, in_line=False).with_run(last_seen=at, busy_seconds=None)


def rows_after(latest: Run | None, observations: Iterable[Observation]) -> list[Run]:
    """Return the rows that these observations of one piece of work add or change."""
    earlier = []
    for seen in observations:
        if latest is None:
            latest = _continued(replace(seen.run, started=None, busy_seconds=None), seen)
        elif seen.at <= latest.last_seen:
            continue
        elif _begins_again(latest, seen):
            over = latest if latest.ended else _sent_back(latest, seen)
            earlier.append(set_aside(over))
            latest = _continued(_back_in_line(over, seen), seen)
        elif latest.ended is None or latest.ending == End.UNKNOWN:
            latest = _continued(latest, seen)
    return [*earlier, latest] if latest else []


def lost(run: Run) -> Run:
    """Return the row of work that was deleted while nothing was watching."""
    return replace(run, ended=run.last_seen, ending=End.UNKNOWN, estimated=True)


def set_aside(run: Run) -> Run:
    """Return a row that is over under a new id, so that the work's next row can have its uid."""
    return replace(run, id=f"{run.id}/{run.last_seen:.6f}")


def _begins_again(latest: Run, seen: Observation) -> bool:
    if latest.started is None:
        return False
    return seen.in_line or (seen.run.started or 0) > latest.last_seen


def _sent_back(latest: Run, seen: Observation) -> Run:
    """Return the row of a run that ended because its work went back to the line."""
    stop = seen.requeue or (seen.stop if seen.stop.ending else Stop(seen.cause))
    is_eviction = stop.ending not in ("", End.REFUSED, End.OVER_BUDGET)
    stop = stop if is_eviction else Stop(End.EVICTED)
    exact = latest.last_seen >= seen.watched_since
    ended = min(seen.at, seen.run.started or seen.at) if exact else latest.last_seen
    if not exact and latest.last_seen <= stop.at <= seen.at:
        ended, exact = stop.at, True
    run = replace(latest, ended=ended, last_seen=ended, ending=stop.ending, estimated=not exact)
    return _stopped(run, stop)


def _back_in_line(over: Run, seen: Observation) -> Run:
    """Return the row that follows `over`, as it was at the moment that it began to wait."""
    since, first = over.ended or 0, over.first_submitted or over.submitted
    run = replace(_asking_as(over, seen.run), submitted=since, last_seen=since)
    return replace(run, first_submitted=first, started=None, busy_seconds=None)


def _asking_as(earlier: Run, run: Run) -> Run:
    return replace(run, **{field: getattr(earlier, field) for field in _ASKED})


def _continued(latest: Run, seen: Observation) -> Run:
    """Return the latest row, brought up to date with an observation of the same run."""
    now, started = seen.run, latest.started
    if started is None and now.started is not None:
        # Work may be admitted long before it has a node, and holds no GPU until then.
        waited_until = latest.last_seen if latest.last_seen < seen.at else 0
        started = max(now.started, latest.submitted, waited_until)
    # Once it runs, its owner and its size are fixed, whatever is done to its labels.
    run = now if latest.started is None else latest
    is_open = latest.started is None and seen.in_line
    # Waiting for a budget's hours is no waiting for GPUs, so its wait begins only after that.
    is_held = is_open and seen.cause == End.OVER_BUDGET
    busy = plus(latest.busy_seconds, now.busy_seconds)
    run = replace(
        run if is_open else _asking_as(latest, run),
        submitted=seen.at if is_held else latest.submitted,
        first_submitted=latest.first_submitted or (latest.submitted if is_held else None),
        started=started,
        last_seen=seen.at,
        model="" if started is None else _fuller(latest.model, now.model) or seen.resource,
        time_limit=now.time_limit,
        warned=None if started is None else _warned(latest, seen),
        ended=None,
        ending="",
        estimated=False,
    )
    if now.ending:
        run = _stopped(_ended(run, latest, seen), seen.stop)
    if busy is None or started is None:
        return replace(run, busy_seconds=None)
    return replace(run, busy_seconds=max(0, min(busy, (run.ended or seen.at) - started)))


def _fuller(before: str, now: str) -> str:
    """Return the run's models. Pods that finish before the others are still its own."""
    had = model_gpus(before)
    has_fewer = all(count <= had.get(model, 0) for model, count in model_gpus(now).items())
    return before if has_fewer or not now else now


def _warned(latest: Run, seen: Observation) -> float | None:
    """Return since when its user has had a warning. A hub that is down gives none of its own."""
    if seen.stop.warned:
        return seen.stop.warned
    if not (due := seen.warning_due):
        return latest.warned if seen.run.ending else None
    if latest.warned and latest.warned >= due:
        return latest.warned
    since = max(due, seen.watched_since)
    return since if since < (seen.run.ended or seen.at) else None


def _stopped(run: Run, stop: Stop) -> Run:
    """Return a row that has ended with how it was stopped, if that is indeed why it ended."""
    gave_up = (run.ending, stop.ending) == (End.GAVE_UP, End.STOPPED)
    stop = stop if gave_up or stop.ending == run.ending else Stop()
    warned = None if run.ending in _UNWARNED else stop.warned or run.warned
    return replace(
        run,
        warned=warned if run.started and warned and warned <= (run.ended or 0) else None,
        made_way_for=stop.made_way_for,
        made_way_for_name=stop.made_way_for_name,
        stopped_by=stop.stopped_by,
    )


def _ended(run: Run, latest: Run, seen: Observation) -> Run:
    """Return the row with its ending, and its end: exact if that was seen or stamped in time."""
    stamp, ending = seen.run.ended, seen.run.ending
    seen_running = latest.last_seen if latest.last_seen < seen.at else run.started or seen.at
    # A dispatcher that was away with the hub stamps an end only when it comes back.
    stamped_in_time = 0 < (stamp or 0) < seen.watched_since - _BACK_TOGETHER
    exact = stamped_in_time or seen_running >= seen.watched_since
    ended = (stamp or seen.at) if exact else latest.last_seen
    if run.started is None and ending != End.REFUSED:
        ending = End.GAVE_UP if ending in (End.STOPPED, End.TIME_LIMIT) else ending
    elif run.started is not None and ending == End.REFUSED:
        ending = End.STOPPED
    ended = max(ended, run.started or run.submitted)
    return replace(run, ended=ended, ending=ending, estimated=not exact)


def plus(one: float | None, other: float | None) -> float | None:
    """Add two amounts of busy time, where None means that it was not measured."""
    return other if one is None else one + (other or 0)


class Backlog(msgspec.Struct, rename={"observations": "sightings"}):
    """What has been observed and is still to be saved. Its fields are the spool's format.

    It grows with the changes in the cluster, and not with the time that passes.
    """

    observations: dict[str, list[Observation]] = {}  # by uid
    capacity: list[tuple[float, dict[str, int]]] = []
    # When watching began, and the uids that were there then.
    census: tuple[float, Set[str]] | None = None

    def __bool__(self) -> bool:
        return bool(self.observations or self.capacity or self.census)

    @property
    def since(self) -> float:
        """The time of its earliest observation, or 0."""
        return min((some[0].at for some in self.observations.values()), default=0)

    def add(self, seen: Observation) -> None:
        earlier = self.observations.setdefault(seen.run.id, [])
        if len(earlier) > 1 and seen.is_like(earlier[-1]) and seen.is_like(earlier[-2]):
            seen = seen.with_busy(earlier.pop().run.busy_seconds)
        earlier.append(seen)

    def extend(self, later: "Backlog") -> None:
        for observations in later.observations.values():
            for seen in observations:
                self.add(seen)
        self.capacity += later.capacity
        self.census = later.census or self.census

    def save(self, store: Store) -> None:
        """Write it to the store. Each part is dropped once saved, so a failure leaves the rest."""
        while uids := list(islice(self.observations, IDS_AT_ONCE)):
            latest = {run.id: run for run in store.runs(runs.c.id.in_(uids))}
            rows = (rows_after(latest.get(uid), self.observations[uid]) for uid in uids)
            changed = [_storable(run) for some in rows for run in some if run != latest.get(run.id)]
            if changed:
                store.write(changed)
            for uid in uids:
                del self.observations[uid]
        if self.census:
            since, present = self.census
            unseen = store.runs(runs.c.ended.is_(None), runs.c.last_seen < since)
            store.write([lost(run) for run in unseen if run.id not in present])
            self.census = None
        while self.capacity:
            store.note_capacity(*self.capacity[0])
            del self.capacity[0]


def _storable(run: Run) -> Run:
    """Bound the values that users write. One that the database refused would block later runs."""
    return replace(
        run,
        user=_text(run.user),
        team=_text(run.team),
        model=_text(run.model),
        models=_text(run.models),
        resource=_text(run.resource),
        made_way_for_name=_text(run.made_way_for_name),
        gpus=clamped(run.gpus),
        gpu_memory=clamped(run.gpu_memory),
        pods=clamped(run.pods),
        priority=clamped(run.priority, MIN_INT),
        cpu=clamped(run.cpu, most=_LARGEST_AMOUNT),
        memory=clamped(run.memory, most=_LARGEST_AMOUNT),
    )


def _text(text: str) -> str:
    return _UNSTORABLE.sub("\N{REPLACEMENT CHARACTER}", text[:LONGEST_NAME])


def read_spool(file: Path) -> Backlog:
    """Return the backlog that an earlier process left on disk during an outage.

    Some of it may be in the database already. Saving that again changes nothing.
    """
    try:
        return msgspec.convert(json.loads(file.read_bytes()), Backlog)
    except FileNotFoundError:
        return Backlog()
    except (OSError, ValueError, msgspec.ValidationError) as error:
        log.warning("The unsaved runs in %s cannot be read, and are left out: %s", file, error)
        return Backlog()


def write_spool(file: Path, backlog: Backlog) -> bool:
    """Copy the backlog to disk, and return whether that worked. The disk may be what is wrong."""
    draft = file.with_suffix(".new")
    try:
        if backlog:
            draft.touch(mode=0o600)
            # Unlike msgspec, `json` can write the lone surrogates that a user's options may hold.
            draft.write_text(json.dumps(msgspec.to_builtins(backlog)))
            draft.replace(file)
        else:
            file.unlink(missing_ok=True)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        return False
    return True
