"""Background jobs on the home page and the GPU page, and in the admin's commands."""

import csv
import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from gpu_spawner.cli import main
from tests.support.browser import log_in, record_notifications
from tests.support.jobs import JOBS_ON, Jobs, until_file
from tests.support.manifests import settings
from tests.support.volumes import HOMES, give_home
from tests.support.waiting import eventually

MARKUP = "<i>x<img src=x onerror=alert(1)>"


def visit(browser, hub, user, to="/hub/home"):
    page = browser.new_page()
    page.on("dialog", lambda dialog: dialog.accept())
    raised = record_notifications(page)
    log_in(page, hub, user, to)
    return page, raised


def now(page):
    """Have the page ask the hub at once, as it does when its tab is chosen."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    return page


def command(cluster, *args):
    env = {"KUBECONFIG": str(cluster.kubeconfig), "COLUMNS": "200"}
    with ThreadPoolExecutor() as thread:  # Playwright has this one's event loop
        result = thread.submit(CliRunner().invoke, main, args, env=env).result()
    assert result.exit_code == 0, result.output
    return result.stdout


def test_jobs_are_followed_and_cancelled_on_the_hubs_pages(
    cluster, kubelet, start_either_hub, browser, subtests
):
    cluster.add_node("gpu", gpus=1)
    cluster.create(settings(timeLimit="8h"))
    hub = start_either_hub(JOBS_ON)
    ada = Jobs(hub, "ada", kubelet.directory / cluster.namespace)
    ada.run(until_file("go", "exit 3"), name=MARKUP, gpu=1, duration="6h")
    ada.reaches(1, "running")
    ada.run(["true"], name="second", gpu=1)
    ada.reaches(2, "waiting", position=1)
    home, raised = visit(browser, hub, "ada")
    first, second, array = map(home.locator, ("#job-1", "#job-2", "#array-3"))

    with subtests.test("the home page has each job's state, place, time and log, as text"):
        for words in (MARKUP, "running with 1 GPU", "(in 6 hours)", "Log: ~/gpu-jobs/1-"):
            expect(first).to_contain_text(words)
        expect(second).to_contain_text("It is 1st in line. It starts by")
        assert not home.locator("#gpu-jobs img").count()

    with subtests.test("an admin sees jobs as jobs, and controls them"):
        hub.start("ada", {"gpu": 0})
        admin, _ = visit(browser, hub, "admin", "/hub/gpus")
        assert "ada (job 1)" in command(cluster, "status")
        seen = hub.api("GET", "/gpus").json()
        assert [one["job"] for one in (*seen["holders"], *seen["line"]) if one["gpus"]] == [1, 2]
        admin.get_by_role("button", name="Extend: ada, job 1").click()
        expect(admin.locator("#answer")).to_contain_text("Extended")
        admin.get_by_role("button", name="Hold: ada, job 2").click()
        ada.reaches(2, "waiting", "on hold")
        expect(now(home).locator("#job-1")).to_contain_text("(in 7 hours)")

    with subtests.test("the GPU page does not take a user's jobs for their server"):
        mine = hub.page_as("ada", "/hub/gpus").text
        assert "Your jobs have 1 GPU, and more are waiting." in mine
        assert "Your server" not in mine

    with subtests.test("an admin's Cancel ends the job, and leaves the server"):
        hub.wait_until_ready("ada")
        admin.get_by_role("button", name="Cancel: ada, job 2").click()
        ada.reaches(2, "cancelled", "by an admin")
        assert hub.server("ada")["ready"]

    with subtests.test("an array of 1,000 is one entry, and is cancelled as one"):
        ada.submit(["true"], name="sweep", gpu=1, array="1-1000")
        expect(now(home).locator("#array-3")).to_contain_text("1,000 waiting.")
        assert home.locator("#gpu-jobs li").count() < 20
        array.locator("summary").click()
        array.get_by_role("button", name="Cancel: Job 4,").click()
        expect(array).to_contain_text("999 waiting, 1 cancelled.")
        array.get_by_role("button", name="Cancel all").click()
        expect(array).to_contain_text("1,000 cancelled.")
        expect(array.locator("details")).to_have_attribute("open", "")

    with subtests.test("each ending is told once, unless it is the user's own doing"):
        ada.submit(["true"], name="pair", gpu=0, array="1-2")
        (ada.home / "go").touch()
        for id_, state in ((1, "failed"), (1003, "succeeded"), (1004, "succeeded")):
            ada.reaches(id_, state)
        expect(now(home).locator("#array-1003")).to_contain_text("2 succeeded.")
        home.reload()
        expect(first).to_contain_text("exit code 3")
        assert sorted(told for told in raised if told.startswith("Job")) == [
            f"Job 1, {MARKUP}: It failed with exit code 3.",
            "Job 2, second: It was cancelled by an admin.",
            "Jobs 1003 to 1004, pair: 2 succeeded.",
        ]

    with subtests.test("spare work is marked"):
        spare = ada.run(until_file("never"), gpu=1, spare=True)
        ada.reaches(spare, "running")
        expect(now(home).locator(f"#job-{spare} .badge")).to_have_text(["running", "spare"])
        expect(now(admin).locator("#holders")).to_contain_text(f"ada, job {spare} spare")
        assert f"ada (job {spare}, spare)" in command(cluster, "status")

    with subtests.test("a job is in the reports, and its run can be replayed"):
        database = str(hub.process.directory / "gpu-history.sqlite")
        source = ("--db", database)

        def recorded():
            listed = command(cluster, "usage", "--runs", *source, "-o", "csv")
            return "failed" in listed and listed

        [run, *_] = csv.DictReader(io.StringIO(listed := eventually(recorded)))
        assert (run["kind"], run["user"], run["gpus"]) == ("job", "ada", "1")
        [ours] = json.loads(command(cluster, "usage", "--by", "user", *source, "-o", "json"))
        assert ours["name"] == "ada"
        (runs := hub.process.directory / "runs.csv").write_text(listed)
        (nodes := runs.with_name("nodes.json")).write_text(json.dumps(cluster.get("Node", "gpu")))
        replayed = command(cluster, "replay", "--runs", str(runs), str(nodes), "-o", "json")
        assert json.loads(replayed)["runs"] == len(listed.splitlines()) - 1


@pytest.mark.soak
def test_with_jobs_off_the_home_page_asks_only_for_a_user_who_has_some(
    cluster, kubelet, start_hub, browser
):
    cluster.add_node("cpu")
    hub = start_hub(JOBS_ON)
    ada = Jobs(hub, "ada", kubelet.directory / cluster.namespace)
    ada.reaches(ada.run(until_file("never"), gpu=0), "running")
    hub.process.config = hub.process.config.replace(JOBS_ON, "")
    hub.restart()
    ada.reaches(1, "running")

    assert "job-panel" not in hub.page_as("bo", "/hub/home").text
    home, _ = visit(browser, hub, "ada")
    home.get_by_role("button", name="Cancel: Job 1").click()
    expect(home.locator("#job-1")).to_contain_text("You cancelled it.")


@pytest.mark.soak
def test_a_job_that_waits_for_the_server_offers_to_stop_it(cluster, kubelet, start_hub, browser):
    cluster.add_node("gpu", gpus=1)
    give_home(cluster, "ada", "ReadWriteOncePod")
    hub = start_hub(JOBS_ON + HOMES)
    ada = Jobs(hub, "ada", kubelet.directory / cluster.namespace)
    hub.start("ada", {"gpu": 0})
    hub.wait_until_ready("ada")
    ada.run(["true"], gpu=1)
    home, _ = visit(browser, hub, "ada")

    home.get_by_role("button", name="Stop my server and run it").click()

    expect(home.locator("#job-1")).to_contain_text("It succeeded.")
    expect(home.locator("#start")).to_contain_text("Start My Server")
    expect(home.locator("#gpu-jobs [role=status]")).to_be_empty()
