"""`gpu-spawner doctor`. Each module here has the checks of one subject."""

import asyncio
import sys

import click

from gpu_spawner.cli import inputs
from gpu_spawner.cli.connection import one_line_errors
from gpu_spawner.cli.doctor import access, backend, capacity, history, kueue, quota, use, webhook
from gpu_spawner.cli.doctor.site import FAILED, Finding, Site
from gpu_spawner.cli.output import show
from gpu_spawner.queue import connect
from gpu_spawner.telemetry.prometheus import Prometheus

_SUBJECTS = access, backend, kueue, capacity, quota, use, history, webhook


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
    with one_line_errors():
        results = asyncio.run(_examine(namespace, prometheus))
    rows = [
        {"check": check, "result": result, "message": message}
        for check, (result, message) in results
    ]
    show(rows, ["check", "result", "message"], output)
    sys.exit(any(row["result"] == FAILED for row in rows))


async def _examine(namespace: str, prometheus: Prometheus | None) -> list[Finding]:
    async with connect() as queue:
        site = await Site.read(queue, namespace, prometheus)
        return [finding for subject in _SUBJECTS for finding in await subject.check(site)]
