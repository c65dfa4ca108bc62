"""Making, cancelling and listing reservations, for the command line and the hub alike."""

import time
from dataclasses import dataclass, replace

from gpu_spawner.core.messages import reserving
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.reservations.limits import refusal
from gpu_spawner.core.scheduling.reservations.make_room import in_the_way
from gpu_spawner.core.scheduling.state.cluster_state import Changes, ClusterState
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.reservation import (
    RESERVATIONS,
    ReservationObject,
    ReservationState,
    manifest,
)
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import next_change
from gpu_spawner.queue.backends.base import Capability
from gpu_spawner.queue.client import Queue
from gpu_spawner.queue.custom_resources import ANSWER_WITHIN, CustomResources, Refused
from gpu_spawner.queue.records import QueueError

_OBJECTS = CustomResources(RESERVATIONS, Capability.RESERVATIONS, "ml-101")
_IN_FORCE = (ReservationState.PENDING, ReservationState.ACCEPTED)

cancel = _OBJECTS.cancel


@dataclass(frozen=True, slots=True)
class ReservationSummary:
    """A reservation as it is shown. The field names are those of its JSON."""

    name: str
    state: str  # Pending, Accepted, Refused or Ended
    message: str
    in_the_way: list[str]
    team: str = ""
    gpus: int = 0
    model: str = ""
    node: str = ""
    weekly: bool = False
    stop_running: bool = False
    time_zone: str = ""
    starts_at: float | None = None  # of the open window, or else the next
    ends_at: float | None = None


async def reserve(
    queue: Queue, namespace: str, name: str, spec: Json, *, dry_run: bool = False
) -> ReservationSummary:
    """Check a reservation and make it, or raise FormatError, Refused or another QueueError.

    `namespace` is the hub's. `spec` is the resource's, in which `from` may also be relative.
    """
    _OBJECTS.check_name(name)
    client, now = queue.cluster.client, time.time()
    document = manifest(name, client.namespace, spec, now)
    state = await _OBJECTS.state(queue, namespace)
    new, old = RESERVATIONS.from_json(document), _OBJECTS.find(queue, name)
    not_before = now
    if old and _summary(old, now).state in _IN_FORCE:
        if old.spec != new.spec:
            raise Refused(
                f'There is a reservation "{name}" already. Cancel it, or use another name.'
            )
        not_before = old.not_before(now)  # the same command, run again
    summary = await queue.worker.run(lambda: _checked(new, state, now, not_before))
    if dry_run:
        return summary
    try:
        if old and (old.spec != new.spec or old.status.state not in _IN_FORCE):
            await client.delete(RESERVATIONS.resource, client.namespace, name, old.meta.uid)
            old = None
        if not old:
            created = await client.create(RESERVATIONS.resource, document)
            queue.cluster.watch(RESERVATIONS).assume(created)
        answer = await _answer(queue, namespace, name)
        if answer and answer.status.state == ReservationState.REFUSED:
            # Another was made at the same moment, and the dispatcher took that one first.
            await client.delete(RESERVATIONS.resource, client.namespace, name, answer.meta.uid)
            raise Refused(answer.status.message)
    except ApiError as error:
        raise QueueError(error.advice) from error
    if answer:
        return replace(summary, state=ReservationState.ACCEPTED)
    return replace(summary, message=f"{summary.message} {reserving.UNCHECKED}")


def summaries(queue: Queue) -> list[ReservationSummary]:
    """Return all reservations, soonest first, and then those that have no window to come."""
    now = time.time()
    found = (_summary(one, now) for one in queue.cluster.records(RESERVATIONS))
    return sorted(found, key=lambda one: (one.starts_at is None, one.starts_at, one.name))


def _checked(
    new: ReservationObject, state: ClusterState, now: float, not_before: float
) -> ReservationSummary:
    assert new.reservation, "its manifest was checked"
    record = replace(new.reservation, created=now)
    if why := refusal(record, state.snapshot, now, state.reservable, not_before):
        raise Refused(reserving.refused(record, why))
    others = [one for one in state.snapshot.reservations if one.name != record.name]
    made = state.after(replace(state.snapshot, reservations=[*others, record]), Changes())
    found = in_the_way(Allocations(made, now), record)
    return replace(
        _summary(new, now),
        message=reserving.summary(record, now, found),
        in_the_way=[reserving.occupant(record, one, state.snapshot.settings) for one in found],
    )


async def _answer(queue: Queue, namespace: str, name: str) -> ReservationObject | None:
    """Return the object once the dispatcher has checked it, or None if none does."""
    deadline = time.monotonic() + ANSWER_WITHIN
    with queue.cluster.changes(lambda record: isinstance(record, ReservationObject)) as changed:
        while (found := _OBJECTS.find(queue, name)) and not found.checked:
            left = deadline - time.monotonic()
            if left <= 0 or not queue.cluster.dispatcher(namespace):
                return None
            await next_change(changed, left)
    return found


def _summary(found: ReservationObject, now: float) -> ReservationSummary:
    name, status, record = found.meta.name, found.status, found.reservation
    if not record:
        return ReservationSummary(name, ReservationState.REFUSED, found.fault, [])
    window = record.window(now)
    is_over = not window and status.state != ReservationState.REFUSED
    return ReservationSummary(
        name,
        ReservationState.ENDED if is_over else status.state,
        status.message or reserving.UNCHECKED,
        list(status.in_the_way),
        team=record.team,
        gpus=record.gpus,
        model=record.model,
        node=record.node,
        weekly=record.weekly,
        stop_running=record.stops,
        time_zone=str(record.zone),
        starts_at=window.start if window else None,
        ends_at=window.end if window and found.spec.length != "" else None,
    )
