"""What a user chose last time, through a real hub."""

import json

import pytest
import yaml

from gpu_spawner.formats.profile import object_name
from tests.support.browser import log_in
from tests.support.manifests import GPU, config_map
from tests.support.waiting import eventually

SIZES = """
    image = {"display_name": "Image", "choices": {
        "base": {"display_name": "Base", "kubespawner_override": {"image": "r/base:1"}},
        "torch": {"display_name": "Torch", "kubespawner_override": {"image": "r/pytorch:2"}},
    }}
    c.KubeSpawner.profile_list = [
        {"display_name": name, "kubespawner_override": {"cpu_limit": cpu},
         "profile_options": {"image": image}}
        for name, cpu in [("Small", 1), ("X Large", 2)]
    ]
"""


def store(cluster, user, text):
    cluster.create(config_map(object_name(user), profile=text, other="kept"))


def stored(cluster, user, key="profile"):
    found = cluster.get("ConfigMap", object_name(user))
    return found and yaml.safe_load(found["data"].get(key, ""))


def run(hub, cluster, user, options=None, server=""):
    """Start a server and stop it again. The result is its container and what it was told."""
    assert hub.start(user, options, server).ok
    told = " ".join(event["message"] for event in hub.progress(user, server))
    hub.wait_until_ready(user, server)
    (pod,) = cluster.list("Pod")
    hub.stop(user, server)
    return pod["spec"]["containers"][0], told


@pytest.mark.soak
def test_a_remembered_gpu_waits_for_gpu_nodes_to_come_back(cluster, start_hub, page, shared):
    profile = yaml.safe_load((shared / "cases/001-stale-profile/profile.yaml").read_text())
    cluster.create(profile | {"metadata": {"name": profile["metadata"]["name"]}})
    cluster.add_node("cpu")
    hub = start_hub()
    log_in(page, hub, "user1")

    def gpu_fields():
        page.goto(f"{hub.url}/hub/spawn")
        return page.locator("[name^=gpu], [id^=gpu]").count()

    def starts_without():
        eventually(lambda: not gpu_fields())
        assert "the cluster has none now" in page.inner_text("form")
        page.get_by_role("button", name="Start").click()
        page.wait_for_url("**/user/user1/**")
        assert GPU not in json.dumps(cluster.get("Pod", "jupyter-user1")["spec"])
        hub.stop("user1")
        container, told = run(hub, cluster, "user1")
        assert GPU not in json.dumps(container)
        assert "the cluster has none now" in told
        assert cluster.get("ConfigMap", object_name("user1"))["data"] == profile["data"]

    starts_without()

    cluster.add_node("gpu", gpus=1)
    eventually(gpu_fields)
    assert page.get_by_label("GPUs").input_value() == "1"
    container, _ = run(hub, cluster, "user1")
    assert container["resources"] == {"limits": {GPU: "1"}, "requests": {GPU: "1"}}

    cluster.delete("Node", "gpu")
    starts_without()


def test_choices_are_restored_saved_and_kept_within_what_is_offered(cluster, start_hub, subtests):
    cluster.add_node("gpu", gpus=2)
    hub = start_hub(SIZES + "    c.GPUSpawner.stored_env_allowed = ['AWS_*', 'NVIDIA_*']")

    with subtests.test("a size and an image are found by name, and unknown keys survive"):
        text = "last_selected_size: x large\nlast_selected_image: pytorch:2\nvolumes: [mine]\n"
        store(cluster, "ada", text)
        container, _ = run(hub, cluster, "ada", {"gpu": 2})
        assert container["image"] == "r/pytorch:2"
        assert container["resources"]["limits"] == {"cpu": "2", GPU: "2"}
        assert stored(cluster, "ada") == yaml.safe_load(text) | {"gpu": 2}
        assert stored(cluster, "ada", "other") == "kept"

    with subtests.test("the stored profile comes before the options that the hub replays"):
        cluster.patch("ConfigMap", object_name("ada"), {"data": {"profile": "gpu: 1"}})
        assert run(hub, cluster, "ada")[0]["resources"]["limits"][GPU] == "1"

    with subtests.test("a named server remembers its own choice"):
        run(hub, cluster, "ada", {"gpu": 0}, server="light")
        assert GPU not in run(hub, cluster, "ada", server="light")[0]["resources"]["limits"]
        assert stored(cluster, "ada")["gpu"] == 1

    with subtests.test("what is no longer offered falls back, with a notice"):
        store(cluster, "bo", "gpu: 8\nlast_selected_size: Huge\nlast_selected_image: evil:1")
        container, told = run(hub, cluster, "bo")
        assert container["image"] == "r/base:1"
        assert container["resources"]["limits"] == {"cpu": "1", GPU: "2"}
        assert all(word in told for word in ('"Huge"', '"evil:1"', "you chose 8 GPUs"))
        assert stored(cluster, "bo")["gpu"] == 8

    with subtests.test("a corrupt profile gives defaults and is left alone"):
        store(cluster, "cy", "gpu: [")
        assert "cannot be read" in run(hub, cluster, "cy", {"gpu": 1})[1]
        assert cluster.get("ConfigMap", object_name("cy"))["data"]["profile"] == "gpu: ["
        assert f"{object_name('cy')}: data.profile: " in hub.log()

    with subtests.test("so does one that is too large, and the log says what to do"):
        huge = "a: [" + "1," * 450_000 + "]"
        store(cluster, "ed", huge)
        assert "cannot be read" in run(hub, cluster, "ed", {"gpu": 1})[1]
        assert cluster.get("ConfigMap", object_name("ed"))["data"]["profile"] == huge
        assert f"{object_name('ed')}: data.profile: it takes 900,005 bytes" in hub.log()

    with subtests.test("a first start creates the profile, whatever the name"):
        user = "ünï@example.com-" + "李" * 64
        run(hub, cluster, user, {"gpu": 1, "profile": "x-large", "image": "torch"})
        assert stored(cluster, user) == {
            "gpu": 1,
            "last_selected_size": "x-large",
            "last_selected_image": "torch",
        }

    with subtests.test("variables come from every layout, if the admin allows them"):
        name = object_name("di")
        store(cluster, "di", "env: {AWS_A: a, LD_PRELOAD: x, NVIDIA_VISIBLE_DEVICES: all}")
        cluster.create(config_map(f"{name}-envs", AWS_C="c", OTHER="x"))
        secrets = {
            name: {"profile": "env: [{name: AWS_B, value: b}]"},
            f"{name}-envs": {"AWS_D": "d"},
        }
        for secret, data in secrets.items():
            meta = {"name": secret}
            cluster.create(
                {"apiVersion": "v1", "kind": "Secret", "metadata": meta, "stringData": data}
            )
        hub.start("di")
        hub.wait_until_ready("di")
        environment = hub.request("GET", "/user/di/").json()
        assert [environment[f"AWS_{letter}"] for letter in "ABCD"] == list("abcd")
        assert environment["NVIDIA_VISIBLE_DEVICES"] == "void"
        assert not environment.keys() & {"LD_PRELOAD", "OTHER"}
