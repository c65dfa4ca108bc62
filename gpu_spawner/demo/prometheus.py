"""A real Prometheus on loopback."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import yaml

from gpu_spawner.demo import binaries
from gpu_spawner.demo.process import LOOPBACK, Component, answers, free_ports
from gpu_spawner.formats.kind import Json

PACKAGES = ("prometheus==2.34.0",)


class Prometheus(Component):
    """Runs for one `with` block. It scrapes `jobs` and evaluates `rules` every second."""

    def __init__(
        self, directory: Path, jobs: Iterable[Json] = (), rules: Sequence[Path] = ()
    ) -> None:
        super().__init__(directory)
        self._config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": list(map(str, rules)),
            "scrape_configs": list(jobs),
        }
        [self._port] = free_ports(1)
        self.url = f"http://{LOOPBACK}:{self._port}"

    def _launch(self) -> None:
        (self.directory / "prometheus.yml").write_text(yaml.safe_dump(self._config))
        self.start()

    def start(self) -> None:
        """Start it, also after `process.kill()`, with the same address and samples."""
        program = binaries.install(PACKAGES) / "prometheus"
        command: list[str | Path] = [program, f"--web.listen-address={LOOPBACK}:{self._port}"]
        self.process = self._run("Prometheus", command, "prometheus.log")
        self.process.wait_until(lambda: answers(self._port, "/-/ready"))
