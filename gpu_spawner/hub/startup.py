"""What happens once, when a hub that uses GPUSpawner starts."""

import asyncio
import gc

from kubernetes_asyncio.config import ConfigException
from traitlets import TraitError

from gpu_spawner.core.messages import users
from gpu_spawner.hub.configured import trait_value
from gpu_spawner.hub.context import HubContext
from gpu_spawner.hub.deleted_users import UserDeletions
from gpu_spawner.hub.jobs.controller import JobController
from gpu_spawner.hub.monitoring import doctor_report, metrics
from gpu_spawner.hub.server import activity, notifications
from gpu_spawner.hub.server.reconciler import Reconciler
from gpu_spawner.hub.traits import GPUSpawnerTraits
from gpu_spawner.hub.upstream.adapter import load_credentials
from gpu_spawner.hub.upstream.app import HubApp
from gpu_spawner.hub.web import hub_pages, routes
from gpu_spawner.queue import budget_meter


def set_up(hub: HubApp, served_namespaces: str) -> None:
    """Check the settings, add our pages, and start the background work."""
    _check_traits(hub)
    context = HubContext(hub)
    hub.attach(context)
    jobs = JobController(context)
    hub.add_routes(routes.routes(jobs))
    hub.escape_log()
    hub.log_as_no_error(users.LEFT)
    hub_pages.extend(context, jobs)
    activity.spare_interrupted_runs(hub)
    # Watching a busy cluster makes Python collect garbage often. Most of a full collection is spent
    # on imported modules, which never die, and the hub answers nobody for those 100 ms.
    gc.freeze()
    hub.run_in_background(_connect_and_run(context, jobs, served_namespaces))


def _check_traits(hub: HubApp) -> None:
    """Stop the hub on a bad setting, which would otherwise show only at a user's first spawn."""
    for name in GPUSpawnerTraits.class_own_traits(config=True):
        try:
            value = trait_value(hub.config, hub.spawner_class, name)
            GPUSpawnerTraits(**{name: value})
            if name == "notify_urls":
                notifications.check(value)
        except (TraitError, ValueError) as error:
            hub.log.critical("The setting GPUSpawner.%s is wrong: %s", name, error)
            hub.exit(1)


async def _connect_and_run(
    context: HubContext, jobs: JobController, served_namespaces: str
) -> None:
    hub, configured, history = context.hub, context.configured, context.history
    deletions = UserDeletions(context, served_namespaces)
    try:
        load_credentials(configured)
        queue, use = await context.connect(), context.use
        namespace = configured("namespace") or queue.cluster.client.namespace
        if problem := queue.cluster.settings.fault or queue.selection.unmet(namespace):
            hub.log.critical("%s", problem)
            asyncio.get_running_loop().call_soon(hub.exit, 1)
            return
        await queue.selection.choose(namespace)
        await asyncio.gather(
            Reconciler(context).run(),
            jobs.run(),
            deletions.run(),
            metrics.keep_current(queue, served_namespaces),
            budget_meter.stand_in(queue, served_namespaces),
            use.poll_prometheus(),
            activity.keep_current(context),
            history.record(queue, use, served_namespaces, context.label),
            doctor_report.keep_current(queue, use, history, namespace, context.label, configured),
        )
    except ConfigException:
        hub.log.error(
            "There is no usable kubeconfig, so no server can start. Set KUBECONFIG to one."
        )
    except Exception:
        hub.log.exception("gpu-spawner cannot look after the queue")
