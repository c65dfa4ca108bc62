"""One dispatcher leads at a time, and the next picks up where it left off."""

import subprocess
import sys

import psutil
import pytest

from tests.support.dispatcher import reaches, status
from tests.support.manifests import quota, settings, wrapper
from tests.support.waiting import eventually


@pytest.mark.soak
def test_a_standby_takes_over_with_the_same_ledger(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=8)
    cluster.create_all(*quota(1, {"a": 1}), *(wrapper(name, team="a") for name in "cba"))
    first = start_dispatcher()
    reaches(cluster, "a", reason="waits-for-quota")
    second = start_dispatcher().says("Standing by")

    first.process.terminate()
    assert first.process.wait() == 0
    # Handed over, not run out: the Lease would otherwise last well past this wait.
    second.says("Dispatching", timeout=10)
    third = start_dispatcher().says("Standing by")
    second.kill()
    cluster.delete("AppWrapper", "c")

    third.says("Dispatching")
    reaches(cluster, "b", running=1)
    assert status(cluster, "a")["state"] == "Pending"


@pytest.mark.soak
def test_dispatchers_keep_to_their_namespaces_and_refuse_to_overlap(cluster, start_dispatcher):
    cluster.add_node("gpu", gpus=2)
    cluster.ensure_namespace("other")
    outside = wrapper("outside")
    outside["metadata"]["namespace"] = "other"
    cluster.create_all(outside, wrapper("inside"))
    start_dispatcher("--namespace", cluster.namespace)
    reaches(cluster, "inside", running=1)
    assert status(cluster, "outside", "other") == {}

    known = settings(dispatcherNamespaces=cluster.namespace)
    known["metadata"]["namespace"] = "other"
    cluster.create(known)
    everywhere = start_dispatcher(env={"GPU_SPAWNER_NAMESPACE": "other"})
    assert everywhere.process.wait(30) == 1
    assert f"already serves {cluster.namespace}" in everywhere.log()

    start_dispatcher("--namespace", "other", env={"GPU_SPAWNER_NAMESPACE": "other"})
    reaches(cluster, "outside", "other", running=1)


def test_a_hubs_dispatcher_exits_with_the_hub(cluster):
    command = [sys.executable, "-m", "gpu_spawner.cli", "dispatcher", "--exit-with-parent"]
    run = f"import subprocess; subprocess.run({command!r})"
    with subprocess.Popen(
        [sys.executable, "-c", run], env={"KUBECONFIG": cluster.kubeconfig}
    ) as hub:
        eventually(lambda: cluster.get("Lease", "gpu-spawner"))
        (dispatcher,) = psutil.Process(hub.pid).children()
        hub.kill()

    eventually(lambda: not cluster.get("Lease", "gpu-spawner")["spec"].get("holderIdentity"))
    eventually(lambda: not dispatcher.is_running() or dispatcher.status() == psutil.STATUS_ZOMBIE)


def test_a_missing_kubeconfig_or_permission_gets_one_line(cluster, start_dispatcher, tmp_path):
    for kubeconfig, words in [
        (tmp_path / "none", "Set KUBECONFIG"),
        (cluster.kubeconfig_for(), 'cannot get resource "leases"'),
    ]:
        dispatcher = start_dispatcher(kubeconfig=kubeconfig)
        assert dispatcher.process.wait(30) == 1
        (line,) = dispatcher.log().splitlines()
        assert words in line
