"""What capacity and quota have to say about a model server's pods."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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
from gpu_spawner.queue import Queue
from gpu_spawner.serving.pods import Pods

Judge = Callable[[Workload], Verdict]


@dataclass(frozen=True)
class CapacityCheck:
    """The line as of one moment, against which a model's pods are judged."""

    judge: Judge
    most_gpus: int | None  # that one node has or can have; None if there may be nodes unseen
    shared: bool  # whether any node gives out shares of a GPU
    snapshot: Snapshot

    @classmethod
    def of(cls, snapshot: Snapshot, now: float) -> Self:
        """Return the check for objects from files, as the built-in dispatcher would judge them."""
        line = whole_pass(snapshot, now)
        return cls.build(line.judge, snapshot, availability(line.allocations))

    @classmethod
    def build(cls, judge: Judge, snapshot: Snapshot, models: Sequence[Availability]) -> Self:
        unseen = snapshot.capacity_unseen or snapshot.may_grow_unseen or snapshot.dra_resources
        most = None if unseen else max((one.most for one in models), default=0)
        return cls(judge, most, any(one.model.shared for one in models), snapshot)

    def review(
        self,
        namespace: str,
        pods: list[Pods],
        before: list[Pods] | None,
        settings: Settings,
        knative: bool = False,
    ) -> tuple[str, str]:
        """Return a refusal and a warning, of which at most one is not empty.

        `before` has the pods as they were, if this is an edit.
        """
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
        """Return any warning about a rollout under Knative.

        Knative makes a revision of any edit, even to the replicas, and starts all of its pods
        before the old ones stop.
        """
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
        return self._judged(namespace, [(one, self.source_for(namespace, one)) for one in pods])

    def source_for(self, namespace: str, pods: Pods) -> GpuSource:
        """Return the source of GPUs, a device plugin or DRA, that starts such a pod soonest."""
        if not self.snapshot.claims.inventory.resources:
            return GpuSource()
        sources = gpu_sources(without_blanks(msgspec.to_builtins(pods.spec)), self.snapshot)

        one = replace(pods, count=1)
        return min(
            sources, key=lambda source: self._judged(namespace, [(one, source)]).outcome.rank
        )

    def _judged(self, namespace: str, given: list[tuple[Pods, GpuSource]]) -> Verdict:
        pod_sets = []
        for pods, source in given:
            spec: PodSpec = pods.spec
            if source.template:
                written = without_blanks(msgspec.to_builtins(spec))
                source.give(written, self.snapshot.settings)
                spec = convert(written, PodSpec)
            one = spec.pod_set(pods.where)
            claims = one.device_claims + pods.added_claims
            pod_sets.append(replace(one, count=pods.count, device_claims=claims))
        request = Request(tuple(pod_sets), demand_of(pod_sets), serving=True)
        workload = Workload(namespace or "default", "", request)
        for _, source in given:
            workload = source.with_template(workload)
        return self.judge(self.snapshot.claims.counted(workload))


async def capacity_in(queue: Queue, namespace: str) -> CapacityCheck:
    """Return the check as of this call, by whichever back end admits that namespace's pods."""
    backend = queue.selection.for_pods(namespace)
    line, models = await backend.line(namespace), await backend.availability(namespace)
    return CapacityCheck.build(backend.judge_pods_on(line), line.state.snapshot, models)
