"""The loop that takes users' jobs through their lives: into the queue, to their end, and away.

A job runs once, whenever the hub is killed, because of the order of two pairs of writes. A run's
wrapper is created before the list says so, under a name that is the same each time. And the list
says that a run is over before its wrapper is deleted.
"""

import asyncio
import math
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace

from gpu_spawner.core.jobs import release, runs
from gpu_spawner.core.jobs.release import Hold
from gpu_spawner.core.messages import budgets
from gpu_spawner.core.messages import jobs as words
from gpu_spawner.core.model.budget import Balance
from gpu_spawner.core.model.job import Exit, Job, JobList, JobPhase, JobPod, JobTemplate, Reason
from gpu_spawner.core.model.verdict import OVER_BUDGET, OverBudget, VolumeInUse
from gpu_spawner.core.scheduling.endings import Cause, Ending
from gpu_spawner.formats.jobs import job_id_in
from gpu_spawner.formats.k8s.node import NODES
from gpu_spawner.formats.k8s.pod import HUB_USER
from gpu_spawner.history.schema import Actor, End
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.context import HubContext
from gpu_spawner.hub.jobs.lists import JobLists
from gpu_spawner.hub.jobs.pods import JobPods
from gpu_spawner.hub.options.budgets import balances_of, budget_that_ends
from gpu_spawner.hub.pod.user_pod import UserPod
from gpu_spawner.hub.server import notifications
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import next_change
from gpu_spawner.queue import Progress, QueueError, State
from gpu_spawner.queue.backends.base import Capability

_INTERVAL = 2
_HOUSEKEEPING_EVERY = 30
_AFTER_A_REFUSAL = 60
_ENDS = {
    Reason.TIME_LIMIT: End.TIME_LIMIT,
    Reason.OVER_BUDGET: End.OVER_BUDGET,
    Reason.CANCELLED: End.STOPPED,
    Reason.REMOVED: End.STOPPED,
}


@dataclass
class Waits:
    """Why one user's jobs waited, as of the latest round."""

    holds: dict[int, Hold | None] = field(default_factory=dict)  # by job
    # These are by template.
    volumes: dict[int, VolumeInUse] = field(default_factory=dict)
    shortfalls: dict[int, OverBudget] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)


