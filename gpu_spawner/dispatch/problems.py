"""Telling admins what is wrong with their objects, on the objects themselves."""

import asyncio
import logging
import math
import time
from collections.abc import Hashable, Iterator
from operator import itemgetter

from gpu_spawner.core.messages.budgeting import WARN_AT, is_nearly_spent, nearly_spent
from gpu_spawner.core.model.budget import HOUR, Balance, Budget
from gpu_spawner.core.scheduling.admission.budgets import accounts
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.formats import settings
from gpu_spawner.formats.appwrapper.quota_subtree import LAST_VALID, QUOTA_SUBTREES
from gpu_spawner.formats.budget import BUDGETS
from gpu_spawner.formats.k8s import event
from gpu_spawner.formats.kind import Json, Resource
from gpu_spawner.formats.node_pools import MACHINE_APIS
from gpu_spawner.kube.client import ApiError, Client
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.threads import in_thread

log = logging.getLogger(__name__)

_Topic = tuple[Resource, str, str]  # an object's kind and key, and a field of its status
_MESSAGE = "message"
_RETRY = 5


class Problems:
    """Reports faults in the settings, pools, QuotaSubtrees and Budgets, whenever one changes.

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
        for one in self._cluster.records(BUDGETS):
            if one.fault:
                yield (BUDGETS.resource, one.meta.key, _MESSAGE), one.fault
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


class BudgetWarnings:
    """Says when a budget, or the first of its users, has used most of the hours of a period."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._told: set[Hashable] = set()

    async def report(self, state: ClusterState, now: float) -> float:
        """Warn of each budget that has reached the mark, and return when another may."""
        snapshot, due = state.snapshot, math.inf
        budgets = [one for one in snapshot.budgets if snapshot.keeps_budgets and now < one.until]
        # After a renewal or a top-up, there is a new mark to reach.
        marks = {(one.name, one.period(now), one.hours, one.top_ups): one for one in budgets}
        self._told &= marks.keys()
        for mark, budget in marks.items():
            if mark in self._told:
                continue
            at, first = await in_thread(_first_to_reach_the_mark, state, budget, now)
            if first and at <= now:
                if await self._warn(first):
                    self._told.add(mark)
                    continue
                at = now + _RETRY
            due = min(due, at)
        return due

    async def _warn(self, about: Balance) -> bool:
        """Return whether that is done with. A refusal would only be repeated."""
        key, message = f"{self._client.namespace}/{about.budget.name}", nearly_spent(about)
        try:
            await announce(self._client, BUDGETS.resource, key, "NearlySpent", message)
        except ApiError as error:
            log.warning("Cannot report on Budget %s: %s", key, error.advice)
            return not error.transient
        return True


def _first_to_reach_the_mark(
    state: ClusterState, budget: Budget, now: float
) -> tuple[float, Balance | None]:
    """Return the account that is first to be nearly spent at the present rates, and when."""
    running = state.charges.get(budget.name, {})

    def reaches(one: Balance) -> float:
        if is_nearly_spent(one):
            return now
        gpus = sum(charge.gpus for charge in running.get(one.user, ()) if charge.placed)
        if budget.fault or not (gpus and one.hours):
            return math.inf
        return now + max(1, (WARN_AT * one.hours - one.used) * HOUR / gpus)

    found = ((reaches(one), one) for one in accounts(state, budget, now))
    return min(found, key=itemgetter(0), default=(math.inf, None))


async def announce(client: Client, resource: Resource, key: str, reason: str, message: str) -> None:
    """Log a warning, and leave it as an Event on the object."""
    log.warning("%s", message if key in message else f"{resource.kind} {key}: {message}")
    if about := await client.get(resource, *key.split("/")):
        try:
            await client.create(event.EVENTS, event.warning(about, reason, message, time.time()))
        except ApiError as error:
            if error.status != 409:
                raise
