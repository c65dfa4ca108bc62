"""The budgets that bind a user's work, and how they stand. It is all read from caches."""

import time
from collections.abc import Iterable

from msgspec import Struct

from gpu_spawner.core.messages import budgets as words
from gpu_spawner.core.model.budget import Balance
from gpu_spawner.core.model.verdict import OverBudget
from gpu_spawner.core.model.workload import Submitter, Workload
from gpu_spawner.core.quota.owner import TEAM_LABEL
from gpu_spawner.core.scheduling.admission.budgets import Budgets, balances
from gpu_spawner.core.scheduling.endings import Ending
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState, payer_of
from gpu_spawner.formats.budget import BUDGETS
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.options.names import TEAM
from gpu_spawner.hub.options.teams import pick_team, team_of, teams_of
from gpu_spawner.hub.pod.user_pod import UserPod
from gpu_spawner.queue.backends.base import Backend, Capability, Submission

# A site's `teams` may ask a directory, and a status is polled every few seconds.
_TEAMS_HOLD_FOR = 5 * 60


class BudgetStatus(Struct, frozen=True):
    """One balance in a server's status. Amounts are in GPU-hours."""

    name: str
    team: str
    each_user: bool
    model: str | None
    hours: float
    used: float
    left: float
    set_aside: float  # the part of `left` that running work may still use
    renews: float | None
    ends: float | None
    summary: str
    message: str

    @classmethod
    def of(cls, balance: Balance) -> "BudgetStatus":
        budget, left = balance.budget, words.unused(balance)
        return cls(
            name=budget.name,
            team=budget.team,
            each_user=budget.each_user,
            model=budget.model or None,
            hours=balance.hours,
            used=round(balance.used, 3),
            left=round(left, 3),
            set_aside=round(left - balance.left, 3),
            renews=balance.renews,
            ends=balance.ends,
            summary=words.summary(balance),
            message=words.describe(balance),
        )


async def budgeting_backend(pod: UserPod) -> Backend | None:
    """Return the pod's back end, unless there is no budget for that to keep."""
    if not pod.queue.cluster.records(BUDGETS):
        return None
    backend = pod.queue.selection.last(pod.namespace)
    if not backend.usable:
        backend = await pod.queue.selection.choose(pod.namespace)
    return backend if backend.can(Capability.BUDGETS) else None


async def balances_of(pod: UserPod, teams: Iterable[str]) -> list[Balance]:
    """Return those of the pod's user in these teams, the least left first. "" is the default."""
    if not (backend := await budgeting_backend(pod)):
        return []
    state, now = await backend.state(pod.namespace), time.time()
    found = {}
    for team in teams:
        submitter = Submitter(pod.user, {**pod.labels, TEAM_LABEL: team})
        workload = Workload(pod.namespace, pod.name, submitter=submitter)
        owner = state.owner_of(workload)
        for charged in owner.teams:
            for one in balances(state, charged, payer_of(workload, owner), now):
                found[one.budget.name] = one
    return sorted(found.values(), key=lambda one: one.left)


async def balances_of_server(spawner: SpawnerBase) -> list[Balance]:
    """Return those of the team that it is in the queue for, or else that its user chose last."""
    pod = spawner.user_pod
    if not (backend := await budgeting_backend(pod)):
        return []
    if submission := pod.find():
        return await balances_of(pod, [team_of(submission.workload)])
    options = spawner.user_options if spawner.ready else spawner.record.accepted_options
    teams = await _known_teams(spawner, backend)
    return await balances_of(pod, [pick_team(teams, None, (options or {}).get(TEAM))])


async def _known_teams(spawner: SpawnerBase, backend: Backend) -> list[str]:
    until, teams = spawner.known_teams
    if callable(spawner.teams) and (spawner.pending or time.monotonic() < until):
        return teams
    spawner.known_teams = time.monotonic() + _TEAMS_HOLD_FOR, teams
    try:
        if callable(spawner.teams):  # as before the spawn page, since it may need what this sets
            await spawner.run_auth_state_hook(await spawner.user.get_auth_state())
        teams = await teams_of(spawner, backend.teams(spawner.namespace))
    except Exception:
        spawner.log.exception("GPUSpawner.teams failed for %s", spawner.user.name)
    spawner.known_teams = time.monotonic() + _TEAMS_HOLD_FOR, teams
    return teams


async def shortfall(backend: Backend, workload: Workload) -> OverBudget | None:
    """Return the budget that would cut the workload's time, or hold it back, if it had room now."""
    state = await backend.state(workload.namespace)
    return await backend.worker.run(_shortfall, state, workload, time.time())


def _shortfall(state: ClusterState, workload: Workload, now: float) -> OverBudget | None:
    """Each GPU model may have a budget of its own, and the work takes the one with most left."""
    budgets, waiter = Budgets(state, now), state.waiter(workload)
    flavors = filter(state.feasible.could_start, state.feasible.flavors(waiter.shape))
    found = [budgets.shortfall(waiter, flavor) for flavor in flavors]
    return max(filter(None, found), key=lambda one: one.fits, default=None) if all(found) else None


def budget_that_ends(submission: Submission | None) -> str:
    """Return the name of the budget from which admitted work has its time limit, if it does."""
    terms = submission.wrapper.status.terms if submission and submission.wrapper else None
    if not (submission and terms and terms.budget and submission.workload.phase.admitted):
        return ""
    return "" if terms.until else terms.budget.name


async def overrun(pod: UserPod, workload: Workload) -> Ending | None:
    """Return when a budget stops running work short of its time limit, as a lowered one does."""
    if not (backend := await budgeting_backend(pod)):
        return None
    budgets = Budgets(await backend.state(pod.namespace), time.time())
    return await backend.worker.run(budgets.overrun, workload.key)
