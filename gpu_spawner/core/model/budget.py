"""GPU-hours that a team, or each of its users, may spend once or in every week or month."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta, tzinfo
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from gpu_spawner.core.model.reservation import Window

HOUR = 3600
# The account of a whole team. Under `each_user`, that of all work with no user who is vouched for.
SHARED = ""


class Every(StrEnum):
    ONCE = ""
    WEEK = "week"
    MONTH = "month"


class Charge(NamedTuple):
    """One admission of a workload, as a budget counts it."""

    uid: str
    gpus: int
    began: float
    time_limit: float = 0  # 0 if it has none
    placed: bool = True  # as in the history, work costs nothing unless its pods get their nodes

    @property
    def ends(self) -> float:
        return self.began + (self.time_limit or math.inf)


class TopUp(NamedTuple):
    """More hours, in the period that holds the moment `at`."""

    hours: float
    at: float
    user: str = ""  # every account, if empty


class Account(NamedTuple):
    """What has been used as of one moment, and the work that has been adding to that since."""

    gpu_seconds: float = 0
    at: float = 0
    charges: frozenset[Charge] = frozenset()


@dataclass(frozen=True, slots=True)
class Spending:
    """What the dispatcher has metered. Like fair share's sums, it changes only with a rate."""

    at: float = 0  # it knows of all the work that had been admitted by then
    accounts: Mapping[str, Account] = field(default_factory=dict)  # by user, or `SHARED`


@dataclass(frozen=True, slots=True)
class Budget:
    name: str
    team: str
    hours: float  # GPU-hours, in each period and for each account
    every: Every = Every.ONCE
    until: float = math.inf  # from then on it neither counts nor binds
    each_user: bool = False
    model: str = ""  # any, if empty
    zone: tzinfo = UTC  # it renews at midnight on this zone's clocks
    created: float = 0
    fault: str = ""  # why it cannot be trusted. It then has nothing left, but stops nothing
    top_ups: tuple[TopUp, ...] = ()
    spending: Spending = field(default_factory=Spending, repr=False, hash=False)

    @property
    def scope(self) -> tuple[str, str, bool, str]:
        """What it counts, for whom and how often. Sums of another scope do not apply."""
        return self.team, self.model, self.each_user, self.every.value

    def account_of(self, user: str) -> str:
        return user if self.each_user else SHARED

    def period(self, now: float) -> Window:
        """Return the time in which the present hours may be spent, or the last if it has ended."""
        start, end = 0.0, math.inf
        if self.every:
            today = datetime.fromtimestamp(min(now, self.until - 1), self.zone)
            start, end = _calendar_period(self.every, today.toordinal(), self.zone)
        return Window(max(start, self.created), min(end, self.until))


@lru_cache(maxsize=256)
def _calendar_period(every: Every, ordinal: int, zone: tzinfo) -> tuple[float, float]:
    """Return the week or the month that holds this day, from one local midnight to another."""
    day = datetime.fromordinal(ordinal).replace(tzinfo=zone)
    if every is Every.WEEK:
        first = day - timedelta(days=day.weekday())
        return first.timestamp(), (first + timedelta(weeks=1)).timestamp()
    first = day.replace(day=1)
    return first.timestamp(), (first + timedelta(days=31)).replace(day=1).timestamp()


@dataclass(frozen=True, slots=True)
class Balance:
    """How one account of a budget stands at one moment. Amounts are in GPU-hours."""

    budget: Budget
    user: str  # or `SHARED`
    period: Window
    used: float
    set_aside: float  # for the rest of the time limits of admitted work

    @property
    def hours(self) -> float:
        hours = self.budget.hours
        for more, at, user in self.budget.top_ups:
            if user in ("", self.user) and self.period.start <= at < self.period.end:
                hours += more
        return hours

    @property
    def left(self) -> float:
        """What new work may have."""
        return 0 if self.budget.fault else max(0, self.hours - self.used - self.set_aside)

    @property
    def renews(self) -> float | None:
        return self.period.end if self.period.end < self.budget.until else None

    @property
    def ends(self) -> float | None:
        return self.budget.until if self.budget.until < math.inf else None
