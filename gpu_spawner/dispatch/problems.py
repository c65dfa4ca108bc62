"""Telling admins what is wrong with their objects, on the objects themselves."""

import asyncio
import logging
import time
from collections.abc import Iterator

from gpu_spawner.formats import settings
from gpu_spawner.formats.appwrapper.quota_subtree import LAST_VALID, QUOTA_SUBTREES
from gpu_spawner.formats.k8s import event
from gpu_spawner.formats.kind import Json, Resource
from gpu_spawner.formats.node_pools import MACHINE_APIS
from gpu_spawner.kube.client import ApiError, Client
from gpu_spawner.kube.cluster import Cluster

log = logging.getLogger(__name__)

_Topic = tuple[Resource, str, str]  # an object's kind and key, and a field of its status
_MESSAGE = "message"


class Problems:
    """Reports faults in the settings, pools and QuotaSubtrees, each time that one changes.

    It also records where each sound QuotaSubtree is in its tree, which still holds if it breaks.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._client = cluster, cluster.client
        self._reported: dict[_Topic, str | Json] = {}

    def report(self, tasks: asyncio.TaskGroup) -> None:
        found = dict((*self._faults(), *self._newly_valid()))
        for topic, value in found.items():
            if self._reported.get(topic) != value:
                tasks.create_task(self._write(topic, value))
        self._reported = found

    def _faults(self) -> Iterator[tuple[_Topic, str | Json]]:
        snapshot = self._cluster.snapshot()
        for api in MACHINE_APIS:
            for pool in self._cluster.records(api.pools):
                if pool.fault:
                    yield (api.pools.resource, pool.meta.key, _MESSAGE), pool.fault
        for subtree in self._cluster.records(QUOTA_SUBTREES):
            key = f"{subtree.namespace}/{subtree.name}"
            message = " ".join(p.message for p in snapshot.forest.problems if p.source == key)
            if message or subtree.message:
                yield (QUOTA_SUBTREES.resource, key, _MESSAGE), message
        if snapshot.settings.fault:
            key = f"{self._client.namespace}/{settings.NAME}"
            yield (settings.SETTINGS.resource, key, _MESSAGE), snapshot.settings.fault

    def _newly_valid(self) -> Iterator[tuple[_Topic, str | Json]]:
        """Yield the place of each sound QuotaSubtree whose status does not have that yet."""
        trees = self._cluster.snapshot().forest.trees
        whole = {name: tree for name, tree in trees.items() if tree.is_whole}
        for subtree in self._cluster.records(QUOTA_SUBTREES):
            for node in subtree.nodes:
                tree = whole.get(node.tree)
                if node.last_parent != node.parent and tree and tree.is_sound(node.name):
                    place = {"tree": node.tree, "parent": node.parent}
                    yield (QUOTA_SUBTREES.resource, node.source, LAST_VALID), place

    async def _write(self, topic: _Topic, value: str | Json) -> None:
        resource, key, field = topic
        namespace, name = key.split("/")
        try:
            if value and isinstance(value, str):
                await announce(self._client, resource, key, "Misconfigured", value)
            if resource == QUOTA_SUBTREES.resource:
                status = {"status": {field: value or None}}
                await self._client.patch(resource, namespace, name, status, "status")
        except ApiError as error:
            if error.transient:
                self._reported.pop(topic, None)
            if error.status != 404:
                log.warning("Cannot report on %s %s: %s", resource.kind, key, error.message)


async def announce(client: Client, resource: Resource, key: str, reason: str, message: str) -> None:
    """Log a warning, and leave it as an Event on the object."""
    log.warning("%s", message if key in message else f"{resource.kind} {key}: {message}")
    if about := await client.get(resource, *key.split("/")):
        try:
            await client.create(event.EVENTS, event.warning(about, reason, message, time.time()))
        except ApiError as error:
            if error.status != 409:
                raise
