"""A real Prometheus that scrapes the demo's stand-in exporter, for tests of GPU use."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpu_spawner.demo import exporter
from gpu_spawner.demo.api import Api
from gpu_spawner.demo.prometheus import Prometheus


class GpuUse(exporter.Exporter):
    """Every running GPU pod is idle until `make_busy`. While `silent`, there are no samples."""

    silent = False
    prometheus: Prometheus

    @property
    def hub_config(self) -> str:
        return f"c.GPUSpawner.prometheus_url = {self.prometheus.url!r}\n"

    def make_busy(self, namespace: str, pod_name: str, percent: int = 90) -> None:
        """0 makes it idle again."""
        path = self.busy_file(namespace, pod_name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(percent))

    def collect(self):
        return [] if self.silent else super().collect()


@contextmanager
def measured(api: Api, directory: Path) -> Iterator[GpuUse]:
    use = GpuUse(api, directory / "homes")
    with exporter.serving(use) as job, Prometheus(directory, [job]) as use.prometheus:
        yield use
