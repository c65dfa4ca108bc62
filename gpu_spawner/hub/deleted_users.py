"""Clearing up after a user whom the hub has deleted.

The hub removes their stored profile. Their batch work and their name in fair share are the
dispatcher's, so it is told through a ConfigMap. `jobs.controller` ends their background jobs.
"""

import asyncio
import time

from gpu_spawner.core.quota.deleted_users import Deletion, digest_of, is_hubs_user
from gpu_spawner.formats import dispatcher_state, profile
from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS, SECRETS
from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.context import HubContext
from gpu_spawner.kube import config_map
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import next_change
from gpu_spawner.queue.backends.base import Capability

_INTERVAL = 30
# Long enough for a dispatcher that is down to hear of it, and for work that ran on to end.
_KEPT_FOR = 30 * 86400
_MOST_KEPT = 5000


class UserDeletions:
    """`served` is the pattern of the namespaces in which this hub runs its servers."""

    def __init__(self, context: HubContext, served: str) -> None:
        self._context, self._hub, self._served = context, context.hub, served
        self._pending: dict[str, float] = {}
        self._woken = asyncio.Event()
        context.hub.on_user_deleted(self._note)

    def _note(self, user: str) -> None:
        self._pending[user] = time.time()
        self._woken.set()

    async def run(self) -> None:
        self._context.queue.cluster.watch(
            dispatcher_state.DELETED_USERS, self._context.queue.cluster.client.namespace
        )
        while True:
            await next_change(self._woken, _INTERVAL)
            try:
                self._keep_submitters_active()
                await self._clear_up(dict(self._pending))
            except ApiError as error:
                self._hub.log.debug("Will try again: %s", error)
            except Exception:
                self._hub.log.exception("gpu-spawner could not clear up after deleted users")

    def _keep_submitters_active(self) -> None:
        """The idle culler can delete a user who seems inactive, which would now end their work."""
        queue = self._context.queue
        waiting = {
            one.workload.submitter.user
            for one in queue.submissions()
            if one.workload.phase.in_line and not self._context.owns(one)
            if is_hubs_user(one.meta.namespace, self._served, queue.cluster.settings)
        }
        if waiting := waiting - {""}:
            self._hub.mark_users_active(waiting)

    async def _clear_up(self, users: dict[str, float]) -> None:
        """An outage is waited out. A missing right is logged, and the other steps go on."""
        for step in (self._tell_dispatcher, self._remove_profiles):
            try:
                await step(users)
            except ApiError as error:
                if error.transient:
                    raise
                if users:
                    self._hub.log.warning("Cannot clear up after a deleted user: %s", error.advice)
        self._pending = dict(self._pending.items() - users.items())

    async def _remove_profiles(self, users: dict[str, float]) -> None:
        context = self._context
        client, namespace = context.queue.cluster.client, context.configured("namespace")
        for name in map(profile.object_name, users.keys() - self._hub.users_created(list(users))):
            for resource in (CONFIG_MAPS, SECRETS):
                for suffix in ("", profile.ENVS_SUFFIX):
                    await client.delete(resource, namespace or context.namespace, name + suffix)

    async def _tell_dispatcher(self, users: dict[str, float]) -> None:
        queue, kind = self._context.queue, dispatcher_state.DELETED_USERS
        told = next(iter(queue.cluster.records(kind)), None)
        listed = dict(told.by_digest) if told else {}
        if not (users or (listed and listed != self._current(listed))):
            return
        if not (await queue.selection.choose(self._context.namespace)).can(Capability.DISPATCHER):
            return

        async def with_users(data: Json) -> Json:
            earlier = self._current(dispatcher_state.read_deletions(data))
            new = {digest_of(user): Deletion(at, self._served) for user, at in users.items()}
            return dispatcher_state.write_deletions(earlier | new)

        client = queue.cluster.client
        meta = {"name": kind.name, "namespace": client.namespace}
        await config_map.write(client, {"metadata": meta}, with_users)

    def _current(self, deletions: dict[str, Deletion]) -> dict[str, Deletion]:
        """Leave out the old, and names that are in use again, whose use must count as ever."""
        back = set(map(digest_of, self._hub.user_names()))
        since = time.time() - _KEPT_FOR
        kept = [
            (digest, one)
            for digest, one in deletions.items()
            if one.at > since and not (digest in back and one.namespaces == self._served)
        ]
        return dict(sorted(kept, key=lambda pair: pair[1].at)[-_MOST_KEPT:])
