"""Who may have which GPUs, and what they are told, through the REST API."""

import json

import pytest

from tests.support.manifests import GPU, GPU_TAINT, model, settings
from tests.support.waiting import eventually

KUBESPAWNER_ROLE = [
    {
        "apiGroups": [""],
        "resources": ["pods", "persistentvolumeclaims", "secrets", "services", "events"],
        "verbs": ["get", "watch", "list", "create", "delete"],
    }
]


def pod_of(hub, cluster, user, options=None):
    assert hub.start(user, options).ok
    hub.wait_until_ready(user)
    return cluster.get("Pod", f"jupyter-{user}")


def limits(pod):
    return pod["spec"]["containers"][0]["resources"].get("limits", {})


def test_models_counts_and_ceilings(cluster, start_hub, subtests):
    reserved = {"key": "reserved", "effect": "NoSchedule"}
    cluster.add_node("cpu")
    cluster.add_node("t4", gpus=1, labels=model("T4"), taints=[GPU_TAINT])
    cluster.add_node("a100", gpus=2, labels=model("A100", 81920), taints=[GPU_TAINT, reserved])
    cluster.add_node("shared", gpus=8, labels=model("L4-SHARED"))
    cluster.add_node("amd", resources={"amd.com/gpu": "1"})
    intel = {"gpu.intel.com/cards": "card0.card1"}
    cluster.add_node("intel", resources={"gpu.intel.com/i915": "20"}, labels=intel)
    for name, size in (("g5", "xlarge"), ("g5-large", "4xlarge")):
        cluster.add_node(name, gpus=1, labels={"node.kubernetes.io/instance-type": f"g5.{size}"})
    cluster.create(settings(tolerations="A100: [{key: reserved, operator: Exists}]"))
    hub = start_hub("c.GPUSpawner.gpu_setting = '4'")

    with subtests.test("refusals come at once, in plain words"):
        assert hub.refusal("ada", {"gpu": 4}) == (
            "You asked for 4 GPUs, but the largest machine has 2. Choose 2 or fewer."
        )
        assert "allows 0 to 4" in hub.refusal("ada", {"gpu": 5})
        assert "Choose 1" in hub.refusal("ada", {"gpu": 2, "gpu_model": "L4-SHARED"})
        assert "Choose 1" in hub.refusal("ada", {"gpu": 2, "gpu_model": "gpu.intel.com/i915"})
        assert "T4, NVIDIA-A10G, A100" in hub.refusal("ada", {"gpu": 1, "gpu_model": "H100"})
        assert cluster.list("AppWrapper") == cluster.list("Pod") == []

    with subtests.test("a model is selected, with its own tolerations"):
        pod = pod_of(hub, cluster, "ada", {"gpu": 2, "gpu_model": "a100"})
        assert pod["spec"]["nodeName"] == "a100"
        assert pod["spec"]["nodeSelector"] == {"nvidia.com/gpu.product": "A100"}

    with subtests.test("another vendor's resource name is used"):
        pod = pod_of(hub, cluster, "bo", {"gpu": 1, "gpu_model": "amd.com/gpu"})
        assert limits(pod) == {"amd.com/gpu": "1"}

    with subtests.test("a model that only instance types show is found, by its stored id too"):
        first = pod_of(hub, cluster, "di", {"gpu": 1, "gpu_model": "NVIDIA-A10G"})
        second = pod_of(hub, cluster, "ed", {"gpu": 1, "gpu_model": GPU})
        assert {first["spec"]["nodeName"], second["spec"]["nodeName"]} == {"g5", "g5-large"}

    with subtests.test("nothing leaks from a start that was cancelled in the queue"):
        hub.start("cy", {"gpu": 1, "gpu_model": "A100"})
        eventually(lambda: cluster.get("AppWrapper", "jupyter-cy"))
        hub.stop("cy")
        assert cluster.get("AppWrapper", "jupyter-cy") is None
        spec = json.dumps(pod_of(hub, cluster, "cy", {"gpu": 0})["spec"])
        assert "nvidia.com" not in spec
        assert "reserved" not in spec


