"""`gpu-spawner dispatcher`."""

import gc
import logging
import os
from contextlib import nullcontext
from typing import NoReturn

import click

from gpu_spawner.cli.connection import run_server
from gpu_spawner.cli.output import log_as
from gpu_spawner.dispatch import metrics
from gpu_spawner.dispatch.process import Overlap, run
from gpu_spawner.dispatch.watchdog import Unhealthy, Watchdog
from gpu_spawner.formats.k8s.lease import DispatcherScope
from gpu_spawner.formats.times import parse_seconds
from gpu_spawner.kube.endpoints import listening

log = logging.getLogger(__name__)

_START_AGAIN = (
    "Exiting, so that a standby or a new process can take over. If nothing restarts this command, "
    "run it again. This is a bug in gpu-spawner: please report it with the log above."
)


@click.command()
@click.option(
    "--namespace",
    "-n",
    "namespaces",
    multiple=True,
    default=["*"],
    metavar="NAME",
    help="Serve only this namespace, or those that match PREFIX*. May be repeated.",
)
@click.option(
    "--hub-namespace",
    "hub_namespaces",
    multiple=True,
    metavar="NAME",
    help="Without the chart, where a hub's servers run, if not in our own. May be repeated.",
)
@click.option(
    "--share-namespace",
    is_flag=True,
    envvar="GPU_SPAWNER_SHARE_NAMESPACE",
    show_envvar=True,
    help="Admit batch work in the namespace of the settings and the Lease, trusting its authors.",
)
@click.option(
    "--scale-up", is_flag=True, help="Resize the pools that have gpu-spawner/max-replicas."
)
@click.option("--reclaim", is_flag=True, help="Evict borrowers when a team needs its quota back.")
@click.option(
    "--reclaim-notice",
    type=parse_seconds,
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="How long a victim may go on running. A length such as 5m will do too.",
)
@click.option("--port", type=click.IntRange(1, 65535), help="Serve /metrics and /healthz here.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address for --port.")
@click.option("--exit-with-parent", is_flag=True, hidden=True)
def dispatcher(
    namespaces: tuple[str, ...],
    hub_namespaces: tuple[str, ...],
    share_namespace: bool,
    scale_up: bool,
    reclaim: bool,
    reclaim_notice: float,
    port: int | None,
    host: str,
    exit_with_parent: bool,
) -> None:
    """Admit AppWrappers when quota and the nodes have room for them."""
    log_as("dispatcher")
    # Spare each full garbage collection, which stops the event loop, the imported modules.
    gc.freeze()
    scope = DispatcherScope(namespaces, reclaim, scale_up)

    async def serve() -> None:
        watchdog = Watchdog()
        endpoints = port and listening(host, port, metrics.REGISTRY, problem=watchdog.problem)
        async with endpoints or nullcontext():
            try:
                await run(
                    scope,
                    hub_namespaces,
                    reclaim_notice,
                    exit_with_parent,
                    share_namespace,
                    watchdog,
                )
            except Unhealthy as error:
                log.critical("%s %s", error, _START_AGAIN)
                _exit_now(1)
        if watchdog.calls:
            _exit_now(0)

    try:
        run_server(serve(), host, port)
    except Overlap as error:
        raise click.ClickException(str(error)) from None


def _exit_now(status: int) -> NoReturn:
    # An ordinary exit waits for every thread, and one that is stuck cannot be stopped.
    logging.shutdown()
    os._exit(status)
