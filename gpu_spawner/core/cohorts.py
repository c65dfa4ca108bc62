"""Kueue's quota, for a preview: ClusterQueues and the cohorts that they lend within."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, product

from gpu_spawner.core.judge import judge_room
from gpu_spawner.core.placement import Selector, Taint, Toleration
from gpu_spawner.core.quota import MAX_DEPTH
from gpu_spawner.core.standing import Standing
from gpu_spawner.core.verdict import Outcome, QuotaShortfall, Untolerated, Verdict
from gpu_spawner.core.workload import Workload

Slot = tuple[str, str]  # a flavor and a resource

_MOST_COMBINATIONS = 64


@dataclass(frozen=True, slots=True)
class Flavor:
    name: str
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    tolerations: tuple[Toleration, ...] = ()


@dataclass(frozen=True, slots=True)
class Share:
    nominal: int = 0
    borrowing_limit: int | None = None
    lending_limit: int | None = None


@dataclass(frozen=True, slots=True)
class Member:
    """A ClusterQueue or a Cohort."""

    name: str
    parent: str = ""
    shares: Mapping[Slot, Share] = field(default_factory=dict)
    groups: tuple[tuple[frozenset[str], tuple[str, ...]], ...] = ()  # resources, and their flavors
    used: Mapping[Slot, int] = field(default_factory=dict)
    stopped: str = ""  # why it admits nothing


class Cohorts:
    def __init__(self, queues: Iterable[Member], cohorts: Iterable[Member]) -> None:
        queues, self._cohorts = list(queues), {cohort.name: cohort for cohort in cohorts}
        self._children: dict[str, list[tuple[Member, bool]]] = {}
        for member, is_cohort in [
            *((q, False) for q in queues),
            *((c, True) for c in self._cohorts.values()),
        ]:
            self._children.setdefault(member.parent, []).append((member, is_cohort))

    def available(self, queue: Member, slot: Slot, if_empty: bool = False) -> int:
        """What the queue could take now, or if all other work left."""
        chain = [(queue, False)]
        while chain[-1][0].parent and len(chain) <= MAX_DEPTH:
            name = chain[-1][0].parent
            chain.append((self._cohorts.get(name) or Member(name), True))
        above: int | None = None
        for member, is_cohort in reversed(chain):
            quota, kept, used = self._totals(member, is_cohort, slot, if_empty, MAX_DEPTH)
            if above is None:
                above = quota - used
                continue
            if (limit := member.shares.get(slot, Share()).borrowing_limit) is not None:
                above = min(above, quota - kept - max(0, used - kept) + limit)
            above = max(0, kept - used) + above
        return max(0, above or 0)

    def _totals(
        self, member: Member, is_cohort: bool, slot: Slot, if_empty: bool, depth: int
    ) -> tuple[int, int, int]:
        """Its quota with all that is lent to it, the part that it never lends, and its use."""
        share = member.shares.get(slot, Share())
        quota, used = share.nominal, 0 if if_empty else member.used.get(slot, 0)
        for child in self._children.get(member.name, ()) if is_cohort and depth else ():
            child_quota, child_kept, child_used = self._totals(*child, slot, if_empty, depth - 1)
            quota += child_quota - child_kept
            used += max(0, child_used - child_kept)
        kept = 0 if share.lending_limit is None else max(0, quota - share.lending_limit)
        return quota, kept, used


def judge_in(
    queue: Member,
    cohorts: Cohorts,
    flavors: Mapping[str, Flavor],
    standing: Standing,
    workload: Workload,
) -> Verdict:
    """The best that any choice of flavors gives. Kueue itself never looks at the nodes."""
    groups = [group for group in queue.groups if group[0] & workload.demand.keys()]
    verdicts = []
    for names in islice(product(*(names for _, names in groups)), _MOST_COMBINATIONS):
        chosen = [flavors.get(name) or Flavor(name) for name in names]
        slots = [
            (name, r)
            for (covered, _), name in zip(groups, names, strict=True)
            for r in workload.demand.scarcest_first()
            if r in covered
        ]
        room = _room_in(chosen, standing, workload)
        short = list(_shortfalls(queue, cohorts, slots, workload))
        if room.outcome is Outcome.NO_GPUS:
            verdicts.append(room)
        elif never := next((one for one in short if one.asked > one.limit), None):
            verdicts.append(Verdict(Outcome.OVER_QUOTA, never))
        elif short and not room.outcome.refused:
            verdicts.append(Verdict(Outcome.WAITS_FOR_QUOTA, short[0]))
        else:
            verdicts.append(room)
    return min(
        verdicts, key=lambda verdict: verdict.outcome.rank, default=judge_room(standing, workload)
    )


def _shortfalls(
    queue: Member, cohorts: Cohorts, slots: Sequence[Slot], workload: Workload
) -> Iterator[QuotaShortfall]:
    for slot in slots:
        flavor, resource = slot
        asked, free = workload.demand[resource], cohorts.available(queue, slot)
        if asked > free:
            limit = cohorts.available(queue, slot, if_empty=True)
            own = limit - free == queue.used.get(slot, 0)
            yield QuotaShortfall(
                f"of flavor {flavor}", queue.name, resource, asked, limit - free, limit, own=own
            )


def _room_in(flavors: Sequence[Flavor], standing: Standing, workload: Workload) -> Verdict:
    """Admission pins the pods to the flavors' nodes, and gives them the flavors' tolerations."""
    pod_sets = []
    for pod_set in workload.pod_sets:
        placement = replace(
            pod_set.placement,
            tolerations=(
                *pod_set.placement.tolerations,
                *(t for f in flavors for t in f.tolerations),
            ),
            selectors=(
                *pod_set.placement.selectors,
                *(Selector.of_labels(f.labels) for f in flavors if f.labels),
            ),
        )
        for flavor in flavors:
            if taint := placement.untolerated(flavor.taints):
                return Verdict(Outcome.NEVER_FITS, Untolerated(taint, f"flavor {flavor.name}"))
        pod_sets.append(replace(pod_set, placement=placement))
    return judge_room(standing, replace(workload, pod_sets=tuple(pod_sets)))
