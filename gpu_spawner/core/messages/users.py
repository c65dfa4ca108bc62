"""Verdicts and endings in plain words. No Kubernetes terms, and no other user's name."""

from collections.abc import Iterable
from dataclasses import replace

from gpu_spawner.core.messages import budgets, reserving
from gpu_spawner.core.messages.phrases import (
    amount,
    duration,
    gpu_memory,
    needed,
    number,
    ordinal,
    plural,
)
from gpu_spawner.core.model.resources import is_extended
from gpu_spawner.core.model.verdict import (
    AtMaxSize,
    Blind,
    Fault,
    Missing,
    NamespaceShortfall,
    NeedsNodes,
    NoSpareRoom,
    NoSuchGpu,
    NotTogether,
    Obstacle,
    Outcome,
    OutOfService,
    OverBudget,
    PoolsSpent,
    QuotaShortfall,
    Reserved,
    RoomShortfall,
    SharedGpu,
    SpareLeaving,
    Unseen,
    Unselected,
    Untolerated,
    Verdict,
    VolumeAttached,
    VolumeElsewhere,
    VolumeInUse,
    VolumePromised,
)
from gpu_spawner.core.quota.tree import DEFAULT_TEAM
from gpu_spawner.core.scheduling.endings import Cause, Ending
from gpu_spawner.core.scheduling.order.order import Passed

_ASK_ADMIN = "ask your hub's admin"
_MACHINES_BUSY = "Waiting for room: the machines that could run this are busy."

RECLAIMING = "Room is being cleared for you."
MACHINE_STARTING = "A machine is starting for your server. That can take several minutes."
FIRST_AT_MAX_SIZE = "The cluster cannot add more machines. You are next, as soon as there is room."
NO_MACHINE_OFFERED = "No machine can run this, and the cluster is not adding one. We keep trying."
MAY_GET_AN_END = "If its GPUs are reserved for a later time, it will be stopped just before that."
ELSE_WITHOUT_GPU = "If none comes, your server starts without a GPU."
ENDED_BY_QUEUE = "The cluster's queue ended it."
QUEUE_DECIDING = "Waiting for the cluster's queue to admit your server."
JOINING = "Joining the queue."
YOUR_TURN = "It is your turn. Your server is starting."
OVERTAKEN = "Higher-priority work has gone ahead of you, so the earlier estimate no longer holds."
MOVED = "The cluster has changed, so the earlier estimate no longer holds."
PASSED = {
    Passed.USER: "Your recent use of GPUs puts others ahead of you.",
    Passed.TEAM: "Your team's recent use of GPUs puts other teams ahead of you.",
}
LEFT = "You have left the line."
PLACE_KEPT = "Your wait was interrupted by a restart. Press Start to take up your place in line."
NO_ANSWER = "The cluster is not answering. We will keep trying."
LAST_KNOWN = "The cluster is not answering, so this is how things last stood."
PARTLY_UNSEEN = "Some of this cannot be seen right now, or the queue is not running."
START_UNANSWERED = f"{LAST_KNOWN} You can still try to start, but you may wait."
CANNOT_QUEUE = "The hub could not put your server in the queue. Tell your hub's admin."
_QUOTA_IN_USE = "Waiting for quota: your team's share is in use."
_OVER_QUOTA = f"This is more than your team's quota allows. Choose less, or {_ASK_ADMIN} for more."


