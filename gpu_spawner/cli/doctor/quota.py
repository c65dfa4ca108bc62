"""Whether the quota trees are sound, and the reservations can be kept."""

import time
from collections import defaultdict
from collections.abc import Iterator

from gpu_spawner.cli.doctor.site import FAILED, OK, WARNING, Finding, Result, Site
from gpu_spawner.core.messages import reserving
from gpu_spawner.core.messages.phrases import plural
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.quota.tree import DEFAULT_TEAM
from gpu_spawner.core.scheduling.queries.explain import quota_problems
from gpu_spawner.core.scheduling.reservations.limits import Over, Reservable, refusal
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats.appwrapper.quota_subtree import QUOTA_SUBTREES
from gpu_spawner.formats.kueue.configuration import LOCAL_QUEUES
from gpu_spawner.formats.kueue.workload import QUEUE_LABEL
from gpu_spawner.formats.reservation import RESERVATIONS, ReservationState
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.queue import Queue
from gpu_spawner.queue.backends.base import Backend
from gpu_spawner.queue.backends.mcad import unnameable

_LISTED = 5


async def check(site: Site) -> list[Finding]:
    unkept = _unkept(site.queue.cluster, site.backend, site.state.snapshot)
    return [
        *(("quota", result) for result in _quota(site.queue, site.backend)),
        *(("quota", (FAILED, text)) for text in _gone(site)),
        *(("reservations", (WARNING, text)) for text in unkept),
    ]


def _quota(queue: Queue, backend: Backend) -> Iterator[Result]:
    if backend.name == "kueue":
        yield OK, "Kueue keeps the quota. See the check `queues`."
        return
    snapshot = queue.cluster.snapshot()
    if trouble := queue.cluster.trouble(QUOTA_SUBTREES):
        yield WARNING, f"Our dispatcher admits nothing while {trouble}"
        return
    forest, problems = snapshot.forest, quota_problems(snapshot)
    for problem in problems:
        yield WARNING if problem.warning else FAILED, problem.message
    if backend.name == "mcad" and (fault := unnameable(sorted(forest.teams))):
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


def _gone(site: Site) -> Iterator[str]:
    """Each team that no longer exists, though work that was admitted for it still has GPUs."""
    kueue, cluster = site.backend.name == "kueue", site.queue.cluster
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


def _unkept(cluster: Cluster, backend: Backend, snapshot: Snapshot) -> Iterator[str]:
    now, reservable = time.time(), Reservable(snapshot)
    for one in cluster.records(RESERVATIONS):
        title, record = f"Reservation {one.meta.name}", one.reservation
        if backend.name in ("kueue", "mcad"):
            yield f"{title} is ignored under {backend.title}. Delete it, or set `backend: builtin`."
        elif one.status.state == ReservationState.REFUSED:
            yield f"{title} is refused. {one.status.message}"
        elif not one.checked:
            yield (
                f"{title}: {reserving.UNCHECKED} Upgrade the dispatcher, and let it read "
                f"reservations and update their status, as the chart does."
            )
        elif (
            record
            and (why := refusal(record, snapshot, now, reservable))
            and not isinstance(why, Over)
        ):
            yield f"{title} can no longer be kept. {reserving.refused(record, why)}"
