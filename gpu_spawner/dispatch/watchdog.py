"""Trying again after a pass that fails, and ending the process when passes do not finish.

A dispatcher that decides nothing must not look well, so what is found here goes on the Lease, which
users and `doctor` read, and into /healthz and the metrics.
"""

import asyncio
import faulthandler
import logging
import sys
import time
import traceback
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

from gpu_spawner import threads
from gpu_spawner.dispatch import metrics
from gpu_spawner.formats.k8s.lease import Condition, Health
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.leader import Election, NotLeader

log = logging.getLogger(__name__)

# The longest pass takes several seconds of CPU, and a busy machine may give it a tenth of a core.
_STUCK_AFTER = 30
_GIVE_UP_AFTER = 90
_BLOCKED_AFTER = 90  # for the event loop
_LOOK_EVERY = 1
# Before each new attempt. A failure after the last of these ends the process.
_PAUSES = (0.5, 1, 2, 4, 8, 15, 30)
_PAUSE_FOR_API = 5.0
# Failures are in a row unless the dispatcher has worked for this long between them.
_SETTLED = 60
_STDERR = 2


class Unhealthy(Exception):
    """Only a new process could help."""


@dataclass(slots=True)
class _Pass:
    task: asyncio.Task[Any] | None = field(default_factory=asyncio.current_task)
    requests: int = 0  # that the API server has yet to answer
    # When it began, or its last request ended.
    working_since: float = field(default_factory=time.monotonic)


# The caches and the Lease make requests all the time, and those excuse no pass.
_requester: ContextVar[_Pass] = ContextVar("requester")


class Watchdog:
    """Follows the passes. One serves the whole process, since a stuck thread outlasts a term."""

    def __init__(self) -> None:
        self.calls: threads.Calls = {}
        self._election: Election | None = None  # while we lead
        self._pass: _Pass | None = None
        self._due_since: float | None = None  # when the first pass that has not finished began
        self._worked_since: float | None = None  # when this attempt finished its first pass
        self._stuck = self._failing = False

    def problem(self) -> str:
        """Return why /healthz fails. The last leader's fault is no reason to restart this one."""
        if self._stuck:
            return "A pass is stuck."
        return "Passes keep failing." if self._failing else ""

    def overdue(self) -> float:
        """Return for how many seconds a pass has been due with none finished."""
        return max(0, time.time() - self._due_since) if self._due_since else 0

    async def lead(
        self,
        election: Election,
        attempt: Callable[[], Coroutine[Any, Any, None]],
        fatal: type[Exception],
    ) -> NoReturn:
        """Run `attempt` for one term, and again whenever it fails with anything but `fatal`."""
        self._election = election
        self._due_since = election.health.since if election.health.faulty else None
        failures, last = 0, ""
        try:
            while True:
                error = await self._failure_of(attempt, fatal)
                metrics.PASS_ERRORS.inc()
                self._due_since = self._due_since or time.time()
                if self._worked_since and time.monotonic() > self._worked_since + _SETTLED:
                    failures, last = 0, ""
                if isinstance(error, ApiError) and error.transient:
                    # A new process would meet the same API server.
                    pause = _PAUSE_FOR_API
                elif (failures := failures + 1) <= len(_PAUSES):
                    pause = _PAUSES[failures - 1]
                else:
                    self._report_failing()
                    raise Unhealthy(f"{failures} passes in a row failed, the last with {error!r}.")
                # One failure, which the next attempt gets over, need not worry those who wait.
                if failures > 1:
                    self._report_failing()
                new, last = repr(error) != last, repr(error)
                message = "A pass failed with %r. Trying again in %g s."
                log.error(message, error, pause, exc_info=error if new else None)
                await asyncio.sleep(pause)
        finally:
            self._election, self._due_since, self._failing = None, None, False

    async def _failure_of(
        self, attempt: Callable[[], Coroutine[Any, Any, None]], fatal: type[Exception]
    ) -> BaseException:
        self._worked_since, term = None, asyncio.current_task()
        try:
            # In a task of its own, so that a stray CancelledError can be told from the term's end.
            with threads.recording(self.calls):
                await asyncio.create_task(attempt())
        except (Exception, asyncio.CancelledError) as error:
            if BaseExceptionGroup("", [error]).subgroup((NotLeader, fatal)):
                raise
            if term and term.cancelling():
                raise asyncio.CancelledError from error
            return first_of(error)
        return RuntimeError("the dispatcher's loop ended")

    @contextmanager
    def passing(self) -> Iterator[None]:
        """The block is one pass, which has finished if it raises nothing."""
        self._pass, self._due_since = _Pass(), self._due_since or time.time()
        token = _requester.set(self._pass)
        try:
            yield
        finally:
            _requester.reset(token)
            self._pass = None
        if self._failing:
            log.info("A pass has finished again.")
        self._failing, self._worked_since = False, self._worked_since or time.monotonic()
        # Passes can finish while a thread beside them is stuck, such as the one that publishes.
        if not self._stuck:
            self._report_working()

    @contextmanager
    def requesting(self) -> Iterator[None]:
        """The block is a request. However long the API server takes, the pass is not stuck."""
        requester = _requester.get(None) or _Pass()
        requester.requests += 1
        try:
            yield
        finally:
            requester.requests -= 1
            requester.working_since = time.monotonic()

    async def run(self) -> NoReturn:
        """Raise `Unhealthy` once a pass or a thread has been stuck for too long."""
        while True:
            # If the event loop itself is held up, no Python code of ours may ever run again. This
            # timer needs none: it prints each thread's stack and exits with status 1. It is left
            # running at the end, so that it also bounds the interpreter's wait for its threads.
            faulthandler.dump_traceback_later(_BLOCKED_AFTER, exit=True, file=_STDERR)
            await asyncio.sleep(_LOOK_EVERY)
            self._look()

    def _look(self) -> None:
        now, began = time.monotonic(), list(self.calls.copy().values())
        if self._pass and not self._pass.requests:
            began.append(self._pass.working_since)
        lasted = now - min(began, default=now)
        was_stuck, self._stuck = self._stuck, lasted > _STUCK_AFTER
        if self._stuck:
            if not was_stuck:
                log.error("A pass has been stuck for %.0f s, at:\n%s", lasted, self._stacks())
            self._due_since = self._due_since or time.time() - lasted
            self._report(Condition.STUCK)
        elif was_stuck:
            log.info("The pass is no longer stuck.")
            if not (self._pass or self._failing):
                self._report_working()
        if lasted > _GIVE_UP_AFTER:
            raise Unhealthy(f"A pass has been stuck for {lasted:.0f} s.")

    def _report_working(self) -> None:
        self._due_since = None
        if self._election:
            self._election.report(Health())

    def _report_failing(self) -> None:
        self._failing = True
        self._report(Condition.FAILING)

    def _report(self, condition: Condition) -> None:
        if self._election:
            self._election.report(Health(condition, self._due_since or time.time()))

    def _stacks(self) -> str:
        """Return the stacks of the calls in threads, or else of what the pass awaits."""
        frames = sys._current_frames()
        running = (frames[thread] for thread in self.calls.copy() if thread in frames)
        lines = [line for frame in running for line in traceback.format_stack(frame)]
        awaited: Any = self._pass and self._pass.task and not lines and self._pass.task.get_coro()
        while frame := getattr(awaited, "cr_frame", None):
            lines += traceback.format_stack(frame, limit=1)
            awaited = awaited.cr_await
        return "".join(lines).rstrip()


def first_of(error: BaseException) -> BaseException:
    """Return the error itself, out of the groups that task groups have put around it."""
    return first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
