"""What capacity and quota have to say about a model server's pods."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import msgspec

from gpu_spawner.core.messages.admins import explain
from gpu_spawner.core.messages.phrases import plural
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.verdict import Outcome, Verdict
from gpu_spawner.core.model.workload import Request, Workload, demand_of
from gpu_spawner.core.scheduling.queries.availability import Availability, availability
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats.k8s.dra_claims import GpuSource, gpu_sources
from gpu_spawner.formats.k8s.pod_spec import PodSpec
from gpu_spawner.formats.kind import convert, without_blanks
from gpu_spawner.serving.pods import Pods


def most_gpus(snapshot: Snapshot, offered: Iterable[Availability]) -> int | None:
    """That one node has or can have. None where there may be nodes that we cannot see."""
    if snapshot.capacity_unseen or snapshot.may_grow_unseen or snapshot.dra_resources:
        return None
    return max((offer.most for offer in offered), default=0)


@dataclass(frozen=True)
class CapacityCheck:
    judge: Callable[[Workload], Verdict]
    most_gpus: int | None
    shared: bool  # whether any node gives out shares of a GPU
    snapshot: Snapshot = field(default_factory=Snapshot)

    @classmethod
    def offering(
        cls,
        judge: Callable[[Workload], Verdict],
        snapshot: Snapshot,
        offered: Sequence[Availability],
    ) -> Self:
        shared = any(one.model.shared for one in offered)
        return cls(judge, most_gpus(snapshot, offered), shared, snapshot)

    @classmethod
    def of(cls, snapshot: Snapshot, now: float) -> Self:
        """For objects from files, which are judged as the built-in dispatcher would judge them."""
        line = whole_pass(snapshot, now)
        return cls.offering(line.judge, snapshot, availability(line.allocations))

    def on(
        self,
        namespace: str,
        pods: list[Pods],
        before: list[Pods] | None,
        settings: Settings,
        knative: bool = False,
    ) -> tuple[str, str]:
        """A refusal and a warning, of which at most one is not empty."""
        verdict = self._verdict(namespace, pods)
        if verdict.outcome.refused:
            return explain(verdict), ""
        old = [one for one in before or () if one.gpus(settings)]
        if not old:
            waits = verdict.outcome is not Outcome.STARTS_NOW
            return "", f"Its pods may have to wait. {explain(verdict)}" if waits else ""
        if knative:
            return "", self._beside_old_revision(namespace, pods, old, verdict, settings)
        # Its present pods already hold their share, so what matters is whether the next ones fit.
        added = sum(one.count for one in pods) - sum(one.count for one in old)
        more = self._verdict(namespace, [replace(pods[0], count=max(1, added))])
        if added < 0 or more.outcome is Outcome.STARTS_NOW:
            return "", ""
        return "", (
            f"A rollout or a new replica needs spare GPUs, and too few are free, so it waits for "
            f"them. {explain(more)}"
        )

    def _beside_old_revision(
        self, namespace: str, pods: list[Pods], old: list[Pods], alone: Verdict, settings: Settings
    ) -> str:
        """Knative makes a revision of any edit, even to the replicas, and starts all of its pods
        before the old ones stop."""
        needs, holds = (sum(p.count * p.gpus(settings) for p in side) for side in (pods, old))
        both = (
            f"The new revision needs {plural(needs, 'GPU')} while the old one holds {holds}. "
            f"A rollout needs spare GPUs"
        )
        together = self._verdict(namespace, [*pods, *old])
        if together.outcome.refused:
            return (
                f"{both}, and there can never be enough, so it waits until the old one stops. "
                f"Delete the model and create it again, or make room for both. {explain(together)}"
            )
        if alone.outcome is Outcome.STARTS_NOW:
            return ""
        return f"{both}, and too few are free, so it waits for them. {explain(alone)}"

    def _verdict(self, namespace: str, pods: list[Pods]) -> Verdict:
        return self._judged(namespace, [(one, self.way_for(namespace, one)) for one in pods])

    def way_for(self, namespace: str, pods: Pods) -> GpuSource:
        """Whichever way of giving such a pod its GPUs would start it soonest."""
        settings, inventory = self.snapshot.settings, self.snapshot.claims.inventory
        if not inventory.resources:
            return GpuSource()
        ways = gpu_sources(without_blanks(msgspec.to_builtins(pods.spec)), settings, inventory)

        def rank(way: GpuSource) -> int:
            return self._judged(namespace, [(replace(pods, count=1), way)]).outcome.rank

        return min(ways, key=rank)

    def _judged(self, namespace: str, given: list[tuple[Pods, GpuSource]]) -> Verdict:
        pod_sets = []
        for pods, way in given:
            spec: PodSpec = pods.spec
            if way.template:
                written = without_blanks(msgspec.to_builtins(spec))
                way.give(written, self.snapshot.settings)
                spec = convert(written, PodSpec)
            pod_sets.append(replace(spec.pod_set(pods.where), count=pods.count))
        workload = Workload(
            namespace or "default", "", Request(tuple(pod_sets), demand_of(pod_sets))
        )
        for _, way in given:
            workload = way.with_template(workload)
        return self.judge(self.snapshot.claims.counted(workload))
