"""Whether the namespace has a queue that runs, and which settings that queue ignores."""

from collections.abc import Iterator
from typing import Any

from gpu_spawner.cli.doctor.site import FAILED, OK, WARNING, Finding, Result, Site
from gpu_spawner.core.model.resources import BY_MODEL
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats.appwrapper.quota_subtree import QUOTA_SUBTREES
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS
from gpu_spawner.formats.dispatcher_state import LINES
from gpu_spawner.formats.kind import Kind
from gpu_spawner.formats.reservation import RESERVATIONS
from gpu_spawner.kube.cache import State
from gpu_spawner.kube.hub_reports import HubReport
from gpu_spawner.queue import Queue
from gpu_spawner.queue.backends.base import NO_QUEUE, Backend, Undecided

_INSTALL_CRDS = "Run `gpu-spawner crds | kubectl apply -f -`."


async def check(site: Site) -> list[Finding]:
    queue, backend, namespace = site.queue, site.backend, site.namespace
    ignored = _ignored(queue.cluster.snapshot(), backend, site.hubs)
    return [
        ("crds", _crds(queue, backend)),
        ("backend", _backend(queue, backend, namespace)),
        *(("backend", (WARNING, text)) for text in ignored),
        ("dispatcher", _dispatcher(queue, backend, namespace)),
    ]


def _crds(queue: Queue, backend: Backend) -> Result:
    if backend.name in ("kueue", "mcad"):
        return OK, f"Ours are not needed with {backend.title}."
    kinds: tuple[Kind[Any], ...] = (WRAPPERS, QUOTA_SUBTREES)
    absent = [
        kind.resource.kind for kind in kinds if queue.cluster.watch(kind).state is State.ABSENT
    ]
    if absent:
        return FAILED, f"{' and '.join(absent)} missing. {_INSTALL_CRDS}"
    if queue.cluster.absent(RESERVATIONS):
        return OK, f"Installed, but not the one for reservations. To have them: {_INSTALL_CRDS}"
    return OK, "Installed."


def _backend(queue: Queue, backend: Backend, namespace: str) -> Result:
    if problem := queue.selection.unmet(namespace) or ("" if backend.queues else NO_QUEUE):
        return FAILED, problem
    if isinstance(backend, Undecided):
        return FAILED, f"No back end can be used. Grant create on its objects in {namespace}."
    return OK, f"Namespace {namespace} uses {backend.title}."


def _dispatcher(queue: Queue, backend: Backend, namespace: str) -> Result:
    if backend.name != "builtin":
        return OK, "Not needed with this back end."
    if fault := backend.fault(namespace):
        return FAILED, fault
    if lease := queue.cluster.dispatcher(namespace):
        leads = f"{lease.holder} holds the Lease in namespace {lease.namespace}."
        if queue.cluster.trouble(LINES):
            return WARNING, (
                f"{leads} Its line cannot be read, so each hub works that out again. Grant list "
                f"and watch on the ConfigMap {LINES.name}, as the chart does."
            )
        return OK, leads
    return FAILED, (
        f"No live Lease covers namespace {namespace}. Start the hub or `gpu-spawner dispatcher`, "
        f"or if one is running, read its log and set GPU_SPAWNER_NAMESPACE to its namespace."
    )


def _ignored(snapshot: Snapshot, backend: Backend, hubs: list[HubReport]) -> Iterator[str]:
    if backend.name in ("kueue", "mcad"):
        for what in _needing_our_dispatcher(snapshot, hubs):
            yield (
                f"{what} is ignored under {backend.title}. Remove it, or set `backend: builtin`."
            )
    elif snapshot.settings.fair_share_half_life and not snapshot.settings.trusted_user_namespaces:
        yield (
            "Nothing checks a wrapper's user, so authors who share a namespace can pass each "
            "other, and fair share treats them as one user against everybody else. "
            "Set `fairShareHalfLife` through the "
            "chart, which has users checked, or list the namespaces whose authors you trust in "
            "`trustedUserNamespaces`."
        )


def _needing_our_dispatcher(snapshot: Snapshot, hubs: list[HubReport]) -> Iterator[str]:
    if snapshot.settings.model_order:
        yield "The setting `modelOrder`"
    if snapshot.settings.fair_share_half_life:
        yield "The setting `fairShareHalfLife`"
    if snapshot.settings.batch_time_limit:
        yield "The setting `batchTimeLimit`"
    if snapshot.settings.max_batch_time_limit:
        yield "The setting `maxBatchTimeLimit`"
    for model in sorted(snapshot.forest.models):
        yield f"The quota on {BY_MODEL}{model}"
    for trait in sorted({trait for hub in hubs for trait in hub.ignored}):
        yield f"The hub's `GPUSpawner.{trait}`"
