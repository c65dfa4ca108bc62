"""The verdict under Kueue: the best that any choice of a ClusterQueue's flavors gives."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, product

from gpu_spawner.core.model.constraints import Selector
from gpu_spawner.core.model.verdict import (
    Outcome,
    QuotaShortfall,
    Untolerated,
    Verdict,
    VolumeInUse,
)
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.quota.cohorts import Cohorts, Flavor, Member, Slot
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.admission.judge import judge_room

_MOST_COMBINATIONS = 64


def judge_in(
    queue: Member,
    cohorts: Cohorts,
    flavors: Mapping[str, Flavor],
    allocations: Allocations,
    workload: Workload,
) -> Verdict:
    """Return the best verdict of any choice of flavors. Kueue itself never looks at nodes."""
    groups = [group for group in queue.groups if group[0] & workload.request.demand.keys()]
    verdicts = []
    for names in islice(product(*(names for _, names in groups)), _MOST_COMBINATIONS):
        chosen = [flavors.get(name) or Flavor(name) for name in names]
        slots = [
            (name, r)
            for (covered, _), name in zip(groups, names, strict=True)
            for r in workload.request.demand.scarcest_first()
            if r in covered
        ]
        room = _room_in(chosen, allocations, workload)
        short = list(_shortfalls(queue, cohorts, slots, workload))
        if room.outcome is Outcome.NO_GPUS:
            verdicts.append(room)
        elif never := next((one for one in short if one.asked > one.limit), None):
            verdicts.append(Verdict(Outcome.OVER_QUOTA, never))
        elif short and not (room.outcome.refused or isinstance(room.obstacle, VolumeInUse)):
            verdicts.append(Verdict(Outcome.WAITS_FOR_QUOTA, short[0]))
        else:
            verdicts.append(room)
    return min(verdicts or [judge_room(allocations, workload)], key=_rank)


def _rank(verdict: Verdict) -> tuple[bool, bool, int]:
    """Work waits for a volume only if it would in every flavor that it could ever have."""
    return verdict.outcome.refused, isinstance(verdict.obstacle, VolumeInUse), verdict.outcome.rank


def _shortfalls(
    queue: Member, cohorts: Cohorts, slots: Sequence[Slot], workload: Workload
) -> Iterator[QuotaShortfall]:
    for slot in slots:
        flavor, resource = slot
        asked, free = workload.request.demand[resource], cohorts.available(queue, slot)
        if asked > free:
            limit = cohorts.available(queue, slot, if_empty=True)
            own = limit - free == queue.used.get(slot, 0)
            yield QuotaShortfall(flavor, queue.name, resource, asked, limit - free, limit, own=own)


def _room_in(flavors: Sequence[Flavor], allocations: Allocations, workload: Workload) -> Verdict:
    """Return the verdict on room, once Kueue has added the flavors' labels and tolerations."""
    tolerations = [one for flavor in flavors for one in flavor.tolerations]
    selectors = [Selector.of_labels(flavor.labels) for flavor in flavors if flavor.labels]
    pod_sets = []
    for pod_set in workload.request.pod_sets:
        own = pod_set.placement
        placement = replace(
            own,
            tolerations=(*own.tolerations, *tolerations),
            selectors=(*own.selectors, *selectors),
        )
        for flavor in flavors:
            if taint := placement.untolerated(flavor.taints):
                return Verdict(Outcome.NEVER_FITS, Untolerated(taint, f"flavor {flavor.name}"))
        pod_sets.append(replace(pod_set, placement=placement))
    return judge_room(allocations, workload.with_request(pod_sets=tuple(pod_sets)))
