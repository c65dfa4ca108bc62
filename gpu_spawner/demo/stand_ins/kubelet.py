"""A stand-in for the kubelet of every node.

It reports bound pods as running. A container that `container_to_run` picks really runs, as a local
process with no isolation. No other pod runs anything.
"""

import logging
import queue
import threading
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Self

from gpu_spawner.demo.api import REQUEST_ERRORS, Api
from gpu_spawner.demo.stand_ins.containers import (
    Container,
    MissingReferenceError,
    address,
    container_to_run,
)
from gpu_spawner.demo.stand_ins.gpus import allocation_error, has_its_claims
from gpu_spawner.formats.kind import Json

log = logging.getLogger(__name__)

_PODS = "/api/v1/pods"
_BOUND = "spec.nodeName!="
_RETRY_SECONDS = 0.2


class Kubelet:
    """Serves every node for one `with` block. Notebooks' homes and logs go in `directory`.

    One thread acts, always on a pod's latest state, so any step can safely be tried again.
    """

    def __init__(self, api: Api, directory: Path) -> None:
        self.directory = directory.absolute()
        self._api = api
        self._changed: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._pods: dict[str, Json] = {}  # the latest state of each bound pod, by uid
        self._containers: dict[str, Container] = {}
        self._started: set[str] = set()  # the pods whose volumes are mounted
        self._stopping = threading.Event()
        self._worker = threading.Thread(target=self._work, name="kubelet", daemon=True)

    def __enter__(self) -> Self:
        # Never joined: it may be blocked in a read, and it owns nothing that needs cleaning up.
        threading.Thread(target=self._follow, daemon=True).start()
        self._worker.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stopping.set()
        self._changed.put(None)
        self._worker.join()
        for container in self._containers.values():
            container.remove()

    def _follow(self) -> None:
        """List and watch the bound pods, through outages, and queue each that changes or goes."""
        while not self._stopping.is_set():
            try:
                listing = self._api.get(_PODS, fieldSelector=_BOUND)
                listed = {pod["metadata"]["uid"]: pod for pod in listing["items"]}
                known, self._pods = self._pods, listed
                for uid in known | listed:
                    self._changed.put(uid)
                self._watch(since=listing["metadata"]["resourceVersion"])
            except REQUEST_ERRORS as error:
                log.debug("Cannot watch pods: %s", error)
            self._stopping.wait(_RETRY_SECONDS)

    def _watch(self, since: str) -> None:
        for event in self._api.watch(_PODS, fieldSelector=_BOUND, resourceVersion=since):
            if event["type"] == "ERROR" or self._stopping.is_set():
                return
            uid = event["object"]["metadata"]["uid"]
            if event["type"] == "DELETED":
                self._pods.pop(uid, None)
            else:
                self._pods[uid] = event["object"]
            self._changed.put(uid)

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
        """Take a pod one step through its life: running, and then exited or deleted."""
        pod, container = self._pods.get(uid), self._containers.get(uid)
        if pod and "deletionTimestamp" in pod["metadata"]:
            self._terminate(pod, container)
        elif not pod and container and container.exit_status is None:
            container.begin_stop(0)  # a forced deletion, after which a process still gets SIGTERM
        elif not pod or pod["status"]["phase"] in ("Succeeded", "Failed"):
            self._started.discard(uid)
            if container:
                self._containers.pop(uid).remove()
        elif container and container.exit_status is not None:
            self._report(pod, _exited_status(pod, container))
        elif pod["status"]["phase"] == "Pending":
            self._start(pod)

    def _start(self, pod: Json) -> None:
        uid = pod["metadata"]["uid"]
        if error := allocation_error(self._api, pod):
            message = f"Pod was rejected: Allocate failed due to {error}, which is unexpected"
            # No container was started, so none has a status.
            rejected = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": message}
            return self._report(pod, rejected)
        if not has_its_claims(self._api, pod) or self._is_attached_elsewhere(pod):
            return self._keep_waiting(pod, reason="ContainerCreating")
        self._started.add(uid)
        if uid not in self._containers and (spec := container_to_run(pod)):
            on_exit = partial(self._changed.put, uid)
            try:
                self._containers[uid] = Container(self._api, pod, spec, self.directory, on_exit)
            except MissingReferenceError as why:
                reason = "CreateContainerConfigError"
                return self._keep_waiting(pod, reason=reason, message=str(why))
        return self._report(pod, running_status(pod))

    def _is_attached_elsewhere(self, pod: Json) -> bool:
        """Return whether the attach-detach controller would report a Multi-Attach error.

        It does so for a ReadWriteOnce CSI volume that a pod on another node has, until that pod has
        ended or gone, unless the volume's driver needs no attachment.
        """
        node, started = pod["spec"]["nodeName"], self._started
        others = (one for uid, one in list(self._pods.items()) if uid in started)
        elsewhere = (one for one in others if one["spec"]["nodeName"] != node)
        if not (mine := _claims(pod)) or not (
            wanted := mine & set().union(*map(_claims, elsewhere))
        ):
            return False
        drivers = self._api.get("/apis/storage.k8s.io/v1/csidrivers")["items"]
        attachless = {
            one["metadata"]["name"] for one in drivers if not one["spec"]["attachRequired"]
        }
        volumes = (one["spec"] for one in self._api.get("/api/v1/persistentvolumes")["items"])
        return any(
            (spec["claimRef"]["namespace"], spec["claimRef"]["name"]) in wanted
            and spec["csi"]["driver"] not in attachless
            and not any(mode.endswith("Many") for mode in spec["accessModes"])
            for spec in volumes
            if "csi" in spec and "claimRef" in spec
        )

    def _keep_waiting(self, pod: Json, **waiting: str) -> None:
        if "containerStatuses" in pod["status"]:
            self._retry(pod["metadata"]["uid"])
        else:
            # The change comes back through the watch, and that is the first retry.
            self._report(pod, _status(pod, "Pending", {"waiting": waiting}))

    def _terminate(self, pod: Json, container: Container | None) -> None:
        grace = pod["metadata"].get("deletionGracePeriodSeconds", 0)
        if container and container.exit_status is None:
            container.begin_stop(grace)
        elif container and grace and pod["status"]["phase"] == "Running":
            self._report(pod, _exited_status(pod, container))
        elif grace:
            # A new pod may have taken the name by now.
            same_pod = {"uid": pod["metadata"]["uid"]}
            self._api.delete(_path(pod), {"gracePeriodSeconds": 0, "preconditions": same_pod})

    def _report(self, pod: Json, new_status: Json) -> None:
        # The version makes this fail rather than undo a phase that someone else has just set.
        unchanged = {"resourceVersion": pod["metadata"]["resourceVersion"]}
        self._api.patch(f"{_path(pod)}/status", {"metadata": unchanged, "status": new_status})


def running_status(pod: Json) -> Json:
    return _status(pod, "Running", {"running": {"startedAt": _now()}})


def _exited_status(pod: Json, container: Container) -> Json:
    code = container.exit_status
    phase, reason = ("Failed", "Error") if code else ("Succeeded", "Completed")
    before = pod["status"].get("containerStatuses", [{}])[0].get("state", {})
    exit_ = {
        "exitCode": code,
        "reason": reason,
        "message": container.termination_message,
        "startedAt": before.get("running", {}).get("startedAt", _now()),
        "finishedAt": _now(),
    }
    return _status(pod, phase, {"terminated": exit_})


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


def _claims(pod: Json) -> set[tuple[str, str]]:
    claims = (volume.get("persistentVolumeClaim") for volume in pod["spec"].get("volumes", ()))
    return {(pod["metadata"]["namespace"], claim["claimName"]) for claim in claims if claim}


def _path(pod: Json) -> str:
    return f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}"


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
