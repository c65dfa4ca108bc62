import sys

import pytest
import requests

from gpu_spawner.demo.stand_ins.nodes import DRIVER
from gpu_spawner.formats.k8s.dra_devices import API
from tests.support import fake_notebook
from tests.support.waiting import eventually

SERVICE_URL = {"name": "JUPYTERHUB_SERVICE_URL", "value": "http://0.0.0.0:8888/user/ada/"}


@pytest.fixture(autouse=True)
def node(cluster):
    cluster.add_node("node")


def pod(name, **container):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {"containers": [{"name": "main", "image": "unused", **container}]},
    }


def notebook(name, *env, args=fake_notebook.COMMAND):
    return pod(name, args=args, env=[SERVICE_URL, *env])


def secret(name, **data):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data}


def from_secret(variable, name, key):
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": name, "key": key}}}


def status_in(cluster, name, phase):
    eventually(lambda: cluster.get("Pod", name)["status"]["phase"] == phase)
    return cluster.get("Pod", name)["status"]


def environment_at(address):
    with requests.Session() as session:
        session.trust_env = False
        try:
            return session.get(f"http://{address}:8888/", timeout=5).json()
        except requests.ConnectionError:
            return None


def serving(cluster, name):
    address = status_in(cluster, name, "Running")["podIP"]
    eventually(lambda: environment_at(address))
    return address


def test_a_bound_pod_is_reported_running_and_ready(cluster):
    cluster.create(pod("plain"))

    status = status_in(cluster, "plain", "Running")

    holding = {each["type"] for each in status["conditions"] if each["status"] == "True"}
    assert holding >= {"PodScheduled", "Ready"}
    assert status["containerStatuses"][0]["ready"]


def test_a_phase_that_a_test_sets_stays(cluster):
    cluster.create(pod("done"))
    status_in(cluster, "done", "Running")

    cluster.patch("Pod", "done", {"status": {"phase": "Succeeded"}}, subresource="status")
    # Pods are handled in order, so the kubelet has seen the patch once this one runs.
    cluster.create(pod("later"))
    status_in(cluster, "later", "Running")

    assert cluster.get("Pod", "done")["status"]["phase"] == "Succeeded"


def test_a_pod_that_was_bound_without_its_devices_does_not_start(cluster):
    request = {"name": "gpu", "exactly": {"deviceClassName": DRIVER}}
    claim = {"apiVersion": API, "kind": "ResourceClaim", "metadata": {"name": "gpu"}}
    bound = pod("bound")
    bound["spec"] |= {
        "nodeName": "node",
        "resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}],
    }
    cluster.create_all(claim | {"spec": {"devices": {"requests": [request]}}}, bound)

    [container] = eventually(lambda: cluster.get("Pod", "bound")["status"].get("containerStatuses"))

    assert container["state"] == {"waiting": {"reason": "ContainerCreating"}}


def test_notebooks_share_a_port_on_loopback_addresses_of_their_own(cluster):
    cluster.create(notebook("one"))
    cluster.create(notebook("two"))

    one, two = serving(cluster, "one"), serving(cluster, "two")

    assert one != two
    assert one.startswith("127.")
    assert environment_at(one)["JUPYTERHUB_SERVICE_URL"] == f"http://{one}:8888/user/ada/"


