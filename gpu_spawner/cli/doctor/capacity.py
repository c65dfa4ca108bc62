"""Checks of what work can be given: GPU nodes, pools, quota trees, reservations and budgets."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from gpu_spawner.cli.doctor.site import FAILED, OK, WARNING, Finding, Result, Site
from gpu_spawner.core.fit.nodes import OUR_HOSTNAME
from gpu_spawner.core.messages import budgeting, reserving
from gpu_spawner.core.messages.phrases import plural
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.quota.tree import DEFAULT_TEAM
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.admission.budgets import accounts
from gpu_spawner.core.scheduling.queries.availability import availability
from gpu_spawner.core.scheduling.queries.explain import quota_problems
from gpu_spawner.core.scheduling.reservations.limits import Over, Reservable, refusal, unknown_name
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats.appwrapper.quota_subtree import QUOTA_SUBTREES
from gpu_spawner.formats.budget import BUDGETS
from gpu_spawner.formats.k8s.node import NODES
from gpu_spawner.formats.kueue.configuration import LOCAL_QUEUES
from gpu_spawner.formats.kueue.workload import QUEUE_LABEL
from gpu_spawner.formats.node_pools import (
    AUTOSCALER_STATUS,
    KARPENTER_POOLS,
    MACHINE_APIS,
    MACHINE_OF_NODE,
    hostnames_to_copy,
)
from gpu_spawner.formats.reservation import RESERVATIONS, ReservationState
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.queue.backends.base import Backend, Capability

_LISTED = 5
_INSTEAD = "Run cluster-autoscaler, and declare the pools in the setting `pools`."


async def check_gpus(site: Site) -> list[Finding]:
    pools = [*await _pools(site.cluster), *_unlabelled_for_karpenter(site)]
    return [("gpu-nodes", _gpu_nodes(site.state)), *(("pools", result) for result in pools)]


def _gpu_nodes(state: ClusterState) -> Result:
    snapshot = state.snapshot
    if snapshot.capacity_unseen:
        return FAILED, "Nodes or pods cannot be read. See the check of access."
    if found := availability(Allocations(state)):
        return OK, ", ".join(f"{one.total} {one.model.title}" for one in found) + "."
    if snapshot.may_grow_unseen or snapshot.dra_resources:
        return (
            WARNING,
            "No node has GPUs now. If a pool can add some, declare it in the setting `pools`.",
        )
    return FAILED, (
        "No node advertises GPUs. Install the vendor's device plugin, or add the resource's name "
        "to the setting `gpuResources`."
    )


async def _pools(cluster: Cluster) -> list[Result]:
    snapshot = cluster.snapshot()
    found = [(FAILED, pool.fault) for pool in snapshot.pools if pool.fault]
    found += [(WARNING, message) for message in _of_other_clusters(snapshot)]
    if message := await _managed_elsewhere(cluster):
        found.append((WARNING, message))
    if snapshot.pools and not found:
        return [(OK, f"Pools: {', '.join(pool.name for pool in snapshot.pools)}.")]
    return found


def _unlabelled_for_karpenter(site: Site) -> Iterator[Result]:
    cluster, signs = site.cluster, (KARPENTER_POOLS, AUTOSCALER_STATUS)
    wrong = hostnames_to_copy(cluster.records(NODES), *(bool(cluster.records(k)) for k in signs))
    names = [name for name, value in wrong if value]
    if names and site.backend.can(Capability.DISPATCHER):
        message = (
            f"Node {names[0]} lacks the label {OUR_HOSTNAME}, so Karpenter adds no node for work "
            f"that must keep off it. Upgrade the chart, which lets the dispatcher set that label."
        )
        yield WARNING, message


def _of_other_clusters(snapshot: Snapshot) -> Iterator[str]:
    # A management cluster holds the pools of every cluster that it manages.
    for pool in () if snapshot.capacity_unseen else snapshot.pools:
        if pool.ours and not pool.nodes and any(machine.node for machine in pool.machines):
            yield (
                f"{pool.key}: its Machines' nodes are not in this cluster. Resizing another "
                f"cluster's pool is not supported. Remove its annotation gpu-spawner/max-replicas."
            )


async def _managed_elsewhere(cluster: Cluster) -> str:
    """Return why Cluster API's pools cannot be resized from here, if that is so."""
    kinds = [family.machines for family in MACHINE_APIS]
    if cluster.snapshot().pools or any(cluster.records(k) or cluster.trouble(k) for k in kinds):
        return ""
    # The check of access reports nodes that cannot be read.
    with suppress(ApiError):
        for node in await cluster.client.select(NODES.resource):
            if MACHINE_OF_NODE in node["metadata"].get("annotations", {}):
                return (
                    f"Cluster API made node {node['metadata']['name']}, but its Machines are in a "
                    f"separate management cluster, which --scale-up does not support. {_INSTEAD}"
                )
    return ""


async def check_quota(site: Site) -> list[Finding]:
    warnings = _reservation_warnings(site.cluster, site.backend, site.state.snapshot)
    return [
        *(("quota", result) for result in _quota(site.cluster, site.backend)),
        *(("quota", (FAILED, text)) for text in _deleted_teams(site)),
        *(("reservations", (WARNING, text)) for text in warnings),
        *(("budgets", result) for result in _budgets(site)),
    ]


