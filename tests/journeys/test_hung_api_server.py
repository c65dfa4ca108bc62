"""An API server that keeps its connections open, and answers on none of them."""

import time

import pytest
from playwright.sync_api import expect

from tests.journeys.test_waiting import NO_WAIT_FOR_AN_ANSWER, ONE, join, names, told
from tests.support.browser import log_in
from tests.support.meanwhile import occupy
from tests.support.waiting import eventually

HANG_SECONDS = 60
# Less than the 35 s after which a request to the API server is given up.
PROMPT_SECONDS = 25


def test_pages_answer_and_those_who_wait_are_told(cluster, start_either_hub):
    cluster.add_node("gpu", gpus=1)
    hub = start_either_hub(NO_WAIT_FOR_AN_ANSWER)
    occupy(cluster, "holder")
    join(hub, cluster, "leaver", "stayer")
    told(hub, "stayer", "2nd in line")
    events = hub.progress("stayer")
    next(events)

    with cluster.plane.api_server_hung():
        assert any("not answering" in event["message"] for event in events)
        assert "not answering" in hub.page_as("visitor", "/hub/gpus").text
        hub.stop("leaver")

    assert any("1st in line" in event["message"] for event in events)
    cluster.delete("AppWrapper", "holder")
    hub.wait_until_ready("stayer")
    assert names(cluster, "AppWrapper") == ["jupyter-stayer"]


@pytest.mark.soak
def test_pages_answer_and_the_line_survives_for_a_minute(
    cluster, start_hub, start_dispatcher, audit, page
):
    def promptly(action, *args):
        began = time.monotonic()
        action(*args)
        assert time.monotonic() - began < PROMPT_SECONDS

    def leave():
        page.get_by_role("button", name="Leave the line").click()
        page.wait_for_url("**/hub/home")

    cluster.add_node("gpu", gpus=1)
    start_dispatcher()
    hub = start_hub(NO_WAIT_FOR_AN_ANSWER + "c.JupyterHub.services = []")
    hub.start("holder", ONE)
    hub.wait_until_ready("holder")
    join(hub, cluster, "leaver", "stopped", "stayer")
    told(hub, "stayer", "3rd in line")
    stayers_events = hub.progress("stayer")
    next(stayers_events)
    log_in(page, hub, "leaver")

    with cluster.plane.api_server_hung():
        ends = time.monotonic() + HANG_SECONDS
        promptly(page.goto, f"{hub.url}/hub/gpus")
        page.goto(f"{hub.url}/hub/spawn-pending/leaver")
        promptly(leave)
        promptly(hub.stop, "stopped")
        promptly(next, (one for one in stayers_events if "not answering" in one["message"]))
        while time.monotonic() < ends:
            promptly(page.goto, f"{hub.url}/hub/gpus")
            assert "not answering" in page.inner_text("#gpus")
            assert "in line" not in page.inner_text("#gpus")
            assert "0 of 1" in page.inner_text("#gpus")
            promptly(page.goto, f"{hub.url}/hub/spawn")
            expect(page.locator("#gpu-message")).to_contain_text("not answering")
            assert "restarted" not in page.inner_text("form")

    for event in stayers_events:
        assert "not running" not in event["message"]
        if "1st in line" in event["message"]:
            break
    eventually(lambda: len(cluster.list("Secret")) == 2)
    assert names(cluster, "AppWrapper") == ["jupyter-holder", "jupyter-stayer"]
    page.goto(f"{hub.url}/hub/spawn")
    assert "restarted" not in page.inner_text("form")
    hub.stop("holder")
    hub.wait_until_ready("stayer")
    hub.stop("stayer")
    audit.passes(most_gpus=1, pods=["jupyter-holder", "jupyter-stayer"])
