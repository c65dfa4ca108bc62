"""MachineSets, their Machines and their Nodes, with only the fields that scaling reads."""

from collections.abc import Mapping

from gpu_spawner.demo import nodes
from gpu_spawner.demo.crd import schemaless_crd
from gpu_spawner.formats.kind import Json, Resource
from gpu_spawner.formats.pools.pool import MAX_REPLICAS

GROUP = "machine.openshift.io"
API_VERSION = f"{GROUP}/v1beta1"
OWNER = f"{GROUP}/cluster-api-machineset"
DELETE_FIRST = f"{GROUP}/delete-machine"
#: The stand-in acts only on MachineSets with this annotation, and leaves others to their owner.
BOOT_SECONDS = "demo.gpu-spawner/boot-seconds"

# As on a real node, the system keeps some of the machine for itself.
_RESERVED_MIB = 1024


def path(plural: str, namespace: str = "", name: str = "") -> str:
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"/apis/{API_VERSION}{scope}/{plural}/{name}".rstrip("/")


def _crd(kind: str, columns: Mapping[str, str], subresources: Json) -> Json:
    return schemaless_crd(
        Resource(API_VERSION, kind, f"{kind.lower()}s"),
        subresources=subresources,
        additionalPrinterColumns=[
            {"name": name, "type": "string", "jsonPath": field} for name, field in columns.items()
        ],
    )


_SCALE = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
CRDS = (
    _crd(
        "MachineSet",
        {"Desired": ".spec.replicas", "Ready": ".status.readyReplicas"},
        {"status": {}, "scale": _SCALE},
    ),
    _crd("Machine", {"Node": ".status.nodeRef.name"}, {"status": {}}),
)


def pool_manifest(
    name: str,
    *,
    maximum: int,
    gpus: int = 0,
    replicas: int = 0,
    labels: Mapping[str, str] | None = None,
    boot_seconds: float | None = 5,
) -> Json:
    """A MachineSet of 8-core machines. With `boot_seconds` of None, no machine ever comes."""
    annotations = {
        MAX_REPLICAS: str(maximum),
        f"{GROUP}/vCPU": "8",
        f"{GROUP}/memoryMb": "32768",
        f"{GROUP}/GPU": str(gpus),
    }
    if boot_seconds is not None:
        annotations[BOOT_SECONDS] = str(boot_seconds)
    spec = {"metadata": {"labels": dict(labels or {})}, "taints": [nodes.GPU_TAINT] if gpus else []}
    return {
        "apiVersion": API_VERSION,
        "kind": "MachineSet",
        "metadata": {"name": name, "annotations": annotations},
        "spec": {"replicas": replicas, "template": {"spec": spec}},
    }


def machine_manifest(pool: Json) -> Json:
    name = pool["metadata"]["name"]
    metadata = {"generateName": f"{name}-", "labels": {OWNER: name}}
    return {"apiVersion": API_VERSION, "kind": "Machine", "metadata": metadata}


def node_manifest(pool: Json, machine: Json) -> Json:
    """The node as it first joins: Ready, with no GPUs yet."""
    shape, spec = pool["metadata"]["annotations"], pool["spec"]["template"]["spec"]
    namespace, name = machine["metadata"]["namespace"], machine["metadata"]["name"]
    node = nodes.manifest(
        name,
        cpu=shape[f"{GROUP}/vCPU"],
        memory=f"{int(shape[f'{GROUP}/memoryMb']) - _RESERVED_MIB}Mi",
        labels=spec.get("metadata", {}).get("labels"),
        taints=spec.get("taints"),
    )
    node["metadata"]["annotations"] = {f"{GROUP}/machine": f"{namespace}/{name}"}
    return node


def gpus_patch(pool: Json) -> Json:
    """What a device plugin adds to a node's status."""
    gpus = {nodes.GPU: pool["metadata"]["annotations"].get(f"{GROUP}/GPU", "0")}
    return {"status": {"capacity": gpus, "allocatable": gpus}}
