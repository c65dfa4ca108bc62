"""Which of a user's jobs go to the queue now, and what holds back the rest."""

from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import replace
from enum import Enum, auto

from gpu_spawner.core.jobs.runs import checkpoint_time
from gpu_spawner.core.model.budget import HOUR
from gpu_spawner.core.model.job import Exit, Job, JobList, JobPhase, JobTemplate, Reason
from gpu_spawner.core.model.verdict import OverBudget

# How many like jobs of one user wait in line together. Whoever comes later is behind only these.
IN_LINE_AT_ONCE = 3


class Hold(Enum):
    """Why a job is not released."""

    LAST_RUN = auto()  # that has yet to leave
    AFTER = auto()
    BUDGET = auto()
    VOLUME = auto()
    ARRAY_LIMIT = auto()
    USER_CAP = auto()
    OWN_JOBS = auto()


def holds(
    jobs: JobList,
    in_line: Container[int],
    without_volume: Container[int],
    servers_gpus: int,
    shortfalls: Mapping[int, OverBudget],
) -> dict[int, Hold | None]:
    """Return what holds back each unreleased job, or None for one that is to be released.

    `in_line` has the ids of the released jobs that wait, and `without_volume` those of the
    templates whose volume another pod has. `shortfalls` is by template too.
    """
    out = [job for job in jobs.jobs.values() if job.phase is JobPhase.RELEASED or job.leaving]
    gpus = servers_gpus + sum(jobs.template_of(job).gpus for job in out)
    by_template = Counter(job.template for job in out)
    by_shape = Counter(jobs.template_of(job).shape for job in out if job.id in in_line)
    early = {template.id for template in jobs.open_templates if awaited(jobs, template)}
    is_capped = False  # once it is, smaller jobs wait too, or a large one might never get its turn

    def hold_on(job: Job, template: JobTemplate) -> Hold | None:
        if job.leaving:
            return Hold.LAST_RUN
        if template.id in early:
            return Hold.AFTER
        if lacks_hours(job, shortfalls.get(template.id)):
            return Hold.BUDGET
        if template.id in without_volume:
            return Hold.VOLUME
        if 0 < template.at_once <= by_template[template.id]:
            return Hold.ARRAY_LIMIT
        if by_shape[template.shape] >= IN_LINE_AT_ONCE:
            return Hold.OWN_JOBS
        is_over = is_capped or gpus + template.gpus > template.user_cap
        return Hold.USER_CAP if template.gpus and template.user_cap and is_over else None

    found: dict[int, Hold | None] = {}
    for job in sorted(jobs.in_phase(JobPhase.UNRELEASED), key=lambda j: jobs.template_of(j).spare):
        template = jobs.template_of(job)
        found[job.id] = hold = hold_on(job, template)
        is_capped |= hold is Hold.USER_CAP
        if not hold:
            gpus += template.gpus
            by_template[template.id] += 1
            by_shape[template.shape] += 1
    return found


def lacks_hours(job: Job, short: OverBudget | None) -> bool:
    """Return whether the job waits for more hours, rather than running for those that are left."""
    if not (short and short.flexible and short.fits):
        return bool(short)
    # A run that was stopped early, to save its work, has given back too little to begin again on.
    was_ended_by_budget = job.exit and job.exit.reason is Reason.OVER_BUDGET
    whole = short.balance.hours * HOUR / short.gpus
    return bool(was_ended_by_budget and short.fits <= checkpoint_time(whole))


def awaited(jobs: JobList, template: JobTemplate) -> list[Job]:
    """Return the jobs that these are to follow, and that have not succeeded."""
    earlier = (jobs.jobs[id_] for id_ in template.after if id_ in jobs.jobs)
    return [job for job in earlier if job.phase is not JobPhase.SUCCEEDED]


def without_the_stranded(jobs: JobList, now: float) -> JobList:
    """Cancel the jobs that were to follow one which has failed or been cancelled."""
    for template in jobs.open_templates:
        if lost := next((job for job in awaited(jobs, template) if job.phase.final), None):
            why = Exit(Reason.DEPENDENCY, detail=str(lost.id))
            jobs = jobs.with_jobs(
                replace(job, phase=JobPhase.CANCELLED, ended=now, exit=why)
                for job in jobs.unfinished
                if job.template == template.id
            )
    return jobs
