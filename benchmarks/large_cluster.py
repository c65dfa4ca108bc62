"""A large, busy cluster in a real API server, with objects as bulky as real ones."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.plane import new_cluster
from gpu_spawner.demo.stand_ins import kubelet, nodes
from gpu_spawner.formats.k8s.node import NODES
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.k8s.pod_constraints import PRIORITY_CLASSES
from gpu_spawner.formats.kind import Json
from gpu_spawner.kube.client import Client

NAMESPACE = "default"
NODE_COUNT = 1000
PODS_PER_NODE = 10
#: Each model's name, its memory in MiB, and how many a node has.
MODELS = (("Tesla-T4", 15360, 2), ("NVIDIA-L4", 23034, 4), ("NVIDIA-A100-SXM4-80GB", 81920, 8))
_PRIORITIES = {"placeholder": -10, "service": 1000}
_WRITERS = 8


@contextmanager
def large_cluster() -> Iterator[Path]:
    """Its kubeconfig. Half the nodes have GPUs, all busy but for one on every tenth T4 node."""
    with new_cluster() as cluster:
        asyncio.run(_populate(cluster.kubeconfig))
        yield cluster.kubeconfig


def manifests() -> Iterator[Json]:
    """The same nodes and pods, for a measure that needs no API server."""
    for index in range(NODE_COUNT):
        node = _node(index)
        node["metadata"]["uid"] = _digest(index)
        yield node
        for pod in _pods(node, index):
            pod["spec"]["priority"] = _PRIORITIES.get(pod["spec"].get("priorityClassName"), 0)
            yield pod | {"apiVersion": "v1", "kind": "Pod", "status": {"phase": "Running"}}


async def _populate(kubeconfig: Path) -> None:
    async with await Client.connect(kubeconfig) as client:
        for name, value in _PRIORITIES.items():
            manifest = {"metadata": {"name": name}, "value": value}
            await client.create(PRIORITY_CLASSES.resource, manifest)
        await for_each(NODE_COUNT, lambda index: _add_node(client, index))


async def for_each(count: int, act: Callable[[int], Awaitable[None]]) -> None:
    async def share(first: int) -> None:
        for index in range(first, count, _WRITERS):
            await act(index)

    await asyncio.gather(*map(share, range(_WRITERS)))


async def _add_node(client: Client, index: int) -> None:
    manifest = _node(index)
    node = await client.create(NODES.resource, manifest)
    # This lifts the taint that a new node is given.
    await client.patch(NODES.resource, "", node["metadata"]["name"], {"spec": manifest["spec"]})
    for written in _pods(node, index):
        pod = await client.create(PODS.resource, written)
        running = {"status": kubelet.running_status(pod)}
        await client.patch(PODS.resource, NAMESPACE, pod["metadata"]["name"], running, "status")


def _node(index: int) -> Json:
    name = f"node-{index:04}.compute.example"
    if index % 2:
        node = nodes.manifest(name, cpu="32", memory="128Gi")
    else:
        product, memory, gpus = MODELS[index // 2 % len(MODELS)]
        node = nodes.gpu_manifest(
            name, cpu="64", memory="512Gi", gpus=gpus, product=product, gpu_memory_mib=memory
        )
    # Node Feature Discovery, which NVIDIA's GPU Operator installs, adds dozens of labels.
    node["metadata"]["labels"] |= {
        "topology.kubernetes.io/zone": f"zone-{index % 5}",
        **{f"feature.node.kubernetes.io/cpu-cpuid.F{flag}": "true" for flag in range(50)},
    }
    node["status"]["images"] = [
        {"names": [f"registry.example/image-{n}@sha256:{_digest(n)}"], "sizeBytes": 10**9}
        for n in range(30)
    ]
    return node


def _pods(node: Json, index: int) -> list[Json]:
    gpus = int(node["status"]["capacity"].get(nodes.GPU, 0)) - (index % 60 == 0)
    return [_pod(node, index, slot, 2 <= slot < 2 + gpus) for slot in range(PODS_PER_NODE)]


def _pod(node: Json, index: int, slot: int, gpu: bool) -> Json:
    name = f"pod-{_digest(index)[:10]}-{slot}"
    requests = {"cpu": f"{250 * (1 + (index + slot) % 8)}m", "memory": f"{1 + index % 7}Gi"}
    resources = {
        "requests": requests,
        "limits": {"memory": "8Gi"} | ({nodes.GPU: 1} if gpu else {}),
    }
    container = {
        "name": "main",
        "image": f"registry.example/image-{slot}:2.1",
        "resources": resources,
        "env": [{"name": f"SETTING_{n}", "value": _digest(n)[:32]} for n in range(15)],
    }
    metadata = {
        "name": name,
        "namespace": NAMESPACE,
        "labels": {f"app.kubernetes.io/{key}": name for key in ("name", "instance", "part-of")},
        "annotations": {"checksum/config": _digest(index)},
    }
    spec = {
        "nodeName": node["metadata"]["name"],
        "containers": [container],
        "tolerations": [{"key": nodes.GPU, "operator": "Exists"}],
    }
    if slot < 2:
        # Static pods count as a DaemonSet's do, and no controller replaces them with its own.
        owner = NODES.resource.owner_reference(node["metadata"]["name"], node["metadata"]["uid"])
        metadata["ownerReferences"] = [owner]
        spec["priorityClassName"] = "service"
    elif slot == 9 and not gpu:
        spec["priorityClassName"] = "placeholder"
    elif slot % 3 == 0:
        setup = {"name": "setup", "image": "busybox", "resources": {"requests": {"cpu": "100m"}}}
        spec["initContainers"] = [setup]
    return {"metadata": metadata, "spec": spec}


def _digest(number: int) -> str:
    return hashlib.sha256(str(number).encode()).hexdigest()
