"""A real hub and its dispatcher: routes, spawn options, JSON keys, and what the two store."""

import requests

from gpu_spawner.demo.process import LOOPBACK, free_ports
from tests.compatibility.samples import stored
from tests.compatibility.shapes import keys, missing_keys
from tests.support.dispatcher import reaches
from tests.support.hub import with_dispatcher_args
from tests.support.manifests import GPU, model, quota

TEAMS = "c.GPUSpawner.teams = lambda spawner: ['speech', 'vision']\n"
OPTIONS = {"gpu": 2, "gpu_model": "T4", "gpu_memory": 16, "duration": 3600, "team": "vision"}
PROGRESS = "progress message html_message queue.reason queue.position queue.starts_by"


def names(manifest):
    return keys({field: manifest["metadata"].get(field) for field in ("labels", "annotations")})


def test_one_user_runs_and_another_waits(cluster, start_hub, subtests):
    cluster.add_node("t4", gpus=2, labels=model("T4"))
    cluster.add_node("a100", gpus=2, labels=model("A100"))
    cluster.create_all(*quota(8, {"speech": 4, "vision": 4}))
    [port] = free_ports(1)
    hub = start_hub(TEAMS + with_dispatcher_args(f"--port={port}", "--reclaim", "--scale-up"))
    hub.start("ada", OPTIONS)
    hub.wait_until_ready("ada")
    hub.start("bo", OPTIONS)
    event = next(one for one in hub.progress("bo") if one.get("queue", {}).get("position"))

    with subtests.test("spawn options"):
        spec = cluster.get("Pod", "jupyter-ada")["spec"]
        assert (spec["containers"][0]["resources"]["limits"][GPU], spec["nodeName"]) == ("2", "t4")
        status = reaches(cluster, "jupyter-ada", running=1)
        assert (status["team"], status["terms"]["timeLimit"]) == ("vision", 3600)
        assert hub.server("ada")["user_options"].items() >= OPTIONS.items()

    with subtests.test("the progress event"):
        assert missing_keys(event, PROGRESS) == set()
        assert (event["queue"]["reason"], event["queue"]["position"]) == ("waits-for-capacity", 1)

    with subtests.test("the GPU page"):
        page = hub.page_as("ada", "/hub/gpus")
        assert (page.status_code, page.url) == (200, f"{hub.url}/hub/gpus")
        assert "A100" in page.text

    with subtests.test("the dispatcher's service and routes"):
        assert "gpu-dispatcher" in hub.api("GET", "/services").json()
        for route in ("healthz", "metrics"):
            assert requests.get(f"http://{LOOPBACK}:{port}/{route}").status_code == 200

    for kind, name in (
        ("AppWrapper", "jupyter-ada"),
        ("AppWrapper", "jupyter-bo"),
        ("Pod", "jupyter-ada"),
        ("Lease", "gpu-spawner"),
    ):
        with subtests.test("labels and annotations", kind=kind, name=name):
            assert names(stored(kind, name)) - names(cluster.get(kind, name)) == set()

    for name in ("jupyter-ada", "jupyter-bo"):
        with subtests.test("a wrapper's status and Secret", name=name):
            released = stored("AppWrapper", name)["status"]
            found = reaches(cluster, name, queuejobstate=released["queuejobstate"])
            assert released.keys() - found.keys() == set()
            assert cluster.get("Secret", f"{name}.env")
