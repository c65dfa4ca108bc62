"""Waiting in line, on each major version of JupyterHub."""

import base64
import time
from datetime import datetime

import requests
from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.cluster import requests_served
from tests.support.dispatcher import reaches
from tests.support.manifests import settings, wrapper
from tests.support.versions import newest_hub_first
from tests.support.waiting import eventually

ONE = {"gpu": 1}
NO_WAIT_FOR_AN_ANSWER = "c.JupyterHub.tornado_settings.update({'slow_spawn_timeout': 0.3})\n"


def told(hub, user, words, server=""):
    """The first progress event that says this."""
    return next(event for event in hub.progress(user, server) if words in event["message"])


def join(hub, cluster, *users):
    for user in users:
        assert hub.start(user, ONE).status_code == 202
        eventually(lambda user=user: cluster.get("Secret", f"jupyter-{user}.env"))


def token_of(cluster, user):
    data = cluster.get("Secret", f"jupyter-{user}.env")["data"]
    return base64.b64decode(data["JUPYTERHUB_API_TOKEN"]).decode()


def works(hub, token):
    return requests.get(f"{hub.url}/hub/api/user", headers={"Authorization": f"token {token}"}).ok


def is_about_servers(labels):
    # KubeSpawner lists its namespace's pods every 10 s, whether or not anybody waits.
    if (labels["verb"], labels["resource"], labels["scope"]) == ("LIST", "pods", "namespace"):
        return False
    asked = labels["verb"] != "WATCH" and labels["code"] != "404"
    return asked and labels["resource"] in ("appwrappers", "pods", "secrets")


def await_renewals(cluster, count):
    """The dispatcher renews its Lease every 2 s."""
    seen = set()

    def renewed():
        seen.add(cluster.get("Lease", "gpu-spawner")["spec"]["renewTime"])
        return len(seen) > count

    eventually(renewed)


def names(cluster, kind):
    return sorted(found["metadata"]["name"] for found in cluster.list(kind))


def test_a_long_line_is_told_the_truth_and_harms_nobody(cluster, start_either_hub, subtests):
    cluster.add_node("gpu", gpus=1)
    cluster.create(settings(timeLimit="1h"))
    hub = start_either_hub(
        NO_WAIT_FOR_AN_ANSWER
        + """
c.JupyterHub.concurrent_spawn_limit = 2
c.JupyterHub.active_server_limit = 3
c.Spawner.consecutive_failure_limit = 2
c.KubeSpawner.services_enabled = True
c.KubeSpawner.get_pod_url = lambda spawner, pod: f"http://{pod['status']['podIP']}:8888"
def limits(spawner):
    if spawner.user.name.startswith("hasty"):
        spawner.queue_timeout = 1
    if spawner.user.name == "ada":
        spawner.start_timeout = 20
c.Spawner.pre_spawn_hook = limits
c.GPUSpawner.gpu_choice = True
"""
    )
    hub.start("holder", ONE)
    hub.wait_until_ready("holder")
    admitted = datetime.fromisoformat(reaches(cluster, "jupyter-holder")["admittedat"]).timestamp()
    join(hub, cluster, "ada", "bo", "cy")
    in_line_since = time.time()

    with subtests.test("each is told why, their place and a time, and no name"):
        for place, user in enumerate(["ada", "bo", "cy"], 1):
            event = told(hub, user, "all that you could use are busy")
            assert event["queue"]["position"] == place
            assert 0 <= event["queue"]["starts_by"] - admitted - place * 3660 <= 60
            assert "at the latest" in event["message"]
            assert "holder" not in str(event)

    with subtests.test("a CPU user gets no 429"):
        assert hub.start("light").ok
        hub.wait_until_ready("light")

    with subtests.test("refusals and time-outs do not shut the hub down"):
        for user in ("hasty1", "hasty2"):
            assert "did not come within 1 second" in hub.refusal(user, ONE)
            assert "largest machine" in hub.refusal(user, {"gpu": 2})
        assert "consecutive spawn" not in hub.log()

    with subtests.test("higher-priority work moves the estimate, and says so"):
        events = hub.progress("ada")
        next(event for event in events if "at the latest" in event["message"])
        cluster.create(wrapper("urgent", priority=10))
        moved = next(event for event in events if "2nd in line" in event["message"])
        assert "Higher-priority work" in moved["message"]
        assert moved["queue"]["starts_by"] is None
        cluster.delete("AppWrapper", "urgent")

    with subtests.test("a wrapper that is deleted by hand ends the wait"):
        events = hub.progress("bo")
        next(events)
        cluster.delete("AppWrapper", "jupyter-bo")
        assert "removed from the queue" in list(events)[-1]["message"]

    with subtests.test("the hub's own stop leaves the line, with no false ready"):
        events = hub.progress("cy")
        next(events)
        hub.stop("cy")
        assert not any(event.get("ready") for event in events)
        assert names(cluster, "AppWrapper") == ["jupyter-ada", "jupyter-holder"]

    with subtests.test("a waiting user causes no request to the API server"):
        eventually(lambda: len(cluster.list("Secret")) == 2)
        await_renewals(cluster, 2)
        before = requests_served(cluster, is_about_servers)
        await_renewals(cluster, 1)
        assert requests_served(cluster, is_about_servers) == before

    with subtests.test("the wait counts against neither start_timeout nor the server's age"):
        joined = hub.server("ada")["started"]
        eventually(lambda: time.time() > in_line_since + 20)
        hub.stop("holder")
        assert hub.wait_until_ready("ada")["started"] > joined
        owner = cluster.get("Service", "jupyter-ada")["metadata"]["ownerReferences"][0]
        assert owner["uid"] == cluster.get("Pod", "jupyter-ada")["metadata"]["uid"]


