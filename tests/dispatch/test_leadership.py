"""One dispatcher leads at a time, and the next picks up where it left off."""

import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.dispatcher import reaches, status
from tests.support.manifests import quota, settings, wrapper
from tests.support.waiting import eventually


def test_a_standby_takes_over_from_a_leader_that_stops_or_goes_silent(
    cluster, start_dispatcher, relay, audit
):
    def holder():
        return cluster.get("Lease", "gpu-spawner")["spec"].get("holderIdentity")

    cluster.add_node("gpu", gpus=8)
    cluster.create_all(*quota(1, {"a": 1}), *(wrapper(name, team="a") for name in "cba"))
    first = start_dispatcher()
    reaches(cluster, "a", reason="waits-for-quota")
    second = start_dispatcher(kubeconfig=relay.kubeconfig).says("Standing by")

    # One that is stopped hands the Lease over, and does not leave it to run out.
    first_holder = holder()
    first.process.terminate()
    assert first.process.wait() == 0
    assert holder() != first_holder
    second.says("Dispatching")

    # To a standby, one that is paused is the same as one that was killed.
    third = start_dispatcher().says("Standing by")
    second.process.send_signal(signal.SIGSTOP)
    cluster.delete("AppWrapper", "c")
    third.says("Dispatching")
    reaches(cluster, "b", running=1)
    assert status(cluster, "a")["state"] == "Pending"

    writes = []
    relay.after = lambda request: writes.append(request.path) if request.method != "GET" else None
    second.process.send_signal(signal.SIGCONT)
    eventually(lambda: second.log().count("Standing by: ") > 1)
    audit.passes(most_gpus=1, pods="cb", team="a")
    assert writes == []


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
