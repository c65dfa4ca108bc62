"""Pools grow for a real shortage and shrink again, on a real control plane."""

import json
import time
from datetime import datetime

import pytest
import yaml

from gpu_spawner.demo.stand_ins import machines, nodes
from gpu_spawner.demo.stand_ins.machines import BOOT_SECONDS, pool_manifest
from gpu_spawner.formats.node_pools import MACHINE_APIS
from tests.compatibility.commands import on_cluster
from tests.support.autoscaler import CSI_ZONE, POOL_LABELS, Autoscaler
from tests.support.dispatcher import condition, finish, reaches, status
from tests.support.manifests import GPU, config_map, pod, quota, settings, wrapper
from tests.support.reserving import event
from tests.support.waiting import eventually

CAPACITY = "capacity.cluster-autoscaler.kubernetes.io"
MACHINE = "Machine.machine.openshift.io"
POOLS = "gpu-spawner-pools"
CLOUD_POOL = "cloud.google.com/gke-nodepool"


def work(name, gpus=1, team=None, **fields):
    tolerant = pod(name, gpus, tolerations=[{"operator": "Exists"}], **fields)
    return wrapper(name, tolerant, team=team)


def sizes(cluster, kind="MachineSet", namespace=None):
    pools = cluster.list(kind, namespace)
    return {pool["metadata"]["name"]: pool["spec"].get("replicas") for pool in pools}


def after_a_pass(cluster, name):
    """Once a later wrapper has been seen, whatever the earlier ones would buy has been bought."""
    for suffix in "ab":
        cluster.create(work(f"{name}-{suffix}", gpus=99))
        eventually(lambda suffix=suffix: status(cluster, f"{name}-{suffix}").get("reason"))


def node_of(cluster, name):
    reaches(cluster, name, running=1)
    return cluster.get("Pod", name)["spec"]["nodeName"]


