"""Somebody who follows the docs in a terminal, beside a running demo."""

import os
import re
import subprocess
import sys
from pathlib import Path

import yaml

from gpu_spawner.demo import binaries
from gpu_spawner.demo.deployment import NAMESPACE, Deployment
from tests.deploy.helm import program as helm_program
from tests.docs.examples import OUTPUT_DIFFERS, Example
from tests.support.hub import HubDriver
from tests.support.prometheus import Prometheus
from tests.support.waiting import eventually

# docs/guides/try-it.md tells readers to use the demo's one namespace for both of these.
_NAMESPACES = re.compile(r"(-n |namespace: |NAMESPACE=|/)(?:gpu-spawner|jhub)(?=[\s}/])")
_PROMETHEUS = re.compile(r"http://[\w.-]+:9090")
_PRELUDE = """
set -e -o pipefail
curl() { command curl --fail-with-body --silent --show-error --noproxy '*' "$@"; }
"""
_CLEAR = """
helm list -A -o json | jq -r '.[] | "\\(.name) -n \\(.namespace)"' | xargs -r -L 1 helm uninstall
kubectl delete appwrappers,quotasubtrees,reservations,budgets -A --all
kubectl delete nodes -l nvidia.com/gpu.product=NVIDIA-A10
kubectl get configmaps -o name | sed -n /singleuser-profile/p | xargs -r kubectl delete
"""


class Reader:
    def __init__(self, demo: Deployment, directory: Path) -> None:
        self.hub = HubDriver(demo.hub)
        self._demo = demo
        self._directory = directory
        self._own_config = demo.hub.config
        programs = [Path(sys.executable).parent, demo.plane.kubectl.parent]
        programs += [helm_program().parent, binaries.install(["jq==1.7.1"])]
        self._env = {
            "PATH": os.pathsep.join([*map(str, programs), *os.get_exec_path()]),
            "HOME": str(directory),
            "USER": "ada",
            "LANG": "C.UTF-8",
            "REGISTRY": "registry.invalid",
        }

    def follow(self, example: Example) -> None:
        text = _PROMETHEUS.sub(self._demo.prometheus.url, example.text)
        # A chart that is installed beside the demo needs namespaces of its own.
        if not text.startswith("helm "):
            text = _NAMESPACES.sub(rf"\1{NAMESPACE}", text)
        match example.language:
            case "sh" if example.output and not example.is_in(OUTPUT_DIFFERS):
                self._expect(text, example.pattern)
            case "sh":
                self.run(text)
            case "python":
                assert text in self._demo.hub.config
            case "promql":
                Prometheus(self._demo.prometheus.url).query(text)
            case "csv":
                (self._directory / "runs.csv").write_text(text)
            case "yaml" if example.file_name:
                (self._directory / example.file_name).write_text(text)
            case "yaml":
                self._apply(text)
            case _:
                raise AssertionError(f"Run this kind of example, or list it in NOT_RUN: {example}")

    def run(self, script: str) -> str:
        """As in one terminal, what a script exports is still set for the next."""
        result = subprocess.run(
            ["bash", "-c", f"{_PRELUDE}{script}\nenv -0 > ~/.environment"],
            cwd=self._directory,
            env=self._env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        print(f"$ {script.strip()}\n{result.stdout}{result.stderr}")
        assert result.returncode == 0, script
        variables = (self._directory / ".environment").read_text().split("\0")[:-1]
        self._env = dict(variable.split("=", 1) for variable in variables)
        return result.stdout

    def clear_up(self, settings: str) -> None:
        """Undo what a page did, so that the next finds a new demo with these settings."""
        for user in self.hub.api("GET", "/users").json():
            if user["servers"]:
                self.hub.stop(user["name"])
        self.run(f"{_CLEAR}kubectl replace -f - <<'END'\n{settings}\nEND")

    def _expect(self, command: str, pattern: str) -> None:
        """The cluster may take a moment to catch up."""
        eventually(lambda: re.fullmatch(pattern, " ".join(self.run(command).split())))

    def _apply(self, manifests: str) -> None:
        # A page's date will one day be past, and a reservation's start may not be.
        manifests = re.sub(r'(from: ")\d{4}', r"\g<1>2200", manifests)
        self.run(f"kubectl apply -f - <<'END'\n{manifests}END")
        for one in yaml.safe_load_all(manifests):
            if state := {"AppWrapper": "Running", "Reservation": "Accepted"}.get(one["kind"]):
                name = f"{one['kind']}/{one['metadata']['name']}"
                self.run(f"kubectl wait {name} --for=jsonpath='{{.status.state}}'={state}")
        self.run("gpu-spawner doctor")

    def configure_hub(self, examples: list[Example]) -> None:
        """Load all of a page's config at once, since a restart is slow."""
        config = "".join(one.text for one in examples if one.language == "python")
        config = self._own_config + _PROMETHEUS.sub(self._demo.prometheus.url, config)
        if config != self._demo.hub.config:
            self._demo.hub.config = config
            self.hub.restart()
            assert "not recognized by" not in self.hub.log()
