"""Whatever a user sends, the hub neither counts it as its own failure nor replays it."""

from tests.support.browser import log_in
from tests.support.versions import start_either_hub
from tests.support.waiting import eventually

__all__ = ["start_either_hub"]

CONFIG = """
    def typed(**overrides):
        other = {"enabled": True, "kubespawner_override": overrides}
        return {"choices": {"base": {"display_name": "Base"}}, "unlisted_choice": other}

    def profiles(spawner):
        options = {
            "image": typed(image="{value}"),
            "memory": typed(mem_limit="{value}"),
            "program": typed(cmd=["sleep", "{value}"], http_timeout=1),
        }
        return [{"display_name": "One", "profile_options": options}] * (spawner.user.name == "bo")

    def late_profiles(spawner):
        if spawner.user.name == "cy":
            spawner.profile_list = [{"display_name": "Late"}]

    def apply(spawner, options):
        assert "forbidden" not in options

    c.KubeSpawner.profile_list = profiles
    c.Spawner.pre_spawn_hook = late_profiles
    c.Spawner.apply_user_options = apply
    c.GPUSpawner.gpu_choice = True
    c.Spawner.consecutive_failure_limit = 1
    c.JupyterHub.services = []
"""
REFUSED = [
    ("ada", {"gpu": 1, "profile": "small"}, "this hub has no profiles"),
    ("ada", {"profile": ["small"]}, "this hub has no profiles"),
    ("ada", ["gpu"], "JSON object"),
    ("ada", "gpu", "JSON object"),
    ("ada", {"gpu": {"count": 1}}, "whole number"),
    ("ada", {"gpu": 10**400}, "whole number"),
    ("ada", {"gpu": 1, "gpu_model": ["x" * 100_000]}, "gpu_model"),
    ("ada", {"gpu": 1, "gpu_model": [{"a": 1}, 7]}, "gpu_model"),
    ("ada", {"gpu": 1, "gpu_memory": "lots"}, "whole number of GB"),
    ("ada", {"gpu": 1, "gpu_memory": 40}, "no GPU here is known to have that much"),
    ("ada", {"gpu": 1, "duration": 0}, "seconds above 0"),
    ("ada", {"gpu": 1, "duration": [60]}, "seconds above 0"),
    ("ada", {"forbidden": 1}, "Invalid user options"),
    ("bo", {"profile": {"a": 1}}, "one of: one"),
    ("bo", {"image": 7}, "one of: base"),
    ("bo", {"image--unlisted-choice": [1]}, "must be text"),
    ("bo", {"image--unlisted-choice": " spaces "}, 'what you typed for "image"'),
    ("bo", {"memory--unlisted-choice": "lots"}, 'what you typed for "memory"'),
    ("cy", {"profile": "small"}, "one of: late"),
]


def test_no_option_is_a_failure_of_the_hub(cluster, start_either_hub, page, subtests):
    cluster.add_node("gpu", gpus=1)
    hub = start_either_hub(CONFIG)

    for user, options, words in REFUSED:
        with subtests.test(f"{user}: {options!s:.60}"):
            assert words in hub.refusal(user, options)

    with subtests.test("a typed choice with which no server ever answers"):
        hub.start("bo", {"program--unlisted-choice": "60"})
        assert list(hub.progress("bo"))[-1]["failed"]
        eventually(lambda: hub.server("bo") is None)

    with subtests.test("the query string and the form"):
        log_in(page, hub, "ada")
        page.goto(f"{hub.url}/hub/spawn?profile=small&gpu=1")
        assert "this hub has no profiles" in page.inner_text("body")
        page.goto(f"{hub.url}/hub/spawn")
        page.evaluate("document.querySelector('#gpu-count').name = 'profile'")
        page.get_by_role("button", name="Start", exact=True).click()
        page.get_by_text("this hub has no profiles").wait_for()

    with subtests.test("nothing bad is replayed, and unknown keys are passed over"):
        for user, options in [("ada", None), ("bo", None), ("cy", {"junk": [None] * 1000})]:
            assert hub.start(user, options).ok
            hub.wait_until_ready(user)

    assert "consecutive spawn" not in hub.log()
