"""The routes under `/hub/api/gpus/users/{user}/jobs`."""

from tornado.web import HTTPError

from gpu_spawner.core.messages import jobs as words
from gpu_spawner.core.messages import running
from gpu_spawner.core.model.job import Job, JobList
from gpu_spawner.hub.errors import Declined, Refusal
from gpu_spawner.hub.jobs import commands, request
from gpu_spawner.hub.jobs.controller import JobController
from gpu_spawner.hub.jobs.status import most_relevant, statuses
from gpu_spawner.hub.upstream.database import saved_servers
from gpu_spawner.hub.upstream.handlers import Polled
from gpu_spawner.hub.web.server_routes import ServerHandler

_NOT_YOURS = "Only their user, or an admin, can see or change these jobs."


class JobsBase(Polled, ServerHandler):
    def initialize(self, jobs: JobController) -> None:
        self.controller = jobs

    async def jobs_of(self, user_name: str, scope: str) -> JobList:
        """The token of any of a user's own servers will do in place of the scope."""
        user = self.find_user(user_name) if self.current_user else None
        servers = saved_servers(user) if user else {}
        allowed = self.current_user and self.has_scope(f"{scope}!user={user_name}")
        if not (allowed or any(self.owns_server(user_name, name) for name in servers)):
            raise HTTPError(403, _NOT_YOURS)
        if not user:
            raise HTTPError(404, "There is no such user.")
        return await commands.list_of(self.controller, user.name)

    def one(self, jobs: JobList, job_id: str) -> Job:
        if not (job := jobs.jobs.get(int(job_id))):
            raise HTTPError(404, "%s", words.no_such_job(int(job_id)))
        return job

    def caller_unless(self, user_name: str) -> str:
        """Return who is cancelling, as that user is to be told, or nothing for themselves."""
        caller = self.current_user
        if caller.kind == "service":
            return f"the service {caller.name}"
        return "" if caller.name == user_name else "an admin"


class JobsHandler(JobsBase):
    async def get(self, user_name: str) -> None:
        jobs = await self.jobs_of(user_name, "read:servers")
        if (ids := self._ids()) is not None:
            shown = [jobs.jobs[id_] for id_ in ids if id_ in jobs.jobs]
        elif limit := self.get_argument("limit", ""):
            if not (limit.isascii() and limit.isdecimal() and len(limit) < 9):
                raise Refusal('The argument "limit" must be a whole number, such as 20.')
            shown = most_relevant(jobs, int(limit))
        else:
            shown = list(jobs.jobs.values())
        self.answer(await statuses(self.controller, jobs, shown))

    async def post(self, user_name: str) -> None:
        server_name = self.get_query_argument("server", "")
        # The right to start somebody's server is not the right to run code as them.
        has_access = self.has_scope(f"access:servers!server={user_name}/{server_name}")
        if not (self.current_user and has_access and self.may_act(user_name, server_name)):
            raise HTTPError(403, _NOT_YOURS)
        server, asked = await self.spawner(user_name, server_name), request.parse(self.request.body)
        made, expected = await commands.submit(self.controller, self, server, asked)
        self.log.info("%s has submitted jobs %d to %d", user_name, made[0].id, made[-1].id)
        jobs = await commands.list_of(self.controller, server.user.name)
        self.set_status(201)
        self.answer(await statuses(self.controller, jobs, made, expected))

    async def delete(self, user_name: str) -> None:
        jobs = await self.jobs_of(user_name, "delete:servers")
        if (ids := self._ids()) is None and self.get_argument("all", "") != "true":
            raise Refusal('Say which jobs to cancel, with "?ids=1-20" or "?all=true".')
        by = self.caller_unless(jobs.user)
        cancelled = await commands.cancel(self.controller, jobs.user, ids, by)
        self.answer(await statuses(self.controller, jobs, cancelled))

    def _ids(self) -> list[int] | None:
        try:
            ids = self.get_argument("ids", None)
            return None if ids is None else request.numbers_in(ids)
        except ValueError:
            raise Refusal('The argument "ids" must be such as "7" or "1-20,25".') from None


class JobHandler(JobsBase):
    async def get(self, user_name: str, job_id: str) -> None:
        jobs = await self.jobs_of(user_name, "read:servers")
        [status] = await statuses(self.controller, jobs, [self.one(jobs, job_id)])
        self.answer(status)

    async def delete(self, user_name: str, job_id: str) -> None:
        """A job that has ended stays as it ended."""
        jobs = await self.jobs_of(user_name, "delete:servers")
        ids, by = [self.one(jobs, job_id).id], self.caller_unless(jobs.user)
        await commands.cancel(self.controller, jobs.user, ids, by)
        self.set_status(204)


class StopServerHandler(JobsBase):
    async def post(self, user_name: str, job_id: str) -> None:
        jobs = await self.jobs_of(user_name, "delete:servers")
        try:
            commands.stop_server_for(self.controller, jobs, self.one(jobs, job_id))
        except Declined as declined:
            raise HTTPError(409, "%s", str(declined)) from None
        self.answer({"message": running.stopping(), "next": None})
