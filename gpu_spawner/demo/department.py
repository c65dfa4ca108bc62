"""Three labs and a class that share the demo's cluster, with every feature turned on.

The labs' jobs start first and take all the A10s. The class then reserves most of those, so its
first window shows work being warned, stopped and queued again.
"""

import logging
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from pathlib import Path
from typing import ClassVar

import requests

from gpu_spawner.demo.api import Api
from gpu_spawner.demo.hub import Hub
from gpu_spawner.demo.stand_ins import nodes
from gpu_spawner.demo.stand_ins.nvml.sitecustomize import BUSY_FILE
from gpu_spawner.formats import budget, settings
from gpu_spawner.formats.kind import Json

log = logging.getLogger(__name__)

A10, A100 = "NVIDIA-A10", "NVIDIA-A100-SXM4-80GB"
CLASS = "ml-101"
LABS = ("vision", "speech", "robotics")

#: These join the 8 GPUs and the pool of 2 that the demo always has.
NODES = tuple(
    nodes.gpu_manifest(
        f"gpu-a10-{number}", cpu="64", memory="512Gi", gpus=8, product=A10, gpu_memory_mib=24576
    )
    for number in range(1, 5)
)
GUARANTEES = {"vision": 16, "speech": 12, "robotics": 2, CLASS: 4, "default": 4}
HARD_LIMITS = {"root": 42, "speech": GUARANTEES["speech"]}
BUDGETS: dict[str, Json] = {
    "homework": {"team": CLASS, "hours": 20, "every": "week", "eachUser": True},
    "grant": {"team": "robotics", "hours": 500},
}
_SETTINGS = {
    "timeLimit": "8h",
    "teamTimeLimits": f"{{{CLASS}: 2h}}",
    "batchTimeLimit": "12h",
    "fairShareHalfLife": "7d",
}

_PATIENCE_SECONDS = 60


@dataclass(frozen=True, slots=True)
class LabJob:
    """A batch job of one pod. Its name begins with its lab's."""

    name: str
    user: str
    gpus: int
    model: str = ""  # any, if empty
    hours: int = 12
    busy_percent: int = 90

    @property
    def team(self) -> str:
        return self.name.partition("-")[0]

    def manifest(self) -> Json:
        limits = {nodes.GPU: self.gpus, "cpu": 4 * self.gpus, "memory": f"{16 * self.gpus}Gi"}
        container = {"name": "train", "image": "trainer", "resources": {"limits": limits}}
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": self.name},
            "spec": {"restartPolicy": "Never", "containers": [container]},
        }
        model = {"gpu-spawner/gpu-model": self.model} if self.model else {}
        return {
            "apiVersion": "mcad.ibm.com/v1beta1",
            "kind": "AppWrapper",
            "metadata": {
                "name": self.name,
                "labels": {"gpu-spawner/team": self.team},
                "annotations": {"gpu-spawner/user": self.user, **model},
            },
            "spec": {
                "schedulingSpec": {"dispatchDuration": {"limit": self.hours * 3600}},
                "resources": {"GenericItems": [{"generictemplate": pod}]},
            },
        }


#: Vision and robotics borrow, and speech is at its hard limit. The T4s, an L4 and the pool are
#: left free for visitors. The largest come first, to get whole nodes.
RUNNING_JOBS = (
    LabJob("vision-pretrain", "vision1", 8, A10, busy_percent=96),
    LabJob("vision-segment", "vision2", 8, A10, hours=9, busy_percent=81),
    LabJob("speech-pretrain", "speech1", 8, A10, hours=10, busy_percent=93),
    LabJob("vision-detect", "vision1", 4, A10, hours=4, busy_percent=64),
    LabJob("speech-align", "speech2", 2, A10, hours=6, busy_percent=72),
    LabJob("speech-decode", "speech2", 2, A10, hours=3, busy_percent=35),
    LabJob("robotics-grasp", "robotics1", 2, A100, hours=8, busy_percent=88),
    LabJob("robotics-walk", "robotics2", 2, A100, hours=5, busy_percent=57),
)
#: The first waits for GPUs to borrow, and the second for its lab's quota.
WAITING_JOBS = (
    LabJob("vision-sweep", "vision2", 8, A10, hours=6),
    LabJob("speech-evaluate", "speech1", 1, hours=3),
)
_TRAIN = 'for epoch in $(seq "$0"); do echo "Epoch $epoch of $0"; sleep 10; done'
#: What users have submitted through the hub. The first runs, and the array waits for quota.
BACKGROUND_JOBS: dict[str, Json] = {
    "vision2": {
        "name": "fine-tune",
        "command": ["sh", "-c", _TRAIN, "2000"],
        "gpu": 1,
        "gpu_model": "NVIDIA-L4",
    },
    "speech1": {
        "name": "sweep",
        "command": ["sh", "-c", _TRAIN, "6"],
        "gpu": 1,
        "gpu_model": A10,
        "array": "1-20",
    },
}


