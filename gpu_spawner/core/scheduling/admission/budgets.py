"""Budgets: what has been spent, what new work may have, and when running work must stop.

Admission reads only the Budget's own sums and the work that runs. Admitted work counts for the rest
of its time limit, so work that starts together cannot overspend.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from gpu_spawner.core.model.budget import HOUR, Account, Balance, Budget, Charge, Spending
from gpu_spawner.core.model.reservation import Window
from gpu_spawner.core.model.verdict import Blind, Outcome, OverBudget, Unseen, Verdict
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.quota.owner import Owner
from gpu_spawner.core.scheduling.endings import Cause, Ending
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState, gpus_under, payer_of
from gpu_spawner.core.scheduling.state.shape import Shape, Waiter
from gpu_spawner.core.scheduling.time_limits import SHUTDOWN

_UNUSED = Account()
_NO_CHARGES: frozenset[Charge] = frozenset()
# No work is started for less than this, unless that is a tenth of the whole budget.
_SHORTEST_RUN = 60
_LONGEST_RUN = 2**31 - 1  # that a status can hold
_ROUNDING = 1e-3


# What has been spent


def balances(state: ClusterState, team: str, user: str, now: float) -> list[Balance]:
    """Return how each budget in force stands for one user of a team, the least left first."""
    budgets = (one for one in state.snapshot.budgets_by_team.get(team, ()) if now < one.until)
    found = (balance(state, one, one.account_of(user), now) for one in budgets)
    return sorted(found, key=lambda one: one.left)


def accounts(state: ClusterState, budget: Budget, now: float) -> list[Balance]:
    """Return a whole budget: the team's one balance, or one for each user who has used any."""
    if not budget.each_user:
        return [balance(state, budget, budget.account_of(""), now)]
    users = budget.spending.accounts.keys() | state.charges.get(budget.name, {}).keys()
    found = (balance(state, budget, user, now) for user in sorted(users))
    return [one for one in found if one.used or one.set_aside]


def balance(state: ClusterState, budget: Budget, user: str, now: float) -> Balance:
    charges = state.charges.get(budget.name, {}).get(user, _NO_CHARGES)
    period, most = budget.period(now), max(0, budget.until - now)
    used = _used(budget.spending, user, charges, period, now, watched=False)
    rests = [
        (gpus, began + limit - now if placed else limit)
        for _, gpus, began, limit, placed in charges
        if limit
    ]
    set_aside = sum([gpus * (rest if rest < most else most) for gpus, rest in rests if rest > 0])
    found = Balance(budget, user, period, used / HOUR, set_aside / HOUR)
    # Work with no limit starts uncut if the hours last until the budget ends. Otherwise it ran
    # before the budget was made, and `overrun` stops it when it must.
    endless = sum(one.gpus for one in charges if not one.time_limit)
    if endless and (needed := endless * most / HOUR) <= found.left + _ROUNDING:
        return replace(found, set_aside=found.set_aside + needed)
    return found


def metered(state: ClusterState, budget: Budget, now: float, watched: bool = True) -> Budget:
    """Return the budget with the rates of the work that runs now, or itself if none has changed.

    Work that has gone is taken to have run until now. Unless the cluster was `watched` all the
    while, that is no later than its time limit.
    """
    spending, period = budget.spending, budget.period(now)
    running = state.charges.get(budget.name, {}) if now < budget.until else {}
    changed = {user for user in running if user not in spending.accounts}
    changed.update(
        user
        for user, one in spending.accounts.items()
        if one.charges != running.get(user, _NO_CHARGES)
    )
    if not changed:
        return budget
    kept = {u: one for u, one in spending.accounts.items() if one.charges or one.at >= period.start}
    for user in sorted(changed):
        charges = running.get(user, _NO_CHARGES)
        kept[user] = Account(_used(spending, user, charges, period, now, watched), now, charges)
    return replace(budget, spending=Spending(now, kept))


