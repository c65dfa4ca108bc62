"""`gpu-spawner usage` and `erase`, and how they find the hub's history."""

import io
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import click

from gpu_spawner.cli.output import note, warn
from gpu_spawner.cli.tables import draw, stream, table
from gpu_spawner.core.messages.phrases import exact_duration, plural
from gpu_spawner.history import database, gaps, report, store
from gpu_spawner.history.database import FILE_NAME, Address, HistoryError
from gpu_spawner.history.gaps import Receipt
from gpu_spawner.history.report import Period, Prices, Summary, Usage

Command = TypeVar("Command", bound=Callable[..., Any])

# JupyterHub's default, the place that its docs advise, and Zero to JupyterHub's.
_CONFIG_DIRECTORIES = (".", "/etc/jupyterhub", "/usr/local/etc/jupyterhub")


def history_options(command: Command) -> Command:
    db = click.option("--db", metavar="URL", help="The history's file or URL.")
    hub_config = click.option(
        "--hub-config",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="The hub's jupyterhub_config.py, which has its prices and says where its history is.",
    )
    return db(hub_config(command))


@dataclass
class HubConfig:
    """A hub's config file, which is run only once something is asked of it.

    It must be run because Zero to JupyterHub's reads its values from a Secret.
    """

    file: Path
    is_given: bool  # by --hub-config, and not just found in a usual place

    @classmethod
    def find(cls, given: Path | None) -> "HubConfig | None":
        usual = (Path(directory, "jupyterhub_config.py") for directory in _CONFIG_DIRECTORIES)
        # Path.is_file raises an error in a directory that this user may not read.
        file = given or next(filter(os.path.isfile, usual), None)
        return cls(file, bool(given)) if file else None

    @cached_property
    def values(self) -> tuple[Address | None, dict[str, float]]:
        """Where its history is, if it keeps one, and its prices."""
        # JupyterHub is slow to import, and the other commands do without it.
        from gpu_spawner.hub import GPUSpawner
        from gpu_spawner.hub.configured import trait_value
        from gpu_spawner.hub.monitoring.history import configured_address
        from gpu_spawner.hub.upstream.database import read_config

        try:
            # What a config prints must not end up in a report.
            with redirect_stdout(io.StringIO()):
                config, spawner, url = read_config(self.file)
        except (Exception, SystemExit) as error:
            raise HistoryError(
                f"The hub's config {self.file} cannot be run here ({type(error).__name__}: "
                f"{error}). Run this where the hub runs, or give the history with --db and any "
                "prices with --price."
            ) from None
        spawner = spawner if issubclass(spawner, GPUSpawner) else GPUSpawner
        address = configured_address(trait_value(config, spawner, "history_db_url"), config, url)
        return address, trait_value(config, spawner, "gpu_prices")

    def prices_for(self, history: Address) -> Prices:
        """Return the hub's prices. A config that was only found cannot fail a report."""
        try:
            address, by_model = self.values
            prices = Prices(by_model)
        except (HistoryError, ValueError) as error:
            why = error if isinstance(error, HistoryError) else f"In {self.file}, {error}"
            if self.is_given:
                raise click.ClickException(str(why)) from None
            warn(f"This report has no costs. {why}")
            return Prices({})
        if prices and not (self.is_given or (address and _is_same(address, history))):
            note(
                f"The prices in {self.file} are for another history. "
                f"To use them, add --hub-config {self.file}."
            )
            return Prices({})
        return prices


def _is_same(one: Address, other: Address) -> bool:
    if one.file and other.file:
        return one.file.resolve() == other.file.resolve()
    return one.title == other.title


@contextmanager
def located(db: str | None, hub: HubConfig | None) -> Iterator[Address]:
    """Find the history that these options mean. A failure to use it ends the command."""
    is_here = Path(FILE_NAME).exists() and not gaps.read_receipt(Path()).unimported
    try:
        if db is not None or not hub or (is_here and not hub.is_given):
            yield database.parse(FILE_NAME if db is None else db)
        elif address := hub.values[0]:
            yield address
        else:
            raise HistoryError(
                f'This hub keeps no history: {hub.file} sets history_db_url to "off".'
            )
    except HistoryError as error:
        raise click.ClickException(str(error)) from None


def receipt_for(address: Address) -> Receipt:
    """Return the hub's receipt for this history, from beside its file or this directory."""
    found = map(gaps.read_receipt, (Path(), *([address.file.parent] if address.file else ())))
    return next((one for one in found if one.history == address.title), Receipt())


