"""What commands print: rows for a person or a program, and a server's log."""

import json
import logging
from collections.abc import Mapping, Sequence

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text


def show(rows: Sequence[Mapping[str, object]], columns: Sequence[str], output: str) -> None:
    if output == "json":
        click.echo(json.dumps(rows, indent=2))
    else:
        Console().print(table(rows, columns))


def table(rows: Sequence[Mapping[str, object]], columns: Sequence[str]) -> Table:
    drawn = Table(box=None, pad_edge=False)
    for column in columns:
        drawn.add_column(column.upper(), overflow="fold")
    for row in rows:
        # Text, because rich would read brackets in a plain string as markup.
        drawn.add_row(*(Text(_cell(row[column])) for column in columns))
    return drawn


def _cell(value: object) -> str:
    return (", ".join(map(str, value)) or "-") if isinstance(value, list) else str(value)


def log_as(process: str) -> None:
    """In the hub's own format, since its log may be shared."""
    logging.basicConfig(
        level=logging.INFO, format=f"[%(levelname).1s %(asctime)s {process}] %(message)s"
    )
