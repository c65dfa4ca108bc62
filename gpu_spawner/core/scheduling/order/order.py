"""The order of the line, and the positions that follow from it.

1. Work whose room is already held for it, or is being cleared.
2. Work that an open reservation is for, or that new nodes have come for.
3. An admin's promotion, the latest first.
4. Priority.
5. Work within its team's guarantee, before work that would borrow.
6. Fair share.
7. Age.

Spare work comes after all of that, by promotion, priority and age.

Steps 5 and 6 depend on what is further ahead in line, so the order is found as it is read.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import cache
from itertools import chain

from gpu_spawner.core.model.resources import is_extended
from gpu_spawner.core.model.workload import Phase, Workload
from gpu_spawner.core.quota.owner import RecentUse
from gpu_spawner.core.scheduling.order.fair_share import FairShare
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.core.scheduling.state.shape import Shape, Waiter, by_rank

_Wants = tuple[frozenset[str], frozenset[str]]  # GPU resources, and nodes


class Order:
    """Yields waiting work in order. `waiters` are sorted by rank; `owed` are those of step 2."""

    def __init__(
        self,
        state: ClusterState,
        waiters: Sequence[Waiter],
        owed: Sequence[Waiter] = (),
        use: RecentUse | None = None,
        is_held: Callable[[Waiter], bool] | None = None,
    ) -> None:
        self._is_held = is_held
        self.borrowers: set[str] = set()  # the keys of those that have been put back so far
        self._state, self._snapshot = state, state.snapshot
        self._fair_share = FairShare(state.snapshot, use) if use else None
        self._ledger = state.ledger.copy()
        self._borrowing: set[Shape] = set()  # use only grows during a pass, so these stay so
        self._oldest_borrower: Waiter | None = None
        first = list(waiters[: bisect_right(waiters, False, key=lambda one: one.rank[0])])
        self._first = {one.workload.key: one for one in (*first, *owed)}
        self._rest = waiters[len(first) :]
        if owed:
            self._rest = [one for one in self._rest if one.workload.key not in self._first]

    def __iter__(self) -> Iterator[Waiter]:
        if not (self._fair_share or self._snapshot.forest.trees):
            return chain(self._first.values(), self._rest)
        return self._counted(self._by_level())

    def would_borrow(self, shape: Shape) -> bool:
        """Return whether the shape would borrow, beside what its team has and has ahead in line."""
        if shape not in self._borrowing and self._within_guarantee(shape) is None:
            self._borrowing.add(shape)
        return shape in self._borrowing

    def is_final(self, waiter: Waiter) -> bool:
        """Return whether only a higher priority or an admin could put other work ahead of it."""
        oldest = self._oldest_borrower
        if self._fair_share or self._snapshot.reclaim:
            return False
        # A teammate may use up a soft guarantee, and a borrower may come back within its own.
        may_swap = self._ledger.is_soft(waiter.owner.leaves) or (
            oldest and oldest.rank < waiter.rank
        )
        return bool(waiter.workload.queueing.promoted) or not may_swap

    def goes_by_use(self, waiter: Waiter) -> bool:
        """Return whether fair share has a say in the workload's place."""
        first = waiter.workload.queueing.promoted or waiter.workload.key in self._first
        return bool(self._fair_share) and not first

    def _by_level(self) -> Iterator[Waiter]:
        yield from self._first.values()
        rest, start = self._rest, 0
        while start < len(rest):
            stop = bisect_right(rest, rest[start].rank[:3], start, key=lambda one: one.rank[:3])
            level, start = rest[start:stop], stop
            yield from (
                level if level[0].workload.queueing.promoted else self._guarantees_first(level)
            )

    def _guarantees_first(self, level: Sequence[Waiter]) -> Iterator[Waiter]:
        if not self._snapshot.forest.trees:
            yield from self._by_use(level, set())
            return
        borrowing = set(filter(self.would_borrow, {one.shape for one in level}))
        later = [one for one in level if one.shape in borrowing]
        within = [one for one in level if one.shape not in borrowing]
        by_shape: defaultdict[Shape, list[Waiter]] = defaultdict(list)
        for waiter in within:
            by_shape[waiter.shape].append(waiter)
        self._oldest_borrower = later[0] if later else None
        gone: set[str] = set()
        for waiter in self._by_use(within, gone):
            if not self.would_borrow(waiter.shape):
                yield waiter
                continue
            # Those ahead have used up its team's guarantee, and so that of all who ask the same.
            alike = [one for one in by_shape[waiter.shape] if one.workload.key not in gone]
            gone.update(one.workload.key for one in alike)
            later += waiter, *alike
            self._oldest_borrower = min(self._oldest_borrower or waiter, waiter, key=by_rank)
        for waiter in self._by_use(sorted(later, key=by_rank), set()):
            self.borrowers.add(waiter.workload.key)
            yield waiter

    def _by_use(self, waiters: Sequence[Waiter], gone: set[str]) -> Iterator[Waiter]:
        """Yield by fair share if that is on. Skip the keys in `gone`, and add each one yielded."""
        if self._fair_share and waiters:
            yield from self._fair_share.turns(waiters, gone)
            return
        for waiter in waiters:
            if waiter.workload.key not in gone:
                gone.add(waiter.workload.key)
                yield waiter

    def _counted(self, waiters: Iterable[Waiter]) -> Iterator[Waiter]:
        """Count each workload against its team's guarantee and share, once it has been yielded.

        Work that is refused, that lets others pass, or that a budget holds back uses up neither.
        """
        for waiter in waiters:
            yield waiter
            shape, passed = waiter.shape, waiter.workload.phase.lets_others_pass
            if passed or not self._state.feasible.could_start(shape):
                continue
            counts = self._fair_share or shape not in self._borrowing
            if not counts or (self._is_held and self._is_held(waiter)):
                continue
            if self._fair_share:
                self._fair_share.count(waiter)
            if shape.leaves and shape not in self._borrowing:
                self._ledger.charge(shape.leaves, (self._within_guarantee(shape) or shape).demand)

    def _within_guarantee(self, shape: Shape) -> Shape | None:
        """Return the first of the shape's flavors that would not borrow."""
        flavors = shape.meant or (shape,)
        return next((f for f in flavors if not self._ledger.would_borrow(f.leaves, f.demand)), None)


