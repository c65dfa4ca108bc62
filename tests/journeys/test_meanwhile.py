"""Working without a GPU while waiting for one."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.dispatcher import reaches
from tests.support.hub import Tab, actions, request
from tests.support.manifests import wrapper
from tests.support.meanwhile import gpus, occupy, uid
from tests.support.waiting import eventually

MEANWHILE = {"gpu": 1, "gpu_meanwhile": True}


def place(tab, **fields):
    """Return the status, once its place has these fields set."""

    def matches():
        found = tab.status()
        return all((found["place"] or {}).get(k) == v for k, v in fields.items()) and found

    return eventually(matches)


def turn(tab):
    return eventually(lambda: (found := tab.status())["news"] and found)


def test_a_turn_is_missed_and_the_next_is_taken(cluster, start_either_hub, start_dispatcher):
    cluster.add_node("gpu", gpus=1)
    start_dispatcher()
    hub = start_either_hub("c.JupyterHub.services = []\nc.GPUSpawner.max_gpus_per_user = 1")
    occupy(cluster, "holder")
    hub.start("ada", MEANWHILE)
    tab = Tab(hub, "ada")
    cluster.create_all(wrapper("second"), wrapper("third"))
    kept, pod = uid(cluster, "AppWrapper", "ada"), uid(cluster, "Pod", "ada")

    assert actions(place(tab, position=1)) == ["leave"]
    assert gpus(cluster, "ada") == 0
    assert tab.post("switch").status_code == 409
    assert "other servers have 1" in hub.refusal("ada", {"gpu": 1}, "other")

    cluster.delete("AppWrapper", "holder")
    first = turn(tab)
    assert actions(first) == ["switch", "leave"]
    assert 240 < first["place"]["turn_until"] - first["now"] <= 300

    hub.restart(kill=True)
    hub.wait_until_ready("ada")
    assert turn(tab)["news"] == first["news"]

    # Shortening the hold stands in for five minutes.
    for seconds, then in (("1", {"running": 1}), ("300", {})):
        hold = {"metadata": {"annotations": {"gpu-spawner/hold": seconds}}}
        cluster.patch("AppWrapper", "jupyter-ada", hold)
        reaches(cluster, "second", **then)
    assert "missed 1 turn" in place(tab, position=1)["place"]["message"]
    assert tab.post("switch").status_code == 409
    assert uid(cluster, "Pod", "ada") == pod

    cluster.delete("AppWrapper", "second")
    assert turn(tab)["news"][0]["id"] != first["news"][0]["id"]
    assert tab.post("switch").json()["next"].startswith("/hub/spawn-pending/ada")
    assert tab.reaches("running")["place"] is None
    assert (gpus(cluster, "ada"), uid(cluster, "AppWrapper", "ada")) == (1, kept)
    token = hub.request("GET", "/user/ada/").json()["JUPYTERHUB_API_TOKEN"]
    assert request(hub, "/hub/api/user", headers={"Authorization": f"token {token}"}).ok
    assert cluster.get("Pod", "third") is None


@pytest.mark.soak
def test_the_spawn_page_and_the_progress_page_offer_it(cluster, start_hub, browser):
    cluster.add_node("gpu", gpus=1)
    hub = start_hub()
    occupy(cluster, "holder")
    for user, buttons in {
        "ada": ["Join the line, and work without a GPU meanwhile"],
        "bo": ["Start", "Work without a GPU meanwhile"],
    }.items():
        page = browser.new_page()
        log_in(page, hub, user, "/hub/spawn")
        page.get_by_label("GPUs").select_option("1")
        expect(page.locator("#gpu-message")).to_contain_text("in line")
        for name in buttons:
            page.get_by_role("button", name=name, exact=True).click()
        page.wait_for_url(f"**/user/{user}/**")
        assert gpus(cluster, user) == 0
        assert Tab(hub, user).status()["place"]

    hub.stop("ada")
    hub.start("ada")
    eventually(lambda: cluster.get("AppWrapper", "jupyter-ada"))
    waiting = next(event for event in hub.progress("ada") if "in line" in event["message"])
    assert waiting["queue"]["position"] == 2, "the GPU is remembered, and working meanwhile is not"
