"""A stand-in for NVIDIA's DCGM exporter. A pod's GPUs are busy while its home has `gpu-busy`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.registry import Collector

from gpu_spawner.demo.api import REQUEST_ERRORS, Api
from gpu_spawner.demo.nodes import GPU
from gpu_spawner.demo.ports import LOOPBACK
from gpu_spawner.formats.k8s.device_class import API
from gpu_spawner.formats.kind import Json

BUSY_FILE = "gpu-busy"

_USUAL_PERCENT = 90
_USUAL_MEMORY_MIB = 24576
_MIG = "nvidia.com/mig-"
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
        if not (resources := self._gpus(pod)):
            return
        meta, node_name = pod["metadata"], pod["spec"]["nodeName"]
        node = self._api.find(f"/api/v1/nodes/{node_name}") or {"metadata": {}}
        memory = node["metadata"].get("labels", {}).get(f"{GPU}.memory", "")
        total = int(memory) if memory.isdecimal() else _USUAL_MEMORY_MIB
        percent = _percent(self.busy_file(meta["namespace"], meta["name"]))
        used = total * percent // 200
        for index, resource in enumerate(resources):
            labels = {
                "gpu": str(index),
                "UUID": f"GPU-{meta['uid']}-{index}",
                "Hostname": node_name,
                "namespace": meta["namespace"],
                "pod": meta["name"],
            }
            if is_mig := resource.startswith(_MIG):
                labels |= {"GPU_I_ID": str(index), "GPU_I_PROFILE": resource.removeprefix(_MIG)}
            yield labels, [None if is_mig else percent, percent / 100, used, total - used]

    def _gpus(self, pod: Json) -> list[str]:
        """The resource's name, once for each GPU."""
        found = [
            resource
            for container in pod["spec"]["containers"]
            for resource, count in container["resources"].get("limits", {}).items()
            if resource.startswith((GPU, _MIG)) and count.isdecimal()
            for _ in range(int(count))
        ]
        claims = f"/apis/{API}/namespaces/{pod['metadata']['namespace']}/resourceclaims"
        for made in pod["status"].get("resourceClaimStatuses", ()):
            claim = self._api.find(f"{claims}/{made.get('resourceClaimName')}") or {}
            devices = claim.get("status", {}).get("allocation", {}).get("devices", {})
            found += [GPU] * len(devices.get("results", ()))
        return found


def _percent(busy_file: Path) -> int:
    """The number in the file, if it has one."""
    try:
        number = re.search(rb"\d{1,3}", busy_file.read_bytes())
    except OSError:
        return 0
    return min(int(number[0]), 100) if number else _USUAL_PERCENT
