"""Budgets on the GPU page and its routes, for an admin and for a user."""

from playwright.sync_api import expect

from tests.cli.test_budget import has_used
from tests.support.browser import log_in
from tests.support.budgets import budget
from tests.support.hub import request
from tests.support.manifests import model, quota, settings
from tests.support.waiting import eventually

MARKUP = "<i>x<img src=x onerror=alert(1)>"


def test_an_admin_keeps_budgets_and_users_see_only_their_own(
    cluster, start_either_hub, page, subtests
):
    cluster.add_node("gpu", gpus=2, labels=model("Tesla-T4"))
    cluster.create_all(*quota(2, {"default": 1, "vision": 1}))
    cluster.create(budget("secret-grant", team="vision", hours=500))
    hub = start_either_hub()
    log_in(page, hub, "admin", to="/hub/gpus")
    page.on("dialog", lambda dialog: dialog.accept())

    with subtests.test("an admin makes one, sees who is near the end, and tops them up"):
        page.get_by_text("Give a team a budget").click()
        form = page.get_by_role("form", name="Give a team a budget")
        form.get_by_label("Name").fill("homework")
        form.get_by_label("GPU-hours").fill("20")
        form.get_by_label("Renews").select_option("week")
        form.get_by_label("Each user has these hours").check()
        form.get_by_role("button", name="Make budget").click()
        expect(page.locator("#answer")).to_contain_text("has 20 GPU-hours every week")
        has_used(cluster, "homework", ada=17.5, **{MARKUP: 3})
        expect(page.locator("#budget-homework")).to_contain_text("1 user past 80%")
        page.get_by_text("homework by user").click()
        expect(page.locator("#budgets")).to_contain_text(MARKUP)
        page.get_by_label("Hours to add to homework for ada").fill("10")
        page.get_by_role("button", name="Top up homework for ada").click()
        expect(page.locator("#budgets")).to_contain_text("12.5 of 30 hours left")

    with subtests.test("a user sees their own part, and can change nothing"):
        seen = hub.page_as("ada", "/hub/gpus").text
        token = hub.api("POST", "/users/ada/tokens").json()["token"]
        headers = {"Authorization": f"token {token}"}
        answer = request(hub, "/hub/api/gpus", headers=headers)
        assert "12.5 of 30 hours left" in seen
        assert [(one["name"], one["used"]) for one in answer.json()["budgets"]] == [
            ("homework", 17.5)
        ]
        assert not any(word in seen + answer.text for word in ("onerror", "secret-grant", "Top up"))
        for method, path in (
            ("GET", ""),
            ("POST", ""),
            ("PATCH", "/homework"),
            ("POST", "/homework/top-up"),
            ("DELETE", "/homework"),
        ):
            assert request(hub, f"/hub/api/gpus/budgets{path}", method, headers).status_code == 403

    with subtests.test("the routes tell a bad field from a name that is taken or unknown"):
        for method, path, body, status in (
            ("POST", "", [], 400),
            ("POST", "", {"name": "new", "team": "visoin", "hours": 1}, 400),
            ("POST", "", {"name": "new", "team": "vision", "huors": 1}, 400),
            ("POST", "", {"name": "homework", "team": "vision", "hours": 1}, 409),
            ("POST", "/homework/top-up", {"hours": "100%s"}, 400),
            ("POST", "/homework/top-up", {"hours": -1}, 400),
            ("POST", "/none/top-up", {"hours": 1}, 404),
            ("PATCH", "/none", {"team": "vision", "hours": 1}, 404),
            ("PATCH", "/secret-grant", {"hours": 450}, 200),
        ):
            assert hub.api(method, f"/gpus/budgets{path}", json=body).status_code == status, body
        assert [one["hours"] for one in hub.api("GET", "/gpus/budgets").json()] == [20, 450]

    with subtests.test("an admin cancels one"):
        page.get_by_role("button", name="Cancel budget homework").click()
        expect(page.locator("#budget-homework")).to_have_count(0)

    with subtests.test("another back end's page has none"):
        cluster.create(settings(backend="kueue"))
        eventually(lambda: 'id="budgets"' not in hub.page_as("admin", "/hub/gpus").text)
