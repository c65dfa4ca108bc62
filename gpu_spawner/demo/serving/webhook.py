"""The real `gpu-spawner serving webhook` on loopback."""

import base64
import sys
from pathlib import Path
from typing import Self

from gpu_spawner.demo import credentials
from gpu_spawner.demo.api import Api
from gpu_spawner.demo.ports import LOOPBACK, free_ports, is_listening
from gpu_spawner.demo.process import Process
from gpu_spawner.serving.registration import configurations

_REGISTRY = "/apis/admissionregistration.k8s.io/v1"


class Webhook:
    """Starts at once, so that other things can start meanwhile. Leaving the context kills it."""

    def __init__(self, directory: Path, kubeconfig: Path) -> None:
        directory.mkdir(mode=0o700, exist_ok=True)
        self.cert, self.key = credentials.write_loopback_certificate(directory)
        [self.port] = free_ports(1)
        self.url = f"https://{LOOPBACK}:{self.port}"
        command = [sys.executable, "-m", "gpu_spawner.cli", "serving", "webhook"]
        self.process = Process(
            "The serving webhook",
            [*command, f"--cert={self.cert}", f"--key={self.key}", f"--port={self.port}"],
            log=directory / "webhook.log",
            env={"KUBECONFIG": str(kubeconfig)},
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.process.kill()

    def wait_until_ready(self) -> None:
        self.process.wait_until(lambda: is_listening(self.port))

    def register(self, api: Api, namespace: str, dispatcher: str) -> None:
        """Have the API server call it, for all but its own namespace and the dispatcher's user."""
        self.wait_until_ready()
        client = {"url": self.url, "caBundle": base64.b64encode(self.cert.read_bytes()).decode()}
        for manifest in configurations(client, namespace, [dispatcher]):
            api.create(f"{_REGISTRY}/{manifest['kind'].lower()}s", manifest)
