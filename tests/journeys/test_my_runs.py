"""A user finds out what became of their runs, and how long requests like theirs have waited."""

import json
import time
from pathlib import Path

from click.testing import CliRunner
from playwright.sync_api import expect

from gpu_spawner.cli import main
from gpu_spawner.history import store
from tests.support.browser import log_in
from tests.support.dispatcher import leave_time, reaches
from tests.support.history import HOUR, MARCH, past_run
from tests.support.jobs import JOBS_ON, Jobs
from tests.support.manifests import model, settings, wrapper
from tests.support.waiting import eventually

MARKUP = "<img src=x onerror=alert(1)>"
IN_MARCH = "since=2026-03-01&until=2026-03-10"
PAST_WAITS = "requests like yours had to wait. A typical wait was 20 minutes."


def past():
    server = {"kind": "notebook", "name": "hub/jupyter-ada"}
    stop = {"made_way_for": "notebook", "made_way_for_name": "zoe", "warned": MARCH + 22.75 * HOUR}
    yesterday = (time.time() - MARCH) / HOUR - 24
    return [
        past_run(20, 3, ending="reclaimed", **server, **stop),
        past_run(30, 0, ending="refused", started=None, model="", models=MARKUP, **server),
        *(past_run(n / 100, kind="job", name=f"hub/job-ada-{n}-1-0a1b2c3d") for n in range(600)),
        past_run(user="zoe"),
        *(past_run(yesterday, wait=1200, user="zoe", team="zoe") for _ in range(5)),
    ]


def test_users_are_answered_from_the_history(
    cluster, kubelet, start_either_hub, browser, tmp_path, subtests
):
    store.open(path := str(tmp_path / "history.sqlite"), create=True).write(past())
    cluster.add_node("gpu", gpus=1, labels=model("T4"))
    cluster.add_node("other", gpus=1, labels=model("L4"))
    cluster.create(settings(teamTimeLimits="default: 8h"))
    hub = start_either_hub(
        f"{JOBS_ON}\nc.GPUSpawner.history_db_url = {path!r}\n"
        "c.GPUSpawner.history_retention_days = 0"
    )
    hub.start("ada", {"gpu": 1})
    hub.wait_until_ready("ada")
    leave_time(cluster, "jupyter-ada", 0)
    eventually(lambda: hub.server("ada") is None)
    scopes = {"scopes": ["access:servers!server=ada/"]}
    ada = hub.api("POST", "/users/ada/tokens", json=scopes).json()["token"]

    def get(query, token=hub.process.token):
        return hub.api("GET", f"/gpus/runs?{query}", headers={"Authorization": f"token {token}"})

    eventually(lambda: "time-limit" in get("since=1h", ada).text)
    page = browser.new_page(timezone_id="Asia/Tokyo", locale="en-GB")
    log_in(page, hub, "ada")
    entries = page.locator("#runs li")

    with subtests.test("the message about a stopped server leads to the answer"):
        page.get_by_role("link", name="See when and why").click()
        expect(entries).to_have_count(3)
        expect(entries.first).to_contain_text("It was stopped because it reached its time limit")
        expect(entries.nth(1)).to_contain_text(MARKUP)
        expect(entries.last).to_contain_text("make way for a server of another team")
        expect(entries.last.locator("time").last).to_contain_text("7:45")
        assert "zoe" not in page.content()

    with subtests.test("a long list comes in pages"):
        page.get_by_role("link", name="Jobs").click()
        page.get_by_role("link", name="Earlier runs").click()
        expect(entries.first).to_contain_text("Job 549")

    with subtests.test("only an admin's page has another user's runs"):
        assert hub.page_as("ada", "/hub/gpus/runs?user=zoe").status_code == 403
        assert "of team zoe" in hub.page_as("admin", "/hub/gpus/runs?user=ada&kind=notebook").text

    with subtests.test("the route has the rows of usage --runs that the caller may see"):
        period = ["--since", "2026-03-01", "--until", "2026-03-10"]
        listed = CliRunner().invoke(main, ["usage", "--db", path, "--runs", "-o", "json", *period])
        rows = json.loads(listed.stdout)
        assert get(IN_MARCH).json() == rows
        own = [row | {"made_way_for_name": ""} for row in rows if row["user"] == "ada"]
        assert get(IN_MARCH, ada).json() == get(f"user=ada&{IN_MARCH}", ada).json() == own
        assert len(get(f"user=zoe&{IN_MARCH}").json()) == 1
        assert get("user=nobody").json() == []
        assert [get("user=zoe", ada).status_code, get("", "").status_code] == [403, 403]
        text = get(f"format=text&time_zone=Asia/Tokyo&{IN_MARCH}", ada).text
        assert "A warning was given at Mon 2 Mar 2026 07:45 JST." in text
        assert ("It was refused" in text, "zoe" in text) == (True, False)
        for query in ("usr=ada", "since=soon", "format=xml", "time_zone=Mars&format=text"):
            answer = get(query, ada)
            assert answer.status_code == 400
            assert query.partition("=")[0] in answer.json()["message"]

    with subtests.test("with no estimate, a user is told how long others have waited"):
        cluster.create_all(*(wrapper(name, team="endless") for name in "ab"))
        for name in "ab":
            reaches(cluster, name, running=1)
        page.goto(f"{hub.url}/hub/spawn")
        expect(page.get_by_role("link", name="See when and why")).to_be_visible()
        expect(page.locator("#gpu-verdict")).to_contain_text(PAST_WAITS)
        page.get_by_role("button", name="Start", exact=True).click()
        expect(page.locator("#progress-message")).to_contain_text(PAST_WAITS)
        assert PAST_WAITS in hub.api("GET", "/gpu/server/ada/").json()["message"]
        jobs = Jobs(hub, "ada", kubelet.directory / cluster.namespace)
        jobs.reaches(jobs.run(["true"], gpu=1), "waiting", saying=PAST_WAITS)
        named = jobs.run(["true"], gpu=1, gpu_model="L4")
        assert "like yours" not in jobs.reaches(named, "waiting", saying="in line")["message"]

    with subtests.test("a history that is lost, or cannot be read, is said to be"):
        Path(path).unlink()
        eventually(lambda: "list is incomplete" in hub.page_as("ada", "/hub/gpus/runs").text)
        assert "are missing" in eventually(lambda: get("", ada)).headers["GPU-Usage-Incomplete"]
        Path(path).write_text("not a database" * 100)
        down = hub.page_as("ada", "/hub/gpus/runs").text
        assert ("cannot be read right now" in down, path in down) == (True, False)
        assert get("", ada).status_code == 503
