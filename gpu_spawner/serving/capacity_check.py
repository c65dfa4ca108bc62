"""What capacity and quota have to say about a model server's pods."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from gpu_spawner.core.messages.admins import explain
from gpu_spawner.core.messages.phrases import plural
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.verdict import Outcome, Verdict
from gpu_spawner.core.model.workload import Workload, demand_of
from gpu_spawner.core.scheduling.line import walk
from gpu_spawner.core.scheduling.offers import Offer, offers
from gpu_spawner.core.scheduling.snapshot import Snapshot
from gpu_spawner.serving.merging import Pods


def most_gpus(snapshot: Snapshot, offered: Iterable[Offer]) -> int | None:
    """That one node has or can have. None where there may be nodes that we cannot see."""
    if snapshot.capacity_unseen or snapshot.may_grow_unseen or snapshot.dra_resources:
        return None
    return max((offer.most for offer in offered), default=0)


@dataclass(frozen=True)
class CapacityCheck:
    judge: Callable[[Workload], Verdict]
    most_gpus: int | None
    shared: bool  # whether any node gives out shares of a GPU

    @classmethod
    def offering(
        cls, judge: Callable[[Workload], Verdict], snapshot: Snapshot, offered: Sequence[Offer]
    ) -> Self:
        return cls(judge, most_gpus(snapshot, offered), any(one.model.shared for one in offered))

    @classmethod
    def of(cls, snapshot: Snapshot, now: float) -> Self:
        """For objects from files, which are judged as the built-in dispatcher would judge them."""
        line = walk(snapshot, now)
        return cls.offering(line.judge, snapshot, offers(line.allocations))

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
        pod_sets = tuple(replace(one.spec.pod_set(one.where), count=one.count) for one in pods)
        demand = demand_of(pod_sets)
        return self.judge(Workload(namespace or "default", "", pod_sets, demand))
