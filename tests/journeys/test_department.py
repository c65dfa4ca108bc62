"""A lesson in the demo's department: every student gets a kernel, and the labs are still served."""

import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
import requests

from gpu_spawner.demo import deployment
from gpu_spawner.demo.api import REQUEST_ERRORS
from gpu_spawner.demo.department import (
    A10,
    A100,
    CLASS,
    GUARANTEES,
    HARD_LIMITS,
    LABS,
    RUNNING_JOBS,
    WAITING_JOBS,
    Department,
    LabJob,
)
from gpu_spawner.demo.process import free_ports
from tests.support import fake_notebook
from tests.support.cluster import Cluster
from tests.support.dispatcher import reaches
from tests.support.hub import HubDriver, hub_config, with_dispatcher_args
from tests.support.lab import execute, start_kernel
from tests.support.manifests import GPU, pod
from tests.support.waiting import eventually

#: In seconds. Thirty Jupyter servers start on what may be two busy cores.
PATIENCE = 300
CONFIG = f"""
def only_students_need_jupyter(spawner):
    if not spawner.user.name.startswith("student"):
        spawner.cmd = {fake_notebook.COMMAND!r}

c.Spawner.pre_spawn_hook = only_students_need_jupyter
c.GPUSpawner.gpu_choice = True
"""


class PodWatch:
    """The most GPUs that each team's pods ever had, by the API server's own watch."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._peaks = Counter()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def peaks(self):
        """End the watch, once it has seen everything up to now."""
        self._cluster.create(pod("last"))
        self._thread.join(PATIENCE)
        assert "last" in self._peaks, "the watch ended early"
        return self._peaks

    def _follow(self):
        pods = {}
        with suppress(*REQUEST_ERRORS):
            # With no version, the watch fails if the API server's cache is slow to catch up.
            for event in self._cluster.plane.api.watch("/api/v1/pods", resourceVersion="0"):
                meta, [container] = (
                    event["object"]["metadata"],
                    event["object"]["spec"]["containers"],
                )
                gpus = int(container["resources"].get("limits", {}).get(GPU, 0))
                # The department's jobs and users are named after their teams.
                team = re.match(r"(?:jupyter-|job-)?([a-z]+)", meta["name"])[1]
                pods[meta["uid"]] = Counter({} if event["type"] == "DELETED" else {team: gpus})
                held = sum(pods.values(), Counter())
                self._peaks |= held + Counter(root=held.total())
                if meta["name"] == "last":
                    self._peaks["last"] = 1
                    return


@pytest.fixture
def department(class_size):
    # The test brings the window forward when it is ready.
    return Department(class_size, first_window_in=timedelta(days=1))


@pytest.fixture
def demo(department, tmp_path):
    args = (*deployment.DISPATCHER_ARGS, *department.dispatcher_args, "--reclaim-notice=1")
    config = tmp_path / "config.py"
    config.write_text(hub_config(with_dispatcher_args(*args) + CONFIG, lab=True))
    [port] = free_ports(1)
    # An idle server would be stopped if the machine were slow enough.
    with deployment.run(tmp_path, port, 3600, [config], department) as demo:
        yield demo
        print(demo.hub.log.read_text())


@pytest.fixture
def hub(demo):
    return HubDriver(demo.hub)


@pytest.fixture
def cluster(demo, tmp_path):
    """The demo's own, in place of the one that other tests share."""
    cluster = Cluster(demo.plane, tmp_path)
    cluster.namespace = deployment.NAMESPACE
    return cluster


def move_window(cluster, by):
    """Have this week's window open so long from now, and return that time."""
    opens = datetime.now(UTC).replace(microsecond=0) + by
    cluster.patch("Reservation", CLASS, {"spec": {"from": opens.isoformat()}})
    return opens


