"""Being told by e-mail, and answering a warning with "Extend"."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.dispatcher import leave_time
from tests.support.hub import Tab
from tests.support.mail import mail_server, silent_server
from tests.support.manifests import settings
from tests.support.versions import newest_hub_first
from tests.support.waiting import eventually

HOUR = 3600
STARTED, WARNED = "Your server has started", "Your server is about to be stopped"
ADA, LOOKED_UP = "ada@example.org", "robert@example.org"


@pytest.fixture
def mailbox():
    with mail_server() as mailbox:
        yield mailbox


@pytest.fixture
def silent():
    with silent_server() as address:
        yield address


@newest_hub_first
def test_users_are_told_once_and_may_extend(cluster, start_either_hub, mailbox, silent, page):
    cluster.add_node("gpu", gpus=1)
    cluster.create(settings(timeLimit="8h"))
    hub = start_either_hub(f"""
        c.GPUSpawner.notify_urls = [
            "json://{silent}/?rto=600",
            "json://hub:secret@{silent}/?rto=0.1",
            "{mailbox.url}&to={{username}}@example.org",
        ]

        async def look_up(spawner):
            return "{mailbox.url}&to={LOOKED_UP}"

        def before_start(spawner):
            if spawner.user.name == "bo":
                spawner.notify_urls = look_up

        c.Spawner.pre_spawn_hook = before_start
        c.GPUSpawner.gpu_choice = True
    """)

    def bo_waits():
        hub.start("bo", {"gpu": 1}, "thesis")
        assert any("1st in line" in event["message"] for event in hub.progress("bo", "thesis"))

    eventually(lambda: "Dispatching" in hub.log())
    hub.start("ada", {"gpu": 1})
    tab = Tab(hub, "ada")
    leave_time(cluster, "jupyter-ada", 300)
    eventually(lambda: mailbox.subjects(ADA) == [WARNED])
    assert "time limit" in mailbox.received[0].text
    assert "It stops at" in mailbox.received[0].text
    eventually(lambda: f'Could not send "{WARNED}" to ada by json' in hub.log())
    assert "hub:secret" not in hub.log()

    hub.process.kill()
    # Otherwise the next dispatcher would wait for the Lease to run out.
    cluster.delete("Lease", "gpu-spawner")
    hub.process.start()
    bo_waits()
    before = tab.status()
    assert before["state"] == "warned"
    refused = tab.post("extend")
    assert refused.status_code == 409
    assert "would delay somebody who is waiting" in refused.json()["message"]
    assert tab.status()["ends_at"] == before["ends_at"]

    hub.stop("bo", "thesis")
    log_in(page, hub, "ada")
    page.get_by_role("button", name="Extend").click()
    expect(page.locator("#gpu-servers")).to_contain_text("can run for 1 hour longer")
    after = tab.status()
    assert (after["state"], after["ends_at"]) == ("running", before["ends_at"] + HOUR)

    bo_waits()
    leave_time(cluster, "jupyter-ada", 300)
    eventually(lambda: len(mailbox.received) > 1)
    hub.stop("ada")
    eventually(lambda: mailbox.subjects(LOOKED_UP) == [STARTED])
    assert "user bo, server thesis" in mailbox.received[-1].text

    hub.start("cy", {"gpu": 1, "gpu_meanwhile": True})
    hub.wait_until_ready("cy")
    hub.stop("bo", "thesis")
    eventually(lambda: mailbox.subjects("cy@example.org") == ["It is your turn for a GPU"])
    assert "held for you until" in mailbox.received[-1].text

    # One for each end that drew near, and none for the restart or for a start with no wait.
    assert mailbox.subjects(ADA) == [WARNED, WARNED]
