"""What an admin is told of a budget. Times are in the budget's own zone."""

import math
from datetime import datetime, time

from gpu_spawner.core.model.budget import Balance, Budget
from gpu_spawner.core.model.workload import Workload

WARN_AT = 0.8  # of an account's hours
STARTS_AGAIN = "It now counts other work or another period, so its use starts again from 0."
NO_TREE = (
    'There is no quota tree, so a server is in the team "default" unless the hub\'s setting '
    "`teams` names another."
)
TO_UNBLOCK = (
    "`gpu-spawner budget NAME` shows that budget, and `--top-up HOURS` adds to it. Hours that are "
    "set aside for running work come back if that ends early."
)
NO_DISPATCHER = "No dispatcher is running, and until one is, nothing starts or is stopped."


def hours(count: float) -> str:
    """Return a number of hours to a tenth, or to two figures if it is less than one."""
    return f"{count:,.1f}".removesuffix(".0") if count >= 1 else f"{round(count, 4):.2g}"


def share_used(balance: Balance) -> float:
    """Return the share of its hours that is used. With no hours, there is nothing to warn of."""
    return balance.used / balance.hours if balance.hours and not balance.budget.fault else 0


def is_nearly_spent(balance: Balance) -> bool:
    """Return whether to warn of it. Hours that are only set aside may yet come back."""
    return share_used(balance) >= WARN_AT


def when(budget: Budget, moment: float) -> str:
    local = datetime.fromtimestamp(moment, budget.zone)
    return f"{local:%a} {local.day} {local:%b %Y %H:%M} {budget.zone}"


def terms(budget: Budget, now: float) -> str:
    """Return a sentence that says who has how many hours, and until when."""
    if budget.fault:
        return f"Its team's GPU work waits until it is put right or cancelled. {budget.fault}"
    whose = f"Each user of team {budget.team}" if budget.each_user else f"Team {budget.team}"
    has = "has" if now < budget.until else "had"
    said = f"{whose} {has} {_gpu_hours(budget.hours)}"
    said += f" on {budget.model}" if budget.model else ""
    said += f" every {budget.every} ({budget.zone})" if budget.every else ""
    if budget.until == math.inf:
        return f"{said}."
    last = datetime.fromtimestamp(budget.until - 1, budget.zone)
    end = f"the end of {last.day} {last:%b %Y}"
    if datetime.fromtimestamp(budget.until, budget.zone).time() != time.min:
        end = when(budget, budget.until)
    return f"{said} until {end}, and no limit from this budget after that."


def standing(balance: Balance) -> str:
    """Return a sentence that says what one account has used and has left."""
    used = f"{hours(balance.used)} of {hours(balance.hours)}"
    aside = f", {hours(balance.set_aside)} set aside for running work" if balance.set_aside else ""
    return f"Used: {used}{aside}. Left: {hours(balance.left)}."


def topped_up(balance: Balance, more: float) -> str:
    budget = balance.budget
    whose = balance.user or ("each user" if budget.each_user else f"team {budget.team}")
    lasts = f" until it renews on {when(budget, balance.renews)}" if balance.renews else ""
    return f"Added {_gpu_hours(more)}, so {whose} has {hours(balance.hours)} in all{lasts}."


def nearly_spent(balance: Balance) -> str:
    """Return the warning for a budget. It has no figure that changes as the period goes on."""
    budget = balance.budget
    most = f"has used {WARN_AT:.0%} or more of"
    used = f"Team {budget.team} {most} its {_gpu_hours(balance.hours)}."
    if budget.each_user:
        used = f"At least one user of team {budget.team} {most} their hours."
    renews = f"renews on {when(budget, balance.renews)}" if balance.renews else "does not renew"
    return f"{used} It {renews}. See `gpu-spawner budget {budget.name}`, which can also --top-up."


def stopped(budget: Budget, workload: Workload, at: float, now: float) -> str:
    """Return a line about running work that the budget will stop."""
    user = f" (user {workload.submitter.user})" if workload.submitter.user else ""
    soon = f"on {when(budget, at)}, after a warning" if at > now else "after a short warning"
    return f"{workload.title}{user} will be stopped {soon}."


def _gpu_hours(count: float) -> str:
    return f"{count:,.10g} GPU-hour{'' if count == 1 else 's'}"
