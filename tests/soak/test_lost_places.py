"""Each way in which the place of a server that works without its GPU can end."""

from tests.support.dispatcher import reaches
from tests.support.hub import Tab
from tests.support.meanwhile import container, gpus, occupy, uid
from tests.support.waiting import eventually

PROFILES = """
c.KubeSpawner.profile_list = [
    {"display_name": "GPU", "slug": "gpu", "kubespawner_override": {
        "image": "cuda", "extra_resource_limits": {"nvidia.com/gpu": "1"}}},
]
"""


def test_however_the_place_ends_the_server_runs_on(cluster, start_hub, subtests):
    cluster.add_node("gpu", gpus=1)
    hub = start_hub(f"""{PROFILES}
c.GPUSpawner.turn_timeout = 1
c.Spawner.poll_interval = 1
def limits(spawner):
    spawner.max_missed_turns = 1 if spawner.user.name == "absent" else 3
    spawner.queue_timeout = 3 if spawner.user.name == "hasty" else 600
c.Spawner.pre_spawn_hook = limits
""")
    occupy(cluster, "holder")
    users = ("absent", "late", "leaves", "deleted", "stops", "crashes", "hasty")
    for user in users:
        hub.start(user, {"profile": "gpu", "gpu_meanwhile": True})
    tabs = {user: Tab(hub, user) for user in users}
    pods = {user: uid(cluster, "Pod", user) for user in users}

    def is_told(user, words):
        eventually(lambda: cluster.get("AppWrapper", f"jupyter-{user}") is None)
        eventually(lambda: words in tabs[user].status()["message"])
        found = tabs[user].status()
        assert (found["state"], found["place"], found["actions"]) == ("running", None, [])
        assert uid(cluster, "Pod", user) == pods[user]

    with subtests.test("it is the same profile, without its GPU"):
        assert (container(cluster, "late")["image"], gpus(cluster, "late")) == ("cuda", 0)
    with subtests.test("the option is true or false"):
        assert "true or false" in hub.refusal("bo", {"gpu_meanwhile": "perhaps"})
    with subtests.test("leaving the line"):
        assert tabs["leaves"].post("leave").status_code == 204
        is_told("leaves", "You have left the line")
    with subtests.test("a wrapper that is deleted by hand"):
        cluster.delete("AppWrapper", "jupyter-deleted")
        is_told("deleted", "removed from the queue")
    with subtests.test("stopping the server frees the place"):
        hub.stop("stops")
        assert cluster.get("AppWrapper", "jupyter-stops") is None
    with subtests.test("a crash keeps the place"):
        kept = uid(cluster, "AppWrapper", "crashes")
        cluster.delete("Pod", "jupyter-crashes")
        reaches(cluster, "jupyter-crashes", reason="submitter-away")
        assert uid(cluster, "AppWrapper", "crashes") == kept
    with subtests.test("queue_timeout"):
        is_told("hasty", "did not get a GPU within 3 seconds")
    with subtests.test("too many missed turns"):
        cluster.delete("AppWrapper", "holder")
        is_told("absent", "You missed 1 turn")
    with subtests.test("a GPU that nobody else took can be had after the turn"):
        eventually(lambda: "has passed" in tabs["late"].status()["place"]["message"])
        assert tabs["late"].post("switch").ok
        assert tabs["late"].reaches("running")["gpus"]["count"] == 1
