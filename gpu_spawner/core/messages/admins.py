"""Verdicts and endings in Kubernetes' own terms, for statuses, logs and the command line.

InstaScale buys machines on the word "Insufficient", so only a shortage of room may contain it.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from gpu_spawner.core.messages import reserving
from gpu_spawner.core.messages.phrases import gpu_memory, needed, rough_duration
from gpu_spawner.core.model.gpus import GpuModel
from gpu_spawner.core.model.resources import format_amount
from gpu_spawner.core.model.verdict import (
    AtMaxSize,
    BeyondPools,
    Blind,
    Fault,
    Missing,
    NamespaceShortfall,
    NeedsNodes,
    NoSpareRoom,
    NoSuchGpu,
    NotTogether,
    Obstacle,
    Outcome,
    OutOfService,
    OverBudget,
    PoolsSpent,
    QuotaShortfall,
    Reserved,
    RoomShortfall,
    SharedGpu,
    SpareLeaving,
    TooManyPods,
    Unseen,
    Unselected,
    Untolerated,
    Verdict,
    VolumeAttached,
    VolumeElsewhere,
    VolumeInUse,
    VolumePromised,
)
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.scheduling.endings import Cause, Ending
from gpu_spawner.core.scheduling.order.order import Passed

RECLAIMING = "Other work is leaving to make room for it."
FIRST_AT_MAX_SIZE = (
    "No autoscaler is adding a node for it. It stays at the scheduler, as the first in line."
)
AWAY = "Its turn came while its submitter was away. It keeps its place, and others may pass."
PASSED = {
    Passed.USER: "By fair share, its user's recent use puts later work ahead of it.",
    Passed.TEAM: "By fair share, its team's recent use puts later work ahead of it.",
}
OFFER_HELD = "Its turn has come. The room is held while its user decides whether to take it."


def explain(verdict: Verdict) -> str:
    lent = " It is within its team's guarantee, which other teams are borrowing."
    return _obstacle(verdict) + (lent if verdict.lent else "")


def _obstacle(verdict: Verdict) -> str:
    match verdict.obstacle:
        case None if (cut := verdict.cut_to_budget) and cut.fits == verdict.time_given:
            name = cut.balance.budget.name
            return f"Its time limit is the {cut.fits} seconds that Budget {name} has left."
        case None if verdict.ends_before:
            return reserving.end_for_admins(verdict.ends_before)
        case None:
            return "Quota admits it and every pod fits a node."
        case Fault(text):
            return text
        case Unseen() as unseen:
            return _unseen(unseen)
        case SpareLeaving():
            return "Spare work has its room or its quota."
        case NoSpareRoom():
            return "It is spare work, and there is no room that nobody else wants."
        case Reserved() as obstacle:
            return reserving.for_admins(obstacle)
        case OverBudget() as short:
            return _over_budget(short, figures=True)
        case QuotaShortfall() as short if short.local_queue:
            return _quota(f"ClusterQueue {short.node} (flavor {short.tree})", short)
        case QuotaShortfall() as short:
            said = _quota(f"quota node {short.node} in tree {short.tree}", short, short.kept)
            return f"{said} The team may use {short.instead.id}." if short.instead else said
        case NoSuchGpu(need, present):
            return (
                f"It needs {needed(need)}, which no node has. Ask for one of: "
                f"{', '.join(dict.fromkeys(map(_with_memory, present)))}."
            )
        case NamespaceShortfall() as short:
            return _quota(f"ResourceQuota {short.namespace}/{short.name} ({short.key})", short)
        case SharedGpu(resource):
            return (
                f"A container asks for more than one {resource}, but on the nodes that it may use "
                f"the GPU is shared, and a container can have one share. Ask for 1, or use a node "
                f"with whole GPUs."
            )
        case VolumeInUse(claim, pod, exclusive=True):
            return f"Claim {claim} is ReadWriteOncePod, and pod {pod} has it. Stop that pod."
        case VolumeInUse(claim, pod, node):
            return (
                f"Claim {claim} is ReadWriteOnce, and pod {pod} has it on node {node}, which "
                f"cannot run this work too. Stop that pod, or use a ReadWriteMany volume."
            )
        case VolumeAttached(claim, pod, node):
            return (
                f"Waiting for room on node {node}, where pod {pod} has the ReadWriteOnce claim "
                f"{claim}."
            )
        case VolumePromised(claim, other):
            return f"Waiting for {other} to get a node, as it has claim {claim} first."
        case obstacle:
            return f"Insufficient resources: {_room(obstacle, verdict.outcome)}"


def _with_memory(model: GpuModel) -> str:
    return f"{model.id} ({gpu_memory(model) if model.memory else 'no label gives its memory'})"


def summarise(verdict: Verdict) -> str:
    """Like `explain`, but with no figure that changes while the outcome stays the same."""
    if isinstance(verdict.obstacle, Reserved):
        return reserving.for_admins(replace(verdict.obstacle, fits=0))
    if isinstance(verdict.obstacle, OverBudget):
        return _over_budget(verdict.obstacle, figures=False)
    if isinstance(verdict.obstacle, VolumeInUse | VolumeAttached | VolumePromised):
        return explain(verdict)
    gist = {
        Outcome.WAITS_FOR_QUOTA: "Waiting for quota.",
        Outcome.WAITS_FOR_CAPACITY: "Insufficient resources: there is no room for it now.",
        Outcome.OVER_QUOTA: "Over quota: it asks for more than its quota allows.",
        Outcome.NEVER_FITS: "Insufficient resources: no node that it may use could hold it.",
    }.get(verdict.outcome)
    return f"{gist} `gpu-spawner explain` has the figures." if gist else explain(verdict)


def _over_budget(short: OverBudget, figures: bool) -> str:
    balance, budget = short.balance, short.balance.budget
    if budget.fault:
        return f"It waits until Budget {budget.name} is put right or deleted. {budget.fault}"
    whose = f"user {balance.user}" if balance.user else "work with no trusted user"
    said = f"Over budget: Budget {budget.name} has too little left"
    said += f" for {whose}." if budget.each_user else "."
    # Whole minutes, or a status would be rewritten for as long as anything is being charged.
    fits = short.fits // 60 * 60 or short.fits
    if figures and fits:
        said += f" A time limit of {fits} seconds would fit."
    if not balance.renews:
        return f"{said} It waits for more hours."
    renews = datetime.fromtimestamp(balance.renews, budget.zone)
    return f"{said} It waits for more hours, or the renewal on {renews:%Y-%m-%d} ({budget.zone})."


def _quota(holder: str, short: QuotaShortfall | NamespaceShortfall, kept: int = 0) -> str:
    asked, used, limit = (
        format_amount(short.resource, amount) for amount in (short.asked, short.used, short.limit)
    )
    if short.asked > short.limit:
        return (
            f"Over quota: it asks for {asked} {short.resource}, but {holder} allows {limit}. "
            f"Ask for less, or raise the quota."
        )
    aside = f", with {format_amount(short.resource, kept)} kept for earlier work" if kept else ""
    return (
        f"Waiting for quota: it asks for {asked} {short.resource}, and {holder} is using "
        f"{used} of {limit}{aside}."
    )


def _room(obstacle: Obstacle, outcome: Outcome) -> str:
    never = outcome.refused
    match obstacle:
        case RoomShortfall(resource, asked, available, node, kept):
            need = f"a pod needs {format_amount(resource, asked)} {resource} on one node"
            most = format_amount(resource, available)
            if never:
                return (
                    f"{need}, but the largest that it may use ({node}) has {most}. "
                    f"Ask for less, or add a larger node."
                )
            aside = " Room is being kept for work that has waited longer." if kept else ""
            return f"{need}, and the most that is free on a node it may use is {most}.{aside}"
        case TooManyPods(pods, fit) if never:
            return (
                f"its {pods} pods must run at once, but even empty nodes hold only {fit}. "
                f"Ask for fewer, or add nodes."
            )
        case TooManyPods(pods, fit):
            return f"its {pods} pods must start at once, and there is room for {fit}."
        case Untolerated(taint, node):
            spelled = f"{taint.key}={taint.value}" if taint.value else taint.key
            return (
                f"every node that it could use has a taint that it does not tolerate ({node} has "
                f"{spelled}:{taint.effect}). Add the toleration."
            )
        case Unselected(claim=selector) if selector:
            return (
                f"no node has enough devices that match its claim ({selector}). Correct the "
                f"claim's selector or its count, or add such a node."
            )
        case Unselected(mixed=node) if node:
            return (
                f"node {node} has the GPUs that it needs beside other models, and it could be "
                f"given those. Claim no more than the node has of one model, and select that "
                f"model in the claim."
            )
        case Unselected():
            return (
                "no node with the resources that it needs matches its nodeSelector and required "
                "node affinity. Correct them, or label a node."
            )
        case VolumeElsewhere(claim, place):
            fix = "no node there can hold it. Add one, or move the volume"
            return (
                f"the volume of claim {claim} is in {place}, and "
                f"{fix if never else 'no node there has room now'}."
            )
        case OutOfService(node):
            return (
                f"the nodes that could hold it, such as {node}, are cordoned, not ready, still "
                f"starting, or have unhealthy or missing devices."
            )
        case NeedsNodes(pools):
            return f"no node has room for it, so it waits for new nodes in {', '.join(pools)}."
        case PoolsSpent(pools, unsuited=True):
            return (
                f"it needs new nodes in {', '.join(pools)}, whose latest had a taint, other labels "
                f"or too little room for it. ConfigMap gpu-spawner-pools shows what they had. "
                f"Change the work or the pool, and submit it again to have another node tried."
            )
        case PoolsSpent(pools):
            return (
                f"it needs new nodes in {', '.join(pools)}, which cannot grow now. A pool stops "
                f"at its maximum, and pauses after a node fails to come."
            )
        case AtMaxSize():
            return "no node has room for it, and no autoscaler is adding one for such pods."
        case BeyondPools():
            return (
                "the pools that it may use cannot hold all its pods, even at their maximum. Ask "
                "for fewer, raise the maximum, or check the label orderedinstance."
            )
        case Missing("nodes"):
            return "the cluster has no nodes. Add one."
        case Missing(resource):
            return f"no node has {resource}. Add such a node, or remove the request."
        case NotTogether(resources):
            return (
                f"one pod asks for {' and '.join(resources)}, and no node has them together. "
                f"Ask for one kind, or put them in separate pods."
            )
    raise ValueError(f"{obstacle} is not about room")


def on_one_node(obstacle: Obstacle | None) -> str:
    match obstacle:
        case RoomShortfall(resource, asked, available):
            free, needed = (format_amount(resource, amount) for amount in (available, asked))
            return f"has {free} {resource} free, of the {needed} needed"
        case Untolerated(taint):
            return f"has the taint {taint.key}, which is not tolerated"
        case Unselected(claim=selector) if selector:
            return "has too few devices that match the claim"
        case Unselected(mixed=node) if node:
            return "could give it a GPU of another model"
        case Unselected():
            return "does not match the nodeSelector or the required affinity"
        case VolumeElsewhere(claim, place):
            return f"cannot mount claim {claim}, which is in {place}"
        case Missing(resource):
            return f"has no {resource}"
        case SharedGpu(resource):
            return f"shares its {resource}, and gives a container only one share"
    return "has room"


def unblocked_by(blockers: Sequence[Workload] | None, ahead: int) -> str:
    behind = f" It is also behind {ahead} more in line." if ahead else ""
    if blockers is None:
        return (
            "No queued work's ending would be enough. Free the nodes of other pods, or add a node."
        )
    if not blockers:
        return f"There is room, but it is kept for work that has waited longer.{behind}"
    return f"It could start once this has ended: {', '.join(w.title for w in blockers)}.{behind}"


def line_is_old(seconds: float) -> str:
    return f"The line is shown as it was {rough_duration(seconds)} ago, when the queue last ran."


def _unseen(unseen: Unseen) -> str:
    if unseen.what is Blind.OUTAGE:
        return f"It keeps its place until the cluster can be read again: {unseen.detail}"
    if unseen.what is Blind.CLAIM:
        return f"It waits until its resourceClaims can be counted: {unseen.detail}"
    if unseen.what is Blind.QUOTA:
        return f"Quota cannot be read, so nothing is admitted: {unseen.detail}"
    why = {
        Blind.CAPACITY: unseen.detail,
        Blind.DRA: f"a DRA DeviceClass supplies {unseen.detail}.",
        Blind.POOLS: "no node has room, but an autoscaler may add one from an undeclared pool.",
    }
    return f"Capacity is unknown, so the scheduler decides: {why[unseen.what]}"


def explain_ending(ending: Ending) -> str:
    if why := ending.rejection:
        said = f"{why.reason}: {why.message}"
        return f"{ending.detail} failed. The kubelet of node {why.node} said: {said}"
    return {
        Cause.COMPLETED: "All its Pods and Jobs succeeded.",
        Cause.USER_DELETED: "Its user has been deleted from the hub.",
        Cause.ITEM_FAILED: f"{ending.detail} failed.",
        Cause.ITEM_DELETED: f"{ending.detail} was deleted.",
        Cause.TIME_LIMIT: "It reached its time limit.",
        Cause.UNSCHEDULABLE: f"A pod stayed unschedulable. The scheduler said: {ending.detail}",
        Cause.TOO_FEW_PODS: f"Too few of its pods started in time: {ending.detail} did.",
        Cause.NOT_CREATED: f"Its objects cannot be created yet: {ending.detail}",
        Cause.REJECTED: f"The API server rejected {ending.detail}",
        Cause.OUTGROWN: (
            f"{ending.detail} was edited beyond what was admitted. To run more, submit a wrapper "
            f"that asks for it."
        ),
        Cause.OVER_BUDGET: f"It has used up the hours of Budget {ending.detail}.",
        Cause.EVICTED: f"The queue evicted it: {ending.detail}",
        Cause.RESERVED: f"Its GPUs are needed for Reservation {ending.detail}.",
        Cause.MAINTENANCE: f"Its node is due for maintenance, by Reservation {ending.detail}.",
        Cause.PREEMPTED: f"It is spare work, and {ending.detail}.",
        Cause.RECLAIMED: f"Its quota is reclaimed for {ending.detail}.",
    }[ending.cause]
