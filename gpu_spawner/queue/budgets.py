"""Making, changing, topping up and listing budgets, for the command line and the hub alike."""

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from gpu_spawner.core.messages import budgeting, reserving
from gpu_spawner.core.model.budget import SHARED, Balance, Budget
from gpu_spawner.core.model.spelling import suggest
from gpu_spawner.core.quota.tree import DEFAULT_TEAM
from gpu_spawner.core.scheduling.admission.budgets import Budgets, accounts, balance
from gpu_spawner.core.scheduling.reservations.limits import Reservable, unknown_name
from gpu_spawner.core.scheduling.state.cluster_state import Changes, ClusterState
from gpu_spawner.formats.budget import BUDGETS, MOST_HOURS, BudgetObject, manifest
from gpu_spawner.formats.kind import FieldError, Json, seconds
from gpu_spawner.kube.client import ApiError, retry_on_conflict
from gpu_spawner.queue.backends.base import Capability
from gpu_spawner.queue.client import Queue
from gpu_spawner.queue.custom_resources import CustomResources, Refused
from gpu_spawner.queue.records import QueueError

_OBJECTS = CustomResources(BUDGETS, Capability.BUDGETS, "grant-2027")
_DIGITS = 4  # of an hour, which is a third of a second

cancel = _OBJECTS.cancel


@dataclass(frozen=True, slots=True)
class AccountSummary:
    """One user's part of a budget. The field names here and below are those of the JSON."""

    user: str  # empty for model servers, and for work whose user nobody vouches for
    hours: float
    used: float
    set_aside: float
    left: float
    nearly_spent: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class BudgetSummary:
    """A budget as it is shown. Amounts are GPU-hours in the present period."""

    name: str
    hours: float  # with top-ups. Under `each_user`, what each has
    used: float  # by the whole team, as is `set_aside`
    renews: float | None
    set_aside: float
    left: float | None  # None under `each_user`
    nearly_spent: bool  # under `each_user`, whether anybody's is
    team: str
    each_user: bool
    model: str
    every: str
    time_zone: str
    ends_at: float | None
    ended: bool
    fault: str
    message: str
    users: list[AccountSummary]  # those who have used any or had a top-up, the most used first
    stops: list[str] = field(default_factory=list)  # only in the answer to a change


class _Edit(NamedTuple):
    spec: Json
    says: Callable[[ClusterState, Budget], str]  # given both as they will be


def summaries(state: ClusterState, now: float) -> list[BudgetSummary]:
    """Return all budgets, by name."""
    return [_summary(state, one, now) for one in state.snapshot.budgets]


async def current(queue: Queue, namespace: str, name: str = "") -> list[BudgetSummary]:
    """Return all budgets or the one of this name, or raise QueueError."""
    state = await _OBJECTS.state(queue, namespace)
    budgets = [_OBJECTS.get(queue, name).budget] if name else state.snapshot.budgets
    return await queue.worker.run(lambda: [_summary(state, one, time.time()) for one in budgets])


def binding(
    found: Iterable[BudgetSummary], teams: Collection[str], user: str
) -> list[BudgetSummary]:
    """Return the budgets that bind a user, with nothing of other users or of an admin's faults."""

    def own(one: BudgetSummary) -> BudgetSummary:
        if not one.each_user:
            return one
        unused = AccountSummary(user, one.hours, 0, 0, one.hours, False)
        mine = next((account for account in one.users if account.user == user), unused)
        return replace(
            one,
            hours=mine.hours,
            used=mine.used,
            set_aside=mine.set_aside,
            left=mine.left,
            nearly_spent=mine.nearly_spent,
            users=[],
        )

    unchecked = "It cannot be checked. Tell your hub's admin."
    return [
        replace(own(one), left=0, fault=unchecked, message=unchecked) if one.fault else own(one)
        for one in found
        if one.team in teams and not one.ended
    ]


async def save(
    queue: Queue,
    namespace: str,
    name: str,
    fields: Json,
    *,
    exists: bool | None = None,
    zone: str = "",
    dry_run: bool = False,
) -> BudgetSummary:
    """Make a budget, or change these fields of its spec. Raise FormatError or a QueueError.

    `exists` says which of the two is meant, if only one is. `zone` is the default for a new one.
    """
    names = [one.meta.name for one in queue.cluster.records(BUDGETS)]

    def edit(old: BudgetObject | None, now: float) -> _Edit:
        if old and exists is False:
            raise Refused(f'There is a budget "{name}" already. Top it up, or use another name.')
        if exists:
            old = old or _OBJECTS.get(queue, name)
        elif not old and "team" not in fields and (hint := suggest(name, names)):
            raise Refused(f'There is no budget "{name}".{hint} A new one needs a team.')
        spec = msgspec.to_builtins(old.spec) if old else {"timeZone": zone}

        def says(state: ClusterState, new: Budget) -> str:
            said = [budgeting.terms(new, now)]
            if old and old.budget.scope != new.scope and old.budget.spending.accounts:
                said.append(budgeting.STARTS_AGAIN)
            elif not new.each_user:
                said.append(budgeting.standing(balance(state, new, SHARED, now)))
            if new.team != DEFAULT_TEAM and not state.snapshot.forest.binding:
                said.append(budgeting.NO_TREE)
            return " ".join(said)

        return _Edit(spec | fields, says)

    if name not in names:
        _OBJECTS.check_name(name)
    return await _write(queue, namespace, name, edit, dry_run)


