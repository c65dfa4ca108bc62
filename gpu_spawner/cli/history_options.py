"""How `usage` and `erase` find the hub's history."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

import click

from gpu_spawner.history import database, receipts
from gpu_spawner.history.database import FILE_NAME, Address, HistoryError
from gpu_spawner.history.receipts import Receipt

Command = TypeVar("Command", bound=Callable[..., Any])

# JupyterHub's default, the place that its docs advise, and Zero to JupyterHub's.
_CONFIG_DIRECTORIES = (".", "/etc/jupyterhub", "/usr/local/etc/jupyterhub")


def history_options(command: Command) -> Command:
    db = click.option("--db", metavar="URL", help="The history's file or URL.")
    hub_config = click.option(
        "--hub-config",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="The hub's jupyterhub_config.py, which says where its history is.",
    )
    return db(hub_config(command))


@contextmanager
def located(db: str | None, hub_config: Path | None) -> Iterator[Address]:
    """The history that these options mean. A failure to use it ends the command with one line."""
    if db is not None and hub_config:
        raise click.UsageError("Give --db or --hub-config, not both.")
    is_here = Path(FILE_NAME).exists() and not receipts.read(Path()).unimported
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


def receipt_for(address: Address) -> Receipt:
    """The hub's receipt for this history, if that is beside its file or in this directory."""
    found = map(receipts.read, (Path(), *([address.file.parent] if address.file else ())))
    return next((one for one in found if one.history == address.title), Receipt())


def _configured_in(file: Path) -> Address:
    """Zero to JupyterHub's config reads the password from a Secret, so it has to be run."""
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
