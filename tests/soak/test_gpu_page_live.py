"""The GPU page in Chromium: it follows the cluster, and an admin acts from it."""

import re
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.dispatcher import reaches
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


def test_an_admin_reserves_and_moves_the_line_from_the_page(cluster, start_hub, browser, subtests):
    cluster.add_node("small", gpus=4, labels=model("Tesla-T4"))
    cluster.add_node("big", gpus=2, labels=model("A100", 40960))
    cluster.create_all(*quota(6, {"default": 2, "vision": 4}))
    limited = {"schedulingSpec": {"dispatchDuration": {"limit": 4 * 3600}}}

    def submit(name, gpus, product, **spec):
        work = pod(name, gpus, nodeSelector={"nvidia.com/gpu.product": product})
        cluster.create(wrapper(name, work, team="default", **spec))

    hub = start_hub()
    submit("endless", 4, "Tesla-T4")
    submit("timed", 2, "A100", **limited)
    reaches(cluster, "timed", running=1)
    for name in ("first", "paper"):
        submit(name, 2, "A100", **limited)
    admin, ada = open_as(browser, hub, "admin"), open_as(browser, hub, "ada")
    admin.on("dialog", lambda dialog: dialog.accept())
    answer = admin.locator("#answer")
    opens = datetime.now(ZoneInfo(ZONE)).replace(second=0, microsecond=0) + timedelta(hours=16)

    good = {"name": "x", "team": "vision", "gpus": 1, "from": "in 2h", "for": "1h"}

    def press(name):
        admin.get_by_role("button", name=name, exact=True).click()

    def fill(title, **fields):
        admin.get_by_text(title).click()
        form = admin.get_by_role("form", name=title)
        for label, value in (fields | {"From": f"{opens:%Y-%m-%dT%H:%M}"}).items():
            form.get_by_label(label, exact=True).fill(value)
        return form

    with subtests.test("a refusal has the numbers, and loses nothing that was typed"):
        form = fill("Reserve GPUs for a team", Name="ml-101", GPUs="5", For="3h")
        form.get_by_label("Team").select_option("vision")
        form.get_by_label("Model").select_option("Tesla T4")
        form.get_by_label("Repeat every week").check()
        press("Reserve")
        expect(answer).to_contain_text(re.compile("It asks for 5 Tesla-T4 GPUs, but .* 4"))

    with subtests.test("Check names the work in the way, and only Reserve reserves"):
        form.get_by_label("GPUs", exact=True).fill("3")
        press("Check")
        expect(answer).to_contain_text("endless (4 GPUs, no time limit)")
        assert not cluster.list("Reservation")
        press("Reserve")
        expect(admin.locator("#reservation-ml-101")).to_contain_text("endless", timeout=SOON)
        (made,) = hub.api("GET", "/gpus/reservations").json()
        assert (made["starts_at"], made["weekly"]) == (opens.timestamp(), True)

    with subtests.test("maintenance, of which a user sees the figures and no names"):
        fill("Plan maintenance of a node", Name="new-fans").get_by_label("Node").select_option(
            "big"
        )
        press("Plan maintenance")
        expect(admin.locator("#timeline .maintenance")).to_contain_text("2 on big", timeout=SOON)
        expect(ada.locator("#timeline")).to_contain_text(
            "2 GPUs away for maintenance", timeout=SOON
        )
        expect(ada.locator("#timeline")).to_contain_text("3 GPUs reserved from")
        shown = ada.locator("#gpus").inner_html()
        assert not re.findall(r"ml-101|new-fans|vision|\bbig\b|endless|<form", shown)

    with subtests.test("the controls"):
        press(f"Move to front: {cluster.namespace}/paper")
        expect(admin.locator("#line tbody tr").first).to_contain_text("paper", timeout=SOON)
        press(f"Hold: {cluster.namespace}/paper")
        expect(admin.locator("#line .badge", has_text="on hold")).to_be_visible(timeout=SOON)
        expect(admin.get_by_role("button", name="Resume")).to_be_focused()
        press(f"Resume: {cluster.namespace}/paper")
        expect(admin.locator("#line .badge", has_text="on hold")).to_be_hidden(timeout=SOON)
        admin.get_by_label("Time to add or take away").fill("30m")
        press(f"Extend: {cluster.namespace}/timed")
        expect(answer).to_contain_text(re.compile("Extended .* by 30 minutes"))
        press(f"Shorten: {cluster.namespace}/timed")
        expect(answer).to_contain_text(re.compile("Shortened .* by 30 minutes"))

    with subtests.test("the routes refuse a user, and a bad request"):
        token = hub.api("POST", "/users/ada/tokens").json()["token"]
        hers = {"Authorization": f"token {token}"}
        for method, path in (("GET", ""), ("POST", ""), ("DELETE", "/ml-101")):
            assert hub.api(method, f"/gpus/reservations{path}", headers=hers).status_code == 403
        for bad in ({"name": 1}, {"name": "A b"}, {"gpus": "many"}, {"for": "100%s"}, {"typo": 1}):
            assert hub.api("POST", "/gpus/reservations", json=good | bad).status_code == 400
        assert hub.api("DELETE", "/gpus/reservations/nothing").status_code == 404

    with subtests.test("a script reserves, and need not mind the case of a model's name"):
        assert (
            hub.api("POST", "/gpus/reservations", json=good | {"model": "a100"}).status_code == 201
        )
        row = admin.locator("#timeline .model", has=admin.get_by_role("heading", name="A100"))
        expect(row.locator(".reserved")).to_contain_text("1 for vision", timeout=SOON)
        assert hub.api("DELETE", "/gpus/reservations/x").ok

    press("Cancel ml-101")
    expect(admin.locator("#timeline .reserved")).to_have_count(0, timeout=SOON)
    assert [one["metadata"]["name"] for one in cluster.list("Reservation")] == ["new-fans"]
