"""The home page and the progress page follow a server's status, with no reload."""

import re
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from tests.support import fake_notebook
from tests.support.browser import log_in
from tests.support.manifests import settings
from tests.support.meanwhile import occupy
from tests.support.waiting import eventually

ZONE = "Asia/Kathmandu"
PHONE = {"width": 375, "height": 700}
# Ada's servers never answer, so they stay where JupyterLab would be booting.
CONFIG = f"""
c.Spawner.http_timeout = 300
def boot(spawner):
    spawner.cmd = ["sleep", "300"] if spawner.user.name == "ada" else {fake_notebook.COMMAND!r}
c.Spawner.pre_spawn_hook = boot
c.GPUSpawner.gpu_choice = True
"""


def sees(page, words):
    expect(page.locator("body")).to_contain_text(words, use_inner_text=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def status_of(hub, user, server=""):
    return hub.api("GET", f"/gpu/server/{user}/{server}").json()


def wait_in_line(hub, page, user, server=""):
    assert hub.start(user, {"gpu": 1}, server).status_code == 202
    page.goto(f"{hub.url}/hub/spawn-pending/{user}/{server}".rstrip("/"))
    sees(page, "1st in line")


def follow_a_wait(cluster, start_hub, browser, subtests, server, viewport):
    cluster.add_node("gpu", gpus=1)
    cluster.create(settings(timeLimit="5m"))
    hub = start_hub(CONFIG)
    occupy(cluster, "holder")
    context = browser.new_context(timezone_id=ZONE, locale="en-GB", viewport=viewport)
    page, other, home = (context.new_page() for _ in range(3))
    faults = []
    context.on("weberror", lambda fault: faults.append(fault.error))
    log_in(page, hub, "ada")
    stop = home.locator(f"#stop-{server}" if server else "#stop")

    with subtests.test("both pages say that it waits"):
        wait_in_line(hub, page, "ada", server)
        other.goto(page.url)
        home.goto(f"{hub.url}/hub/home")
        sees(other, "You are waiting in line.")
        sees(home, re.compile("Waiting for a GPU.*1st in line"))
        expect(stop).to_be_hidden()
        assert home.evaluate("document.documentElement.scrollWidth <= innerWidth")
        home.evaluate("window.neverReloaded = true")

    with subtests.test("Leave works again after the network was down"):
        page.route("**/api/gpu/leave/**", lambda route: route.abort(), times=1)
        button(page, "Leave the line").click()
        sees(page, "The hub is not answering. Try again.")
        button(page, "Leave the line").click()
        page.wait_for_url("**/hub/home")

    with subtests.test("leaving is confirmed in every tab, and is no failure"):
        for tab in (page, other, home):
            sees(tab, "You have left the line.")
            expect(button(tab, "Leave the line")).to_have_count(0)
            assert "Spawn" not in tab.inner_text("body")
        assert cluster.get("AppWrapper", f"jupyter-ada--{server}".rstrip("-")) is None
        assert not re.findall(r"^\[E .*", hub.log(), re.MULTILINE)

    with subtests.test("a waiter is told that an admin stopped it"):
        wait_in_line(hub, page, "ada", server)
        hub.stop("ada", server)
        sees(page, re.compile("An admin.* took your last request out of the line"))

    with subtests.test("while it boots, the end time stays in view, in the browser's zone"):
        wait_in_line(hub, page, "ada", server)
        cluster.delete("AppWrapper", "holder")
        sees(page, "reaches its time limit")
        expect(stop).to_be_visible()
        ends = datetime.fromtimestamp(status_of(hub, "ada", server)["ends_at"], ZoneInfo(ZONE))
        expect(page.locator("#gpu-notices")).to_contain_text(
            f"{ends.hour}:{ends:%M} (in 4 minutes)"
        )

    with subtests.test("the button has followed, and frees the GPU"):
        button(page, "Cancel the start").click()
        page.wait_for_url("**/hub/home")
        assert cluster.list("AppWrapper") == []
        sees(home, "You have cancelled the start.")
        expect(stop).to_be_hidden()
        assert "time limit" not in home.inner_text("body")
        assert home.evaluate("window.neverReloaded")

    with subtests.test("only the button of its own start stops a server that has come up"):
        occupy(cluster, "holder")
        hub.start("bo", {"gpu": 1}, server)
        leave = eventually(lambda: status_of(hub, "bo", server)["actions"])[-1]["url"]
        cluster.delete("AppWrapper", "holder")
        hub.wait_until_ready("bo", server)
        assert hub.api("POST", f"/gpu/leave/bo/{server}").ok
        assert hub.server("bo", server)["ready"]
        assert hub.request("POST", leave).ok
        assert cluster.list("AppWrapper") == []
        assert re.search("An admin.* stopped it", status_of(hub, "bo", server)["message"])

    with subtests.test("a start that follows a refused one is not answered as running"):
        occupy(cluster, "holder")
        hub.refusal("bo", {"gpu": 2})
        assert hub.start("bo", {"gpu": 1}).status_code == 202

    assert faults == []


@pytest.mark.soak
def test_a_named_server_on_a_phone(cluster, start_hub, browser, subtests):
    follow_a_wait(cluster, start_hub, browser, subtests, "big", PHONE)
