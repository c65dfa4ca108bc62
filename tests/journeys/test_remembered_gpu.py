"""A remembered GPU on a cloud that has no GPU nodes, and may or may not have a pool of them."""

from datetime import datetime

import pytest
import yaml
from playwright.sync_api import expect

from tests.support.autoscaler import Autoscaler
from tests.support.browser import log_in
from tests.support.dispatcher import status
from tests.support.manifests import GPU, config_map, settings

CHOICE = {"gpu": 1, "gpu_model": "Tesla-T4"}


@pytest.mark.soak
def test_a_remembered_gpu_gives_way_while_no_machine_comes_and_returns_with_one(
    cluster, start_hub, page
):
    def stored(user):
        found = cluster.get("ConfigMap", f"jupyterhub-singleuser-profile-{user}")
        return yaml.safe_load(found["data"]["profile"])

    def spec(user):
        return cluster.get("Pod", f"jupyter-{user}")["spec"]

    def gpus(user):
        return spec(user)["containers"][0]["resources"].get("limits", {}).get(GPU)

    cluster.add_node("cpu", labels={"cloud.google.com/gke-nodepool": "system"})
    cluster.create(
        settings(tolerations="Tesla-T4: [{key: reserved, operator: Exists}]", timeLimit="1h")
    )
    for user in ("ada", "bob"):
        name = f"jupyterhub-singleuser-profile-{user}"
        cluster.create(config_map(name, profile=yaml.safe_dump(CHOICE)))
    hub = start_hub()

    with Autoscaler(cluster.plane.api, maximum=0) as autoscaler:
        log_in(page, hub, "ada", to="/hub/spawn")
        expect(page.get_by_label("GPUs")).to_have_value("1")
        expect(page.locator("#gpu-verdict")).to_contain_text("If none comes")
        expect(page.get_by_role("button", name="Start now without a GPU")).to_be_visible()
        page.get_by_role("button", name="Start", exact=True).click()
        page.wait_for_url("**/user/ada/**")
        assert "no machine came" in list(hub.progress("ada"))[-1]["message"]
        assert (gpus("ada"), stored("ada")) == (None, CHOICE)
        assert GPU not in str(spec("ada")["tolerations"])
        assert cluster.list("AppWrapper") == []

        hub.start("bob")
        hub.wait_until_ready("bob")
        assert "a short while ago" in list(hub.progress("bob"))[-1]["message"]
        assert (gpus("bob"), stored("bob")) == (None, CHOICE)
        hub.stop("bob")

        # What is asked for now is tried all the same, and never given up.
        hub.start("cy", {"gpu": 1})
        assert any("not adding one" in event["message"] for event in hub.progress("cy"))
        autoscaler.maximum, autoscaler.boot_seconds = 2, 2
        hub.stop("cy")
        hub.start("cy", {"gpu": 1})
        ends_at = hub.wait_until_ready("cy")["state"]["ends_at"]
        admitted = datetime.fromisoformat(status(cluster, "jupyter-cy")["admittedat"])
        assert ends_at >= admitted.timestamp() + autoscaler.boot_seconds + 3600
        autoscaler.boot_seconds = 0
        assert gpus("cy") == "1"

        hub.start("bob")
        hub.wait_until_ready("bob")
        assert (gpus("bob"), spec("bob")["nodeName"]) == ("1", "t4-1")
        assert spec("bob")["nodeSelector"] == {
            "cloud.google.com/gke-accelerator": "nvidia-tesla-t4"
        }
        assert "reserved" in str(spec("bob")["tolerations"])
        assert stored("bob") == CHOICE
