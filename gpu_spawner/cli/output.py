"""What commands print: rows for a person or a program, and a server's log."""

import io
import json
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import click
from rich.console import Console, RenderableType
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

_UNWRAPPED = 10_000
_PROGRESS_LINES = 5


def escape_what_cannot_be_encoded() -> None:
    """Have standard output treat a character that the locale lacks as standard error does."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def show(rows: Sequence[Mapping[str, object]], columns: Sequence[str], output: str) -> None:
    if output == "json":
        click.echo(json.dumps(rows, indent=2))
    else:
        draw(table(rows, columns))


def draw(drawing: RenderableType) -> None:
    """Only a terminal gets wrapped rows. In a pipe or a log each is one line, as grep expects."""
    console = Console()
    if not console.is_terminal:
        console.width = _UNWRAPPED
    console.print(drawing)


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


@contextmanager
def progress(title: str, total: int, *, shown: bool) -> Iterator[Callable[[int], None]]:
    """On standard error: a bar in a terminal, and a few plain lines in a log."""
    console = Console(stderr=True)
    if shown and console.is_terminal:
        with Progress(console=console, transient=True) as bar:
            task = bar.add_task(title, total=total)
            yield lambda done: bar.update(task, completed=done)
        return
    marks = [total * part // _PROGRESS_LINES for part in range(_PROGRESS_LINES)] if shown else []

    def reached(done: int) -> None:
        if marks and done >= marks[0]:
            marks[:] = [mark for mark in marks if mark > done]
            click.echo(f"{title}: {done} of {total}", err=True)

    yield reached


def log_as(process: str) -> None:
    """In the hub's own format, since its log may be shared."""
    logging.basicConfig(
        level=logging.INFO, format=f"[%(levelname).1s %(asctime)s {process}] %(message)s"
    )
