"""An admin's controls, for the command line and the hub alike.

Each is one write to the wrapper's status, against the version that it was checked on. So it needs a
right that authors lack, cannot cross an admission, and works while the dispatcher is down.
"""

import time
from collections.abc import Callable, Iterable
from enum import StrEnum
from functools import partial
from typing import NamedTuple

import msgspec

from gpu_spawner.core.messages import controls as words
from gpu_spawner.core.messages.phrases import capitalised
from gpu_spawner.core.model.workload import Phase, Workload
from gpu_spawner.core.scheduling.queries.extension import window_in_the_way
from gpu_spawner.core.scheduling.state.dra import ResourceClaims
from gpu_spawner.core.scheduling.time_limits import allowed_change
from gpu_spawner.formats.appwrapper.status import HELD, Controls, Status, moment
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS, Wrapper
from gpu_spawner.formats.k8s import event
from gpu_spawner.formats.k8s.event import EVENTS
from gpu_spawner.formats.kind import MAX_INT, Json, Resource, seconds
from gpu_spawner.formats.reservation import RESERVATIONS
from gpu_spawner.kube.client import ApiError, Client, retry_on_conflict
from gpu_spawner.queue.backends.base import Capability, Submission
from gpu_spawner.queue.records import QueueError


class Right(NamedTuple):
    """An RBAC permission that an admin's action needs."""

    verb: str
    resource: Resource
    part: str = ""

    def __str__(self) -> str:
        return f"{self.verb} {self.resource.plural}/{self.part}".removesuffix("/")


RIGHTS_TO_CONTROL = Right("update", WRAPPERS.resource, "status"), Right("create", EVENTS)
RIGHTS_TO_RESERVE = tuple(
    Right(verb, RESERVATIONS.resource) for verb in ("list", "watch", "create", "delete")
)


async def missing_rights(client: Client, rights: Iterable[Right], namespace: str) -> list[str]:
    return [
        f"{right} in namespace {namespace}"
        for right in rights
        if not await client.may(right.verb, right.resource, namespace, right.part)
    ]


class Control(StrEnum):
    PROMOTE = "promote"
    HOLD = "hold"
    RESUME = "resume"
    EXTEND = "extend"


class _Change(NamedTuple):
    status: Status
    reason: str  # of the Event
    done: str  # a sentence that lacks its subject


def offered(submission: Submission) -> list[Control]:
    """Return the controls that apply to it now."""
    return [control for control in Control if not refusal(submission, control)]


def refusal(submission: Submission, control: Control) -> str:
    """Return why this control does not apply to the submission, or the empty string."""
    workload, backend = submission.workload, submission.backend
    if not backend.can(Capability.CONTROLS):
        return (
            f"{workload.key} is queued by {backend.title}, and only the built-in dispatcher can "
            f"{control} work. Use that queue's own tools."
        )
    return _unfit(workload, control)


async def apply(submission: Submission, control: Control, who: str, by: int = 0) -> str:
    """Carry out a control, and return a sentence that says what was done.

    `by` is the seconds to extend by, or to shorten by if negative. Raise QueueError if the control
    does not apply, and ApiError if the cluster refuses.
    """
    if not submission.backend.can(Capability.CONTROLS):
        raise QueueError(refusal(submission, control))
    cluster, meta = submission.backend.cluster, submission.meta
    client, resource = cluster.client, WRAPPERS.resource
    changes: dict[Control, Callable[[Wrapper, float], _Change]] = {
        Control.PROMOTE: partial(_promote, cluster.snapshot().claims),
        Control.HOLD: _hold,
        Control.RESUME: _resume,
        Control.EXTEND: partial(_extend, by),
    }

    @retry_on_conflict
    async def write() -> tuple[Json, _Change]:
        found = await client.get(resource, meta.namespace, meta.name)
        if not found or found["metadata"]["uid"] != meta.uid:
            raise QueueError(f"{meta.key} has just been deleted.")
        wrapper = WRAPPERS.from_json(found)
        if why := _unfit(wrapper.workload, control):
            raise QueueError(why)
        change = changes[control](wrapper, time.time())
        return await client.replace_status(resource, wrapper.with_status(change.status)), change

    # All are checked first, so that nothing is changed that could not be put on record.
    if lacks := await missing_rights(client, RIGHTS_TO_CONTROL, meta.namespace):
        raise ApiError(403, f"this needs the right to {lacks[0]}")
    warning = await _overrun_warning(submission, by) if by > 0 else ""
    written, change = await write()
    cluster.watch(WRAPPERS).assume(written)
    return await _record(client, written, change.reason, f"{change.done} {warning}".strip(), who)


