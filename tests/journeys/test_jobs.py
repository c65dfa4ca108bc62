"""Background jobs, through the hub's routes. The demo's kubelet really runs them."""

import json

import nbformat
import pytest

from tests.support.dispatcher import leave_time
from tests.support.history import runs_in
from tests.support.jobs import JOBS_ON, Jobs, until_file
from tests.support.mail import mail_server
from tests.support.manifests import GPU, settings
from tests.support.waiting import eventually

JOB = "gpu-spawner/job"
SITE = """
c.GPUSpawner.gpu_choice = True
c.GPUSpawner.gpu_setting = 2
c.KubeSpawner.profile_list = [
    {"display_name": "Plain", "default": True},
    {"display_name": "Vision", "kubespawner_override": {"image": "example/vision"}},
]
c.KubeSpawner.extra_containers = [{"name": "a-sidecar", "image": "example/sidecar"}]

def before_start(spawner):
    from tornado.web import HTTPError
    if spawner.user.name == "barred":
        raise HTTPError(403, "Your course has ended.")
    if spawner.user.name == "unknown":
        raise ValueError("no such account")
    spawner.environment["PASSWORD"] = f"secret of {spawner.user.name}"
    spawner.max_gpus_per_user = 1 if spawner.user.name == "capped" else 0

c.Spawner.pre_spawn_hook = before_start
c.JupyterHub.load_roles = [{"name": "assistant", "scopes": ["servers"], "users": ["ta"]}]
"""


@pytest.fixture
def jobs_of(cluster, kubelet):
    return lambda hub, user: Jobs(hub, user, kubelet.directory / cluster.namespace)


def pod_of(cluster, id_):
    [pod] = eventually(lambda: cluster.list("Pod", labels={JOB: str(id_)}))
    return pod


def nothing_is_left(cluster):
    return not any(cluster.list(kind) for kind in ("AppWrapper", "Pod", "Secret"))


