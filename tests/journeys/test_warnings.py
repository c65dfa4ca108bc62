"""Warnings before a stop, and the buttons that go with them, as a user meets them."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import log_in, record_notifications
from tests.support.dispatcher import leave_time, reaches
from tests.support.gpu_use import REPORTING, set_gpu
from tests.support.hub import Tab, actions, request
from tests.support.manifests import settings, wrapper
from tests.support.waiting import eventually

PROFILES = """
    gpu = {"extra_resource_limits": {"nvidia.com/gpu": "1"}}
    c.KubeSpawner.profile_list = [
        {"display_name": "GPU", "slug": "gpu", "kubespawner_override": gpu},
    ]
"""


@pytest.mark.soak
def test_an_idle_server_is_warned_kept_and_given_back(cluster, start_hub, page, subtests):
    cluster.add_node("gpu", gpus=1)
    hub = start_hub(f"""
        {REPORTING}
        c.GPUSpawner.gpu_idle_timeout = 1
        c.GPUSpawner.gpu_idle_keeps = 1
        c.GPUSpawner.gpu_idle_warning = 600
    """)
    hub.start("ada", {"gpu": 1})
    tab = Tab(hub, "ada")
    notifications = record_notifications(page)
    log_in(page, hub, "ada")
    card = page.locator("#gpu-servers")

    with subtests.test("nobody is warned while nobody waits"):
        expect(card).to_contain_text("Your server has 1 GPU.")
        assert actions(tab.status()) == ["give-back"]
        assert tab.post("keep").status_code == 409

    with subtests.test("the open page warns, and notifies once"):
        cluster.create(wrapper("first", gpus=1))
        expect(card).to_contain_text(re.compile(r"someone is waiting.* \(in 9 minutes\)"))
        page.reload()
        expect(card).to_contain_text("someone is waiting")
        assert notifications == [tab.status()["warning"]["message"]]

    with subtests.test("it is kept, but only so many times in a row"):
        page.get_by_role("button", name="Keep it").click()
        expect(card).to_contain_text("Your server is kept.")
        warned = tab.reaches("warned")
        assert actions(warned) == ["give-back"]
        assert "1 time in a row" in tab.post("keep").json()["message"]

    with subtests.test("the warning ends when the waiter leaves"):
        cluster.delete("AppWrapper", "first")
        assert tab.reaches("running")["news"] == []

    with subtests.test("work starts the count again"):
        set_gpu(hub, "ada", 90)
        eventually(lambda: tab.status()["use"]["busy"])
        set_gpu(hub, "ada", 0)
        cluster.create(wrapper("second", gpus=1))
        assert "keep" in actions(tab.reaches("warned"))

    with subtests.test("giving the GPU back restarts the server, and the choice is remembered"):
        page.once("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Give back the GPU").click()
        page.wait_for_url("**/user/ada/**")
        reaches(cluster, "second", running=1)
        assert tab.status()["gpus"] is None
        assert tab.post("give-back").status_code == 409
        assert "started again" in request(hub, warned["ending_url"]).json()["message"]
        hub.stop("ada")
        page.goto(f"{hub.url}/hub/spawn")
        expect(page.get_by_label("GPUs")).to_have_value("1")

    with subtests.test("the progress page notifies of a start that came after a wait"):
        page.get_by_role("button", name="Start", exact=True).click()
        assert tab.reaches("waiting")
        expect(page.locator("#progress-message")).to_contain_text("1st in line")
        cluster.delete("AppWrapper", "second")
        page.wait_for_url("**/user/ada/**")
        assert notifications[-1] == "Your wait is over, and your server has started."


# JupyterHub 6 has the test above.
@pytest.mark.parametrize("start_either_hub", [5], indirect=True)
@pytest.mark.soak
def test_rights_limits_and_profiles(cluster, start_either_hub, page, subtests):
    cluster.add_node("gpu", gpus=2)
    cluster.create(settings(teamTimeLimits="brief: 1h"))
    hub = start_either_hub(f"""{PROFILES}
    c.JupyterHub.allow_named_servers = True
    c.GPUSpawner.teams = lambda spawner: ["brief"] if spawner.user.name == "bo" else []
    c.Authenticator.allowed_users = {{"cy"}}
    c.JupyterHub.load_roles = [{{"name": "guest", "scopes": ["access:servers"], "users": ["cy"]}}]
    """)
    log_in(page, hub, "bo")
    hub.start("ada", {"profile": "gpu"}, "lab")
    hub.start("bo", {"profile": "gpu"})
    ada, bo = Tab(hub, "ada", "lab"), Tab(hub, "bo")

    with subtests.test("a time limit is warned of, and the open page says why it stopped"):
        page.reload()
        leave_time(cluster, "jupyter-bo", 300)
        warned = bo.reaches("warned")
        expect(page.get_by_role("button", name="Notify me")).to_be_visible()
        assert warned["warning"]["cause"] == "time-limit"
        assert warned["warning"]["at"] == warned["ends_at"]
        leave_time(cluster, "jupyter-bo", 0)
        expect(page.locator("#gpu-servers")).to_contain_text("was stopped. It reached its time")
        expect(page.locator("#stop")).to_have_count(0)

    with subtests.test("a guest sees the status, but has no buttons"):
        guest = Tab(hub, "ada", "lab", caller="cy")
        assert (guest.status()["gpus"]["count"], guest.status()["actions"]) == (1, [])
        assert {guest.post(name).status_code for name in ("keep", "give-back", "leave")} == {403}

    with subtests.test("only the signed address answers without a token"):
        link = ada.status()["ending_url"]
        assert request(hub, link).json().keys() == {"state", "message"}
        assert request(hub, link).headers["Access-Control-Allow-Origin"] == "*"
        assert request(hub, link.replace("/ada/lab", "/bo")).status_code == 404
        assert request(hub, "/hub/api/gpu/server/ada/lab").status_code == 403

    with subtests.test("a GPU that came with a profile can be given back"):
        assert ada.post("give-back").json()["next"] == "/hub/spawn-pending/ada/lab"
        assert ada.reaches("running")["gpus"] is None
        assert hub.server("ada", "lab")["user_options"] == {"profile": "gpu"}
