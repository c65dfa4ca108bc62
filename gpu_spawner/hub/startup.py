"""What runs with the hub itself, rather than with any one server."""

import asyncio
from functools import partial
from hashlib import sha256
from typing import Any

from kubernetes_asyncio.config import ConfigException
from kubespawner.clients import load_config
from traitlets import TraitError

from gpu_spawner.hub import config, metrics
from gpu_spawner.hub import templating as pages
from gpu_spawner.hub import wrappers as wrapped
from gpu_spawner.hub.connection import shared_queue
from gpu_spawner.hub.lifecycle.reconciler import Keeper
from gpu_spawner.hub.spawner import GPUSpawner
from gpu_spawner.hub.traits import GPUSpawnerTraits
from gpu_spawner.hub.web import home, routes
from gpu_spawner.kube.credentials import pod_namespace

# Two hubs that could share a namespace at all differ in one of these.
_IDENTITY = ("namespace", "user_namespace_template", "pod_name_template", "component_label")

_running: set[asyncio.Task[None]] = set()


def begin(app: Any) -> None:
    """A hub imports every installed spawner, so this does nothing in one that uses another."""
    if not issubclass(app.spawner_class, GPUSpawner):
        if config.CONFIGURED:
            app.log.warning(
                "gpu-spawner is loaded, but the spawner is %s, so no server is checked or queued. "
                'Set c.JupyterHub.spawner_class = "gpu" after any other config that sets it.',
                app.spawner_class.__name__,
            )
        return
    configured = partial(config.setting, app.config, app.spawner_class)
    for name in GPUSpawnerTraits.class_own_traits(config=True):
        try:
            GPUSpawnerTraits(**{name: configured(name)})
        except (TraitError, ValueError) as error:
            app.log.critical("The setting GPUSpawner.%s is wrong: %s", name, error)
            app.exit(1)
    identity = repr([pod_namespace(), app.base_url, *map(configured, _IDENTITY)])
    wrapped.HUB_LABELS[wrapped.HUB_LABEL] = sha256(identity.encode()).hexdigest()[:16]
    web = app.tornado_application
    web.add_handlers(r".*$", app.add_url_prefix(app.hub_prefix, list(routes.ROUTES)))
    home.install(web.settings)
    pages.add_to_hub(web.settings)
    _running.add(asyncio.create_task(_look_after(app)))


async def _look_after(app: Any) -> None:
    configured = partial(config.setting, app.config, app.spawner_class)
    try:
        # The same call as KubeSpawner's, which remembers it.
        load_config(
            host=configured("k8s_api_host"),
            ssl_ca_cert=configured("k8s_api_ssl_ca_cert"),
            verify_ssl=configured("k8s_api_verify_ssl"),
        )
        queue = await shared_queue()
        namespace = configured("namespace") or queue.cluster.client.namespace
        if problem := queue.cluster.settings.fault or queue.selection.unmet(namespace):
            app.log.critical("%s", problem)
            asyncio.get_running_loop().call_soon(app.exit, 1)
            return
        await queue.selection.choose(namespace)
        metrics.publish(queue, config.served_namespaces(app.config))
        await Keeper(app, queue, configured("place_timeout")).run()
    except ConfigException:
        app.log.error(
            "There is no usable kubeconfig, so no server can start. Set KUBECONFIG to one."
        )
    except Exception:
        app.log.exception("gpu-spawner cannot look after the queue")