def test_a_users_jobs(cluster, start_either_hub, jobs_of, subtests):
    cluster.add_node("gpu", gpus=2)
    cluster.create(settings(timeLimit="8h", poolsComplete="true"))
    with mail_server() as mailbox:
        notify = f'c.GPUSpawner.notify_urls = "{mailbox.url}&to={{username}}@example.org"'
        hub = start_either_hub(JOBS_ON + SITE + notify)
        ada = jobs_of(hub, "ada")

        with subtests.test("a job is a copy of the server, and its command stays data"):
            hub.start("ada", {"profile": "vision", "gpu": 0})
            hub.wait_until_ready("ada")
            (ada.home / "a b").mkdir()
            word = "$(PASSWORD) $$ `id` é"
            script = f'pwd; echo "$1"; env; {until_file("go")[2]} exit 3'
            [made] = ada.submit(["sh", "-c", script, "-", word], cwd="a b", duration="6h")
            assert (made["id"], made["gpus"], made["log"]) == (1, 1, "gpu-jobs/1-sh.log")
            ada.reaches(1, "running", "with 1 GPU")
            pod = pod_of(cluster, 1)
            main = pod["spec"]["containers"][0]
            assert (main["image"], main["resources"]["limits"][GPU]) == ("example/vision", "1")
            assert "hub.jupyter.org/servername" not in pod["metadata"]["labels"]
            assert "secret of" not in json.dumps(cluster.list("AppWrapper"))
            assert "`id`" not in json.dumps(cluster.list("AppWrapper"))

        with subtests.test("it outlives its server, and says how it ended"):
            hub.stop("ada")
            (ada.home / "go").touch()
            assert ada.reaches(1, "failed", "exit code 3")["exit_code"] == 3
            lines = ada.log(1).splitlines()
            assert lines[1:3] == [str(ada.home / "a b"), word]
            assert {"PASSWORD=secret of ada", "GPU_JOB_TIME_LIMIT=21600"} <= {*lines}
            assert {"GPU_JOB_ID=1", "GPU_JOB_ATTEMPT=1"} <= {*lines}
            assert not any("API_TOKEN" in line for line in lines)
            eventually(lambda: nothing_is_left(cluster))
            assert (
                "Job 1, sh: It failed with exit code 3."
                in eventually(lambda: mailbox.received)[0].text
            )
            history = hub.process.directory / "gpu-history.sqlite"
            [run] = eventually(lambda: [run for run in runs_in(history) if run.ending])
            assert (run.kind, run.user, run.ending, run.gpus) == ("job", "ada", "failed", 1)
            assert run.started

    with subtests.test("bad requests queue nothing"):
        assert 'Did you mean "requeue"?' in ada.refusal(requeu=True)
        assert "allows 0 to 2" in ada.refusal(gpu=3)
        assert "your job may run for at most 8 hours" in ada.refusal(duration="9h")
        assert "may have 2000 that wait or run" in ada.refusal(array="0-2000")
        assert "job 1 did not succeed" in ada.refusal(after=[1])
        assert jobs_of(hub, "barred").refusal() == "Your course has ended."
        failed = jobs_of(hub, "unknown").send("POST", json={"command": ["true"]})
        assert "nothing was queued: no such account" in failed.json()["message"]
        assert len(ada.all()) == 1
        assert nothing_is_left(cluster)

    with subtests.test("an array joins the line a few at a time, and others are not buried"):
        made = ada.submit(until_file("sweep"), array="1-1000", gpu=2)
        assert [job["index"] for job in made] == list(range(1, 1001))
        ada.reaches(2, "running")
        ada.reaches(5, "waiting", "all that you could use are busy", position=3)
        ada.reaches(6, "waiting", "behind your earlier jobs")
        assert len(cluster.list("AppWrapper")) == 4
        bo = jobs_of(hub, "bo")
        [behind] = bo.submit(["sh", "-c", "echo done $GPU_JOB_INDEX"], array="7")
        assert (behind["id"], behind["position"]) == (1, 4)
        follower = bo.run(["true"], after=[1], gpu=0)
        bo.reaches(follower, "waiting", "for job 1 to succeed")

    with subtests.test("a user sees and cancels only their own"):
        for method, path in (("GET", ""), ("GET", "/2"), ("DELETE", "/2"), ("POST", "")):
            assert bo.send(method, path, of="ada", json={"command": ["true"]}).status_code == 403
        assistant = jobs_of(hub, "ta")
        assistant.token = hub.api("POST", "/users/ta/tokens").json()["token"]
        assert assistant.send("GET", "/2", of="ada").ok
        assert assistant.send("POST", of="ada", json={"command": ["true"]}).status_code == 403
        assert len(ada.send("DELETE", params={"all": "true"}).json()) == 1000
        ada.reaches(2, "cancelled", "You cancelled it")
        bo.reaches(follower, "succeeded", exit_code=0)
        assert "done 7" in bo.log(1)

    with subtests.test("the cap is over servers and jobs together, and jobs beyond it wait"):
        capped = jobs_of(hub, "capped")
        assert "each user may have 1 in all" in capped.refusal(gpu=2)
        hub.start("capped", {"gpu": 1})
        hub.wait_until_ready("capped")
        [held] = capped.submit(until_file("never"))
        assert "servers and jobs may have 1 GPU in all" in held["message"]
        hub.stop("capped")
        capped.reaches(1, "running")
        assert "Your jobs have 1." in hub.refusal("capped", {"gpu": 1})

    with subtests.test("deleting a user ends their jobs"):
        assert hub.api("DELETE", "/users/capped").ok
        eventually(lambda: nothing_is_left(cluster))
        assert jobs_of(hub, "capped").all() == []

    with subtests.test("a job with requeue gets SIGTERM before its end, and runs again"):
        trap = "trap 'sleep 0.3; echo saved; exit 0' TERM; echo ready; while :; do sleep 0.1; done"
        again = bo.run(["sh", "-c", f"[ $GPU_JOB_ATTEMPT = 2 ] || ({trap}); :"], requeue=True)
        eventually(lambda: "\nready" in bo.log(again))
        bo.reaches(again, "running")
        leave_time(cluster, pod_of(cluster, again)["metadata"]["name"], 200)
        bo.reaches(again, "succeeded", attempt=2)
        assert bo.log(again).index("\nsaved") < bo.log(again).index("attempt 2")

    with subtests.test("it outlives a hub and a dispatcher that are killed, and runs once"):
        (bo.home / "runs").touch()
        count = 'echo $GPU_JOB_ID >> "$HOME/runs"'
        ids = [job["id"] for job in bo.submit(until_file("go", count), array="1-6")]
        bo.reaches(ids[1], "running")
        hub.process.kill()
        (bo.home / "go").touch()
        eventually(lambda: len((bo.home / "runs").read_text().split()) == 2)
        hub.process.start()
        for id_ in ids:
            bo.reaches(id_, "succeeded")
        assert sorted(map(int, (bo.home / "runs").read_text().split())) == ids
        eventually(lambda: nothing_is_left(cluster))


@pytest.mark.soak
def test_a_notebook_runs_into_a_copy(cluster, start_hub, jobs_of):
    cluster.add_node("gpu", gpus=1)
    ada = jobs_of(start_hub(JOBS_ON), "ada")
    cells = [
        nbformat.v4.new_code_cell("lr, tag = 0, ''", metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell("import os; print(lr * 2, tag, os.getcwd())"),
        nbformat.v4.new_code_cell("1 / 0"),
    ]
    kernel = {"name": "python3", "language": "python", "display_name": "Python"}
    (ada.home / "{work}").mkdir()
    notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
    nbformat.write(notebook, ada.home / "{work}/train.ipynb")

    id_ = ada.run(notebook="{work}/train.ipynb", parameters={"lr": 1e-5, "tag": '"; exit() #'})
    job = ada.reaches(id_, "failed", "exit code 1")

    printed = f'2e-05 "; exit() # {ada.home / "{work}"}\n'
    outputs = [
        one
        for cell in nbformat.read(ada.home / job["output"], 4).cells
        for one in cell.get("outputs", ())
    ]
    assert [one.get("text") or one.get("ename") for one in outputs] == [
        printed,
        "ZeroDivisionError",
    ]
    assert printed in ada.log(id_)
    ada.reaches(ada.run(notebook="gone.ipynb"), "failed", "There is no notebook")
