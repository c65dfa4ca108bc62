"""`gpu-spawner reserve`."""

import asyncio

import click
import msgspec

from gpu_spawner.cli import inputs
from gpu_spawner.cli.connection import BadInput, one_line_errors
from gpu_spawner.formats.kind import Json
from gpu_spawner.formats.reservation import FieldError
from gpu_spawner.queue import connect, reservations
from gpu_spawner.queue.reservations import ReservationSummary


@click.command()
@click.argument("name")
@click.option("--team", help="The team that may use the GPUs.")
@click.option("--gpus", type=click.IntRange(min=1), help="How many.")
@click.option("--model", help="The GPU model. By default, any.")
@click.option("--node", help="Take this node out for maintenance, instead of reserving GPUs.")
@click.option("--from", metavar="TIME", help='Such as "2027-03-02 14:00", "Tue 14:00" or "now".')
@click.option("--for", metavar="DURATION", help="Such as 2h. Maintenance may go without.")
@click.option("--weekly", is_flag=True, help="Repeat at the same local time each week.")
@click.option(
    "--time-zone", "timeZone", metavar="ZONE", help="Such as Europe/Berlin. By default, yours."
)
@click.option(
    "--stop-running", "stopRunning", is_flag=True, help="Warn, then stop, work that is in the way."
)
@click.option(
    "--grace", metavar="DURATION", help="How long unclaimed GPUs stay reserved. By default, 15m."
)
@click.option("--dry-run", is_flag=True, help="Check it and name the work in its way, only.")
@click.option("--cancel", is_flag=True, help="End the reservation of this name.")
@inputs.namespace_option
@inputs.output_option
def reserve(
    name: str, dry_run: bool, cancel: bool, namespace: str, output: str, **fields: object
) -> None:
    """Reserve GPUs for a team, or a node for maintenance.

    \b
    gpu-spawner reserve ml-101 --team course --gpus 8 --from "Tue 14:00" --for 2h --weekly
    gpu-spawner reserve new-fan --node gpu-3 --from "Fri 9:00"
    """
    if cancel and dry_run:
        raise click.UsageError("--cancel has no dry run. Leave out one of the two.")
    with one_line_errors():
        if cancel:
            asyncio.run(_cancel(name))
            click.echo(f"Reservation {name} is cancelled.", err=output == "json")
            return
        spec = {"timeZone": inputs.own_zone()} | {key: one for key, one in fields.items() if one}
        try:
            summary = asyncio.run(_reserve(name, namespace, spec, dry_run))
        except FieldError as error:
            flag = "time-zone" if error.field == "timeZone" else error.field
            raise BadInput(f"--{flag}: {error.problem}") from None
    if output == "json":
        click.echo(msgspec.json.format(msgspec.json.encode(summary)))
        return
    click.echo(f"Reservation {name} {'can be' if dry_run else 'is'} made. {summary.message}")
    for work in summary.in_the_way:
        click.echo(f"  In its way: {work}")


async def _reserve(name: str, namespace: str, spec: Json, dry_run: bool) -> ReservationSummary:
    async with connect() as queue:
        namespace = namespace or queue.cluster.client.namespace
        return await reservations.reserve(queue, namespace, name, spec, dry_run=dry_run)


async def _cancel(name: str) -> None:
    async with connect() as queue:
        await reservations.cancel(queue, name)
