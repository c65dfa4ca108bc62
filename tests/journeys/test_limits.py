"""The limits that bring GPUs back."""

from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.dispatcher import leave_time, reaches
from tests.support.gpu_use import REPORTING
from tests.support.manifests import settings, wrapper
from tests.support.waiting import eventually


def test_time_idle_and_per_user_limits(cluster, start_either_hub, page):
    cluster.add_node("gpu", gpus=3)
    cluster.create(settings(timeLimit="8h", teamTimeLimits="brief: 1h"))
    hub = start_either_hub(f"""
        {REPORTING}
        c.GPUSpawner.gpu_idle_timeout = 1
        c.GPUSpawner.max_gpus_per_user = 2
        c.GPUSpawner.teams = lambda spawner: ["brief"] if spawner.user.name == "bo" else []
        c.KubeSpawner.storage_pvc_ensure = True
        c.KubeSpawner.storage_capacity = "1Gi"
        c.JupyterHub.template_vars = dict(announcement="Welcome.")
    """)
    log_in(page, hub, "ada", to="/hub/spawn")
    page.get_by_label("GPUs").select_option("2")
    expect(page.locator("#gpu-verdict")).to_contain_text("It can run for 8 hours. If it is idle")
    page.get_by_role("button", name="Start", exact=True).click()
    page.wait_for_url("**/user/ada/**")
    page.goto(f"{hub.url}/hub/home")
    expect(page.locator(".announcement")).to_contain_text("Welcome.Your server reaches its time")

    page.goto(f"{hub.url}/hub/spawn/ada/second?gpu=1")
    expect(page.locator(".spawn-error-msg")).to_contain_text("Your other servers have 2.")

    hub.start("bo", {"gpu": 1})
    hub.wait_until_ready("bo")
    assert reaches(cluster, "jupyter-bo", running=1)["terms"]["timeLimit"] == 3600
    leave_time(cluster, "jupyter-bo", 0)
    eventually(lambda: hub.server("bo") is None)
    hub.start("bo", {"gpu": 0})
    assert "It reached its time limit." in str(list(hub.progress("bo")))

    # It has been idle all this while, but nobody was waiting.
    assert hub.server("ada")["ready"]
    cluster.create(wrapper("waiting", gpus=2))
    reaches(cluster, "waiting", running=1)
    eventually(lambda: hub.server("ada") is None)
    page.goto(f"{hub.url}/hub/home")
    expect(page.locator(".announcement")).to_contain_text("someone was waiting for it.")
    assert cluster.get("PersistentVolumeClaim", "claim-ada")
