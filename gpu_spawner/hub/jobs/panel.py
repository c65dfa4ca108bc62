"""What JupyterLab's panel shows of a user's jobs. Its size does not grow with an array's."""

import time
from collections import defaultdict
from collections.abc import Container
from dataclasses import replace

from msgspec import Struct

from gpu_spawner.core.messages import jobs as words
from gpu_spawner.core.messages.budgeting import is_nearly_spent
from gpu_spawner.core.model.job import Exit, Job, JobList, JobPhase, Reason
from gpu_spawner.hub.jobs.controller import JobController
from gpu_spawner.hub.jobs.status import JobState, JobStatus, most_relevant, statuses
from gpu_spawner.hub.server.status import Notification, low_budget

# For how long an ending is worth a notification, and how many are told at once.
_FRESH = 24 * 3600
_MOST_ENDINGS = 5


class Group(Struct, frozen=True):
    """The jobs of one submission: a single job, or an array."""

    id: int
    last_id: int
    name: str
    counts: dict[JobState, int]  # of all its jobs
    jobs: list[JobStatus]  # the most relevant of them


class Ending(Struct, frozen=True):
    id: str
    message: str
    succeeded: bool


class Panel(Struct, frozen=True):
    now: float
    groups: list[Group]  # the latest first
    has_more: bool  # whether a higher limit would show more
    endings: list[Ending]
    news: list[Notification]  # of budgets. A job's team need not be that of any server


async def panel_of(
    controller: JobController, jobs: JobList, limit: int, kept: Container[int]
) -> Panel:
    """`kept` has the ids of jobs whose output is being read, which therefore stay in view."""
    members: defaultdict[int, list[Job]] = defaultdict(list)
    for job in jobs.jobs.values():
        members[job.template].append(job)
    ended = [id_ for id_, own in members.items() if all(job.phase.final for job in own)]
    ended.sort(key=lambda id_: -max(job.ended for job in members[id_]))
    in_view = {
        *ended[:limit],
        *sorted(members.keys() - ended)[:limit],
        *(job.template for job in jobs.in_phase(JobPhase.RELEASED)),
        *(job.template for job in jobs.jobs.values() if job.id in kept),
        *([max(members)] if members else []),  # the one that has just been submitted
    }
    groups = [
        await _group(controller, jobs, members[id_], max(1, limit // 4), kept)
        for id_ in sorted(in_view, reverse=True)
    ]
    now, shown = time.time(), sum(len(group.jobs) for group in groups)
    endings = [_ending(jobs, members[id_]) for id_ in ended if _is_news(members[id_], now)]
    news = [low_budget(one) for one in await controller.balances(jobs) if is_nearly_spent(one)]
    return Panel(now, groups, shown < len(jobs.jobs), endings[:_MOST_ENDINGS], news)


async def _group(
    controller: JobController, jobs: JobList, own: list[Job], count: int, kept: Container[int]
) -> Group:
    """An array's failures are shown even when many of its jobs have succeeded since."""
    shown = [
        *most_relevant(replace(jobs, jobs={job.id: job for job in own}), count),
        *[job for job in own if job.phase is JobPhase.FAILED][:count],
        *(job for job in own if job.id in kept),
    ]
    found = await statuses(controller, jobs, sorted(set(shown), key=lambda job: job.id))
    # Every released job is shown, so any other that has not ended is waiting.
    states = {job.id: JobState(job.phase) if job.phase.final else JobState.WAITING for job in own}
    states |= {status.id: status.state for status in found}
    listed = list(states.values())
    counts = {state: listed.count(state) for state in JobState if state in listed}
    return Group(own[0].id, own[-1].id, jobs.template_of(own[0]).name, counts, found)


def _is_news(own: list[Job], now: float) -> bool:
    """Users need not be told of what they have cancelled themselves."""
    last = max(own, key=lambda job: job.ended)
    return last.ended > now - _FRESH and last.exit != Exit(Reason.CANCELLED)


def _ending(jobs: JobList, own: list[Job]) -> Ending:
    template = jobs.template_of(own[0])
    _, message = words.notification(own, template)
    succeeded = all(job.phase is JobPhase.SUCCEEDED for job in own)
    return Ending(f"job:{template.uid}", message, succeeded)
