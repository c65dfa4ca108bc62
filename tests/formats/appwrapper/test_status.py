"""What was admitted is what runs."""

from dataclasses import replace

import msgspec
import pytest

from gpu_spawner.core.model.verdict import STARTS_NOW
from gpu_spawner.core.scheduling.endings import Cause, Ending, outgrows
from gpu_spawner.dispatch import statuses
from gpu_spawner.formats.appwrapper import pod_templates
from gpu_spawner.formats.appwrapper.wrapper import REQUEUE, WRAPPERS, item_kind
from gpu_spawner.formats.k8s.pod import WRAPPER_LABEL
from gpu_spawner.formats.kind import Resource
from tests.compatibility.samples import stored
from tests.support.manifests import GPU, GPU_TAINT, config_map, job, pod, pod_spec, wrapper

PLACED = {"tolerations": [GPU_TAINT], "nodeSelector": {"zone": "a"}, "priorityClassName": "low"}
ORIGINAL = wrapper(
    "w",
    job("j", 1, parallelism=2, completions=6, automountServiceAccountToken=False, **PLACED),
    config_map("c"),
    team="vision",
    annotations={REQUEUE: "false"},
    priority=3,
    schedulingSpec={
        "minAvailable": 2,
        "dispatchDuration": {"limit": 60},
        "requeuing": {"timeInSeconds": 7, "maxNumRequeuings": 2},
    },
)


def read(manifest, status):
    return WRAPPERS.from_json(
        manifest | {"status": msgspec.json.decode(msgspec.json.encode(status))}
    )


def admission(manifest):
    waiting = WRAPPERS.from_json(manifest)
    return statuses.admitted(waiting.status, waiting, STARTS_NOW, (("teams", "vision"),), 100)


@pytest.mark.parametrize(
    "edited",
    [
        wrapper("w", job("j", 1, parallelism=9), team="speech", priority=99),
        wrapper("w", pod("other", 8)),
        wrapper("w", pod("unreadable", memory="lots")),
    ],
)
def test_an_edit_after_admission_changes_nothing(edited):
    before, after = WRAPPERS.from_json(ORIGINAL), read(edited, admission(ORIGINAL))
    work = after.workload
    recorded = {name: getattr(work, name) for name in ("phase", "admission", "queueing")}
    assert replace(before.workload, **recorded) == work
    assert (after.workload.submitter.requeues, after.max_requeues) == (False, 2)


def test_an_edit_counts_once_it_is_queued_again():
    running = read(ORIGINAL, admission(ORIGINAL))
    requeued = statuses.ended(running.status, running, Ending(Cause.UNSCHEDULABLE), 200)
    work = read(wrapper("w", pod("other", 8)), requeued).workload
    assert ([item.name for item in work.request.items], work.request.time_limit) == (
        ["other"],
        None,
    )


def test_what_the_first_release_admitted_is_fixed_as_it_stands_and_never_scaled_back():
    manifest = stored("AppWrapper", "jupyter-ada")
    before = WRAPPERS.from_json(manifest)
    after = read(manifest | {"spec": ORIGINAL["spec"]}, statuses.with_terms(before))
    assert after.workload.request.pod_sets == before.workload.request.pod_sets
    assert after.workload.request.time_limit == 8 * 3600
    assert [item.largest for item in after.workload.request.items] == [None]


DASK = {
    "apiVersion": "kubernetes.dask.org/v1",
    "kind": "DaskCluster",
    "metadata": {"name": "d"},
    "spec": {"worker": {"replicas": 8, "spec": pod_spec(1)}},
}


@pytest.mark.parametrize(
    ("manifest", "largest"),
    [
        (DASK, None),
        (wrapper("inner", DASK), {GPU: 1}),
        (wrapper("inner", DASK | {"apiVersion": "example.com/v1"}), {GPU: 1}),
    ],
)
def test_work_that_an_earlier_release_counted_as_less_has_not_grown(manifest, largest):
    stored_status = msgspec.to_builtins(admission(wrapper("w", pod("p", 1)))) | {"generation": 1}
    name, kind = manifest["metadata"]["name"], Resource(manifest["apiVersion"], manifest["kind"])
    stored_status["terms"]["items"] = [
        {"apiVersion": kind.api_version, "kind": kind.kind, "name": name, "largest": largest}
    ]
    unedited = wrapper("w", manifest)
    unedited["metadata"]["generation"] = 1
    request = read(unedited, stored_status).workload.request
    assert (request.fault, request.demand[GPU]) == ("", 1)
    assert not outgrows(request.items[0], item_kind(kind).from_json(manifest).largest)


@pytest.mark.parametrize(
    ("live", "marked", "grown"),
    [
        pytest.param(job("j", 1, 2), True, False, id="as admitted"),
        pytest.param(job("j", 1, 1), True, False, id="scaled down"),
        pytest.param(job("j", 1, 2, cpu=4), True, False, id="a webhook added CPU"),
        pytest.param(job("j", 1, 3), True, True, id="more pods"),
        pytest.param(job("j", 0, 3), True, True, id="more pods without GPUs"),
        pytest.param(job("j", 2, 2), True, True, id="larger pods"),
        pytest.param(job("j", 1, 10**6), True, True, id="past counting"),
        pytest.param(job("j", 1, 2), False, True, id="pods that we could not tell"),
    ],
)
def test_an_object_is_held_to_what_was_admitted(live, marked, grown):
    pod_templates.mark(live, {WRAPPER_LABEL: "w"}, {})
    if not marked:
        del live["spec"]["template"]["metadata"]
    item = read(ORIGINAL, admission(ORIGINAL)).workload.request.items[0]
    found = item_kind(Resource("batch/v1", "Job", "jobs")).from_json(live)
    assert outgrows(item, found.largest) is grown
