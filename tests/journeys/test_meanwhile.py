"""Working without a GPU while waiting for one."""

from playwright.sync_api import expect

from tests.support.account import Tab, actions, request
from tests.support.browser import log_in
from tests.support.dispatcher import reaches
from tests.support.manifests import wrapper
from tests.support.waiting import eventually

GPU = "nvidia.com/gpu"
MEANWHILE = {"gpu": 1, "gpu_meanwhile": True}
PROFILES = """
c.KubeSpawner.profile_list = [
    {"display_name": "GPU", "slug": "gpu", "kubespawner_override": {
        "image": "cuda", "extra_resource_limits": {"nvidia.com/gpu": "1"}}},
]
"""


def container(cluster, user):
    return cluster.get("Pod", f"jupyter-{user}")["spec"]["containers"][0]


def gpus(cluster, user):
    return int(container(cluster, user)["resources"].get("limits", {}).get(GPU, 0))


def uid(cluster, kind, user):
    return cluster.get(kind, f"jupyter-{user}")["metadata"]["uid"]


def place(tab, **fields):
    """The account, once its place has these fields set."""

    def matches():
        found = tab.account()
        return all((found["place"] or {}).get(k) == v for k, v in fields.items()) and found

    return eventually(matches)


def turn(tab):
    return eventually(lambda: (found := tab.account())["news"] and found)


def occupy(cluster, name):
    cluster.create(wrapper(name))
    reaches(cluster, name, running=1)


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
    assert "other servers have 1" in hub.start("ada", {"gpu": 1}, "other").json()["message"]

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


def test_however_the_place_ends_the_server_runs_on(cluster, start_hub, subtests):
    cluster.add_node("gpu", gpus=1)
    hub = start_hub(f"""{PROFILES}
c.GPUSpawner.turn_timeout = 1
def limits(spawner):
    spawner.max_missed_turns = 1 if spawner.user.name == "absent" else 3
    spawner.queue_timeout = 3 if spawner.user.name == "hasty" else 600
c.Spawner.pre_spawn_hook = limits
""")
    occupy(cluster, "holder")
    users = ("absent", "late", "leaves", "deleted", "stops", "hasty")
    for user in users:
        hub.start(user, {"profile": "gpu", "gpu_meanwhile": True})
    tabs = {user: Tab(hub, user) for user in users}
    pods = {user: uid(cluster, "Pod", user) for user in users}

    def is_told(user, words):
        eventually(lambda: cluster.get("AppWrapper", f"jupyter-{user}") is None)
        eventually(lambda: words in tabs[user].account()["message"])
        found = tabs[user].account()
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
    with subtests.test("queue_timeout"):
        is_told("hasty", "did not get a GPU within 3 seconds")
    with subtests.test("too many missed turns"):
        cluster.delete("AppWrapper", "holder")
        is_told("absent", "You missed 1 turn")
    with subtests.test("a GPU that nobody else took can be had after the turn"):
        eventually(lambda: "has passed" in tabs["late"].account()["place"]["message"])
        assert tabs["late"].post("switch").ok
        assert tabs["late"].reaches("running")["gpus"]["count"] == 1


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
        assert Tab(hub, user).account()["place"]

    hub.stop("ada")
    hub.start("ada")
    eventually(lambda: cluster.get("AppWrapper", "jupyter-ada"))
    waiting = next(event for event in hub.progress("ada") if "in line" in event["message"])
    assert waiting["queue"]["position"] == 2, "the GPU is remembered, and working meanwhile is not"
