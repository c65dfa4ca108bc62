"""What hub users and admins are told under fair share."""

import subprocess
import sys

from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.dispatcher import published
from tests.support.manifests import settings

SECOND = "jupyter-ann--second"


def test_a_new_user_passes_a_flood_and_no_time_is_promised(cluster, start_hub, page):
    def run(*args):
        # Playwright has this thread's event loop.
        command, env = (
            [sys.executable, "-m", "gpu_spawner.cli", *args],
            {"KUBECONFIG": str(cluster.kubeconfig), "COLUMNS": "200"},
        )
        return subprocess.run(command, env=env, capture_output=True, text=True).stdout

    cluster.add_node("gpu", gpus=1)
    cluster.create(settings(timeLimit="1h", fairShareHalfLife="7d"))
    hub = start_hub()
    hub.start("ann", {"gpu": 1}, "first")
    hub.wait_until_ready("ann", "first")
    hub.start("ann", {"gpu": 1}, "second")
    hub.start("ann", {"gpu": 1})
    published(cluster, [SECOND, "jupyter-ann"])

    log_in(page, hub, "bob", to="/hub/spawn")
    page.get_by_label("GPUs").select_option("1")
    expect(page.locator("#gpu-verdict")).to_contain_text("You would be 1st in line.")
    expect(page.locator("#gpu-verdict")).to_contain_text("is expected to start by")
    page.get_by_role("button", name="Start", exact=True).click()
    published(cluster, ["jupyter-bob", SECOND, "jupyter-ann"])

    told = next(one["message"] for one in hub.progress("ann") if "3rd" in one["message"])
    assert "Your recent use" in told
    assert "is expected to start by" in told
    for path, words in (("home", "Your turn is expected by"), ("gpus", "is expected to start by")):
        page.goto(f"{hub.url}/hub/{path}")
        expect(page.get_by_text(words)).to_be_visible()
        page.get_by_text(words).click()
    assert "its user's recent use" in run("explain", SECOND)
    assert "expected within" in run("status").lower()
    assert "trustedUserNamespaces" in run("doctor", "-o", "json")

    hub.stop("ann", "first")
    hub.wait_until_ready("bob")
