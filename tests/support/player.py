"""Stands in for a controller: a thread that writes what that controller is known to write."""

import threading
from concurrent.futures import ThreadPoolExecutor

from gpu_spawner.core.model.resources import parse_amount
from gpu_spawner.demo.api import ApiError

_EVERY = 0.15


class Player:
    """Admits in order of arrival, up to `quota` of one resource, for one `with` block."""

    def __init__(self, cluster, resource, quota):
        self.cluster = cluster
        self.resource = resource
        self.quota = parse_amount(resource, quota)
        self.admitted = {}  # the amount that each holds, by uid
        self.lock = threading.Lock()
        self._stopping = threading.Event()
        self._pool = ThreadPoolExecutor(1)

    def __enter__(self):
        self._running = self._pool.submit(self._run)
        return self

    def __exit__(self, *exc_info):
        self._stopping.set()
        self._pool.shutdown()
        self._running.result()

    def step(self):
        raise NotImplementedError

    def _run(self):
        while not self._stopping.wait(_EVERY):
            try:
                with self.lock:
                    self.step()
            except ApiError as error:
                # The test deleted or replaced something since it was listed.
                if error.status not in (404, 409):
                    raise

    def in_line(self, kind, labels=None):
        """These objects, oldest first. Those that have gone give their quota back."""
        found = self.cluster.list(kind, labels=labels)
        uids = {one["metadata"]["uid"] for one in found}
        self.admitted = {uid: held for uid, held in self.admitted.items() if uid in uids}
        return sorted(found, key=lambda one: one["metadata"]["creationTimestamp"])

    def admit(self, owner, manifest):
        pod = manifest["spec"].get("template", manifest)
        limits = pod["spec"]["containers"][0].get("resources", {}).get("limits", {})
        asked = parse_amount(self.resource, limits.get(self.resource, 0))
        fits = sum(self.admitted.values()) + asked <= self.quota
        if fits:
            self.admitted[owner["metadata"]["uid"]] = asked
        return fits


def owned_by(owner, manifest):
    meta = owner["metadata"]
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference |= {"name": meta["name"], "uid": meta["uid"], "controller": True}
    return manifest | {"metadata": manifest["metadata"] | {"ownerReferences": [reference]}}
