"""Fair share: the order of work that priority and guarantees leave equal."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from heapq import heapify, heappop, heapreplace
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from gpu_spawner.core.model.cluster import Teams
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.quota.owner import OwnerKey, RecentUse, Use, accrued
from gpu_spawner.core.scheduling.state.shape import Waiter, by_rank
from gpu_spawner.core.scheduling.state.snapshot import Snapshot

# WAS Bringing the record of recent use up to date with the work that holds GPUs.
# Less than this many GPU-seconds is nothing, so that everybody is a newcomer again in the end.
_NEGLIGIBLE = 0.1
_ROUNDING = 1e-6  # a status keeps microseconds
_UNUSED = Use()


class _Run(NamedTuple):
    began: float
    gpus: int
    overdue: bool  # it got them only after a very long wait


class Running(NamedTuple):
    """One consumer's work that holds GPUs."""

    runs: tuple[_Run, ...]  # oldest first
    gpus: int
    overdue_gpus: int
    relieved_at: float  # when the last overdue run began


def metered(
    before: Running | None, allocation: Any, sign: int, settings: Settings
) -> Running | None:
    """`before` with this allocation added, or taken out if `sign` is negative."""
    workload, gpus = allocation.workload, settings.gpu_count(allocation.charge)
    # A pod that outlives its wrapper still counts, unless it is shutting down.
    ending = allocation.leaving and all(pod.terminating for pod in allocation.pods)
    if ending or workload.phase is Phase.UNSCHEDULED or not gpus:
        return before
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
    """The snapshot's record as of `now`, with the rates of the work that runs now.

    Work that has ended since the record was made is taken to have run until `now`.
    """
    record, running = snapshot.recent_use, running if snapshot.half_life else {}
    elapsed, since = max(0, now - record.at), record.at - _ROUNDING
    left, gained = 0.5 ** (elapsed / record.half_life), accrued(elapsed, record.half_life)
    half_life, found = snapshot.half_life or record.half_life, {}
    for consumer, (total, gpus, overdue, relieved_at) in record.by_owner.items():
        if consumer not in running and (total := total * left + gpus * gained) >= _NEGLIGIBLE:
            found[consumer] = Use(total, 0, 0, now if overdue else relieved_at)
    for consumer, (runs, gpus, overdue, relieved_at) in running.items():
        total, had, had_overdue, was_relieved_at = record.by_owner.get(consumer, _UNUSED)
        total = total * left + had * gained
        if runs[-1].began >= since:
            total += _unrecorded(runs, had, since, now, half_life)
        if overdue < had_overdue or relieved_at > now:
            relieved_at = now
        if relieved_at < was_relieved_at:
            relieved_at = was_relieved_at
        found[consumer] = Use(total, gpus, overdue, relieved_at)
    return RecentUse(now, half_life, found)


def _unrecorded(
    runs: Sequence[_Run], recorded_gpus: int, since: float, now: float, half_life: float
) -> float:
    """The use of runs that began after the record, beyond the GPUs that its rate has paid for."""
    total, beyond = 0.0, -recorded_gpus
    for began, gpus, _ in runs:
        beyond += gpus
        if beyond > 0 and began and began >= since:
            total += min(gpus, beyond) * accrued(now - began, half_life)
    return total


def rates_differ(one: RecentUse, other: RecentUse) -> bool:
    """Whether the two would part ways. If not, the earlier is as good as the later."""

    def rates(record: RecentUse) -> dict[OwnerKey, tuple[int, int, float]]:
        return {who: use[1:] for who, use in record.by_owner.items() if use.gpus}

    ours = rates(one)
    return ours != rates(other) or bool(ours and one.half_life != other.half_life)


G = TypeVar("G", bound=Hashable)
_ByConsumer = dict[OwnerKey, Sequence[Waiter]]

# Work that runs, or is ahead in line, counts as if it had already run for this much longer.
# Otherwise a start would change no sum, and one user would get all the GPUs that come free at once.
_LOOK_AHEAD = 3600
# Stands in for a guarantee of no GPUs, which nothing can be relative to.
_LEAST_GUARANTEE = 0.1


class _Level(NamedTuple):
    """One way to divide waiters into groups that take turns. The lowest score goes next."""

    group: Callable[[OwnerKey], Hashable]
    score: Callable[[Any], float]


