"""Printing rows, for a person or for a program."""

import json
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