def _used(
    spending: Spending,
    user: str,
    charges: frozenset[Charge],
    period: Window,
    now: float,
    watched: bool,
) -> float:
    """Return an account's GPU-seconds in this period, given the `charges` that it has now."""
    total, at, recorded = spending.accounts.get(user, _UNUSED)
    total = total if at >= period.start else 0
    if not (recorded or charges):
        return total
    until = min(now, period.end)

    def spent(gpus: int, since: float, end: float = math.inf) -> float:
        return gpus * max(0, min(end, until) - max(since, period.start))

    total += spent(sum([one.gpus for one in recorded if one.placed]), at)
    gone = {one.uid: one for one in recorded - charges}
    for one in charges - recorded:
        if one.uid in gone and gone[one.uid].began >= one.began:
            was = gone.pop(one.uid)
            # It got its nodes just now, or at some time since its admission.
            since = now if was.placed or watched else one.began
        else:
            # The record would have it if it had begun earlier. A pod that has just outlived its
            # wrapper has no beginning of its own.
            since = max(one.began or now, spending.at)
        total += spent(one.gpus * one.placed, since)
    for one in () if watched else gone.values():
        total -= spent(one.gpus * one.placed, max(at, one.ends))
    return total


# What new work may have, and when running work must stop


class Choice(NamedTuple):
    """What budgets leave to a waiting workload."""

    shape: Shape  # with only the flavors that it can pay for
    uncut: Shape | None = None  # with those in which it would have all its time, if only some are
    held: Verdict | None = None  # if it can pay for none


