"""A pod's made-up GPUs, as its kubelet, its own processes and NVIDIA's DCGM exporter see them.

The GPUs are busy while the pod's home has the file `gpu-busy`.
"""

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

_USUAL_MEMORY_MIB = 24576
_MIG = "nvidia.com/mig-"
_METRICS = (
    "DCGM_FI_DEV_GPU_UTIL",
    "DCGM_FI_PROF_GR_ENGINE_ACTIVE",
    "DCGM_FI_DEV_FB_USED",
    "DCGM_FI_DEV_FB_FREE",
)


class Gpu(NamedTuple):
    mig_profile: str  # empty for a whole card
    memory_mib: int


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


class Exporter(Collector):
    """Reports the GPUs of every running pod. `homes` is the stand-in kubelet's directory."""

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