def press_start(hub, student, together):
    """Log in, and send the spawn page's form with 1 A10 once all the others are ready to."""
    with requests.Session() as session:
        session.trust_env = False
        session.get(f"{hub.url}/hub/login")
        form = {"username": student, "password": hub.password, "_xsrf": session.cookies["_xsrf"]}
        page = session.post(f"{hub.url}/hub/login", params={"next": "/hub/spawn"}, data=form)
        hidden = dict(re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', page.text))
        together.wait(PATIENCE)
        form = hidden | {"gpu": "1", "gpu_model": A10, "_xsrf": session.cookies["_xsrf"]}
        answer = session.post(f"{hub.url}/hub/spawn", data=form, allow_redirects=False)
        assert answer.is_redirect, answer.text


def running(cluster):
    """The names of the wrappers that run: jobs and servers alike."""
    return {
        wrapper["metadata"]["name"]
        for wrapper in cluster.list("AppWrapper")
        if wrapper.get("status", {}).get("state") == "Running"
    }


def states_of_jobs(hub, user):
    return Counter(job["state"] for job in hub.api("GET", f"/gpus/users/{user}/jobs").json())


@pytest.mark.parametrize("class_size", [3, pytest.param(30, marks=pytest.mark.soak)])
def test_every_student_gets_a_kernel_and_the_labs_are_still_served(department, hub, cluster):
    students, watch = department.students, PodWatch(cluster)

    # Before the lesson, the labs hold every A10, two of them borrow, and more work waits.
    eventually(lambda: states_of_jobs(hub, "vision2") == {"running": 1}, PATIENCE)
    assert states_of_jobs(hub, "speech1") == {"waiting": 20}
    batch = {name for name in running(cluster) if not name.startswith("job-")}
    assert batch == {job.name for job in RUNNING_JOBS}
    held = {lab: sum(job.gpus for job in RUNNING_JOBS if job.team == lab) for lab in LABS}
    assert [lab for lab in LABS if held[lab] > GUARANTEES[lab]] == ["vision", "robotics"]
    for job in WAITING_JOBS:
        reaches(cluster, job.name, timeout=PATIENCE, state="Pending")

    opens = move_window(cluster, timedelta(seconds=2))
    eventually(lambda: datetime.now(UTC) >= opens)
    together = threading.Barrier(len(students))
    with ThreadPoolExecutor(len(students)) as threads:
        list(threads.map(lambda student: press_start(hub, student, together), students))
    eventually(lambda: running(cluster) >= {f"jupyter-{name}" for name in students}, PATIENCE)

    # During it, a lab gets a machine from the pool, and a user in no lab reclaims a borrowed GPU.
    # A lab's new job that needs the students' GPUs has to wait, although the class borrows too.
    hub.start("vision1", {"gpu": 1, "gpu_model": "NVIDIA-L40S"})
    hub.start("visitor", {"gpu": 1, "gpu_model": A100})
    for user in ("vision1", "visitor"):
        hub.wait_until_ready(user, timeout=PATIENCE)
    cluster.create(LabJob("vision-late", "vision1", 4, A10).manifest())
    reaches(cluster, "vision-late", timeout=PATIENCE, state="Pending")

    kernels = {}
    for student in students:
        hub.wait_until_ready(student, timeout=PATIENCE)
        # One at a time: the demo's pods share this machine's ports, and kernels that start
        # together may pick the same ones.
        kernels[student] = start_kernel(hub, student)
        assert execute(hub, kernels[student], "answer = 6 * 7; answer") == "42"
    for student, kernel in kernels.items():
        code = "import os; os.environ['JUPYTERHUB_USER'], answer"
        assert execute(hub, kernel, code) == repr((student, 42))
    assert "vision-late" not in running(cluster)

    # After it, every job gets its turn, including those that were stopped for the class.
    with ThreadPoolExecutor(len(students)) as threads:
        list(threads.map(hub.stop, [*students, "vision1", "visitor"]))
    move_window(cluster, timedelta(hours=-3))
    unfinished = {job.name for job in (*RUNNING_JOBS, *WAITING_JOBS)} | {"vision-late"}
    while unfinished:
        for name in eventually(lambda: running(cluster) & unfinished, PATIENCE):
            reaches(cluster, name, timeout=PATIENCE, running=1)
            cluster.delete("AppWrapper", name)
            unfinished.remove(name)

    peaks = watch.peaks()
    assert peaks["student"] == len(students)
    assert peaks["speech"] == HARD_LIMITS["speech"]
    assert peaks["root"] <= HARD_LIMITS["root"]
    dispatcher_log = re.findall(r"^\[(\w) [^]]* dispatcher\] (.*)", hub.log(), re.MULTILINE)
    assert dispatcher_log
    assert [line for level, line in dispatcher_log if level in "EC"] == []


def announce_lesson(cluster):
    """Put the window as near as the demo does, and wait until the labs' jobs are in its way."""
    move_window(cluster, timedelta(minutes=9))
    eventually(lambda: cluster.get("Reservation", CLASS)["status"].get("inTheWay"))


@pytest.mark.soak
@pytest.mark.parametrize("class_size", [30])
def test_a_visitor_gets_a_free_gpu_of_another_model_before_the_lesson(hub, cluster):
    announce_lesson(cluster)

    hub.start("visitor", {"gpu": 1, "gpu_model": "Tesla-T4"})

    eventually(lambda: "jupyter-visitor" in running(cluster))


@pytest.mark.soak
@pytest.mark.parametrize("class_size", [30])
def test_a_pool_of_another_model_does_not_grow_for_the_lesson(cluster):
    announce_lesson(cluster)

    # The second job is judged only after the dispatcher has acted on all that it knew at the first.
    for name in ("vision-first", "vision-second"):
        cluster.create(LabJob(name, "vision1", 8, A10).manifest())
        reaches(cluster, name, state="Pending")

    assert cluster.get("MachineSet", "gpu-l40s")["spec"]["replicas"] == 0
