"""Node pools that we can resize, and the signs of an autoscaler that resizes others."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from gpu_spawner.core.fit.nodes import HOSTNAME, OUR_HOSTNAME
from gpu_spawner.core.model.cluster import INSTANCE_TYPE, Additions, Machine, Node, Pool
from gpu_spawner.core.model.constraints import Taint
from gpu_spawner.core.model.gpus import NVIDIA
from gpu_spawner.core.model.resources import CPU, MEMORY, PODS, Resources, parse_amount
from gpu_spawner.formats.k8s import node
from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS
from gpu_spawner.formats.k8s.event import EVENTS
from gpu_spawner.formats.kind import (
    Fields,
    FormatError,
    Json,
    Kind,
    Meta,
    Object,
    Owner,
    Resource,
    Scalar,
    decode_json,
    seconds,
    texts,
)

T = TypeVar("T")

MAX_REPLICAS_ANNOTATION = "gpu-spawner/max-replicas"
_ADDITIONS = "gpu-spawner/additions"
# Cluster API names a node's Machine in this annotation, whichever cluster that Machine is in.
MACHINE_OF_NODE = "cluster.x-k8s.io/machine"

_CAPACITY = "capacity.cluster-autoscaler.kubernetes.io/"
_OPENSHIFT = "machine.openshift.io/"
_STORAGE = "ephemeral-storage"
# Generous amounts for what a pool's definition may leave out, so that these never stop it from
# growing. They are replaced once a real node has been seen.
UNSTATED = {PODS: 110, _STORAGE: 2**50}
USUAL_LABELS = {"kubernetes.io/os": "linux"}


class _NodeMeta(Fields):
    labels: dict[str, Scalar] = {}


class _ProviderSpec(Fields):
    value: Json = {}


class _MachineSpec(Fields):
    metadata: _NodeMeta = msgspec.field(default_factory=_NodeMeta)
    taints: list[node.Taint] = []
    provider_spec: _ProviderSpec = msgspec.field(default_factory=_ProviderSpec)


class _Template(Fields):
    spec: _MachineSpec = msgspec.field(default_factory=_MachineSpec)


class _Spec(Fields):
    replicas: int = 0
    template: _Template = msgspec.field(default_factory=_Template)


class _Writer(Fields):
    manager: str = ""
    fields_v1: dict[str, Json] = {}


class _PoolMeta(Meta):
    managed_fields: list[_Writer] = []


class _Pool(Object):
    metadata: _PoolMeta = msgspec.field(default_factory=_PoolMeta)
    spec: _Spec = msgspec.field(default_factory=_Spec)


@dataclass(frozen=True, slots=True)
class PoolObject:
    """An OpenShift MachineSet or a Cluster API MachineDeployment."""

    meta: Meta
    pool: Pool | None  # None for one that is not ours to resize
    autoscaled: bool

    @property
    def fault(self) -> str:
        return self.pool.fault if self.pool else ""


def _pool_kind(api_version: str, kind: str) -> Kind[PoolObject]:
    def read(found: _Pool) -> PoolObject | None:
        meta = found.metadata
        autoscaled = any(key.endswith("autoscaler-node-group-max-size") for key in meta.annotations)
        if MAX_REPLICAS_ANNOTATION not in meta.annotations or meta.deletion_timestamp:
            return PoolObject(meta, None, autoscaled) if autoscaled else None
        key, replicas = f"{kind}/{meta.key}", found.spec.replicas
        try:
            _check_size_is_free(meta)
            maximum = _annotated(meta, [MAX_REPLICAS_ANNOTATION], _whole)
            shape = _shape(found)
            selector = {k: v for k, v in shape.labels.items() if k == INSTANCE_TYPE}
            pool = Pool(key, meta.name, shape, maximum, replicas, selector, _additions(meta))
        except FormatError as error:
            fault = f"{kind} {meta.key}: {error} Until then it is left alone."
            pool = Pool(key, meta.name, Node(meta.name, Resources()), 0, replicas, fault=fault)
        return PoolObject(meta, pool, autoscaled)

    return Kind(Resource(api_version, kind), _Pool, read, optional=True)


def _check_size_is_free(meta: _PoolMeta) -> None:
    """Refuse a pool whose size a ClusterClass's topology states: Cluster API would put it back."""
    for writer in meta.managed_fields:
        if writer.manager == "capi-topology" and "f:replicas" in writer.fields_v1.get("f:spec", ()):
            raise FormatError(
                "spec.replicas is set by its Cluster, which would undo any change. Remove "
                "`replicas` from its entry in the Cluster's spec.topology.workers."
            )


