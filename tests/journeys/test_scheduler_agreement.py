"""On random clusters, the verdict is starts-now exactly when kube-scheduler binds the pod."""

import random
import re
from collections import Counter

import pytest

from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.model.workload import Request, Workload
from gpu_spawner.core.scheduling.admission.judge import judge
from gpu_spawner.demo.stand_ins.nodes import DEVICE_CLASS, slice_manifest
from gpu_spawner.formats.appwrapper.pod_templates import prepare_gpu_pods
from gpu_spawner.formats.k8s.pod_spec import PodSpec
from gpu_spawner.formats.kind import convert
from gpu_spawner.kube.client import Client
from gpu_spawner.kube.cluster import Cluster
from tests.support.claims import (
    MEMORY,
    MIG,
    MIG_CLASS,
    PRODUCT,
    PROFILE,
    SELECTORS,
    VERSIONED,
    card,
    choice,
    claiming,
    dynamic_mig,
    listing,
    template,
)
from tests.support.manifests import GPU, GPU_TAINT, pod_spec
from tests.support.records import ZONE, allocations_in
from tests.support.waiting import eventually, soon

PROBES = 80
NODES = [f"node-{index}" for index in range(5)]
ZONES = ["a", "b", "c"]
CLAIMS = ["by-affinity", "by-label", "anywhere"]
SLICE = "nvidia.com/mig-1g.5gb"
PRIORITY_CLASSES = {
    "placeholder": {"value": -10},
    "high": {"value": 100},
    "patient": {"value": 200, "preemptionPolicy": "Never"},
}
TAINTS = [
    GPU_TAINT,
    {"key": "team", "value": "vision", "effect": "NoSchedule"},
    {"key": "team", "value": "speech", "effect": "NoExecute"},
    {"key": "spot", "effect": "PreferNoSchedule"},
]
TOLERATIONS = [
    {"operator": "Exists"},
    {"key": GPU, "operator": "Exists", "effect": "NoSchedule"},
    {"key": "team", "value": "vision"},
    {"key": "team", "operator": "Exists", "effect": "NoExecute"},
    {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"},
]
EXPRESSIONS = [
    {"key": ZONE, "operator": "In", "values": ["a", "b"]},
    {"key": "generation", "operator": "NotIn", "values": ["3"]},
    {"key": "generation", "operator": "Exists"},
    {"key": "generation", "operator": "DoesNotExist"},
    {"key": "generation", "operator": "Gt", "values": ["3"]},
    {"key": "generation", "operator": "Lt", "values": ["10"]},
]


@pytest.mark.parametrize("seed", range(3))
async def test_starts_now_exactly_when_the_scheduler_binds(cluster, seed):
    dice = Dice(seed)
    add_classes(cluster)
    add_volumes(cluster, dice)
    add_nodes(cluster, dice)
    running = add_bound_pods(cluster, dice)
    present = names(cluster.list("Pod"))
    seen = Counter()

    async with await Client.connect(cluster.kubeconfig) as client, Cluster(client) as view:
        await view.answered()
        for index in range(PROBES):
            await soon(lambda: {one.name for one in view.snapshot().pods} == present)
            name, spec = f"probe-{index}", dice.probe()
            before = view.snapshot()
            admitted = cluster.create(pod(name, spec))["spec"]
            # Only admission knows a RuntimeClass's overhead. The rest we work out as it does.
            asked = spec | {"overhead": admitted.get("overhead")}
            work = Workload(cluster.namespace, name, Request((convert(asked, PodSpec).pod_set(),)))
            verdict = judge(allocations_in(before), work)

            starts = verdict.outcome is Outcome.STARTS_NOW
            bound, said = await decision(cluster, name)
            assert bound == starts, f"We said {verdict}, and the scheduler {said}, for {spec}"

            cluster.delete("Pod", name)
            victims = running.keys() - names(cluster.list("Pod")) if bound else ()
            for victim in sorted(victims):
                cluster.create(running[victim])
            seen["preempts" if victims else verdict.outcome] += 1

    assert seen.keys() == {"starts-now", "preempts", "waits-for-capacity", "never-fits"}, seen


@pytest.mark.parametrize("seed", range(2))
async def test_the_same_holds_for_claims_beside_limits(cluster, seed):
    dice = Dice(seed)
    asks = {
        "one": choice(1),
        "three": choice(3),
        "l4": choice(2, f"{PRODUCT} == 'NVIDIA L4'"),
        "large": choice(1, f"{MEMORY}.compareTo(quantity('40Gi')) >= 0"),
        "absent": choice(1, f"{PRODUCT} == 'Tesla T4'"),
        "five": choice(5),
    }
    cluster.create_all(DEVICE_CLASS, *(template(name, one) for name, one in asks.items()))
    cards = [("NVIDIA L4", "24Gi"), ("NVIDIA H100", "80Gi"), ("NVIDIA L4", "24Gi")]
    for name, kind in zip(NODES, cards, strict=False):
        cluster.create(slice_manifest(name, dice.choice([2, 3, 4]), *kind, generation=2))
        cluster.create(slice_manifest(name, 8, *kind))
        cluster.add_node(name)
    await check_claims(cluster, dice, asks, limits=0.25)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.soak) for n in (1, 2, 3))])
