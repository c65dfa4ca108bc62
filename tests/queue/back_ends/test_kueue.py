"""What we make of the states that Kueue puts work in."""

import json
from copy import deepcopy

import pytest

from gpu_spawner.formats.kueue.workload import pending_path, read_positions
from gpu_spawner.queue import Outcome, QueueError, Request, State, connect
from tests.support import kueue
from tests.support.kueue_states import ADMITTED, MINIMAL, POD_DELETED, POD_WAITS, WAITING
from tests.support.manifests import job, pod, settings
from tests.support.upstream_crds import KUEUE, OURS
from tests.support.waiting import soon, until

GATE_OFF = " (UnadmittedWorkloadsObservability off)"
# For work that may not requeue, as a notebook may not: its state, its reason and its user's words.
STATES = {
    ADMITTED: (State.ADMITTED, "never-fits", "the largest machine has 4"),
    "running": (State.RUNNING, "", ""),
    WAITING: (State.WAITING, "waits-for-quota", "Waiting for quota"),
    WAITING + GATE_OFF: (State.WAITING, "waits-for-quota", "Waiting for quota"),
    POD_WAITS: (State.WAITING, "waits-for-quota", "Waiting for quota"),
    "larger than the quota": (State.WAITING, "over-quota", "may use at most 8"),
    "larger than the quota" + GATE_OFF: (State.WAITING, "over-quota", "may use at most 8"),
    "the LocalQueue does not exist": (State.WAITING, "invalid", "missing does not exist"),
    "the LocalQueue does not exist" + GATE_OFF: (
        State.WAITING,
        "invalid",
        "missing does not exist",
    ),
    "preempted": (State.FAILED, "reclaimed", "a stronger claim"),
    "admitted again: the pod is new": (State.FAILED, "reclaimed", "a stronger claim"),
    POD_DELETED: (State.FAILED, "item-deleted", "removed from the cluster"),
}


@pytest.fixture
async def queue(cluster):
    for number in range(3):
        cluster.add_node(f"gpu-{number}", gpus=4)
    cluster.create_all(*kueue.queues(cluster, "team", 8))
    async with connect(cluster.kubeconfig) as queue:
        yield queue


async def submit(cluster, queue, name, gpus=1, team="team", kind=kueue.WRAPPER, **fields):
    objects = [pod(name, gpus)]
    await queue.submit(
        Request(name=name, namespace=cluster.namespace, objects=objects, team=team, **fields)
    )
    return cluster.get(kind, name)


async def check(cluster, queue, name, state, kind=kueue.WRAPPER):
    spec = state["workload"]["spec"]
    limits = spec["podSets"][0]["template"]["spec"]["containers"][0]["resources"]["limits"]
    gpus = int(limits["nvidia.com/gpu"])
    owner = await submit(cluster, queue, name, gpus, spec["queueName"], kind, requeue=False)
    kueue.play(cluster, state, owner)

    expected, reason, words = STATES[state["state"]]
    progress = await until(queue.follow(name, cluster.namespace), expected, reason=reason)
    assert words in progress.notice


async def test_every_recorded_state_of_a_wrapper(cluster, queue, recorded, subtests):
    assert recorded.keys() == STATES.keys()
    for number, name in enumerate(name for name in STATES if name != POD_WAITS):
        with subtests.test(name):
            await check(cluster, queue, f"work-{number}", recorded[name])


async def test_every_minimal_state_of_a_wrapper(cluster, queue, subtests):
    for number, name in enumerate(name for name in MINIMAL if name != POD_WAITS):
        with subtests.test(name):
            await check(cluster, queue, f"work-{number}", MINIMAL[name])


def test_places_are_read_from_the_visibility_apis_recorded_answer(recorded):
    """Kueue itself serves that API, so here only the parser can be given its answer."""
    answer = recorded[WAITING]["pendingworkloads"]
    assert list(read_positions(json.dumps(answer).encode()).values()) == [1, 2]
    path = f"apis/{answer['apiVersion']}/namespaces/hub/localqueues/team/pendingworkloads"
    assert "/".join(pending_path("hub", "team")) == path


