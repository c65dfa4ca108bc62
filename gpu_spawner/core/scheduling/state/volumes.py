"""Access modes: which pods have each volume, and what that leaves to other work that needs it.

A ReadWriteOnce volume holds such work to the node of the pod that has it, which is its *holder*.
kube-scheduler does not know that, and would bind the pod where it could never start. Where that
node cannot hold both, or the volume is ReadWriteOncePod, the work waits for the holder to go.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple, Self

from gpu_spawner.core.fit.room import Vacant, copies
from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.constraints import NODE_NAME, Access, Selector, Volume
from gpu_spawner.core.model.dra import CLASS_RESOURCE
from gpu_spawner.core.model.resources import NOTHING, Resources
from gpu_spawner.core.model.verdict import VolumeAttached, VolumeInUse
from gpu_spawner.core.model.workload import Phase, PodSet, Workload, demand_of
from gpu_spawner.core.quota.ledger import Ledger
from gpu_spawner.core.scheduling.state.shape import Shape, Shapes
from gpu_spawner.core.scheduling.state.snapshot import Snapshot

Claim = tuple[str, str]  # a PersistentVolumeClaim's namespace and name


class Holder(NamedTuple):
    pod: Pod
    claim: str
    access: Access

    @property
    def job(self) -> str:
        return self.pod.mounts.job if self.pod.mounts else ""

    def in_use(self) -> VolumeInUse:
        is_exclusive = self.access is Access.ONE_POD
        return VolumeInUse(self.claim, self.pod.name, self.pod.node, is_exclusive, self.job)

    def attached(self) -> VolumeAttached:
        return VolumeAttached(self.claim, self.pod.name, self.pod.node, self.job)


class VolumeUse:
    """The pods that have each claim and the workloads that want it. It is never changed.

    A claim that any number of nodes can mount is left out, however many pods use it.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._pods: dict[Claim, tuple[Pod, ...]] = {}
        self._wanted_by: dict[Claim, frozenset[str]] = {}  # the keys of workloads
        self._wants: dict[str, tuple[Claim, ...]] = {}  # the same, by workload
        self._stuck: frozenset[str] = frozenset()  # the keys of spare pods that do not leave
        self._count((), snapshot.pods, {one.key: one for one in snapshot.workloads})

    def after(
        self,
        snapshot: Snapshot,
        gone: Sequence[Pod],
        come: Sequence[Pod],
        workloads: Mapping[str, Workload | None],
    ) -> tuple[Self, set[str]]:
        """Return the next index, and the keys of the workloads whose holders have changed."""
        was = self._snapshot
        rules = [(one.volumes, one.attachless_drivers) for one in (was, snapshot)]
        if rules[0] != rules[1]:
            return type(self)(snapshot), set()
        new = copy(self)
        new._snapshot = snapshot
        if any(pod.mounts for pod in (*gone, *come)):
            new._pods = self._pods.copy()
        if workloads:
            new._wanted_by, new._wants = self._wanted_by.copy(), self._wants.copy()
        changed = new._count(gone, come, workloads)
        return new, {key for claim in changed for key in new._wanted_by.get(claim, ())}

    def with_stuck(self, pods: Iterable[Pod]) -> Self:
        """Return the index in which these pods of spare work keep their volumes, as others do."""
        new = copy(self)
        new._stuck = frozenset(pod.key for pod in pods)
        return new

    def _count(
        self, gone: Sequence[Pod], come: Sequence[Pod], workloads: Mapping[str, Workload | None]
    ) -> set[Claim]:
        """Apply these changes in place, and return the claims whose pods are among them."""
        changed = set()
        for pod, claim in self._mounted(gone):
            changed.add(claim)
            if left := tuple(one for one in self._pods.pop(claim) if one.name != pod.name):
                self._pods[claim] = left
        for pod, claim in self._mounted(come):
            changed.add(claim)
            self._pods[claim] = *self._pods.get(claim, ()), pod
        for key, workload in workloads.items():
            for claim in self._wants.pop(key, ()):
                if others := self._wanted_by.pop(claim) - {key}:
                    self._wanted_by[claim] = others
            if workload and _needs_nodes(workload) and (claims := self.limited(workload)):
                self._wants[key] = tuple(claims)
                for claim in claims:
                    self._wanted_by[claim] = self._wanted_by.get(claim, frozenset()) | {key}
        return changed

    def _mounted(self, pods: Sequence[Pod]) -> Iterator[tuple[Pod, Claim]]:
        """A pod that is shutting down still has its volumes, and one that has finished has not."""
        for pod in pods:
            for name in pod.mounts.claims if pod.mounts and pod.node and not pod.finished else ():
                if self.access(claim := (pod.namespace, name)) is not Access.MANY_NODES:
                    yield pod, claim

    def access(self, claim: Claim) -> Access | None:
        """Return who can use a claim at one time, or None if it is unbound or cannot be read."""
        volume, attachless = self._snapshot.volumes.get(claim), self._snapshot.attachless_drivers
        if not (volume and volume.driver and volume.access is Access.ONE_NODE):
            return volume.access if volume else None
        if attachless is None:
            return None
        return Access.MANY_NODES if volume.driver in attachless else Access.ONE_NODE

    def limited(self, workload: Workload) -> dict[Claim, Access]:
        """Return the workload's claims that take one node or one pod at a time.

        Where that is not known of a claim, it still holds for a pod whose own affinity says so.
        """
        found: dict[Claim, Access] = {}
        for pods in workload.request.pod_sets:
            for name in pods.claims:
                own = (one.access for one in pods.placement.volumes if one.claim == name)
                access = self.access(claim := (workload.namespace, name)) or next(own, None)
                if access and access is not Access.MANY_NODES:
                    found[claim] = access
        return found

    def pods_with(self, claim: Claim) -> list[Pod]:
        """Return the pods that have the claim on the one node where it is attached.

        Any on another node are stuck there. But if pods run on several, the volume allows that.
        """
        pods = sorted(self._pods.get(claim, ()), key=lambda one: (one.phase == "Pending", one.name))
        if len({pod.node for pod in pods if pod.phase != "Pending"}) > 1:
            return []
        return [pod for pod in pods if pod.node == pods[0].node]

    def holders(self, workload: Workload) -> list[Holder]:
        """Return the other pods that have one of the workload's limited claims.

        A server that runs without its GPUs is no such pod to the workload that will replace it.
        """
        return [
            Holder(pod, claim[1], access)
            for claim, access in self.limited(workload).items()
            if claim in self._pods
            for pod in self.pods_with(claim)
            if pod.owner != workload.key
            and all(pods.item != f"Pod/{pod.name}" for pods in workload.request.pod_sets)
        ]

    def evicts_holders(self, workload: Workload) -> bool:
        """Return whether spare work gives up a volume for the workload.

        Work with no GPU may be a pod that does not queue, for whose volumes nothing is evicted.
        """
        request = workload.request
        return not request.spare and bool(self._snapshot.settings.gpus(request.demand))

    def staying(self, workload: Workload) -> list[Holder]:
        """Return the holders that would not be evicted for the workload, as spare work would."""
        holders = self.holders(workload)
        if not (holders and self.evicts_holders(workload)):
            return holders
        return [one for one in holders if not self._gives_way(one.pod)]

    def stays_attached(self, claim: Claim, workload: Workload) -> bool:
        return any(one.claim == claim[1] for one in self.staying(workload))

    def _gives_way(self, pod: Pod) -> bool:
        return bool(pod.member and pod.member.spare) and pod.key not in self._stuck

    def is_wanted_by(self, workload: Workload) -> bool:
        """Return whether the workload is in line for, or starting with, a limited claim."""
        return workload.key in self._wants

    def held_back(self) -> set[str]:
        """Return the keys of the workloads that may have a holder, so that its node matters."""
        claims = self._wanted_by.keys() & self._pods.keys()
        return {key for claim in claims for key in self._wanted_by[claim]}

    def is_shared(self, workload: Workload) -> bool:
        """Return whether other work, by its start or its end, can change where this may run."""
        wanted = (self._wanted_by.get(claim, frozenset()) for claim in self.limited(workload))
        return any(len(keys) > (workload.key in keys) for keys in wanted) or bool(
            self.holders(workload)
        )

    def nodes_of(self, workload: Workload) -> dict[str, str]:
        """Return the node where each of the workload's claims is attached for another pod."""
        holders = self.holders(workload)
        return {one.claim: one.pod.node for one in holders if one.access is Access.ONE_NODE}

    def with_nodes(self, workload: Workload) -> Workload:
        """Return the workload with each of its pods held to the node that has its volumes."""
        if not (nodes := self.nodes_of(workload)):
            return workload

        def held(pods: PodSet) -> PodSet:
            attached = (
                Volume(name, Selector.of_labels({NODE_NAME: node}), Access.ONE_NODE, node=node)
                for name, node in nodes.items()
                if name in pods.claims
            )
            volumes = *attached, *(one for one in pods.placement.volumes if not one.node)
            return replace(pods, placement=replace(pods.placement, volumes=volumes))

        return workload.with_request(pod_sets=tuple(map(held, workload.request.pod_sets)))

    def shape_of(self, workload: Workload, shapes: Shapes, vacant: Vacant) -> Shape:
        free = shapes.of(workload, self._snapshot)
        if not (self._pods and _needs_nodes(workload) and self.staying(workload)) or free.fault:
            return free
        on_node = shapes.of(self.with_nodes(workload), self._snapshot)
        must_wait = workload.phase.in_line and self._in_the_way(workload, on_node, vacant)
        return shapes.attached(free, None if must_wait else on_node)

    def in_use(self, workload: Workload, shapes: Shapes, vacant: Vacant) -> VolumeInUse | None:
        """Return a holder that must go before the workload can start, whatever else is free."""
        if not self.holders(workload):
            return None
        on_node = shapes.of(self.with_nodes(workload), self._snapshot)
        holder = self._in_the_way(workload, on_node, vacant)
        return holder.in_use() if holder else None

    def _in_the_way(self, workload: Workload, on_node: Shape, vacant: Vacant) -> Holder | None:
        """The largest comes first: a job that has the GPU, and not the server beside it."""
        unused = Ledger(self._snapshot.forest)
        allowed = [f for f in on_node.flavors if not any(unused.shortfalls(f.leaves, f.demand))]
        holders = self.staying(workload)
        for holder in sorted(holders, key=lambda one: one.pod.requests.size(), reverse=True):
            fits = (self._fits_beside(holder.pod, one, vacant) for one in allowed or (on_node,))
            if holder.access is Access.ONE_POD or not any(fits):
                return holder
        return None

    def _fits_beside(self, holder: Pod, shape: Shape, vacant: Vacant) -> bool:
        """Return whether the holder's node could hold the pods too, if all other work left."""
        snapshot = self._snapshot
        if snapshot.capacity_unseen:
            return True
        here = [
            p for p in shape.pod_sets if any(v.node == holder.node for v in p.placement.volumes)
        ]
        node = snapshot.nodes_by_name.get(holder.node)
        if not (node and all(node.accepts(pods.placement) for pods in here)):
            return False
        if not here or any(pods.room_unseen for pods in here):
            return True
        seen = {
            name: amount
            for name, amount in demand_of(here).items()
            if not (name in snapshot.dra_resources or name.startswith(CLASS_RESOURCE))
        }
        # A resident pod is counted already, and spare work gives its room up.
        kept = NOTHING if holder.resident or self._gives_way(holder) else holder.room
        return bool(copies(Resources(seen), vacant.room.free(here[0])[node.name], kept))


def _needs_nodes(workload: Workload) -> bool:
    return workload.phase not in (Phase.RUNNING, Phase.ENDED)