async def test_the_same_holds_for_two_models_on_a_node_and_for_dynamic_mig(cluster, seed):
    asks = {
        "one": choice(1),
        "two": choice(2),
        "large": choice(1, f"{MEMORY}.isGreaterThan(quantity('30Gi'))"),
        "a100": choice(1, f"{PRODUCT}.contains('A100')"),
        "absent": choice(1, f"{MEMORY}.isGreaterThan(quantity('90Gi'))"),
        "any-slice": choice(1, of=MIG),
        "halves": choice(2, f"{PROFILE} == '3g.20gb'", of=MIG),
        "small": choice(1, f"{PROFILE} == '1g.5gb'", of=MIG),
    }
    cluster.create_all(DEVICE_CLASS, MIG_CLASS, *(template(n, one) for n, one in asks.items()))
    cards = card("large", "NVIDIA RTX A6000", "48Gi"), card("small", "Tesla T4", "15Gi")
    cluster.create_all(listing("mixed", *cards), dynamic_mig("cut", 2))
    cluster.add_node("mixed")
    cluster.add_node("cut")
    await check_claims(cluster, Dice(seed), asks)


@pytest.mark.soak
async def test_the_scheduler_reads_selectors_as_we_do(cluster):
    cluster.create_all(DEVICE_CLASS, listing("n", *(VERSIONED | {"name": n} for n in "abcdefghij")))
    cluster.add_node("n")
    for index, (expression, matches) in enumerate(SELECTORS.items()):
        name = f"probe-{index}"
        cluster.create(template(name, choice(1, expression)))
        cluster.create(pod(name, claiming(pod_spec(), name)))
        assert (await decision(cluster, name, "cannot allocate"))[0] is matches, expression


async def check_claims(cluster, dice, asks, limits=0):
    """Try pods that use these templates, or by this chance a limit, one after another."""
    cluster.add_node("plugin", gpus=2)
    cluster.create(pod("last", pod_spec(nodeSelector={"kubernetes.io/hostname": "plugin"})))
    await decision(cluster, "last")
    running, seen = [], Counter()

    def in_step():
        pods, claims = names(cluster.list("Pod")), cluster.list("ResourceClaim")
        held = {f"resourceclaim/{name}" for name in names(claims)}
        owners = {one["metadata"]["ownerReferences"][0]["name"] for one in claims}
        return owners <= pods and {one.name for one in view.snapshot().pods} == pods | held

    async with await Client.connect(cluster.kubeconfig) as client, Cluster(client) as view:
        await view.answered()
        for index in range(30):
            await soon(in_step)
            name, spec = f"probe-{index}", claiming(pod_spec(), dice.choice(list(asks)))
            if dice.chance(limits):
                spec = pod_spec(dice.choice([1, 2, 3]))
            work = Workload(cluster.namespace, name, Request((convert(spec, PodSpec).pod_set(),)))
            verdict = judge(allocations_in(view.snapshot()), view.counted(work))

            cluster.create(pod(name, spec))
            bound, said = await decision(cluster, name, "cannot allocate|Insufficient")
            starts = verdict.outcome is Outcome.STARTS_NOW
            assert bound == starts, f"We said {verdict}, and the scheduler {said}, for {spec}"

            seen[verdict.outcome] += 1
            if bound:
                running.append(name)
            else:
                cluster.delete("Pod", name)
            if len(running) > 4:
                cluster.delete("Pod", running.pop(0))

    assert seen.keys() == {"starts-now", "waits-for-capacity", "never-fits"}, seen


