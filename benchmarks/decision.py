"""What one decision costs after a holder leaves: plain, and with each feature that adds to it."""

import random
import time
from dataclasses import replace

from benchmarks import busy_cluster
from benchmarks.busy_cluster import NOW
from benchmarks.samples import Samples
from gpu_spawner.core.messages.places import places_in
from gpu_spawner.core.model.budget import Account, Budget, Every, Spending
from gpu_spawner.core.model.cluster import Membership, Pod
from gpu_spawner.core.model.reservation import WEEK, Reservation
from gpu_spawner.core.model.workload import Phase, Workload
from gpu_spawner.core.scheduling.admission.budgets import metered
from gpu_spawner.core.scheduling.scheduling_pass import Line, whole_pass
from gpu_spawner.core.scheduling.state.cluster_state import Changes, ClusterState
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats.files import Document, Files
from gpu_spawner.formats.snapshot import build_snapshot
from tests.support.records import changed

_RUNS = 21
_USERS = 200
_BUDGETED_USERS = 5000
_HOUR = 3600


class _Cluster:
    """A busy cluster in which every decision is carried out, evictions included."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._pods = {pod.key: pod for pod in snapshot.pods}
        self._workloads = {workload.key: workload for workload in snapshot.workloads}
        self._state = ClusterState(snapshot)
        self._chance = random.Random(0)
        self._settle()

    def holder_leaves(self) -> tuple[float, float]:
        """The CPU ms until it is decided who starts, and for a pass that gives every place."""
        key = self._chance.choice(sorted(self._state.allocations))
        began = time.process_time()
        Line(self._apply(Changes({key: None}, {key: None})), NOW).decide()
        decided = time.process_time()
        places_in(Line(self._state, NOW).finish())
        explained = time.process_time()
        self._settle()
        return (decided - began) * 1000, (explained - decided) * 1000

    def _settle(self) -> None:
        while (line := Line(self._state, NOW).decide()).admitted or line.victims:
            pods: dict[str, Pod | None] = dict.fromkeys(line.victims)
            workloads: dict[str, Workload | None] = {}
            for key, preemptor in line.victims.items():
                workloads[key] = changed(
                    self._workloads[key], phase=Phase.WAITING, admitted_at=0, was_evicted=True
                )
                workloads[preemptor.key] = changed(preemptor, phase=Phase.PREEMPTING)
            for one in line.admitted:
                [(node, requests)] = line.allocations.by_key[one.key].spots
                workloads[one.key] = changed(one, phase=Phase.RUNNING, admitted_at=NOW)
                pods[one.key] = Pod(
                    one.namespace, one.name, requests, node, member=Membership(one.name)
                )
            self._apply(Changes(pods, workloads))
        # The dispatcher stores these sums whenever their rates change.
        budgets = [metered(self._state, one, NOW) for one in self.snapshot.budgets]
        self.snapshot = replace(self.snapshot, recent_use=line.recent_use, budgets=budgets)

    def _apply(self, changes: Changes) -> ClusterState:
        """As the cache does it, with a new snapshot."""
        for known, differing in ((self._pods, changes.pods), (self._workloads, changes.workloads)):
            known.update(differing)
            for key in [key for key, record in differing.items() if record is None]:
                del known[key]
        lists = {"pods": list(self._pods.values()), "workloads": list(self._workloads.values())}
        self._state = self._state.after(replace(self.snapshot, **lists), changes)
        return self._state


def _busy(node_count: int) -> Snapshot:
    return build_snapshot(Files(Document("", one) for one in busy_cluster.objects(node_count)))


def _shared_fairly(snapshot: Snapshot) -> Snapshot:
    settings = replace(
        snapshot.settings, fair_share_half_life=86400, trusted_user_namespaces=("*",)
    )
    named = [changed(one, user=f"user-{n % _USERS}") for n, one in enumerate(snapshot.workloads)]
    return replace(snapshot, settings=settings, workloads=named)


def _of_many_users(snapshot: Snapshot) -> Snapshot:
    settings = replace(snapshot.settings, trusted_user_namespaces=("*",))
    workloads = enumerate(snapshot.workloads)
    named = [changed(one, user=f"user-{n % _BUDGETED_USERS}") for n, one in workloads]
    return replace(snapshot, settings=settings, workloads=named)


def _budgeted(snapshot: Snapshot, each_user: bool) -> Snapshot:
    """Every team has a weekly budget. Each user has spent some of it, and one in ten all."""
    hours = 1000 if each_user else 1_000_000
    spent = {
        f"user-{n}": Account((1 if n % 10 else hours) * _HOUR, NOW)
        for n in range(_BUDGETED_USERS if each_user else 0)
    }
    budgets = [
        Budget(team, team, hours, Every.WEEK, each_user=each_user, spending=Spending(NOW, spent))
        for team in sorted(snapshot.forest.teams)
    ]
    return replace(snapshot, budgets=budgets)


def _under_budgets(plain: Snapshot) -> None:
    named = _of_many_users(plain)
    for whose, each_user in ((f"each of {_BUDGETED_USERS:,} users", True), ("each team", False)):
        _beside_plain(f"With a budget for {whose}", named, _budgeted(named, each_user), 1.2).show()


def _reserved(snapshot: Snapshot, count: int) -> Snapshot:
    """Weekly windows of two hours, spread evenly. The first opens in an hour."""
    starts = (NOW + _HOUR + n * WEEK // count for n in range(count))
    reservations = [
        Reservation(f"class-{n}", start, 2 * _HOUR, f"team-{n % 10}", 8, weekly=True)
        for n, start in enumerate(starts)
    ]
    return replace(snapshot, reservations=reservations)


def _plain(node_count: int, runs: int) -> Samples:
    samples = Samples(f"{node_count:,} nodes and {2 * node_count:,} waiting (CPU)")
    cluster = _Cluster(_busy(node_count))
    for _ in range(runs):
        decision, places = cluster.holder_leaves()
        samples.add("the decision after a holder leaves (ms)", decision)
        samples.add("a pass with every place, reason and estimate (ms)", places)
        began = time.process_time()
        places_in(whole_pass(replace(cluster.snapshot), NOW))
        samples.add("the same from nothing (ms)", (time.process_time() - began) * 1000)
    return samples


def _beside_plain(title: str, plain: Snapshot, ours: Snapshot, at_most: float | None) -> Samples:
    samples, without, cluster = Samples(f"{title} (CPU)"), _Cluster(plain), _Cluster(ours)
    for _ in range(_RUNS):
        (floor, _), (decision, places) = without.holder_leaves(), cluster.holder_leaves()
        samples.add("the plain decision (ms)", floor)
        samples.add("this decision (ms)", decision, at_most=None if at_most else 500)
        samples.add("as a multiple", decision / floor, at_most=at_most)
        samples.add("a pass with every place (ms)", places)
    return samples


def main() -> None:
    _plain(1000, _RUNS).show()
    _plain(5000, 5).show()
    plain = _busy(1000)
    for title, ours, at_most in (
        ("With --reclaim", replace(plain, reclaim=True), 2),
        ("With fair share", _shared_fairly(plain), 2),
        ("With 10 weekly reservations", _reserved(plain, 10), 2),
        ("With both of those", _reserved(_shared_fairly(plain), 10), 2),
        ("With 1,000 weekly reservations", _reserved(plain, 1000), None),
    ):
        _beside_plain(title, plain, ours, at_most).show()
    _under_budgets(plain)


if __name__ == "__main__":
    main()
