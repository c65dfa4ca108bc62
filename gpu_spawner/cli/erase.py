"""`gpu-spawner erase`."""

import click

from gpu_spawner.core.messages.phrases import plural
from gpu_spawner.history import store
from gpu_spawner.history.database import FILE_NAME, HistoryError


@click.command()
@click.argument("user")
@click.option("--db", default=FILE_NAME, metavar="URL", help="The history's file or URL.")
def erase(user: str, db: str) -> None:
    """Delete one user's runs from the history, for good."""
    if not user:
        raise click.UsageError("USER is empty. Give a name that `usage --by user` shows.")
    try:
        count = store.open(db).erase(user)
    except HistoryError as error:
        raise click.ClickException(str(error)) from None
    hint = "" if count else " `gpu-spawner usage --by user` shows the names that it has."
    click.echo(f'Erased {plural(count, "run")} of "{user}" from the history.{hint}')