def _prices(_context: click.Context, _option: click.Parameter, given: Sequence[str]) -> Prices:
    by_model = {}
    for one in given:
        model, _, price = one.rpartition("=")
        try:
            by_model[model] = float(price if model else "")
        except ValueError:
            raise click.BadParameter(f'"{one}" is not like Tesla-T4=0.35.') from None
    try:
        return Prices(by_model)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command()
@history_options
@click.option(
    "--by",
    multiple=True,
    metavar="KEYS",
    help="team (the default), user or model, or several, such as team,user,model.",
)
@click.option("--since", default="", metavar="TIME", help="Such as 2026-03-01 (UTC), or 30d ago.")
@click.option("--until", default="", metavar="TIME", help="The first moment that is left out.")
@click.option(
    "--price",
    "prices",
    multiple=True,
    callback=_prices,
    metavar="MODEL=PRICE",
    help="For a GPU-hour of this model. It may be repeated, and replaces all the hub's prices.",
)
@click.option("--runs", is_flag=True, help="List each run, as `replay` reads it.")
@click.option("--unmet", is_flag=True, help="List each request that was refused or gave up.")
@click.option(
    "--output",
    "-o",
    type=click.Choice(["table", "json", "csv"]),
    help="By default a table, or CSV for a list.",
)
def usage(
    db: str | None,
    hub_config: Path | None,
    by: Sequence[str],
    since: str,
    until: str,
    prices: Prices,
    runs: bool,
    unmet: bool,
    output: str | None,
) -> None:
    """Report GPU-hours, waits and costs from the hub's history, by default for all of it."""
    if runs and unmet:
        raise click.UsageError("Give --runs or --unmet, not both.")
    period, keys = Period.parse(since, until, time.time()), report.parse_by(",".join(by))
    hub = HubConfig.find(hub_config)
    with located(db, hub) as address:
        receipt = receipt_for(address)
        with store.open(address).reading() as connection:
            lacks = gaps.caveat(connection, period, receipt)
            if runs or unmet:
                records = (report.list_runs if runs else report.list_unmet)(connection, period)
            else:
                tallies = report.tally(connection, period)
    if lacks:
        warn(f"This report is incomplete. {lacks}")
    if runs or unmet:
        stream(records, report.RUN_COLUMNS if runs else report.UNMET_COLUMNS, output or "csv")
        return
    if hub and not prices:
        prices = hub.prices_for(address)
    summary = report.summary(tallies, keys, period, prices)
    if summary.caveat:
        note(summary.caveat)
    if output in ("json", "csv"):
        records = summary.records(incomplete=bool(lacks), labelled=output == "csv")
        stream(records, summary.columns, output)
    elif summary.rows:
        shown = [_row(summary, one) for one in (*summary.rows, summary.total)]
        draw(table(shown, list(shown[0])))
        if since or until:
            start, end = period.edges["since"], report.iso(min(period.until, period.now))
            click.echo(f"\nFrom {start or 'the first run'} until {end}.")
    else:
        nothing = "There are no runs to show" if lacks else "No GPU was used or asked for"
        click.echo(f"{nothing} in this period.")


def _row(summary: Summary, one: Usage) -> dict[str, object]:
    row: dict[str, object] = {key: one.label(key) if one.names else "(all)" for key in summary.by}
    row["gpu-hours"] = f"{one.gpu_hours:.2f}"
    if summary.total.spare_gpu_hours:
        row["spare"] = f"{one.spare_gpu_hours:.2f}"
    row |= {
        "busy": "-" if one.busy_gpu_hours is None else f"{one.busy_gpu_hours:.2f}",
        "runs": one.runs,
        "median wait": exact_duration(one.wait_median) if one.waits else "-",
        "p95 wait": exact_duration(one.wait_p95) if one.waits else "-",
        "refused": one.refused,
        "gave up": one.gave_up,
    }
    if summary.priced:
        row["cost"] = "no price" if one.cost is None else f"{one.cost:.2f}"
    if summary.caveat:
        row["unpriced hours"] = f"{one.unpriced_gpu_hours:.2f}" if one.unpriced_models else "-"
    return row


@click.command()
@click.argument("user")
@history_options
def erase(user: str, db: str | None, hub_config: Path | None) -> None:
    """Take one user's name out of the history, for good. Their team's totals stay."""
    if not user:
        raise click.UsageError("USER is empty. Give a name that `usage --by user` shows.")
    if db is not None and hub_config:
        raise click.UsageError("Give --db or --hub-config, not both.")
    with located(db, HubConfig.find(hub_config)) as address:
        count = store.open(address).erase(user)
    hint = "" if count else " `gpu-spawner usage --by user` shows the names that it has."
    click.echo(f'Erased {plural(count, "run")} of "{user}" from the history.{hint}')