async def decision(cluster, name, final=""):
    """Whether the scheduler bound the pod, and its words. A nomination is not yet a decision."""

    def decided():
        status = cluster.get("Pod", name)["status"]
        for condition in status.get("conditions", ()):
            if condition["type"] == "PodScheduled" and condition["status"] == "True":
                return True, "bound it"
            refused = condition.get("reason") == "Unschedulable"
            if (
                refused
                and re.search(final, condition["message"])
                and "nominatedNodeName" not in status
            ):
                return False, f'said "{condition["message"]}"'
        return None

    return await soon(decided)


def names(objects):
    return {one["metadata"]["name"] for one in objects}


def manifest(api_version, kind, name, labels=None, **fields):
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def pod(name, spec):
    return manifest("v1", "Pod", name, spec={"terminationGracePeriodSeconds": 0, **spec})


def add_classes(cluster):
    for name, fields in PRIORITY_CLASSES.items():
        cluster.create(manifest("scheduling.k8s.io/v1", "PriorityClass", name, **fields))
    overhead = {"podFixed": {"cpu": "750m", "memory": "1Gi"}}
    cluster.create(
        manifest("node.k8s.io/v1", "RuntimeClass", "vm", handler="vm", overhead=overhead)
    )


def add_volumes(cluster, dice):
    zonal = [
        {"matchExpressions": [{"key": ZONE, "operator": "In", "values": [dice.choice(ZONES)]}]}
    ]
    size = {"storage": "1Gi"}
    for claim in CLAIMS:
        both = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
        spec = both | {"capacity": size, "hostPath": {"path": "/home"}}
        spec["claimRef"] = {"namespace": cluster.namespace, "name": claim}
        if claim == "by-affinity":
            spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": zonal}}
        labels = {ZONE: "__".join(dice.sample(ZONES, 2))} if claim == "by-label" else None
        cluster.create(manifest("v1", "PersistentVolume", claim, labels, spec=spec))
        spec = both | {"volumeName": claim, "resources": {"requests": size}}
        cluster.create(manifest("v1", "PersistentVolumeClaim", claim, spec=spec))
    eventually(
        lambda: all(c["status"]["phase"] == "Bound" for c in cluster.list("PersistentVolumeClaim"))
    )


def add_nodes(cluster, dice):
    cordoned = dice.choice(NODES)
    for name in NODES:
        labels = {
            ZONE: dice.choice([*ZONES, None]),
            "generation": dice.choice(["3", "4", "1_0", None]),
        }
        cluster.add_node(
            name,
            cpu=dice.choice(["4", "7500m", "12"]),
            memory=dice.choice(["8Gi", "16G", "24Gi"]),
            gpus=dice.choice([0, 2, 4]),
            labels={key: value for key, value in labels.items() if value},
            taints=dice.sample(TAINTS, dice.choice([0, 0, 1, 2])),
            resources={
                "pods": dice.choice(["3", "4", "110"]),
                "ephemeral-storage": "10Gi",
                SLICE: dice.choice(["0", "3"]),
            },
        )
    cluster.patch("Node", cordoned, {"spec": {"unschedulable": True}})

    # The scheduler learns of nodes in order, so once it has used this one it knows the rest.
    cluster.add_node("last", resources={"pods": "1"})
    only_there = {"kubernetes.io/hostname": "last"}
    cluster.create(pod("last", pod_spec(nodeSelector=only_there, priorityClassName="patient")))
    eventually(lambda: cluster.get("Pod", "last")["spec"].get("nodeName"))


