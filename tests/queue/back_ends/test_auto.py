"""Which back end is chosen, and what becomes of work when the choice changes."""

import logging
import math
import socket

import pytest

from gpu_spawner.demo.process import LOOPBACK
from gpu_spawner.kube import credentials
from gpu_spawner.kube.client import Client
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.queue import Outcome, Queue, QueueError, Request, State, connect
from tests.support import kueue
from tests.support.dispatcher import finish, reaches, status
from tests.support.kueue_states import WAITING
from tests.support.manifests import job, pod, settings, wrapper
from tests.support.upstream_crds import KUEUE, MCAD_1_40, OURS
from tests.support.waiting import soon, until

READ = {"apiGroups": ["*"], "resources": ["*"], "verbs": ["list", "watch"]}


def may_create(*groups):
    resources = ["appwrappers", "pods"]
    return [{"apiGroups": [one], "resources": resources, "verbs": ["create"]} for one in groups]


def request(cluster, name="work"):
    return Request(name=name, namespace=cluster.namespace, objects=[pod(name, 1)])


async def test_it_takes_the_first_that_it_may_use_and_says_why_once(cluster, caplog):
    caplog.set_level(logging.INFO, "gpu_spawner.queue")
    cluster.create(kueue.local_queue("default", "any"))
    groups = ["workload.codeflare.dev", "", "mcad.ibm.com"]

    for first in range(len(groups) + 1):
        async with connect(cluster.kubeconfig_for(may_create(*groups[first:]), [READ])) as queue:
            for _ in range(2):
                refusal = (await queue.selection.choose(cluster.namespace)).refusal

    assert [line.partition(" uses ")[2] for line in caplog.messages] == [
        "Kueue, with AppWrappers, because it has a LocalQueue.",
        "Kueue, with labelled pods, because it has a LocalQueue.",
        "the built-in dispatcher, because the AppWrapper CRD is ours.",
        f"no queue, because of missing rights. {refusal}",
    ]


async def test_a_refusal_is_made_once_and_costs_other_namespaces_nothing(cluster, monkeypatch):
    monkeypatch.setattr("gpu_spawner.queue.backends.selection._PROBES_LAST", math.inf)
    account = cluster.kubeconfig_for(may_create("mcad.ibm.com"), [READ])
    async with connect(account) as queue:
        choose, client, asked = queue.selection.choose, queue.cluster.client, []
        may = client.may

        async def counting(verb, resource, namespace):
            asked.append(namespace)
            return await may(verb, resource, namespace)

        monkeypatch.setattr(client, "may", counting)
        assert (await choose(cluster.namespace)).usable
        refused = await choose("default")

        assert refused.refusal
        assert await choose("default") is refused
        assert (await choose(cluster.namespace)).usable
        # Only the refused one is asked about again, so that a right counts once it is granted.
        assert asked == [cluster.namespace, "default", "default"]


async def test_a_command_in_the_hubs_pod_is_told_to_name_the_hubs_namespace(
    cluster, monkeypatch, tmp_path
):
    (in_pod := tmp_path / "namespace").write_text("jhub")
    monkeypatch.setattr(credentials, "_POD_NAMESPACE", in_pod)
    monkeypatch.setenv("GPU_SPAWNER_NAMESPACE", "gpu-spawner")

    async with connect(cluster.kubeconfig_for([], [READ])) as queue:
        assert "`--namespace jhub`" in (await queue.selection.choose("gpu-spawner")).refusal
        assert "entry of `hubs`" in (await queue.selection.choose("jhub")).refusal


@pytest.mark.parametrize("installed", [(KUEUE,)], ids=["kueue"])
async def test_a_kueue_that_we_may_not_read_is_ours_only_beside_our_chart(cluster, monkeypatch):
    account = cluster.kubeconfig_for(may_create(""))
    async with connect(account) as queue:
        assert not (await queue.selection.choose(cluster.namespace)).queues

    monkeypatch.setenv("GPU_SPAWNER_NAMESPACE", "gpu-spawner")
    async with connect(account) as queue:
        assert (await queue.preview(request(cluster))).outcome is Outcome.INVALID
        with pytest.raises(QueueError, match=f"serviceAccount: {account.name}"):
            await queue.submit(request(cluster))


