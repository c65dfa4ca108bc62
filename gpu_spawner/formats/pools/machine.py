"""Machines, in each of the APIs whose pools we can resize."""

from dataclasses import dataclass

import msgspec

from gpu_spawner.core.model.pool import Machine
from gpu_spawner.formats.k8s import node
from gpu_spawner.formats.kind import Fields, Json, Kind, Object, Resource, seconds
from gpu_spawner.formats.pools.pool import OPENSHIFT, PoolObject, pool_kind

# Cluster API names a node's Machine in this annotation, whichever cluster that Machine is in.
MACHINE_OF_NODE = "cluster.x-k8s.io/machine"


class _NodeRef(Fields):
    name: str = ""


class _MachineStatus(Fields):
    node_ref: _NodeRef = msgspec.field(default_factory=_NodeRef)


class _Machine(Object):
    status: _MachineStatus = msgspec.field(default_factory=_MachineStatus)


@dataclass(frozen=True, slots=True)
class Family:
    """One machine API."""

    pools: Kind[PoolObject]
    machines: Kind[Machine]
    delete_marks: tuple[str, ...]  # annotations that put a machine first when its pool shrinks

    def mark_patch(self, marked: bool) -> Json:
        """Our own annotation goes with them, so that we never take an admin's marks off."""
        keys = (*self.delete_marks, node.LEAVING)
        return {"metadata": {"annotations": dict.fromkeys(keys, "true" if marked else None)}}


def _family(api_version: str, kind: str, owner_label: str, *delete_marks: str) -> Family:
    def read_machine(machine: _Machine) -> Machine | None:
        meta = machine.metadata
        if not (owner := meta.label(owner_label)):
            return None
        return Machine(
            meta.namespace,
            meta.name,
            pool=f"{kind}/{meta.namespace}/{owner}",
            node=machine.status.node_ref.name,
            created=seconds(meta.creation_timestamp),
            leaving=bool(meta.deletion_timestamp),
            marked=node.LEAVING in meta.annotations,
        )

    machines = Kind(
        Resource(api_version, "Machine", "machines"), _Machine, read_machine, optional=True
    )
    return Family(pool_kind(api_version, kind), machines, delete_marks)


FAMILIES = (
    _family(
        "machine.openshift.io/v1beta1",
        "MachineSet",
        f"{OPENSHIFT}cluster-api-machineset",
        f"{OPENSHIFT}delete-machine",
        f"{OPENSHIFT}cluster-api-delete-machine",
    ),
    # A cluster may serve either version, or both. The fields that we read are the same.
    *(
        _family(
            f"cluster.x-k8s.io/{version}",
            "MachineDeployment",
            "cluster.x-k8s.io/deployment-name",
            "cluster.x-k8s.io/delete-machine",
        )
        for version in ("v1beta2", "v1beta1")
    ),
)
