"""What runs with the hub itself, rather than with any one server."""

import asyncio
from hashlib import sha256
from typing import Any

from jupyterhub.app import JupyterHub
from kubespawner.clients import load_config
from traitlets import TraitError

from gpu_spawner.hub import home, metrics, pages, routes, wrapped
from gpu_spawner.hub.config import setting
from gpu_spawner.hub.connection import shared_queue
from gpu_spawner.hub.keeper import Keeper
from gpu_spawner.hub.spawner import GPUSpawner
from gpu_spawner.hub.traits import GPUSpawnerTraits
from gpu_spawner.kube.credentials import pod_namespace

_running: set[asyncio.Task[None]] = set()


def install() -> None:
    """The hub imports its spawner while it reads its config, so no other setting is needed."""
    routes.install()
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return
    if JupyterHub.initialized():
        _running.add(loop.create_task(_run(JupyterHub.instance())))


async def _run(app: Any) -> None:
    # The hub has no hook for "initialized". Its web application is the last thing that it builds.
    while not hasattr(app, "tornado_application"):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    if not issubclass(app.spawner_class, GPUSpawner):
        app.log.warning(
            "gpu-spawner is loaded, but the spawner is %s, so no server is checked or queued. Set "
            'c.JupyterHub.spawner_class = "gpu" after any other config that sets it.',
            app.spawner_class.__name__,
        )
        return

    def configured(name: str) -> Any:
        return setting(app.config, app.spawner_class, name)

    for name in GPUSpawnerTraits.class_own_traits(config=True):
        try:
            GPUSpawnerTraits(**{name: configured(name)})
        except (TraitError, ValueError) as error:
            _refuse_to_start(app, f"The setting GPUSpawner.{name} is wrong: {error}")

    # Two hubs that could share a namespace at all differ in one of these.
    marks = ("namespace", "user_namespace_template", "pod_name_template", "component_label")
    identity = repr([pod_namespace(), app.base_url, *map(configured, marks)])
    wrapped.HUB_LABELS[wrapped.HUB_LABEL] = sha256(identity.encode()).hexdigest()[:16]
    home.install(app.tornado_application.settings)
    pages.add_to_hub(app.tornado_application.settings)
    try:
        load_config(
            host=configured("k8s_api_host"),
            ssl_ca_cert=configured("k8s_api_ssl_ca_cert"),
            verify_ssl=configured("k8s_api_verify_ssl"),
        )
        queue = await shared_queue()
        namespace = configured("namespace") or queue.cluster.client.namespace
        if problem := queue.cluster.settings.fault or queue.selection.unmet(namespace):
            _refuse_to_start(app, problem)
        await queue.selection.choose(namespace)
        metrics.publish(queue, namespace)
        await Keeper(app, queue, configured("place_timeout")).run()
    except Exception:
        app.log.exception("gpu-spawner cannot look after the queue")


def _refuse_to_start(app: Any, problem: str) -> None:
    app.log.critical("%s", problem)
    asyncio.get_running_loop().call_soon(app.exit, 1)
    raise asyncio.CancelledError
