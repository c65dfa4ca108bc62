"""What users get from cards that are whole, shared or partitioned, and what they are told."""

import pytest
from playwright.sync_api import expect

from tests.journeys.test_waiting import told
from tests.support.browser import log_in
from tests.support.manifests import GPU, settings
from tests.support.waiting import eventually

GKE = "cloud.google.com/gke-"
A100 = {f"{GKE}accelerator": "a100", f"{GPU}.memory": "40960"}


@pytest.mark.soak
def test_a_user_gets_what_the_page_says(cluster, start_hub, page, subtests):
    cluster.add_node("whole", gpus=1, labels=A100)
    cluster.add_node("shared", gpus=4, labels=A100 | {f"{GKE}gpu-sharing-strategy": "time-sharing"})
    cluster.add_node("cut", gpus=7, labels=A100 | {f"{GKE}gpu-partition-size": "1g.5gb"})
    cluster.create(settings(poolsComplete="true"))
    hub = start_hub()

    def node_of(user):
        hub.wait_until_ready(user)
        return cluster.get("Pod", f"jupyter-{user}")["spec"]["nodeName"]

    with subtests.test("each is offered with its own memory"):
        log_in(page, hub, "ada", to="/hub/spawn")
        expect(page.locator("label", has_text="a100")).to_contain_text(
            [
                "a100 40 GB, up to 1 per server",
                "a100 slice 1g.5gb 5 GB, up to 7 per server",
                "a100 (shared) 40 GB shared with others, one share per server",
            ]
        )

    with subtests.test("a share is one share"):
        assert "is shared" in hub.refusal("ada", {"gpu": 2, "gpu_model": "a100-time-sharing"})

    with subtests.test("a new user waits for the whole card while its driver is upgraded"):
        cluster.report_gpus("whole", 0)
        hub.start("bo", {"gpu": 1, "gpu_model": "a100-1g.5gb"})
        assert node_of("bo") == "cut"
        hub.start("ada", {"gpu": 1, "gpu_model": "a100"})
        told(hub, "ada", "out of service")
        cluster.report_gpus("whole", 1)
        assert node_of("ada") == "whole"


def test_a_user_is_told_when_the_machine_cannot_give_the_gpu(cluster, start_either_hub):
    cluster.add_node("gpu", gpus=2)
    hub = start_either_hub(
        "c.KubeSpawner.extra_pod_config = {'schedulingGates': [{'name': 'a.io/b'}]}"
    )
    hub.start("ada", {"gpu": 2})
    eventually(lambda: cluster.get("Pod", "jupyter-ada"))
    events = hub.progress("ada")
    next(events)

    cluster.patch("Node", "gpu", {"metadata": {"labels": {f"{GPU}.sharing-strategy": "mps"}}})
    cluster.patch("Pod", "jupyter-ada", {"spec": {"schedulingGates": None}})

    *_, last = events
    assert "Its machine could not give it a GPU." in last["message"]
    assert "UnexpectedAdmissionError" in hub.log()
