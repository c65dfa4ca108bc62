"""Sentences about reservations and maintenance. Times are in the reservation's own zone.

First comes what waiting work is told. Then what an admin is told of the reservation itself: what it
holds, why it is refused, and who is in its way.
"""

import math
from collections.abc import Sequence
from datetime import datetime

from gpu_spawner.core.messages.phrases import capitalised, duration, plural
from gpu_spawner.core.model.reservation import Reservation
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.spelling import suggest
from gpu_spawner.core.model.verdict import Reserved
from gpu_spawner.core.scheduling.reservations.limits import (
    AlreadyClosed,
    Exceeds,
    Over,
    Past,
    Refusal,
    TooMany,
    Unknown,
)
from gpu_spawner.core.scheduling.reservations.make_room import is_unmanaged
from gpu_spawner.core.scheduling.state.cluster_state import Allocation
from gpu_spawner.core.scheduling.time_limits import SHUTDOWN

ENDED = "Its window has closed."
UNCHECKED = "No dispatcher has checked it yet, and until one does it has no effect."
NEEDS_BUILTIN = "Reservations need the built-in queue. Set `backend: builtin`, or delete this."
_LISTED = 10
_UNUSABLE = {
    "quota": "GPUs beyond the team's quota for their model do not count.",
    "sliced": "MIG slices count only if the reservation names them as its model.",
    "tainted": "GPUs on tainted nodes count only if the setting `tolerations` covers the taint.",
}


def for_users(obstacle: Reserved) -> str:
    """Return why a notebook waits for this reservation."""
    if obstacle.reservation.node:
        said = (
            f"Waiting for a machine: one that you need is down for maintenance {_span(obstacle)}."
        )
    elif obstacle.without_gpus:
        said = f"Waiting for a machine: those that you could use are reserved {_span(obstacle)}."
    else:
        said = f"Waiting for a GPU: those that you could use are reserved {_span(obstacle)}."
    return said + _advice(obstacle)


def for_admins(obstacle: Reserved) -> str:
    """Return why a workload waits for this reservation, with its name."""
    one = obstacle.reservation
    what = f"node {one.node} for maintenance" if one.node else f"GPUs for team {one.team}"
    said = f"Waiting for reservation {one.name}: it has reserved {what} {_span(obstacle)}."
    field = f" (spec.schedulingSpec.dispatchDuration.limit: {obstacle.fits})"
    return said + _advice(obstacle, field)


def _advice(obstacle: Reserved, field: str = "") -> str:
    said = ""
    if obstacle.grace_ends:
        at = _short_time(obstacle, obstacle.grace_ends, obstacle.end)
        said += f" Any that are not in use at {at} are released."
    if obstacle.always and obstacle.reservation.weekly:
        said += " This repeats every week, so it can start only with a shorter time."
    if obstacle.fits:
        said += f" A duration of {duration(obstacle.fits)} or less would end in time{field}."
    return said


def end_for_users(obstacle: Reserved) -> str:
    why = "its machine is reserved" if obstacle.without_gpus else "its GPUs are reserved"
    if obstacle.reservation.node:
        why = "its machine is due for maintenance"
    return (
        f"It will be stopped at {_short_time(obstacle, _end(obstacle))}, because {why} after that."
    )


def end_for_admins(obstacle: Reserved) -> str:
    at, name = _short_time(obstacle, _end(obstacle)), obstacle.reservation.name
    return f"It may run until {at}, and must then make way for reservation {name}."


def times(obstacle: Reserved) -> dict[str, float]:
    """Return the moment of each time in `for_users`, for a browser to show in its own zone."""
    end = obstacle.end if obstacle.end < math.inf else None
    found = {
        _short_time(obstacle, at, end): at for at in (obstacle.start, obstacle.grace_ends) if at
    }
    return found | ({_short_time(obstacle, end): end} if end else {})


def end_times(obstacle: Reserved) -> dict[str, float]:
    return {_short_time(obstacle, _end(obstacle)): _end(obstacle)}


def _end(obstacle: Reserved) -> float:
    return (obstacle.start or 0) - SHUTDOWN


def _span(obstacle: Reserved) -> str:
    start, end = obstacle.start, obstacle.end
    if end == math.inf:
        return f"{f'from {_short_time(obstacle, start)} ' if start else ''}until further notice"
    since = f"from {_short_time(obstacle, start, end)} " if start else ""
    return f"{since}until {_short_time(obstacle, end)}"


def _short_time(obstacle: Reserved, moment: float, beside: float | None = None) -> str:
    """Return a time, with no date or zone if they are those of the time `beside` it."""
    zone = obstacle.reservation.zone
    then = datetime.fromtimestamp(moment, zone)
    if beside and beside < math.inf and datetime.fromtimestamp(beside, zone).date() == then.date():
        return f"{then:%H:%M}"
    return f"{then:%H:%M %Z} on {then:%a} {then.day} {then:%b}"


