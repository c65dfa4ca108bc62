"""What a user can do to their jobs: submit them, cancel them, and stop a server for one."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from hashlib import sha256
from typing import Any

import msgspec
from tornado.web import HTTPError

from gpu_spawner.core.jobs import runs
from gpu_spawner.core.messages import jobs as words
from gpu_spawner.core.messages import users
from gpu_spawner.core.model.job import Job, JobList, JobPhase, JobTemplate
from gpu_spawner.core.model.spelling import suggest
from gpu_spawner.formats.jobs import JOB_LABEL
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.errors import Declined, Refusal
from gpu_spawner.hub.jobs.controller import JobController
from gpu_spawner.hub.jobs.request import FIELDS, JobRequest
from gpu_spawner.hub.options.gpus import Trial
from gpu_spawner.hub.options.names import DURATION
from gpu_spawner.hub.options.server_copy import ServerCopy, UnknownOption
from gpu_spawner.hub.pod.user_pod import Terms
from gpu_spawner.kube.client import ApiError
from gpu_spawner.queue import Progress, State
from gpu_spawner.queue.backends.base import Capability

_BUILT_WITHIN = 60


async def list_of(controller: JobController, user: str) -> JobList:
    """Return the user's jobs. A hub that has jobs off may lack the right to read them."""
    lists, context = controller.lists, controller.context
    try:
        await lists.load()
    except ApiError as error:
        if error.transient or context.configured("max_jobs_per_user"):
            raise _unavailable(error) from None
    jobs = lists.of(user)
    if jobs and not controller.is_orphaned(jobs):
        return jobs
    return JobList(user, since=max([time.time(), *context.hub.users_created([user]).values()]))


async def submit(
    controller: JobController, handler: Any, server: SpawnerBase, request: JobRequest
) -> tuple[list[Job], Progress]:
    """Return the jobs that were made, and what the queue is expected to say of the first.

    Raises `HTTPError`, and then nothing has been queued.
    """
    user, pods = server.user.name, controller.pods
    copy = ServerCopy(server, request.options, {JOB_LABEL: "0"}, request.spare)
    async with _explained(copy.spawner):
        await copy.spawner.run_steps_before_hooks(handler)
        await check_offered(copy.spawner, request.spare)
        _check_room(await list_of(controller, user), request, copy.spawner.max_jobs_per_user)
        pod, terms, trial = await copy.build()
    expected = await _expected(copy, trial)
    async with _changing(controller, user) as jobs:
        _check_room(jobs, request, copy.spawner.max_jobs_per_user)
        template = _template(jobs.next_id, request, copy.spawner, terms, trial)
        hidden = copy.hide_environment(pod, pods.secret_name(user, template.id))
        template = await pods.store(user, template, pod, request.task, hidden)
        try:
            await controller.lists.save(jobs.with_submission(template, request.indexes))
        except ApiError:
            # The list may have been written. Without their Secret, its new jobs can never run.
            with suppress(ApiError):
                await pods.delete_secret(user, template)
            raise
        await controller.advance(user)
    made = controller.lists.by_user[user].jobs.values()
    return [job for job in made if job.template == template.id], expected


async def check_offered(spawner: SpawnerBase, spare: bool) -> None:
    if not spawner.max_jobs_per_user:
        raise HTTPError(403, "%s", words.OFF)
    queue = await spawner.context.connect()
    backend = await queue.selection.choose(spawner.namespace)
    if not backend.usable:
        raise Refusal(f"{words.NO_QUEUE} {backend.refusal}".strip())
    if spare and not backend.can(Capability.SPARE):
        raise Refusal(words.NO_SPARE)


def _check_room(jobs: JobList, request: JobRequest, most: int) -> None:
    asked, unfinished = len(request.indexes), len(jobs.unfinished)
    if asked + unfinished > most:
        raise Refusal(words.too_many(asked, unfinished, most))
    for id_ in request.after:
        job = jobs.jobs.get(id_)
        if not job or job.phase in (JobPhase.FAILED, JobPhase.CANCELLED):
            raise Refusal(words.cannot_follow(id_, job))


