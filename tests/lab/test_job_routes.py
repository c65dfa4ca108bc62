"""The hub's private routes behind "Run in the background" and the panel of jobs."""

import json

from tests.support.jobs import JOBS_ON, Jobs, until_file
from tests.support.manifests import model, settings

SITE = """
c.GPUSpawner.gpu_choice = True
c.GPUSpawner.gpu_idle_timeout = 3600
c.GPUSpawner.max_gpus_per_user = 2
images = {"choices": {"old": {"display_name": "Old"}, "new": {"display_name": "New"}}}
c.KubeSpawner.profile_list = [
    {"display_name": "Plain", "default": True},
    {"display_name": "Vision", "profile_options": {"image": images}},
]

def before_start(spawner):
    print("a spawn hook has run", flush=True)

c.Spawner.pre_spawn_hook = before_start
"""


def ask(jobs, route, of="", **query):
    headers = {"Authorization": f"token {jobs.token}"}
    path = f"/gpu/{route}/{of or jobs.user}/"
    return jobs.hub.api("GET", path, headers=headers, params={"query": json.dumps(query)})


def values(form):
    return {field["name"]: field["value"] for field in form["fields"]}


def test_the_form_and_the_list(cluster, kubelet, start_hub, subtests):
    cluster.add_node("small", gpus=1, labels=model("Tesla-T4"))
    cluster.add_node("large", gpus=2, labels=model("A100", 81920))
    cluster.create(settings(timeLimit="8h", poolsComplete="true"))
    hub = start_hub(JOBS_ON + SITE)
    ada, bo = (Jobs(hub, user, kubelet.directory / cluster.namespace) for user in ("ada", "bo"))

    with subtests.test("the form has the spawn page's choices, and runs no spawn hook"):
        form = ask(ada, "job-form").json()
        usual = {"profile": "plain", "gpu": 1, "gpu_model": [], "gpu_memory": "", "duration": ""}
        assert (values(form), form["outcome"]) == (usual, "starts-now")
        assert form["message"].endswith("It can run for 8 hours.")
        chosen = usual | {"profile": "vision", "gpu_model": ["Tesla-T4"], "duration": 3600}
        form = ask(ada, "job-form", options=chosen).json()
        assert values(form) == chosen | {"image": "old"}
        assert "a spawn hook has run" not in hub.process.log.read_text()

    with subtests.test("its values can be submitted, and it offers what would start sooner"):
        ada.reaches(ada.run(until_file("go"), **values(form)), "running")
        waits = ask(bo, "job-form", options=chosen).json()
        assert "Your job starts by" in waits["message"]
        assert [offer["options"] for offer in waits["offers"]] == [{"gpu": 1, "gpu_model": "A100"}]

    with subtests.test("it says that a job would wait for its user's cap"):
        assert (
            "may have 2 GPUs in all" in ask(ada, "job-form", options={"gpu": 2}).json()["message"]
        )

    with subtests.test("bad requests are refused"):
        assert ask(ada, "job-form", options={"gpu": 2, "gpu_model": "Tesla-T4"}).json()["refused"]
        assert "must be one of" in ask(ada, "job-form", options={"profile": "x"}).json()["message"]
        assert ask(ada, "job-panel", limit=0).status_code == 400
        assert [ask(bo, one, of="ada").status_code for one in ("job-form", "job-panel")] == [
            403
        ] * 2

    with subtests.test("an array of 1,000 is one short entry"):
        ada.submit(["true"], array="1-1000", after=[1])
        array, single = ask(ada, "job-panel", kept=[700]).json()["groups"]
        assert (array["id"], array["last_id"], array["counts"]) == (2, 1001, {"waiting": 1000})
        assert [job["id"] for job in array["jobs"]] == [2, 3, 4, 5, 6, 700]
        assert single["counts"] == {"running": 1}

    with subtests.test("each submission's ending is told, but not its user's own cancel"):
        assert ada.send("DELETE", "?ids=2-1001").ok
        (ada.home / "go").touch()
        ada.reaches(1, "succeeded")
        ada.submit(["sh", "-c", "exit $GPU_JOB_INDEX"], array="0-1", gpu=0, name="pair")
        ada.reaches(1002, "succeeded")
        ada.reaches(1003, "failed")
        assert [ending["message"] for ending in ask(ada, "job-panel").json()["endings"]] == [
            "Jobs 1002 to 1003, pair: 1 succeeded, 1 failed.",
            "Job 1, sh: It succeeded.",
        ]
