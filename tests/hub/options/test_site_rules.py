"""Our GPU choice must not be a way round a site's own rule for who gets a GPU."""

from functools import partial

import pytest
from jupyterhub.auth import Authenticator, DummyAuthenticator, PAMAuthenticator
from traitlets import Unicode, default
from traitlets.config import Config

from gpu_spawner.core.model.settings import Settings
from gpu_spawner.hub import GPUSpawner
from gpu_spawner.hub.options.site_rules import user_chooses_gpus
from tests.support.browser import log_in
from tests.support.manifests import GPU

CLAIMS = [{"name": "gpu", "resourceClaimTemplateName": "one-gpu"}]
GIVE_GPUS = {
    "device plugin": {"extra_resource_limits": {GPU: "1"}},
    "DRA": {"extra_pod_config": {"resourceClaims": CLAIMS}},
    "DRA in snake case": {"extra_pod_config": {"resource_claims": CLAIMS}},
    "DRA by class": {
        "extra_resource_limits": {"deviceclass.resource.kubernetes.io/gpu.nvidia.com": 1}
    },
    "gpushare": {"extra_resource_limits": {"aliyun.com/gpu-mem": "4"}},
    "Volcano": {"extra_container_config": {"resources": {"limits": {"volcano.sh/vgpu-number": 1}}}},
    "HAMi in a sidecar": {
        "extra_containers": [{"name": "a", "resources": {"limits": {"nvidia.com/gpumem": 3000}}}]
    },
    "KAI fraction": {"extra_annotations": {"gpu-fraction": "0.5"}},
    "KAI memory": {"extra_annotations": {"gpu-memory": "2000"}},
}
GIVE_NONE = {
    "a node label": {"node_selector": {"karpenter.k8s.aws/instance-gpu-name": "t4"}},
    "a variable": {"environment": {"cuda_cache": "/tmp", "gpu-memory": "1"}},
    "another device": {"extra_resource_limits": {"rdma/hca": "1"}},
    "another annotation": {"extra_annotations": {"gpu-owner": "ada"}},
    "no claims": {"extra_pod_config": {"resourceClaims": []}},
}


def hook(*_):
    pass


class SiteAuthenticator(Authenticator):
    pre_spawn_start = hook


@pytest.fixture(autouse=True)
def no_credentials(monkeypatch):
    monkeypatch.setattr("kubespawner.spawner.load_config", lambda **_: None)


async def offered(spawner_class=GPUSpawner, authenticator=DummyAuthenticator, **traits):
    config = Config({"GPUSpawner": traits})
    spawner = spawner_class(_mock=True, config=config, authenticator=authenticator())
    return user_chooses_gpus(spawner, await spawner.profiles(), Settings())


def in_a_profile(override):
    gpu = {"display_name": "B", "kubespawner_override": override}
    return {"profile_list": [{"display_name": "A"}, gpu]}


def in_a_choice(override):
    choices = {"b": {"display_name": "B", "kubespawner_override": override}}
    return {"profile_list": [{"display_name": "A", "profile_options": {"x": {"choices": choices}}}]}


def in_a_group(override):
    return {"group_overrides": {"a": {"groups": ["a"], "spawner_override": override}}}


@pytest.mark.parametrize("place", [in_a_profile, in_a_choice, in_a_group, dict])
async def test_each_way_of_giving_a_gpu_is_a_rule(place):
    overrides = GIVE_GPUS | GIVE_NONE
    assert {name for name in overrides if await offered(**place(overrides[name]))} == {*GIVE_NONE}


@pytest.mark.parametrize(
    "site",
    [
        {"pre_spawn_hook": hook},
        {"pre_spawn_hook": partial(hook, 1)},
        {"modify_pod_hook": hook},
        {"auth_state_hook": hook},
        {"apply_user_options": hook},
        {"authenticator": SiteAuthenticator},
        {"profile_list": lambda _: []},
        {"group_overrides": lambda _: {}},
        in_a_profile({"extra_pod_config": hook}),
        in_a_group({"pre_spawn_hook": hook}),
        {"spawner_class": type("Site", (GPUSpawner,), {"start": hook})},
        {"spawner_class": type("Site", (type("Mixin", (), {"start": hook}), GPUSpawner), {})},
        {
            "spawner_class": type(
                "Site", (GPUSpawner,), {"limits": default("extra_resource_limits")(lambda _: {})}
            )
        },
    ],
)
async def test_with_code_that_cannot_be_read_only_gpu_choice_offers_it(site):
    assert not await offered(**site)
    assert await offered(**site, gpu_choice=True)


@pytest.mark.parametrize(
    "site",
    [
        {},
        {"post_stop_hook": hook, "after_pod_created_hook": hook, "progress_ready_hook": hook},
        {"lifecycle_hooks": {"postStart": {"exec": {"command": ["true"]}}}},
        {"apply_user_options": {"image": "image"}},
        {"authenticator": PAMAuthenticator},
        {"spawner_class": type("Site", (GPUSpawner,), {"site": Unicode(), "get_env": hook})},
        # All that Zero to JupyterHub sets by itself is plain data, like this.
        {
            "extra_annotations": {},
            "extra_pod_config": {},
            "profile_list": [],
            "init_containers": [{"name": "block-cloud-metadata", "resources": {}}],
            "scheduler_name": "jupyterhub-user-scheduler",
        },
    ],
)
async def test_what_cannot_give_a_gpu_leaves_the_choice_on(site):
    assert await offered(**site)


def test_a_hook_for_staff_keeps_gpus_from_students(cluster, start_hub, page):
    cluster.add_node("gpu", gpus=2)
    hub = start_hub("""
        def staff_only(spawner):
            if spawner.user.name == "staff":
                spawner.extra_resource_limits = {"nvidia.com/gpu": "1"}

        c.Spawner.pre_spawn_hook = staff_only
    """)

    assert '"gpu" must be 0' in hub.refusal("student", {"gpu": 1})
    log_in(page, hub, "student", to="/hub/spawn")
    hub.wait_until_ready("student")  # with nothing to choose, the page starts it at once
    assert GPU not in str(cluster.get("Pod", "jupyter-student")["spec"]["containers"])
    assert hub.log().count("no GPU choice, because pre_spawn_hook may be your rule") == 1

    hub.start("staff", {})
    hub.wait_until_ready("staff")
    [container] = cluster.get("Pod", "jupyter-staff")["spec"]["containers"]
    assert container["resources"]["limits"] == {GPU: "1"}
