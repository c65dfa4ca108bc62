"""Kueue's queues and flavors as of one moment, and the verdict that they give."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from gpu_spawner.core.model.resources import PODS, is_extended
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.verdict import Blind, Fault, Outcome, QuotaShortfall, Unseen, Verdict
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.quota.cohorts import Cohorts, Flavor, Member
from gpu_spawner.core.quota.owner import TEAM_LABEL
from gpu_spawner.core.quota.tree import DEFAULT_TEAM
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.flavors.kueue import judge_in
from gpu_spawner.formats.kind import is_label_value
from gpu_spawner.formats.kueue.configuration import (
    CLUSTER_QUEUES,
    COHORTS,
    FLAVORS,
    LOCAL_QUEUES,
    LocalQueue,
)
from gpu_spawner.formats.kueue.workload import QUEUE_LABEL
from gpu_spawner.kube.cluster import Cluster


@dataclass(frozen=True, slots=True)
class KueueQuota:
    local_queues: Mapping[str, LocalQueue] | None  # None where they cannot be read
    cluster_queues: Mapping[str, Member]
    cohorts: Cohorts | None  # None where they or the flavors cannot be read
    flavors: Mapping[str, Flavor]
    must_cover: Callable[[str], bool]  # whether Kueue is known to need quota for a resource

    @classmethod
    def of(cls, cluster: Cluster, must_cover: Callable[[str], bool]) -> Self:
        queues = dict(cluster.watch(CLUSTER_QUEUES).records)
        unread = cluster.trouble(COHORTS) or cluster.trouble(FLAVORS)
        return cls(
            None if cluster.trouble(LOCAL_QUEUES) else dict(cluster.watch(LOCAL_QUEUES).records),
            queues,
            None if unread else Cohorts(queues.values(), cluster.records(COHORTS)),
            dict(cluster.watch(FLAVORS).records),
            must_cover,
        )

    def judge(self, allocations: Allocations, workload: Workload) -> Verdict:
        namespace, team = workload.namespace, workload.submitter.labels.get(QUEUE_LABEL, "")
        local = (self.local_queues or {}).get(f"{namespace}/{team}")
        if local is None and self.local_queues is not None:
            beside = (q.name for q in self.local_queues.values() if q.namespace == namespace)
            return Verdict(Outcome.INVALID, Fault(no_local_queue(namespace, team, beside)))
        queue = self.cluster_queues.get(local.cluster_queue if local else "")
        if stopped := (local and local.stopped) or (queue and queue.stopped):
            return Verdict(Outcome.INVALID, Fault(stopped))
        if queue is None or self.cohorts is None:
            # A flavor may add tolerations that we cannot see, so not even the nodes prove anything.
            return Verdict(Outcome.UNKNOWN, Unseen(Blind.CAPACITY, "Kueue's quota cannot be read."))
        if lacking := uncovered(queue, filter(self.must_cover, _requested(workload))):
            return Verdict(Outcome.INVALID, Fault(not_covered(queue, lacking)))
        verdict = judge_in(queue, self.cohorts, self.flavors, allocations, workload)
        if not isinstance(short := verdict.obstacle, QuotaShortfall):
            return verdict
        teams = {
            q.name for q in (self.local_queues or {}).values() if q.cluster_queue == queue.name
        }
        own = short.own and teams == {team}
        return replace(verdict, obstacle=replace(short, local_queue=team, own=own))


def _requested(workload: Workload) -> set[str]:
    """Return the resources that it requests, without DRA's GPUs, which Kueue names otherwise."""
    has_claims = any(pods.device_claims for pods in workload.request.pod_sets)
    names = workload.request.demand.positive().keys() - {PODS}
    return {name for name in names if not (has_claims and is_extended(name))}


def uncovered(queue: Member, resources: Iterable[str]) -> list[str]:
    return sorted(set(resources).difference(*(covered for covered, _ in queue.groups)))


def not_covered(queue: Member, resources: Iterable[str]) -> str:
    return (
        f"ClusterQueue {queue.name} does not cover {' or '.join(resources)}, so Kueue admits "
        f"nothing that requests any. Add what is missing to `coveredResources` in its "
        f"spec.resourceGroups, with a quota in each flavor."
    )


def no_local_queue(namespace: str, team: str, others: Iterable[str]) -> str:
    if not is_label_value(team) or team != team.lower():
        return (
            f'No LocalQueue can be called "{team}". Give one in namespace {namespace} the '
            f"annotation {TEAM_LABEL} with that value."
        )
    names = sorted(others)
    if team != DEFAULT_TEAM:
        listed = ", ".join(names) or "none yet"
        return f"LocalQueue {namespace}/{team} does not exist. Create it, or use one of: {listed}."
    # A LocalQueue of that name would take every pod in the namespace, the hub's own included.
    example = f"`{namespace}: {{teams: [{names[0] if names else 'general'}]}}`"
    return (
        f"Work with no team has no LocalQueue in namespace {namespace}. Name one for it in the "
        f"setting `namespaces`, as in {example}. Do not call it `default`."
    )


def local_queue(settings: Settings, namespace: str, team: str = "") -> str:
    """Return the name of a team's LocalQueue. With no team, that of the namespace's first."""
    return team or next(iter(settings.rule_for(namespace).teams), DEFAULT_TEAM)
