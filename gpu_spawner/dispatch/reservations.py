"""Accepting or refusing each Reservation, and looking after the work that is in its way."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from gpu_spawner.core.messages import reserving
from gpu_spawner.core.model.reservation import Window
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.endings import Cause, Ending
from gpu_spawner.core.scheduling.reservations.limits import refusal
from gpu_spawner.core.scheduling.reservations.make_room import (
    in_the_way,
    is_unmanaged,
    window_to_clear,
)
from gpu_spawner.core.scheduling.scheduling_pass import Line
from gpu_spawner.core.scheduling.state.cluster_state import Allocation, ClusterState
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.core.scheduling.time_limits import SHUTDOWN
from gpu_spawner.dispatch.problems import announce
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS
from gpu_spawner.formats.k8s.lease import DispatcherScope
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.reservation import (
    RESERVATIONS,
    ReservationObject,
    ReservationState,
    Status,
)
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.threads import in_thread

log = logging.getLogger(__name__)

_RETRY = 5
# Work is warned this long before the window, as it is before a time limit.
_WARNING = 10 * 60
_NAMED = 50
# Only the next few to open name the work in their way, or one start could cost a write for each.
_KEPT_CURRENT = 20
_REST = 20  # between reports, as a multiple of the time that the last one took


class Stops(NamedTuple):
    endings: Mapping[str, Ending]  # the work to put on notice, by key
    due: float  # when there may be more


NO_STOPS = Stops({}, math.inf)


class Reservations:
    def __init__(self, cluster: Cluster, scope: DispatcherScope) -> None:
        self._cluster, self._scope = cluster, scope
        self._told: set[tuple[str, str, str]] = set()
        self._rest_until = 0.0

    async def check(self, again: bool) -> float:
        """Judge the new and the edited, and if `again` the refused. Return when to retry.

        An accepted reservation stays so, whatever becomes of the nodes.
        """
        due = math.inf
        found = self._cluster.records(RESERVATIONS)
        for one in sorted(found, key=lambda o: (o.meta.creation_timestamp, o.meta.name)):
            if one.checked and not (again and one.status.state == ReservationState.REFUSED):
                continue
            snapshot = self._scope.over(self._cluster.snapshot())
            unseen = snapshot.capacity_unseen or snapshot.quota_unseen
            if unseen or snapshot.outage or snapshot.pools_outage:
                break
            status = await in_thread(_verdict, one, snapshot, time.time())
            due = min(due, await self._write(one, status))
        return due

    async def report(self, line: Line) -> float:
        """Keep each status up to date, and tell the work on a node that is due for maintenance."""
        if time.time() < self._rest_until:
            return self._rest_until
        records, began = self._cluster.records(RESERVATIONS), time.monotonic()
        accepted = [
            one for one in records if one.checked and one.status.state == ReservationState.ACCEPTED
        ]
        reports = await in_thread(_reports, accepted, line.state, line.now) if accepted else []
        cost, due, told = time.monotonic() - began, math.inf, set[tuple[str, str, str]]()
        for one, status, window, found in reports:
            due = min(due, window.end if window else math.inf, await self._write(one, status))
            if window and one.reservation and one.reservation.node:
                message = reserving.maintenance_due(one.reservation, window.start)
                told.update([await self._tell(work, message) for work in found])
        self._told, self._rest_until = told, time.time() + _REST * cost if accepted else 0
        return due

    async def _tell(self, work: Allocation, message: str) -> tuple[str, str, str]:
        workload = work.workload
        key = f"{workload.namespace}/{workload.object_name}"
        if (said := (key, workload.uid, message)) not in self._told:
            kind = PODS if workload.exists else WRAPPERS
            try:
                await announce(self._cluster.client, kind.resource, key, "MaintenanceDue", message)
            except ApiError as error:
                log.info("Cannot tell %s of maintenance: %s", workload.title, error.message)
                return ("", "", "") if error.transient else said
        return said

    async def _write(self, one: ReservationObject, status: Status) -> float:
        status.observed_generation = one.meta.generation
        if status == one.status:
            return math.inf
        client, resource = self._cluster.client, RESERVATIONS.resource
        try:
            written = await client.replace_status(resource, one.with_status(status))
            self._cluster.watch(RESERVATIONS).assume(written)
            if status.state == ReservationState.REFUSED:
                await announce(client, resource, one.meta.key, "Refused", status.message)
            elif status.state != one.status.state:
                log.info("Reservation %s is %s. %s", one.meta.name, status.state, status.message)
        except ApiError as error:
            if error.status not in (404, 409):
                log.warning("Cannot report on Reservation %s: %s", one.meta.name, error.advice)
            return time.time() + _RETRY
        return math.inf


def stops(state: ClusterState, now: float, notice: float) -> Stops:
    """Return the work that reservations with `stopRunning` must put on notice now."""
    found: dict[str, Ending] = {}
    due, allocations = math.inf, None
    for record in state.snapshot.reservations:
        if not (record.stops and (occurrence := window_to_clear(record, now))):
            continue
        window = occurrence.window
        if (warn_at := window.start - SHUTDOWN - max(notice, _WARNING)) > now:
            due = min(due, warn_at)
            continue
        due, allocations = min(due, window.end), allocations or Allocations(state, now)
        cause = Cause.MAINTENANCE if record.node else Cause.RESERVED
        ending = Ending(cause, window.start - SHUTDOWN, record.name)
        for work in in_the_way(allocations, record):
            key = work.workload.key
            if not is_unmanaged(work) and (key not in found or ending.at < found[key].at):
                found[key] = ending
    return Stops(found, due)


class _Report(NamedTuple):
    about: ReservationObject
    status: Status
    window: Window | None
    in_the_way: Sequence[Allocation] = ()


def _reports(
    accepted: Sequence[ReservationObject], state: ClusterState, now: float
) -> list[_Report]:
    """Return each reservation's status and the work in its way, the next to open first."""
    allocations, settings, reports = Allocations(state, now), state.snapshot.settings, []
    windows = [
        (one, one.reservation, one.reservation.window(now)) for one in accepted if one.reservation
    ]
    windows.sort(key=lambda found: found[2].start if found[2] else math.inf)
    for number, (one, record, window) in enumerate(windows):
        start = datetime.fromtimestamp(record.start, UTC)
        if not window:
            # With its start on record, one that overruns can still be made longer.
            ended = Status(
                state=ReservationState.ENDED, message=reserving.ENDED, accepted_from=start
            )
            reports.append(_Report(one, ended, None))
            continue
        found = in_the_way(allocations, record) if record.node or number < _KEPT_CURRENT else []
        doubt = f" Check {one.doubt}" if one.doubt else ""
        status = Status(
            state=ReservationState.ACCEPTED,
            message=reserving.summary(record, now, found) + doubt,
            accepted_from=start,
            in_the_way=tuple(reserving.occupant(record, work, settings) for work in found[:_NAMED]),
        )
        reports.append(_Report(one, status, window, found))
    return reports


def _verdict(one: ReservationObject, snapshot: Snapshot, now: float) -> Status:
    if not (record := one.reservation) or one.doubt:
        message = one.fault or one.doubt
    elif snapshot.settings.backend not in ("auto", "builtin"):
        message = reserving.NEEDS_BUILTIN
    elif why := refusal(record, snapshot, now, not_before=one.not_before(now)):
        message = reserving.refused(record, why)
    else:
        return Status(
            state=ReservationState.ACCEPTED,
            message=reserving.summary(record, now),
            accepted_from=datetime.fromtimestamp(record.start, UTC),
        )
    # Keep the accepted start, so that a bad edit to one that has begun can be put right.
    kept = one.status.accepted_from
    return Status(state=ReservationState.REFUSED, message=message, accepted_from=kept)
