"""Keeping a user's pod on the node where their other pods have its ReadWriteOnce volumes."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from gpu_spawner.core.model.cluster import Pod
from gpu_spawner.core.model.constraints import Access, Placement, Toleration
from gpu_spawner.core.model.verdict import VolumeAttached, VolumeInUse
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.k8s.pod_edits import follow_claim, require_node, tolerate
from gpu_spawner.formats.k8s.pod_spec import PodSpec, volume_label
from gpu_spawner.formats.kind import Json, convert
from gpu_spawner.hub.pod.user_pod import UserPod
from gpu_spawner.queue.backends.base import Backend, Capability


def claims_in(pod: Json) -> tuple[str, ...]:
    """Read only the pod's volumes, so that a mistake elsewhere in it is left to its verdict."""
    return convert({"volumes": pod["spec"].get("volumes") or []}, PodSpec).claims()


@dataclass(frozen=True)
class PodVolumes:
    """One pod's claims, and who has them now. The methods edit `pod`."""

    user_pod: UserPod
    pod: Json
    backend: Backend
    state: ClusterState

    @classmethod
    async def load(cls, user_pod: UserPod, pod: Json) -> Self:
        backend = await user_pod.queue.selection.choose(user_pod.namespace)
        return cls(user_pod, pod, backend, await backend.state(user_pod.namespace))

    def join(self, with_jobs: bool, assumed: Collection[str] = ()) -> None:
        """Let the pod run beside the others that have its volumes.

        `with_jobs` adds a pod affinity, which stays right as those come and go. Of the claims whose
        volume cannot be seen, it is for the `assumed`, and those that a job of the user's has.
        """
        spec, meta = self.pod["spec"], self.pod["metadata"]
        followed = {*assumed, *convert(spec, PodSpec).followed_claims()}
        for claim in claims_in(self.pod) if with_jobs else ():
            if (access := self._access(claim)) is not Access.MANY_NODES:
                meta["labels"] = (meta.get("labels") or {}) | {volume_label(claim): "true"}
            has_job = any(one.mounts and one.mounts.job for one in self._users_own(claim))
            is_likely = access is None and (claim in followed or has_job)
            follow_claim(spec, claim, is_likely or access is Access.ONE_NODE)

    def borrow_tolerations(self) -> None:
        """Tolerate what the user's pods that have its volumes do. It must be held to their node."""
        for claim in self._on_one_node():
            for holder in self._users_own(claim):
                if tolerations := self._tolerations_of(holder):
                    tolerate(self.pod["spec"], tolerations)

    def are_in_use(self) -> bool:
        return any(map(self._holders, claims_in(self.pod)))

    def hold_to_node(self, is_queued: bool) -> None:
        """Name the holders' node, unless they may leave it while the pod waits in a queue.

        Our own dispatcher names it at admission. Under another, a pod affinity does if it can.
        """
        if is_queued and self.backend.can(Capability.DISPATCHER):
            return
        if not is_queued:
            self.borrow_tolerations()
        spec = self.pod["spec"]
        followed = convert(spec, PodSpec).followed_claims()
        for claim in self._on_one_node():
            if not (holders := self._holders(claim)):
                continue
            is_found = claim in followed and any(o.mounts and o.mounts.labelled for o in holders)
            if not (is_queued and is_found):
                require_node(spec, holders[0].node)
            # Kueue knows nothing of pod affinity, and could choose a flavor of other nodes.
            if is_queued and (node := self.state.snapshot.nodes_by_name.get(holders[0].node)):
                for key in sorted(self.backend.flavor_labels() & node.labels.keys()):
                    spec.setdefault("nodeSelector", {}).setdefault(key, node.labels[key])

    async def obstacle(
        self, workload: Workload, is_queued: bool
    ) -> VolumeInUse | VolumeAttached | None:
        """Return why the pod could only hang, if no line of ours would keep it waiting instead."""
        holders = [one for one in self.state.volumes.holders(workload) if self._stays(one.pod)]
        if not holders or (is_queued and self.backend.can(Capability.DISPATCHER)):
            return None
        if in_use := await self.backend.volume_in_use(workload):
            return in_use if any(one.pod.name == in_use.pod for one in holders) else None
        if is_queued or self.state.snapshot.capacity_unseen:
            return None
        # A pod that is shutting down, such as this server's last, will soon give its room back.
        state, node = self.state, holders[0].pod.node
        leaving = [one for one in state.snapshot.pods if one.node == node and not self._stays(one)]

        def fits() -> bool:
            room = state.room.with_pods(leaving, ())
            return room.place(state.shape_of(workload).pod_sets) is not None

        return None if await self.backend.worker.run(fits) else holders[0].attached()

    def _access(self, claim: str) -> Access | None:
        return self.state.volumes.access((self.user_pod.namespace, claim))

    def _on_one_node(self) -> list[str]:
        followed = convert(self.pod["spec"], PodSpec).followed_claims()
        claims = claims_in(self.pod)
        return [one for one in claims if one in followed or self._access(one) is Access.ONE_NODE]

    def _holders(self, claim: str) -> list[Pod]:
        pods = self.state.volumes.pods_with((self.user_pod.namespace, claim))
        return list(filter(self._stays, pods))

    def _users_own(self, claim: str) -> list[Pod]:
        holders = self._holders(claim)
        return [one for one in holders if one.mounts and one.mounts.user == self.user_pod.user]

    def _stays(self, pod: Pod) -> bool:
        """A state is not counted again when a pod begins to shut down, so the cache is asked."""
        latest = self.user_pod.queue.cluster.watch(PODS).records.get(pod.key)
        return bool(latest and not latest.terminating) and pod.key != self.user_pod.key

    def _tolerations_of(self, holder: Pod) -> list[Toleration]:
        """Return one for each lasting taint of its node that the holder itself tolerates."""
        node = self.state.snapshot.nodes_by_name.get(holder.node)
        allowed = Placement(holder.mounts.tolerations if holder.mounts else ())
        own = convert(self.pod["spec"], PodSpec).placement()
        return [
            Toleration(taint.key, "Equal", taint.value, taint.effect)
            for taint in (node.in_service().taints if node else ())
            if own.untolerated((taint,)) and not allowed.untolerated((taint,))
        ]
