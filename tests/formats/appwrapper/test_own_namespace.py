"""What a wrapper may hold in the namespace of the settings and the Lease."""

import pytest
from kubernetes_asyncio.client import ApiClient
from kubespawner.objects import make_pod

from gpu_spawner.core.quota.validity import Allows, OwnNamespace
from gpu_spawner.formats import dispatcher_state, settings
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS
from tests.support.manifests import config_map, job, pod, wrapper

HELD = frozenset({"ServiceAccount/hub", "ServiceAccount/default", "Secret/hub"})
KEY = {"name": "hub", "key": "token"}


def objection(allows, *objects, own="default"):
    return OwnNamespace(own, allows, HELD).objection(
        WRAPPERS.from_json(wrapper("work", *objects)).workload, from_a_hub=False
    )


def server(**fields):
    return pod("server", **{"automountServiceAccountToken": False} | fields)


def sidecar(**fields):
    return {"initContainers": [{"name": "side", "image": "busybox", **fields}]}


def volume(**source):
    return {"volumes": [{"name": "v", **source}]}


@pytest.mark.parametrize(
    ("allows", "objects", "field"),
    [
        (Allows.NOTHING, [server()], "metadata.namespace"),
        (Allows.SERVERS, [server()], ""),
        (Allows.SERVERS, [job("train", serviceAccountName="a")], "spec.resources.GenericItems"),
        (Allows.SERVERS, [server(), config_map("notes")], "spec.resources.GenericItems"),
        (Allows.ANY_WORK, [job("train", serviceAccountName="a"), config_map("notes")], ""),
    ],
)
def test_it_takes_only_the_work_that_the_admin_put_there(allows, objects, field):
    assert objection(allows, *objects).partition(":")[0] == field
    assert objection(allows, *objects, own="elsewhere") == ""


@pytest.mark.parametrize(
    "name", [settings.NAME, dispatcher_state.LINE_NAME, dispatcher_state.LEARNED_NAME]
)
def test_no_wrapper_creates_our_config_maps(name):
    found = objection(Allows.ANY_WORK, server(), config_map(name))
    assert f"[1].generictemplate.metadata.name: ConfigMap/{name} belongs" in found


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"serviceAccountName": "hub"}, "serviceAccountName"),
        ({"serviceAccountName": "", "serviceAccount": "hub"}, "serviceAccount"),
        ({"serviceAccountName": "gpu-spawner-webhook"}, "serviceAccountName"),
        ({"automountServiceAccountToken": None}, "serviceAccountName"),
        (volume(projected={"sources": [{"serviceAccountToken": {}}]}), "serviceAccountName"),
        (volume(secret={"secretName": "hub"}), "secret.secretName"),
        (volume(secret={"secretName": "gpu-spawner-webhook"}), "secret.secretName"),
        (volume(projected={"sources": [{"secret": {"name": "hub"}}]}), "secret.name"),
        (volume(csi={"nodePublishSecretRef": {"name": "hub"}}), "nodePublishSecretRef.name"),
        (sidecar(envFrom=[{"secretRef": {"name": "hub"}}]), "envFrom[0].secretRef.name"),
        (sidecar(env=[{"name": "A", "valueFrom": {"secretKeyRef": KEY}}]), "secretKeyRef.name"),
    ],
)
def test_no_pod_holds_our_account_or_secrets(fields, named):
    assert f".{named}: " in objection(Allows.SERVERS, server(**fields))
    batch = job("train", **{"automountServiceAccountToken": False} | fields)
    assert f".{named}: " in objection(Allows.ANY_WORK, batch)


@pytest.mark.parametrize("account", [None, "notebook"])
async def test_kubespawners_pods_are_let_in(account):
    made = make_pod(
        name="jupyter-ada",
        cmd=["jupyterhub-singleuser"],
        port=8888,
        image="notebook",
        image_pull_policy="IfNotPresent",
        image_pull_secrets=["hub"],
        service_account=account,
        volumes=[{"name": "hub", "secret": {"secretName": "datasets"}}],
        extra_containers=[{"name": "hub", "image": "proxy"}],
    )
    async with ApiClient() as client:
        assert objection(Allows.SERVERS, client.sanitize_for_serialization(made)) == ""
