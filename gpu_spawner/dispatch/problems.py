"""Telling admins what is wrong with their objects, on the objects themselves."""

import asyncio
import logging
import time

from gpu_spawner.formats import settings
from gpu_spawner.formats.appwrapper.quota_subtree import LAST_VALID, QUOTA_SUBTREES
from gpu_spawner.formats.k8s import event
from gpu_spawner.formats.kind import Json, Resource
from gpu_spawner.formats.node_pools import MACHINE_APIS
from gpu_spawner.kube.client import ApiError, Client
from gpu_spawner.kube.cluster import Cluster

log = logging.getLogger(__name__)


class Problems:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._client = cluster.client
        self._said: dict[tuple[Resource, str], str] = {}
        self._recorded: dict[str, Json] = {}

    def report(self, tasks: asyncio.TaskGroup) -> None:
        """Say whatever has changed since the last time."""
        found = self._find()
        for (resource, key), message in found.items():
            if self._said.get((resource, key)) != message:
                tasks.create_task(self._say(resource, key, message))
        self._said = found
        valid = self._newly_valid()
        for key, place in valid.items():
            if self._recorded.get(key) != place:
                tasks.create_task(self._record(key, place))
        self._recorded = valid

    def _newly_valid(self) -> dict[str, Json]:
        """The place of each QuotaSubtree that is sound, where its status does not have that yet."""
        trees = self._cluster.snapshot().forest.trees
        whole = {name: tree for name, tree in trees.items() if tree.is_whole}
        return {
            node.source: {"tree": node.tree, "parent": node.parent}
            for subtree in self._cluster.records(QUOTA_SUBTREES)
            for node in subtree.nodes
            if node.last_parent != node.parent
            and node.tree in whole
            and whole[node.tree].is_sound(node.name)
        }

    async def _record(self, key: str, place: Json) -> None:
        namespace, name = key.split("/")
        status = {"status": {LAST_VALID: place}}
        try:
            await self._client.patch(QUOTA_SUBTREES.resource, namespace, name, status, "status")
        except ApiError as error:
            if error.transient:
                self._recorded.pop(key, None)
            if error.status != 404:
                log.warning("Cannot write the status of QuotaSubtree %s: %s", key, error.message)

    def _find(self) -> dict[tuple[Resource, str], str]:
        snapshot = self._cluster.snapshot()
        found = {
            (family.pools.resource, pool.meta.key): pool.fault
            for family in MACHINE_APIS
            for pool in self._cluster.records(family.pools)
            if pool.fault
        }
        for subtree in self._cluster.records(QUOTA_SUBTREES):
            key = f"{subtree.namespace}/{subtree.name}"
            message = " ".join(p.message for p in snapshot.forest.problems if p.source == key)
            if message or subtree.message:
                found[QUOTA_SUBTREES.resource, key] = message
        if snapshot.settings.fault:
            key = f"{self._client.namespace}/{settings.NAME}"
            found[settings.SETTINGS.resource, key] = snapshot.settings.fault
        return found

    async def _say(self, resource: Resource, key: str, message: str) -> None:
        namespace, name = key.split("/")
        try:
            if message:
                await announce(self._client, resource, key, "Misconfigured", message)
            if resource == QUOTA_SUBTREES.resource:
                status = {"status": {"message": message or None}}
                await self._client.patch(resource, namespace, name, status, "status")
        except ApiError as error:
            if error.transient:
                self._said.pop((resource, key), None)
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