def test_the_sites_own_rules_stand(cluster, start_hub, subtests):
    cluster.add_node("gpu", gpus=3, taints=[GPU_TAINT])
    cluster.add_node("cpu")
    hub = start_hub("""
        def profiles(spawner):
            gpu = {"extra_resource_limits": {"nvidia.com/gpu": "1"}}
            big = {"display_name": "Big", "kubespawner_override": {"cpu_limit": 5}}
            listed = [{"display_name": "Plain"}, big]
            if spawner.user.name.startswith("staff"):
                counts = {"one": {"display_name": "One", "kubespawner_override": gpu}}
                listed += [
                    {"display_name": "GPU", "kubespawner_override": gpu},
                    {"display_name": "Pick", "profile_options": {"gpu": {"choices": counts}}},
                ]
            return listed

        def hook(spawner, pod):
            if spawner.user.name == "hooked":
                pod.spec.containers[0].resources.limits = {"nvidia.com/gpu": 4}
            return pod

        c.KubeSpawner.profile_list = profiles
        c.KubeSpawner.modify_pod_hook = hook
        c.GPUSpawner.heavy_cpu = 4
    """)

    with subtests.test("the option gives no GPU that the profiles deny"):
        assert '"gpu" must be 0' in hub.refusal("student", {"gpu": 1})
        assert "plain, big" in hub.refusal("student", {"profile": "gpu"})

    with subtests.test("a profile's GPU is queued, and is not stored as a count"):
        pod = pod_of(hub, cluster, "staff1", {"profile": "gpu"})
        assert pod["metadata"]["ownerReferences"][0]["kind"] == "AppWrapper"
        profile = cluster.get("ConfigMap", "jupyterhub-singleuser-profile-staff1")["data"][
            "profile"
        ]
        assert "gpu: 0" in profile

    with subtests.test("a profile option named gpu stays KubeSpawner's"):
        assert limits(pod_of(hub, cluster, "staff2", {"profile": "pick", "gpu": "one"})) == {
            GPU: "1"
        }

    with subtests.test("a hook's GPUs are judged"):
        assert "largest machine has 3" in hub.refusal("hooked", None)

    with subtests.test("a server above the CPU threshold is queued"):
        pod_of(hub, cluster, "student", {"profile": "big"})
        assert cluster.get("AppWrapper", "jupyter-student")["status"]["state"] == "Running"


def test_a_hub_with_only_kubespawners_permissions_starts_no_gpu_server(cluster, start_hub):
    cluster.add_node("gpu", gpus=1)
    account = cluster.kubeconfig_for(KUBESPAWNER_ROLE)
    hub = start_hub(kubeconfig=account)

    assert f"give `serviceAccount: {account.name}`" in hub.refusal("ada", {"gpu": 1})
    assert f"serviceAccount: {account.name}" in hub.page_as("admin", "/hub/gpus").text
    assert limits(pod_of(hub, cluster, "ada", {"gpu": 0})) == {}


@pytest.mark.soak
def test_rules_in_hooks_and_forms_stand_too(cluster, start_hub, subtests, tmp_path):
    cluster.add_node("gpu", gpus=2)
    withdrawn = tmp_path / "withdrawn"
    config = """
        import os

        def by_user(spawner, auth_state):
            if spawner.user.name in ("ada", "hidden") and not os.path.exists(WITHDRAWN):
                spawner.gpu_choice = True
            if spawner.user.name == "listed":
                spawner.profile_list = [{"display_name": "CPU"}]
            if spawner.user.name == "formed":
                spawner.options_from_form = lambda data: {}
            if spawner.user.name == "grouped":
                none = {"extra_resource_limits": {"nvidia.com/gpu": "0"}}
                spawner.group_overrides = {"a": {"groups": ["a"], "spawner_override": none}}

        def hide(spawner):
            if spawner.user.name == "hidden":
                spawner.gpu_setting = "hidden"

        other = {"enabled": True, "validation_regex": "^ours/", "kubespawner_override": {}}
        image = {"choices": {"base": {"display_name": "Base"}}, "unlisted_choice": other}
        c.KubeSpawner.profile_list = [{"display_name": "One", "profile_options": {"image": image}}]
        c.Spawner.auth_state_hook = by_user
        c.Spawner.pre_spawn_hook = hide
    """
    hub = start_hub(config.replace("WITHDRAWN", repr(str(withdrawn))))

    for user in ("listed", "grouped", "hidden"):
        with subtests.test(user):
            assert '"gpu" must be 0' in hub.refusal(user, {"gpu": 1})

    with subtests.test("a site's own form keeps the name"):
        assert limits(pod_of(hub, cluster, "formed", {"gpu": "any"})) == {}

    with subtests.test("bad options are named, and what was refused is not remembered"):
        assert "one of: base" in hub.refusal("ada", {"image": ["nope"]})
        assert "matches ^ours/" in hub.refusal("ada", {"image--unlisted-choice": "theirs/x"})
        assert "largest machine" in hub.refusal("ada", {"gpu": 4})
        assert limits(pod_of(hub, cluster, "ada")) == {}

    with subtests.test("a user is told when the GPUs of their last start are no longer offered"):
        hub.stop("ada")
        assert limits(pod_of(hub, cluster, "ada", {"gpu": 1})) == {GPU: "1"}
        hub.stop("ada")
        withdrawn.touch()
        assert limits(pod_of(hub, cluster, "ada")) == {}
        assert "Telling ada: The GPU choice is not offered to you now" in hub.log()
