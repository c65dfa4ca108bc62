"""Telling `gpu-spawner doctor` what only the hub knows."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gpu_spawner.core.model.resources import CPU, MEMORY
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS
from gpu_spawner.formats.budget import BUDGETS
from gpu_spawner.formats.k8s.config_map import CONFIG_MAPS
from gpu_spawner.formats.k8s.pod import PODS
from gpu_spawner.formats.reservation import RESERVATIONS
from gpu_spawner.hub.configured import RESOURCE_TRAITS, Configured, served_by
from gpu_spawner.hub.monitoring.gpu_use import GpuUse
from gpu_spawner.hub.monitoring.history import HubHistory
from gpu_spawner.hub.traits import GPUSpawnerTraits
from gpu_spawner.kube import hub_reports
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.cluster import next_change
from gpu_spawner.kube.credentials import pod_namespace
from gpu_spawner.kube.hub_reports import HubReport
from gpu_spawner.queue import Queue, controls
from gpu_spawner.queue.backends.base import Capability

log = logging.getLogger(__name__)

_CHECK_RIGHTS_EVERY = 300
_RESOURCES = {"cpu_guarantee": CPU, "cpu_limit": CPU, "mem_guarantee": MEMORY, "mem_limit": MEMORY}
_RIGHTS_FOR_JOBS = tuple(
    controls.Right(verb, CONFIG_MAPS) for verb in ("list", "create", "update", "delete")
)
_RIGHTS_FOR_BUDGETS = tuple(
    controls.Right(verb, BUDGETS.resource)
    for verb in ("get", "list", "watch", "create", "update", "delete")
)
_NEEDS = {
    "turn_timeout": Capability.HELD_OFFERS,
    "max_missed_turns": Capability.HELD_OFFERS,
    "gpu_idle_timeout": Capability.LINE,
    "gpu_idle_warning": Capability.LINE,
    "gpu_idle_keeps": Capability.LINE,
    "queue_priority": Capability.PRIORITY,
}


def ignored(capabilities: frozenset[Capability], configured: Configured) -> Iterator[str]:
    """The traits that the site has set in vain. One that turns a feature off gets its wish."""
    traits = GPUSpawnerTraits.class_traits()
    for name, needed in _NEEDS.items() if capabilities else ():
        if name in ("gpu_idle_warning", "gpu_idle_keeps") and configured("gpu_pool_idle_timeout"):
            continue
        if needed not in capabilities and configured(name) not in (0, traits[name].default()):
            yield name


def requested(configured: Configured) -> tuple[str, ...]:
    """The resources that its traits and profiles name. What a hook adds cannot be known."""

    def named_in(settings: Any) -> Iterator[str]:
        if isinstance(settings, list):
            for one in settings:
                yield from named_in(one)
        elif isinstance(settings, dict):
            for key, value in settings.items():
                if key in RESOURCE_TRAITS:
                    yield from value if isinstance(value, dict) else ()
                elif key in _RESOURCES and value:
                    yield _RESOURCES[key]
                else:
                    yield from named_in(value)

    traits = (*_RESOURCES, *RESOURCE_TRAITS, "profile_list")
    return tuple(sorted(set(named_in({name: configured(name) for name in traits}))))


async def _lacking(queue: Queue, namespace: str, jobs_in: str) -> tuple[str, ...]:
    """The rights without which its jobs, or its admins' buttons, would fail."""
    client, found = queue.cluster.client, []
    if jobs_in:
        found += await controls.missing_rights(client, _RIGHTS_FOR_JOBS, jobs_in)
    if not queue.selection.last(namespace).can(Capability.CONTROLS):
        return tuple(found)
    # With a namespace for each user, no server runs in this one.
    if await client.may("create", WRAPPERS.resource, namespace):
        found += await controls.missing_rights(client, controls.RIGHTS_TO_CONTROL, namespace)
    if not queue.cluster.absent(RESERVATIONS):
        found += await controls.missing_rights(client, controls.RIGHTS_TO_RESERVE, client.namespace)
    if not queue.cluster.absent(BUDGETS):
        found += await controls.missing_rights(client, _RIGHTS_FOR_BUDGETS, client.namespace)
    return tuple(found)


def _own_pod(queue: Queue, namespace: str) -> str:
    key = f"{namespace}/{os.environ.get('HOSTNAME')}"
    return key if key in queue.cluster.watch(PODS).records else ""


async def keep_current(
    queue: Queue, use: GpuUse, history: HubHistory, namespace: str, hub: str, configured: Configured
) -> None:
    """This is apart from the polls of Prometheus, which need no API server."""
    client = queue.cluster.client
    own, serves = pod_namespace() or namespace, served_by(configured)
    requests = requested(configured)
    last, renew_at, refusal = None, 0.0, ""
    lacks, check_at = tuple[str, ...](), 0.0
    while True:
        await next_change(use.refreshed, hub_reports.RENEWED_EVERY)
        if time.monotonic() >= check_at:
            with suppress(ApiError):
                lacks = await _lacking(
                    queue, namespace, own if configured("max_jobs_per_user") else ""
                )
                check_at = time.monotonic() + _CHECK_RIGHTS_EVERY
        in_vain = tuple(ignored(queue.selection.last(namespace).capabilities, configured))
        pod, gaps = _own_pod(queue, own), history.recent_gaps
        report = HubReport(
            use.report(), in_vain, history.problem, lacks, serves, pod, gaps, requests
        )
        if report == last and time.monotonic() < renew_at:
            continue
        try:
            await hub_reports.publish(client, own, hub, report)
        except ApiError as error:
            if error.transient or error.status == 409:
                continue
            if refusal != (refusal := error.advice):
                log.warning("`gpu-spawner doctor` cannot be told of this hub: %s", refusal)
        last, renew_at = report, time.monotonic() + hub_reports.RENEWED_EVERY
