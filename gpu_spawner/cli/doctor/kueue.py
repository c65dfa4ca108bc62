"""Whether Kueue runs, and whether the namespace's queues can admit a server."""

from collections.abc import Iterator
from contextlib import suppress

from gpu_spawner.cli.doctor.site import FAILED, OK, WARNING, Finding, Result, Site
from gpu_spawner.core.model.resources import MEMORY
from gpu_spawner.core.quota.cohorts import Member
from gpu_spawner.core.quota.tree import DEFAULT_TEAM
from gpu_spawner.formats.kind import Resource
from gpu_spawner.formats.kueue.configuration import (
    CLUSTER_QUEUES,
    KUEUE,
    KUEUE_CONFIGS,
    KUEUE_LEASE,
    KUEUE_NAMESPACE,
    LOCAL_QUEUES,
    LocalQueue,
)
from gpu_spawner.kube.client import ApiError
from gpu_spawner.queue.backends.kueue import Kueue
from gpu_spawner.queue.backends.kueue_quota import (
    local_queue,
    no_local_queue,
    not_covered,
    uncovered,
)

_LIMIT_RANGES = Resource("v1", "LimitRange", "limitranges")


async def check(site: Site) -> list[Finding]:
    if not isinstance(kueue := site.backend, Kueue):
        return []
    problems = [*_default_team(site, kueue), *_queues(site, kueue, await _requests(site, kueue))]
    teams = ", ".join(sorted(kueue.teams(site.namespace)))
    return [
        ("kueue", await _running(kueue, site.namespace)),
        *(("queues", result) for result in problems or [(OK, f"Teams: {teams}.")]),
    ]


async def _running(kueue: Kueue, namespace: str) -> Result:
    if fault := kueue.fault(namespace):
        return FAILED, fault
    if lease := kueue.lease:
        return OK, f"{lease.holder} holds its Lease in namespace {lease.namespace}."
    # Kueue may run with no election, but only its own process serves this API.
    with suppress(ApiError):
        await kueue.cluster.client.resources(f"visibility.{KUEUE}")
        return OK, "Its visibility API answers."
    return FAILED, (
        f"Kueue is not running: no Lease {KUEUE_LEASE} was found, and its visibility API "
        f"does not answer. Look at `kubectl -n {KUEUE_NAMESPACE} get pods`."
    )


def _default_team(site: Site, kueue: Kueue) -> Iterator[Result]:
    namespace, teams = site.namespace, kueue.teams(site.namespace)
    team = local_queue(kueue.cluster.settings, namespace)
    if DEFAULT_TEAM in teams:
        yield (
            FAILED if site.hubs else WARNING,
            f"LocalQueue {namespace}/{DEFAULT_TEAM} takes every unlabelled pod and Deployment in "
            f"its namespace. That breaks `helm upgrade` of a hub, and sends servers with no GPU "
            f"to a flavor's nodes. Create it under another name, give that name first in the "
            f"setting `namespaces`, and delete this one.",
        )
    elif team not in teams:
        # A site where everybody has a team needs no default one.
        is_needed = team != DEFAULT_TEAM or not teams
        yield FAILED if is_needed else WARNING, no_local_queue(namespace, team, teams)


async def _requests(site: Site, kueue: Kueue) -> set[str]:
    """The resources other than GPUs that the namespace's servers request."""
    # Until a hub says otherwise, its servers request memory, as Zero to JupyterHub's do.
    found = {name for hub in site.hubs for name in hub.requests} if site.hubs else {MEMORY}
    with suppress(ApiError):
        for one in await kueue.cluster.client.select(_LIMIT_RANGES, site.namespace):
            for limit in one["spec"].get("limits") or ():
                found.update(limit.get("defaultRequest", ()))
    return {name for name in found if not kueue.cluster.settings.is_gpu(name)}


def _queues(site: Site, kueue: Kueue, requests: set[str]) -> Iterator[Result]:
    cluster = kueue.cluster
    if trouble := cluster.trouble(CLUSTER_QUEUES):
        yield WARNING, f"ClusterQueues cannot be checked: {trouble}"
        return
    users: dict[str, list[LocalQueue]] = {}
    for local in sorted(cluster.records(LOCAL_QUEUES), key=lambda one: one.name):
        if local.namespace == site.namespace:
            users.setdefault(local.cluster_queue, []).append(local)
    for name, local_queues in users.items():
        queue = cluster.watch(CLUSTER_QUEUES).records.get(name)
        if queue is None:
            key = f"{site.namespace}/{local_queues[0].name}"
            yield (
                FAILED,
                f"LocalQueue {key} names ClusterQueue {name}, which is missing. Create it.",
            )
        elif stopped := queue.stopped or next((q.stopped for q in local_queues if q.stopped), ""):
            yield FAILED, stopped
        elif lacking := _lacking(site, kueue, queue, requests):
            unread = (
                f" If Kueue is set to leave that out, let this command read its ConfigMap "
                f"{KUEUE_CONFIGS.name}."
            )
            yield FAILED, not_covered(queue, lacking) + ("" if kueue.config else unread)


def _lacking(site: Site, kueue: Kueue, queue: Member, requests: set[str]) -> list[str]:
    """A team may be meant to have only some kinds of GPU, so any one kind will do."""
    snapshot, config = site.state.snapshot, kueue.config

    def lacks(resources: set[str]) -> list[str]:
        return uncovered(queue, filter(config.must_cover, resources) if config else resources)

    gpus = {name for node in snapshot.nodes for name in snapshot.settings.gpus(node.allocatable)}
    gpus -= snapshot.dra_resources
    return lacks(requests | gpus if len(lacks(gpus)) == len(gpus) else requests)
