"""A server's status, which every page, extension and notification follows.

It is made from caches alone, so asking for it often costs the cluster nothing. Its field names are
those of its JSON, and times are seconds since the epoch. No sentence holds a time that a field
gives, so that a page can show that time in the browser's own zone.
"""

import hmac
import math
import time
from enum import StrEnum
from typing import Literal

import msgspec
from msgspec import Struct

from gpu_spawner.core.messages import budgets, running, users
from gpu_spawner.core.messages.budgeting import is_nearly_spent
from gpu_spawner.core.messages.controls import EXTEND
from gpu_spawner.core.model.budget import Balance
from gpu_spawner.core.model.verdict import OVER_BUDGET, Outcome
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.formats.appwrapper.wrapper import AWAY, CONFIRMATION
from gpu_spawner.formats.kind import Json, seconds
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.clock import time_of_day
from gpu_spawner.hub.options.budgets import (
    BudgetStatus,
    balances_of_server,
    budget_that_ends,
    overrun,
)
from gpu_spawner.hub.server import extend, idle, running_in_line, stop_warning
from gpu_spawner.hub.server.stop_warning import StopWarning
from gpu_spawner.hub.server_record import ServerPhase, ServerRecord
from gpu_spawner.hub.templates import TEMPLATES
from gpu_spawner.queue import Progress, State
from gpu_spawner.queue.backends.base import Capability, Submission

# For how long a start after a wait, or an admin's control, is worth a notification.
_FRESH = 30 * 60


class ServerState(StrEnum):
    STOPPED = "stopped"
    WAITING = "waiting"
    STARTING = "starting"
    RUNNING = "running"
    WARNED = "warned"
    STOPPING = "stopping"
    ENDED = "ended"  # stopped, with a reason to tell


class Gpus(Struct, frozen=True):
    count: int
    model: str  # empty if its node does not say


class Utilisation(Struct, frozen=True):
    busy: float  # from 0 to 1
    memory_used: int | None  # bytes
    memory_total: int | None


class PlaceInLine(Struct, frozen=True):
    message: str
    position: int | None = None
    starts_by: float | None = None
    turn_until: float | None = None
    expected: bool = False  # `starts_by` is no bound


class Notification(Struct, frozen=True):
    id: str  # the same for as long as this is the same event, even across a hub restart
    kind: Literal["started", "turn", "warning", "place", "kept", "time", "maintenance", "budget"]
    message: str


class Action(Struct, frozen=True):
    """A button. Pressing it sends a POST to `url`."""

    name: str
    label: str
    url: str
    confirm: str | None = None  # a question to ask first


class ServerStatus(Struct, kw_only=True):
    state: ServerState
    message: str
    now: float
    gpus: Gpus | None = None
    use: Utilisation | None = None  # None while it is unknown
    ends_at: float | None = None
    maintenance_at: float | None = None  # of its machine, if it may still be running then
    warning: StopWarning | None = None
    place: PlaceInLine | None = None
    notices: list[str] = []  # what its start has told its user, for as long as that holds
    budgets: list[BudgetStatus] = []  # the least left first
    notifications: list[Notification] = msgspec.field(default_factory=list, name="news")
    actions: list[Action] = []
    runs_jobs: bool = False  # whether its user may run background jobs
    ending_url: str


def state_of(spawner: SpawnerBase, submission: Submission | None) -> tuple[ServerState, str]:
    record = spawner.record
    why = record.cancellation or record.last_ending
    if spawner.pending == "spawn":
        waits = submission and (
            submission.progress.state is State.WAITING
            or submission.workload.phase is Phase.UNSCHEDULED
        )
        if waits and record.queued:
            return ServerState.WAITING, users.JOINING
        return ServerState.STARTING, running.STARTING
    cancelled = spawner.launch and spawner.launch.cancelled
    if not (spawner.active or cancelled):
        return (ServerState.ENDED, why) if why else (ServerState.STOPPED, running.STOPPED)
    if submission and submission.workload.phase is Phase.ENDED and not record.kept_place:
        return ServerState.STOPPING, running.stopping(submission.progress.notice)
    if spawner.pending == "stop" or cancelled:
        return ServerState.STOPPING, why or running.stopping()
    return ServerState.RUNNING, record.gpus_given or running.RUNNING


async def status_of(spawner: SpawnerBase) -> ServerStatus:
    return await _StatusBuilder(spawner).build()


