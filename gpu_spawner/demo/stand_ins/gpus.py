"""A pod's made-up GPUs, as its kubelet, its own processes and its vendor's exporter see them.

The GPUs are busy while the pod's home has the file `gpu-busy`.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.registry import Collector

from gpu_spawner.core.model.gpus import is_shared
from gpu_spawner.demo.api import REQUEST_ERRORS, Api
from gpu_spawner.demo.process import LOOPBACK
from gpu_spawner.demo.stand_ins.nodes import GPU
from gpu_spawner.demo.stand_ins.nvml.sitecustomize import (
    BUSY_FILE,
    GPUS_VARIABLE,
    memory_used,
    percent_in,
)
from gpu_spawner.formats.k8s.dra_devices import API
from gpu_spawner.formats.k8s.pod import HUB_USER
from gpu_spawner.formats.kind import Json

_USUAL_MEMORY_MIB = 24576
_MIG = "nvidia.com/mig-"
_AMD = "amd.com/gpu"


class Gpu(NamedTuple):
    mig_profile: str  # empty for a whole card
    memory_mib: int


def home_of(pod: Json, homes: Path) -> Path:
    """Return a pod's home. A user's servers and jobs share one, as if it were a volume."""
    meta: Json = pod["metadata"]
    user = meta.get("labels", {}).get(HUB_USER)
    return Path(homes, meta["namespace"], f"jupyter-{user}" if user else meta["name"])


def gpus_of(api: Api, pod: Json) -> list[Gpu]:
    profiles = [
        resource.removeprefix(_MIG) if resource.startswith(_MIG) else ""
        for container in pod["spec"]["containers"]
        for resource, count in container["resources"].get("limits", {}).items()
        if resource.startswith((GPU, _MIG)) and count.isdecimal()
        for _ in range(int(count))
    ]
    for status in _claim_statuses(api, pod):
        profiles += [""] * len(status.get("allocation", {}).get("devices", {}).get("results", ()))
    if not profiles:
        return []
    node = api.find(f"/api/v1/nodes/{pod['spec']['nodeName']}") or {"metadata": {}}
    memory = node["metadata"].get("labels", {}).get(f"{GPU}.memory", "")
    return [Gpu(one, int(memory) if memory.isdecimal() else _USUAL_MEMORY_MIB) for one in profiles]


def allocation_error(api: Api, pod: Json) -> str:
    """Return why the device plugin would refuse a pod. The scheduler checks only the number."""
    spec = pod["spec"]
    containers = (*spec.get("initContainers", ()), *spec["containers"])
    limits = (container["resources"].get("limits", {}) for container in containers)
    counts = {limit.get(GPU, "0") for limit in limits} - {"0"}
    if not counts or not (node := api.find(f"/api/v1/nodes/{spec['nodeName']}")):
        return ""
    if node["status"].get("allocatable", {}).get(GPU) == "0":
        return f"no healthy devices present; cannot allocate unhealthy devices {GPU}"
    under_mps = node["metadata"].get("labels", {}).get(f"{GPU}.sharing-strategy") == "mps"
    if under_mps and (several := counts - {"1"}):
        return f"maximum request size for shared resources is 1; found {min(several)}"
    return ""


def has_its_claims(api: Api, pod: Json) -> bool:
    """Return whether each of a pod's claims is reserved for it, as a scheduler would see to."""
    return all(
        any(one["uid"] == pod["metadata"]["uid"] for one in status.get("reservedFor", ()))
        for status in _claim_statuses(api, pod)
    )


def _claim_statuses(api: Api, pod: Json) -> Iterator[Json]:
    """Yield the status of each claim that a pod names or has had made, empty if there is none."""
    claims = f"/apis/{API}/namespaces/{pod['metadata']['namespace']}/resourceclaims"
    statuses = pod["status"].get("resourceClaimStatuses", ())
    made = {one["name"]: one.get("resourceClaimName") for one in statuses}
    for use in pod["spec"].get("resourceClaims", ()):
        name = use.get("resourceClaimName") or made.get(use["name"])
        claim = api.find(f"{claims}/{name}") if name else None
        yield (claim or {}).get("status", {})


