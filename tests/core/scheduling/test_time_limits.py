from dataclasses import replace

import pytest

from gpu_spawner.core.model.cluster import Membership
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.model.workload import Item, Phase
from gpu_spawner.core.quota.owner import HUB_LABEL
from gpu_spawner.core.scheduling.queries.extension import Bound, Extension, extension
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from gpu_spawner.core.scheduling.time_limits import with_default_limit
from tests.support.records import node, pod, snapshot, starts_by, verdict, workload

HOUR, NOW = 3600, 100_000
JOB, POD = (Item("batch/v1", "Job", "job"),), (Item("v1", "Pod", "pod"),)
BOTH = Settings(batch_time_limit=HOUR, max_batch_time_limit=2 * HOUR)
HUB = {HUB_LABEL: "hub"}


@pytest.mark.parametrize(
    ("settings", "fields", "limit"),
    [
        pytest.param(Settings(), {}, None, id="nothing is set"),
        pytest.param(BOTH, {}, HOUR, id="the default"),
        pytest.param(BOTH, {"time_limit": 2 * HOUR}, 2 * HOUR, id="its own"),
        pytest.param(Settings(max_batch_time_limit=60), {}, 60, id="only a longest"),
        pytest.param(replace(BOTH, max_batch_time_limit=60), {}, 60, id="a default over that"),
        pytest.param(BOTH, {"phase": Phase.RUNNING}, None, id="it runs already"),
        pytest.param(BOTH, {"items": POD, "labels": HUB}, None, id="a hub's server"),
        pytest.param(
            replace(BOTH, hub_namespaces=("jhub",)),
            {"items": POD, "labels": HUB},
            HOUR,
            id="a hub's label where no hub's servers run",
        ),
        pytest.param(BOTH, {"labels": HUB}, HOUR, id="a Job with a hub's label"),
        pytest.param(BOTH, {"items": (), "exists": True}, None, id="a model's replica"),
    ],
)
def test_which_limit_applies(settings, fields, limit):
    work = workload(gpus=1, **{"items": JOB} | fields)
    assert with_default_limit(work, snapshot(settings=settings)).request.time_limit == limit


def test_more_than_the_longest_is_refused_only_by_our_dispatcher():
    cluster = snapshot(node(gpus=1), settings=BOTH)
    longest, more = (workload(gpus=1, items=JOB, time_limit=2 * HOUR + n) for n in (0, 1))
    assert verdict(longest, cluster).outcome is Outcome.STARTS_NOW
    assert verdict(more, cluster).outcome is Outcome.INVALID
    assert verdict(more, replace(cluster, limits_batch=False)).outcome is Outcome.STARTS_NOW


def running(limit):
    work = workload(gpus=1, items=JOB, phase=Phase.RUNNING, admitted_at=NOW, time_limit=limit)
    return work, pod("n", gpus=1, member=Membership(work.name))


@pytest.mark.parametrize(("settings", "estimated"), [(Settings(), False), (BOTH, True)])
def test_the_default_gives_an_estimate_to_those_behind(settings, estimated):
    job, behind = workload(gpus=1, items=JOB, created=NOW - 1), workload(gpus=1, created=NOW)
    cluster = snapshot(node("n", gpus=1), *running(HOUR), job, behind, settings=settings)
    assert (behind.key in starts_by(whole_pass(cluster, NOW))) is estimated


@pytest.mark.parametrize(("limit", "added"), [(2 * HOUR - 60, 60), (2 * HOUR, 0), (3 * HOUR, 0)])
def test_extensions_stop_at_the_longest(limit, added):
    work, its_pod = running(limit)
    line = whole_pass(snapshot(node("n", gpus=1), work, its_pod, settings=BOTH), NOW)
    assert extension(line, work.key) == Extension(added, Bound.BATCH_LIMIT)