class FairShare:
    """For one pass. Call `count` for each real request, before asking `turns` for the next."""

    def __init__(self, snapshot: Snapshot, use: RecentUse) -> None:
        self._snapshot, self._settings, self._now = snapshot, snapshot.settings, use.at
        self._look_ahead = min(_LOOK_AHEAD, snapshot.half_life)
        self._use = use.by_owner
        self._consumers: defaultdict[str, list[OwnerKey]] = defaultdict(list)  # by team
        self._totals: defaultdict[str, float] = defaultdict(float)
        for consumer, one in use.by_owner.items():
            self._consumers[consumer.team].append(consumer)
            self._totals[consumer.team] += one.gpu_seconds + one.gpus * self._look_ahead
        self._teams: dict[str, _Team] = {}
        self._counted: Waiter | None = None

    def count(self, waiter: Waiter) -> None:
        self._counted, consumer = waiter, waiter.owner.key
        gpu_seconds = waiter.shape.gpus * self._look_ahead
        self._totals[consumer.team] += gpu_seconds
        self._team(consumer.team).add(consumer, gpu_seconds)

    def turns(self, waiters: Sequence[Waiter], served: set[str]) -> Iterator[Waiter]:
        """`waiters` are of one priority, and oldest first. Those in `served` get no more turns."""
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
        """Work that has waited very long goes first, or newcomers could pass it for ever.

        A party's next such start is a whole period of patience later, so a flood gains little.
        """
        before = self._now - self._settings.fair_share_patience
        relieved: set[OwnerKey] = set()
        for waiter in waiters:
            if (consumer := waiter.owner.key) in relieved or waiter.workload.key in served:
                continue
            if waiter.workload.queueing.created > before:
                return
            team = self._team(consumer.team)
            if team.party(consumer) not in team.relieved:
                served.add(waiter.workload.key)
                yield waiter
                # Work that is refused, away or put back does not use up its party's one start.
                if self._counted is not waiter:
                    continue
                team.relieved.add(team.party(consumer))
            relieved.add(consumer)

    def _team(self, name: str) -> "_Team":
        if name not in self._teams:
            team = self._teams[name] = _Team(self._settings.trusts_users_in)
            for consumer in self._consumers[name]:
                use = self._use[consumer]
                team.add(consumer, use.gpu_seconds + use.gpus * self._look_ahead)
                if self._now - use.relieved_at < self._settings.fair_share_patience:
                    team.relieved.add(team.party(consumer))
        return self._teams[name]

    def _guarantee(self, leaves: Teams) -> float:
        trees = self._snapshot.forest.trees
        nodes = filter(None, (trees[tree].nodes.get(leaf) for tree, leaf in leaves))
        return max([_LEAST_GUARANTEE, *(self._settings.gpu_count(one.amounts) for one in nodes)])


class _Team:
    """Within a team it is *parties* that take turns: a user, where names are trusted, and
    otherwise a whole namespace. Such a namespace has two *sides*: a hub's servers, and the
    rest. An unchecked name orders its own side, and gains nothing against anybody else."""

    def __init__(self, trusts: Callable[[str], bool]) -> None:
        self.relieved: set[OwnerKey] = set()  # the parties that have had an overdue start
        self._trusts = cache(trusts)
        self._namespaces: defaultdict[str, float] = defaultdict(float)
        self._users: defaultdict[str, float] = defaultdict(float)
        self._sides: defaultdict[tuple[str, bool], float] = defaultdict(float)
        self._consumers: defaultdict[tuple[str, str], float] = defaultdict(float)

    @property
    def levels(self) -> Sequence[_Level]:
        return (
            _Level(self.party, self._of_party),
            _Level(lambda one: (one.namespace, one.is_vouched_for), self._sides.__getitem__),
            _Level(lambda one: (one.namespace, one.user), self._consumers.__getitem__),
        )

    def party(self, consumer: OwnerKey) -> OwnerKey:
        return consumer if self._trusts(consumer.namespace) else consumer._replace(user="")

    def add(self, consumer: OwnerKey, gpu_seconds: float) -> None:
        _, namespace, user = consumer
        self._namespaces[namespace] += gpu_seconds
        self._consumers[namespace, user] += gpu_seconds
        if self._trusts(namespace):
            self._users[user] += gpu_seconds
        else:
            self._sides[namespace, consumer.is_vouched_for] += gpu_seconds

    def _of_party(self, party: OwnerKey) -> float:
        """Work with no name could be that of anybody in its namespace. So it bears the use of
        them all, and they all bear its use."""
        _, namespace, user = party
        if not user:
            return self._namespaces[namespace]
        return self._users[user] + self._consumers[namespace, ""]


def _in_turns(
    by_owner: _ByConsumer, levels: Sequence[_Level], served: set[str]
) -> Iterator[Waiter]:
    if len(by_owner) == 1:
        [own] = by_owner.values()
        return (waiter for waiter in own if waiter.workload.key not in served)
    members: defaultdict[Hashable, _ByConsumer] = defaultdict(dict)
    groups: dict[Hashable, Sequence[Waiter]] = {}
    for consumer, own in by_owner.items():
        members[key := levels[0].group(consumer)][consumer] = own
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
