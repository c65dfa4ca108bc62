import time

import pytest
from prometheus_client import CollectorRegistry

from gpu_spawner.core.messages.places import places_in
from gpu_spawner.core.model.budget import Account, Budget, Spending
from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.scheduling_pass import Line
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.queue.metrics import Gauges, TeamMetrics, samples
from tests.support.records import changed, node, pod, quota, snapshot, workload

NOW = 1_800_000_000


def longest_wait(monkeypatch, *workloads, later=0, **fields):
    monkeypatch.setattr(time, "time", lambda: NOW)
    state = ClusterState(snapshot(node("full", gpus=1), pod("full", gpus=1), *workloads, **fields))
    taken = samples(state, places_in(Line(state, NOW, state.served).finish()))
    monkeypatch.setattr(time, "time", lambda: NOW + later)
    families = {family.name: family for family in Gauges(lambda: taken).collect()}
    return families["gpu_spawner_longest_wait_seconds"].samples[0].value


def test_the_longest_wait_grows_while_nothing_changes(monkeypatch):
    line = [workload(gpus=1, created=NOW - waited) for waited in (5, 60, 20)]
    assert longest_wait(monkeypatch, *line, later=7) == 67
    assert longest_wait(monkeypatch, later=7) == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"gpus": 2},
        {"phase": Phase.HELD},
        {"phase": Phase.AWAY},
        {"labels": {"gpu-spawner/job": "7"}},
        {"spare": True},
    ],
    ids=["refused", "held", "submitter-away", "background-job", "spare"],
)
def test_work_whose_wait_is_no_fault_of_the_queue_is_left_out(monkeypatch, fields):
    old = workload(created=NOW - 9000, **({"gpus": 1} | fields))
    assert longest_wait(monkeypatch, old, workload(gpus=1, created=NOW - 5)) == 5


def test_work_that_waits_for_hours_is_left_out(monkeypatch):
    old = workload(gpus=1, created=NOW - 9000)
    assert longest_wait(monkeypatch, old, budgets=[Budget("grant", "default", 0)]) == 0


def test_a_budget_for_each_user_has_one_series_with_the_largest_share():
    used = {"ada": Account(18 * 3600, 1), "bo": Account(2 * 3600, 1)}
    each = Budget("each", "ml", 20, each_user=True, spending=Spending(1, used))
    budgets = [each, Budget("ended", "ml", 5, until=2), Budget("new", "ml", 5)]
    taken = samples(ClusterState(snapshot(budgets=budgets)), {})
    assert [(labels, value) for name, labels, value in taken if name == "budget_used_ratio"] == [
        (["each", "ml"], 0.9),
        (["new", "ml"], 0),
    ]


def test_spare_work_is_not_in_the_length_of_the_line_even_if_it_can_never_run():
    line = workload(gpus=1), workload(gpus=1, spare=True), workload(gpus=2, spare=True)
    state = ClusterState(snapshot(node("full", gpus=1), pod("full", gpus=1), *line))
    taken = samples(state, places_in(Line(state, NOW, state.served).finish()))
    assert sum(value for name, _, value in taken if name == "line_length") == 1


T4 = node("n", gpus=4, labels={"nvidia.com/gpu.product": "Tesla-T4"})
TREE = quota("root", gpus=4), quota("vision", "root", gpus=4)
WAITING = workload(gpus=2, name="job", team="vision", created=900)
RUNNING = changed(WAITING, phase=Phase.RUNNING, admitted_at=1010)
POD = pod("n", gpus=2, member=Membership("job"))


class Scraped:
    def __init__(self):
        self.now, self.registry = 1000, CollectorRegistry()
        self.metrics = TeamMetrics(lambda: self.now)
        self.registry.register(self.metrics)

    def at(self, now, *records, **fields):
        self.now, cluster = now, snapshot(T4, *TREE, *records, **fields)
        self.metrics.note(ClusterState(cluster), cluster.workloads)

    def values(self, team="vision"):
        labels = {"team": team, "model": "Tesla-T4"}
        names = "gpus_held", "gpu_seconds_total", "wait_seconds_count", "wait_seconds_sum"
        return [self.registry.get_sample_value(f"gpu_spawner_{name}", labels) for name in names]


def test_a_run_is_counted_from_its_wait_to_its_end():
    scraped = Scraped()
    scraped.at(1000, WAITING)
    assert scraped.values() == [0, 0, 0, 0]
    scraped.at(1010, RUNNING, POD)
    scraped.at(1020, RUNNING, POD)
    scraped.now = 1030
    assert scraped.values() == [2, 40, 1, 110]
    scraped.at(1040)
    scraped.now = 2000
    assert scraped.values() == [0, 60, 1, 110]


def test_the_gpus_of_spare_work_are_counted_and_its_wait_is_not():
    scraped = Scraped()
    scraped.at(1000, changed(WAITING, spare=True))
    scraped.at(1010, changed(RUNNING, spare=True), POD)
    scraped.now = 1020
    assert scraped.values() == [2, 20, 0, 0]


def test_a_new_process_counts_no_old_wait_and_a_pod_outside_the_queue_has_no_team():
    scraped = Scraped()
    scraped.at(1100, RUNNING, POD, pod("n", gpus=1))
    assert scraped.values() == [2, 0, None, None]
    assert scraped.values(team="") == [1, 0, None, None]


def test_nothing_is_counted_while_the_cluster_is_unseen():
    scraped = Scraped()
    scraped.at(1000, WAITING)
    scraped.at(1010, RUNNING, POD)
    scraped.at(1020, RUNNING, POD, capacity_unseen="down")
    scraped.at(1500, RUNNING, POD)
    assert scraped.values() == [2, 20, 1, 110]
