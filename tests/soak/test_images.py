"""Each Dockerfile's steps, on its base image's versions. They install from the package index."""

import shlex
from subprocess import CalledProcessError

import pytest

from gpu_spawner.demo.hub import Hub
from gpu_spawner.demo.process import Process
from tests.soak.images import Stage, build
from tests.support.dispatcher import SHARED, reaches
from tests.support.hub import HubDriver, hub_config
from tests.support.manifests import wrapper

NAMESPACE = "GPU_SPAWNER_NAMESPACE"
# Of what we depend on, the versions in the hub images of Zero to JupyterHub's first and last 4.x.
HUB_IMAGES = {
    "4.0.0": "jupyterhub==5.2.1 jupyterhub-kubespawner==7.0.0 kubernetes-asyncio==31.1.0 "
    "aiohttp==3.10.10 alembic==1.14.0 sqlalchemy==2.0.36 prometheus-client==0.21.0 tornado==6.4.1 "
    "escapism==1.0.1 pyyaml==6.0.2 traitlets==5.14.3",
    "4.4.0": "jupyterhub==5.5.0 jupyterhub-kubespawner==7.0.0 kubernetes-asyncio==36.1.0 "
    "aiohttp==3.14.1 alembic==1.18.4 sqlalchemy==2.0.50 prometheus-client==0.25.0 tornado==6.5.7",
}
RAISED = {
    "4.0.0": {"jupyterhub-kubespawner", "prometheus_client"},
    "4.4.0": {"jupyterhub-kubespawner"},
}


def test_the_queues_image_runs_the_dispatcher(cluster, tmp_path):
    image = build("deploy/Dockerfile", tmp_path, Stage)
    assert "--cert" in image.run(shlex.join([*image.entrypoint, "serving", "webhook", "--help"]))

    cluster.add_node("gpu", gpus=1)
    cluster.create(wrapper("job"))
    env = {"PATH": image.env["PATH"], "KUBECONFIG": str(cluster.kubeconfig), **SHARED}
    with Process("dispatcher", [*image.entrypoint, "dispatcher"], log=tmp_path / "log", env=env):
        reaches(cluster, "job", running=1)


@pytest.mark.parametrize("chart", HUB_IMAGES)
def test_the_hub_image_keeps_its_versions_and_starts_a_gpu_server(
    cluster, start_dispatcher, tmp_path, chart
):
    base = Stage(tmp_path / "image", HUB_IMAGES[chart].split())
    before = base.versions()
    image = build("deploy/hub.Dockerfile", tmp_path, lambda _: base)
    after = image.versions()
    assert {name for name in before if after[name] != before[name]} == RAISED[chart]

    cluster.add_node("gpu", gpus=1)
    cluster.ensure_namespace("gpu-spawner")
    start_dispatcher(f"--namespace={cluster.namespace}", env={NAMESPACE: "gpu-spawner"})
    with Hub(
        tmp_path / "hub",
        cluster.kubeconfig,
        cluster.namespace,
        config=hub_config("", lab=False),
        env={NAMESPACE: image.env[NAMESPACE]},
        drop_ins=image.root / "usr/local/etc/jupyterhub/jupyterhub_config.d",
        python=image.bin / "python",
    ) as process:
        hub = HubDriver(process)
        assert hub.api("GET", "/").json()["version"] == before["jupyterhub"]
        hub.start("ada", {"gpu": 1})
        hub.wait_until_ready("ada")
        reaches(cluster, "jupyter-ada", running=1)
        assert hub.api("GET", "/services").json() == {}
        assert hub.request("GET", "/hub/metrics").text.count("gpu_spawner_gpus{") == 1


def test_a_hub_image_that_is_too_old_fails_to_build_and_is_not_upgraded(tmp_path):
    base = Stage(tmp_path / "image", ["--no-deps", "jupyterhub==4.1.6"])
    with pytest.raises(CalledProcessError) as failure:
        build("deploy/hub.Dockerfile", tmp_path, lambda _: base)
    assert "(constraint) jupyterhub==4.1.6" in failure.value.stdout
    assert base.versions()["jupyterhub"] == "4.1.6"
