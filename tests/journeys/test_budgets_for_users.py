"""A student's week under a budget: the pages, the command, jobs, and the warnings."""

import time

import pytest
from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.budgets import budget
from tests.support.dispatcher import leave_time
from tests.support.hub import Tab
from tests.support.jobs import JOBS_ON, Jobs
from tests.support.lab import LabTab, needs_extension, shows, write
from tests.support.mail import mail_server
from tests.support.manifests import settings
from tests.support.terminal import Terminal
from tests.support.waiting import eventually

HOUR = 3600
ADA = "ada@example.org"
LOW = "Your GPU-hours are running out"
CONFIG = """
    c.GPUSpawner.gpu_choice = True
    c.GPUSpawner.teams = lambda spawner: ["class", "lab"]
"""
SLEEP = ["sleep", "3600"]


def create_budget(cluster, name, used, **spec):
    """`used` has the hours that each user has used so far, where "" is the whole team."""
    cluster.create(budget(name, **spec))
    now = time.time()
    accounts = [{"user": user, "gpuSeconds": n * HOUR, "at": now} for user, n in used.items()]
    scope = {key: spec[key] for key in ("team", "eachUser", "every") if key in spec}
    status = scope | {"at": now, "accounts": accounts}
    cluster.patch("Budget", name, {"status": status}, None, "status")


def create_weekly(cluster, **used):
    create_budget(cluster, "weekly", used, team="class", hours=20, every="week", eachUser=True)


def set_hours(cluster, name, hours):
    cluster.patch("Budget", name, {"spec": {"hours": hours}})


@pytest.fixture
def mailbox():
    with mail_server() as mailbox:
        yield mailbox


def test_a_server_gets_what_is_left_and_a_job_waits_for_more(
    cluster, kubelet, start_either_hub, mailbox, subtests
):
    cluster.add_node("gpu", gpus=2)
    cluster.create(settings(timeLimit="8h", poolsComplete="true"))
    create_weekly(cluster, ada=17.5, bo=20)
    create_budget(cluster, "grant", {"": 7}, team="lab", hours=500)
    hub = start_either_hub(f"""{CONFIG}
    {JOBS_ON}
    c.GPUSpawner.max_gpus_per_user = 1
    c.GPUSpawner.heavy_cpu, c.Spawner.cpu_guarantee = 0.01, 0.1
    c.GPUSpawner.notify_urls = "{mailbox.url}&to={{username}}@example.org"
    """)

    with subtests.test("a start is refused at once, and offered what would do"):
        assert "Choose 2 hours 30 minutes" in hub.refusal("ada", {"gpu": 1, "duration": "4h"})
        assert "renews on Monday" in hub.refusal("bo", {"gpu": 1})

    with subtests.test("with no duration, a server is given what is left, and is told why"):
        hub.start("ada", {"gpu": 1})
        shell = Terminal.of(hub, "ada")
        server = shell.json("status")["server"]
        assert server["ends_at"] == pytest.approx(time.time() + 2.5 * HOUR, abs=600)
        assert [(one["name"], one["hours"]) for one in server["budgets"]] == [("weekly", 20)]
        said = shell.run("gpu status")
        assert 'time limit is what the budget "weekly" had left' in said
        assert "of 20 hours left, renews Monday. Your running work has set aside all" in said
        assert 'Your own budget "weekly" renews on Monday' in shell.run("gpu extend", 1)

    with subtests.test("a job waits, and holds up neither a spare job nor its user's cap"):
        bo = Jobs(hub, "bo", kubelet.directory / cluster.namespace)
        [waiting] = bo.submit(SLEEP, requeue=True)
        assert "Waiting for GPU-hours" in waiting["message"]
        bo.reaches(bo.run(["true"], spare=True), "succeeded")

    with subtests.test("a server with no GPU starts, even one that is heavy enough to queue"):
        hub.start("bo", {"gpu": 0})
        hub.wait_until_ready("bo")
        assert cluster.get("AppWrapper", "jupyter-bo")

    with subtests.test("the job runs after a top-up"):
        set_hours(cluster, "weekly", 21)
        bo.reaches(waiting["id"], "running", 'what the budget "weekly" had left')

    with subtests.test("a job that is in line when its budget runs out leaves the queue"):
        cy = Jobs(hub, "cy", kubelet.directory / cluster.namespace)
        cy.reaches(cy.run(SLEEP, team="lab"), "waiting", "1st in line")
        set_hours(cluster, "grant", 8)
        eventually(lambda: LOW in mailbox.subjects("cy@example.org"))
        set_hours(cluster, "grant", 7)
        cy.reaches(1, "waiting", "Waiting for GPU-hours")
        assert len(cluster.list("AppWrapper", labels={"gpu-spawner/job": "1"})) == 1

    with subtests.test("a job that its budget ends says so, and with requeue waits again"):
        set_hours(cluster, "weekly", 20)
        [run] = cluster.list("AppWrapper", labels={"gpu-spawner/job": str(waiting["id"])})
        leave_time(cluster, run["metadata"]["name"], 60)
        bo.reaches(waiting["id"], "waiting", "had for it. It will run again. Waiting for GPU-hours")

    with subtests.test("each user is told once"):
        eventually(lambda: LOW in mailbox.subjects(ADA))
        assert mailbox.subjects("bo@example.org").count(LOW) == 1