@asynccontextmanager
async def _explained(spawner: SpawnerBase) -> AsyncIterator[None]:
    """Give the building of a job's pod a deadline, and put any failure in its user's words."""
    try:
        async with asyncio.timeout(max(spawner.start_timeout, _BUILT_WITHIN)):
            yield
    except UnknownOption as error:
        known = {*error.known, *FIELDS}
        raise Refusal(
            f'A job has no field "{error.name[:40]}".{suggest(error.name, known)} '
            f"Its fields are: {', '.join(sorted(known))}."
        ) from None
    except Refusal as refusal:
        raise Refusal(words.reworded(str(refusal)), refusal.outcome) from None
    except HTTPError:
        raise
    except Exception as error:
        spawner.log.exception("Could not build a job's pod for %s", spawner.user.name)
        raise HTTPError(500, "%s", words.not_built(str(error) or type(error).__name__)) from None


async def _expected(copy: ServerCopy, trial: Trial) -> Progress:
    """The queue itself has yet to judge the job when its user is answered."""
    backend, verdict = copy.choices.backend, trial.verdict
    position, estimate = None, None
    if verdict.outcome.waits and backend.can(Capability.LINE):
        position, estimate = await backend.place_for(trial.workload)
    return Progress(
        State.ADMITTED if verdict.admits else State.WAITING,
        verdict.outcome.value,
        notice=" ".join([*copy.notices, users.explain(verdict)]),
        position=position,
        starts_by=estimate and estimate.at,
        expected=bool(estimate and estimate.expected),
    )


def _template(
    id_: int, request: JobRequest, spawner: SpawnerBase, terms: Terms, trial: Trial
) -> JobTemplate:
    options = {key: value for key, value in spawner.user_options.items() if key != DURATION}
    shape = repr(
        [spawner.name, request.spare, msgspec.json.encode(options, order="sorted", enc_hook=repr)]
    )
    return JobTemplate(
        id=id_,
        uid=secrets.token_hex(4),
        name=request.name,
        server=spawner.name,
        namespace=spawner.namespace,
        submitted=time.time(),
        notebook=bool(request.task["notebook"]),
        gpus=spawner.context.gpu_count(trial.workload),
        shape=sha256(shape.encode()).hexdigest()[:8],
        spare=request.spare,
        requeue=request.requeue,
        after=request.after,
        at_once=request.at_once,
        team=terms.team,
        gpu_models=terms.need.models,
        gpu_memory=terms.need.memory,
        duration=terms.duration,
        priority=spawner.queue_priority,
        user_cap=spawner.max_gpus_per_user,
        start_timeout=spawner.start_timeout,
    )


async def cancel(
    controller: JobController, user: str, ids: Collection[int] | None, by: str
) -> list[Job]:
    """Cancel those of these jobs that have not ended, or all if `ids` is None, and return them."""
    async with _changing(controller, user) as jobs:
        now, wanted = time.time(), set(jobs.jobs if ids is None else ids)
        cancelled = [runs.cancelled(job, by, now) for job in jobs.unfinished if job.id in wanted]
        if cancelled:
            saved = await controller.lists.save(jobs.with_jobs(cancelled))
            if by:
                controller.notify(jobs, saved)
            await controller.advance(user)
    return cancelled


def server_in_the_way(controller: JobController, jobs: JobList, job: Job) -> SpawnerBase | None:
    """Return the user's running server, if a job waits for it to let go of a volume."""
    in_use = controller.waits[jobs.user].volumes.get(job.template)
    if not in_use or job.phase.final or job.node:
        return None
    servers = controller.context.hub.active_spawners_of(jobs.user)
    return next((one for one in servers if one.pod_name == in_use.pod and one.ready), None)


def stop_server_for(controller: JobController, jobs: JobList, job: Job) -> None:
    """Begin the stop. It goes on in the background, since the caller is in that very server."""
    if not (server := server_in_the_way(controller, jobs, job)):
        raise Declined(words.NOT_WAITING_FOR_SERVER)
    server.advance(server.record.with_ending(users.stopped(words.stopped_for(job.id))))
    controller.context.hub.run_in_background(controller.context.hub.stop_server(server))


@asynccontextmanager
async def _changing(controller: JobController, user: str) -> AsyncIterator[JobList]:
    """Yield the user's list, which nothing else changes meanwhile."""
    try:
        await controller.lists.load()
        async with controller.lists.locks[user]:
            if (old := controller.lists.of(user)) and controller.is_orphaned(old):
                await controller.advance(user)
                if controller.lists.of(user):
                    raise HTTPError(503, "%s", words.STILL_REMOVING)
            yield await list_of(controller, user)
    except ApiError as error:
        raise _unavailable(error) from None
    finally:
        controller.wake(user)


def _unavailable(error: ApiError) -> HTTPError:
    why = words.UNREACHABLE if error.transient else words.not_stored(error.advice)
    return HTTPError(503, "%s", why)
