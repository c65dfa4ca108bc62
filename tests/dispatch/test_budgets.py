"""Budgets, with a real dispatcher."""

import time

import pytest

from gpu_spawner.core.model.budget import Account, Spending
from gpu_spawner.formats.budget import BUDGETS
from gpu_spawner.formats.kind import Kind, Resource
from gpu_spawner.kube.client import Client
from gpu_spawner.kube.cluster import Cluster
from tests.support.budgets import budget, stored
from tests.support.dispatcher import finish, leave_time, reaches, status
from tests.support.manifests import wrapper
from tests.support.waiting import eventually

HOUR = 3600


def limited(name, hours):
    return wrapper(name, schedulingSpec={"dispatchDuration": {"limit": hours * HOUR}})


def set_hours(cluster, hours):
    cluster.patch("Budget", "grant", {"spec": {"hours": hours}})


def test_a_budget_binds_through_a_restart_and_its_edits(cluster, start_dispatcher, subtests):
    cluster.add_node("gpu", gpus=4)
    began = time.time()
    cluster.create_all(budget(hours=3), limited("first", 2))
    dispatcher = start_dispatcher("--reclaim-notice", "1s")
    reaches(cluster, "first", running=1)

    with subtests.test("work waits for hours, and unused time comes back after kill -9"):
        cluster.create(limited("second", 2))
        assert "would fit" in reaches(cluster, "second", reason="over-budget")["message"]
        eventually(lambda: stored(cluster))
        dispatcher.kill()
        finish(cluster, "first")
        cluster.delete("Lease", "gpu-spawner")
        start_dispatcher("--reclaim-notice", "1s")
        reaches(cluster, "second", running=1)
        assert 0 < eventually(lambda: stored(cluster)[""].get("gpuSeconds")) < time.time() - began

    with subtests.test("work with no limit gets what is left, and more after a top-up"):
        cluster.create(wrapper("open"))
        limit = reaches(cluster, "open", running=1)["terms"]["timeLimit"]
        assert HOUR - (time.time() - began) - 1 <= limit < HOUR
        set_hours(cluster, 10)
        leave_time(cluster, "open", 600)
        eventually(lambda: status(cluster, "open")["terms"]["timeLimit"] == limit + HOUR)

    with subtests.test("lowering it stops running work"):
        set_hours(cluster, 0)
        for name in ("open", "second"):
            reaches(cluster, name, state="Failed", reason="over-budget")


def test_a_status_holds_5000_users(cluster):
    now, made = time.time(), BUDGETS.from_json(cluster.create(budget(eachUser=True)))
    spent = {f"first.last{n}@students.example.edu": Account(n + 0.125, now) for n in range(5000)}
    written = {"status": made.with_spending(Spending(now, spent))["status"]}
    cluster.patch("Budget", "grant", written, None, "status")
    assert BUDGETS.from_json(cluster.get("Budget", "grant")).budget.spending.accounts == spent


@pytest.mark.parametrize(
    ("resource", "is_absent"),
    [
        (BUDGETS.resource, False),
        (Resource("gpu-spawner.internal/v1", "Other"), True),
        (Resource("other.internal/v1", "Budget"), True),
    ],
)
async def test_a_missing_right_is_told_from_a_missing_crd(cluster, resource, is_absent):
    kind = Kind(resource, BUDGETS.fields, BUDGETS.read, binds=BUDGETS.binds)
    async with await Client.connect(cluster.kubeconfig_for()) as client, Cluster(client) as seen:
        seen.watch(kind, cluster.namespace)
        await seen.answered()
        assert (seen.absent(kind), bool(seen.trouble(kind))) == (is_absent, not is_absent)
        assert "permission to read budgets" in seen.snapshot().budgets_unseen
