"""The spawn page follows its server and the cluster, and remembers only its user's own choice."""

import re
from datetime import UTC, datetime, timedelta

import yaml
from playwright.sync_api import expect

from gpu_spawner.formats.profile import object_name
from tests.support.browser import log_in
from tests.support.manifests import GPU, config_map, model, pod
from tests.support.reserving import reservation
from tests.support.waiting import eventually

CHOICE = {"gpu": 4, "gpu_model": "A100"}


def test_start_does_what_the_page_says(cluster, start_hub, page, subtests):
    def stored():
        found = yaml.safe_load(cluster.get("ConfigMap", object_name("ada"))["data"]["profile"])
        return {key: found[key] for key in CHOICE}

    def started(name="jupyter-ada"):
        """The GPU count and the node of the server that the page goes to."""
        page.wait_for_url("**/user/ada/**")
        [spec] = (p["spec"] for p in cluster.list("Pod") if p["metadata"]["name"].startswith(name))
        limits = spec["containers"][0]["resources"].get("limits", {})
        return int(limits.get(GPU, 0)), spec["nodeName"]

    def open_again():
        hub.stop("ada")
        page.goto(f"{hub.url}/hub/spawn")

    cluster.add_node("cpu")
    cluster.create(config_map(object_name("ada"), profile=yaml.safe_dump(CHOICE)))
    hub = start_hub()
    page.set_viewport_size({"width": 360, "height": 740})
    log_in(page, hub, "ada", to="/hub/spawn")
    start, count = page.get_by_role("button", name="Start", exact=True), page.get_by_label("GPUs")
    active, verdict = page.locator("#spawn-active"), page.locator("#gpu-verdict")

    with subtests.test("GPUs that return are offered, but not taken"):
        expect(page.get_by_text("your server starts without")).to_be_visible()
        cluster.add_node("t4", gpus=2, labels=model("T4"))
        expect(count).to_have_value("0")
        expect(page.get_by_text("your server starts without")).to_be_hidden()
        start.click()
        assert started()[0] == 0
        assert stored() == CHOICE

    with subtests.test("a start's notices stay in view once the server runs"):
        hub.stop("ada")
        hub.start("ada")
        hub.wait_until_ready("ada")
        page.goto(f"{hub.url}/hub/home")
        expect(page.locator("#gpu-servers")).to_contain_text("can be found now")

    with subtests.test("a start while the model's nodes are away keeps the choice"):
        open_again()
        expect(count).to_have_value("2")
        start.click()
        assert started() == (2, "t4")
        assert stored() == CHOICE

    with subtests.test("so does the one-click alternative"):
        cluster.add_node("a100", gpus=4, labels=model("A100", 81920))
        cluster.create(pod("squatter", 4, nodeName="a100"))
        open_again()
        page.get_by_role("button", name="Start now with 2 T4").click()
        assert started() == (2, "t4")
        assert stored() == CHOICE
        open_again()

    for server in ("", "big"):
        with subtests.test("after Back, the request can be changed", server=server):
            page.goto(f"{hub.url}/hub/spawn/ada/{server}".rstrip("/"))
            count.select_option("0")
            page.get_by_label("A100").click()
            expect(count).to_have_value("1")
            start.click()
            expect(page.locator("#progress-message")).to_contain_text("1st in line")
            page.go_back()
            expect(active).to_contain_text("1st in line")
            page.get_by_label("T4").check()
            count.select_option("1")
            expect(verdict).to_have_text("This can start now.")
            start.click()
            expect(active).to_be_focused()
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
            page.get_by_role("button", name="Change my request").click()
            assert started() == (1, "t4")
            eventually(lambda: stored() == {"gpu": 1, "gpu_model": "T4"})
            hub.stop("ada", server)

    with subtests.test("it knows of a start from elsewhere, and of reserved GPUs"):
        page.goto(f"{hub.url}/hub/spawn")
        hub.start("ada", {"gpu": 0})
        hub.wait_until_ready("ada")
        start.click()
        expect(active).to_contain_text("already running")
        soon = (datetime.now(UTC) + timedelta(hours=1)).isoformat(timespec="seconds")
        cluster.create(reservation("class", gpus=1, model="T4", **{"from": soon}))
        expect(page.locator("[data-free=T4]")).to_have_text("1 of 2 free, 1 reserved")

    with subtests.test("a reservation's times are in the browser's zone"):
        count.select_option("2")
        expect(verdict).to_contain_text(re.compile(r"reserved from .*\(in \d+ minutes\) until"))
        expect(verdict).not_to_contain_text("UTC")