class JobController:
    def __init__(self, context: HubContext) -> None:
        self.context, self._hub = context, context.hub
        self.lists = JobLists(context)
        self.pods = JobPods(context, self.wake)
        self.waits: defaultdict[str, Waits] = defaultdict(Waits)
        self._due: set[str] = set()
        self._rounds: dict[str, asyncio.Task[None]] = {}
        self._woken = asyncio.Event()
        # The users for whom no wrapper can have been created without their list saying so.
        self._fully_listed: set[str] = set()

    def wake(self, user: str) -> None:
        self._due.add(user)
        self._woken.set()

    async def run(self) -> None:
        await self._load()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_house())
            everybody_at = 0.0
            while True:
                if time.monotonic() >= everybody_at:
                    everybody_at = time.monotonic() + _INTERVAL
                    busy = (
                        user for user, jobs in self.lists.by_user.items() if jobs.open_templates
                    )
                    self._due.update(busy, self.lists.in_doubt)
                for user in self._due - self._rounds.keys():
                    self._due.remove(user)
                    self._rounds[user] = tasks.create_task(self._round(user))
                await next_change(self._woken, max(0, everybody_at - time.monotonic()))

    async def _load(self) -> None:
        """Jobs that were submitted earlier are seen out, even if jobs have been turned off."""
        while not self.lists.loaded:
            try:
                await self.lists.load()
            except ApiError as error:
                if not error.transient and self.context.configured("max_jobs_per_user"):
                    self._hub.log.warning("Jobs cannot be run: %s", error.advice)
                await next_change(self._woken, _INTERVAL if error.transient else _AFTER_A_REFUSAL)

    def is_orphaned(self, jobs: JobList) -> bool:
        """Return whether the list's user has been deleted."""
        return self._hub.users_created([jobs.user]).get(jobs.user, math.inf) > jobs.since

    @property
    def is_blind(self) -> bool:
        """Whether the caches could make a job that runs seem to have gone."""
        return bool(self.pods.cache.trouble or self.context.queue.trouble)

    async def _round(self, user: str) -> None:
        async with self.lists.locks[user]:
            await self.advance(user)
        del self._rounds[user]
        self._woken.set()

    async def advance(self, user: str) -> None:
        """Do all that is due for one user, whose lock is held. A failure is left for next time."""
        if not (jobs := self.lists.by_user.get(user)):
            return
        await self.pods.cache.answered.wait()
        if self.is_blind:
            return
        try:
            if is_orphaned := self.is_orphaned(jobs):
                by, now = words.BY_USER_DELETION, time.time()
                jobs = jobs.with_jobs(runs.cancelled(job, by, now) for job in jobs.unfinished)
            else:
                await self._tell_of_low_budgets(jobs)
            jobs = await self._record_endings(jobs)
            jobs = await self._clear_up(jobs)
            jobs = await self._release(jobs)
            if is_orphaned and not jobs.open_templates:
                await self.lists.delete(user)
                self.waits.pop(user, None)
        except (ApiError, QueueError) as error:
            self._hub.log.debug("Will try %s's jobs again: %s", user, error)
        except Exception:
            self._hub.log.exception("gpu-spawner could not look after %s's jobs this time", user)

    async def balances(self, jobs: JobList) -> list[Balance]:
        """Return those of the budgets that the user's unfinished jobs spend."""
        paying = [one for one in jobs.open_templates if one.gpus and not one.spare]
        if not paying:
            return []
        run = self.pods.run_of(jobs, Job(0, paying[0].id))
        return await balances_of(run, {one.team for one in paying})

    async def _tell_of_low_budgets(self, jobs: JobList) -> None:
        if (balances := await self.balances(jobs)) and (
            spawner := self._to_notify(jobs, jobs.open_templates[-1])
        ):
            notifications.tell_of_low_budgets(spawner, balances)

    def _to_notify(self, jobs: JobList, template: JobTemplate) -> SpawnerBase | None:
        spawner = self._hub.spawner(jobs.user, template.server) or self._hub.spawner(jobs.user, "")
        return spawner if spawner and spawner.notify_urls and not self.is_orphaned(jobs) else None

    async def _keep_house(self) -> None:
        while True:
            try:
                lists = self.lists.by_user
                created = self._hub.users_created(list(lists)) if lists else {}
                self._due.update(u for u in lists if created.get(u, math.inf) > lists[u].since)
                # The idle culler can delete a user who seems inactive, and their volume with them.
                if working := [user for user, jobs in lists.items() if jobs.open_templates]:
                    self._hub.mark_users_active(working)
                await self._delete_strays()
            except (ApiError, QueueError) as error:
                self._hub.log.debug("Will try again: %s", error)
            except Exception:
                self._hub.log.exception("gpu-spawner could not look after jobs this time")
            await asyncio.sleep(_HOUSEKEEPING_EVERY)

    async def _delete_strays(self) -> None:
        """Delete the wrappers that no list names, such as one whose creation outlasted a cancel.

        A command that runs is let finish, since it may be its list that has been lost.
        """
        queue = self.context.queue
        for submission in filter(self.context.owns, queue.submissions()):
            meta, name = submission.meta, submission.workload.name
            user, id_ = meta.annotation(HUB_USER), job_id_in(submission.workload.submitter.labels)
            if id_ is None or user in self.lists.unreadable or self.is_blind:
                continue
            jobs = self.lists.by_user.get(user)
            job = jobs.jobs.get(id_) if jobs else None
            is_open = job and (job.leaving or not job.phase.final)
            is_listed = jobs and job and is_open and self.pods.run_of(jobs, job).name == name
            pod = self.pods.cache.records.get(f"{meta.namespace}/{name}")
            if not (is_listed or (pod and pod.started and pod.exit_code is None)):
                self._hub.log.info("Deleting %s: no job of this hub wants it", meta.key)
                await queue.cancel(name, meta.namespace)

    # Runs that have ended

    async def _record_endings(self, jobs: JobList) -> JobList:
        before = self.lists.by_user[jobs.user]
        if jobs.user not in self._fully_listed:
            unreleased = (job for job in jobs.in_phase(JobPhase.UNRELEASED) if not job.leaving)
            found = [job for job in unreleased if self.pods.run_of(jobs, job).find()]
            jobs = jobs.with_jobs(replace(job, phase=JobPhase.RELEASED) for job in found)
        jobs = jobs.with_jobs(
            [await self._follow(jobs, j) for j in jobs.in_phase(JobPhase.RELEASED)]
        )
        jobs = await self.lists.save(release.without_the_stranded(jobs, time.time()))
        self.notify(before, jobs)
        return jobs

    async def _follow(self, jobs: JobList, job: Job) -> Job:
        """Return a released job as its pod and its wrapper now show it."""
        run, template = self.pods.run_of(jobs, job), jobs.template_of(job)
        ending, pod, now = await self._ending(run), self.pods.last_seen(run), time.time()
        if pod:
            job = replace(job, node=pod.node, started=pod.started)
            if not self.pods.live(run):
                pod = replace(pod, deleted=pod.deleted or now)
        if exit_ := self._exit(job, pod, ending) or (pod and runs.failed_start(pod, template, now)):
            return runs.ended(job, template, exit_, now)
        workload = submission.workload if (submission := run.find()) else None
        if workload and (ends_at := workload.ends_at):
            limit = workload.request.time_limit or 0
            if runs.is_due_to_requeue(job, template, limit, ends_at, now):
                why = Exit(Reason.TIME_LIMIT)
                if budget := budget_that_ends(submission):
                    why = Exit(Reason.OVER_BUDGET, detail=budgets.used_up(budget))
                again = runs.ended(job, template, why, now)
                return job if again.phase.final else replace(again, leave_by=ends_at)
        return job

    async def _ending(self, run: UserPod) -> Ending | None:
        """Return how the queue says that a run has ended, with its sentence as the detail."""
        progress: Progress | None
        if submission := run.find():
            if not submission.progress.state.final:
                return None
            progress = await submission.backend.progress(submission)
        elif not (progress := run.queue.eviction(run.wrapper_name, run.namespace)):
            # With its queue out of sight, a wrapper that is not found may well be there.
            is_seen = (await run.queue.selection.choose(run.namespace)).usable
            return Ending(Cause.ITEM_DELETED) if is_seen else None
        usual = {State.COMPLETED: Cause.COMPLETED, State.CANCELLED: Cause.ITEM_DELETED}
        cause = next((cause for cause in Cause if cause == progress.reason), None)
        cause = cause or usual.get(progress.state, Cause.EVICTED)
        return Ending(cause, detail=words.reworded(progress.notice))

    def _exit(self, job: Job, pod: JobPod | None, ending: Ending | None) -> Exit | None:
        nodes = self.context.queue.cluster.watch(NODES)
        node = nodes.records.get(job.node)
        is_down = not node or any(taint.key.endswith("/unreachable") for taint in node.taints)
        return runs.exit_of(pod, ending, bool(job.node and not nodes.trouble and is_down))

    def notify(self, before: JobList, jobs: JobList) -> None:
        """Tell the user of each submission whose last job has just ended. This is not repeated."""
        if jobs is before:
            return
        over = {job.template for job in before.unfinished} - {j.template for j in jobs.unfinished}
        for template in map(jobs.templates.__getitem__, sorted(over)):
            if spawner := self._to_notify(jobs, template):
                own = [job for job in jobs.jobs.values() if job.template == template.id]
                notifications.tell(spawner, *words.notification(own, template))

    async def _clear_up(self, jobs: JobList) -> JobList:
        """Delete what is left of each run that is over, and then each Secret that is not needed."""
        gone = []
        for job in (job for job in jobs.jobs.values() if job.leaving):
            run = self.pods.run_of(jobs, job)
            if end := _end_in_history(job):
                self.context.history.expect(run, end, stopped_by=_cancelled_by(job))
            await self.pods.remove(run, job.leave_by)
            if runs.has_left(self.pods.live(run), time.time()):
                gone.append(runs.cleared(job))
        jobs = jobs.with_jobs(gone)
        needed = {job.template for job in jobs.jobs.values() if job.leaving or not job.phase.final}
        for template in jobs.open_templates:
            if template.id not in needed:
                await self.pods.delete_secret(jobs.user, template)
                jobs = jobs.with_template(replace(template, has_secret=False))
        return await self.lists.save(jobs)

    # Runs that are to begin

    async def _release(self, jobs: JobList) -> JobList:
        waits, released = self.waits[jobs.user], jobs.in_phase(JobPhase.RELEASED)
        unplaced = [job for job in released if not job.node]
        waiting = [
            jobs.template_of(job) for job in (*unplaced, *jobs.in_phase(JobPhase.UNRELEASED))
        ]
        alike = {template.shape: template for template in waiting}
        by_shape = {shape: await self.pods.volume_in_use(jobs, one) for shape, one in alike.items()}
        waits.volumes = {one.id: in_use for one in waiting if (in_use := by_shape[one.shape])}
        waits.shortfalls = await self._shortfalls(jobs, waiting)
        if in_the_way := [job for job in unplaced if self._holds_others_up(jobs, job)]:
            self.wake(jobs.user)
            return await self.lists.save(jobs.with_jobs(map(runs.withdrawn, in_the_way)))
        before, waits.errors = jobs, {}
        self._fully_listed.discard(jobs.user)
        # Each is decided just before it is submitted, since a server may take GPUs meanwhile.
        while job := self._next_to_release(jobs):
            jobs = jobs.with_jobs([await self._submit(jobs, job)])
        await self.lists.save(jobs)
        if not waits.errors:  # a request that failed may have created its wrapper all the same
            self._fully_listed.add(jobs.user)
        self.notify(before, jobs)
        return jobs

    async def _shortfalls(self, jobs: JobList, waiting: list[JobTemplate]) -> dict[int, OverBudget]:
        alike = {(one.shape, one.duration): one for one in waiting}
        found = {key: await self.pods.shortfall(jobs, one) for key, one in alike.items()}
        return {one.id: short for one in waiting if (short := found[one.shape, one.duration])}

    def _holds_others_up(self, jobs: JobList, job: Job) -> bool:
        """Return whether to take a job back from the queue, until it can have what it lacks."""
        waits, run = self.waits[jobs.user], self.pods.run_of(jobs, job)
        submission, pod = run.find(), self.pods.live(run)
        # It would count towards its user's cap, perhaps for days.
        if release.lacks_hours(job, waits.shortfalls.get(job.template)):
            return bool(submission and submission.progress.reason == OVER_BUDGET)
        if job.template not in waits.volumes:
            return False
        # Only our own dispatcher knows to pass over work whose volume is in use.
        is_passed_over = submission and submission.backend.can(Capability.DISPATCHER)
        return not (is_passed_over or (pod and pod.node))

    def _next_to_release(self, jobs: JobList) -> Job | None:
        waits, servers = self.waits[jobs.user], 0
        if any(template.user_cap for template in jobs.open_templates):
            servers = sum(one.gpus_held for one in self._hub.active_spawners_of(jobs.user))
        in_line = {job.id for job in jobs.in_phase(JobPhase.RELEASED) if not job.node}
        waits.holds = release.holds(jobs, in_line, waits.volumes, servers, waits.shortfalls)
        free = (jobs.jobs[id_] for id_, hold in waits.holds.items() if not hold)
        return next((job for job in free if job.template not in waits.errors), None)

    async def _submit(self, jobs: JobList, job: Job) -> Job:
        template, on_their_way = jobs.template_of(job), self.context.gpus_on_their_way
        on_their_way[jobs.user] = template.gpus
        try:
            if not (manifest := await self.pods.manifest(jobs.user, template)):
                why = Exit(Reason.NOT_STARTED, detail=words.LOST_TEMPLATE)
                return runs.ended(job, template, why, time.time())
            cut = self.waits[jobs.user].shortfalls.get(template.id)
            await self.pods.submit(jobs, job, manifest, cut)
            return replace(job, phase=JobPhase.RELEASED)
        except QueueError as error:
            self.waits[jobs.user].errors[template.id] = str(error)
            return job
        finally:
            del on_their_way[jobs.user]


def _end_in_history(job: Job) -> End | None:
    """Return None where the queue itself has said why, and more exactly."""
    if not job.exit or job.exit.reason is Reason.EVICTED:
        return None
    if job.phase is JobPhase.SUCCEEDED:
        return End.FINISHED
    return _ENDS.get(job.exit.reason, End.FAILED)


def _cancelled_by(job: Job) -> str:
    """Return who cancelled it, as the history has that, unless it was its own user."""
    by = job.exit.detail if job.exit and job.exit.reason is Reason.CANCELLED else ""
    return by and (Actor.SERVICE if by.startswith("the service ") else Actor.ADMIN)
