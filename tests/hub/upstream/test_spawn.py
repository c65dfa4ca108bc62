"""What we rely on in a spawn by a real hub and a stock KubeSpawner, which neither promises."""

import json

import pytest

from tests.hub.upstream import recording_config
from tests.support.waiting import eventually

CONFIG = f"import runpy; runpy.run_path({recording_config.__file__!r})['configure'](c)"
STEPS = [
    "clear_state",
    "run_pre_spawn_hook",
    "start",
    "load_user_options",
    "_apply_overrides",
    "modify_pod_hook",
    "_make_create_pod_request",
]


def recorded(hub, user):
    """What upstream did with this user's spawner, by name, in the order that each first came."""
    lines = (line.partition(recording_config.MARKER)[2] for line in hub.log().splitlines())
    records = (json.loads(line) for line in lines if line)
    return {name: value for who, name, value in records if who == user}


def fail_to_start(hub, user):
    hub.start(user)
    eventually(lambda: hub.server(user) is None)


@pytest.mark.parametrize("start_either_hub", [5, 6], indirect=True)
def test_a_spawn_goes_as_we_expect(cluster, start_either_hub, subtests):
    cluster.add_node("cpu")
    hub = start_either_hub(CONFIG)
    fail_to_start(hub, "broken")
    fail_to_start(hub, "refused")
    hub.start("waiting")
    eventually(lambda: "start" in recorded(hub, "waiting"))

    with subtests.test("the settings' failure_count counts a failed spawn"):
        assert recorded(hub, "refused")["failure_count"] == 1
    with subtests.test("only JupyterHub 5 counts a refusal as a failure"):
        is_five = hub.api("GET", "/").json()["version"].startswith("5.")
        assert recorded(hub, "waiting")["failure_count"] == (2 if is_five else 1)
    with subtests.test("the spawn limits are read from the settings on each request"):
        assert hub.start("ada", {"profile": "one"}).ok
    with subtests.test("start_timeout is read once, after the pre-spawn hook"):
        hub.wait_until_ready("ada")
    with subtests.test("a pending spawn counts against the limits"):
        assert hub.start("bo").status_code == 429

    seen = recorded(hub, "ada")
    with subtests.test("the steps of a spawn come in order"):
        assert [name for name in seen if name in STEPS] == STEPS
    with subtests.test("_make_create_pod_request is given the final pod"):
        assert seen["_make_create_pod_request"] == "ran"
    with subtests.test("the options are saved before the pre-spawn hook"):
        assert seen["orm_spawner.user_options"] == {"profile": "one"}
    with subtests.test("_spawn_future is pending during a start"):
        assert seen["_spawn_future"]
    with subtests.test("the request is unanswered, and there is no route, when a spawn begins"):
        assert (seen["handler._finished"], seen["_proxy_pending"]) == (False, False)
    with subtests.test("a managed service is seen to die, and polling it starts it again"):
        assert seen["service_has_died"] == [False, True, False]
    for name in ("_start_watching_pods", "_start_watching_events"):
        with subtests.test(f"{name} replaces the reflector under _get_reflector_key"):
            assert all(seen[name].values()), seen[name]
