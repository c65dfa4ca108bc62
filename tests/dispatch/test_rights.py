"""A tenant gains nothing from what they write in or about the dispatcher's own namespace."""

import time

from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.formats import dispatcher_state
from gpu_spawner.formats.k8s.lease import DispatcherScope, Lease
from gpu_spawner.queue import Request, State, connect
from tests.support.dispatcher import reaches
from tests.support.manifests import ALLOW_ANYTHING, job, pod, settings, wrapper
from tests.support.waiting import until

UNSHARED = {"GPU_SPAWNER_SHARE_NAMESPACE": "false"}


def inside(namespace, manifest):
    manifest["metadata"]["namespace"] = namespace
    return manifest


def test_its_own_namespace_is_closed_to_all_but_a_hub(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=2)
    cluster.ensure_namespace("other")
    server = wrapper("server")
    server["metadata"]["labels"] = {"gpu-spawner/hub": "any"}
    cluster.create_all(wrapper("here"), server, inside("other", wrapper("there")))
    start_dispatcher(env=UNSHARED)

    refused = reaches(cluster, "here", reason="invalid")
    assert f"--namespace={cluster.namespace}" in refused["message"]
    reaches(cluster, "there", "other", running=1)
    reaches(cluster, "server", running=1)


def test_from_a_laptop_it_runs_batch_work_in_default(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=1)
    cluster.create(inside("default", wrapper("rules", settings(timeLimit="1s"))))
    cluster.create(inside("default", wrapper("train", job("train", 1))))
    start_dispatcher(env=UNSHARED | {"GPU_SPAWNER_NAMESPACE": "default"})

    reaches(cluster, "train", "default", running=1)
    reaches(cluster, "rules", "default", reason="invalid")


async def test_beside_a_hub_it_keeps_the_hubs_account_and_secrets(cluster, start_dispatcher):
    def mounting(name, secret, **fields):
        return pod(name, volumes=[{"name": "v", "secret": {"secretName": secret}}], **fields)

    cluster.add_node("gpu", gpus=1)
    in_the_hubs_pod = cluster.kubeconfig_for(cluster_rules=[ALLOW_ANYTHING])
    account = in_the_hubs_pod.name
    refused = {
        "account": (pod("a", serviceAccountName=account), "spec.serviceAccountName"),
        "secret": (mounting("b", "hub"), "spec.volumes[0].secret.secretName"),
        "rules": (settings(timeLimit="1s"), "only one Pod"),
    }
    cluster.create_all(*(wrapper(name, held) for name, (held, _) in refused.items()))
    cluster.create(wrapper("server", mounting("server", "datasets")))
    start_dispatcher("--namespace", cluster.namespace, kubeconfig=in_the_hubs_pod, env=UNSHARED)

    reaches(cluster, "server", running=1)
    for name, (_, words) in refused.items():
        assert words in reaches(cluster, name, reason="invalid")["message"]
    async with connect(cluster.kubeconfig) as queue:
        batch = Request(name="train", namespace=cluster.namespace, objects=[job("train", 1)])
        assert (await queue.preview(batch)).outcome is Outcome.INVALID


async def test_a_tenants_lease_and_line_are_not_believed(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=1)
    cluster.ensure_namespace("tenant")
    cluster.create_all(wrapper("holder"), wrapper("next"))
    scope = DispatcherScope(reclaim=True)
    cluster.create(Lease("tenant", "forged", time.time() + 600, 60, scope).manifest())
    cluster.create(
        {"apiVersion": "v1", "kind": "ConfigMap"}
        | dispatcher_state.line_manifest("tenant", "forged", {})
    )

    async with connect(cluster.kubeconfig) as queue:
        progress = queue.follow("next", cluster.namespace)
        await until(progress, State.WAITING, reason="no-dispatcher")
        backend = await queue.selection.choose("tenant")
        assert backend.published("tenant") is None

        start_dispatcher().says("Ignoring the Lease in namespace tenant")
        await until(progress, State.WAITING, position=1)
        assert not backend.scope("tenant").reclaim

    from_default = cluster.plane.write_kubeconfig(cluster.kubeconfig.with_name("admin"))
    async with connect(from_default) as queue:
        await until(queue.follow("next", cluster.namespace), State.WAITING, position=1)
