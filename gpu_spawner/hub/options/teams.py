"""A user's teams, and their quota.

Teams come from hub groups or the admin's config. A request only picks one of them.
"""

from collections.abc import Iterator

from jupyterhub.utils import maybe_future

from gpu_spawner.core.messages import gpu_choice, users
from gpu_spawner.core.model.resources import model_of
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.quota.owner import TEAM_LABEL
from gpu_spawner.core.quota.tree import QuotaNode, Tree
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.formats.kueue.configuration import LOCAL_QUEUES
from gpu_spawner.formats.kueue.workload import QUEUE_LABEL
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.kube.cluster import Cluster


async def teams_of(spawner: SpawnerBase, known: set[str]) -> list[str]:
    queues = _queues_by_group(spawner.context.queue.cluster, spawner.namespace, known)
    if spawner.teams is None:
        return sorted({queues.get(group, group) for group in spawner.user_group_names()} & known)
    teams = await maybe_future(spawner.teams(spawner)) if callable(spawner.teams) else spawner.teams
    return list(dict.fromkeys(queues.get(team, team) for team in teams or ()))


def _queues_by_group(cluster: Cluster, namespace: str, known: set[str]) -> dict[str, str]:
    """Kueue has no LocalQueue named "ML Lab", so one of another name says that it is for them."""
    return {
        one.group: one.name
        for one in cluster.records(LOCAL_QUEUES)
        if one.namespace == namespace and one.name in known
        if one.group and one.group not in known
    }


def team_of(workload: Workload) -> str:
    """The team that it was submitted for."""
    return workload.submitter.labels.get(QUEUE_LABEL) or workload.submitter.labels.get(
        TEAM_LABEL, ""
    )


def pick_team(teams: list[str], asked: object, remembered: object = None) -> str:
    """The team asked for, else the remembered one, else the first. "" is the default team."""
    if asked and asked not in teams:
        yours = f"one of your teams: {', '.join(teams)}" if teams else "left out: you have no team"
        raise Refusal(f'The option "team" must be {yours}.')
    return next(
        (team for team in (asked, remembered, *teams) if team in teams and isinstance(team, str)),
        "",
    )


def describe_quota(allocations: Allocations, workload: Workload) -> str:
    """Say what its team uses of its quota: in all, and of each model that has its own."""
    snapshot = allocations.snapshot
    if snapshot.quota_unseen:
        return ""
    sentences: list[str] = []
    for name, leaf in allocations.state.owner_of(workload).leaves:
        tree = snapshot.forest.trees[name]
        if leaf in tree.leaves:
            sentences += _uses(allocations, workload, tree, tree.nodes[leaf])
    return " ".join(dict.fromkeys(sentences))


def _uses(
    allocations: Allocations, workload: Workload, tree: Tree, team: QuotaNode
) -> Iterator[str]:
    snapshot, used, hard = allocations.snapshot, allocations.ledger.used(team), tree.limits(team)
    totals = sorted(name for name in tree.resources if not model_of(name))
    totals = list(filter(snapshot.settings.is_gpu, totals)) or totals[:1]
    shown = [name for name in totals if workload.request.demand[name]][:1] or totals[:1]
    # Only our own dispatcher holds a team to its quota on a model.
    shown += sorted(filter(model_of, team.amounts)) if snapshot.sets_model_affinity else ()
    for resource in shown:
        quota, model = team.amounts[resource], model_of(resource)
        if quota or used[resource] or not model:
            yield users.team_use(team.name, resource, used[resource], quota, hard)
        elif hard:
            yield gpu_choice.not_for_team(model)
