"""A stand-in for the kubelet of every node."""

import logging
import queue
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from gpu_spawner.demo.api import REQUEST_ERRORS, Api
from gpu_spawner.demo.stand_ins.containers import (
    MissingReferenceError,
    Notebook,
    address,
    container_of,
)
from gpu_spawner.demo.stand_ins.gpus import allocation_error, has_its_claims
from gpu_spawner.formats.kind import Json

# WAS Move each bound pod through its life: running, then exited or deleted.
log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2


class Kubelet:
    """Serves every node for one `with` block. Notebooks' homes and logs go in `directory`.

    One thread acts, always on a pod's latest state, so any step can safely be tried again.
    """

    def __init__(self, api: Api, directory: Path) -> None:
        self.directory = directory.absolute()
        self._api = api
        self._changed: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._pods = BoundPods(api, self._changed.put)
        self._notebooks: dict[str, Notebook] = {}
        self._stopping = threading.Event()
        self._worker = threading.Thread(target=self._work, name="kubelet", daemon=True)

    def __enter__(self) -> Self:
        # Never joined: it may be blocked in a read, and it owns nothing that needs cleaning up.
        threading.Thread(target=self._pods.follow, args=[self._stopping], daemon=True).start()
        self._worker.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stopping.set()
        self._changed.put(None)
        self._worker.join()
        for uid in list(self._notebooks):
            self._remove_notebook(uid)

    def _work(self) -> None:
        for uid in iter(self._changed.get, None):
            try:
                self._sync(uid)
            except REQUEST_ERRORS as error:
                log.debug("Will try pod %s again: %s", uid, error)
                self._retry(uid)
            except Exception:
                log.exception("Cannot run pod %s", uid)

    def _retry(self, uid: str) -> None:
        timer = threading.Timer(_RETRY_SECONDS, self._changed.put, [uid])
        timer.daemon = True
        timer.start()

    def _sync(self, uid: str) -> None:
        pod = self._pods.get(uid)
        notebook = self._notebooks.get(uid)
        if pod is None:
            self._remove_notebook(uid)
        elif "deletionTimestamp" in pod["metadata"]:
            self._finish(pod, notebook)
        elif pod["status"]["phase"] in ("Succeeded", "Failed"):
            self._remove_notebook(uid)
        elif notebook and notebook.exit_status is not None:
            self._report(pod, exited(pod, notebook.exit_status))
        elif pod["status"]["phase"] == "Pending":
            self._start(pod)

    def _start(self, pod: Json) -> None:
        uid = pod["metadata"]["uid"]
        if error := allocation_error(self._api, pod):
            self._report(pod, rejected(error))
            return
        if not has_its_claims(self._api, pod):
            self._keep_waiting(pod, creating(pod))
            return
        if uid not in self._notebooks and (container := container_of(pod)):
            try:
                self._notebooks[uid] = Notebook(
                    self._api, pod, container, self.directory, lambda: self._changed.put(uid)
                )
            except MissingReferenceError as error:
                self._keep_waiting(pod, misconfigured(pod, str(error)))
                return
        self._report(pod, running_status(pod))

    def _keep_waiting(self, pod: Json, new_status: Json) -> None:
        if "containerStatuses" in pod["status"]:
            self._retry(pod["metadata"]["uid"])
        else:
            # The change comes back through the watch, and that is the first retry.
            self._report(pod, new_status)

    def _finish(self, pod: Json, notebook: Notebook | None) -> None:
        grace = pod["metadata"].get("deletionGracePeriodSeconds", 0)
        if notebook and notebook.exit_status is None:
            notebook.begin_stop(grace)
        elif grace:
            # A new pod may have taken the name by now.
            same_pod = {"uid": pod["metadata"]["uid"]}
            self._api.delete(_path(pod), {"gracePeriodSeconds": 0, "preconditions": same_pod})

    def _report(self, pod: Json, new_status: Json) -> None:
        # The version makes this fail rather than undo a phase that someone else has just set.
        unchanged = {"resourceVersion": pod["metadata"]["resourceVersion"]}
        self._api.patch(f"{_path(pod)}/status", {"metadata": unchanged, "status": new_status})

    def _remove_notebook(self, uid: str) -> None:
        if notebook := self._notebooks.pop(uid, None):
            notebook.remove()