def explain(verdict: Verdict) -> str:
    """Return what is in the way of a request, and what its user can do about that."""
    if verdict.lent:
        return "Waiting for a GPU: other teams are borrowing your team's GPUs."
    match verdict.obstacle:
        case None if (cut := verdict.cut_to_budget) and cut.fits == verdict.time_given:
            return f"This can start now. {budgets.can_run_for(cut)}"
        case None if verdict.ends_before:
            return f"This can start now. {reserving.end_for_users(verdict.ends_before)}"
        case None:
            return "This can start now."
        case Fault(text):
            return f"This cannot be queued. Tell your hub's admin: {text}"
        case Unseen(Blind.OUTAGE):
            return "We cannot see what is free right now. Your server will wait until we can."
        case Unseen(Blind.QUOTA):
            return "The quota cannot be checked right now. Your server will wait until it can be."
        case Unseen(Blind.CLAIM):
            return "The GPUs for this server are not set up yet. If this lasts, tell your admin."
        case Unseen(Blind.POOLS):
            return "No machine has room now, but the cluster may add one. This can take minutes."
        case Unseen():
            return "We cannot see what is free right now. You can still start, but you may wait."
        case SpareLeaving():
            return "Your turn has come. A job that was using spare room is stopping."
        case NoSpareRoom():
            return "Waiting for room that nobody else wants."
        case Reserved() as obstacle:
            return reserving.for_users(obstacle)
        case OverBudget() as short:
            return budgets.for_a_server(short)
        case QuotaShortfall() as short:
            return _quota(_holder(short), short, kept=bool(short.kept))
        case NamespaceShortfall() as short:
            return _quota("this hub", short, kept=False)
        case obstacle:
            return _never(obstacle) if verdict.outcome.refused else _not_yet(obstacle)


def summarise(verdict: Verdict) -> str:
    """Like `explain`, but with no figure that changes while the outcome stays the same."""
    if isinstance(verdict.obstacle, Reserved):
        return reserving.for_users(replace(verdict.obstacle, fits=0))
    if isinstance(verdict.obstacle, OverBudget):
        return budgets.for_a_server(verdict.obstacle, figures=False)
    if isinstance(verdict.obstacle, VolumeInUse | VolumeAttached | VolumePromised):
        return explain(verdict)
    return {
        Outcome.WAITS_FOR_QUOTA: _QUOTA_IN_USE,
        Outcome.WAITS_FOR_CAPACITY: _MACHINES_BUSY,
        Outcome.OVER_QUOTA: _OVER_QUOTA,
        Outcome.NEVER_FITS: f"No machine can run this server. Choose another, or {_ASK_ADMIN}.",
    }.get(verdict.outcome) or explain(verdict)


def _holder(short: QuotaShortfall) -> str:
    if not short.own:
        return f"the shared quota {short.node}"
    team = short.local_queue or short.node
    return "the default team" if team == DEFAULT_TEAM else f"team {team}"


def _quota(holder: str, short: QuotaShortfall | NamespaceShortfall, kept: bool) -> str:
    resource = short.resource
    other = short.instead if isinstance(short, QuotaShortfall) else None
    if short.asked > short.limit:
        choose = _choose(resource, short.limit)
        if other:
            fewer = {0: "", 1: " 1, or"}.get(short.limit, f" {short.limit} or fewer, or")
            choose = f"Choose{fewer} {other.title}, which your team may use"
        allowed = f"at most {number(resource, short.limit)}" if short.limit else "none"
        return (
            f"You asked for {amount(resource, short.asked)}, but {holder} may use {allowed}. "
            f"{choose}, or {_ASK_ADMIN} for more quota."
        )
    use = f"{number(resource, short.used)} of its {amount(resource, short.limit)}"
    aside = " The rest is kept for someone who has waited longer." if kept else ""
    offer = f" Your team has quota left for {other.title}." if other else ""
    return f"Waiting for quota: {holder} is using {use}.{aside}{offer}"


def _never(obstacle: Obstacle) -> str:
    match obstacle:
        case RoomShortfall(resource, asked, available):
            return (
                f"You asked for {amount(resource, asked)}, but the largest machine has "
                f"{number(resource, available)}. {_choose(resource, available)}."
            )
        case Missing(resource) if is_extended(resource):
            return f"This cluster has no such GPUs. Start without one, or {_ASK_ADMIN}."
        case NoSuchGpu(need, (best, *_)):
            memory = f", with {gpu_memory(best)}" if best.memory else ""
            return (
                f"You asked for {needed(need)}, but this cluster has none. Its largest is "
                f"{best.title}{memory}. Choose that, or {_ASK_ADMIN}."
            )
        case SharedGpu():
            return "This GPU is shared with others, and a server can have one share. Choose 1."
        case NotTogether():
            return f"No machine has these kinds of GPU together. Choose one, or {_ASK_ADMIN}."
        case VolumeElsewhere(_, place):
            return (
                f"Your home folder is stored in {place}, where no machine can run this server. "
                f"Choose another kind of server, or {_ASK_ADMIN} to move it."
            )
        case Untolerated():
            return (
                f"The machines that could run this server are reserved for other work. "
                f"Choose another kind of server, or {_ASK_ADMIN} for access."
            )
        case Unselected():
            return (
                f"No machine is of the kind that this server needs. "
                f"Choose another, or {_ASK_ADMIN}."
            )
    return f"The cluster is too small for this. Choose something smaller, or {_ASK_ADMIN}."


