"""Fair share: of work that priority and guarantees leave equal, the least recent use goes first.

The first half meters use, and the second half orders the line by it.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from heapq import heapify, heappop, heapreplace
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from gpu_spawner.core.model.cluster import Teams
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.quota.owner import OwnerKey, RecentUse, Use, accrued
from gpu_spawner.core.scheduling.state.shape import Waiter, by_rank
from gpu_spawner.core.scheduling.state.snapshot import Snapshot

G = TypeVar("G", bound=Hashable)
_ByOwner = dict[OwnerKey, Sequence[Waiter]]
# Less than this many GPU-seconds is nothing, so that everybody's record is empty in the end.
_NEGLIGIBLE = 0.1
_ROUNDING = 1e-6  # a status keeps microseconds
_UNUSED = Use()
# Work that runs, or is ahead in line, counts as if it had already run for this much longer.
# Otherwise a start would change no sum, and one user would get all the GPUs that come free at once.
_LOOK_AHEAD = 3600
# Stands in for a guarantee of no GPUs, which nothing can be relative to.
_LEAST_GUARANTEE = 0.1


class _Run(NamedTuple):
    began: float
    gpus: int
    overdue: bool  # it got them only after a very long wait


class Running(NamedTuple):
    """One owner's work that holds GPUs."""

    runs: tuple[_Run, ...]  # oldest first
    gpus: int
    overdue_gpus: int
    relieved_at: float  # when the last overdue run began


def metered(
    before: Running | None, workload: Workload, gpus: int, sign: int, settings: Settings
) -> Running | None:
    """Return `before` with this workload's GPUs added, or taken out if `sign` is negative."""
    began, runs = workload.admission.admitted_at, list(before.runs if before else ())
    run = _Run(began, gpus, began - workload.queueing.created >= settings.fair_share_patience)
    if sign > 0:
        runs.append(run)
    else:
        runs.remove(run)
    overdue = [one for one in runs if one.overdue]
    held = sum(one.gpus for one in runs), sum(one.gpus for one in overdue)
    relieved_at = max((one.began for one in overdue), default=0)
    return Running(tuple(sorted(runs)), *held, relieved_at) if runs else None


def use_at(now: float, snapshot: Snapshot, running: Mapping[OwnerKey, Running]) -> RecentUse:
    """Return the snapshot's record of use as of `now`, with the rates of the work that runs.

    Work that has ended since the record was made is taken to have run until `now`.
    """
    record, running = snapshot.recent_use, running if snapshot.half_life else {}
    elapsed, since = max(0, now - record.at), record.at - _ROUNDING
    left, gained = 0.5 ** (elapsed / record.half_life), accrued(elapsed, record.half_life)
    half_life, found = snapshot.half_life or record.half_life, {}
    for owner, (total, gpus, overdue, relieved_at) in record.by_owner.items():
        if owner not in running and (total := total * left + gpus * gained) >= _NEGLIGIBLE:
            found[owner] = Use(total, 0, 0, now if overdue else relieved_at)
    for owner, (runs, gpus, overdue, relieved_at) in running.items():
        total, had, had_overdue, was_relieved_at = record.by_owner.get(owner, _UNUSED)
        total = total * left + had * gained
        if runs[-1].began >= since:
            total += _unrecorded(runs, had, since, now, half_life)
        if overdue < had_overdue or relieved_at > now:
            relieved_at = now
        if relieved_at < was_relieved_at:
            relieved_at = was_relieved_at
        found[owner] = Use(total, gpus, overdue, relieved_at)
    return RecentUse(now, half_life, found)


def _unrecorded(
    runs: Sequence[_Run], recorded_gpus: int, since: float, now: float, half_life: float
) -> float:
    """Return the use of runs that began after the record, beyond what its rate has paid for."""
    total, beyond = 0.0, -recorded_gpus
    for began, gpus, _ in runs:
        beyond += gpus
        if beyond > 0 and began and began >= since:
            total += min(gpus, beyond) * accrued(now - began, half_life)
    return total


