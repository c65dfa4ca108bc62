"""No number that a tenant can write reaches a calculation or a page out of range."""

import json

import pytest

from gpu_spawner.core.model.workload import END_OF_TIME, Phase
from gpu_spawner.formats.appwrapper.gated_pod import GATED_PODS, STATUS_ANNOTATION
from gpu_spawner.formats.appwrapper.wrapper import CONFIRMATION, WRAPPERS
from gpu_spawner.formats.k8s.pod import GATE, GATED_LABEL, PODS
from gpu_spawner.formats.kind import MAX_INT, FormatError
from gpu_spawner.formats.kserve.inference_service import SERVICES
from gpu_spawner.formats.kueue.workload import KUEUE_PODS, TIME_LIMIT_LABEL
from gpu_spawner.formats.settings import SETTINGS
from gpu_spawner.hub.clock import time_of_day
from gpu_spawner.queue import Request
from gpu_spawner.queue.backends.kueue import as_pod
from tests.support.manifests import GPU, job, pod, settings, wrapper

HUGE = 10**12


def scheduled(**scheduling):
    return wrapper("w", schedulingSpec=scheduling)


@pytest.mark.parametrize(
    ("manifest", "field"),
    [
        (scheduled(dispatchDuration={"limit": HUGE}), "dispatchDuration.limit"),
        (scheduled(dispatchDuration={"limit": -HUGE}), "dispatchDuration.limit"),
        (scheduled(requeuing={"timeInSeconds": 10**400}), "timeInSeconds"),
        (scheduled(requeuing={"maxTimeInSeconds": -1}), "maxTimeInSeconds"),
        (scheduled(requeuing={"maxNumRequeuings": HUGE}), "maxNumRequeuings"),
        (scheduled(minAvailable=HUGE), "minAvailable"),
        (wrapper("w", priority=HUGE), "spec.priority"),
        (wrapper("w", job("j", completions=HUGE)), "spec.completions"),
        (wrapper("w", pod("p", initContainers=[{}] * 101)), "spec.initContainers"),
    ],
)
def test_a_number_out_of_range_is_refused_unless_the_work_already_runs(manifest, field):
    assert field in WRAPPERS.from_json(manifest).fault

    status = {"state": "Running", "admittedat": "2026-01-01T00:00:00Z", "numberOfRequeueings": 30}
    work = WRAPPERS.from_json(manifest | {"status": status}).workload
    assert (work.request.fault, len(work.request.items)) == ("", 1)
    assert time_of_day(
        work.admission.admitted_at + (work.request.time_limit or 0) + work.request.start_within
    )


def test_a_forged_status_gives_a_gated_pod_no_advantage():
    forged = {
        "state": "Pending",
        "controllerfirsttimestamp": "0001-01-01T00:00:00+23:00",
        "admittedat": "9999-12-31T23:59:59-23:00",
        "invitedat": "2026-01-01T00:00:00Z",
        "systempriority": 1e300,
        "numberOfRequeueings": -1,
    }
    manifest = pod("p", 1, schedulingGates=[{"name": GATE}])
    manifest["metadata"] |= {
        "creationTimestamp": "2026-01-01T00:00:00Z",
        "labels": {GATED_LABEL: "true"},
        "annotations": {STATUS_ANNOTATION: json.dumps(forged), CONFIRMATION: ""},
    }
    found = GATED_PODS.from_json(manifest)
    work = found.workload
    assert (work.queueing.created - work.queueing.first_seen, work.admission.admitted_at) == (60, 0)
    assert (work.request.priority, found.status.requeues) == (0, 0)
    assert (work.phase, work.submitter.needs_confirmation) == (Phase.WAITING, False)

    manifest["spec"]["schedulingGates"] = []
    assert GATED_PODS.from_json(manifest).workload.admission.admitted_at == END_OF_TIME


def test_a_pod_with_any_number_of_init_containers_still_takes_its_room():
    many = [
        {"restartPolicy": "Always", "resources": {"limits": {f"example.com/r{n}": 1}}}
        for n in range(20_000)
    ]
    requests = PODS.from_json(pod("p", 1, initContainers=many)).requests
    assert (requests[GPU], requests["example.com/r19999"]) == (1, 1)


def test_a_time_limit_under_kueue():
    manifest = pod("p")
    with pytest.raises(FormatError, match="r: time_limit"):
        as_pod(Request(name="r", namespace="n", objects=[manifest], time_limit=HUGE), "queue")
    manifest["metadata"]["labels"] = {TIME_LIMIT_LABEL: "9" * 63}
    assert KUEUE_PODS.from_json(manifest).workload.request.time_limit == MAX_INT


def test_a_time_limit_in_the_settings():
    found = SETTINGS.from_json(settings(timeLimit="999999999d"))
    assert (found.time_limit, "is too long" in found.fault) == (0, True)


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"predictor": {"maxReplicas": HUGE}}, "spec.predictor.maxReplicas"),
        ({"predictor": {"initContainers": [{}] * 101}}, "spec.predictor.initContainers"),
        ({"predictor": {"workerSpec": {"tensorParallelSize": HUGE}}}, "tensorParallelSize"),
        ({"predictor": {}, "canary": [{"trafficPercent": 10**400}]}, "trafficPercent"),
    ],
)
def test_a_models_numbers(spec, field):
    with pytest.raises(FormatError, match=field):
        SERVICES.from_json({"metadata": {"name": "m"}, "spec": spec})