def _not_yet(obstacle: Obstacle) -> str:
    match obstacle:
        case RoomShortfall(kept=True):
            return "Waiting for room: what is free is kept for someone who has waited longer."
        case RoomShortfall(resource, _, 0) if is_extended(resource):
            return "Waiting for a GPU: all that you could use are busy."
        case RoomShortfall(resource, asked, available):
            return (
                f"Waiting for room: you asked for {amount(resource, asked)}, and no suitable "
                f"machine has more than {number(resource, available)} free."
            )
        case VolumeElsewhere(_, place):
            return f"Waiting for room in {place}, where your home folder is stored."
        case VolumeInUse() as in_use:
            return f"Waiting for your home folder. {_has_home(in_use)} {_to_free(in_use)}"
        case VolumeAttached(job=job):
            return f"Waiting for room on one machine: {_user_of(job)} has your home folder there."
        case VolumePromised():
            return "Waiting for your other work to start, as both need your home folder."
        case NeedsNodes():
            return "A machine must start first. That can take several minutes."
        case PoolsSpent(unsuited=True):
            return (
                "Waiting for a machine: the latest ones could not run this server. If this lasts, "
                "ask for less or tell your hub's admin."
            )
        case PoolsSpent() | AtMaxSize():
            return "Waiting for a machine: none can be added right now. We will keep trying."
        case OutOfService():
            return "Waiting for a machine: those that could run this server are out of service."
    return _MACHINES_BUSY


def home_is_taken(obstacle: VolumeInUse | VolumeAttached) -> str:
    """Return why a server that cannot wait in line is refused."""
    return f"This server cannot start yet. {_has_home(obstacle)} {_to_free(obstacle)}"


def _user_of(job: str) -> str:
    return f"your job {job}" if job else "another server or program"


def _has_home(obstacle: VolumeInUse | VolumeAttached) -> str:
    who = _user_of(obstacle.job).capitalize()
    if isinstance(obstacle, VolumeInUse) and obstacle.exclusive:
        return f"{who} is using your home folder, and only one of them at a time can."
    why = "cannot run" if isinstance(obstacle, VolumeInUse) else "has no room for"
    return f"{who} has your home folder attached to its machine, which {why} this server too."


def _to_free(obstacle: VolumeInUse | VolumeAttached) -> str:
    end = "cancel it on the hub's home page" if obstacle.job else "stop it"
    return f"Let it finish, or {end}."


def _choose(resource: str, most: int) -> str:
    if not is_extended(resource):
        return "Choose a smaller server"
    return {0: "Start without a GPU", 1: "Choose 1"}.get(most, f"Choose {most} or fewer")


def explain_ending(ending: Ending) -> str:
    if why := ending.rejection:
        what = "could not give it a GPU" if why.over_devices else "turned it away"
        return f"Its machine {what}. If that happens again, tell your hub's admin."
    return {
        Cause.COMPLETED: "It shut down.",
        Cause.USER_DELETED: "Its user has been deleted.",
        Cause.ITEM_FAILED: "It crashed, or its machine was lost.",
        Cause.ITEM_DELETED: "It was removed from the cluster.",
        Cause.TIME_LIMIT: "It reached its time limit.",
        Cause.UNSCHEDULABLE: "No machine could take it after all.",
        Cause.TOO_FEW_PODS: "It did not start in time.",
        Cause.NOT_CREATED: "The cluster cannot accept it yet.",
        Cause.REJECTED: f"The cluster rejected it. Tell your hub's admin: {ending.detail}",
        Cause.OUTGROWN: "It was changed to use more than it had been given.",
        Cause.OVER_BUDGET: budgets.used_up(ending.detail),
        Cause.EVICTED: ENDED_BY_QUEUE,
        Cause.RESERVED: "Its GPUs were reserved for another team.",
        Cause.MAINTENANCE: "Its machine was due for maintenance.",
        Cause.PREEMPTED: "It was using spare room, which is now needed.",
        Cause.RECLAIMED: "Work with a stronger claim to the quota needed its room.",
    }[ending.cause]


