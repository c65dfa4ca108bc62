"""The Prometheus metrics that the hub and the dispatcher both publish. No label names a user."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpu_spawner.core.messages.budgeting import share_used
from gpu_spawner.core.messages.places import Place
from gpu_spawner.core.model.resources import CPU
from gpu_spawner.core.model.verdict import OVER_BUDGET, Outcome
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.admission.budgets import accounts
from gpu_spawner.core.scheduling.queries.availability import availability
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.formats.jobs import JOB_LABEL
from gpu_spawner.queue.overview import GpusOfWork, team_of

WAIT_BUCKETS = (1, 10, 60, 300, 900, 1800, 3600, 2 * 3600, 4 * 3600, 12 * 3600, 24 * 3600)

# Its sample is when that wait began, since a quiet cluster is not sampled again as the wait grows.
_LONGEST_WAIT = "longest_wait_seconds"
_NOT_THE_QUEUES_DOING = {OVER_BUDGET, *(outcome.value for outcome in Outcome if outcome.refused)}

GAUGES = {
    "gpus": ("GPUs on the cluster's nodes", ["model"]),
    "gpus_free": ("GPUs that nothing holds, or only spare work", ["model"]),
    "gpus_spare": ("Those of them that spare work holds", ["model"]),
    "quota_limit": ("A quota node's amount", ["tree", "node", "resource"]),
    "quota_used": ("Its use, borrowing included", ["tree", "node", "resource"]),
    "line_length": ("Workloads that wait", ["outcome"]),
    _LONGEST_WAIT: ("The longest present wait of work that could start", []),
    "budget_used_ratio": (
        "The share of a budget that is used, or the most that any user has used of theirs",
        ["budget", "team"],
    ),
    "pool_nodes": ("The size of a node pool", ["pool"]),
    "cluster_readable": ("1 while capacity and quota are known", []),
}


Sample = tuple[str, list[str], float]  # a gauge, its labels' values and its own


class Gauges(Collector):
    """The state of GPUs, quota, pools and the line, from `samples` taken ahead of a scrape."""

    def __init__(self, latest: Callable[[], Iterable[Sample]]) -> None:
        self._latest = latest

    def describe(self) -> Iterable[GaugeMetricFamily]:
        return _families().values()

    def collect(self) -> Iterable[GaugeMetricFamily]:
        families = _families()
        for name, labels, value in self._latest():
            shown = max(0, time.time() - value) if name == _LONGEST_WAIT else value
            families[name].add_metric(labels, shown)
        return families.values()


def _families() -> dict[str, GaugeMetricFamily]:
    return {
        name: GaugeMetricFamily(f"gpu_spawner_{name}", text, labels=labels)
        for name, (text, labels) in GAUGES.items()
    }


def samples(state: ClusterState, places: Mapping[str, Place]) -> list[Sample]:
    return list(_samples(Allocations(state, time.time()), places))


def _samples(allocations: Allocations, places: Mapping[str, Place]) -> Iterator[Sample]:
    snapshot = allocations.snapshot
    yield "cluster_readable", [], not (snapshot.capacity_unseen or snapshot.quota_unseen)
    state = allocations.state
    pods = [pod for one in state.spare.values() for pod in one.pods if pod.node]
    held_as_spare = GpusOfWork(state).held_by(pods) if pods else {}
    for one in availability(allocations) if not snapshot.capacity_unseen else ():
        yield "gpus", [one.model.id], one.total
        yield "gpus_free", [one.model.id], one.free
        yield "gpus_spare", [one.model.id], held_as_spare.get(one.model.id, 0)
    for tree in snapshot.forest.trees.values():
        for node in tree.nodes.values():
            for resource in tree.counted_at(node):
                labels, unit = [tree.name, node.name, resource], 1000 if resource == CPU else 1
                yield "quota_limit", labels, node.amounts[resource] / unit
                yield "quota_used", labels, allocations.ledger.used(node)[resource] / unit
    spare = {one.key for one in snapshot.workloads if one.request.spare}
    waiting = Counter(place.reason for key, place in places.items() if key not in spare)
    for reason in (*(outcome.value for outcome in Outcome), OVER_BUDGET):
        yield "line_length", [reason], waiting[reason]
    began = (
        max(one.queueing.created, one.queueing.requeued_at)
        for one in snapshot.workloads
        if _kept_waiting(one, places.get(one.key))
    )
    yield _LONGEST_WAIT, [], min(began, default=math.inf)
    for budget in snapshot.budgets if snapshot.keeps_budgets else ():
        if allocations.now < budget.until:
            shares = map(share_used, accounts(state, budget, allocations.now))
            yield "budget_used_ratio", [budget.name, budget.team], max(shares, default=0)
    for pool in snapshot.pools:
        yield "pool_nodes", [pool.name], pool.size


def _kept_waiting(workload: Workload, place: Place | None) -> bool:
    """Return whether it waits for the queue, and not for an admin, its submitter, an edit or hours.

    Background jobs and spare work are meant to wait, even all night.
    """
    if workload.request.spare or JOB_LABEL in workload.submitter.labels:
        return False
    in_line = place and place.uid == workload.uid and place.reason not in _NOT_THE_QUEUES_DOING
    return bool(in_line) and workload.phase.in_line and not workload.phase.lets_others_pass


_LABELS = ("team", "model")
_Series = tuple[str, str]


class TeamMetrics(Collector):
    """Waits, GPUs held and GPU-seconds by team and model. Any thread may collect them."""

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._waits = Histogram(
            "gpu_spawner_wait_seconds",
            "From a workload's creation to its admission, by the GPUs that it got",
            _LABELS,
            buckets=WAIT_BUCKETS,
            registry=None,
        )
        self._held: Mapping[_Series, int] = {}
        self._seconds: dict[_Series, float] = {}
        self._counted_until = clock()
        self._watching_since: float | None = None
        self._runs: set[tuple[str, float]] = set()  # whose waits have been counted

    def note(self, state: ClusterState, workloads: Iterable[Workload]) -> None:
        """Record who holds what until the next call. Pods of no workload have the empty team."""
        if state.snapshot.capacity_unseen:
            self._hold({})
            return
        # Work that was admitted before this was counted by another process.
        if self._watching_since is None:
            self._watching_since = self._clock()
        gpus, held = GpusOfWork(state), Counter[_Series]()
        runs: set[tuple[str, float]] = set()
        waiting: set[_Series] = set()
        for workload in workloads:
            team = team_of(workload, state.snapshot)
            if workload.phase.in_line:
                waiting.update((team, model) for model in gpus.suited_to(workload))
                continue
            counts = gpus.held_by(gpus.take_pods(workload))
            held.update({(team, model): count for model, count in counts.items()})
            admitted_at = workload.admission.admitted_at
            run = workload.uid, admitted_at
            is_new = run not in self._runs and admitted_at >= self._watching_since
            if counts and is_new and not workload.request.spare:
                waited = max(0, admitted_at - workload.queueing.created)
                self._waits.labels(team, max(counts, key=counts.__getitem__)).observe(waited)
            if counts or run in self._runs:
                runs.add(run)
        held.update({("", model): n for model, n in gpus.held_by(gpus.other_pods.values()).items()})
        # Start these at 0. Prometheus would see no increase in a series that first appeared at 1.
        for series in waiting:
            self._waits.labels(*series)
        self._runs = runs
        self._hold(dict.fromkeys((*self._seconds, *waiting), 0) | held)

    def pause(self) -> None:
        """Count nothing until the next `note`, as a dispatcher that no longer leads must."""
        self._watching_since = None
        self._hold({})

    def collect(self) -> Iterable[Metric]:
        held = GaugeMetricFamily("gpu_spawner_gpus_held", "GPUs that pods hold", labels=_LABELS)
        seconds = CounterMetricFamily(
            "gpu_spawner_gpu_seconds", "GPUs held, times how long", labels=_LABELS
        )
        with self._lock:
            self._count()
            for series, count in self._held.items():
                held.add_metric(series, count)
            for series, total in self._seconds.items():
                seconds.add_metric(series, total)
        return [held, seconds, *self._waits.collect()]

    def _hold(self, held: Mapping[_Series, int]) -> None:
        with self._lock:
            self._count()
            self._held = held
            self._seconds = dict.fromkeys(held, 0.0) | self._seconds

    def _count(self) -> None:
        now = max(self._clock(), self._counted_until)
        for series, count in self._held.items():
            self._seconds[series] += count * (now - self._counted_until)
        self._counted_until = now
