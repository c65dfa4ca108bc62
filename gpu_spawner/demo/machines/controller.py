"""Keep each MachineSet's Machines at its size, and boot a Node for each."""

import time

from gpu_spawner.demo import nodes
from gpu_spawner.demo.api import Api
from gpu_spawner.demo.machines import objects
from gpu_spawner.demo.machines.objects import BOOT_SECONDS, DELETE_FIRST, OWNER, path
from gpu_spawner.demo.machines.polling import Polling
from gpu_spawner.formats.kind import Json

_DEVICE_PLUGIN_SECONDS = 1


class MachineController(Polling):
    def __init__(self, api: Api) -> None:
        super().__init__(api)
        self._first_seen: dict[str, float] = {}

    def _step(self) -> None:
        for pool in self._api.get(path("machinesets"))["items"]:
            if BOOT_SECONDS in pool["metadata"].get("annotations", {}):
                self._sync(pool)

    def _sync(self, pool: Json) -> None:
        namespace, name = pool["metadata"]["namespace"], pool["metadata"]["name"]
        size, collection = pool["spec"].get("replicas", 0), path("machines", namespace)
        listing = self._api.get(collection, labelSelector=f"{OWNER}={name}")
        machines = sorted(listing["items"], key=_kept_first)
        for machine in machines[size:]:
            self._api.delete(f"/api/v1/nodes/{machine['metadata']['name']}")
            self._api.delete(f"{collection}/{machine['metadata']['name']}")
        for _ in range(size - len(machines)):
            self._api.create(collection, objects.machine_manifest(pool))
        ready = sum(self._boot(pool, machine) for machine in machines[:size])
        status = {"replicas": size, "readyReplicas": ready}
        if pool.get("status") != status:
            self._api.patch(f"{path('machinesets', namespace, name)}/status", {"status": status})

    def _boot(self, pool: Json, machine: Json) -> bool:
        """Take the machine one step on. The result is whether it has finished."""
        meta, status = machine["metadata"], machine.get("status", {})
        if status.get("phase") == "Running":
            return True
        node_path = f"/api/v1/nodes/{meta['name']}"
        status_path = f"{path('machines', meta['namespace'], meta['name'])}/status"
        age = time.monotonic() - self._first_seen.setdefault(meta["uid"], time.monotonic())
        boot = float(pool["metadata"]["annotations"][BOOT_SECONDS])
        if "nodeRef" not in status and age >= boot:
            node = objects.node_manifest(pool, machine)
            node = self._api.find(node_path) or self._api.create("/api/v1/nodes", node)
            nodes.untaint(self._api, node)
            self._api.patch(status_path, {"status": {"nodeRef": {"name": meta["name"]}}})
        elif age >= boot + _DEVICE_PLUGIN_SECONDS:
            self._api.patch(f"{node_path}/status", objects.gpus_patch(pool))
            self._api.patch(status_path, {"status": {"phase": "Running"}})
        return False


def _kept_first(machine: Json) -> tuple[bool, bool, str]:
    """OpenShift's order: marked machines go first, then those with no node."""
    marked = DELETE_FIRST in machine["metadata"].get("annotations", {})
    return marked, "nodeRef" not in machine.get("status", {}), machine["metadata"]["name"]
