"""The next status of each wrapper, given one pass down the line."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpu_spawner.core.scheduling.lifecycle import Cause, Ending, ItemState, next_ending
from gpu_spawner.core.scheduling.line import Line
from gpu_spawner.dispatch import statuses
from gpu_spawner.formats.appwrapper.status import Status, moment
from gpu_spawner.formats.appwrapper.wrapper import Wrapper
from gpu_spawner.formats.kind import seconds

# How long room is held for a wrapper while its submitter is asked whether it is still there.
ANSWER_WITHIN = 5


@dataclass
class Steps:
    line: Line
    notice: float
    due: float = math.inf  # when something changes even if the cluster does not
    _admitted: set[str] = field(init=False)

    def __post_init__(self) -> None:
        self._admitted = {workload.key for workload in self.line.admitted}

    def waiting(self, wrapper: Wrapper, first_seen: float) -> Status:
        line, workload, now = self.line, wrapper.workload, self.line.now
        snapshot, teams = line.allocations.snapshot, line.allocations.teams(workload)
        status = statuses.queued(wrapper, first_seen, teams, snapshot.settings, now)
        verdict = line.verdicts[workload.key]
        if workload.key in self._admitted:
            if wrapper.answered or not wrapper.attended:
                return statuses.admitted(status, wrapper, verdict, teams, now)
            return self._invite(status)
        self._passed(first_seen + snapshot.settings.keep_room_after)
        if workload.absent:
            return statuses.unanswered(status, now).but(invitedat=status.invitedat or moment(now))
        # Until it may start again, the reason that it was sent back is the news.
        if not self._passed(workload.not_before) or verdict.admits:
            return status
        blocked = statuses.blocked(status, verdict, workload.key in line.reclaiming, now)
        if wrapper.attended and workload.key in line.allocations.new_nodes:
            blocked = blocked.but(invitedat=status.invitedat)
            return blocked if wrapper.answered else self._invite(blocked)
        return blocked

    def _invite(self, status: Status) -> Status:
        now = self.line.now
        if self._passed((seconds(status.invitedat) or now) + ANSWER_WITHIN):
            return statuses.unanswered(status, now)
        return statuses.invited(status, now)

    def admitted(self, wrapper: Wrapper, items: Mapping[str, ItemState]) -> Status:
        line, workload, now = self.line, wrapper.workload, self.line.now
        snapshot = line.allocations.snapshot
        pods = snapshot.pods_of(workload)
        succeeded = [key for key, state in items.items() if state is ItemState.SUCCEEDED]
        status = statuses.running(wrapper.status, pods, succeeded, now)
        contested = not status.placed and line.unmanaged_pods.contests(workload)
        ending = next_ending(workload, pods, items, snapshot.settings, contested)
        if ending and self._passed(ending.at):
            failed = [key for key, state in items.items() if state is ItemState.FAILED]
            return statuses.ended(
                status.but(finisheditems=(*succeeded, *failed)), wrapper, ending, now
            )
        if newcomer := line.victims.get(workload.key):
            at = workload.evict_at or now + self.notice
            ending = Ending(Cause.RECLAIMED, at, newcomer.title)
            # The newcomer's claim is on record first, or older work would take what is freed.
            if self._passed(at) and newcomer.reclaiming:
                return statuses.ended(status, wrapper, ending, now)
            return statuses.on_notice(status, ending, now)
        return statuses.reprieved(status, now) if status.evictat else status

    def _passed(self, deadline: float) -> bool:
        if deadline > self.line.now:
            self.due = min(self.due, deadline)
        return deadline <= self.line.now
