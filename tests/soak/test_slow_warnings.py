"""Warnings that take a while to play out: across a restart, in a group, and before a reclaim."""

import time

from tests.support.dispatcher import reaches
from tests.support.gpu_use import REPORTING
from tests.support.hub import Tab, actions, request, with_dispatcher_args
from tests.support.manifests import quota, wrapper
from tests.support.waiting import eventually


def test_a_warning_and_the_count_of_keeps_survive_a_restart(cluster, start_hub):
    cluster.add_node("gpu", gpus=1)
    hub = start_hub(f"""
        {REPORTING}
        c.GPUSpawner.gpu_idle_timeout = 1
        c.GPUSpawner.gpu_idle_keeps = 1
        c.GPUSpawner.gpu_idle_warning = 40
    """)
    hub.start("ada", {"gpu": 1})
    tab = Tab(hub, "ada")
    cluster.create(wrapper("waiting", gpus=1))
    tab.reaches("warned")
    assert tab.post("keep").ok
    before = tab.reaches("warned")

    hub.restart(kill=True)
    after = tab.status()
    for key in ("warning", "news", "actions", "ending_url"):
        assert after[key] == before[key]
    assert "keep" not in actions(after)
    eventually(lambda: request(hub, before["ending_url"]).json()["state"] == "ended", 90)
    assert time.time() >= before["warning"]["at"]


def test_a_warning_that_ran_out_while_the_hub_was_down_can_still_be_ended(cluster, start_hub):
    cluster.add_node("gpu", gpus=1)
    hub = start_hub(
        f"{REPORTING}; c.GPUSpawner.gpu_idle_timeout = 1; c.GPUSpawner.gpu_idle_warning = 6"
    )
    hub.start("ada", {"gpu": 1})
    tab = Tab(hub, "ada")
    cluster.create(wrapper("waiting", gpus=1))
    deadline = tab.reaches("warned")["warning"]["at"]
    hub.process.stop()
    eventually(lambda: time.time() > deadline)
    hub.process.start()
    eventually(lambda: tab.reaches("warned")["warning"]["at"] > time.time())
    assert tab.post("keep").ok


def test_those_in_the_way_stop_together_and_are_told_why(cluster, start_hub):
    cluster.add_node("gpu", gpus=2)
    hub = start_hub(f"""
        {REPORTING}
        c.GPUSpawner.gpu_idle_timeout = 1
        c.GPUSpawner.gpu_idle_warning = 1
        c.GPUSpawner.gpu_choice = True
        c.Spawner.pre_spawn_hook = lambda spawner: setattr(
            spawner, "gpu_idle_warning", 6 if spawner.user.name == "bo" else 1
        )
    """)
    for user in ("ada", "bo"):
        hub.start(user, {"gpu": 1})
    ada, bo = Tab(hub, "ada"), Tab(hub, "bo")
    cluster.create(wrapper("waiting", gpus=2))
    link, last = ada.reaches("warned")["ending_url"], bo.reaches("warned")["warning"]["at"]
    # Stopping ada alone would start nobody, and bo might yet keep his.
    eventually(lambda: ada.status()["warning"]["at"] == last)
    eventually(lambda: request(hub, link).json()["state"] == "ended")
    assert time.time() >= last
    assert "someone was waiting for it." in request(hub, link).json()["message"]
    reaches(cluster, "waiting", running=1)


def test_a_reclaim_is_warned_of_until_the_preemptor_leaves(cluster, start_hub):
    cluster.add_node("gpu", gpus=1)
    cluster.create_all(*quota(1, {"a": 0, "b": 1}))
    hub = start_hub(
        with_dispatcher_args("--reclaim", "--reclaim-notice=8") + 'c.GPUSpawner.teams = ["a"]'
    )
    hub.start("ada", {"gpu": 1})
    tab = Tab(hub, "ada")
    cluster.create(wrapper("owner", team="b"))
    first = tab.reaches("warned")
    assert (first["warning"]["cause"], actions(first)) == ("reclaim", ["give-back"])
    cluster.delete("AppWrapper", "owner")
    tab.reaches("running")

    cluster.create(wrapper("owner", team="b"))
    again = tab.reaches("warned")
    assert again["news"] == first["news"]
    assert again["warning"]["at"] > first["warning"]["at"]
    eventually(lambda: request(hub, first["ending_url"]).json()["state"] == "ended")
    assert "a stronger claim" in request(hub, first["ending_url"]).json()["message"]
