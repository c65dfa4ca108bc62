"""`gpu-spawner usage` and `erase`, and how they find the hub's history."""

import io
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from gpu_spawner.cli.output import note, warn
from gpu_spawner.cli.tables import draw, table
from gpu_spawner.core.messages.phrases import exact_duration, plural
from gpu_spawner.formats.spreadsheet import as_csv
from gpu_spawner.history import database, gaps, report, store
from gpu_spawner.history.database import FILE_NAME, Address, HistoryError
from gpu_spawner.history.gaps import Receipt
from gpu_spawner.history.report import Period, Prices, Usage

Command = TypeVar("Command", bound=Callable[..., Any])

# JupyterHub's default, the place that its docs advise, and Zero to JupyterHub's.
_CONFIG_DIRECTORIES = (".", "/etc/jupyterhub", "/usr/local/etc/jupyterhub")


def _history_options(command: Command) -> Command:
    db = click.option("--db", metavar="URL", help="The history's file or URL.")
    hub_config = click.option(
        "--hub-config",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="The hub's jupyterhub_config.py, which says where its history is.",
    )
    return db(hub_config(command))


@contextmanager
def _located(db: str | None, hub_config: Path | None) -> Iterator[Address]:
    """Find the history that these options mean. A failure to use it ends the command."""
    if db is not None and hub_config:
        raise click.UsageError("Give --db or --hub-config, not both.")
    is_here = Path(FILE_NAME).exists() and not gaps.read_receipt(Path()).unimported
    if db is None and not (hub_config or is_here):
        usual = (Path(directory, "jupyterhub_config.py") for directory in _CONFIG_DIRECTORIES)
        hub_config = next(filter(Path.is_file, usual), None)
    try:
        yield (
            _configured_in(hub_config)
            if hub_config
            else database.parse(FILE_NAME if db is None else db)
        )
    except HistoryError as error:
        raise click.ClickException(str(error)) from None


def _receipt_for(address: Address) -> Receipt:
    """Return the hub's receipt for this history, from beside its file or this directory."""
    found = map(gaps.read_receipt, (Path(), *([address.file.parent] if address.file else ())))
    return next((one for one in found if one.history == address.title), Receipt())


def _configured_in(file: Path) -> Address:
    """Run a hub's config to find its history. Zero to JupyterHub's reads it from a Secret."""
    # JupyterHub is slow to import, and the other commands do without it.
    from gpu_spawner.hub import GPUSpawner
    from gpu_spawner.hub.configured import trait_value
    from gpu_spawner.hub.monitoring.history import configured_address
    from gpu_spawner.hub.upstream.database import read_config

    try:
        # What a config prints must not end up in a report.
        with redirect_stdout(io.StringIO()):
            config, spawner, url = read_config(file)
    except Exception as error:
        raise click.ClickException(
            f"The hub's config {file} cannot be run here ({type(error).__name__}: {error}). "
            "Run this where the hub runs, or give the history with --db."
        ) from None
    spawner = spawner if issubclass(spawner, GPUSpawner) else GPUSpawner
    if address := configured_address(trait_value(config, spawner, "history_db_url"), config, url):
        return address
    raise click.ClickException(f'This hub keeps no history: {file} sets history_db_url to "off".')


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
@_history_options
@click.option("--by", type=click.Choice(report.GROUPINGS), default="team", show_default=True)
@click.option("--since", default="", metavar="TIME", help="Such as 2026-03-01 (UTC), or 30d ago.")
@click.option("--until", default="", metavar="TIME", help="The first moment that is left out.")
@click.option(
    "--price",
    "prices",
    multiple=True,
    callback=_prices,
    metavar="MODEL=PRICE",
    help="For a GPU-hour of this model. It adds a cost column, and may be repeated.",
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
    by: str,
    since: str,
    until: str,
    prices: Prices,
    runs: bool,
    unmet: bool,
    output: str | None,
) -> None:
    """Report GPU-hours and waits from the hub's history, by default for all of it."""
    if runs and unmet:
        raise click.UsageError("Give --runs or --unmet, not both.")
    period = Period.parse(since, until, time.time())
    with _located(db, hub_config) as address:
        receipt = _receipt_for(address)
        with store.open(address).reading() as connection:
            lacks = gaps.caveat(connection, period, receipt)
            if runs or unmet:
                records = (report.list_runs if runs else report.list_unmet)(connection, period)
            else:
                tallies = report.tally(connection, period)
    if lacks:
        warn(f"This report is incomplete. {lacks}")
    if runs or unmet:
        columns = report.RUN_COLUMNS if runs else report.UNMET_COLUMNS
        _print(records, columns, output or "csv")
        return
    if caveat := prices.caveat(tallies):
        note(caveat)
    rows = report.grouped(tallies, by, prices)
    if output in ("json", "csv"):
        _print(report.as_records(rows, prices, bool(lacks)), report.columns(prices), output)
    elif rows:
        shown = [_row(by, one, prices) for one in (*rows, report.summed("(all)", tallies, prices))]
        draw(table(shown, list(shown[0])))
    else:
        nothing = "There are no runs to show" if lacks else "No GPU was used or asked for"
        click.echo(f"{nothing} in this period.")


def _print(records: Iterable[Mapping[str, object]], columns: Sequence[str], output: str) -> None:
    # JSON and CSV go out as bytes, because they are UTF-8 whatever the locale is.
    if output == "csv":
        click.echo(as_csv(records, columns), nl=False)
    elif output == "json":
        click.echo(msgspec.json.format(msgspec.json.encode(list(records))))
    else:
        filled = [
            {key: "-" if one[key] in (None, "") else one[key] for key in one} for one in records
        ]
        draw(table(filled, columns))


def _row(by: str, one: Usage, prices: Prices) -> dict[str, object]:
    row = {
        by: one.name or "-",
        "gpu-hours": f"{one.gpu_hours:.2f}",
        "busy": "-" if one.busy_gpu_hours is None else f"{one.busy_gpu_hours:.2f}",
        "runs": one.runs,
        "median wait": exact_duration(one.wait_median) if one.runs else "-",
        "p95 wait": exact_duration(one.wait_p95) if one.runs else "-",
        "refused": one.refused,
        "gave up": one.gave_up,
    }
    return row | ({"cost": "-" if one.cost is None else f"{one.cost:.2f}"} if prices else {})


@click.command()
@click.argument("user")
@_history_options
def erase(user: str, db: str | None, hub_config: Path | None) -> None:
    """Delete one user's runs from the history, for good."""
    if not user:
        raise click.UsageError("USER is empty. Give a name that `usage --by user` shows.")
    with _located(db, hub_config) as address:
        count = store.open(address).erase(user)
    hint = "" if count else " `gpu-spawner usage --by user` shows the names that it has."
    click.echo(f'Erased {plural(count, "run")} of "{user}" from the history.{hint}')
