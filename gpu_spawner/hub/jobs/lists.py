"""Each user's list of jobs, which is kept in a ConfigMap in the hub's namespace."""

import asyncio
from collections import defaultdict

from gpu_spawner.core.messages import jobs as words
from gpu_spawner.core.model.job import JobList
from gpu_spawner.formats.jobs import LIST_LABEL, list_name, read_list, write_list
from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS
from gpu_spawner.formats.k8s.pod import HUB_USER
from gpu_spawner.formats.kind import FormatError, Object, convert
from gpu_spawner.hub.context import HubContext
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.kube import config_map


class JobLists:
    """The hub is their only writer, so it reads them once. Hold a user's lock to change theirs."""

    def __init__(self, context: HubContext) -> None:
        self._context = context
        self.by_user: dict[str, JobList] = {}
        self.locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.loaded = False
        # The users whose last write failed. It may have been made, so theirs must be written again.
        self.in_doubt: set[str] = set()
        self.unreadable: dict[str, str] = {}
        self._loading = asyncio.Lock()

    async def load(self) -> None:
        """Read them, unless that has been done. Raises `ApiError`."""
        context = self._context
        async with self._loading:
            if self.loaded:
                return
            client, ours = (await context.connect()).cluster.client, f"{LIST_LABEL}={context.label}"
            for found in await client.select(CONFIG_MAPS, context.namespace, labels=ours):
                meta = convert(found, Object).metadata
                try:
                    jobs = read_list(found)
                    self.by_user[jobs.user] = jobs
                except FormatError as error:
                    problem = f"ConfigMap {meta.key}: {error} Repair or delete it, and restart."
                    context.hub.log.error("%s", problem)
                    self.unreadable[meta.annotation(HUB_USER)] = problem
            self.loaded = True

    def of(self, user: str) -> JobList | None:
        """Raises `Refusal` for a list that cannot be read, so that it is never written over."""
        if user in self.unreadable:
            raise Refusal(words.not_stored(self.unreadable[user]))
        return self.by_user.get(user)

    async def save(self, jobs: JobList) -> JobList:
        """Store the list if it has changed, and only then take it as the user's."""
        context, user = self._context, jobs.user
        if jobs is not self.by_user.get(user) or user in self.in_doubt:
            self.in_doubt.add(user)
            manifest = write_list(jobs, context.label, context.namespace)
            await config_map.write(context.queue.cluster.client, manifest)
            self.by_user[user] = jobs
            self.in_doubt.discard(user)
        return jobs

    async def delete(self, user: str) -> None:
        context = self._context
        name = list_name(context.label, user)
        await context.queue.cluster.client.delete(CONFIG_MAPS, context.namespace, name)
        del self.by_user[user]