def when(reservation: Reservation, moment: float) -> str:
    """Return a moment as the reservation's own clocks show it."""
    local = datetime.fromtimestamp(moment, reservation.zone)
    clock = f"{local:%H:%M:%S}" if local.second else f"{local:%H:%M}"
    return f"{local:%a} {local.day} {local:%b %Y} {clock} {reservation.zone}"


def holds(reservation: Reservation) -> str:
    if reservation.node:
        return f"maintenance of node {reservation.node}"
    return f"{_gpus(reservation.gpus, reservation.model)} for team {reservation.team}"


def summary(reservation: Reservation, now: float, found: Sequence[Allocation] = ()) -> str:
    window = reservation.window(now)
    start = when(reservation, window.start if window else reservation.start)
    endless = reservation.length == math.inf
    length = "until it is cancelled" if endless else f"for {duration(reservation.length)}"
    repeats = ", every week" if reservation.weekly else ""
    what = f"{capitalised(holds(reservation))}, from {start} {length}{repeats}."
    return f"{what} {_fate(reservation, found)}" if found else what


def refused(new: Reservation, why: Refusal) -> str:
    match why:
        case Over():
            return f"Its window closed on {when(new, new.start + new.length)}. Choose a later time."
        case Past(next_start):
            instead = f"begin on {when(new, next_start)}" if next_start else "give the present time"
            return (
                f"Its start, {when(new, new.start)}, is in the past. Check the date and its year, "
                f"or {instead}."
            )
        case TooMany(most):
            return f"There are {most:,} reservations already, which is the limit. Cancel one first."
        case Unknown():
            return unknown(why)
        case AlreadyClosed(by, at):
            return (
                f'Node {new.node} already has the maintenance "{by.name}" on {when(new, at)}. '
                f"Cancel that, or choose another time."
            )
        case Exceeds():
            return _exceeds(new, why)


def unknown(why: Unknown) -> str:
    choices = f" Use one of: {', '.join(sorted(why.known)[:_LISTED])}." if why.known else ""
    return f'There is no {why.what} "{why.name}".{suggest(why.name, why.known) or choices}'


def _exceeds(new: Reservation, why: Exceeds) -> str:
    gpus, reserved = _gpus(why.size, why.model), sum(one.gpus for one in why.reservations)
    has = f'the quota of "{why.quota}" is {gpus}' if why.quota else f"the cluster has {gpus}"
    if why.unusable:
        has = f"{has} that can be reserved for {'the team' if why.at is None else 'these teams'}"
    aside = "".join(f" {_UNUSABLE[cause]}" for cause in sorted(why.unusable))
    if why.at is None:
        more = "raise the quota" if why.quota else "add nodes or declare a pool that can grow"
        fix = f"Reserve {why.size} or fewer, or {more}" if why.size else capitalised(more)
        return f"It asks for {_gpus(new.gpus, new.model)}, but {has}. {fix}.{aside}"
    others = [one for one in (*why.reservations, *why.closed) if one is not new]
    named = " and ".join(f'"{one.name}" ({holds(one)})' for one in others[:_LISTED])
    named += f" and {len(others) - _LISTED} more" if len(others) > _LISTED else ""
    away = f" without {', '.join(one.node for one in why.closed)}" if why.closed else ""
    spare = why.size - reserved + new.gpus
    fewer = f"reserve {spare} or fewer, " if spare > 0 else ""
    return (
        f"It clashes with {named} on {when(new, why.at)}: {reserved} would be reserved, but "
        f"{has}{away}. {capitalised(f'{fewer}choose another time')}, or cancel one of those.{aside}"
    )


def occupant(reservation: Reservation, one: Allocation, settings: Settings) -> str:
    """Return a line about one workload that is in the reservation's way."""
    workload, gpus = one.workload, sum(settings.gpu_count(spot.requests) for spot in one.spots)
    user = f"user {workload.submitter.user}" if workload.submitter.user else ""
    ends = f"may run until {when(reservation, at)}" if (at := workload.ends_at) else "no time limit"
    ends = "from outside the queue" if is_unmanaged(one) else ends
    facts = filter(None, (user, plural(gpus, "GPU") if gpus else "", ends))
    return f"{workload.title} ({', '.join(facts)})"


def _fate(reservation: Reservation, found: Sequence[Allocation]) -> str:
    """Return what becomes of the work that is in the reservation's way."""
    if not reservation.stops:
        return "Work in its way is left running, since the reservation does not say to stop it."
    unqueued = any(map(is_unmanaged, found))
    exception = " Pods from outside the queue are left for you to stop." if unqueued else ""
    return f"Work in its way is warned, and stopped just before the window opens.{exception}"


def maintenance_due(reservation: Reservation, start: float) -> str:
    """Return the message of the Event on work that is on the node."""
    return (
        f"Node {reservation.node} is due for maintenance from {when(reservation, start)} "
        f"(Reservation {reservation.name}). Finish this work or move it before then."
    )


def _gpus(count: int, model: str) -> str:
    return plural(count, f"{model} GPU".strip())
