"""From a GPU's samples to the GPU page, `doctor` and an idle stop."""

import re
import time

import pytest
from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.dispatcher import reaches
from tests.support.gpu_use import doctor_says
from tests.support.hub import Tab
from tests.support.manifests import model, wrapper
from tests.support.waiting import eventually


def test_only_a_gpu_that_is_seen_to_do_no_work_is_taken(cluster, start_either_hub, gpu_use):
    cluster.add_node("gpu", gpus=3, labels=model("Tesla-T4"))
    hub = start_either_hub(
        gpu_use.hub_config + "c.GPUSpawner.gpu_idle_timeout = c.GPUSpawner.gpu_idle_warning = 1"
    )
    gpu_use.make_busy(cluster.namespace, "jupyter-trainer", 60)
    hub.start("trainer", {"gpu": 2})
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
