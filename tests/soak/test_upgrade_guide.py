"""The commands of the page on upgrading and removing, as they are written there."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpu_spawner.demo.hub import Hub
from gpu_spawner.formats.appwrapper import crds
from tests.deploy.helm import STOCK_RULES, Release, hub_entry, program
from tests.soak.test_upgrade import ONE, gated, join, running, uids, upgrade
from tests.support.hub import HubDriver, hub_config
from tests.support.manifests import quota
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]
[PAGE] = (ROOT / "docs").rglob("upgrading.md")
STOCK_SPAWNER = """
gpu_spawner.hub.configure(c, dispatcher=False)
c.JupyterHub.spawner_class = "kubespawner.KubeSpawner"
"""


@pytest.fixture
def chart(cluster, tmp_path):
    for kind in ("reservations", "budgets"):
        cluster.kubectl("delete", "crd", f"{kind}.gpu-spawner.internal")
    yield Release(cluster, tmp_path)
    # The control plane is shared with later tests.
    cluster.kubectl("apply", "--filename=-", input=crds.text())
    cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")


def test_an_admin_upgrades_and_then_removes_everything(cluster, chart, released, today, tmp_path):
    programs = (program(), cluster.plane.kubectl, Path(sys.executable))
    env = {
        "PATH": os.pathsep.join([*(str(one.parent) for one in programs), os.defpath]),
        "HOME": str(tmp_path),
        "KUBECONFIG": str(cluster.kubeconfig),
        "QUEUE": chart.namespace,
        "HUB": cluster.namespace,
        "TAG": "2",
    }

    def step(title, cwd=ROOT):
        section = re.split(rf"### \d\. {title}\n", PAGE.read_text())[1].split("\n#")[0]
        [commands] = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
        done = subprocess.run(
            ["bash", "-euc", commands],
            cwd=cwd,
            env=env,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    cluster.add_node("gpu", gpus=2)
    cluster.create_all(*quota(1, {"default": 1}))
    # The chart grants this only with the webhook, whose part `gated` plays here.
    ungate = {"apiGroups": [""], "resources": ["pods"], "verbs": ["patch"]}
    account = cluster.kubeconfig_for([*STOCK_RULES, ungate])
    values = {"hubs": [hub_entry(account, cluster.namespace)], "dispatcher": {"enabled": False}}
    chart.install(values, chart=released.root / "deploy/chart")
    process = Hub(
        tmp_path / "hub",
        account,
        cluster.namespace,
        config=f"import os\nos.environ.update({chart.env!r})\n"
        + hub_config("gpu_spawner.hub.configure(c)\n", lab=False),
        env=released.env,
        drop_ins=released.drop_ins,
    )
    with process:
        hub = HubDriver(process)
        hub.start("holder", ONE)
        hub.wait_until_ready("holder")
        join(hub, "zoe", 1)
        before = uids(cluster)
        assert released.ran("hub")

        step("Apply the CRDs")
        step("Upgrade the chart")
        upgrade(hub, today)
        eventually(
            lambda: cluster.get("Lease", "gpu-spawner", chart.namespace)["spec"].get(
                "holderIdentity"
            )
        )
        assert "not the one for" not in step("Check")

        assert today.ran("hub")
        eventually(lambda: not hub.server("zoe"))
        join(hub, "zoe", 1)
        assert uids(cluster) == before
        window = {"name": "later", "node": "gpu", "from": "2099-01-01 00:00", "for": "1h"}
        assert hub.api("POST", "/gpus/reservations", json=window).ok
        assert hub.api("DELETE", "/gpus/reservations/later").ok
        grant = {"name": "grant", "team": "default", "hours": 500}
        assert hub.api("POST", "/gpus/budgets", json=grant).ok
        assert hub.api("POST", "/gpus/budgets/grant/top-up", json={"hours": 1}).ok
        assert hub.api("DELETE", "/gpus/budgets/grant").ok
        hub.stop("holder")
        hub.wait_until_ready("zoe")
        cluster.create(gated("model"))

        def saved():
            step("Keep the history", cwd=process.directory)
            return (process.directory / "gpu-runs.csv").read_text()

        eventually(lambda: "holder" in saved())
        step("End the queued work")
        eventually(lambda: running(cluster) == {"model"})
        cluster.create(gated("next-model"))
        process.config += STOCK_SPAWNER
        hub.restart()
        step("Remove the chart")
        step("Remove the CRDs")

        assert not cluster.get("Pod", "next-model")
        assert running(cluster) == {"model"}
        kinds = "crd,clusterroles,validatingadmissionpolicies,roles,configmaps,leases"
        left = cluster.kubectl("get", kinds, "--all-namespaces", "--output=name").split()
        assert [name for name in left if re.search("gpu-spawner|ibm.com", name)] == []
        hub.start("ada")
        hub.wait_until_ready("ada")