def _quota(cluster: Cluster, backend: Backend) -> Iterator[Result]:
    if backend.can(Capability.LOCAL_QUEUES):
        yield OK, "Kueue keeps the quota. See the check `queues`."
        return
    snapshot = cluster.snapshot()
    if trouble := cluster.trouble(QUOTA_SUBTREES):
        yield WARNING, f"Our dispatcher admits nothing while {trouble}"
        return
    forest, problems = snapshot.forest, quota_problems(snapshot)
    for problem in problems:
        yield WARNING if problem.warning else FAILED, problem.message
    if fault := backend.team_fault(sorted(forest.teams)):
        yield FAILED, fault
    for tree in forest.binding:
        if DEFAULT_TEAM not in tree.leaves:
            yield (
                WARNING,
                f'Tree "{tree.name}" has no leaf "{DEFAULT_TEAM}", '
                "so work with no team is refused. Add one.",
            )
    if not forest.trees:
        yield OK, "No quota tree, so only capacity limits."
    elif not problems:
        yield OK, f"Teams: {', '.join(sorted(forest.teams))}."


def _deleted_teams(site: Site) -> Iterator[str]:
    """Report each team that no longer exists, though its admitted work still has GPUs."""
    kueue, cluster = site.backend.can(Capability.LOCAL_QUEUES), site.cluster
    if cluster.trouble(LOCAL_QUEUES) if kueue else cluster.trouble(QUOTA_SUBTREES):
        return
    held: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for team, workload, amounts in _without_a_queue(site) if kueue else _without_a_leaf(site.state):
        if gpus := cluster.settings.gpu_count(amounts):
            held[team][workload.key] = gpus
    what = "a LocalQueue" if kueue else "a leaf of the quota tree"
    for team, work in sorted(held.items()):
        more = f" and {len(work) - _LISTED} more" if len(work) > _LISTED else ""
        yield (
            f'Team "{team}" is not {what}, but holds {plural(sum(work.values()), "GPU")}: '
            f"{', '.join(sorted(work)[:_LISTED])}{more}. Put the team back, or stop that work."
        )


def _without_a_leaf(state: ClusterState) -> Iterator[tuple[str, Workload, Resources]]:
    forest = state.snapshot.forest
    for one in state.allocations.values():
        gone = {leaf for tree, leaf in one.owner.leaves if leaf not in forest.trees[tree].leaves}
        # Its whole tree may have gone with it.
        gone |= {leaf for _, leaf in one.workload.admission.teams if leaf not in forest.teams}
        yield from ((team, one.workload, one.charge) for team in gone)


def _without_a_queue(site: Site) -> Iterator[tuple[str, Workload, Resources]]:
    for workload in (submission.workload for submission in site.backend.submissions()):
        team = workload.submitter.labels.get(QUEUE_LABEL)
        if team and workload.phase.admitted and team not in site.backend.teams(workload.namespace):
            yield team, workload, workload.request.demand


def _reservation_warnings(cluster: Cluster, backend: Backend, snapshot: Snapshot) -> Iterator[str]:
    now, reservable = time.time(), Reservable(snapshot)
    for one in cluster.records(RESERVATIONS):
        title, record = f"Reservation {one.meta.name}", one.reservation
        if backend.lacks(Capability.RESERVATIONS):
            yield f"{title} is ignored under {backend.title}. Delete it, or set `backend: builtin`."
        elif one.status.state == ReservationState.REFUSED:
            yield f"{title} is refused. {one.status.message}"
        elif not one.checked:
            yield (
                f"{title}: {reserving.UNCHECKED} Let the dispatcher read reservations and "
                f"update their status, as the chart does."
            )
        elif (
            record
            and (why := refusal(record, snapshot, now, reservable))
            and not isinstance(why, Over)
        ):
            yield f"{title} can no longer be kept. {reserving.refused(record, why)}"


def _budgets(site: Site) -> Iterator[Result]:
    backend, snapshot, now = site.backend, site.state.snapshot, time.time()
    if backend.lacks(Capability.BUDGETS):
        for name in sorted(one.meta.name for one in site.cluster.records(BUDGETS)):
            ignored = f"Budget {name} is ignored under {backend.title}."
            yield WARNING, f"{ignored} Delete it, or set `backend: builtin`."
        return
    if trouble := site.cluster.trouble(BUDGETS):
        fix = "Upgrade the chart, or grant list and watch on budgets in our namespace."
        yield FAILED, f"A process with these rights starts no GPU work: {trouble} {fix}"
    reservable = Reservable(replace(snapshot, scale_up=True))
    for one in (one for one in snapshot.budgets if now < one.until):
        title = f"Budget {one.name}"
        if one.fault:
            yield FAILED, f"{title}: {budgeting.terms(one, now)}"
        elif why := unknown_name(one.team, one.model, snapshot, reservable):
            yield WARNING, f"{title} limits nothing. {reserving.unknown(why)}"
        elif near := next(filter(budgeting.is_nearly_spent, accounts(site.state, one, now)), None):
            yield WARNING, f"{title}: {budgeting.nearly_spent(near)}"
