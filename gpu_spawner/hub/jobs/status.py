"""A job's status, which the command, the JupyterLab panel and the home page all show.

Its field names are those of its JSON, and times are seconds since the epoch.
"""

from collections.abc import Iterable
from enum import StrEnum
from urllib.parse import quote

from msgspec import Struct

from gpu_spawner.core.jobs import release, runs
from gpu_spawner.core.jobs.release import Hold
from gpu_spawner.core.messages import budgets
from gpu_spawner.core.messages import jobs as words
from gpu_spawner.core.model.job import Job, JobList, JobPhase
from gpu_spawner.formats.jobs import JOB_PODS
from gpu_spawner.hub.jobs.commands import server_in_the_way
from gpu_spawner.hub.jobs.controller import JobController
from gpu_spawner.hub.jobs.pods import files_of
from gpu_spawner.hub.options.budgets import budget_that_ends
from gpu_spawner.hub.server.status import Action, Utilisation
from gpu_spawner.queue import Progress, State


class JobState(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


class JobStatus(Struct, kw_only=True):
    id: int
    name: str
    state: JobState = JobState.WAITING
    message: str = ""
    position: int | None = None
    exit_code: int | None = None
    log: str  # a path in the home, as is `output`
    output: str | None  # the notebook that it writes
    array: int | None  # the id of its array's first job
    index: int | None
    gpus: int
    spare: bool
    attempt: int
    submitted: float
    started: float | None
    ended: float | None
    starts_by: float | None = None
    expected: bool = False  # `starts_by` is no bound
    ends_at: float | None = None
    use: Utilisation | None = None
    actions: list[Action] = []


async def statuses(
    controller: JobController, jobs: JobList, shown: Iterable[Job], first: Progress | None = None
) -> list[JobStatus]:
    """`first` stands in for the queue's word on the first of them, if it has just been made."""
    builder, found = _StatusBuilder(controller, jobs), list[JobStatus]()
    for job in shown:
        found.append(await builder.build(job, None if found else first))
    return found


def most_relevant(jobs: JobList, count: int) -> list[Job]:
    """Return all released jobs, the next so many of the rest, and so many that ended last."""
    ended = (job for job in jobs.jobs.values() if job.phase.final)
    latest = sorted(ended, key=lambda job: (-job.ended, -job.id))[:count]
    shown = [*jobs.in_phase(JobPhase.RELEASED), *jobs.in_phase(JobPhase.UNRELEASED)[:count]]
    return sorted([*shown, *latest], key=lambda job: job.id)


class _StatusBuilder:
    def __init__(self, controller: JobController, jobs: JobList) -> None:
        self._controller, self._jobs = controller, jobs
        self._waits = controller.waits[jobs.user]
        # The members of an array wait for the same, and there may be thousands.
        self._held: dict[tuple[int, Hold | None], tuple[str, bool]] = {}

    async def build(self, job: Job, expected: Progress | None) -> JobStatus:
        template = self._jobs.template_of(job)
        files = files_of(job, template)
        status = JobStatus(
            id=job.id,
            name=template.name,
            log=f"{files}.log",
            output=f"{files}.ipynb" if template.notebook else None,
            array=None if job.index is None else template.id,
            index=job.index,
            gpus=template.gpus,
            spare=template.spare,
            attempt=job.attempt,
            submitted=template.submitted,
            started=job.started or None,
            ended=job.ended or None,
        )
        if job.phase.final:
            status.state, status.message = JobState(job.phase), words.ended(job, template)
            status.exit_code = job.exit.code if job.exit else None
            return status
        is_unplaced = not job.node and job.template in self._waits.volumes
        if job.phase is JobPhase.UNRELEASED or is_unplaced:
            self._hold(status, job)
        else:
            await self._run(status, job, expected)
        if job.exit and status.state is JobState.WAITING:
            status.message = f"{words.requeued(job.exit, template)} {status.message}"
        if self._controller.is_blind and not expected:
            status.message = f"{status.message} {words.UNSEEN}"
        return status

    def _hold(self, status: JobStatus, job: Job) -> None:
        hold = self._waits.holds.get(job.id) if job.phase is JobPhase.UNRELEASED else Hold.VOLUME
        if (job.template, hold) not in self._held:
            self._held[job.template, hold] = self._why_held(job, hold)
        status.message, waits_for_server = self._held[job.template, hold]
        if waits_for_server:
            user, base = quote(self._jobs.user, safe=""), self._controller.context.hub.base_url
            url = f"{base}hub/api/gpus/users/{user}/jobs/{job.id}/stop-server"
            status.actions = [
                Action("stop-server", words.STOP_SERVER, url, words.STOP_SERVER_CONFIRM)
            ]

    def _why_held(self, job: Job, hold: Hold | None) -> tuple[str, bool]:
        """Return a sentence, and whether it is the user's server that the job waits for."""
        controller, template = self._controller, self._jobs.template_of(job)
        if hold is Hold.VOLUME and (in_use := self._waits.volumes.get(job.template)):
            server = server_in_the_way(controller, self._jobs, job)
            pods = controller.context.queue.cluster.watch(JOB_PODS).records
            is_a_job = f"{template.namespace}/{in_use.pod}" in pods
            holder = "another of your jobs" if is_a_job else "your other work"
            holder = f"your server {server.name}".strip() if server else holder
            return words.waits_for_volume(holder, in_use.exclusive), bool(server)
        if hold is Hold.BUDGET and (short := self._waits.shortfalls.get(job.template)):
            return budgets.for_a_job(short), False
        if error := self._waits.errors.get(job.template):
            return words.not_taken(error), False
        awaited = release.awaited(self._jobs, template)
        return words.held(hold, template, awaited) if hold else words.JOINING, False

    async def _run(self, status: JobStatus, job: Job, expected: Progress | None) -> None:
        pods, template = self._controller.pods, self._jobs.template_of(job)
        run = pods.run_of(self._jobs, job)
        submission, pod = run.find(), pods.live(run)
        status.ends_at = submission.workload.ends_at if submission else None
        if job.started or (pod and pod.started):
            status.state, status.message = JobState.RUNNING, words.running(job, template)
            status.started = job.started or (pod and pod.started) or None
            if name := budget_that_ends(submission):
                status.message = f"{status.message} {budgets.sets_the_limit(name, of='Its')}"
            if submission and (at := submission.workload.admission.evict_at):
                status.ends_at = min(at, status.ends_at or at)
                status.message = words.on_notice(words.reworded(submission.progress.notice))
            if use := self._controller.context.use.of(run.key):
                status.use = Utilisation(use.busy, use.memory_used, use.memory_total)
        elif pod and pod.node:
            status.message = words.PULL_FAILS if runs.lacks_image(pod) else words.STARTING
        elif submission:
            _wait(status, progress := expected or await submission.backend.progress(submission))
            past_waits = self._controller.context.history.past_waits(submission, progress)
            status.message = f"{status.message} {past_waits}".strip()
        else:
            status.message = words.JOINING


def _wait(status: JobStatus, progress: Progress) -> None:
    place = words.in_line(progress.position) if progress.position else ""
    told = " ".join(filter(None, [words.reworded(progress.notice), place, progress.moved]))
    status.message = told or (words.JOINING if progress.state is State.WAITING else words.STARTING)
    status.position, status.starts_by = progress.position, progress.starts_by
    status.expected = progress.expected
