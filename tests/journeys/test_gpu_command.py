"""A student uses the `gpu` command in a named server, with that server's own token."""

import json
import re

from tests.support.jobs import JOBS_ON
from tests.support.terminal import Terminal, finish
from tests.support.waiting import eventually

TRAIN = """
import json, os, pathlib, sys, time
print(json.dumps(dict(os.environ)))
while not pathlib.Path("stop").exists():
    time.sleep(0.1)
print("the last epoch")
sys.exit(3)
"""
PROFILES = """
c.KubeSpawner.profile_list = [
    {"display_name": "Small", "default": True},
    {"display_name": "Large", "kubespawner_override": {"environment": {"THREADS": "32"}}},
]
c.KubeSpawner.environment = {"THREADS": "2"}
"""


def test_a_night_of_jobs(cluster, start_either_hub, subtests):
    cluster.add_node("gpu", gpus=2)
    hub = start_either_hub(JOBS_ON + PROFILES)
    hub.start("ada@lab", {"gpu": 1, "duration": "1h"}, server="thesis")
    shell = Terminal.of(hub, "ada@lab", "thesis")
    (project := shell.home / "my project").mkdir()
    (project / "train.py").write_text(TRAIN)

    with subtests.test("a refusal names the flag, and nothing is queued"):
        assert "There is no script" in shell.run("gpu run -- python train.py", 1)
        assert "The option --time must be" in shell.run("gpu run --time soon true", 1)
        assert "The option --array must be" in shell.run("gpu run --array 3-1 true", 1)
        assert "3 GPUs" in shell.run("gpu run --gpus 3 true", 1)
        assert shell.run("gpu jobs") == "You have no jobs. Start one with gpu run.\n"

    with subtests.test("a job has the caller's folder and variables, but not the token"):
        said = shell.run(
            "cd my*; SEED=7 COPY=$JUPYTERHUB_API_TOKEN gpu run --time 1h -e LR=0.1 train.py"
        )
        assert re.match(r"Job 1, train: .*now.*\nLog: ~/gpu-jobs/1-train.log", said)
        log = shell.home / "gpu-jobs" / "1-train.log"
        eventually(lambda: log.exists() and "}\n" in log.read_text())
        env = json.loads(shell.run("gpu logs -n 1"))
        assert (env["PWD"], env["SEED"], env["LR"]) == (str(project), "7", "0.1")
        assert shell.env["JUPYTERHUB_API_TOKEN"] not in log.read_text()

    with subtests.test("an array that must wait says so, and takes few rows"):
        said = shell.run("gpu run --array 1-1000 --name sweep true")
        assert re.match(r"Submitted jobs 2-1001.\nJob 2, sweep\[1\]: .* 1st in line", said)
        eventually(lambda: shell.json("jobs 4")[0]["position"])
        assert len(shell.run("gpu jobs").splitlines()) == 6
        assert "Your jobs hold 1 GPU: 1 running, 1000 waiting." in shell.run("gpu status")
        assert "There is no log of job 9. Job 9, sweep[8]: Waiting" in shell.run("gpu logs 9", 1)
        assert shell.run("gpu cancel 3-1001") == "Cancelled jobs 3-1001.\n"

    with subtests.test("logs and wait outlast the hub"):
        following, waiting = shell.start("gpu logs -f 1"), shell.start("gpu wait 1")
        assert "It is running" in following.stderr.readline()
        assert "It is running" in waiting.stderr.readline()
        hub.process.kill()
        assert "The hub is not answering" in waiting.stderr.readline()
        assert "attempt 1: python train.py" in shell.run("gpu logs 1")
        assert "Nothing was queued" in shell.run("gpu run true", 1)
        late = shell.start("gpu logs -f 1")
        assert "attempt 1" in late.stdout.readline()
        (project / "stop").touch()
        hub.process.start()
        assert "It failed with exit code 3" in finish(waiting, 3)
        assert re.search(r"(?s)attempt 1.*the last epoch.*exit code 3", finish(following))
        assert "exit code 3" in finish(late)
        assert [job["state"] for job in shell.json("wait 2")] == ["succeeded"]

    with subtests.test("ids that have ended, or that name no job"):
        assert shell.run("gpu cancel 1-2") == "Jobs 1-2 had ended already.\n"
        assert shell.run("gpu cancel 5000", 1) == "gpu: You have no job 5000.\n"
        assert shell.run("gpu wait 5000", 125) == "gpu: You have no job 5000.\n"
        (shell.home / "gpu-jobs" / "5000-forgotten.log").write_text("last year\n")
        assert shell.json("logs 5000")[0]["text"] == "last year\n"

    with subtests.test("another profile keeps its own variables, and a job has no hub to call"):
        shell.run("mkdir venv; cp .local/bin/gpu venv")
        # This shell stands for the server, whose variables are the ones that it started with.
        changes = "GPU_SPAWNER_SERVER_PID=$$ SEED=7 PATH=~/venv:$PATH"
        job = "sh -c 'echo threads $THREADS $SEED; gpu release; gpu jobs'"
        assert shell.run(f"{changes} gpu run -o id --profile large {job}; exit") == "1002\n"
        said = shell.run("gpu logs -f")
        assert "threads 32 7\nThis is a job, whose GPUs are given back when it exits." in said
        assert "This is job 1002, and a job cannot call the hub." in said

    with subtests.test("the server is extended, and gives its GPU back while a job goes on"):
        before = shell.json("status")["server"]
        assert before["gpus"]["count"] == 1
        shell.run("gpu extend")
        eventually(lambda: shell.json("status")["server"]["ends_at"] > before["ends_at"])
        shell.run("gpu run sleep 3600")
        assert "restarting without its GPUs" in shell.run("gpu release")
        shell = Terminal.of(hub, "ada@lab", "thesis")
        assert shell.json("release")["restarts"] is False
        assert "It has no GPU" in shell.run("gpu status")
        assert [job["id"] for job in shell.json("cancel --all")] == [1003]
        assert "You cancelled it" in shell.run("gpu wait 1003", 1)
