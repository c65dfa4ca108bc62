"""A real Prometheus scrapes a hub, a dispatcher and the webhook, on a cluster that goes wrong."""

import math
import re

import pytest

from gpu_spawner.demo.process import LOOPBACK, free_ports
from gpu_spawner.demo.stand_ins.machines import pool_manifest
from tests.dispatch.test_scaling import sizes, work
from tests.journeys.test_waiting import NO_WAIT_FOR_AN_ANSWER, ONE, join
from tests.support import prometheus, webhook
from tests.support.faulty_dispatcher import Faults
from tests.support.manifests import pod, quota, settings
from tests.support.reserving import run
from tests.support.waiting import eventually


def hastened(directory):
    """The rules, with every `for` cut to 3 s and each time limit to 2 s. Ranges are as shipped."""
    text = re.sub(r"for: \d+[mh]", "for: 3s", prometheus.RULES.read_text())
    path = directory / "alerts.yaml"
    path.write_text(re.sub(r"> (60|3600|21600)\b", "> 2", text))
    return path


def job(name, url, **fields):
    scheme, _, address = url.partition("://")
    return {"job_name": name, "scheme": scheme, "static_configs": [{"targets": [address]}]} | fields


@pytest.fixture
def serving(cluster, tmp_path):
    with webhook.installed(cluster, tmp_path / "webhook") as (server, tenant, _):
        yield server, tenant


def test_each_alert_fires_for_its_own_fault_and_each_panel_shows_something(
    cluster, start_hub, start_dispatcher, serving, tmp_path
):
    server, tenant = serving
    cluster.add_node("gpu", gpus=1)
    sold_out = pool_manifest("sold-out", maximum=1, gpus=2, boot_seconds=None)
    cluster.create_all(*quota(8, {"default": 8}), settings(poolsComplete="true"))
    (port,) = free_ports(1)
    flags = ("--scale-up", f"--port={port}")
    dispatcher = start_dispatcher(*flags).says("Dispatching")
    hub = start_hub(NO_WAIT_FOR_AN_ANSWER + "c.JupyterHub.services = []")
    token = {"credentials": hub.process.token}
    jobs = [
        job("hub", hub.url, metrics_path="/hub/metrics", authorization=token),
        job("dispatcher", f"http://{LOOPBACK}:{port}"),
        job("webhook", server.url, tls_config={"ca_file": str(server.cert)}),
    ]
    with prometheus.running(tmp_path, hastened(tmp_path), jobs) as monitor:
        fired = set()

        def fires(*alerts):
            eventually(lambda: monitor.firing() == set(alerts))
            fired.update(alerts)

        def shows(query):
            return any(0 < float(one["value"][1]) < math.inf for one in monitor.query(query))

        eventually(lambda: len(monitor.query("sum_over_time(up[1m]) > 5")) == len(jobs))
        assert {rule["state"] for rule in monitor.rules().values()} == {"inactive"}
        empty = {name for name, query in prometheus.PANELS.items() if not shows(query)}

        cluster.create(work("too-wide", gpus=4))
        fires("GPUWorkCanNeverRun")
        empty = {name for name in empty if not shows(prometheus.PANELS[name])}
        cluster.delete("AppWrapper", "too-wide")
        fires()

        dispatcher.kill()
        fires("GPUQueueNotRunning")
        faults = Faults(tmp_path)
        faults.set("decide", "block", _STUCK_AFTER=1, _GIVE_UP_AFTER=600)
        dispatcher = start_dispatcher(*flags, launcher=faults.launcher)
        fires("GPUQueueNotRunning", "GPUDispatcherNotDeciding")
        empty = {name for name in empty if not shows(prometheus.PANELS[name])}
        dispatcher.kill()
        faults.set()
        dispatcher = start_dispatcher(*flags, launcher=faults.launcher)
        fires()

        assert hub.refusal("greedy", {"gpu": 4})
        assert tenant.refusal(pod("round", 1, nodeName="gpu"))
        hub.start("ada", ONE)
        hub.wait_until_ready("ada")
        join(hub, cluster, "bo")
        fires("GPUWorkWaitingTooLong")
        empty = {name for name in empty if not shows(prometheus.PANELS[name])}
        hub.stop("ada")
        hub.wait_until_ready("bo")
        fires("GPUWaitsAreLong")

        assert run(cluster, "budget tiny --team default --hours 0.001").exit_code == 0
        fires("GPUWaitsAreLong", "GPUBudgetNearlySpent")
        cluster.delete("Budget", "tiny")
        fires("GPUWaitsAreLong")

        faults.set("decide", "error", times=1)
        cluster.add_node("cpu")
        lasting = "GPUWaitsAreLong", "GPUDispatcherErrors"
        fires(*lasting)

        # Each counter must be scraped at 0 first, although this dispatcher has never raised it.
        cluster.create(sold_out)
        eventually(lambda: monitor.query("gpu_spawner_scale_up_failures_total == 0"))
        cluster.create(work("unlucky", gpus=2))
        eventually(lambda: sizes(cluster) == {"sold-out": 1})
        for name in empty:
            eventually(lambda name=name: shows(prometheus.PANELS[name]))
        cluster.patch("ConfigMap", "gpu-spawner", {"data": {"machineTimeout": "1s"}})
        eventually(lambda: sizes(cluster) == {"sold-out": 0})
        cluster.delete("AppWrapper", "unlucky")
        fires(*lasting, "GPUScaleUpFailing")

        cluster.plane.stop_api_server()
        fires(*lasting, "GPUScaleUpFailing", "GPUClusterUnreadable")
        assert fired == set(prometheus.ALERTS)