def test_only_a_real_shortage_grows_instascales_pools(cluster, start_dispatcher, shared):
    case, namespace = shared / "cases/000-scale-up", "openshift-machine-api"
    cluster.ensure_namespace(namespace)
    for name in ("machineset-crd", "nodes", "gpu-nodes", "pools", "fits"):
        cluster.apply(case / f"{name}.yaml")
    start_dispatcher("--scale-up")
    reaches(cluster, "fits", "default", running=3)
    assert set(sizes(cluster, namespace=namespace).values()) == {0}

    before = cluster.plane.api.get(machines.path("machinesets"))["metadata"]["resourceVersion"]
    cluster.apply(case / "too-big.yaml")
    grown = {"m6i-4xlarge": 2, "g4dn-4xlarge": 1}
    eventually(lambda: sizes(cluster, namespace=namespace) == grown)
    pending = cluster.get("AppWrapper", "too-big", "default")
    assert pending["status"]["state"] == "Pending"
    assert "Insufficient resources" in condition(pending["status"], "Backoff")["message"]
    # One etcd orders every write, so versions show which came first.
    changes = cluster.plane.api.watch(machines.path("machinesets"), resourceVersion=before)
    first_growth = int(next(changes)["object"]["metadata"]["resourceVersion"])
    changes.close()
    assert int(pending["metadata"]["resourceVersion"]) < first_growth

    for name, size, gpus in [("a", "m6i", 0), ("b", "m6i", 0), ("c", "g4dn", 1)]:
        labels = {"node.kubernetes.io/instance-type": f"{size}.4xlarge"}
        cluster.add_node(name, cpu="16", memory="64Gi", gpus=gpus, labels=labels)
    reaches(cluster, "too-big", "default", running=3)
    # The scheduler's choice among equal nodes is random, so running does not prove the steering.
    head = cluster.get("Deployment", "too-big-head", "default")["spec"]["template"]["spec"]
    [term] = head["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]
    assert [field["values"] for field in term["preference"]["matchFields"]] == [["c"]]
    assert sizes(cluster, namespace=namespace) == grown


def test_one_pod_buys_one_node_across_a_crash_and_quota_buys_none(
    cluster, start_dispatcher, machine_controller
):
    cluster.create_all(
        pool_manifest("gpu", maximum=4, gpus=1, boot_seconds=3600),
        *quota(1, {"a": 1}),
        work("first", team="a"),
        work("second", team="a"),
    )
    crashing = start_dispatcher("--scale-up")
    eventually(lambda: cluster.list(MACHINE))
    reaches(cluster, "second", reason="waits-for-quota")
    crashing.kill()
    # Otherwise its successor would wait for the Lease to run out.
    cluster.delete("Lease", "gpu-spawner")
    start_dispatcher("--scale-up")
    after_a_pass(cluster, "restarted")
    assert sizes(cluster) == {"gpu": 1}

    booted = {"metadata": {"annotations": {BOOT_SECONDS: "0"}}}
    cluster.patch("MachineSet", "gpu", booted)
    node = node_of(cluster, "first")
    finish(cluster, "first")
    assert node_of(cluster, "second") == node
    assert sizes(cluster) == {"gpu": 1}


@pytest.mark.soak
def test_a_pool_that_delivers_nothing_is_withdrawn_for_another(
    cluster, start_dispatcher, machine_controller
):
    unreadable = pool_manifest("unreadable", maximum=4, gpus=1, boot_seconds=None)
    unreadable["metadata"]["annotations"]["machine.openshift.io/vCPU"] = "eight"
    sold_out = pool_manifest("sold-out", maximum=4, gpus=1, boot_seconds=3600)
    larger = pool_manifest("larger", maximum=4, gpus=2, boot_seconds=None)
    cluster.create_all(unreadable, sold_out, larger, settings(machineTimeout="3s"), work("job"))
    start_dispatcher("--scale-up")

    failure = event(cluster, "ScaleUpFailed")
    cluster.patch("ConfigMap", "gpu-spawner", {"data": {"machineTimeout": "1h"}})
    assert failure["involvedObject"]["name"] == "sold-out"
    eventually(lambda: sizes(cluster) == {"unreadable": 0, "sold-out": 0, "larger": 1})
    eventually(lambda: not cluster.list(MACHINE))
    assert "annotation machine.openshift.io/vCPU" in event(cluster, "Misconfigured")["message"]


def test_only_idle_nodes_that_we_added_are_given_back(
    cluster, start_dispatcher, machine_controller
):
    pool = pool_manifest("gpu", maximum=3, gpus=1, replicas=1, boot_seconds=0)
    cluster.create_all(pool, settings(idleNodeTimeout="1s"), work("on-admins"))
    start_dispatcher("--scale-up")
    admins = node_of(cluster, "on-admins")
    cluster.create_all(work("short"), work("long"))
    short, long = node_of(cluster, "short"), node_of(cluster, "long")

    def node_names():
        return {node["metadata"]["name"] for node in cluster.list("Node")}

    assert node_names() == {admins, short, long}
    # As a give-back leaves it when the write to the pool is refused.
    marks = dict.fromkeys(["gpu-spawner/leaving", "machine.openshift.io/delete-machine"], "true")
    cluster.patch(MACHINE, long, {"metadata": {"annotations": marks}})
    eventually(lambda: not cluster.get(MACHINE, long)["metadata"].get("annotations"))

    finish(cluster, "on-admins")
    finish(cluster, "short")
    eventually(lambda: node_names() == {admins, long})
    finish(cluster, "long")
    eventually(lambda: node_names() == {admins})
    after_a_pass(cluster, "idle")
    assert sizes(cluster) == {"gpu": 1}
    assert not cluster.get("Node", admins)["spec"].get("unschedulable")


@pytest.mark.soak
def test_what_was_stored_of_a_pool_is_tried_once_and_refuses_nothing(
    cluster, start_dispatcher, machine_controller
):
    pool = pool_manifest("gpu", maximum=3, gpus=1, boot_seconds=0)
    found = MACHINE_APIS[0].pools.from_json(cluster.create(pool)).pool
    room, spot = dict(found.shape.allocatable), {"key": "spot", "value": "", "effect": "NoSchedule"}
    stored = {found.key: {"shape": room, "room": room, "labels": {}, "taints": [spot]}}
    remembered = config_map(POOLS, **{"learned.json": json.dumps(stored)})
    cluster.create_all(remembered, settings(idleNodeTimeout="1s"), wrapper("job", gpus=1))
    start_dispatcher("--scale-up")
    reaches(cluster, "job", running=1)
    finish(cluster, "job")
    eventually(lambda: sizes(cluster) == {"gpu": 0} and not cluster.list("Node"))

    # The machine has this much, but its system keeps some.
    cluster.create(work("wide", memory="32Gi"))
    eventually(lambda: "whose latest had" in status(cluster, "wide").get("message", ""))
    eventually(lambda: sizes(cluster) == {"gpu": 0})
    after_a_pass(cluster, "tried")
    assert sizes(cluster) == {"gpu": 0}
    assert status(cluster, "wide")["reason"] == "waits-for-capacity"


def pool_checks(cluster):
    rows = on_cluster("doctor", cluster)
    return {row["result"]: row["message"] for row in rows if row["check"] == "pools"}


def test_doctor_notices_a_separate_management_cluster(cluster):
    cluster.add_node("node")
    made_elsewhere = {"annotations": {"cluster.x-k8s.io/machine": "node-x"}}
    cluster.patch("Node", "node", {"metadata": made_elsewhere})
    assert "separate management cluster" in pool_checks(cluster)["warning"]


def install_cluster_api(cluster):
    definitions = json.dumps({"apiVersion": "v1", "kind": "List", "items": machines.CRDS})
    for old, new in [
        ("machine.openshift.io", "cluster.x-k8s.io"),
        ("MachineSet", "MachineDeployment"),
        ("machinesets", "machinedeployments"),
    ]:
        definitions = definitions.replace(old, new)
    cluster.kubectl("apply", "--filename=-", input=definitions)
    cluster.kubectl("wait", "--for=condition=Established", "--filename=-", input=definitions)


@pytest.mark.soak
def test_a_cluster_api_pool_is_resized_and_its_room_is_remembered_at_zero(
    cluster, start_dispatcher
):
    install_cluster_api(cluster)
    version, machine = {"apiVersion": "cluster.x-k8s.io/v1beta1"}, "Machine.cluster.x-k8s.io"
    shape = {"cpu": "8", "memory": "32Gi", "gpu-count": "1", "gpu-type": GPU}
    annotations = {f"{CAPACITY}/{key}": value for key, value in shape.items()}
    meta = {"name": "gpu", "annotations": annotations | {"gpu-spawner/max-replicas": "2"}}
    pool = version | {"kind": "MachineDeployment", "metadata": meta, "spec": {"replicas": 0}}
    meta["namespace"] = cluster.namespace

    def apply_as_cluster_class(spec):
        how = ("--server-side", "--force-conflicts", "--field-manager=capi-topology")
        cluster.kubectl("apply", *how, "--filename=-", input=json.dumps(pool | {"spec": spec}))

    apply_as_cluster_class({"clusterName": "c", "replicas": 0})
    cluster.create_all(settings(idleNodeTimeout="1s"), work("job"))
    dispatcher = start_dispatcher("--scale-up")
    reaches(cluster, "job", reason="no-gpus")
    assert "spec.topology.workers" in pool_checks(cluster)["failed"]
    assert sizes(cluster, "MachineDeployment") == {"gpu": 0}

    apply_as_cluster_class({"clusterName": "c"})
    eventually(lambda: sizes(cluster, "MachineDeployment") == {"gpu": 1})

    meta = {"name": "gpu-x", "labels": {"cluster.x-k8s.io/deployment-name": "gpu"}}
    cluster.create(version | {"kind": "Machine", "metadata": meta})
    cluster.patch(machine, "gpu-x", {"status": {"nodeRef": {"name": "node"}}}, None, "status")
    assert "not in this cluster" in pool_checks(cluster)["warning"]
    uid = cluster.add_node("node", cpu="7500m", gpus=1)["metadata"]["uid"]
    static = pod("static", cpu="1500m", nodeName="node")
    owner = {"apiVersion": "v1", "kind": "Node", "name": "node", "uid": uid}
    static["metadata"]["ownerReferences"] = [owner]
    cluster.create(static)
    finish(cluster, "job")
    eventually(lambda: sizes(cluster, "MachineDeployment") == {"gpu": 0})
    marks = cluster.get(machine, "gpu-x")["metadata"]["annotations"]
    assert "cluster.x-k8s.io/delete-machine" in marks

    dispatcher.process.terminate()
    dispatcher.process.wait()
    cluster.delete(machine, "gpu-x")
    cluster.delete("Node", "node")
    cluster.create(work("too-wide", cpu="7"))
    start_dispatcher("--scale-up")
    eventually(lambda: sizes(cluster, "MachineDeployment") == {"gpu": 1})
    [learned] = json.loads(cluster.get("ConfigMap", POOLS)["data"]["learned.json"]).values()
    assert learned["room"]["cpu"] == 6000


def test_an_autoscaler_gets_its_pending_pod_whether_or_not_its_pool_is_declared(
    cluster, start_dispatcher
):
    cluster.add_node("system", labels={CLOUD_POOL: "system"})
    cluster.create_all(*quota(2, {"a": 2}), work("undeclared", team="a"))
    start_dispatcher()
    eventually(lambda: cluster.get("Pod", "undeclared"))

    resources = {"cpu": 8, "memory": "32Gi", GPU: 1}
    pool = {"name": "t4", "maxNodes": 4, "resources": resources, "labels": {CLOUD_POOL: "t4"}}
    cluster.create(settings(pools=yaml.safe_dump([pool]), poolsComplete="true"))
    cluster.create(work("wide", gpus=2, team="a"))
    reaches(cluster, "wide", reason="never-fits")
    cluster.create_all(work("declared", team="a"), work("beyond-quota", team="a"))
    reaches(cluster, "declared", canrun=True, reason="needs-scale-up")
    reaches(cluster, "beyond-quota", reason="waits-for-quota")
    assert cluster.get("Pod", "beyond-quota") is None

    for name in "ab":
        cluster.add_node(name, gpus=1, labels={CLOUD_POOL: "t4"}, taints=[nodes.GPU_TAINT])
    assert {node_of(cluster, "undeclared"), node_of(cluster, "declared")} == {"a", "b"}


def home_in(cluster, zone):
    both = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    term = {"matchExpressions": [{"key": CSI_ZONE, "operator": "In", "values": [zone]}]}
    volume = {
        "capacity": {"storage": "1Gi"},
        "hostPath": {"path": "/home"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
    }
    claim = {"volumeName": "home", "resources": {"requests": {"storage": "1Gi"}}}
    for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", claim)):
        header = {"apiVersion": "v1", "kind": kind, "metadata": {"name": "home"}}
        cluster.create(header | {"spec": both | spec})
    eventually(lambda: cluster.get("PersistentVolumeClaim", "home")["status"]["phase"] == "Bound")
    return [{"name": "home", "persistentVolumeClaim": {"claimName": "home"}}]


def test_a_declared_pool_starts_a_machine_by_a_volume_and_its_boot_is_not_on_the_clock(
    cluster, start_dispatcher
):
    resources = {"cpu": 8, "memory": "32Gi", GPU: 1}
    labels = POOL_LABELS | {"topology.kubernetes.io/zone": "b"}
    pool = {"name": "t4", "maxNodes": 1, "resources": resources, "labels": labels}
    job = work("job", volumes=home_in(cluster, "b"))
    job["spec"]["schedulingSpec"] = {"dispatchDuration": {"limit": 3600}}
    cluster.create_all(settings(pools=yaml.safe_dump([pool]), poolsComplete="true"), job)
    with Autoscaler(cluster.plane.api, maximum=1, boot_seconds=3600) as autoscaler:
        start_dispatcher()
        event(cluster, "TriggeredScaleUp")
        assert "startedat" not in reaches(cluster, "job", canrun=True, pending=1)
        booted, autoscaler.boot_seconds = time.time(), 0
        started = datetime.fromisoformat(reaches(cluster, "job", running=1)["startedat"])

    assert cluster.get("Node", "t4-0")["metadata"]["labels"][CSI_ZONE] == "b"
    assert started.timestamp() >= booted
    [holder] = on_cluster("status", cluster)["holders"]
    assert holder["ends_at"] == pytest.approx(started.timestamp() + 3600, abs=0.01)
