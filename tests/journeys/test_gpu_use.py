"""From a GPU's samples to the GPU page, `doctor` and an idle stop."""

import re
import time

import msgspec
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from gpu_spawner.cli import main
from gpu_spawner.demo.stand_ins.nodes import DEVICE_CLASS, slice_manifest
from gpu_spawner.kube import hub_reports
from gpu_spawner.kube.hub_reports import Entry, HubReport
from gpu_spawner.telemetry.prometheus import Prometheus, PrometheusReader, use_report
from tests.support.browser import log_in
from tests.support.claims import choice, claiming, template
from tests.support.dispatcher import reaches
from tests.support.gpu_use import doctor_says, managed_prometheus
from tests.support.hub import Tab
from tests.support.manifests import config_map, model, pod, pod_spec, wrapper
from tests.support.waiting import eventually


def test_only_a_gpu_that_is_seen_to_do_no_work_is_taken(cluster, start_either_hub, gpu_use):
    # On a shared card the exporter writes 0 for each pod, since it cannot see their processes.
    cluster.add_node("gpu", gpus=2, labels=model("Tesla-T4-SHARED"))
    hub = start_either_hub(
        gpu_use.hub_config + "c.GPUSpawner.gpu_idle_timeout = c.GPUSpawner.gpu_idle_warning = 1"
    )
    gpu_use.make_busy(cluster.namespace, "jupyter-trainer", 60)
    hub.start("trainer", {"gpu": 1})
    hub.start("away", {"gpu": 1})
    trainer, away = Tab(hub, "trainer"), Tab(hub, "away")
    eventually(lambda: trainer.status()["use"] and away.status()["use"])
    eventually(lambda: "for every running GPU server (2)" in doctor_says(cluster, "ok"))
    at_first = hub.server("trainer")["last_activity"]
    eventually(lambda: hub.server("trainer")["last_activity"] > at_first)

    gpu_use.silent = True
    eventually(lambda: not (trainer.status()["use"] or away.status()["use"]))
    cluster.create(wrapper("waiting", gpus=1))
    assert f"{cluster.namespace}/jupyter-away" in doctor_says(cluster, "warning")
    asked_here = doctor_says(cluster, "warning", "--prometheus-url", gpu_use.prometheus.url)
    assert "no current samples for 2 GPU pods" in asked_here

    gpu_use.prometheus.process.kill()
    assert "cannot be reached" in doctor_says(cluster, "failed")
    assert "and no other is stopped as idle." in hub.page_as("admin", "/hub/gpus").text
    assert away.status()["state"] == "running"

    gpu_use.silent = False
    gpu_use.prometheus.start()

    def stopped_despite_its_open_tab():
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        hub.api("POST", "/users/away/activity", json={"servers": {"": {"last_activity": now}}})
        return hub.server("away") is None

    eventually(stopped_despite_its_open_tab)
    reaches(cluster, "waiting", running=1)
    assert trainer.status()["state"] == "running"


def test_doctor_asks_prometheus_with_a_token_and_the_hubs_queries(cluster, gpu_use, tmp_path):
    cluster.add_node("amd", resources={"amd.com/gpu": "2"})
    cluster.add_node("dra")
    on_amd = pod("on-amd")
    on_amd["spec"]["containers"][0]["resources"]["limits"]["amd.com/gpu"] = 2
    claims_two = pod("claims-two") | {"spec": claiming(pod_spec(), "two")}
    cluster.create_all(DEVICE_CLASS, slice_manifest("dra", 2), template("two", choice(2)))
    cluster.create_all(on_amd, claims_two)
    for name in ("on-amd", "claims-two"):
        eventually(lambda name=name: cluster.get("Pod", name)["status"]["phase"] == "Running")
    (token := tmp_path / "token").write_text("secret")

    with managed_prometheus(gpu_use.prometheus.url, "secret") as url:
        asked = [f"--prometheus-url={url}"]
        assert "(403). Check --prometheus-token-file" in doctor_says(cluster, "failed", *asked)
        asked.append(f"--prometheus-token-file={token}")
        assert "no running GPU pod lacks samples" in doctor_says(cluster, "ok", *asked)

        first_of_two = 'DCGM_FI_DEV_GPU_UTIL{UUID=~".*-0"} or amd_gpu_gfx_activity'
        of_the_hub = use_report(PrometheusReader(Prometheus(url), {"busy": first_of_two}), 0, {})
        entry = msgspec.json.encode(Entry(time.time(), HubReport(of_the_hub))).decode()
        cluster.create(config_map(hub_reports.NAME, hub=entry))
        half_measured = f"1 GPU pod ({cluster.namespace}/claims-two). Unless"
        eventually(lambda: half_measured in doctor_says(cluster, "warning", *asked))
        said = doctor_says(cluster, "warning", *asked, "--prometheus-query=busy=up{job='none'}")
        assert "2 GPU pods" in said
        assert 'check that the query "busy"' in said


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--prometheus-query=busy=up"], "needs --prometheus-url"),
        (["--prometheus-query=up"], "Write it as busy=PROMQL"),
        (["--prometheus-url=prometheus:9090"], "such as"),
    ],
)
def test_doctor_refuses_a_bad_flag(flags, says):
    result = CliRunner().invoke(main, ["doctor", *flags])
    assert (result.exit_code, says in result.output) == (2, True)


@pytest.mark.soak
def test_the_gpu_page_shows_what_prometheus_measures(cluster, start_hub, gpu_use, browser):
    cluster.add_node("gpu", gpus=3, labels=model("Tesla-T4"))
    hub = start_hub(gpu_use.hub_config + "c.GPUSpawner.gpu_idle_timeout = 1")
    gpu_use.make_busy(cluster.namespace, "jupyter-trainer", 60)
    hub.start("trainer", {"gpu": 2})
    hub.start("away", {"gpu": 1})
    log_in(page := browser.new_page(), hub, "admin", to="/hub/gpus")

    summary = "3 GPUs held: 2 busy, 1 idle. Their average use is 40%."
    expect(page.locator("#held-and-busy")).to_have_text(summary)
    row = page.locator("#holders tr", has_text="trainer")
    expect(row).to_contain_text("60% 9.6 GB of 32 GB")
    expect(row.get_by_role("img", name="at most 60%")).to_be_visible()

    own = browser.new_page()
    log_in(own, hub, "trainer", to="/hub/gpus")
    expect(own.locator(".gpu-chart")).to_have_accessible_name(re.compile("at most 60%"))

    gpu_use.prometheus.process.kill()
    expect(page.locator("#holders tr", has_text="away")).to_contain_text("unknown")