@needs_extension
@pytest.mark.soak
def test_budgets_on_the_pages_and_in_jupyterlab(cluster, start_hub, mailbox, page, subtests):
    cluster.add_node("gpu", gpus=1)
    cluster.create(settings(timeLimit="24h", poolsComplete="true"))
    create_weekly(cluster, ada=7.5, bo=20)
    create_budget(cluster, "grant", {}, team="lab", hours=500)
    hub = start_hub(
        f"""{CONFIG}
    {JOBS_ON}
    c.GPUSpawner.notify_urls = "{mailbox.url}&to={{username}}@example.org"
    """,
        lab=True,
    )
    lab, balance = LabTab(page), page.locator("#gpu-budgets")

    with subtests.test("the home page has the balance before any start"):
        log_in(page, hub, "ada")
        shows(balance, 'your own budget "weekly": 12.5 of 20 hours left, renews Monday.')

    with subtests.test("the spawn page follows the team, and offers the time that is left"):
        page.goto(f"{hub.url}/hub/spawn")
        page.get_by_label("GPUs").select_option("1")
        page.get_by_label("Team").select_option("lab")
        shows(balance, 'team lab\'s budget "grant": 500 of 500 hours left.')
        page.get_by_label("How long").select_option(str(12 * HOUR))
        page.get_by_label("Team").select_option("class")
        set_hours(cluster, "weekly", 10)
        shows(page.locator("#gpu-verdict"), "has 2 hours 30 minutes left for 1 GPU")
        page.get_by_role("button", name="Start now for 2 hours 30 minutes").click()
        page.wait_for_url("**/user/ada/**")

    with subtests.test("JupyterLab shows it, also in the dialog for a job, and warns at 80%"):
        shows(lab.status, "of 10 GPU-hours left")
        write(hub, "/user/ada/", "train.py")
        page.goto(f"{hub.url}/user/ada/lab/tree/train.py")
        lab.run_in_background(lab.editor)
        shows(lab.verdict, "Waiting for GPU-hours")
        shows(lab.dialog, "of 10 hours left, renews Monday")
        lab.answer("Cancel")
        lab.status.click()
        lab.button("Notify me in this browser").click()
        set_hours(cluster, "weekly", 9)
        shows(page.locator(".Toastify__toast", has_text="% used"), 'budget "weekly" is 8')
        shows(lab.card, "of 9 hours left, renews Monday")
        expect(lab.status).not_to_contain_text("2 h ")
        assert sum("% used" in one for one in lab.notifications()) == 1
        eventually(lambda: LOW in mailbox.subjects(ADA))

    with subtests.test("a server in line is told when its budget runs out, and leaves the line"):
        hub.start("cy", {"gpu": 1, "team": "lab"})
        assert any("1st in line" in event["message"] for event in hub.progress("cy"))
        set_hours(cluster, "grant", 0)
        assert any("in case hours come back" in event["message"] for event in hub.progress("cy"))
        eventually(lambda: mailbox.subjects("cy@example.org"))
        set_hours(cluster, "grant", 500)
        assert any("1st in line" in event["message"] for event in hub.progress("cy"))
        hub.start("di", {"gpu": 1, "team": "lab", "gpu_meanwhile": True})
        di = Tab(hub, "di")
        cluster.patch("ConfigMap", "gpu-spawner", {"data": {"machineTimeout": "1s"}})
        set_hours(cluster, "grant", 0)
        eventually(lambda: "left the line. No GPU-hours are left" in di.status()["message"])
        eventually(lambda: hub.server("cy") is None)

    with subtests.test("after a restart nobody is told again, and the stop names the budget"):
        hub.restart()
        set_hours(cluster, "weekly", 7.5)
        shows(lab.card, 'because the budget "weekly" is running out of GPU-hours')
        eventually(lambda: "Your server is about to be stopped" in mailbox.subjects(ADA))
        assert mailbox.subjects(ADA).count(LOW) == 1
        page.goto(f"{hub.url}/hub/home")
        shows(balance, "0 of 7.5 hours left")
        leave_time(cluster, "jupyter-ada", 0)
        shows(page.locator("#gpu-servers"), 'used up the GPU-hours that the budget "weekly"')

    with subtests.test("with nothing left, the page offers a server without a GPU"):
        page.goto(f"{hub.url}/hub/spawn")
        shows(page.locator("#gpu-verdict"), "No GPU-hours are left")
        expect(page.get_by_role("button", name="Start now without a GPU")).to_be_visible()
