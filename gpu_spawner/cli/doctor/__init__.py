"""`gpu-spawner doctor`. Each module beside this one has the checks of one subject."""

import sys

import click

from gpu_spawner.cli import inputs
from gpu_spawner.cli.connection import run_with_queue
from gpu_spawner.cli.doctor import backend, capacity, installation, monitoring
from gpu_spawner.cli.doctor.site import FAILED, Finding, Site
from gpu_spawner.cli.tables import show
from gpu_spawner.queue import Queue
from gpu_spawner.telemetry.prometheus import Prometheus

_CHECKS = (
    installation.check_access,
    backend.check_backend,
    backend.check_kueue,
    capacity.check_gpus,
    capacity.check_quota,
    monitoring.check_gpu_use,
    monitoring.check_history,
    installation.check_webhook,
)


@click.command()
@inputs.namespace_option
@inputs.output_option
@click.option(
    "--prometheus-url",
    "prometheus",
    type=Prometheus,
    metavar="URL",
    help="Ask this Prometheus from here. By default, show what the hub finds at its own.",
)
def doctor(namespace: str, output: str, prometheus: Prometheus | None) -> None:
    """Check an installation, and say how to fix what is wrong."""

    async def examine(queue: Queue) -> list[Finding]:
        site = await Site.read(queue, namespace, prometheus)
        return [finding for check in _CHECKS for finding in await check(site)]

    rows = [
        {"check": check, "result": result, "message": message}
        for check, (result, message) in run_with_queue(examine)
    ]
    show(rows, ["check", "result", "message"], output)
    sys.exit(any(row["result"] == FAILED for row in rows))
