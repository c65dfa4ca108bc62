"""`gpu-spawner budget`, which makes, changes, tops up, shows and cancels budgets."""

from collections.abc import Sequence
from datetime import datetime

import click
import msgspec

from gpu_spawner.cli import inputs
from gpu_spawner.cli.connection import run_with_queue
from gpu_spawner.cli.output import BadInput
from gpu_spawner.cli.tables import draw, table
from gpu_spawner.core.messages.budgeting import WARN_AT, hours
from gpu_spawner.formats.kind import FieldError, Json
from gpu_spawner.formats.times import parse_zone
from gpu_spawner.queue import Queue, budgets
from gpu_spawner.queue.budgets import AccountSummary, BudgetSummary

_Row = dict[str, object]


@click.command()
@click.argument("name", required=False)
@click.option("--team", help="The team whose work is charged.")
@click.option("--hours", metavar="HOURS", help="GPU-hours: 2 GPUs for 3 hours are 6.")
@click.option(
    "--every",
    type=click.Choice(["week", "month", "once"], case_sensitive=False),
    help="Renew each Monday, or on the 1st. By default, never.",
)
@click.option("--until", metavar="DATE", help='Its last day, such as 2027-06-30, or "" for none.')
@click.option(
    "--each-user/--whole-team",
    "eachUser",
    default=None,
    help="Whether each user has these hours. By default, the team shares them.",
)
@click.option("--model", help='The GPU model that it counts. By default, or with "", any.')
@click.option(
    "--time-zone", "timeZone", metavar="ZONE", help="Such as Europe/Berlin. By default, yours."
)
@click.option(
    "--top-up", type=float, metavar="HOURS", help="Add these. If it renews, they last until then."
)
@click.option("--user", default="", help="Give the top-up to this user alone.")
@click.option("--dry-run", is_flag=True, help="Check it and name the work it would stop, only.")
@click.option("--cancel", is_flag=True, help="End the budget of this name, and forget its use.")
@inputs.namespace_option
@inputs.output_option
def budget(
    name: str | None,
    top_up: float | None,
    user: str,
    dry_run: bool,
    cancel: bool,
    namespace: str,
    output: str,
    **flags: object,
) -> None:
    """Give a team, or each of its users, a budget of GPU-hours.

    For one that exists, only the flags that are given change. With a name alone it shows that
    budget, and with no name it lists them.

    \b
    gpu-spawner budget grant --team vision --hours 500
    gpu-spawner budget homework --team ml-101 --hours 20 --every week --each-user
    gpu-spawner budget homework --top-up 5 --user ada
    """
    fields = {key: value for key, value in flags.items() if value is not None}
    _check_usage(name, fields, top_up is not None, user, dry_run, cancel)

    def where(queue: Queue) -> str:
        return namespace or queue.cluster.client.namespace

    async def change(queue: Queue) -> BudgetSummary:
        assert name
        if top_up is not None:
            return await budgets.top_up(queue, where(queue), name, top_up, user, dry_run=dry_run)
        zone = inputs.own_zone()
        return await budgets.save(queue, where(queue), name, fields, zone=zone, dry_run=dry_run)

    if name and cancel:
        run_with_queue(lambda queue: budgets.cancel(queue, name))
        click.echo(f"Budget {name} is cancelled.", err=output == "json")
    elif fields or top_up is not None:
        try:
            summary = run_with_queue(change)
        except FieldError as error:
            flag = {"timeZone": "time-zone", "hours": "hours" if fields else "top-up"}
            raise BadInput(f"--{flag.get(error.field, error.field)}: {error.problem}") from None
        lines = [f"Budget {name}{' (dry run)' * dry_run}: {summary.message}", *summary.stops]
        click.echo(_json(summary) if output == "json" else "\n  ".join(lines))
    else:
        found = run_with_queue(lambda queue: budgets.current(queue, where(queue), name or ""))
        if output == "json":
            click.echo(_json(found[0] if name else found))
        else:
            _show(found, by_user=bool(name))


def _check_usage(
    name: str | None, fields: Json, tops_up: bool, user: str, dry_run: bool, cancel: bool
) -> None:
    actions = bool(fields) + tops_up + cancel
    for is_wrong, problem in (
        (actions and not name, "Name the budget, as in `gpu-spawner budget grant --hours 500`."),
        (actions > 1, "Change, top up or cancel a budget, one at a time."),
        (user and not tops_up, "--user goes with --top-up. For hours each, give --each-user."),
        (dry_run and not (fields or tops_up), "Only a change or a top-up has a dry run."),
    ):
        if is_wrong:
            raise click.UsageError(problem)


def _json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value))


def _show(found: Sequence[BudgetSummary], by_user: bool) -> None:
    if not found:
        click.echo("There are no budgets. `gpu-spawner budget --help` shows how to make one.")
        return
    if by_user:
        click.echo(f"{found[0].message}\n")
    listed = [row(one) for one in found]
    draw(table(listed, list(listed[0])))
    if by_user and (users := [_user_row(one) for one in found[0].users]):
        click.echo()
        draw(table(users, list(users[0])))


def row(one: BudgetSummary) -> _Row:
    """Return a budget's row, as `status` also shows it."""
    near = sum(user.nearly_spent for user in one.users)
    notes = {
        f"{near} past {WARN_AT:.0%}" if near else f"past {WARN_AT:.0%}": one.nearly_spent,
        "ended": one.ended,
        one.fault: one.fault,
    }
    zone = parse_zone(one.time_zone)
    return {
        "name": one.name,
        "team": one.team,
        "model": one.model or "any",
        "hours": hours(one.hours) + " each" * one.each_user,
        "used": hours(one.used),
        "set aside": hours(one.set_aside),
        "left": "-" if one.left is None else hours(one.left),
        "renews": f"{datetime.fromtimestamp(one.renews, zone):%a %Y-%m-%d}" if one.renews else "-",
        "note": [note for note, applies in notes.items() if applies],
    }


def _user_row(one: AccountSummary) -> _Row:
    return {
        "user": one.user or "(no trusted user)",
        "hours": hours(one.hours),
        "used": hours(one.used),
        "set aside": hours(one.set_aside),
        "left": hours(one.left),
        "note": [f"past {WARN_AT:.0%}"] * one.nearly_spent,
    }