@dataclass(frozen=True, slots=True)
class Department:
    """The class reserves one A10 for each of its students, every week on the clocks of `zone`."""

    class_size: int = 30
    first_window_in: timedelta = timedelta(minutes=5)
    zone: tzinfo = UTC

    idle_timeout: ClassVar[int] = 300
    dispatcher_args: ClassVar[tuple[str, ...]] = ("--reclaim",)

    @property
    def students(self) -> list[str]:
        return [f"student{number}" for number in range(1, self.class_size + 1)]

    @property
    def groups(self) -> Json:
        """The hub's groups, as its setting `load_groups` takes them."""
        labs = {lab: {"users": [f"{lab}1", f"{lab}2"]} for lab in LABS}
        return labs | {CLASS: {"users": self.students}}

    def set_up(self, api: Api, namespace: str) -> None:
        """Add the nodes, quota, shared settings and budgets to the empty demo's."""
        for node in NODES:
            nodes.add(api, node)
        subtrees = "/apis/ibm.com/v1/namespaces/kube-system/quotasubtrees"
        api.create(subtrees, _subtree("root", {"root": HARD_LIMITS["root"]}))
        api.create(subtrees, _subtree("teams", GUARANTEES, parent="root"))
        # Otherwise fair share would count all the jobs' authors as one user.
        data = _SETTINGS | {"trustedUserNamespaces": f"[{namespace}]"}
        api.patch(f"/api/v1/namespaces/{namespace}/configmaps/{settings.NAME}", {"data": data})
        for name, spec in BUDGETS.items():
            made = budget.manifest(
                name, namespace, spec | {"timeZone": str(self.zone)}, time.time()
            )
            api.create(f"/apis/gpu-spawner.internal/v1/namespaces/{namespace}/budgets", made)

    def begin_work(self, api: Api, namespace: str, homes: Path) -> datetime:
        """Submit the labs' jobs and the class's reservation. Return when its first window opens."""
        wrappers = f"/apis/mcad.ibm.com/v1beta1/namespaces/{namespace}/appwrappers"
        busy = {job.name: job.busy_percent for job in (*RUNNING_JOBS, *WAITING_JOBS)}
        for name, percent in (busy | {f"jupyter-{user}": 75 for user in BACKGROUND_JOBS}).items():
            home = homes / namespace / name
            home.mkdir(parents=True, exist_ok=True)
            (home / BUSY_FILE).write_text(f"{percent}\n")
        for job in RUNNING_JOBS:
            api.create(wrappers, job.manifest())
        # Any that had not started yet would be held back by the reservation.
        _wait_for_state(api, [f"{wrappers}/{job.name}" for job in RUNNING_JOBS], "Running")
        for job in WAITING_JOBS:
            api.create(wrappers, job.manifest())

        next_minute = datetime.now(UTC).replace(second=0, microsecond=0) + timedelta(minutes=1)
        opens = (next_minute + self.first_window_in).astimezone(self.zone)
        reservations = f"/apis/gpu-spawner.internal/v1/namespaces/{namespace}/reservations"
        api.create(reservations, self._reservation(opens))
        _wait_for_state(api, [f"{reservations}/{CLASS}"], "Accepted")
        return opens

    def submit_background_jobs(self, hub: Hub) -> None:
        """Submit them, or warn and go on: a user's own config may not allow them."""
        with requests.Session() as session:
            session.trust_env = False
            session.headers["Authorization"] = f"token {hub.token}"
            for user, job in BACKGROUND_JOBS.items():
                url = f"{hub.url}/hub/api/gpus/users/{user}/jobs"
                try:
                    answer = session.post(url, json=job, timeout=_PATIENCE_SECONDS)
                    why = "" if answer.ok else answer.json()["message"]
                except requests.RequestException as error:
                    why = str(error)
                if why:
                    log.warning("%s has no background job: %s", user, why)

    def _reservation(self, opens: datetime) -> Json:
        return {
            "apiVersion": "gpu-spawner.internal/v1",
            "kind": "Reservation",
            "metadata": {"name": CLASS},
            "spec": {
                "team": CLASS,
                "gpus": self.class_size,
                "model": A10,
                "from": opens.isoformat(),
                "timeZone": str(self.zone),
                "for": "2h",
                "weekly": True,
                "stopRunning": True,
            },
        }


def _subtree(name: str, gpus: Mapping[str, int], parent: str = "") -> Json:
    children = [
        {
            "name": child,
            "quotas": {"requests": {nodes.GPU: count}, "hardLimit": child in HARD_LIMITS},
        }
        for child, count in gpus.items()
    ]
    return {
        "apiVersion": "ibm.com/v1",
        "kind": "QuotaSubtree",
        "metadata": {"name": name, "labels": {"tree": "teams"}},
        "spec": {"children": children} | ({"parent": parent} if parent else {}),
    }


def _wait_for_state(api: Api, paths: Iterable[str], state: str) -> None:
    """Wait for each object, or warn and go on: a user's own config may have no dispatcher."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for path in paths:
        while (found := api.get(path)).get("status", {}).get("state") != state:
            if time.monotonic() > deadline:
                log.warning(
                    "%s %s is not %s after %d seconds, so the department is not as described "
                    "below. Look in the hub's log for the dispatcher's errors.",
                    found["kind"],
                    found["metadata"]["name"],
                    state,
                    _PATIENCE_SECONDS,
                )
                return
            time.sleep(0.1)
