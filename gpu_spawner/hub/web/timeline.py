"""The figures behind the GPU page's timeline: the coming week, with a row for each model."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from heapq import nsmallest
from itertools import filterfalse
from operator import attrgetter
from typing import NamedTuple

from gpu_spawner.core.model.reservation import WEEK, Reservation, Window
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.reservations.limits import Reservable
from gpu_spawner.core.scheduling.reservations.make_room import (
    in_the_way,
    is_unmanaged,
    window_to_clear,
)
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.queue import Queue
from gpu_spawner.queue.overview import Overview

# A lane can show no more than this. Neighbours are merged, at the later of their times.
_MOST_STEPS = 24
# Finding who is in a window's way is a search, so it is done only for the next few.
_MOST_STOPPING = 20
_ANY = ""


class Held(NamedTuple):
    """So many GPUs are held throughout the window."""

    window: Window
    gpus: int


class Start(NamedTuple):
    """So many requests, for so many GPUs in all, start by this time. It is infinite if unknown."""

    by: float
    requests: int
    gpus: int


class SetAside(NamedTuple):
    window: Window
    gpus: int
    reservation: Reservation


@dataclass(slots=True)
class Row:
    title: str
    total: int = 0
    held: list[Held] = field(default_factory=list)
    reserved: list[SetAside] = field(default_factory=list)
    maintenance: list[SetAside] = field(default_factory=list)
    starts: list[Start] = field(default_factory=list)


async def shared_rows(queue: Queue, namespace: str, seen: Overview) -> list[Row]:
    """Everybody is shown the same figures, so they are worked out once."""
    backend = await queue.selection.choose(namespace)
    state, now = await backend.state(namespace), time.time()

    def found() -> list[Row]:
        return rows(with_stops(seen, state, now), _by_model_id(state.snapshot), now)

    work = partial(queue.worker.run, found)
    return await queue.worker.shared(("timeline", backend, backend.scope(namespace)), work)


def with_stops(seen: Overview, state: ClusterState, now: float) -> Overview:
    """Work that a reservation is going to stop ends as that window opens."""
    stopping = (window_to_clear(one, now) for one in state.snapshot.reservations if one.stops)
    coming = [one for one in stopping if one and one.window.start < now + WEEK]
    if not coming:
        return seen
    allocations, stops = Allocations(state, now), dict[tuple[str, str], float]()
    for reservation, window in nsmallest(_MOST_STOPPING, coming, key=attrgetter("window")):
        for work in filterfalse(is_unmanaged, in_the_way(allocations, reservation)):
            stops.setdefault((work.workload.namespace, work.workload.object_name), window.start)
    holders = [
        replace(one, ends_at=stops.get((one.namespace, one.name), one.ends_at))
        for one in seen.holders
    ]
    return replace(seen, holders=holders)


def _by_model_id(snapshot: Snapshot) -> Iterator[Reservation]:
    """A reservation may call its model by any of the names that it goes by."""
    if snapshot.reservations:
        reservable = Reservable(snapshot)
        for one in snapshot.reservations:
            stock = reservable.suiting(one.model) if one.model else []
            yield replace(one, model=stock[0].model) if stock else one


def rows(seen: Overview, reservations: Iterable[Reservation], now: float) -> list[Row]:
    """A request that several models would suit is in the row of each."""
    found = {model.model: Row(model.title, model.total) for model in seen.models}

    def row(model: str) -> Row:
        """What has no model of its own is in a last row, unless the cluster has only one."""
        if model in found:
            return found[model]
        if len(seen.models) == 1:
            return found[seen.models[0].model]
        return found.setdefault(_ANY, Row("Any model", sum(one.total for one in seen.models)))

    for model, ends in _ends(seen).items():
        if model in found:
            found[model].held = list(_held(ends, now))
    waiting: defaultdict[str, list[Start]] = defaultdict(list)
    for waiter in seen.line:
        for model in (waiter.models or [_ANY]) if waiter.gpus else ():
            waiting[model].append(Start(waiter.starts_by or math.inf, 1, waiter.gpus))
    for model, starts in waiting.items():
        row(model).starts = _merged([*row(model).starts, *starts])
    for one in reservations:
        for window in one.windows(now, now + WEEK):
            if not one.node:
                row(one.model).reserved.append(SetAside(window, one.gpus, one))
            for node in seen.nodes if one.node else ():
                if node.name == one.node:
                    row(node.model).maintenance.append(SetAside(window, node.total, one))
    return list(found.values())


def tracks(blocks: Iterable[SetAside]) -> list[list[SetAside]]:
    """Share these out among as few lines of a lane as keep them from covering one another."""
    found: list[list[SetAside]] = []
    for block in sorted(blocks, key=lambda one: one.window):
        if free := next((one for one in found if one[-1].window.end <= block.window.start), None):
            free.append(block)
        else:
            found.append([block])
    return found


def _ends(seen: Overview) -> dict[str, Counter[float]]:
    """For each model, how many GPUs are given back at each time."""
    ends: defaultdict[str, Counter[float]] = defaultdict(Counter)
    for holder in seen.holders:
        for model, gpus in holder.models.items():
            ends[model][holder.ends_at or math.inf] += gpus
    return ends


def _held(ends: Mapping[float, int], now: float) -> Iterator[Held]:
    since, gpus = now, sum(ends.values())
    for group in _groups(ends):
        yield Held(Window(since, until := max(now, group[-1])), gpus)
        since, gpus = until, gpus - sum(ends[at] for at in group)


def _merged(starts: Iterable[Start]) -> list[Start]:
    requests: Counter[float] = Counter()
    gpus: Counter[float] = Counter()
    for start in starts:
        requests[start.by] += start.requests
        gpus[start.by] += start.gpus
    return [
        Start(group[-1], sum(requests[at] for at in group), sum(gpus[at] for at in group))
        for group in _groups(requests)
    ]


def _groups(moments: Iterable[float]) -> Iterator[Sequence[float]]:
    """In order, and one for each minute if there is room. "Never" is a group of its own."""
    minutes: defaultdict[int, list[float]] = defaultdict(list)
    for at in filter(math.isfinite, every := sorted(moments)):
        minutes[int(at // 60)].append(at)
    known, size = list(minutes.values()), math.ceil(len(minutes) / _MOST_STEPS) or 1
    for first in range(0, len(known), size):
        yield [at for minute in known[first : first + size] for at in minute]
    if math.inf in every:
        yield [math.inf]