@newest_hub_first
def test_a_named_server_leaves_the_line_and_starts_again(cluster, start_either_hub, page):
    cluster.add_node("gpu", gpus=1)
    hub = start_either_hub("c.JupyterHub.services = []")
    hub.start("ada", {"gpu": 0})
    hub.wait_until_ready("ada")
    log_in(page, hub, "ada")

    for _ in range(2):
        page.goto(f"{hub.url}/hub/spawn/ada/big")
        page.get_by_label("GPUs").select_option("1")
        page.get_by_role("button", name="Start", exact=True).click()
        expect(page.locator("#progress-message")).to_contain_text("The queue is not running")
        assert "latest" not in page.inner_text("#progress-message")
        page.get_by_role("button", name="Leave the line").click()
        page.wait_for_url("**/hub/home")
        assert cluster.list("AppWrapper") == []

    assert hub.server("ada")["ready"]


def test_restarts_keep_servers_and_places(cluster, start_either_hub, start_dispatcher):
    cluster.add_node("gpu", gpus=1)
    start_dispatcher()
    hub = start_either_hub(
        NO_WAIT_FOR_AN_ANSWER
        + "c.JupyterHub.services = []\nc.JupyterHub.init_spawners_timeout = 1\n"
    )
    hub.start("holder", ONE)
    hub.wait_until_ready("holder")
    join(hub, cluster, "ada", "bo", "never")
    old_tokens = [token_of(cluster, user) for user in ("ada", "never")]

    # SIGTERM, and back while the API server is down.
    hub.process.stop()
    cluster.plane.stop_api_server()
    hub.process.start()
    cluster.plane.start_api_server()
    hub.wait_until_ready("holder")
    eventually(lambda: not any(hub.server(user) for user in ("ada", "bo", "never")))
    assert not any(works(hub, token) for token in old_tokens)
    join(hub, cluster, "bo", "ada")
    told(hub, "ada", "1st in line")
    told(hub, "bo", "2nd in line")

    # SIGKILL, and the GPU comes free while the hub is down.
    hub.process.kill()
    cluster.delete("Pod", "jupyter-holder")
    reaches(cluster, "jupyter-ada", reason="submitter-away")
    assert cluster.list("Pod") == []
    hub.process.config += "c.GPUSpawner.place_timeout = 6\n"
    hub.process.start()
    eventually(lambda: hub.server("bo") is None)
    hub.start("bo", ONE)
    hub.wait_until_ready("bo")
    assert works(hub, hub.request("GET", "/user/bo/").json()["JUPYTERHUB_API_TOKEN"])

    eventually(lambda: names(cluster, "Secret") == ["jupyter-bo.env"])
    assert names(cluster, "AppWrapper") == names(cluster, "Pod") == ["jupyter-bo"]
