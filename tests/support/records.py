"""Core's records, each with only what a test has reason to vary."""

from dataclasses import replace
from itertools import count

from gpu_spawner.core.model.cluster import INSTANCE_TYPE, Machine, Node, Pod, Pool
from gpu_spawner.core.model.constraints import Placement, Requirement, Selector, Volume
from gpu_spawner.core.model.resources import POD_SLOT, Resources, parse_amount, total
from gpu_spawner.core.model.workload import PodSet, Request, Workload
from gpu_spawner.core.quota.owner import TEAM_LABEL
from gpu_spawner.core.quota.tree import QuotaNode, build_forest
from gpu_spawner.core.scaling.pool_nodes import populate
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.admission.judge import judge
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from tests.support.manifests import GPU

NAMESPACE = "hub"
ZONE = "topology.kubernetes.io/zone"

_serial = count(1)


def amounts(gpus=0, cpu=0, memory=0, resources=None):
    named = {GPU: gpus, "cpu": cpu, "memory": memory, **(resources or {})}
    return Resources({name: parse_amount(name, value) for name, value in named.items()}).positive()


def node(name="", *, gpus=0, cpu=8, memory="32Gi", resources=None, **fields):
    allocatable = amounts(gpus, cpu, memory, {"pods": 110, **(resources or {})})
    return Node(name or f"node-{next(_serial)}", allocatable, **fields)


def pod(on="", *, gpus=0, cpu=0, memory=0, resources=None, name="", **fields):
    """A pod that exists, bound to the node named `on`."""
    requests = amounts(gpus, cpu, memory, resources) + POD_SLOT
    return Pod(NAMESPACE, name or f"pod-{next(_serial)}", requests, on, **fields)


def pod_set(
    *, gpus=0, cpu=0, memory=0, resources=None, tolerations=(), node_selector=None, **fields
):
    selectors = (Selector.of_labels(node_selector),) if node_selector else ()
    requests = amounts(gpus, cpu, memory, resources) + POD_SLOT
    return PodSet(requests, placement=Placement(tuple(tolerations), selectors), **fields)


def workload(*pod_sets, gpus=0, cpu=0, memory=0, name="", team="", **fields):
    """With no pod sets, it is one pod that asks for these amounts."""
    pod_sets = pod_sets or (pod_set(gpus=gpus, cpu=cpu, memory=memory),)
    demand = total(one.requests * one.count for one in pod_sets)
    fields = {"labels": {TEAM_LABEL: team} if team else {}} | fields
    asked = Workload(NAMESPACE, name or f"work-{next(_serial)}", Request(pod_sets, demand))
    return changed(asked, **fields)


def changed(work, **fields):
    """Each field is set in whichever part of the workload has it."""
    for name in ("request", "submitter", "queueing", "admission"):
        part = getattr(work, name)
        own = {key: fields.pop(key) for key in list(fields) if key in part.__slots__}
        fields[name] = replace(part, **own)
    return replace(work, **fields)


def quota(name, parent="", *, gpus=0, cpu=0, memory=0, models=None, tree="teams", **fields):
    """One node of a quota tree. With no parent, it is the root."""
    by_model = Resources({f"gpu-model/{model}": n for model, n in (models or {}).items()})
    return QuotaNode(name, amounts(gpus, cpu, memory) + by_model, parent, tree=tree, **fields)


def volume(claim, zone):
    return Volume(claim, Selector(((Requirement(ZONE, "In", (zone,)),),)))


def snapshot(*records, **fields):
    """Takes nodes, pods, workloads, quota nodes and volumes, in any order."""

    def all_of(kind):
        return [record for record in records if isinstance(record, kind)]

    return Snapshot(
        nodes=all_of(Node),
        pods=all_of(Pod),
        workloads=all_of(Workload),
        forest=build_forest(all_of(QuotaNode)),
        volumes={(NAMESPACE, one.claim): one for one in all_of(Volume)},
        **fields,
    )


def allocations_in(cluster, now=0):
    return Allocations(ClusterState(cluster), now)


def verdict(work, cluster):
    """The verdict on a workload, or on one made of a single pod set."""
    return judge(allocations_in(cluster), workload(work) if isinstance(work, PodSet) else work)


def starts_by(line):
    return {key: estimate.at for key, estimate in line.estimates.items()}


def promises(line):
    return {key: one.at for key, one in line.estimates.items() if not one.expected}


def pool(name="pool", *, maximum=4, replicas=0, gpus=0, cpu=8, taints=(), **fields):
    """Its instance type is its name. With `replicas` of None, an autoscaler resizes it."""
    labels = {INSTANCE_TYPE: name}
    shape = node(name, gpus=gpus, cpu=cpu, labels=labels, taints=taints)
    return Pool(f"MachineSet/machines/{name}", name, shape, maximum, replicas, labels, **fields)


def node_of(of, name, **fields):
    return replace(of.shape, name=name, **fields)


def with_nodes(of, *nodes, booting=(), machines=True):
    """The pool with these nodes. `booting` maps machines that have no node to their creation."""
    found = [Machine("machines", f"m-{n.name}", of.key, n.name, n.created) for n in nodes]
    found += [Machine("machines", name, of.key, "", at) for name, at in dict(booting).items()]
    return populate([of], nodes, found if machines else [])[0]


def resized(of, resize):
    return replace(of, replicas=resize.additions.replicas, additions=resize.additions)
