"""A pod's made-up GPUs, and the stand-in for their driver that its processes are given."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.registry import Collector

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
from gpu_spawner.formats.kind import Json

# WAS A pod's made-up GPUs, and the stand-in for their driver that its processes are given.
_USUAL_MEMORY_MIB = 24576
_MIG = "nvidia.com/mig-"


class Gpu(NamedTuple):
    mig_profile: str  # empty for a whole card
    memory_mib: int


def driver_environment(api: Api, pod: Json, env: Mapping[str, str]) -> dict[str, str]:
    """What to add to `env`. As with NVIDIA's runtime, only a pod with GPUs gets the library."""
    if not (gpus := gpus_of(api, pod)):
        return {}
    path = filter(None, [str(Path(__file__).parent / "nvml"), env.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(path), GPUS_VARIABLE: json.dumps(gpus)}


def gpus_of(api: Api, pod: Json) -> list[Gpu]:
    profiles = [
        resource.removeprefix(_MIG) if resource.startswith(_MIG) else ""
        for container in pod["spec"]["containers"]
        for resource, count in container["resources"].get("limits", {}).items()
        if resource.startswith((GPU, _MIG)) and count.isdecimal()
        for _ in range(int(count))
    ]
    claims = f"/apis/{API}/namespaces/{pod['metadata']['namespace']}/resourceclaims"
    for made in pod["status"].get("resourceClaimStatuses", ()):
        claim = api.find(f"{claims}/{made.get('resourceClaimName')}") or {}
        devices = claim.get("status", {}).get("allocation", {}).get("devices", {})
        profiles += [""] * len(devices.get("results", ()))
    if not profiles:
        return []
    node = api.find(f"/api/v1/nodes/{pod['spec']['nodeName']}") or {"metadata": {}}
    memory = node["metadata"].get("labels", {}).get(f"{GPU}.memory", "")
    return [Gpu(one, int(memory) if memory.isdecimal() else _USUAL_MEMORY_MIB) for one in profiles]


# WAS What a kubelet and NVIDIA's device plugin check before they let a pod have GPUs.
def allocation_error(api: Api, pod: Json) -> str:
    """Why the GPUs cannot be allocated, or nothing. The scheduler checks only their number."""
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
    """Whether each of its claims is reserved for it, which a scheduler does as it allocates one."""
    meta, statuses = pod["metadata"], pod["status"].get("resourceClaimStatuses", ())
    made = {one["name"]: one.get("resourceClaimName") for one in statuses}
    for use in pod["spec"].get("resourceClaims", ()):
        name = use.get("resourceClaimName") or made.get(use["name"])
        claims = f"/apis/{API}/namespaces/{meta['namespace']}/resourceclaims"
        claim = (name and api.find(f"{claims}/{name}")) or {}
        if meta["uid"] not in (
            one["uid"] for one in claim.get("status", {}).get("reservedFor", ())
        ):
            return False
    return True


# WAS A stand-in for NVIDIA's DCGM exporter. A pod's GPUs are busy while its home has `gpu-busy`.
_METRICS = (
    "DCGM_FI_DEV_GPU_UTIL",
    "DCGM_FI_PROF_GR_ENGINE_ACTIVE",
    "DCGM_FI_DEV_FB_USED",
    "DCGM_FI_DEV_FB_FREE",
)


@contextmanager
def serving(collector: Collector) -> Iterator[Json]:
    """Serve its metrics on loopback. Yields the job that has Prometheus scrape them."""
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


class Exporter(Collector):
    """It reports the GPUs of every running pod. `homes` is the stand-in kubelet's directory."""

    def __init__(self, api: Api, homes: Path) -> None:
        self._api = api
        self._homes = homes

    def busy_file(self, namespace: str, pod_name: str) -> Path:
        return self._homes / namespace / pod_name / BUSY_FILE

    def collect(self) -> list[Metric]:
        metrics = [Metric(name, "", "gauge") for name in _METRICS]
        with suppress(*REQUEST_ERRORS):
            running = self._api.get("/api/v1/pods", fieldSelector="status.phase=Running")
            for pod in running["items"]:
                for labels, values in self._samples(pod):
                    for metric, value in zip(metrics, values, strict=True):
                        if value is not None:
                            metric.add_sample(metric.name, labels, value)
        return metrics

    def _samples(self, pod: Json) -> Iterator[tuple[dict[str, str], list[float | None]]]:
        meta = pod["metadata"]
        percent = percent_in(self.busy_file(meta["namespace"], meta["name"]))
        for index, (mig_profile, total) in enumerate(gpus_of(self._api, pod)):
            labels = {
                "gpu": str(index),
                "UUID": f"GPU-{meta['uid']}-{index}",
                "Hostname": pod["spec"]["nodeName"],
                "namespace": meta["namespace"],
                "pod": meta["name"],
            }
            if mig_profile:
                labels |= {"GPU_I_ID": str(index), "GPU_I_PROFILE": mig_profile}
            used = memory_used(total, percent)
            yield labels, [None if mig_profile else percent, percent / 100, used, total - used]
