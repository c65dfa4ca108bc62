"""The first in line at a pool's largest size, long after every timeout would have passed."""

from dataclasses import replace

import pytest

from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from gpu_spawner.dispatch.assumed import Arrivals
from gpu_spawner.dispatch.transitions import Transitions
from gpu_spawner.formats.appwrapper.status import moment
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS
from gpu_spawner.formats.kind import seconds
from tests.support.manifests import wrapper
from tests.support.records import NAMESPACE, node, pod, snapshot

LATER = 100_000


def next_status(*records, now=LATER, status=(), own_node="", **fields):
    manifest = wrapper(
        "first", schedulingSpec={"minAvailable": 1, "dispatchDuration": {"limit": 5000}}
    )
    manifest["metadata"]["namespace"] = NAMESPACE
    waiting = {"reason": "unknown", "released": True, "ceiling": "old", "admittedat": moment(1)}
    manifest["status"] = {"state": "Running", "canrun": True} | waiting | dict(status)
    first = WRAPPERS.from_json(manifest)
    member = Membership("first", item="Pod/first")
    own = pod(gpus=1, phase="Pending", member=member, unschedulable="full", unschedulable_since=1)
    if own_node:
        records, own = (node(own_node, gpus=1),), pod(own_node, gpus=1, member=member)
    full = node("old", gpus=1), pod("old", gpus=1)
    cluster = replace(snapshot(*full, first.workload, own, *records), autoscaler=True, **fields)
    return Transitions(whole_pass(cluster, now), 60, Arrivals(), {}).admitted(first, {})


@pytest.mark.parametrize("fields", [{}, {"outage": "no nodes"}, {"pools_outage": "no pools"}])
def test_it_stays_at_the_scheduler(fields):
    status = next_status(**fields)
    assert (status.canrun, status.requeues, status.max_size_node) == (True, 0, "old")


def test_when_its_machine_comes_the_usual_timeouts_start_afresh():
    new = node("new", gpus=1, created=LATER)
    status = next_status(new)
    assert (status.canrun, status.max_size_node, seconds(status.admittedat)) == (True, "", LATER)

    assert (
        next_status(new, now=LATER + 1000, status=status.to_json() | {"ceiling": ""}).requeues == 1
    )


@pytest.mark.parametrize(("after", "reason"), [(4999, ""), (5000, "time-limit")])
def test_its_time_limit_counts_from_when_it_got_a_node(after, reason):
    started = {"reason": "", "startedat": moment(LATER)}
    status = next_status(now=LATER + after, status=started, own_node="new")
    assert status.reason == reason