class _StatusBuilder:
    def __init__(self, spawner: SpawnerBase) -> None:
        self.spawner, self.record, self.pod = spawner, spawner.record, spawner.user_pod
        self.submission = submission = self.pod.find()
        self.admitted = (
            submission.workload if submission and submission.workload.phase.admitted else None
        )
        state, message = state_of(spawner, submission)
        ending_url = spawner.api_url(f"ending/{signed_run(spawner, self.record.run_id)}")
        self.status = ServerStatus(
            state=state,
            message=message,
            now=time.time(),
            runs_jobs=spawner.max_jobs_per_user > 0 or self.record.jobs_by_hook,
            ending_url=ending_url,
        )

    async def build(self) -> ServerStatus:
        match self.status.state:
            case ServerState.WAITING if self.submission:
                await self._wait(self.submission)
                await self._admins_controls()
            case ServerState.STARTING:
                self._start()
            case ServerState.RUNNING:
                await self._run()
                await self._kept_place()
                await self._admins_controls()
            case ServerState.STOPPED | ServerState.ENDED:
                self._interrupted_wait()
        await self._budgets()
        return self.status

    def _button(self, name: str, label: str, confirm: str | None = None, query: str = "") -> None:
        self.status.actions.append(Action(name, label, self.spawner.api_url(name) + query, confirm))

    def _cancel_button(self, label: str) -> None:
        """It names this start, so that it frees the GPUs even if the server has just come up."""
        self._button("leave", label, query=f"?run={self.record.run_id}")

    async def _wait(self, submission: Submission) -> None:
        status, launch = self.status, self.spawner.launch
        progress = await submission.backend.progress(submission)
        past_waits = self.spawner.context.history.past_waits(submission, progress)
        status.place = _place(progress, status.message, past_waits)
        status.message = status.place.message
        status.notices = self.spawner.progress_events.timeless_notices()
        if launch and launch.may_start_without_gpus:
            self._button("meanwhile", running.WORK_WITHOUT_GPUS)
        self._cancel_button(running.LEAVE)

    def _start(self) -> None:
        self.status.notices = self.spawner.progress_events.timeless_notices()
        if self.record.kept_place and not self.record.kept_place.lost:
            self._button("leave", running.LEAVE, running.LEAVE_CONFIRM)
        elif self.record.workload:
            self.status.ends_at = stop_warning.ends_at(self.record, self.admitted)
            self._cancel_button(running.CANCEL)

    async def _run(self) -> None:
        spawner, status, admitted = self.spawner, self.status, self.admitted
        if models := self.pod.gpus(admitted):
            status.gpus = Gpus(sum(models.values()), ", ".join(m.title for m in models if m.name))
            status.message = self.record.gpus_given or running.has_gpus(status.gpus.count)
            if use := spawner.context.use.of(self.pod.key):
                status.use = Utilisation(use.busy, use.memory_used, use.memory_total)
        status.ends_at = stop_warning.ends_at(self.record, admitted)
        status.notices = spawner.progress_events.lasting_notices
        status.notifications += _started(self.record)
        settings = self.pod.queue.cluster.settings
        budget, now = budget_that_ends(self.submission), status.now
        if admitted and (ending := await overrun(self.pod, admitted)):
            budget, status.ends_at = ending.detail, admitted.admission.evict_at or ending.at
        if budget:
            status.notices = list(dict.fromkeys([*status.notices, budgets.sets_the_limit(budget)]))
        if admitted and (found := stop_warning.first(spawner, admitted, settings, now, budget)):
            status.warning, id_ = found
            status.state, status.message = ServerState.WARNED, status.warning.message
            status.notifications.append(Notification(id_, "warning", status.message))
        self._maintenance()
        if idle.may_keep(spawner):
            self._button("keep", running.KEEP)
        if extend.is_offered(spawner, self.submission):
            self._button("extend", EXTEND)
        if gpus := status.gpus:
            self._button("give-back", running.give_back(gpus.count), running.GIVE_BACK_CONFIRM)

    def _maintenance(self) -> None:
        """Say if its node is due for maintenance while it may still be running."""
        status, node = self.status, pod.node if (pod := self.pod.in_cluster) else ""
        due = [
            (window.start, one.stops and bool(self.admitted))
            for one in (self.pod.queue.cluster.snapshot().reservations if node else ())
            if one.node == node and (window := one.window(status.now))
        ]
        start, stops = min(due, default=(math.inf, False))
        if start < (status.ends_at or math.inf):
            message = running.maintenance_due(time_of_day(start), stops)
            id_, status.maintenance_at = f"due:{self.record.run_id}:{start}", start
            status.notifications.append(Notification(id_, "maintenance", message))
            if not status.warning:
                status.message = f"{status.message} {message}"

    async def _kept_place(self) -> None:
        """Add the place of a server that runs without its GPUs."""
        status, most = self.status, self.spawner.max_missed_turns
        if not self.record.kept_place:
            return
        if not (kept := running_in_line.place_of(self.spawner)):
            status.message = f"{status.message} {self.record.kept_place.lost or running.REMOVED}"
            return
        submission, wrapper = kept
        progress, missed = await submission.backend.progress(submission), wrapper.status.missed
        place = (await submission.backend.places(self.pod.namespace)).of(submission.workload)
        if self.spawner.record.phase is ServerPhase.SWITCHING:
            status.place = PlaceInLine(running.SWITCHING)
            return
        if (until := running_in_line.offer_ends(wrapper)) and status.now < until:
            # The published line may be older than the status, which names the nodes that are held.
            outcome = place.reason if place and not wrapper.status.nodes else Outcome.STARTS_NOW
            message = running.offer(Outcome(outcome), max(0, most - missed - 1))
            status.place = PlaceInLine(message, turn_until=until)
            id_ = f"turn:{submission.meta.uid}:{wrapper.offer_id}"
            status.notifications.append(Notification(id_, "turn", message))
            self._button("switch", running.SWITCH, running.SWITCH_CONFIRM)
        elif missed and wrapper.status.away and (not place or place.available):
            status.place = PlaceInLine(running.STILL_FREE)
            self._button("switch", running.SWITCH, running.SWITCH_CONFIRM)
        else:
            reminder = running.missed_offers(missed, most) if 0 < missed < most else ""
            past_waits = self.spawner.context.history.past_waits(submission, progress)
            status.place = _place(progress, users.QUEUE_DECIDING, reminder or past_waits)
        status.message = running.RUNNING_WITHOUT_GPUS
        self._button("leave", running.LEAVE, running.LEAVE_CONFIRM)

    async def _admins_controls(self) -> None:
        """Notify its user that an admin has changed its place, its estimate or its time."""
        if not ((submission := self.submission) and submission.wrapper):
            return
        workload, controls = submission.workload, submission.wrapper.status.controls
        waits, notifications = workload.phase.in_line, self.status.notifications
        # Once it runs, what was done to its place in line is no longer of interest.
        since = max(self.status.now - _FRESH, 0 if waits else workload.admission.admitted_at)
        if controls and (at := seconds(controls.last_at)) > since:
            id_ = f"control:{workload.uid}:{at:.3f}"
            notifications.append(Notification(id_, "place" if waits else "time", controls.notice))
        place = (
            (await submission.backend.places(self.pod.namespace)).of(workload) if waits else None
        )
        if place and place.moved_at > since:
            id_ = f"moved:{workload.uid}:{place.moved_at:.3f}"
            notifications.append(Notification(id_, "place", place.moved))

    async def _budgets(self) -> None:
        status, submission = self.status, self.submission
        balances = await balances_of_server(self.spawner)
        status.budgets = list(map(BudgetStatus.of, balances))
        status.notifications += map(low_budget, filter(is_nearly_spent, balances))
        if submission and status.place and submission.progress.reason == OVER_BUDGET:
            id_ = f"{OVER_BUDGET}:{submission.meta.uid}"
            status.notifications.append(Notification(id_, "place", submission.progress.notice))

    def _interrupted_wait(self) -> None:
        """Add the place that is kept for a start which the hub forgot, as in a restart."""
        status, run_id = self.status, self.record.run_id
        if status.message in (running.PLACE_EXPIRED, running.OFFER_MISSED):
            status.notifications.append(Notification(f"lost:{run_id}", "place", status.message))
            return
        submission = None if self.record.cancellation else self.spawner.place_in_line
        # A server that switches to its GPUs is stopped for a moment, and comes back by itself.
        if not submission or submission.workload.has_held_offer:
            return
        # Our dispatcher asks before it admits. Kueue has to be told not to, and MCAD cannot be.
        is_safe = (
            submission.backend.can(Capability.CONFIRMATION)
            or submission.workload.phase is Phase.AWAY
        )
        status.message = running.place_kept(self.spawner.place_timeout, others_pass=is_safe)
        status.place = PlaceInLine(status.message)
        self._button("resume", running.RESUME)
        self._button("leave", running.LEAVE)
        # The cache shows a wrapper for a moment after its deletion, but only a kept one is away.
        if submission.meta.annotation(CONFIRMATION) in ("", AWAY):
            id_ = f"kept:{submission.meta.uid}:{run_id}"
            status.notifications.append(Notification(id_, "kept", status.message))


