"""The dispatcher as a process: stand for election, lead, and stop cleanly."""

import asyncio
import logging
import os
import signal
import time
from dataclasses import replace
from functools import partial

from gpu_spawner.core.quota.validity import Allows, OwnNamespace
from gpu_spawner.dispatch import metrics
from gpu_spawner.dispatch.dispatcher import Dispatcher
from gpu_spawner.dispatch.watchdog import Watchdog, first_of
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS
from gpu_spawner.formats.k8s.lease import LEASES, NAME, DispatcherScope
from gpu_spawner.formats.k8s.pod import PODS, WRAPPER_LABEL
from gpu_spawner.kube.cache import State
from gpu_spawner.kube.client import ApiError, Client
from gpu_spawner.kube.cluster import Cluster
from gpu_spawner.kube.leader import Election

log = logging.getLogger(__name__)

# Enough to give up the Lease. A task that will not be cancelled is not waited for any longer.
_STOPS_WITHIN = 5


class Overlap(Exception):
    """Two dispatchers would admit the same wrappers."""


async def run(
    scope: DispatcherScope,
    hub_namespaces: tuple[str, ...],
    notice: float,
    exit_with_parent: bool,
    shared: bool,
    watchdog: Watchdog,
) -> None:
    """Dispatch until SIGINT or SIGTERM. `shared` lets any work run in our own namespace."""

    async def lead(client: Client, holder: str) -> None:
        await watchdog.lead(election, partial(dispatch, client, holder), fatal=Overlap)

    async def dispatch(client: Client, holder: str) -> None:
        # The caches start anew with each term and after each failure, so they hold all that was
        # written before, even by a request whose answer nobody waited for.
        async with Cluster(client.observed(watchdog.requesting)) as cluster:
            await cluster.answered()
            _refuse_overlap(cluster, scope)
            if cluster.watch(WRAPPERS).state is State.ABSENT:
                log.warning("The CRDs are missing. Run: gpu-spawner crds | kubectl apply -f -")
            log.info("Dispatching in namespaces: %s", ", ".join(scope.namespaces))
            if own:
                log.info("Its own namespace, %s, allows: %s", own.name, own.allows)
            hubs = hub_namespaces or (client.namespace,)
            try:
                await Dispatcher(cluster, scope, hubs, notice, holder).run(watchdog)
            finally:
                metrics.LATEST.clear()
                metrics.BY_TEAM.pause()

    async with await Client.connect() as client:
        # Wrong credentials or a wrong address are better said at once than retried in silence.
        await client.get(LEASES.resource, client.namespace, NAME)
        own = await _own_namespace(client, scope, shared)
        scope = replace(scope, own_namespace=own)
        election = Election(client, scope)
        metrics.PASS_OVERDUE.set_function(watchdog.overdue)
        standing = asyncio.create_task(election.run(lead))
        watching = asyncio.create_task(watchdog.run())
        for signum in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signum, standing.cancel)
        parent = os.getppid()
        while not (standing.done() or watching.done()):
            await asyncio.wait(
                [standing, watching],
                timeout=0.5 if exit_with_parent else None,
                return_when=asyncio.FIRST_COMPLETED,
            )
            if exit_with_parent and os.getppid() != parent and not standing.cancelling():
                standing.cancel()
        if watching.done():
            standing.cancel()
            await asyncio.wait([standing], timeout=_STOPS_WITHIN)
            watching.result()
        watching.cancel()
        if not standing.cancelled() and (error := standing.exception()):
            raise first_of(error)


def _refuse_overlap(cluster: Cluster, scope: DispatcherScope) -> None:
    for lease in cluster.records(LEASES):
        other = lease.namespace != cluster.client.namespace and lease.live(time.time())
        if not (other and lease.scope.overlaps(scope)):
            continue
        if cluster.trusts(lease):
            raise Overlap(
                f"The dispatcher with its Lease in namespace {lease.namespace} already serves "
                f"{', '.join(lease.scope.namespaces)}. Run only one, give each its own "
                f"--namespace, or set GPU_SPAWNER_NAMESPACE={lease.namespace} to stand by for it."
            )
        log.warning(
            "Ignoring the Lease in namespace %s, which a tenant could have written. If a "
            "dispatcher runs there, it overlaps this one: stop one of them, and add that "
            "namespace to the setting dispatcherNamespaces.",
            lease.namespace,
        )


async def _own_namespace(
    client: Client, scope: DispatcherScope, shared: bool
) -> OwnNamespace | None:
    """Return what may run in the namespace that has our Lease, or None if we do not serve it."""
    name = client.namespace
    if not scope.serves(name):
        return None
    credentials = await _credentials(client)
    # A dispatcher that is run from a laptop lands in `default`, and has no account there to lose.
    if shared or (name == "default" and not credentials):
        return OwnNamespace(name, Allows.ANY_WORK, credentials)
    # Anything on a wrapper could be forged, but our flags are the admin's. `configure` and the
    # chart both give the namespace of a hub's servers by its full name.
    if name in scope.namespaces:
        return OwnNamespace(name, Allows.SERVERS, credentials)
    # A dispatcher for all namespaces may have been started beside a hub. Where it has an account
    # to lose, only the hub's own pod is proof of that.
    beside_a_hub = not credentials or await _has_a_hub(client)
    return OwnNamespace(
        name, Allows.LABELLED_SERVERS if beside_a_hub else Allows.NOTHING, credentials
    )


async def _has_a_hub(client: Client) -> bool:
    labels = f"app=jupyterhub,component=hub,!{WRAPPER_LABEL}"
    try:
        return bool(await client.select(PODS.resource, client.namespace, labels=labels))
    except ApiError as error:
        if error.status != 403:
            raise
        return False


async def _credentials(client: Client) -> frozenset[str]:
    """Return our service account as Kind/name, if it is in our own namespace."""
    prefix, _, account = (await client.username()).rpartition(":")
    ours = prefix == f"system:serviceaccount:{client.namespace}"
    return frozenset({f"ServiceAccount/{account}"} if ours else ())
