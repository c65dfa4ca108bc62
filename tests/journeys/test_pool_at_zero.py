"""A hub whose GPU machines are all switched off, as a notebook user meets it."""

import pytest
from playwright.sync_api import expect

from gpu_spawner.demo.stand_ins.machines import BOOT_SECONDS, pool_manifest
from tests.support.browser import log_in
from tests.support.hub import with_dispatcher_args
from tests.support.manifests import model, settings
from tests.support.waiting import eventually


@pytest.mark.soak
def test_a_pool_at_zero_keeps_a_remembered_gpu_and_starts_a_machine_for_it(
    cluster, start_hub, machine_controller, page
):
    cluster.add_node("cpu")
    pool = pool_manifest("l4", maximum=2, gpus=1, labels=model("NVIDIA-L4"), boot_seconds=0)
    cluster.create_all(pool, settings(idleNodeTimeout="1s"))
    hub = start_hub(with_dispatcher_args("--scale-up") + "c.GPUSpawner.queue_timeout = 3")
    eventually(lambda: "Dispatching" in hub.log())
    hub.start("ada", {"gpu": 1})
    hub.wait_until_ready("ada")
    hub.stop("ada")
    eventually(lambda: len(cluster.list("Node")) == 1)

    def boot_in(seconds):
        cluster.patch("MachineSet", "l4", {"metadata": {"annotations": {BOOT_SECONDS: seconds}}})

    boot_in("3600")
    log_in(page, hub, "ada", to="/hub/spawn")
    expect(page.get_by_label("GPUs")).to_have_value("1")
    expect(page.locator("#gpu-verdict")).to_contain_text("A machine must start first")
    expect(page.locator("[data-free]")).to_have_text("a machine must start first")
    page.get_by_role("button", name="Start", exact=True).click()
    expect(page.locator("#progress-message")).to_contain_text("A machine is starting")

    # Longer than `queue_timeout`, so the start lives only if its limit allows for a machine.
    boot_in("4")
    page.wait_for_url("**/user/ada/**")
    assert cluster.get("Pod", "jupyter-ada")["spec"]["nodeName"].startswith("l4-")
    assert cluster.get("MachineSet", "l4")["spec"]["replicas"] == 1
