"""The GPU page in Chromium: it follows the cluster, and an admin acts from it."""

from datetime import datetime
from zoneinfo import ZoneInfo

from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.manifests import model, pod, quota, settings, wrapper
from tests.support.waiting import eventually

ZONE = "Asia/Kathmandu"
PHONE = {"width": 390, "height": 700}
SOON = 20_000


def open_as(browser, hub, user, **options):
    page = browser.new_page(timezone_id=ZONE, locale="en-GB", **options)
    log_in(page, hub, user, to="/hub/gpus")
    return page


def test_the_page_follows_the_cluster_and_keeps_its_readers_place(cluster, start_hub, browser):
    cluster.add_node("small", gpus=4, labels=model("Tesla-T4"))
    cluster.add_node("big", gpus=2, labels=model("A100", 40960))
    cluster.create_all(
        *quota(6, {"default": 2, "vision": 4}, hard=["default"]), settings(timeLimit="6h")
    )
    hub = start_hub()
    hub.start("bo", {"gpu": 2, "gpu_model": "A100"})
    hub.wait_until_ready("bo")
    hub.start("ada", {"gpu": 1, "gpu_model": "Tesla-T4"})

    ada = open_as(browser, hub, "ada")
    expect(ada.locator("#mine")).to_contain_text(
        "the default team is using 2 of its 2 GPUs", timeout=SOON
    )
    ada.get_by_text("In words: A100").click()
    ends_at = hub.api("GET", "/gpus").json()["holders"][0]["ends_at"]
    until = f"{datetime.fromtimestamp(ends_at, ZoneInfo(ZONE)):%-H:%M}"
    expect(ada.get_by_role("listitem").filter(has_text="2 GPUs held until")).to_contain_text(until)
    expect(ada.locator("#timeline")).to_contain_text("1 request for 1 GPU expected to start by")

    admin = open_as(browser, hub, "admin", viewport=PHONE)
    expect(admin.locator("#line")).to_contain_text("Tesla T4")
    admin.get_by_text("Week", exact=True).click()
    stop = admin.get_by_role("button", name="Stop bo")
    box = stop.bounding_box()
    assert box["x"] + box["width"] <= PHONE["width"]
    assert admin.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

    stop.click()  # and Playwright presses Cancel
    top = stop.bounding_box()["y"]
    cluster.create(wrapper("late", pod("late", 2), team="default"))
    expect(admin.locator("#line")).to_contain_text("late", timeout=SOON)
    expect(stop).to_be_focused()
    assert abs(stop.bounding_box()["y"] - top) < 2
    expect(admin.get_by_label("Week", exact=True)).to_be_checked()

    admin.on("dialog", lambda dialog: dialog.accept())
    admin.context.set_offline(True)
    stop.click()
    expect(admin.locator("#answer")).to_contain_text("The hub is not answering. Try again.")
    expect(admin.locator("#stale")).to_be_visible()
    admin.context.set_offline(False)
    stop.click()
    eventually(lambda: hub.server("bo") is None)
    expect(admin.locator("#stale")).to_be_hidden()
    expect(ada.locator("#mine")).to_contain_text("Your server has had 1 GPU", timeout=SOON)
    expect(ada.get_by_role("listitem").filter(has_text="None are held.")).to_be_visible()