async def test_a_wrapper_is_suspended_has_no_retries_and_waits_for_a_machine(cluster, queue):
    cluster.create(settings(machineTimeout="1h", namespaces="'*': {teams: [team]}"))
    await soon(lambda: queue.cluster.settings.namespaces)

    found = await submit(cluster, queue, "work", team="", time_limit=60)

    labels, annotations = found["metadata"]["labels"], found["metadata"]["annotations"]
    assert found["spec"]["suspend"]
    assert labels[kueue.QUEUE_LABEL] == "team"
    assert labels["kueue.x-k8s.io/max-exec-time-seconds"] == "60"
    assert annotations["workload.codeflare.dev.appwrapper/retryLimit"] == "0"
    assert annotations["workload.codeflare.dev.appwrapper/warmupGracePeriodDuration"] == "4500s"


def being_preempted(states):
    """Kueue takes the admission away only once the pods have gone."""
    state = deepcopy(states[POD_DELETED])
    conditions = states["preempted"]["workload"]["status"]["conditions"]
    state["workload"]["status"]["conditions"] += [c for c in conditions if c["type"] == "Evicted"]
    return state


async def test_a_pod_that_is_seen_to_go_before_its_eviction_is_seen_was_not_deleted(
    cluster, states, relay
):
    cluster.add_node("gpu", gpus=4)
    cluster.create_all(*kueue.queues(cluster, "team", 8))
    async with connect(relay.kubeconfig) as queue:
        owner = await submit(cluster, queue, "work")
        kueue.play(cluster, states["running"], owner)
        updates = queue.follow("work", cluster.namespace)
        await until(updates, State.RUNNING)
        await soon(lambda: queue.find("work", cluster.namespace).workload.admission.admitted_at)

        relay.lagging.add("workloads")
        kueue.play(cluster, being_preempted(states), owner)
        await until(updates, State.WAITING)


async def test_work_that_may_requeue_outlives_preemption_but_not_deactivation(
    cluster, queue, states
):
    owner = await submit(cluster, queue, "work")
    updates = queue.follow("work", cluster.namespace)
    kueue.play(cluster, states["running"], owner)
    await until(updates, State.RUNNING)

    kueue.play(cluster, being_preempted(states), owner)
    await until(updates, State.WAITING)
    kueue.play(cluster, states["preempted"], owner)
    await until(updates, State.WAITING, reason="waits-for-quota", position=1)
    await soon(lambda: not cluster.get("Pod", "work"))
    kueue.play(cluster, states["admitted again: the pod is new"], owner)
    await until(updates, State.RUNNING)

    [workload] = cluster.list("Workload")
    cluster.patch("Workload", workload["metadata"]["name"], {"spec": {"active": False}})
    await until(updates, State.FAILED)


async def test_a_queue_with_no_status_is_no_refusal_but_a_stopped_one_is(cluster, queue, states):
    request = Request(name="a", namespace=cluster.namespace, objects=[pod("a", 1)], team="team")
    assert (await queue.preview(request)).outcome is Outcome.STARTS_NOW
    for name, state in (("early", "the LocalQueue does not exist"), ("later", WAITING)):
        kueue.play(cluster, states[state], await submit(cluster, queue, name))
    # Workloads are seen in the order of their writing.
    await until(queue.follow("later", cluster.namespace), State.WAITING, reason="waits-for-quota")

    updates = queue.follow("early", cluster.namespace)
    assert (await anext(updates)).reason == ""
    cluster.patch("LocalQueue", "team", {"spec": {"stopPolicy": "Hold"}})
    assert "is stopped" in (await until(updates, State.WAITING, reason="invalid")).message


@pytest.mark.parametrize("installed", [(OURS, KUEUE)], ids=["no-wrappers"])
async def test_without_the_wrapper_controller_a_request_is_one_gated_pod(cluster, queue, states):
    await check(cluster, queue, "model", states[POD_WAITS], kind="Pod")
    gates = cluster.get("Pod", "model")["spec"]["schedulingGates"]
    assert gates == [{"name": "kueue.x-k8s.io/admission"}]

    with pytest.raises(QueueError, match="Install the AppWrapper controller"):
        await queue.submit(Request(name="job", namespace=cluster.namespace, objects=[job("job")]))