@pytest.fixture
def dead_end():
    """An address of our own at which nothing listens. Restarting the API server is far slower."""
    with socket.socket() as held:
        held.bind((LOOPBACK, 0))
        yield f"https://{LOOPBACK}:{held.getsockname()[1]}"


async def test_a_probe_with_no_answer_picks_nothing_and_is_tried_again(
    cluster, dead_end, monkeypatch
):
    # After an outage a cache waits this long before it believes that a kind is not served.
    monkeypatch.setattr("gpu_spawner.kube.cache._DOUBT_FOR", 0)
    configuration = await credentials.load(cluster.kubeconfig)
    configuration.host = dead_end
    async with Client(configuration, cluster.namespace) as client, Cluster(client) as view:
        queue = Queue(view)
        await view.answered()
        assert (await queue.selection.choose(cluster.namespace)).name == "undecided"
        assert queue.selection.for_pods(cluster.namespace).name == "undecided"
        with pytest.raises(QueueError, match="did not say which queue"):
            await queue.submit(request(cluster))

        configuration.host = cluster.plane.url

        async def is_builtin():
            return (await queue.selection.choose(cluster.namespace)).name == "builtin"

        await soon(is_builtin)


async def test_rights_in_one_namespace_are_enough_under_kueue(cluster, states):
    cluster.add_node("gpu", gpus=1)
    cluster.create_all(*kueue.queues(cluster, "default", 1))
    submit = {"apiGroups": ["workload.codeflare.dev"], "resources": ["appwrappers"]}
    rules = [
        submit | {"verbs": ["get", "list", "watch", "create", "delete"]},
        READ | {"apiGroups": ["kueue.x-k8s.io"], "resources": ["localqueues", "workloads"]},
        READ | {"apiGroups": [""], "resources": ["pods", "configmaps"]},
    ]
    async with connect(cluster.kubeconfig_for(rules)) as queue:
        assert (await queue.preview(request(cluster))).outcome is Outcome.UNKNOWN
        await queue.submit(request(cluster))
        updates, owner = queue.follow("work", cluster.namespace), cluster.get(kueue.WRAPPER, "work")
        kueue.play(cluster, states[WAITING], owner)
        await until(updates, State.WAITING, reason="waits-for-quota", position=1)
        kueue.play(cluster, states["running"], owner)
        await until(updates, State.RUNNING)
        await queue.cancel("work", cluster.namespace)
    assert cluster.list(kueue.WRAPPER) == []


async def test_after_a_switch_our_dispatcher_only_sees_out_what_it_admitted(
    cluster, start_dispatcher
):
    cluster.add_node("gpu", gpus=1)
    cluster.create(wrapper("old", job("old", 1)))
    start_dispatcher()
    reaches(cluster, "old", running=1)
    async with connect(cluster.kubeconfig) as queue:
        await queue.submit(request(cluster))
        reaches(cluster, "work", reason="waits-for-capacity")

        cluster.create(settings(backend="kueue"))
        await soon(lambda: queue.cluster.settings.backend == "kueue")
        finish(cluster, "old")
        reaches(cluster, "old", state="Completed")
        assert status(cluster, "work")["state"] == "Pending"

        await queue.submit(request(cluster))
    assert cluster.get("AppWrapper", "work") is None
    assert cluster.get(kueue.WRAPPER, "work")
    assert cluster.get("Pod", "work") is None


@pytest.mark.parametrize("installed", [(OURS, MCAD_1_40)], ids=["ours-and-mcad"])
async def test_a_named_back_end_is_used_or_nothing_is(cluster):
    cluster.create(settings())
    async with connect(cluster.kubeconfig) as queue:
        for named, chosen in (("auto", "builtin"), ("mcad", "mcad"), ("kueue", "undecided")):
            cluster.patch("ConfigMap", "gpu-spawner", {"data": {"backend": named}})
            await soon(lambda named=named: queue.cluster.settings.backend == named)
            assert (await queue.selection.choose(cluster.namespace)).name == chosen

        assert "Install Kueue" in queue.selection.unmet(cluster.namespace)
        with pytest.raises(QueueError, match='"kueue" is not installed'):
            await queue.submit(request(cluster))