async def top_up(
    queue: Queue, namespace: str, name: str, hours: float, user: str = "", *, dry_run: bool = False
) -> BudgetSummary:
    """Add hours for everybody or for one user. If the budget renews, they last until it does."""
    if not 0 < hours <= MOST_HOURS:
        raise FieldError("hours", "say how many GPU-hours to add, such as 100 or 2.5.")

    def edit(old: BudgetObject | None, now: float) -> _Edit:
        old = old or _OBJECTS.get(queue, name)
        budget, spec = old.budget, msgspec.to_builtins(old.spec)
        if now >= budget.until:
            raise Refused(f'Budget "{name}" has ended, and limits nobody. Give it a later end.')
        if user and not budget.each_user:
            raise FieldError("user", f'all of team {budget.team} shares "{name}". Name no user.')
        if budget.every or user:
            # Our clock may be behind the API server's, by which the first period begins.
            at = datetime.fromtimestamp(max(int(now), budget.created), UTC).isoformat()
            more = {"hours": hours, "at": at, "user": user}
            began = budget.period(now).start
            kept = [one for one in old.spec.top_ups if seconds(one.at) >= began]
            spec["topUps"] = [*msgspec.to_builtins(kept), more]
        elif not budget.fault:
            spec["hours"] = round(budget.hours + hours, 9)

        def says(state: ClusterState, new: Budget) -> str:
            said = budgeting.topped_up(balance(state, new, user, now), hours)
            known = {one.user for one in accounts(state, new, now)}
            if user and user not in known:
                said += f" Nobody of that name has used this budget yet.{suggest(user, known)}"
            return said

        return _Edit(spec, says)

    return await _write(queue, namespace, name, edit, dry_run)


async def _write(
    queue: Queue,
    namespace: str,
    name: str,
    edit: Callable[[BudgetObject | None, float], _Edit],
    dry_run: bool,
) -> BudgetSummary:
    """Write the spec against the version that it was made from, so that no top-up is lost."""
    state, client = await _OBJECTS.state(queue, namespace), queue.cluster.client

    @retry_on_conflict
    async def write() -> BudgetSummary:
        found, now = await client.get(BUDGETS.resource, client.namespace, name), time.time()
        old = BUDGETS.from_json(found) if found else None
        if old and not old.readable:
            raise Refused(f"Budget {name}: {old.fault} Use kubectl to edit it, or cancel it.")
        spec, says = edit(old, now)
        document = manifest(name, client.namespace, spec, now)
        document = found | {"spec": document["spec"]} if found else document
        new = BUDGETS.from_json(document).budget
        new = new if old else replace(new, created=now)
        was = old.budget if old else None
        summary = await queue.worker.run(_checked, state, was, new, says, now)
        if not dry_run:
            store = client.replace if found else client.create
            queue.cluster.watch(BUDGETS).assume(await store(BUDGETS.resource, document))
        return summary

    try:
        summary = await write()
    except ApiError as error:
        raise QueueError(error.advice) from error
    if queue.cluster.dispatcher(namespace):
        return summary
    return replace(summary, message=f"{summary.message} {budgeting.NO_DISPATCHER}")


def _checked(
    state: ClusterState,
    old: Budget | None,
    new: Budget,
    says: Callable[[ClusterState, Budget], str],
    now: float,
) -> BudgetSummary:
    """Return the budget as it will stand, with the running work that it will stop."""
    snapshot = state.snapshot
    # A model whose nodes are away must not get in the way of a top-up.
    team = "" if old and old.team == new.team else new.team
    model = "" if old and old.model == new.model else new.model
    if why := unknown_name(team, model, snapshot, Reservable(replace(snapshot, scale_up=True))):
        raise FieldError(why.what, reserving.unknown(why))
    made = state.after(replace(snapshot, budgets=[new]), Changes())
    overrun = Budgets(made, now).overrun
    ends = sorted((ending.at, key) for key in made.allocations if (ending := overrun(key)))
    stops = [budgeting.stopped(new, made.allocations[key].workload, at, now) for at, key in ends]
    return replace(_summary(made, new, now), message=says(made, new), stops=stops)


def _summary(state: ClusterState, budget: Budget, now: float) -> BudgetSummary:
    in_force, found = now < budget.until, accounts(state, budget, now)
    common = balance(state, budget, SHARED, now)
    users: list[AccountSummary] = []
    if budget.each_user:
        given = {one.user for one in budget.top_ups if one.user and one.at >= common.period.start}
        others = (balance(state, budget, u, now) for u in given - {one.user for one in found})
        users = [_account(one, in_force) for one in (*found, *others)]
    team = _account(common, in_force)
    return BudgetSummary(
        name=budget.name,
        hours=team.hours,
        used=round(sum(one.used for one in found), _DIGITS),
        renews=common.renews,
        set_aside=round(sum(one.set_aside for one in found), _DIGITS),
        left=None if budget.each_user else team.left,
        nearly_spent=any(one.nearly_spent for one in (users if budget.each_user else [team])),
        team=budget.team,
        each_user=budget.each_user,
        model=budget.model,
        every=budget.every.value,
        time_zone=str(budget.zone),
        ends_at=common.ends,
        ended=not in_force,
        fault=budget.fault,
        message=budgeting.terms(budget, now),
        users=sorted(users, key=lambda one: (-one.used, one.user)),
    )


def _account(one: Balance, in_force: bool) -> AccountSummary:
    used, set_aside, left = (round(part, _DIGITS) for part in (one.used, one.set_aside, one.left))
    warns = in_force and budgeting.is_nearly_spent(one)
    return AccountSummary(one.user, one.hours, used, set_aside, left, warns)
