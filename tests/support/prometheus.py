"""A real Prometheus on loopback, and the rules and queries that we ship."""

import json
from contextlib import contextmanager, suppress
from pathlib import Path

import requests
import yaml

from gpu_spawner.demo import binaries
from gpu_spawner.demo.ports import LOOPBACK, free_ports
from gpu_spawner.demo.process import Process

PACKAGES = ["prometheus==2.34.0"]

MONITORING = Path(__file__).parents[2] / "deploy" / "monitoring"
RULES = MONITORING / "alerts.yaml"
ALERTS = {
    rule["alert"]: rule["expr"]
    for group in yaml.safe_load(RULES.read_text())["groups"]
    for rule in group["rules"]
}
PANELS = {
    f"{panel['title']} {target['refId']}": target["expr"]
    for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    for target in panel["targets"]
}


class Prometheus:
    def __init__(self, address):
        self._url = f"http://{address}"

    def is_ready(self):
        with suppress(requests.ConnectionError):
            return self._get("/-/ready").ok

    def query(self, expression):
        return self._data("query", query=expression)["result"]

    def rules(self):
        groups = self._data("rules")["groups"]
        return {rule["name"]: rule for group in groups for rule in group["rules"]}

    def firing(self):
        return {name for name, rule in self.rules().items() if rule["state"] == "firing"}

    def _data(self, endpoint, **parameters):
        response = self._get(f"/api/v1/{endpoint}", **parameters)
        assert response.ok, response.text
        return response.json()["data"]

    def _get(self, path, **parameters):
        with requests.Session() as session:
            session.trust_env = False
            return session.get(self._url + path, params=parameters, timeout=30)


@contextmanager
def running(directory, rules=RULES, jobs=()):
    """It scrapes and evaluates every second."""
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(rules)],
        "scrape_configs": list(jobs),
    }
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"{LOOPBACK}:{free_ports(1)[0]}"
    command = [binaries.install(PACKAGES) / "prometheus", f"--web.listen-address={address}"]
    with Process("Prometheus", command, log=directory / "prometheus.log") as process:
        prometheus = Prometheus(address)
        process.wait_until(prometheus.is_ready)
        yield prometheus