class Budgets:
    """The balances of one pass, less what that has given out."""

    def __init__(self, state: ClusterState, now: float) -> None:
        self._state, self._now, snapshot = state, now, state.snapshot
        self._by_team = snapshot.budgets_by_team
        self._unseen = snapshot.budgets_unseen if snapshot.keeps_budgets else ""
        self.exist = bool(self._by_team or self._unseen)
        self._balances: dict[tuple[str, str], Balance] = {}  # by budget and user
        self._run_out: dict[tuple[str, str], float] = {}  # likewise

    def bind(self, waiter: Waiter) -> bool:
        """Return whether a budget could hold this work back."""
        workload, shape, owner, _ = waiter
        if not (self.exist and shape.gpus) or workload.is_model_server or workload.request.spare:
            return False
        return bool(self._unseen) or not self._by_team.keys().isdisjoint(owner.teams)

    def choice(self, waiter: Waiter) -> Choice:
        shape, feasible = waiter.shape, self._state.feasible
        if not self.bind(waiter):
            return Choice(shape)
        if self._unseen:
            return Choice(shape, held=Verdict(Outcome.UNKNOWN, Unseen(Blind.QUOTA, self._unseen)))
        flavors = feasible.flavors(shape)
        shorts = {one: self.shortfall(waiter, one) for one in flavors}
        if not any(shorts.values()):
            return Choice(shape)
        if len(flavors) > 1 and feasible.could_start(shape):
            shorts = {one: short for one, short in shorts.items() if feasible.could_start(one)}
        paid = [
            one for one, short in shorts.items() if not short or (short.fits and short.flexible)
        ]
        if not paid:
            best = max(filter(None, shorts.values()), key=lambda short: short.fits)
            return Choice(shape, held=Verdict(Outcome.WAITS_FOR_QUOTA, best))
        uncut = [one for one in paid if not shorts[one]]
        return Choice(
            shape if len(paid) == len(flavors) else self._state.narrowed(shape, paid),
            self._state.narrowed(shape, uncut) if 0 < len(uncut) < len(paid) else None,
        )

    def shortfall(self, waiter: Waiter, flavor: Shape) -> OverBudget | None:
        """Return the budget that leaves the flavor least time, if that is less than its limit."""
        workload, least, found = waiter.workload, flavor.time_limit or math.inf, None
        paying = self._paying(workload, waiter.owner, flavor.demand) if self.bind(waiter) else ()
        for one, gpus in paying:
            if (seconds := self._seconds_left(one, gpus)) < least:
                least, found = seconds, (one, gpus)
        if not found:
            return None
        one, gpus = found
        is_worth_starting = least >= min(_SHORTEST_RUN, one.hours * HOUR / gpus / 10)
        fits = int(min(least, _LONGEST_RUN)) if is_worth_starting else 0
        flexible = workload.request.flexible or not workload.request.time_limit
        return OverBudget(one, gpus, flavor.time_limit, fits, flexible)

    def take(self, waiter: Waiter, flavor: Shape) -> OverBudget | None:
        """Set the hours aside for work that is given room, and return what cuts its time short."""
        if not self.bind(waiter):
            return None
        cut = self.shortfall(waiter, flavor)
        seconds = cut.fits if cut else flavor.time_limit or math.inf
        for one, gpus in self._paying(waiter.workload, waiter.owner, flavor.demand):
            hours = one.set_aside + gpus * min(seconds, one.budget.until - self._now) / HOUR
            self._balances[one.budget.name, one.user] = replace(one, set_aside=hours)
        return cut

    def more_time(self, key: str) -> float:
        """Return how many seconds budgets would let this running workload add to its limit."""
        held = self._state.allocations.get(key)
        if not held or (self._unseen and self._state.snapshot.settings.gpus(held.charge)):
            return 0
        rest = max(0, (held.workload.ends_at or self._now) - self._now)
        paying = self._paying(held.workload, held.owner, held.charge)
        return min((self._seconds_left(one, gpus, rest) for one, gpus in paying), default=math.inf)

    def overrun(self, key: str) -> Ending | None:
        """Return when running work must stop, if a budget would run out before its time limit.

        That takes a budget that was made or lowered while work ran, or a model server's use.
        """
        held = self._state.allocations.get(key) if self.exist else None
        if not held or held.workload.is_model_server or held.workload.admission.extended:
            return None
        at, name = math.inf, ""
        for one, _ in self._paying(held.workload, held.owner, held.charge):
            if (account := (one.budget.name, one.user)) not in self._run_out:
                charges = self._state.charges.get(one.budget.name, {}).get(one.user, ())
                self._run_out[account] = _runs_out(
                    (one.hours - one.used) * HOUR, charges, self._now
                )
            if self._run_out[account] < min(at, one.period.end) and not one.budget.fault:
                at, name = self._run_out[account], one.budget.name
        if at + SHUTDOWN >= (held.workload.ends_at or math.inf):
            return None
        # In whole seconds, so that each pass finds the same.
        return Ending(Cause.OVER_BUDGET, math.floor(at + _ROUNDING), name)

    @property
    def due(self) -> float:
        """When a budget next renews or ends."""
        budgets = self._state.snapshot.budgets if self.exist else ()
        ends = (one.period(self._now).end for one in budgets if self._now < one.until)
        return min(ends, default=math.inf)

    def _seconds_left(self, one: Balance, gpus: int, after: float = 0) -> float:
        """Return how long the balance pays for so many GPUs. Time after its end is free."""
        seconds = one.left * HOUR / gpus + _ROUNDING
        return math.inf if self._now + after + seconds >= one.budget.until else seconds

    def _paying(
        self, workload: Workload, owner: Owner, demand: Mapping[str, int]
    ) -> Iterator[tuple[Balance, int]]:
        """Yield each balance that would pay for this demand, and for how many GPUs."""
        user, settings = payer_of(workload, owner), self._state.snapshot.settings
        for team in owner.teams:
            for budget in self._by_team.get(team, ()):
                if self._now < budget.until and (gpus := gpus_under(budget, demand, settings)):
                    if (key := (budget.name, budget.account_of(user))) not in self._balances:
                        self._balances[key] = balance(self._state, budget, key[1], self._now)
                    yield self._balances[key], gpus


def _runs_out(gpu_seconds: float, charges: Iterable[Charge], now: float) -> float:
    """Return when this work will have used so much, if each runs to its time limit."""
    ending: defaultdict[float, int] = defaultdict(int)
    for one in charges:
        ending[one.ends] += one.gpus if one.placed and one.ends > now else 0
    at, rate = now, sum(ending.values())
    for end, gpus in sorted(ending.items()):
        if gpus and rate * (end - at) > gpu_seconds:
            return at + max(0, gpu_seconds) / rate
        if gpus:
            at, rate, gpu_seconds = end, rate - gpus, gpu_seconds - rate * (end - at)
    return math.inf