def _annotated(
    meta: Meta, keys: list[str], read: Callable[[str], T], default: T | None = None
) -> T:
    """Return the value of the first of these annotations that is set."""
    for key in keys:
        if written := meta.annotation(key).strip():
            try:
                return read(f"{_whole(written)}Mi" if key.endswith("memoryMb") else written)
            except ValueError as error:
                raise FormatError(f"annotation {key}: {error}") from None
    if default is None:
        raise FormatError(f"annotation {' or '.join(keys)} is missing. Set it.")
    return default


def _whole(written: str) -> int:
    if not written.isdecimal():
        raise ValueError(f'"{written}" is not a whole number. Write one such as 4.')
    return int(written)


def _shape(pool: _Pool) -> Node:
    meta, spec = pool.metadata, pool.spec.template.spec

    def amount(resource: str, keys: list[str], default: int | None = None) -> int:
        def read(written: str) -> int:
            found = parse_amount(resource, written)
            if not found and default is None:
                raise ValueError(f"a machine cannot have no {resource}. Write what one has.")
            return found

        return _annotated(meta, keys, read, default)

    gpu = meta.annotation(f"{_CAPACITY}gpu-type").strip() or NVIDIA
    allocatable = {
        CPU: amount(CPU, [f"{_CAPACITY}cpu", f"{_OPENSHIFT}vCPU"]),
        MEMORY: amount(MEMORY, [f"{_CAPACITY}memory", f"{_OPENSHIFT}memoryMb"]),
        gpu: amount(gpu, [f"{_CAPACITY}gpu-count", f"{_OPENSHIFT}GPU"], 0),
        PODS: amount(PODS, [f"{_CAPACITY}maxPods"], UNSTATED[PODS]),
        _STORAGE: amount(_STORAGE, [f"{_CAPACITY}ephemeral-disk"], UNSTATED[_STORAGE]),
    }
    labels: dict[str, str] = _annotated(meta, [f"{_CAPACITY}labels"], _labels, {})
    labels = USUAL_LABELS | _provider_labels(spec) | texts(spec.metadata.labels) | labels
    taints: tuple[Taint, ...] = _annotated(meta, [f"{_CAPACITY}taints"], _taints, ())
    taints += tuple(taint.read() for taint in spec.taints)
    return Node(meta.name, Resources(allocatable).positive(), labels, taints)


def _provider_labels(spec: _MachineSpec) -> dict[str, str]:
    """Return the instance type and zone, for which AWS, GCP and Azure have their own fields."""
    provider = spec.provider_spec.value
    placement, zone = provider.get("placement"), provider.get("zone")
    if isinstance(placement, dict):
        zone = placement.get("availabilityZone")
    elif "vmSize" in provider:
        # Azure numbers the zones of each location.
        zone = zone and provider.get("location") and f"{provider['location']}-{zone}".lower()
    found: dict[str, Any] = {
        INSTANCE_TYPE: next(
            filter(None, map(provider.get, ("instanceType", "machineType", "vmSize"))), ""
        ),
        "topology.kubernetes.io/zone": zone,
    }
    return {key: str(value) for key, value in found.items() if value}


def _labels(written: str) -> dict[str, str]:
    pairs = [entry.partition("=") for entry in written.split(",") if entry.strip()]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError(f'"{written}" is not a list of labels. Write key=value,key=value.')
    return {key.strip(): value.strip() for key, _, value in pairs}


def _taints(written: str) -> tuple[Taint, ...]:
    found = []
    for entry in filter(str.strip, written.split(",")):
        pair, _, effect = entry.strip().rpartition(":")
        if effect not in ("NoSchedule", "NoExecute", "PreferNoSchedule"):
            raise ValueError(f'"{entry}" is not a taint. Write key=value:NoSchedule.')
        key, _, value = pair.partition("=")
        found.append(Taint(key, value, effect))
    return tuple(found)


def _additions(meta: Meta) -> Additions:
    try:
        return decode_json(meta.annotation(_ADDITIONS) or "{}", Additions)
    except msgspec.DecodeError:
        raise FormatError(f"annotation {_ADDITIONS} has been edited. Remove it.") from None


def resize_patch(meta: Meta, additions: Additions) -> Json:
    """Return a patch that resizes the pool, and fails if it has changed since it was read."""
    annotations = {_ADDITIONS: msgspec.json.encode(additions).decode()}
    return {
        "metadata": {"resourceVersion": meta.resource_version, "annotations": annotations},
        "spec": {"replicas": additions.replicas},
    }


class _NodeRef(Fields):
    name: str = ""