def driver_environment(api: Api, pod: Json, env: Mapping[str, str]) -> dict[str, str]:
    """Return what to add to `env`. As with NVIDIA's runtime, only a GPU pod gets the library."""
    if not (gpus := gpus_of(api, pod)):
        return {}
    path = filter(None, [str(Path(__file__).parent / "nvml"), env.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(path), GPUS_VARIABLE: json.dumps(gpus)}


Sample = tuple[str, dict[str, str], float]  # a metric's name, its labels and its value


def dcgm_samples(
    uuid: str, gpu: Gpu, percents: Mapping[str, int], shared: bool = False, host_pid: bool = False
) -> Iterator[Sample]:
    """Yield what NVIDIA's exporter says of one device, given each pod's use by `namespace/name`.

    A shared card is as with KUBERNETES_VIRTUAL_GPUS=true, and is one with no profiling counters.
    """
    device = {"gpu": "0", "UUID": uuid, "device": "nvidia0"}
    if gpu.mig_profile:
        device |= {"GPU_I_ID": "1", "GPU_I_PROFILE": gpu.mig_profile}
    percent = sum(percents.values())

    def by_process(labels: dict[str, str], percent: int) -> Iterator[Sample]:
        yield "DCGM_FI_DEV_FB_USED", labels, memory_used(gpu.memory_mib, percent)
        if not gpu.mig_profile:
            yield "DCGM_FI_DEV_GPU_UTIL", labels, percent

    if shared:
        yield from by_process(device, percent)
    for index, (pod, own) in enumerate(percents.items()):
        labels = device | _pod_labels(pod) | ({"vgpu": str(index)} if shared else {})
        # It finds no process of a pod unless it shares the host's PID namespace.
        yield from by_process(labels, own if host_pid or not shared else 0)
        yield "DCGM_FI_DEV_FB_FREE", labels, gpu.memory_mib - memory_used(gpu.memory_mib, percent)
        if gpu.mig_profile or not shared:
            yield "DCGM_FI_PROF_GR_ENGINE_ACTIVE", labels, percent / 100


def amd_samples(
    index: int, pod: str, percent: int, prefix: str = "amd_", partition: int = 0
) -> Iterator[Sample]:
    """Yield what AMD's device metrics exporter says of one card, or one partition, of two dies."""
    labels = {"gpu_id": str(index), "gpu_partition_id": str(partition), **_pod_labels(pod)}
    used = memory_used(_USUAL_MEMORY_MIB, percent)
    if not partition:
        yield f"{prefix}gpu_gfx_activity", labels, percent
    for die in "01":
        yield f"{prefix}gpu_gfx_busy_instantaneous", labels | {"xcc_index": die}, percent
    yield f"{prefix}gpu_used_vram", labels, used
    yield f"{prefix}gpu_free_vram", labels, _USUAL_MEMORY_MIB - used


def _pod_labels(key: str) -> dict[str, str]:
    namespace, name = key.split("/")
    return {"namespace": namespace, "pod": name, "container": "main"}


def as_metrics(samples: Iterable[Sample]) -> list[Metric]:
    metrics: dict[str, Metric] = {}
    for name, labels, value in samples:
        metrics.setdefault(name, Metric(name, "", "gauge")).add_sample(name, labels, value)
    return list(metrics.values())


class Exporter(Collector):
    """Reports the GPUs of every running pod. `homes` is the stand-in kubelet's directory."""

    def __init__(self, api: Api, homes: Path) -> None:
        self._api = api
        self._homes = homes

    def busy_file(self, pod: Json) -> Path:
        return home_of(pod, self._homes) / BUSY_FILE

    def collect(self) -> list[Metric]:
        with suppress(*REQUEST_ERRORS):
            pods = self._api.get("/api/v1/pods", fieldSelector="status.phase=Running")["items"]
            nodes = (node["metadata"] for node in self._api.get("/api/v1/nodes")["items"])
            shared = {node["name"] for node in nodes if is_shared(node.get("labels", {}), GPU)}
            return as_metrics(one for pod in pods for one in self._samples(pod, shared))
        return []

    def _samples(self, pod: Json, shared_nodes: set[str]) -> Iterator[Sample]:
        meta, spec = pod["metadata"], pod["spec"]
        key, shared = f"{meta['namespace']}/{meta['name']}", spec["nodeName"] in shared_nodes
        percent = percent_in(self.busy_file(pod))
        for index, gpu in enumerate(gpus_of(self._api, pod)):
            yield from dcgm_samples(f"GPU-{meta['uid']}-{index}", gpu, {key: percent}, shared)
        limits = (container["resources"].get("limits", {}) for container in spec["containers"])
        for index in range(sum(int(limit.get(_AMD, 0)) for limit in limits)):
            yield from amd_samples(index, key, percent)


@contextmanager
def serving(collector: Collector) -> Iterator[Json]:
    """Serve a collector's metrics on loopback, and yield the job for Prometheus to scrape them."""
    registry = CollectorRegistry()
    registry.register(collector)
    server, thread = start_http_server(0, LOOPBACK, registry)
    # A ServiceMonitor adds these, so Prometheus renames the exporter's own to `exported_pod` and
    # `exported_namespace`, as it does under NVIDIA's GPU Operator.
    labels = {"pod": "nvidia-dcgm-exporter", "namespace": "gpu-operator"}
    target = {"targets": [f"{LOOPBACK}:{server.server_port}"], "labels": labels}
    try:
        yield {"job_name": "dcgm", "static_configs": [target]}
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