def test_references_in_the_environment_are_resolved(cluster):
    cluster.create(secret("token", value="s3cret"))
    cluster.create(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "site"}, "data": {"a": "b"}}
    )
    cluster.create(
        notebook(
            "ada",
            from_secret("TOKEN", "token", "value"),
            {"name": "SITE", "valueFrom": {"configMapKeyRef": {"name": "site", "key": "a"}}},
            {"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            {"name": "JOINED", "value": "$(POD) $$(POD) $(UNSET)"},
        )
    )

    env = environment_at(serving(cluster, "ada"))

    assert (env["TOKEN"], env["SITE"], env["POD"]) == ("s3cret", "b", "ada")
    assert env["JOINED"] == "ada $(POD) $(UNSET)"


def test_a_notebook_waits_for_its_secret(cluster):
    cluster.create(notebook("ada", from_secret("TOKEN", "late", "value")))

    [container] = eventually(lambda: cluster.get("Pod", "ada")["status"].get("containerStatuses"))
    assert container["state"]["waiting"]["message"] == 'secret "late" not found'

    cluster.create(secret("late", value="here"))
    assert environment_at(serving(cluster, "ada"))["TOKEN"] == "here"


@pytest.mark.parametrize(
    ("command", "phase", "exit_status"),
    [
        ([sys.executable, "-c", "pass"], "Succeeded", 0),
        ([sys.executable, "-c", "raise SystemExit(3)"], "Failed", 3),
        (["no-such-program"], "Failed", 127),
    ],
)
def test_a_notebook_that_exits_ends_its_pod(cluster, command, phase, exit_status):
    cluster.create(notebook("ada", args=command))

    [container] = status_in(cluster, "ada", phase)["containerStatuses"]

    assert container["state"]["terminated"]["exitCode"] == exit_status


def test_a_deleted_pod_goes_only_after_its_process(cluster):
    cluster.create(notebook("ada"))
    address = serving(cluster, "ada")

    cluster.delete("Pod", "ada")
    eventually(lambda: cluster.get("Pod", "ada") is None)

    assert environment_at(address) is None


def test_notebooks_and_the_kubelet_survive_an_outage(cluster):
    cluster.create(notebook("before"))
    address = serving(cluster, "before")

    cluster.plane.stop_api_server()
    assert not cluster.plane.api.is_ready()
    cluster.plane.start_api_server()

    assert environment_at(address)
    cluster.create(pod("after"))
    assert status_in(cluster, "after", "Running")


def trapping(cluster, kubelet, on_term, grace=3600):
    """Start a pod whose shell runs `on_term` at SIGTERM, and return its home."""
    script = f"trap '{on_term}' TERM; touch ready; until [ -e go ]; do sleep 0.05; done"
    manifest = notebook("job", args=["sh", "-c", script])
    manifest["spec"]["terminationGracePeriodSeconds"] = grace
    # This keeps the pod's last status there to be read.
    manifest["metadata"]["finalizers"] = ["example.org/keep"] if grace else []
    cluster.create(manifest)
    home = kubelet.directory / cluster.namespace / "job"
    eventually((home / "ready").exists)
    status_in(cluster, "job", "Running")
    return home


def last_state(cluster):
    def ended():
        return cluster.get("Pod", "job")["status"]["containerStatuses"][0]["state"].get(
            "terminated"
        )

    state = eventually(ended)
    cluster.patch("Pod", "job", {"metadata": {"finalizers": None}})
    return state["exitCode"], state["reason"]


@pytest.mark.parametrize(
    ("on_term", "grace", "state"),
    [
        ("exit 0", 3600, (0, "Completed")),
        ("exit 7", 3600, (7, "Error")),
        ("-", 3600, (143, "Error")),
        ("", 1, (137, "Error")),
    ],
    ids=["exits-well", "exits-badly", "has-no-handler", "outlasts-its-grace"],
)
def test_a_deleted_pod_gets_sigterm_then_sigkill_and_reports_its_exit(
    cluster, kubelet, on_term, grace, state
):
    trapping(cluster, kubelet, on_term, grace)

    cluster.plane.api.delete(f"/api/v1/namespaces/{cluster.namespace}/pods/job", {})

    assert last_state(cluster) == state


def test_a_later_delete_does_not_shorten_the_grace_period_as_upstream(cluster, kubelet):
    home = trapping(cluster, kubelet, "echo once >> told")
    path = f"/api/v1/namespaces/{cluster.namespace}/pods/job"
    cluster.plane.api.delete(path, {})
    eventually((home / "told").exists)

    cluster.plane.api.delete(path, {"gracePeriodSeconds": 1})
    # By the time that this one has had all of the same period, the first would have been killed.
    script = "trap '' TERM; touch ready; sleep 3600"
    cluster.create(notebook("clock", args=["sh", "-c", script]))
    eventually((home.parent / "clock" / "ready").exists)
    cluster.plane.api.delete(path.replace("/job", "/clock"), {"gracePeriodSeconds": 1})
    eventually(lambda: cluster.get("Pod", "clock") is None)
    (home / "go").touch()

    assert last_state(cluster) == (0, "Completed")
    assert (home / "told").read_text() == "once\n"


def test_a_pod_that_is_deleted_by_force_still_gets_sigterm(cluster, kubelet):
    home = trapping(cluster, kubelet, "touch told; exit", grace=0)

    cluster.delete("Pod", "job")

    assert eventually((home / "told").exists)


def test_a_failure_can_be_explained_by_the_last_80_lines_of_its_log(cluster):
    manifest = notebook("job", args=["sh", "-c", "seq 100; exit 1"])
    manifest["spec"]["containers"][0]["terminationMessagePolicy"] = "FallbackToLogsOnError"
    cluster.create(manifest)

    [container] = status_in(cluster, "job", "Failed")["containerStatuses"]

    assert container["state"]["terminated"]["message"].split() == [*map(str, range(21, 101))]
