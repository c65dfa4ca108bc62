"""An admin's commands: `promote`, `hold`, `resume`, `extend` and `reserve`."""

import click
import msgspec

from gpu_spawner.cli import inputs
from gpu_spawner.cli.connection import run_with_queue, submissions_called
from gpu_spawner.cli.output import BadInput
from gpu_spawner.formats.reservation import FieldError
from gpu_spawner.formats.times import parse_change
from gpu_spawner.queue import Queue, controls, reservations
from gpu_spawner.queue.backends.base import Submission
from gpu_spawner.queue.controls import Control
from gpu_spawner.queue.reservations import ReservationSummary


@click.command()
@click.argument("name")
@inputs.namespace_option
def promote(name: str, namespace: str) -> None:
    """Move a wrapper, or a user's requests, to the front of the line."""
    _run(Control.PROMOTE, name, namespace)


@click.command()
@click.argument("name")
@inputs.namespace_option
def hold(name: str, namespace: str) -> None:
    """Keep a wrapper, or a user's requests, from starting. Each keeps its place."""
    _run(Control.HOLD, name, namespace)


@click.command()
@click.argument("name")
@inputs.namespace_option
def resume(name: str, namespace: str) -> None:
    """End the hold on a wrapper, or on a user's requests."""
    _run(Control.RESUME, name, namespace)


@click.command()
@click.argument("name")
@click.option(
    "--by",
    type=parse_change,
    required=True,
    metavar="DURATION",
    help="Such as 2h. A negative one, such as -30m, shortens the time.",
)
@inputs.namespace_option
def extend(name: str, by: int, namespace: str) -> None:
    """Change the time limit of a running wrapper, or of a user's running servers and jobs."""
    _run(Control.EXTEND, name, namespace, by)


def _run(control: Control, name: str, namespace: str, by: int = 0) -> None:
    async def apply(queue: Queue) -> None:
        found = _meant(await submissions_called(queue, name, namespace), name, control)
        who = await queue.cluster.client.username()
        # The latest promotion goes first, so this keeps one user's requests in their order.
        for submission in sorted(found, key=lambda one: one.workload.rank, reverse=True):
            click.echo(await controls.apply(submission, control, who, by))

    run_with_queue(apply)


def _meant(found: list[Submission], name: str, control: Control) -> list[Submission]:
    """Return those that the control applies to, unless they belong to different people.

    Any author can use another's name, so a name that could mean two things is refused.
    """
    found = [submission for submission in found if submission.workload.key == name] or found
    fit = [submission for submission in found if not controls.refusal(submission, control)]
    if not fit:
        raise click.ClickException(" ".join(controls.refusal(one, control) for one in found))
    if len({(one.workload.namespace, one.workload.submitter.user) for one in fit}) > 1:
        keys = ", ".join(sorted(one.workload.key for one in fit))
        raise BadInput(f'"{name}" could mean any of {keys}. Give one of those as the name.')
    return fit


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
    "--grace", metavar="DURATION", help="How long unused GPUs stay reserved. By default, 15m."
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
    if cancel:
        run_with_queue(lambda queue: reservations.cancel(queue, name))
        click.echo(f"Reservation {name} is cancelled.", err=output == "json")
        return
    spec = {"timeZone": inputs.own_zone()} | {key: one for key, one in fields.items() if one}

    async def make(queue: Queue) -> ReservationSummary:
        where = namespace or queue.cluster.client.namespace
        return await reservations.reserve(queue, where, name, spec, dry_run=dry_run)

    try:
        summary = run_with_queue(make)
    except FieldError as error:
        flag = "time-zone" if error.field == "timeZone" else error.field
        raise BadInput(f"--{flag}: {error.problem}") from None
    if output == "json":
        click.echo(msgspec.json.format(msgspec.json.encode(summary)))
        return
    click.echo(f"Reservation {name} {'can be' if dry_run else 'is'} made. {summary.message}")
    for work in summary.in_the_way:
        click.echo(f"  In its way: {work}")
