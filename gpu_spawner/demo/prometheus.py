"""A real Prometheus on loopback."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import yaml

from gpu_spawner.demo import binaries
from gpu_spawner.demo.process import LOOPBACK, Process, answers, free_ports
from gpu_spawner.formats.kind import Json

PACKAGES = ("prometheus==2.34.0",)


class Prometheus:
    """Runs for one `with` block. It scrapes `jobs` and evaluates `rules` every second."""

    def __init__(
        self, directory: Path, jobs: Iterable[Json] = (), rules: Sequence[Path] = ()
    ) -> None:
        self._directory = directory
        self._config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": list(map(str, rules)),
            "scrape_configs": list(jobs),
        }
        [self._port] = free_ports(1)
        self.url = f"http://{LOOPBACK}:{self._port}"

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.process.kill()

    def start(self) -> None:
        """After `process.kill()`, this starts it again with the same address and samples."""
        self._directory.mkdir(mode=0o700, exist_ok=True)
        (self._directory / "prometheus.yml").write_text(yaml.safe_dump(self._config))
        program = binaries.install(PACKAGES) / "prometheus"
        self.process = Process(
            "Prometheus",
            [program, f"--web.listen-address={LOOPBACK}:{self._port}"],
            log=self._directory / "prometheus.log",
        )
        try:
            self.process.wait_until(lambda: answers(self._port, "/-/ready"))
        except BaseException:
            self.process.kill()
            raise