def rates_differ(one: RecentUse, other: RecentUse) -> bool:
    """Return whether two records would drift apart. If not, the earlier needs no rewriting."""

    def rates(record: RecentUse) -> dict[OwnerKey, tuple[int, int, float]]:
        return {who: use[1:] for who, use in record.by_owner.items() if use.gpus}

    ours = rates(one)
    return ours != rates(other) or bool(ours and one.half_life != other.half_life)


class _Level(NamedTuple):
    """One way to divide waiters into groups that take turns. The lowest score goes next."""

    group: Callable[[OwnerKey], Hashable]
    score: Callable[[Any], float]


class FairShare:
    """Orders one pass. Call `count` for each real request, before asking `turns` for the next."""

    def __init__(self, snapshot: Snapshot, use: RecentUse) -> None:
        self._snapshot, self._settings, self._now = snapshot, snapshot.settings, use.at
        self._look_ahead = min(_LOOK_AHEAD, snapshot.half_life)
        self._use = use.by_owner
        self._owners: defaultdict[str, list[OwnerKey]] = defaultdict(list)  # by team
        self._totals: defaultdict[str, float] = defaultdict(float)
        for owner, one in use.by_owner.items():
            self._owners[owner.team].append(owner)
            self._totals[owner.team] += one.gpu_seconds + one.gpus * self._look_ahead
        self._teams: dict[str, _Team] = {}
        self._counted: Waiter | None = None

    def count(self, waiter: Waiter) -> None:
        self._counted, owner = waiter, waiter.owner.key
        gpu_seconds = waiter.shape.gpus * self._look_ahead
        self._totals[owner.team] += gpu_seconds
        self._team(owner.team).add(owner, gpu_seconds)

    def turns(self, waiters: Sequence[Waiter], served: set[str]) -> Iterator[Waiter]:
        """Yield `waiters`, which are of one priority and oldest first, but none in `served`."""
        yield from self._overdue(waiters, served)
        by_team: dict[str, Sequence[Waiter]] = {"": waiters}
        if self._snapshot.forest.trees:
            by_team = _grouped(waiters, attrgetter("owner.key.team"))
        guarantees = {team: self._guarantee(own[0].owner.leaves) for team, own in by_team.items()}

        def score(team: str) -> float:
            return self._totals[team] / guarantees[team]

        def within(team: str) -> Iterator[Waiter]:
            by_owner = _grouped(by_team[team], attrgetter("owner.key"))
            return _in_turns(by_owner, self._team(team).levels, served)

        yield from _merged(by_team, score, within, served)

    def _overdue(self, waiters: Iterable[Waiter], served: set[str]) -> Iterator[Waiter]:
        """Yield first the work that has waited very long, or new users could pass it for ever.

        An owner's next such start is a whole period of patience later, so a flood gains little.
        """
        before = self._now - self._settings.fair_share_patience
        relieved: set[OwnerKey] = set()
        for waiter in waiters:
            if (owner := waiter.owner.key) in relieved or waiter.workload.key in served:
                continue
            if waiter.workload.queueing.created > before:
                return
            team = self._team(owner.team)
            if team.trusted(owner) not in team.relieved:
                served.add(waiter.workload.key)
                yield waiter
                # Work that is refused, away or put back does not use up its owner's one start.
                if self._counted is not waiter:
                    continue
                team.relieved.add(team.trusted(owner))
            relieved.add(owner)

    def _team(self, name: str) -> "_Team":
        if name not in self._teams:
            team = self._teams[name] = _Team(self._settings.trusts_users_in)
            for owner in self._owners[name]:
                use = self._use[owner]
                team.add(owner, use.gpu_seconds + use.gpus * self._look_ahead)
                if self._now - use.relieved_at < self._settings.fair_share_patience:
                    team.relieved.add(team.trusted(owner))
        return self._teams[name]

    def _guarantee(self, leaves: Teams) -> float:
        trees = self._snapshot.forest.trees
        nodes = filter(None, (trees[tree].nodes.get(leaf) for tree, leaf in leaves))
        return max([_LEAST_GUARANTEE, *(self._settings.gpu_count(one.amounts) for one in nodes)])


