"""`gpu-spawner doctor`. Each module beside this one has the checks of one subject."""

import sys

import click
from yarl import URL

from gpu_spawner.cli import inputs
from gpu_spawner.cli.connection import run_with_queue
from gpu_spawner.cli.doctor import backend, capacity, installation, monitoring
from gpu_spawner.cli.doctor.site import FAILED, Finding, Site
from gpu_spawner.cli.tables import show
from gpu_spawner.queue import Queue
from gpu_spawner.telemetry.prometheus import Prometheus, PrometheusReader, address, check_queries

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


def _by_key(_context: click.Context, _option: object, entries: tuple[str, ...]) -> dict[str, str]:
    queries = {key.strip(): query for key, _, query in (one.partition("=") for one in entries)}
    try:
        check_queries(queries)
    except ValueError as error:
        raise click.BadParameter(f"{error}. Write it as busy=PROMQL.") from None
    return queries


@click.command()
@inputs.namespace_option
@inputs.output_option
@click.option(
    "--prometheus-url",
    "url",
    type=address,
    metavar="URL",
    help="Ask this Prometheus from here. By default, show what the hub finds at its own.",
)
@click.option(
    "--prometheus-token-file",
    "token_file",
    type=click.Path(exists=True, dir_okay=False),
    help="A file with a bearer token for that Prometheus.",
)
@click.option(
    "--prometheus-query",
    "queries",
    multiple=True,
    callback=_by_key,
    metavar="KEY=PROMQL",
    help="A query to use there, as in `prometheus_queries`. By default, the hub's are used.",
)
def doctor(
    namespace: str, output: str, url: URL | None, token_file: str | None, queries: dict[str, str]
) -> None:
    """Check an installation, and say how to fix what is wrong."""
    if not url and (token_file or queries):
        raise click.UsageError("A token file or a query needs --prometheus-url. Give that too.")
    reader = PrometheusReader(Prometheus(str(url), token_file or ""), queries) if url else None

    async def examine(queue: Queue) -> list[Finding]:
        site = await Site.read(queue, namespace, reader)
        return [finding for check in _CHECKS for finding in await check(site)]

    rows = [
        {"check": check, "result": result, "message": message}
        for check, (result, message) in run_with_queue(examine)
    ]
    show(rows, ["check", "result", "message"], output)
    sys.exit(any(row["result"] == FAILED for row in rows))
