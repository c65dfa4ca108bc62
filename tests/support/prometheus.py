"""A real Prometheus on loopback, and the rules and queries that we ship."""

import json
from contextlib import contextmanager
from pathlib import Path

import requests
import yaml

from gpu_spawner.demo import prometheus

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
    def __init__(self, url):
        self._url = url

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
    with prometheus.Prometheus(directory, jobs, [rules]) as server:
        yield Prometheus(server.url)
