"""The GPU page and the hub's metrics."""

from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.manifests import model, pod, quota
from tests.support.waiting import eventually

MARKUP = "<i>x<img src=x onerror=alert(1)>"


def test_users_see_their_place_and_admins_see_and_stop_everything(
    cluster, start_either_hub, browser
):
    cluster.add_node("gpu", gpus=3, labels=model("Tesla-T4"))
    cluster.create_all(*quota(3, {"default": 1, "other": 2}), pod("squatter", 1, nodeName="gpu"))
    hub = start_either_hub()
    hub.start(MARKUP, {"gpu": 2})
    hub.wait_until_ready(MARKUP)
    hub.start("ada", {"gpu": 1})
    hub.refusal("bo", {"gpu": 9})

    user = browser.new_page()
    log_in(user, hub, "ada")
    user.get_by_role("link", name="GPUs").click()
    expect(user.locator("#gpus")).to_contain_text("0 of 3 free")
    expect(user.locator("#gpus")).to_contain_text("You are 1st in line.")
    assert not any(name in user.content() for name in ("onerror", "squatter", "Who holds"))

    def scraped():
        text = hub.request("GET", "/hub/metrics").text
        return 'gpu_spawner_line_length{outcome="waits-for-capacity"} 1.0' in text and text

    metrics = eventually(scraped)
    assert 'gpu_spawner_gpus{model="Tesla-T4"} 3.0' in metrics
    assert 'gpu_spawner_refusals_total{outcome="over-quota"} 1.0' in metrics
    assert "gpu_spawner_server_wait_seconds_count 1.0" in metrics
    assert not [
        line for line in metrics.splitlines() if "gpu_spawner" in line and "onerror" in line
    ]

    admin = browser.new_page()
    log_in(admin, hub, "admin", to="/hub/gpus")
    expect(admin.locator("#gpus")).to_contain_text("1 borrowed")
    expect(admin.locator("#holders")).to_contain_text("squatter outside the queue")
    expect(admin.locator("#line")).to_contain_text("ada")
    admin.on("dialog", lambda dialog: dialog.accept())
    admin.locator("#holders tr", has_text=MARKUP).get_by_role("button").click()

    eventually(lambda: hub.server(MARKUP) is None)
    expect(admin.locator("#holders")).to_contain_text("ada")
