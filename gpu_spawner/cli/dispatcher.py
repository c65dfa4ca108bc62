"""`gpu-spawner dispatcher`."""

import asyncio

import click

from gpu_spawner.cli.inputs import log_as, one_line_errors
from gpu_spawner.dispatch.run import Overlap, run
from gpu_spawner.formats.lease import Mandate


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
    "--scale-up", is_flag=True, help="Resize the pools that have gpu-spawner/max-replicas."
)
@click.option("--reclaim", is_flag=True, help="Evict borrowers when a team needs its quota back.")
@click.option(
    "--reclaim-notice",
    type=click.FloatRange(min=0),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="How long a victim may go on running.",
)
@click.option("--exit-with-parent", is_flag=True, hidden=True)
def dispatcher(
    namespaces: tuple[str, ...],
    scale_up: bool,
    reclaim: bool,
    reclaim_notice: float,
    exit_with_parent: bool,
) -> None:
    """Admit AppWrappers when quota and the nodes have room for them."""
    log_as("dispatcher")
    try:
        with one_line_errors():
            asyncio.run(
                run(Mandate(namespaces, reclaim, scale_up), reclaim_notice, exit_with_parent)
            )
    except Overlap as error:
        raise click.ClickException(str(error)) from None