def _place(progress: Progress, otherwise: str, more: str = "") -> PlaceInLine:
    position = users.in_line(progress.position) if progress.position else ""
    message = " ".join(filter(None, [progress.notice, position, progress.moved, more]))
    return PlaceInLine(
        message or otherwise, progress.position, progress.starts_by, expected=progress.expected
    )


def _started(record: ServerRecord) -> list[Notification]:
    """Only a start after a wait is worth one. Its user may have turned to something else."""
    if time.time() > record.waited_until + _FRESH:
        return []
    return [Notification(f"started:{record.run_id}", "started", running.started(record.gpus_given))]


def low_budget(balance: Balance) -> Notification:
    id_ = f"budget:{balance.budget.name}:{balance.user}:{balance.period.start:.0f}"
    return Notification(id_, "budget", budgets.running_low(balance))


def announcing_start(record: ServerRecord, ready: Json) -> Json:
    """Return the hub's "ready" event, with a script that has the page announce the start."""
    if not (notifications := msgspec.to_builtins(_started(record))):
        return ready
    script = TEMPLATES.get_template("announce.html").render(notifications=notifications)
    return ready | {"html_message": ready["html_message"] + script}


def signed_run(spawner: SpawnerBase, run_id: str) -> str:
    """Return the key with which an open tab can learn why this one run of its server stopped.

    The hub revokes the tab's token with the server, so that address is signed instead.
    """
    subject = repr(["gpu-spawner ending", spawner.user.name, spawner.name, run_id])
    return f"{run_id}-{hmac.digest(spawner.hub_secret, subject.encode(), 'sha256').hex()}"