class _Team:
    """The recent use within one team, at each level that takes turns.

    First come trusted owners: a user where names are trusted, and otherwise a whole namespace. Such
    a namespace has two sides, a hub's servers and the rest. So an unchecked name orders its own
    side, and gains nothing against anybody else.
    """

    def __init__(self, trusts: Callable[[str], bool]) -> None:
        self.relieved: set[OwnerKey] = set()  # trusted owners that have had an overdue start
        self._trusts = cache(trusts)
        self._namespaces: defaultdict[str, float] = defaultdict(float)
        self._users: defaultdict[str, float] = defaultdict(float)
        self._sides: defaultdict[tuple[str, bool], float] = defaultdict(float)
        self._owners: defaultdict[tuple[str, str], float] = defaultdict(float)

    @property
    def levels(self) -> Sequence[_Level]:
        return (
            _Level(self.trusted, self._use_of_trusted),
            _Level(lambda one: (one.namespace, one.is_vouched_for), self._sides.__getitem__),
            _Level(lambda one: (one.namespace, one.user), self._owners.__getitem__),
        )

    def trusted(self, owner: OwnerKey) -> OwnerKey:
        """Return as much of this owner as can be believed."""
        return owner if self._trusts(owner.namespace) else owner._replace(user="")

    def add(self, owner: OwnerKey, gpu_seconds: float) -> None:
        _, namespace, user = owner
        self._namespaces[namespace] += gpu_seconds
        self._owners[namespace, user] += gpu_seconds
        if self._trusts(namespace):
            self._users[user] += gpu_seconds
        else:
            self._sides[namespace, owner.is_vouched_for] += gpu_seconds

    def _use_of_trusted(self, trusted: OwnerKey) -> float:
        """Return the use that counts against a trusted owner.

        Work with no name could be anybody's in its namespace. So it bears the use of them all, and
        they all bear its use.
        """
        _, namespace, user = trusted
        if not user:
            return self._namespaces[namespace]
        return self._users[user] + self._owners[namespace, ""]


def _in_turns(by_owner: _ByOwner, levels: Sequence[_Level], served: set[str]) -> Iterator[Waiter]:
    if len(by_owner) == 1:
        [own] = by_owner.values()
        return (waiter for waiter in own if waiter.workload.key not in served)
    members: defaultdict[Hashable, _ByOwner] = defaultdict(dict)
    groups: dict[Hashable, Sequence[Waiter]] = {}
    for owner, own in by_owner.items():
        members[key := levels[0].group(owner)][owner] = own
        groups[key] = sorted([*groups[key], *own], key=by_rank) if key in groups else own
    return _merged(
        groups, levels[0].score, lambda key: _in_turns(members[key], levels[1:], served), served
    )


def _grouped(waiters: Iterable[Waiter], key: Callable[[Waiter], G]) -> dict[G, Sequence[Waiter]]:
    groups: defaultdict[G, list[Waiter]] = defaultdict(list)
    for waiter in waiters:
        groups[key(waiter)].append(waiter)
    return dict(groups)


def _merged(
    groups: Mapping[G, Sequence[Waiter]],
    score: Callable[[G], float],
    within: Callable[[G], Iterator[Waiter]],
    served: set[str],
) -> Iterator[Waiter]:
    """Serve the group with the lowest score, and of equals the one whose work is oldest.

    Scores only grow, so only the lowest is kept current. A group is sorted when it is reached.
    """
    if len(groups) == 1:
        yield from within(next(iter(groups)))
        return
    heap = [(score(key), members[0].rank, key) for key, members in groups.items()]
    heapify(heap)
    reached: dict[G, tuple[deque[Waiter], Iterator[Waiter]]] = {}
    while heap:
        known_score, known_rank, key = heap[0]
        if key not in reached:
            reached[key] = deque(groups[key]), within(key)
        left, turns = reached[key]
        while left and left[0].workload.key in served:
            left.popleft()
        if not left:
            heappop(heap)
        elif (now := score(key)) != known_score or left[0].rank is not known_rank:
            heapreplace(heap, (now, left[0].rank, key))
        else:
            served.add((waiter := next(turns)).workload.key)
            yield waiter
