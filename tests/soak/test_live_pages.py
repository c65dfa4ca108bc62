"""The home page and the progress page, on each JupyterHub and through a restart of it."""

import re
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

from tests.journeys.test_live_pages import PHONE, button, follow_a_wait, sees, status_of
from tests.support.browser import log_in
from tests.support.mail import mail_server
from tests.support.manifests import settings
from tests.support.meanwhile import gpus, occupy, uid
from tests.support.versions import start_either_hub
from tests.support.waiting import eventually

__all__ = ["start_either_hub"]

# What the JupyterLab extension does when it is asked to save.
A_TAB_THAT_SAVES = """
    window.tab = new BroadcastChannel("gpu-spawner-documents:ada/");
    tab.onmessage = () => {
        tab.postMessage({ path: "a.ipynb", saved: false });
        setTimeout(() => tab.postMessage({ path: "a.ipynb", saved: (window.saved = true) }), 1500);
    };
"""


def test_the_default_server(cluster, start_either_hub, browser, subtests):
    follow_a_wait(cluster, start_either_hub, browser, subtests, "", {"width": 1280, "height": 720})


def test_a_start_that_is_not_answered_yet_can_be_left(cluster, start_either_hub):
    cluster.add_node("gpu", gpus=1)
    hub = start_either_hub("""
        c.JupyterHub.tornado_settings.update({"slow_spawn_timeout": 60})
        c.JupyterHub.authenticate_prometheus = False
    """)
    occupy(cluster, "holder")
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(hub.start, "ada", {"gpu": 1})
        eventually(lambda: cluster.get("Secret", "jupyter-ada.env"))
        assert hub.api("POST", "/gpu/leave/ada").ok
        assert answer.result().json()["message"] == "You have left the line."
    assert cluster.get("AppWrapper", "jupyter-ada") is None
    assert not re.findall(r"^\[E .*", hub.log(), re.MULTILINE)
    assert "apihandlers.users.UserServerAPIHandler" in hub.request("GET", "/hub/metrics").text


def test_a_form_with_no_script_can_change_a_request(cluster, start_either_hub, browser):
    cluster.add_node("gpu", gpus=2)
    hub = start_either_hub('c.JupyterHub.tornado_settings.update({"slow_spawn_timeout": 60})')
    occupy(cluster, "holder")
    context = browser.new_context(java_script_enabled=False, viewport=PHONE)
    first, second = context.new_page(), context.new_page()
    log_in(first, hub, "ada", to="/hub/spawn")
    second.goto(first.url)
    for page, count in ((first, "2"), (second, "1")):
        page.locator("#gpu-count").select_option(count)
        button(page, "Start").click()
        eventually(lambda: status_of(hub, "ada")["state"] == "waiting")
    expect(second.get_by_role("heading", name="You are already waiting")).to_be_visible()
    button(second, "Change my request").click()
    hub.wait_until_ready("ada")
    assert gpus(cluster, "ada") == 1
    assert not re.findall(r"^\[E .*|^Traceback", hub.log(), re.MULTILINE)


def test_a_kept_place_is_taken_up(cluster, start_hub, start_dispatcher, browser, subtests):
    cluster.add_node("gpu", gpus=1)
    cluster.create(settings(timeLimit="1h"))
    start_dispatcher()
    occupy(cluster, "holder")
    context = browser.new_context(viewport=PHONE)
    page, home = context.new_page(), context.new_page()
    with mail_server() as mailbox:
        hub = start_hub(f"""
            c.JupyterHub.services = []
            c.GPUSpawner.notify_urls = ["{mailbox.url}&to={{username}}@example.org"]
        """)
        log_in(home, hub, "ada")
        # As after a one-click offer, what waits is not the choice that is remembered.
        offer = {"gpu": "1", "form_shown": "gpu=0", "form_chosen": "gpu=0"}
        offer["_xsrf"] = home.evaluate("jhdata.xsrf_token")
        page.goto(context.request.post(f"{hub.url}/hub/spawn", form=offer).url)
        sees(page, "1st in line")
        hub.start("bo", {"gpu": 1}, "big")
        eventually(lambda: cluster.get("AppWrapper", "jupyter-bo--big"))
        kept = uid(cluster, "AppWrapper", "ada")
        hub.restart(kill=True)

        with subtests.test("both open pages say so, and so does one e-mail"):
            for tab in (page, home):
                sees(tab, "your place is kept")
            eventually(lambda: len(mailbox.received) == 2)
            assert mailbox.subjects("ada@example.org") == [
                "Your wait was interrupted, and your place is kept"
            ]

    with subtests.test("a kept place can be given up"):
        assert hub.api("POST", "/gpu/leave/bo/big").ok
        assert cluster.get("AppWrapper", "jupyter-bo--big") is None
        assert hub.api("POST", "/gpu/resume/bo/big").status_code == 409

    with subtests.test("one button goes on, with the same request"):
        button(home, "Go on waiting").click()
        sees(page, "1st in line")
        cluster.delete("AppWrapper", "holder")
        page.wait_for_url("**/user/ada/**")
        assert (uid(cluster, "AppWrapper", "ada"), gpus(cluster, "ada")) == (kept, 1)

    with subtests.test("the end time goes with the hub's own Stop"):
        home.goto(f"{hub.url}/hub/home")
        sees(home, re.compile(r"time limit.*\(in 5\d minutes\)"))
        button(home, "Stop My Server").click()
        sees(home, "Start My Server")
        expect(home.locator(".announcement")).to_be_hidden()

    with subtests.test("JupyterLab saves before the GPU is given back"):
        hub.start("ada", {"gpu": 1})
        page.goto(f"{hub.url}/hub/token")
        page.evaluate(f"() => {{ {A_TAB_THAT_SAVES} }}")
        home.once("dialog", lambda dialog: dialog.accept())
        with home.expect_request("**/api/gpu/give-back/**"):
            button(home, "Give back the GPU").click()
        assert page.evaluate("window.saved")
