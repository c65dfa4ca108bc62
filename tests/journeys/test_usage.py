"""The Usage page and the REST routes, as an admin, a user and a service see them."""

import sqlite3
from contextlib import closing
from operator import itemgetter
from pathlib import Path

from playwright.sync_api import expect

from gpu_spawner.history import store
from tests.support.browser import log_in
from tests.support.history import HOUR, MARCH, past_run
from tests.support.manifests import model, quota
from tests.support.versions import newest_hub_first
from tests.support.waiting import PATIENCE, eventually

MARKUP = "<img src=x onerror=alert(1)>"
CLEARS_THE_SCREEN, SHOWN = "cy\x1bc", r"cy\u001bc"
CONFIG = """
c.GPUSpawner.history_db_url = {path!r}
c.GPUSpawner.history_retention_days = 0
c.GPUSpawner.gpu_prices = {{"T4": 0.5}}
c.JupyterHub.load_groups = {{"vision": {{"users": ["ada", "bo"]}}}}
c.JupyterHub.services.append({{"name": "narrow", "api_token": "n" * 32}})
c.JupyterHub.load_roles.append(
    {{"name": "narrow", "scopes": ["read:servers!user=ada"], "services": ["narrow"]}}
)
"""
IN_MARCH = "since=2026-03-01&until=2026-04-01"