async def _overrun_warning(submission: Submission, by: int) -> str:
    """Return a warning if the added time runs into a reservation, which an admin may overrule."""
    backend, workload = submission.backend, submission.workload
    state = await backend.state(workload.namespace)
    found = await backend.worker.run(window_in_the_way, state, time.time(), workload.key, by)
    return words.runs_into(found.occurrence.reservation) if found else ""


async def _record(client: Client, wrapper: Json, reason: str, done: str, who: str) -> str:
    told = event.normal(wrapper, reason, f"{who} {done}", time.time())
    try:
        await client.create(EVENTS, told)
    except ApiError as error:
        # The change has been made. An error would have the admin make it again.
        return f"{capitalised(done)} No Event records this: {error.message}"
    return capitalised(done)


def _unfit(workload: Workload, control: Control) -> str:
    key = workload.key
    if workload.phase is Phase.ENDED:
        return f"{key} has ended, so there is nothing to {control}."
    if control is Control.EXTEND:
        if workload.phase.in_line or workload.phase is Phase.UNSCHEDULED:
            return f"{key} has not started. Its time can be changed once it runs."
        return "" if workload.ends_at else f"{key} has no time limit to extend or shorten."
    if workload.phase.admitted:
        return f"{key} has been admitted, so it is no longer in line."
    if control is Control.HOLD and workload.phase is Phase.HELD:
        return f"{key} is on hold already."
    if control is Control.RESUME and workload.phase is not Phase.HELD:
        return f"{key} is not on hold."
    return ""


def _with_controls(status: Status, now: float, notice: str, **changes: object) -> Status:
    controls = status.controls or Controls()
    return status.but(controls=controls.but(last_at=moment(now), notice=notice, **changes))


def _promote(claims: ResourceClaims, wrapper: Wrapper, now: float) -> _Change:
    workload = claims.counted(wrapper.workload)
    promotion = {"promoted_at": moment(now), "promoted_for": dict(workload.request.demand)}
    status = _with_controls(wrapper.status, now, words.YOU_ARE_PROMOTED, **promotion)
    done = f"moved {workload.key} to the front of the line."
    return _Change(
        status, "Promoted", f"{done} It is still on hold." if workload.phase is Phase.HELD else done
    )


def _hold(wrapper: Wrapper, now: float) -> _Change:
    # It gives up any room that was being held or freed for it.
    status = _with_controls(wrapper.status, now, words.YOU_ARE_HELD, held_since=moment(now)).but(
        reason=HELD,
        message=words.HELD,
        notice=words.YOU_ARE_HELD,
        offered_at=None,
        held_until=None,
        nodes=(),
        excluded_nodes=(),
        excluded_gpu_nodes=(),
        away=False,
        reclaiming=False,
    )
    return _Change(status, "Held", f"put {wrapper.workload.key} on hold. It keeps its place.")


def _resume(wrapper: Wrapper, now: float) -> _Change:
    was = wrapper.status.controls or Controls()
    held_for = was.held_for + max(0, round(now - seconds(was.held_since)))
    status = _with_controls(
        wrapper.status, now, words.YOU_ARE_RESUMED, held_since=None, held_for=held_for
    )
    done = f"resumed {wrapper.workload.key}, at the place that it kept."
    return _Change(status.but(reason="", message="", notice=""), "Resumed", done)


def _extend(asked: int, wrapper: Wrapper, now: float) -> _Change:
    key, terms = wrapper.workload.key, wrapper.status.terms
    if terms is None:
        raise QueueError(f"{key} has no record of its admission yet. Try again in a moment.")
    left = (wrapper.workload.ends_at or now) - now
    if not (added := allowed_change(asked, terms.time_limit, left)):
        raise QueueError(f"{key} is so near its end that its user's warning would be cut short.")
    if terms.time_limit + added > MAX_INT:
        raise QueueError(f"{key} cannot run for more than {MAX_INT // 86400} days. Add less.")
    notice = words.your_time_changed(added)
    status = _with_controls(wrapper.status, now, notice, shortened=added < 0, extended=added > 0)
    # Its end is now the admin's decision, and not a budget's.
    terms = msgspec.structs.replace(terms, time_limit=terms.time_limit + added, budget=None)
    return _Change(
        status.but(terms=terms),
        "Extended" if added > 0 else "Shortened",
        words.time_changed(key, added, asked, round(max(0, left + added))),
    )
