"""An idle server on a paid machine is stopped though nobody waits."""

from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.gpu_use import REPORTING, set_gpu
from tests.support.hub import Tab
from tests.support.manifests import model
from tests.support.waiting import eventually

CONFIG = """
def limits(spawner):
    spawner.gpu_idle_warning = 1 if spawner.user.name == "gone" else 600
c.Spawner.pre_spawn_hook = limits
c.GPUSpawner.gpu_choice = True
c.GPUSpawner.gpu_pool_idle_timeout = 1
"""


def test_only_an_idle_server_on_a_pool_is_stopped_for_its_cost(
    cluster, start_either_hub, page, subtests
):
    cluster.add_node("own", gpus=1, labels=model("A10"))
    cluster.add_node("rented", gpus=2, labels=model("T4") | {"eks.amazonaws.com/nodegroup": "gpu"})
    hub = start_either_hub(f"{REPORTING}\n{CONFIG}")
    log_in(page, hub, "ada", to="/hub/spawn")
    page.get_by_label("GPUs").select_option("1")
    expect(page.locator("#gpu-verdict")).to_contain_text("even if nobody waits")
    for user, card in {"local": "A10", "ada": "T4", "gone": "T4"}.items():
        hub.start(user, {"gpu": 1, "gpu_model": card})
    local, ada = Tab(hub, "local"), Tab(hub, "ada")
    page.goto(f"{hub.url}/hub/home")
    card = page.locator("#gpu-servers")

    with subtests.test("its user is told the true reason, and can keep it"):
        expect(card).to_contain_text("its machine costs money while it runs")
        page.get_by_role("button", name="Keep it").click()
        expect(card).to_contain_text("If it stays idle for another 1 second")

    with subtests.test("work ends the warning"):
        ada.reaches("warned")
        set_gpu(hub, "ada", 90)
        ada.reaches("running")

    with subtests.test("a warning that runs out stops it"):
        eventually(lambda: hub.server("gone") is None)
        hub.start("gone", {"gpu": 0})
        assert "its machine was costing money" in str(list(hub.progress("gone")))

    with subtests.test("a server on the site's own machine is left alone"):
        eventually(lambda: (local.status()["use"] or {}).get("busy") == 0)
        assert local.status()["state"] == "running"