@newest_hub_first
def test_users_see_their_own_use_and_admins_see_all(cluster, start_either_hub, browser, tmp_path):
    history = store.open(path := str(tmp_path / "history.sqlite"), create=True)
    history.note_capacity(MARCH, {"T4": 4})
    history.write(
        [
            past_run(24, 100, wait=60, gpus=2, busy_seconds=25 * HOUR),
            past_run(100, 300, wait=50 * HOUR, user="bo", model="A100"),
            past_run(800, 1, user=CLEARS_THE_SCREEN),
            past_run(400, 50, wait=200 * HOUR, gpus=4, user=MARKUP, team="speech"),
        ]
    )
    cluster.add_node("gpu", gpus=1, labels=model("T4"))
    cluster.create_all(*quota(4, {"vision": 2, "speech": 2}))
    hub = start_either_hub(CONFIG.format(path=path))
    # A history that cannot be written holds up no server, and is caught up.
    eventually(lambda: hub.api("GET", "/gpus/usage").ok)
    with closing(sqlite3.connect(path, isolation_level=None, timeout=PATIENCE)) as lock:
        lock.execute("BEGIN EXCLUSIVE")
        hub.start("bo", {"gpu": 1})
        hub.wait_until_ready("bo")
    hub.start("ada", {"gpu": 1})

    def get(route, token=hub.process.token):
        return hub.api("GET", route, headers={"Authorization": f"token {token}"})

    def token_of(user, **options):
        return hub.api("POST", f"/users/{user}/tokens", json=options).json()["token"]

    def hours(query, *token):
        return {row["name"]: row["gpu_hours"] for row in get(f"/gpus/usage?{query}", *token).json()}

    ada = token_of("ada", scopes=["access:servers!user=ada"])
    assert hours(IN_MARCH) == {"vision": 500, "speech": 200}
    assert hours(IN_MARCH, ada) == {"vision": 500}
    assert hours(f"by=user&{IN_MARCH}", ada) == {"ada": 200}
    assert hours(f"by=model&{IN_MARCH}", ada) == {"T4": 200}
    eventually(lambda: hours("by=user&since=10m").get("bo"))
    assert "vision,500.0,2," in get(f"/gpus/usage?format=csv&{IN_MARCH}").text
    assert SHOWN in get("/gpus/usage?format=csv&by=user&since=2026-04-01").text
    get("/gpus/usage", token_of(hub.api("POST", f"/users/{CLEARS_THE_SCREEN}").json()["name"]))
    eventually(lambda: SHOWN in hub.log())
    assert "\x1b" not in hub.log()
    assert '"100%s" is not a time' in get("/gpus/usage?since=100%25s").json()["message"]
    for query, said in {
        "by=name": '"name" is not team, user or model',
        "sinse=2026-03": 'no parameter "sinse". Did you mean "since"?',
        "to=2026-03": 'Did you mean "until"?',
        "by=team&by=user": "Write by=team,user.",
        "since=1d&since=2d": '"since" is repeated',
    }.items():
        refusal = get(f"/gpus/usage?{query}")
        assert (refusal.status_code, said in refusal.json()["message"]) == (400, True), query

    def lines(by, *token):
        keys = ("team", "user", "model", "gpu_hours", "total_gpu_hours", "total_unpriced_gpu_hours")
        return list(map(itemgetter(*keys), get(f"/gpus/usage?by={by}&{IN_MARCH}", *token).json()))

    assert lines("team,user,model") == [
        ("vision", "bo", "A100", 300, 700, 300),
        ("vision", "ada", "T4", 200, 700, 300),
        ("speech", MARKUP, "T4", 200, 700, 300),
    ]
    for by in ("team,model", "model,team", "user,model,team"):
        assert lines(by, ada) == [("vision", "ada", "T4", 200, 200, 0)]
    for token in ("", "n" * 32, token_of("ada", scopes=["read:users:name!user=ada"])):
        assert [get(route, token).status_code for route in ("/gpus", "/gpus/usage")] == [403, 403]

    seen = eventually(lambda: (found := get("/gpus", ada).json())["line"] and found)
    assert (seen["holders"], seen["nodes"], seen["line"][0]["user"]) == ([], [], "ada")
    assert {one["node"] for one in seen["quotas"]} == {"vision"}
    assert [one["user"] for one in get("/gpus").json()["holders"]] == ["bo"]

    user = browser.new_page()
    log_in(user, hub, "ada", to=f"/hub/gpus/usage?{IN_MARCH}")
    expect(user.locator("#by-team")).to_contain_text("vision 500.00")
    expect(user.locator("#totals")).to_contain_text("Busy 25%")
    assert not any(name in user.content() for name in (">bo<", "speech", "onerror"))
    with user.expect_download() as saved:
        user.get_by_role("link", name="You, as CSV").click()
    assert Path(saved.value.path()).read_text("utf-8-sig").splitlines()[1].startswith("ada,200.0,")

    admin = browser.new_page()
    log_in(admin, hub, "admin")
    admin.get_by_role("link", name="Usage").click()
    admin.fill("#since", "2026-03-01")
    admin.fill("#until", "2026-04-01")
    admin.get_by_role("button", name="Show").click()
    expect(admin.locator("#by-user")).to_contain_text(MARKUP)
    expect(admin.locator("#totals")).to_contain_text("Cost 200.00")
    expect(admin.locator("#demand title")).to_contain_text("Demand peaked at 5.0")
    admin.get_by_label("Group by").select_option("team,user,model")
    admin.get_by_role("button", name="Show").click()
    combined = admin.locator("#by-team-user-model")
    expect(combined).to_contain_text("vision bo A100 300.00 \N{EN DASH} No price 300.00")
    expect(combined.locator("tfoot")).to_contain_text("Total 700.00 50.00 200.00 300.00")
    with admin.expect_download() as saved:
        admin.get_by_role("link", name="By team, user, model, as CSV").click()
    assert "\nvision,bo,A100,300.0," in Path(saved.value.path()).read_text("utf-8-sig")
    admin.fill("#until", "2026-03-02")
    admin.fill("#since", "2026-03-03")
    admin.get_by_role("button", name="Show").click()
    expect(admin.get_by_role("alert")).to_contain_text("must be later than since")
    admin.fill("#since", "2025-01-01")
    admin.fill("#until", "2025-01-02")
    admin.get_by_role("button", name="Show").click()
    expect(admin.locator("#usage")).to_contain_text("No GPU was used")

    assert {row["incomplete"] for row in get("/gpus/usage").json()} == {False}
    Path(path).unlink()
    missing = "Runs from 2026-03-01T23:59:00Z to "
    answer = eventually(lambda: get(f"/gpus/usage?{IN_MARCH}", ada))
    assert (answer.json(), missing in answer.headers["GPU-Usage-Incomplete"]) == ([], True)
    eventually(lambda: missing in hub.log())
    user.reload()
    expect(user.get_by_role("alert")).to_contain_text(f"This report is incomplete. {missing}")
    expect(user.locator("#usage")).not_to_contain_text("used no GPU")
    [row] = eventually(lambda: (found := get("/gpus/usage?by=user")) and found.json())
    assert (row["name"], row["incomplete"]) == ("bo", True)