def cut_short(why: str) -> str:
    return f"Your server did not start. {why} You can start it again."


def no_machine_came(gpus: int) -> str:
    return (
        f"Last time you chose {plural(gpus, 'GPU')}, but no machine came for that, so your server "
        f"starts without. Your choice is kept for when GPUs return."
    )


def no_machine_lately(gpus: int) -> str:
    return (
        f"Last time you chose {plural(gpus, 'GPU')}, but no machine could be had for that a short "
        f"while ago, so your server starts without. Your choice is kept. To try for a machine "
        f"now, ask for a GPU."
    )


def may_pass(seconds: float) -> str:
    return (
        f"The cluster has changed, and cannot run your server as things stand. That often "
        f"passes, so you keep your place for up to {duration(seconds)}."
    )


def did_not_start_with(options: Iterable[str]) -> str:
    names = " and ".join(f'"{name}"' for name in options)
    return (
        f"Your server did not start with what you typed for {names}. "
        f"Check it, choose from the list, or {_ASK_ADMIN}."
    )


def waited_too_long(seconds: float) -> str:
    return (
        f"Your turn did not come within {duration(seconds)}, so you have left the line. "
        f"Try again later, or ask for less."
    )


def as_kueue_says(outcome: Outcome, message: str) -> str:
    """Return Kueue's verdict in a user's words, for when our own preview cannot see its reason."""
    if outcome is Outcome.OVER_QUOTA:
        return _OVER_QUOTA
    if outcome is Outcome.INVALID:
        return explain(Verdict(outcome, Fault(message)))
    return _QUOTA_IN_USE


def stopped(why: str) -> str:
    return f"Your last server was stopped. {why} Your files are where you left them."


def starts_by(when: str, expected: bool = False) -> str:
    if expected:
        return f"Your server is expected to start by {when}."
    return f"Your server starts by {when} at the latest."


def gives_up(when: str) -> str:
    return f"But a wait on this hub ends at {when}, so you may have to join the line again."


def ends_at(when: str) -> str:
    return f"Your server reaches its time limit, and stops, at {when}."


def limits(time_limit: float | None, idle_limit: float, pool_idle_limit: float = 0) -> str:
    sentences = (
        (time_limit, "It can run for {}."),
        (idle_limit, "If it is idle for {} while someone waits, it is stopped."),
        (pool_idle_limit, "On a paid machine, it is stopped after {} idle, even if nobody waits."),
    )
    return " ".join(text.format(duration(limit)) for limit, text in sentences if limit)


def over_user_cap(asked: int, servers: int, jobs: int, cap: int) -> str:
    fix = "Choose fewer."
    if jobs:
        others = f" and your other servers {servers}" if servers else ""
        fix = f"Your jobs have {jobs}{others}. Cancel some, wait for them, or choose fewer."
    elif servers:
        fix = f"Your other servers have {servers}. Stop one, or choose fewer."
    return f"You asked for {plural(asked, 'GPU')}, but each user may have {cap} in all. {fix}"


def in_line(position: int) -> str:
    return f"You are {ordinal(position)} in line."


def would_be_in_line(position: int) -> str:
    return f"You would be {ordinal(position)} in line."


def team_use(team: str, resource: str, used: int, quota: int, hard: bool) -> str:
    who = "The default team" if team == DEFAULT_TEAM else f"Team {team}"
    if used > quota and not hard:
        own, borrowed = number(resource, quota), number(resource, used - quota)
        return f"{who} is using {amount(resource, used)}: its own {own}, and {borrowed} borrowed."
    may_borrow = "" if hard else ", and may borrow more"
    return f"{who} is using {number(resource, used)} of its {amount(resource, quota)}{may_borrow}."
