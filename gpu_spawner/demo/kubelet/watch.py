"""The latest state of every pod that is bound to a node."""

import logging
import threading
from collections.abc import Callable

from gpu_spawner.demo.api import REQUEST_ERRORS, Api
from gpu_spawner.formats.kind import Json

log = logging.getLogger(__name__)

_PODS = "/api/v1/pods"
_BOUND = "spec.nodeName!="
_RETRY_SECONDS = 0.2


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
            stopping.wait(_RETRY_SECONDS)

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
