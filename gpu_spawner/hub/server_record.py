"""A server's progress: one immutable record with a phase, and the transitions that change it.

The record is saved as the spawner's state. Each method returns the next record, which the caller
gives to `spawner.advance`. Those that begin `with_` leave the phase as it is.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from enum import Enum, auto
from typing import Any, Self

from gpu_spawner.core.model.workload import Workload
from gpu_spawner.formats.kind import Json


class ServerPhase(Enum):
    STOPPED = auto()
    # Its options are being read, or its pod has gone straight to Kubernetes.
    STARTING = auto()
    # Its pod is in the queue, and has no node yet.
    WAITING = auto()
    # The queue has admitted it, and its pod is starting on a node.
    ADMITTED = auto()
    RUNNING = auto()
    # It starts, and then runs, without its GPUs. Its wrapper is only a place in line.
    STARTING_IN_LINE = auto()
    RUNNING_IN_LINE = auto()
    # It is being stopped in order to start again with the GPUs that are offered to it.
    SWITCHING = auto()
    # It was WAITING or ADMITTED when the hub went down, and may or may not have come up since.
    INTERRUPTED = auto()

    @property
    def starts_through_queue(self) -> bool:
        return self in (ServerPhase.WAITING, ServerPhase.ADMITTED)


# A server may also stop in any phase.
TRANSITIONS = {
    ServerPhase.STOPPED: {ServerPhase.STARTING},
    ServerPhase.STARTING: {ServerPhase.WAITING, ServerPhase.RUNNING},
    ServerPhase.WAITING: {ServerPhase.ADMITTED, ServerPhase.STARTING, ServerPhase.STARTING_IN_LINE},
    ServerPhase.ADMITTED: {ServerPhase.RUNNING},
    ServerPhase.RUNNING: set(),
    ServerPhase.STARTING_IN_LINE: {ServerPhase.RUNNING_IN_LINE},
    ServerPhase.RUNNING_IN_LINE: {ServerPhase.SWITCHING},
    ServerPhase.SWITCHING: {ServerPhase.RUNNING_IN_LINE},
    ServerPhase.INTERRUPTED: {ServerPhase.RUNNING},
}

_NOT_SAVED = ("phase", "accepted_options", "workload", "queued")
_SAVED_AS = {"cancellation": "farewell", "kept_place": "meanwhile"}
# Enough ids to outlast any notification that could still be in a server's status.
_IDS_REMEMBERED = 16


@dataclass(frozen=True, slots=True)
class IdleWatch:
    """How near a running server is to being stopped as idle. A time that is not set is 0."""

    warned_at: float = 0
    stops_at: float = 0
    kept_at: float = 0  # when its user last pressed "Keep it"
    keeps: int = 0  # how often they have done so with no work in between
    for_cost: bool = False  # the warning is because its machine is paid for, whoever waits


@dataclass(frozen=True, slots=True)
class KeptPlace:
    """The place in line of a server that runs without its GPUs."""

    options: Json  # those with which it is to start when its user switches
    since: float  # when its wait began
    lost: str = ""  # why the place was given up, if it was


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerRecord:
    phase: ServerPhase = ServerPhase.STOPPED

    # These outlast a stop.
    run_id: str = ""  # tells the present or the last start from every other
    accepted_options: Json = field(default_factory=dict)  # of the last start that was not refused
    options_in_line: Json = field(default_factory=dict)  # of a queued start, until it is up
    last_ending: str = ""  # why it last stopped, until the next start is accepted
    cancellation: str = ""  # confirms that its user gave up the last start, until the next begins
    left_line: bool = False  # whether it gave up a place that may still have to be deleted
    notified: Sequence[str] = ()  # the ids of the latest notifications that were sent
    # Only on a user's default server: by budget, the start of the period in which they were told
    # that it is running out.
    low_budgets: Mapping[str, float] = field(default_factory=dict)

    # These are of the present run.
    workload: Workload | None = None  # set once this hub process has checked capacity for it
    queued: bool = False  # whether this hub process sent its pod to the queue
    waited_until: float = 0  # when its wait ended, or 0 if it did not have to wait
    ends_at: float = 0  # when it reaches its time limit, or 0 if it has none
    gpus_given: str = ""  # the sentence that says which GPUs it has
    gpu_worked_at: float = 0  # roughly, or 0 once its GPUs have been seen to rest
    idle_watch: IdleWatch = IdleWatch()
    warned: Mapping[str, float] = field(default_factory=dict)  # by cause, the last warning's time
    kept_place: KeptPlace | None = None
    jobs_by_hook: bool = False  # a group or a hook turned jobs on, which a restarted hub forgets

    @classmethod
    def from_state(cls, state: Json, active: bool) -> Self:
        """Read a spawner's saved state. `active` is whether the hub has it as starting or running.

        The phase is worked out and not saved, since no start outlives the process that began it.
        """
        saved = {name: state[key] for name, key in cls._keys().items() if key in state}
        saved["idle_watch"] = IdleWatch(**saved.get("idle_watch", {}))
        if "kept_place" in saved:
            saved["kept_place"] = KeptPlace(**saved["kept_place"])
        if not active:
            phase = ServerPhase.STOPPED
        elif "kept_place" in saved:
            phase = ServerPhase.RUNNING_IN_LINE
        else:
            phase = ServerPhase.INTERRUPTED if "options_in_line" in saved else ServerPhase.RUNNING
        return cls(phase=phase, **saved)

    def to_state(self) -> Json:
        values = {key: getattr(self, name) for name, key in self._keys().items()}
        return {
            key: _as_json(value) if isinstance(value, IdleWatch | KeptPlace) else value
            for key, value in values.items()
            if value and value != IdleWatch()
        }

    @classmethod
    def _keys(cls) -> dict[str, str]:
        names = (one.name for one in fields(cls) if one.name not in _NOT_SAVED)
        return {name: _SAVED_AS.get(name, name) for name in names}

    # A start

    def begin(self, run_id: str) -> Self:
        return self._to(ServerPhase.STARTING, run_id=run_id, cancellation="")

    def with_workload(self, workload: Workload) -> Self:
        return replace(self, workload=workload)

    def with_start_accepted(self, options: Json) -> Self:
        """Its start was not refused, so what became of the last one is no longer of interest."""
        return replace(self, accepted_options=options, last_ending="", left_line=False)

    def with_jobs_by_hook(self) -> Self:
        return replace(self, jobs_by_hook=True)

    def with_accepted_options(self, options: Json) -> Self:
        return replace(self, accepted_options=options)

    def join_line(self, options: Json) -> Self:
        return self._to(ServerPhase.WAITING, queued=True, options_in_line=options)

    def admit(self, waited_until: float, ends_at: float) -> Self:
        return self._to(ServerPhase.ADMITTED, waited_until=waited_until, ends_at=ends_at)

    def with_gpus_given(self, gpus: str) -> Self:
        return replace(self, gpus_given=gpus)

    def give_up_gpus(self) -> Self:
        """No machine came, so it leaves the line and begins again without GPUs."""
        return self._to(ServerPhase.STARTING, workload=None, queued=False, options_in_line={})

    def finish_start(self) -> Self:
        phase = ServerPhase.RUNNING_IN_LINE if self.kept_place else ServerPhase.RUNNING
        return self._to(phase, options_in_line={})

    # Working without GPUs while it waits for them

    def keep_place(self, since: float) -> Self:
        return self._to(
            ServerPhase.STARTING_IN_LINE,
            kept_place=KeptPlace(self.options_in_line, since),
            workload=None,
            queued=False,
            options_in_line={},
        )

    def with_place_lost(self, why: str) -> Self:
        """The first reason stands."""
        place = self.kept_place
        return replace(self, kept_place=place and replace(place, lost=place.lost or why))

    def begin_switch(self) -> Self:
        return self._to(ServerPhase.SWITCHING)

    def call_off_switch(self) -> Self:
        return self._to(ServerPhase.RUNNING_IN_LINE)

    # A run

    def with_gpu_work(self, at: float) -> Self:
        return replace(self, gpu_worked_at=at)

    def with_idle_watch(self, watch: IdleWatch) -> Self:
        return replace(self, idle_watch=watch)

    def with_idle_spell_ended(self) -> Self:
        """The last idle warning has been dealt with, so the next is sent however soon it comes."""
        return replace(self, warned={k: at for k, at in self.warned.items() if k != "idle"})

    def with_warning(self, cause: str, at: float) -> Self:
        return replace(self, warned={**self.warned, cause: at})

    def with_notification(self, notification_id: str) -> Self:
        return replace(self, notified=[*self.notified, notification_id][-_IDS_REMEMBERED:])

    def with_low_budget(self, name: str, period_start: float) -> Self:
        return replace(self, low_budgets={**self.low_budgets, name: period_start})

    # A stop

    def with_ending(self, why: str) -> Self:
        return replace(self, last_ending=why)

    def with_cancellation(self, confirmation: str) -> Self:
        return replace(self, cancellation=confirmation)

    def with_line_left(self, still_to_delete: bool) -> Self:
        return replace(self, left_line=still_to_delete)

    def with_wait_lapsed(self, why: str) -> Self:
        """The place that was kept for it across a restart of the hub has gone."""
        return replace(self, last_ending=why, options_in_line={})

    def stop(self) -> Self:
        return type(self)(
            run_id=self.run_id,
            accepted_options=self.accepted_options,
            options_in_line={} if self.phase is ServerPhase.ADMITTED else self.options_in_line,
            last_ending=self.last_ending,
            cancellation=self.cancellation,
            left_line=self.left_line,
            notified=self.notified,
            low_budgets=self.low_budgets,
        )

    def _to(self, phase: ServerPhase, **changes: Any) -> Self:
        if phase in TRANSITIONS[self.phase]:
            return replace(self, phase=phase, **changes)
        # The hub may stop a server while its start, or its switch, is still winding down.
        if self.phase is ServerPhase.STOPPED:
            return self
        raise RuntimeError(f"A server cannot go from {self.phase.name} to {phase.name}")


def _as_json(part: IdleWatch | KeptPlace) -> Json:
    return {name: value for name, value in asdict(part).items() if value is not False}