class Passed(Enum):
    """Whose recent use has put later work ahead of a workload."""

    USER = auto()
    TEAM = auto()


class Positions:
    """Positions in line. Only those ahead that want the same GPUs on the same nodes count."""

    def __init__(
        self, state: ClusterState, held_up: Iterable[Waiter], spare: Iterable[Waiter] = ()
    ) -> None:
        self._state = state
        self._wants = cache(self._wanted_by)
        self._compete = cache(_compete)
        self._node_sets: dict[frozenset[str], frozenset[str]] = {}
        self._ahead: Counter[_Wants] = Counter()
        self._latest: dict[int, float] = {}  # the last arrival of each priority
        for workload in (one for one in state.snapshot.workloads if not one.request.spare):
            priority, created = workload.request.priority, workload.queueing.created
            self._latest[priority] = max(created, self._latest.get(priority, 0))
        self.by_key: dict[str, int] = {}
        away: Counter[_Wants] = Counter()
        for workload, shape, *_ in held_up:
            self.by_key[workload.key] = self.at_the_end(shape)
            # Those who are away let others pass, but are still in order among themselves.
            if workload.phase is Phase.AWAY:
                self.by_key[workload.key] += self._rivals(shape, away)
            (away if workload.phase is Phase.AWAY else self._ahead)[self._wants(shape)] += 1
        self._spare: Counter[_Wants] = Counter()
        for workload, shape, *_ in spare:
            self.by_key[workload.key] = self.at_the_end(shape, spare=True)
            self._spare[self._wants(shape)] += 1

    def at_the_end(self, shape: Shape, spare: bool = False) -> int:
        """Return the position, from 1, that a new request of this shape would have."""
        behind_spare = self._rivals(shape, self._spare) if spare else 0
        return 1 + self._rivals(shape, self._ahead) + behind_spare

    def overtaken(self, workload: Workload) -> bool:
        """Return whether work of a higher priority has arrived since this workload did."""
        own, created = workload.request.priority, workload.queueing.created
        return any(priority > own and at >= created for priority, at in self._latest.items())

    def _rivals(self, shape: Shape, among: Counter[_Wants]) -> int:
        wants = self._wants(shape)
        return sum(count for other, count in among.items() if self._compete(wants, other))

    def _wanted_by(self, shape: Shape) -> _Wants:
        gpus = frozenset(self._state.snapshot.settings.gpus(shape.demand))
        nodes = self._state.feasible.nodes(shape)
        # Equal sets of thousands of names are slow to compare, so all use the first of them.
        return gpus, self._node_sets.setdefault(nodes, nodes)


def passed_by_use(order: Order, line: Iterable[Waiter]) -> Iterator[tuple[str, Passed]]:
    """Yield the key of each workload that fair share has put behind younger work, and why."""
    youngest: dict[object, tuple[object, ...]] = {}  # so far: in each team, and in all
    for waiter in filter(order.goes_by_use, line):
        key, rank, passed = waiter.workload.key, waiter.rank, None
        level = waiter.workload.request.priority, key in order.borrowers
        for among, cause in ((level, Passed.TEAM), ((level, waiter.owner.leaves), Passed.USER)):
            if rank < youngest.get(among, rank):
                passed = cause
            elif any(map(is_extended, waiter.shape.demand)):
                youngest[among] = rank
        if passed:
            yield key, passed


def _compete(ours: _Wants, theirs: _Wants) -> bool:
    (gpus, nodes), (other_gpus, other_nodes) = ours, theirs
    same_gpus = bool(gpus & other_gpus) or gpus == other_gpus
    return same_gpus and (not nodes or not other_nodes or not nodes.isdisjoint(other_nodes))
