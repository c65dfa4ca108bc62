"""A stand-in for OpenShift's machine API: MachineSets whose Machines boot into made-up nodes.

The objects have only the fields that scaling reads.
"""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Self

from gpu_spawner.demo.api import REQUEST_ERRORS, Api, schemaless_crd
from gpu_spawner.demo.stand_ins import nodes
from gpu_spawner.formats.kind import Json, Resource
from gpu_spawner.formats.node_pools import MAX_REPLICAS_ANNOTATION

log = logging.getLogger(__name__)

GROUP = "machine.openshift.io"
API_VERSION = f"{GROUP}/v1beta1"
OWNER = f"{GROUP}/cluster-api-machineset"
DELETE_FIRST = f"{GROUP}/delete-machine"
#: The stand-in acts only on MachineSets with this annotation, and leaves others to their owner.
BOOT_SECONDS = "demo.gpu-spawner/boot-seconds"

# As on a real node, the system keeps some of the machine for itself.
_RESERVED_MIB = 1024
_DEVICE_PLUGIN_SECONDS = 1
_POLL_SECONDS = 0.25


def path(plural: str, namespace: str = "", name: str = "") -> str:
    scope = f"/namespaces/{namespace}" if namespace else ""
    return f"/apis/{API_VERSION}{scope}/{plural}/{name}".rstrip("/")


def _crd(kind: str, columns: Mapping[str, str], subresources: Json) -> Json:
    return schemaless_crd(
        Resource(API_VERSION, kind, f"{kind.lower()}s"),
        subresources=subresources,
        additionalPrinterColumns=[
            {"name": name, "type": "string", "jsonPath": field} for name, field in columns.items()
        ],
    )


_SCALE = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
CRDS = (
    _crd(
        "MachineSet",
        {"Desired": ".spec.replicas", "Ready": ".status.readyReplicas"},
        {"status": {}, "scale": _SCALE},
    ),
    _crd("Machine", {"Node": ".status.nodeRef.name"}, {"status": {}}),
)


def pool_manifest(
    name: str,
    *,
    maximum: int,
    gpus: int = 0,
    replicas: int = 0,
    labels: Mapping[str, str] | None = None,
    boot_seconds: float | None = 5,
) -> Json:
    """Return a MachineSet of 8-core machines. With `boot_seconds` of None, none ever comes."""
    annotations = {
        MAX_REPLICAS_ANNOTATION: str(maximum),
        f"{GROUP}/vCPU": "8",
        f"{GROUP}/memoryMb": "32768",
        f"{GROUP}/GPU": str(gpus),
    }
    if boot_seconds is not None:
        annotations[BOOT_SECONDS] = str(boot_seconds)
    spec = {"metadata": {"labels": dict(labels or {})}, "taints": [nodes.GPU_TAINT] if gpus else []}
    return {
        "apiVersion": API_VERSION,
        "kind": "MachineSet",
        "metadata": {"name": name, "annotations": annotations},
        "spec": {"replicas": replicas, "template": {"spec": spec}},
    }


class Polling(ABC):
    """Repeats `_step` for one `with` block. A step acts on the latest state, so it may fail."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._stopping = threading.Event()
        self._worker = threading.Thread(target=self._work, name=type(self).__name__, daemon=True)

    def __enter__(self) -> Self:
        self._worker.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stopping.set()
        self._worker.join()

    def _work(self) -> None:
        while not self._stopping.wait(_POLL_SECONDS):
            try:
                self._step()
            except (*REQUEST_ERRORS, KeyError, ValueError) as error:
                # The dispatcher reports a MachineSet that has been edited into nonsense.
                log.debug("Will try the pools again: %r", error)

    @abstractmethod
    def _step(self) -> None: ...


class MachineController(Polling):
    """Keeps each MachineSet's Machines at its size, and boots a Node for each."""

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
            meta = {"generateName": f"{name}-", "labels": {OWNER: name}}
            new = {"apiVersion": API_VERSION, "kind": "Machine", "metadata": meta}
            self._api.create(collection, new)
        ready = sum(self._boot(pool, machine) for machine in machines[:size])
        status = {"replicas": size, "readyReplicas": ready}
        if pool.get("status") != status:
            self._api.patch(f"{path('machinesets', namespace, name)}/status", {"status": status})

    def _boot(self, pool: Json, machine: Json) -> bool:
        """Take the machine one step on, and return whether it has finished booting."""
        meta, status = machine["metadata"], machine.get("status", {})
        if status.get("phase") == "Running":
            return True
        node_path = f"/api/v1/nodes/{meta['name']}"
        status_path = f"{path('machines', meta['namespace'], meta['name'])}/status"
        age = time.monotonic() - self._first_seen.setdefault(meta["uid"], time.monotonic())
        boot = float(pool["metadata"]["annotations"][BOOT_SECONDS])
        if "nodeRef" not in status and age >= boot:
            node = _node_manifest(pool, machine)
            node = self._api.find(node_path) or self._api.create("/api/v1/nodes", node)
            nodes.untaint(self._api, node)
            self._api.patch(status_path, {"status": {"nodeRef": {"name": meta["name"]}}})
        elif age >= boot + _DEVICE_PLUGIN_SECONDS:
            gpus = pool["metadata"]["annotations"].get(f"{GROUP}/GPU", "0")
            nodes.report_gpus(self._api, meta["name"], int(gpus))
            self._api.patch(status_path, {"status": {"phase": "Running"}})
        return False


def _node_manifest(pool: Json, machine: Json) -> Json:
    """Return the node as it first joins: Ready, with no GPUs yet."""
    shape, spec = pool["metadata"]["annotations"], pool["spec"]["template"]["spec"]
    namespace, name = machine["metadata"]["namespace"], machine["metadata"]["name"]
    node = nodes.manifest(
        name,
        cpu=shape[f"{GROUP}/vCPU"],
        memory=f"{int(shape[f'{GROUP}/memoryMb']) - _RESERVED_MIB}Mi",
        labels=spec.get("metadata", {}).get("labels"),
        taints=spec.get("taints"),
    )
    node["metadata"]["annotations"] = {f"{GROUP}/machine": f"{namespace}/{name}"}
    return node


def _kept_first(machine: Json) -> tuple[bool, bool, str]:
    """Sort machines as OpenShift does, which deletes marked ones, then those with no node."""
    marked = DELETE_FIRST in machine["metadata"].get("annotations", {})
    return marked, "nodeRef" not in machine.get("status", {}), machine["metadata"]["name"]