class _MachineStatus(Fields):
    node_ref: _NodeRef = msgspec.field(default_factory=_NodeRef)


class _Machine(Object):
    status: _MachineStatus = msgspec.field(default_factory=_MachineStatus)


@dataclass(frozen=True, slots=True)
class MachineApi:
    """An API whose pools we can resize: OpenShift's, or a version of Cluster API."""

    pools: Kind[PoolObject]
    machines: Kind[Machine]
    delete_marks: tuple[str, ...]  # annotations that put a machine first when its pool shrinks

    def mark_patch(self, marked: bool) -> Json:
        """Return a patch for a machine's marks. Our annotation tells ours from an admin's."""
        keys = (*self.delete_marks, node.LEAVING)
        return {"metadata": {"annotations": dict.fromkeys(keys, "true" if marked else None)}}


def _machine_api(api_version: str, kind: str, owner_label: str, *delete_marks: str) -> MachineApi:
    def read_machine(machine: _Machine) -> Machine | None:
        meta = machine.metadata
        if not (owner := meta.label(owner_label)):
            return None
        return Machine(
            meta.namespace,
            meta.name,
            pool=f"{kind}/{meta.namespace}/{owner}",
            node=machine.status.node_ref.name,
            created=seconds(meta.creation_timestamp),
            leaving=bool(meta.deletion_timestamp),
            marked=node.LEAVING in meta.annotations,
        )

    machines = Kind(Resource(api_version, "Machine"), _Machine, read_machine, optional=True)
    return MachineApi(_pool_kind(api_version, kind), machines, delete_marks)


MACHINE_APIS = (
    _machine_api(
        "machine.openshift.io/v1beta1",
        "MachineSet",
        f"{_OPENSHIFT}cluster-api-machineset",
        f"{_OPENSHIFT}delete-machine",
        f"{_OPENSHIFT}cluster-api-delete-machine",
    ),
    # A cluster may serve either version, or both. The fields that we read are the same.
    *(
        _machine_api(
            f"cluster.x-k8s.io/{version}",
            "MachineDeployment",
            "cluster.x-k8s.io/deployment-name",
            "cluster.x-k8s.io/delete-machine",
        )
        for version in ("v1beta2", "v1beta1")
    ),
)


# The presence of either of these shows that an autoscaler runs here.
AUTOSCALER_STATUS = Kind(CONFIG_MAPS, Object, lambda _: True, name="cluster-autoscaler-status")
_KARPENTER_POOL = Resource("karpenter.sh/v1", "NodePool", namespaced=False)
KARPENTER_POOLS = Kind(_KARPENTER_POOL, Object, lambda _: True, optional=True)


def hostnames_to_copy(
    nodes: Iterable[Node], karpenter: bool, cluster_autoscaler: bool
) -> Iterator[tuple[str, str | None]]:
    """Yield each node whose copy of its hostname label is wrong, and the value that it should have.

    cluster-autoscaler expects a new node to have every label of a present one but the hostname.
    With a copy there, a pod that must avoid one node would seem to avoid its whole pool.
    """
    for one in nodes:
        needs_copy = karpenter and ("karpenter.sh/nodepool" in one.labels or not cluster_autoscaler)
        wanted = one.labels.get(HOSTNAME) if needs_copy else None
        if one.labels.get(OUR_HOSTNAME) != wanted:
            yield one.name, wanted


# cluster-autoscaler's two answers, and Karpenter's one. Each says whether a machine is coming.
_REASONS = {"TriggeredScaleUp": True, "NotTriggerScaleUp": False, "Nominated": True}


@dataclass(frozen=True, slots=True, order=True)
class ScaleUpEvent:
    """An Event in which an autoscaler answers a pending pod."""

    version: int  # a repeated Event is updated in place, so this orders them
    pod_uid: str
    offered: bool


class _Event(Object):
    reason: str = ""
    involved_object: Owner = msgspec.field(default_factory=Owner)


def _read_event(event: _Event) -> ScaleUpEvent:
    version = int(event.metadata.resource_version)
    return ScaleUpEvent(version, event.involved_object.uid, _REASONS[event.reason])


def latest_by_pod(events: Iterable[ScaleUpEvent]) -> dict[str, bool]:
    """Return, by each pod's uid, whether the last answer to it promised a machine."""
    return {event.pod_uid: event.offered for event in sorted(events)}


# A field selector cannot say "or", and there are far too many other Events to watch them all.
SCALE_UP_EVENTS = tuple(
    Kind(EVENTS, _Event, _read_event, selector=f"reason={reason}") for reason in _REASONS
)
