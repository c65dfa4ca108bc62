"""What notebook users are told of budgets: what is left, what that allows, and what it ends."""

import math
from datetime import datetime

from gpu_spawner.core.messages.phrases import capitalised, plural
from gpu_spawner.core.model.budget import HOUR, Balance, Every
from gpu_spawner.core.model.gpus import GpuModel
from gpu_spawner.core.model.verdict import OverBudget
from gpu_spawner.core.quota.tree import DEFAULT_TEAM

BEYOND = "beyond your budget"
LOW_TITLE = "Your GPU-hours are running out"
_ASK_ADMIN = "ask your hub's admin for more hours"


# What is left


def unused(balance: Balance) -> float:
    """Return the hours that users are told are left. Those that are set aside are among them."""
    return balance.left + min(balance.set_aside, max(0, balance.hours - balance.used))


def summary(balance: Balance) -> str:
    """Return a few words for a status bar."""
    return "" if balance.budget.fault else f"{_left_of(balance)} GPU-hours left"


def describe(balance: Balance) -> str:
    budget = balance.budget
    if budget.fault:
        return _faulty(balance)
    said = f"GPU-hours in {_named(balance)}: {_left_of(balance)} hours left"
    if balance.renews and budget.every is Every.WEEK:
        said += f", renews {datetime.fromtimestamp(balance.renews, budget.zone):%A}"
    elif balance.renews:
        said += f", renews {_day(balance, balance.renews)}"
    elif balance.ends:
        said += f", until {_day(balance, balance.ends - 1)}"
    aside = unused(balance) - balance.left
    if _hours(aside) == "0":
        return f"{said}."
    whose = "Your" if budget.each_user else "The team's"
    some = "all" if _hours(balance.left) == "0" else _hours(aside)
    return f"{said}. {whose} running work has set aside {some} of those."


def running_low(balance: Balance) -> str:
    share = min(100, math.floor(100 * balance.used / balance.hours))
    return (
        f"{capitalised(_named(balance))} is {share}% used, with {_left_of(balance)} GPU-hours "
        f"left. {renewal(balance)}"
    )


def renewal(balance: Balance, subject: str = "It") -> str:
    if balance.renews:
        return f"{subject} renews on {_day(balance, balance.renews)}."
    return f"{subject} does not renew."


def time_left(seconds: float) -> str:
    """Return a length such as "12 hours 30 minutes", which is never more than `seconds`."""
    hours, minutes = divmod(int(seconds) // 60, 60)
    parts = (plural(count, unit) for count, unit in ((hours, "hour"), (minutes, "minute")) if count)
    return " ".join(parts) or plural(int(seconds), "second")


def _named(balance: Balance) -> str:
    budget = balance.budget
    team = "the default team" if budget.team == DEFAULT_TEAM else f"team {budget.team}"
    whose = "your own" if budget.each_user else f"{team}'s"
    model = f" for {GpuModel(name=budget.model).title}" if budget.model else ""
    return f'{whose} budget "{budget.name}"{model}'


def _left_of(balance: Balance) -> str:
    return f"{_hours(unused(balance))} of {balance.hours:,.10g}"


def _hours(hours: float) -> str:
    return f"{round(hours, 1 if hours >= 1 else 2):,.10g}"


def _day(balance: Balance, moment: float) -> str:
    day = datetime.fromtimestamp(moment, balance.budget.zone)
    year = "" if balance.renews else f" {day.year}"
    return f"{day:%A} {day.day} {day:%B}{year}"


def _faulty(balance: Balance) -> str:
    return f"{capitalised(_named(balance))} cannot be checked. Tell your hub's admin."


# A request for more than is left


def for_a_server(short: OverBudget, figures: bool = True) -> str:
    """Without `figures`, the sentence stays the same while other work spends the budget."""
    if short.balance.budget.fault:
        return _faulty(short.balance)
    if not (short.fits and short.asked):
        said, fix = _none_left(short), "Start without a GPU"
    elif figures:
        said = f"You asked for {time_left(short.asked)}, but {_has_only(short)}."
        fix = f"Choose {time_left(short.fits)} or less"
    else:
        said = f"You asked for more time than is left in {_named(short.balance)}."
        fix = "Choose a shorter time"
    return f"{said} {_when_more(short)} {fix}, or {_ASK_ADMIN}."


def for_a_job(short: OverBudget) -> str:
    balance = short.balance
    if balance.budget.fault:
        return _faulty(balance)
    if short.flexible or not (short.fits and short.asked):
        said, fix = _none_left(short), _ASK_ADMIN
    else:
        said = f"It needs {time_left(short.asked)}, but {_has_only(short)}."
        fix = f"submit it with a time limit of {time_left(short.fits)} or less, or {_ASK_ADMIN}"
    if not short.flexible and (short.asked or 0) * short.gpus > balance.hours * HOUR:
        more = f"It asks for more than the whole budget of {balance.hours:,.10g} GPU-hours."
        fix = fix if short.fits else f"submit it with a shorter time limit, or {_ASK_ADMIN}"
        return f"Waiting for GPU-hours. {said} {more} To run it, {fix}."
    return f"Waiting for GPU-hours. {said} {_when_more(short)} To run it sooner, {fix}."


def _has_only(short: OverBudget) -> str:
    left, gpus = time_left(short.fits), plural(short.gpus, "GPU")
    return f"{_named(short.balance)} has {left} left for {gpus}"


def _none_left(short: OverBudget) -> str:
    if short.balance.set_aside and _hours(unused(short.balance)) != "0":
        return f"What is left of {_named(short.balance)} is set aside for running work."
    return f"No GPU-hours are left in {_named(short.balance)}."


def _when_more(short: OverBudget) -> str:
    back = "Work that ends early gives its hours back. " if short.balance.set_aside else ""
    return back + renewal(short.balance, "The budget")


def place_kept(why: str, seconds: float) -> str:
    return f"{why} You keep your place for up to {time_left(seconds)}, in case hours come back."


def left_the_line(why: str) -> str:
    return f"You have left the line. {why}"


# Work that a budget ends


def can_run_for(cut: OverBudget) -> str:
    left = time_left(cut.fits)
    return f"It can run for {left}, which is all that {_named(cut.balance)} has left."


def sets_the_limit(name: str, of: str = "Your server's") -> str:
    return f'{of} time limit is what the budget "{name}" had left.'


def warning(name: str) -> str:
    budget = f'the budget "{name}"' if name else "its budget"
    return (
        f"Your server will be stopped, because {budget} is running out of GPU-hours. "
        f"Save your work."
    )


def used_up(name: str) -> str:
    return f'It used up the GPU-hours that the budget "{name}" had for it.'


def after_extension(balance: Balance) -> str:
    return renewal(balance, capitalised(_named(balance)))