def _path(pod: Json) -> str:
    return f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}"


# WAS The latest state of every pod that is bound to a node.

_PODS = "/api/v1/pods"
_BOUND = "spec.nodeName!="
_RELIST_SECONDS = 0.2


class BoundPods:
    """Lists and watches, and calls `on_change` with the uid of each pod that changes or goes."""

    def __init__(self, api: Api, on_change: Callable[[str], None]) -> None:
        self._api = api
        self._on_change = on_change
        self._pods: dict[str, Json] = {}

    def get(self, uid: str) -> Json | None:
        return self._pods.get(uid)

    def follow(self, stopping: threading.Event) -> None:
        """Keep up with the cluster, through outages, until `stopping` is set."""
        while not stopping.is_set():
            try:
                self._watch(since=self._list(), stopping=stopping)
            except REQUEST_ERRORS as error:
                log.debug("Cannot watch pods: %s", error)
            stopping.wait(_RELIST_SECONDS)

    def _list(self) -> str:
        listing = self._api.get(_PODS, fieldSelector=_BOUND)
        known, self._pods = self._pods, {pod["metadata"]["uid"]: pod for pod in listing["items"]}
        for uid in known | self._pods:
            self._on_change(uid)
        return str(listing["metadata"]["resourceVersion"])

    def _watch(self, since: str, stopping: threading.Event) -> None:
        for event in self._api.watch(_PODS, fieldSelector=_BOUND, resourceVersion=since):
            if event["type"] == "ERROR" or stopping.is_set():
                return
            uid = event["object"]["metadata"]["uid"]
            if event["type"] == "DELETED":
                self._pods.pop(uid, None)
            else:
                self._pods[uid] = event["object"]
            self._on_change(uid)


# WAS What a kubelet reports about a pod.
def misconfigured(pod: Json, message: str) -> Json:
    state = {"waiting": {"reason": "CreateContainerConfigError", "message": message}}
    return _status(pod, "Pending", state)


def creating(pod: Json) -> Json:
    return _status(pod, "Pending", {"waiting": {"reason": "ContainerCreating"}})


def rejected(error: str) -> Json:
    """No container was started, so none has a status."""
    message = f"Pod was rejected: Allocate failed due to {error}, which is unexpected"
    return {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": message}


def running_status(pod: Json) -> Json:
    return _status(pod, "Running", {"running": {"startedAt": _now()}})


def exited(pod: Json, exit_status: int) -> Json:
    phase, reason = ("Failed", "Error") if exit_status else ("Succeeded", "Completed")
    state = {"terminated": {"exitCode": exit_status, "reason": reason, "finishedAt": _now()}}
    return _status(pod, phase, state)


def _status(pod: Json, phase: str, state: Json) -> Json:
    ready = phase == "Running"
    ours = {"Initialized": True, "ContainersReady": ready, "Ready": ready}
    # A merge patch replaces the whole list, so the scheduler's conditions are carried over.
    conditions = [each for each in pod["status"].get("conditions", ()) if each["type"] not in ours]
    conditions += [
        {"type": name, "status": str(holds), "lastTransitionTime": _now()}
        for name, holds in ours.items()
    ]
    return {
        "phase": phase,
        "podIP": address(pod),
        "podIPs": [{"ip": address(pod)}],
        "startTime": pod["status"].get("startTime", _now()),
        "conditions": conditions,
        "containerStatuses": [
            {
                "name": container["name"],
                "image": container["image"],
                "imageID": "",
                "ready": ready,
                "started": ready,
                "restartCount": 0,
                "state": state,
            }
            for container in pod["spec"]["containers"]
        ],
    }


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


# WAS A stand-in for the kubelet of every node.
# WAS It reports bound pods as running. A notebook pod's command really runs, as a local process with no
# WAS isolation; no other pod runs anything.
