"""Made-up nodes and their devices: API objects with no machine behind them."""

from collections.abc import Iterable, Mapping

from gpu_spawner.demo.api import Api
from gpu_spawner.formats.k8s.dra_devices import API
from gpu_spawner.formats.kind import Json

GPU = "nvidia.com/gpu"
GPU_TAINT = {"key": GPU, "value": "present", "effect": "NoSchedule"}
_NOT_READY = "node.kubernetes.io/not-ready"


# What NVIDIA's DRA driver would publish.
DRIVER = "gpu.nvidia.com"
_WHOLE_GPUS = f"device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type == 'gpu'"
DEVICE_CLASS: Json = {
    "apiVersion": API,
    "kind": "DeviceClass",
    "metadata": {"name": DRIVER},
    "spec": {"selectors": [{"cel": {"expression": _WHOLE_GPUS}}]},
}


def manifest(
    name: str,
    *,
    cpu: str = "8",
    memory: str = "32Gi",
    gpus: int = 0,
    labels: Mapping[str, str] | None = None,
    taints: Iterable[Json] | None = None,
    resources: Mapping[str, str] | None = None,
) -> Json:
    """Return a Ready node. `resources` adds to its capacity, or overrides it."""
    capacity = {"cpu": cpu, "memory": memory, "pods": "110", "ephemeral-storage": "100Gi"}
    if gpus:
        capacity[GPU] = str(gpus)
    capacity.update(resources or {})
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "labels": {
                "kubernetes.io/hostname": name,
                "kubernetes.io/os": "linux",
                **(labels or {}),
            },
        },
        "spec": {"taints": list(taints or ())},
        "status": {
            "capacity": capacity,
            "allocatable": capacity,
            "conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady"}],
        },
    }


def gpu_manifest(
    name: str, *, cpu: str, memory: str, gpus: int, product: str, gpu_memory_mib: int
) -> Json:
    """Return a node labelled as NVIDIA's GPU Operator would, and tainted as clouds do."""
    labels = gpu_labels(gpus, product, gpu_memory_mib)
    return manifest(name, cpu=cpu, memory=memory, gpus=gpus, labels=labels, taints=[GPU_TAINT])


def gpu_labels(gpus: int, product: str, gpu_memory_mib: int) -> dict[str, str]:
    return {
        f"{GPU}.present": "true",
        f"{GPU}.product": product,
        f"{GPU}.count": str(gpus),
        f"{GPU}.memory": str(gpu_memory_mib),
    }


def slice_manifest(
    node: str, gpus: int, product: str = "NVIDIA L4", memory: str = "24Gi", generation: int = 1
) -> Json:
    """Return the ResourceSlice in which the DRA driver would list a node's GPUs."""
    device = {
        "attributes": {"type": {"string": "gpu"}, "productName": {"string": product}},
        "capacity": {"memory": {"value": memory}},
    }
    return {
        "apiVersion": API,
        "kind": "ResourceSlice",
        "metadata": {"name": f"{node}-{DRIVER}-{generation}"},
        "spec": {
            "driver": DRIVER,
            "nodeName": node,
            "pool": {"name": node, "generation": generation, "resourceSliceCount": 1},
            "devices": [{"name": f"gpu-{index}", **device} for index in range(gpus)],
        },
    }


def add(api: Api, node: Json) -> Json:
    """Create a node that pods can be scheduled on."""
    return untaint(api, api.create("/api/v1/nodes", node))


def untaint(api: Api, node: Json) -> Json:
    """Lift the taint that a new node is given, as the node lifecycle controller would."""
    taints = [taint for taint in node["spec"].get("taints", ()) if taint["key"] != _NOT_READY]
    return api.patch(f"/api/v1/nodes/{node['metadata']['name']}", {"spec": {"taints": taints}})


def report_gpus(api: Api, name: str, gpus: int) -> Json:
    """Set a node's GPUs as its device plugin would. One that is away reports 0."""
    amounts = {GPU: str(gpus)}
    status = {"capacity": amounts, "allocatable": amounts}
    return api.patch(f"/api/v1/nodes/{name}/status", {"status": status})