def add_bound_pods(cluster, dice):
    """Returns the manifests of those that are still running, so that victims can be put back."""
    running = {}
    for index in range(3 * len(NODES)):
        # Without this toleration, a NoExecute taint could evict it.
        spec = dice.needs() | {"nodeName": dice.choice(NODES), "tolerations": TOLERATIONS[:1]}
        name = f"bound-{index}"
        cluster.create(pod(name, spec))
        if dice.chance(0.2):
            ended = {"status": {"phase": dice.choice(["Succeeded", "Failed"])}}
            cluster.patch("Pod", name, ended, subresource="status")
        else:
            running[name] = pod(name, spec)
    return running


class Dice(random.Random):
    """Random parts of pod specs. Amounts are coarse, so that exact fits are common."""

    def chance(self, probability):
        return self.random() < probability

    def container(self, name):
        menu = {
            "cpu": (0.7, ["250m", "0.5", "1", "2"]),
            "memory": (0.6, ["512Mi", "1Gi", "2e9", "4Gi"]),
            "ephemeral-storage": (0.2, ["2Gi", "5Gi"]),
            GPU: (0.25, ["1", "1", "2"]),
            SLICE: (0.05, ["1", "2"]),
        }
        amounts = {name: self.choice(sizes) for name, (p, sizes) in menu.items() if self.chance(p)}
        requests = {name: amount for name, amount in amounts.items() if self.chance(0.6)}
        limits = {name: n for name, n in amounts.items() if "/" in name or name not in requests}
        resources = {"requests": requests, "limits": limits}
        return {"name": name, "image": "busybox", "resources": resources}

    def needs(self):
        spec = {
            "containers": [self.container(f"main-{n}") for n in range(self.choice([1, 1, 2]))],
            "initContainers": [
                self.container(f"init-{n}") | {"restartPolicy": self.choice(["Always", None])}
                for n in range(self.choice([0, 0, 1, 2]))
            ],
            "priorityClassName": self.choice([None, None, "placeholder", *PRIORITY_CLASSES]),
            "runtimeClassName": "vm" if self.chance(0.15) else None,
        }
        # The API server wants a pod's own amounts to cover those of its containers.
        if len(spec["containers"] + spec["initContainers"]) <= 2 and self.chance(0.2):
            amounts = self.choice([{"cpu": "4"}, {"memory": "8Gi"}])
            spec["resources"] = {self.choice(["requests", "limits"]): amounts}
        return spec

    def term(self):
        if self.chance(0.2):
            operator, node = self.choice(["In", "NotIn"]), self.choice(NODES)
            return {
                "matchFields": [{"key": "metadata.name", "operator": operator, "values": [node]}]
            }
        return {"matchExpressions": self.sample(EXPRESSIONS, self.choice([0, 1, 1, 1, 2]))}

    def probe(self):
        spec = self.needs() | {"tolerations": self.sample(TOLERATIONS, self.randint(0, 3))}
        prepare_gpu_pods({"spec": spec}, Settings())
        if self.chance(0.2):
            spec["nodeSelector"] = {ZONE: self.choice(ZONES)}
        if self.chance(0.35):
            terms = {"nodeSelectorTerms": [self.term() for _ in range(self.randint(1, 2))]}
            required = {"requiredDuringSchedulingIgnoredDuringExecution": terms}
            spec["affinity"] = {"nodeAffinity": required}
        if self.chance(0.3):
            claim = {"claimName": self.choice(CLAIMS)}
            spec["volumes"] = [{"name": "home", "persistentVolumeClaim": claim}]
        return spec
