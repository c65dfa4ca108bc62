"""An admin's controls through a hub's REST API, and what its users are told."""

import time

import pytest

from gpu_spawner.core.messages import controls
from gpu_spawner.queue import connect
from gpu_spawner.queue.controls import Control, apply
from tests.deploy.helm import Release
from tests.journeys.test_waiting import told
from tests.support.hub import Tab, actions, request
from tests.support.mail import mail_server
from tests.support.manifests import settings, wrapper
from tests.support.meanwhile import occupy
from tests.support.reserving import run
from tests.support.waiting import eventually

HOUR = 3600
QUEUE_TIMEOUT = 30


def test_admins_control_the_line_and_users_are_told(cluster, start_either_hub):
    def control(name, user, **options):
        return hub.api("POST", f"/gpus/{name}/{cluster.namespace}/jupyter-{user}", **options)

    def status_of(user):
        return hub.api("GET", f"/gpu/server/{user}/").json()

    def is_told(user, words):
        assert any(words in event["message"] for event in hub.progress(user))

    def is_mailed(user, words):
        eventually(
            lambda: any(
                words in " ".join(one.text.split()) and user in one.text for one in mailbox.received
            )
        )

    cluster.add_node("gpu", gpus=1)
    cluster.create(settings(timeLimit="1h"))
    with mail_server() as mailbox:
        url = f"{mailbox.url}&to={{username}}@example.org"
        hub = start_either_hub(f"c.GPUSpawner.notify_urls = [{url!r}]")
        eventually(lambda: "Dispatching" in hub.log())
        hub.start("ada", {"gpu": 1})
        tab = Tab(hub, "ada")
        for user, place in ("bob", "1st"), ("cyd", "2nd"), ("dee", "3rd"):
            hub.start(user, {"gpu": 1})
            is_told(user, f"{place} in line")
        assert control("hold", "dee").ok
        is_told("dee", controls.YOU_ARE_HELD)

        token = hub.api("POST", "/users/cyd/tokens").json()["token"]
        path = f"/hub/api/gpus/promote/{cluster.namespace}/jupyter-cyd"
        assert request(hub, path, "POST", {"Authorization": f"token {token}"}).status_code == 403
        assert request(hub, path, "POST").status_code == 403
        assert control("promote", "nobody").status_code == 404
        assert "no longer in line" in control("promote", "ada").json()["message"]
        for body in (None, [], {"by": "100%s"}, {"by": None}, {"by": 0}, {"by": "2"}):
            assert control("extend", "ada", json=body).status_code == 400

        assert "front of the line" in control("promote", "cyd").json()["message"]
        is_told("cyd", "1st in line")
        is_told("bob", controls.LATER)
        is_mailed("bob", controls.LATER)
        is_mailed("cyd", controls.YOU_ARE_PROMOTED)

        ends_at = tab.status()["ends_at"]
        assert control("extend", "ada", json={"by": HOUR}).ok
        assert tab.status()["ends_at"] == ends_at + HOUR
        is_told("cyd", controls.LATER)
        shortened_at = time.time()
        assert control("extend", "ada", json={"by": "-3h"}).ok
        warned = tab.reaches("warned")
        assert shortened_at + 599 <= warned["warning"]["at"] <= warned["now"] + 600
        assert "extend" not in actions(warned)
        is_mailed("ada", "shortened your server's time")
        is_told("cyd", controls.EARLIER)

        assert controls.YOU_ARE_HELD in status_of("dee")["message"]
        assert control("resume", "dee").ok
        is_told("dee", "3rd in line")

    said = [one["message"] for one in cluster.list("Event") if one["reason"] == "Promoted"]
    assert len(said) == 1
    assert said[0].startswith("JupyterHub ")


@pytest.mark.soak
def test_a_request_does_not_time_out_while_it_is_held(cluster, start_hub):
    cluster.add_node("gpu", gpus=1)
    hub = start_hub(f"c.GPUSpawner.queue_timeout = {QUEUE_TIMEOUT}")
    occupy(cluster, "holder")
    hub.start("dee", {"gpu": 1})
    told(hub, "dee", "1st in line")
    assert hub.api("POST", f"/gpus/hold/{cluster.namespace}/jupyter-dee").ok
    held_at = time.time()

    eventually(lambda: time.time() > held_at + QUEUE_TIMEOUT + 1)
    assert controls.YOU_ARE_HELD in hub.api("GET", "/gpu/server/dee/").json()["message"]
    assert hub.api("POST", f"/gpus/resume/{cluster.namespace}/jupyter-dee").ok
    told(hub, "dee", "Your turn did not come")


@pytest.mark.soak
def test_a_hold_keeps_the_place_of_somebody_who_works_meanwhile(cluster, start_hub):
    def control(name):
        assert hub.api("POST", f"/gpus/{name}/{cluster.namespace}/jupyter-bob").ok

    cluster.add_node("gpu", gpus=1)
    hub = start_hub()
    eventually(lambda: "Dispatching" in hub.log())
    hub.start("ada", {"gpu": 1})
    hub.wait_until_ready("ada")
    hub.start("bob", {"gpu": 1, "gpu_meanwhile": True})
    tab = Tab(hub, "bob")
    hub.stop("ada")
    eventually(lambda: "switch" in actions(tab.status()))

    control("hold")
    hub.start("cyd", {"gpu": 1})
    hub.wait_until_ready("cyd")
    hub.stop("cyd")
    assert controls.YOU_ARE_HELD in tab.status()["place"]["message"]
    assert tab.post("switch").status_code == 409

    control("resume")
    eventually(lambda: "switch" in actions(tab.status()))


async def test_the_chart_gives_a_hub_the_rights_for_controls(cluster, tmp_path):
    kubeconfig = cluster.kubeconfig_for()
    hub = f"system:serviceaccount:{cluster.namespace}:{kubeconfig.name}"
    Release(cluster, tmp_path).install({"hubs": [{"namespace": cluster.namespace, "user": hub}]})
    cluster.create(wrapper("work"))
    async with connect(kubeconfig) as queue:
        done = await apply(queue.find("work", cluster.namespace), Control.HOLD, "Grace")
    assert done == f"Put {cluster.namespace}/work on hold. It keeps its place."


@pytest.mark.soak
def test_doctor_names_the_rights_that_a_hub_lacks(cluster, start_hub):
    reads = {"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "watch"]}
    kinds = ["appwrappers", "configmaps", "events", "leases", "pods", "secrets"]
    writes = {"apiGroups": ["*"], "resources": kinds, "verbs": ["*"]}
    start_hub(kubeconfig=cluster.kubeconfig_for([writes], [reads]))

    def said():
        return " ".join(run(cluster, "doctor -o json").stdout.split())

    eventually(lambda: "A hub may not update appwrappers/status" in said())
    assert "create reservations" in said()
