"""Rows as a table for a person or as JSON or CSV for a program, and a progress bar."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice

import click
import msgspec
from rich.cells import cell_len, set_cell_size
from rich.console import Console, ConsoleOptions, RenderableType
from rich.progress import Progress
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from gpu_spawner.core.messages.phrases import IN_A_LINE, escaped
from gpu_spawner.formats.spreadsheet import as_csv

_UNWRAPPED = 10_000
_PROGRESS_LINES = 5
_ROWS_AT_ONCE = 1000


class _EscapingConsole(Console):
    def render(
        self, renderable: RenderableType, options: ConsoleOptions | None = None
    ) -> Iterable[Segment]:
        for text, style, control in super().render(renderable, options):
            yield Segment(text if control else escaped(text), style, control)


def console(*, stderr: bool = False) -> Console:
    """Return a console that escapes text itself, so that its styles can bypass the stream's."""
    stream = sys.stderr if stderr else sys.stdout
    return _EscapingConsole(file=getattr(stream, "unescaped", stream))


def show(rows: Sequence[Mapping[str, object]], columns: Sequence[str], output: str) -> None:
    if output == "json":
        click.echo(json.dumps(rows, indent=2))
    else:
        draw(table(rows, columns))


def stream(rows: Iterator[Mapping[str, object]], columns: Sequence[str], output: str) -> None:
    """Print any number of rows as `csv`, `json` or a `table`, with only a few in memory at once."""
    batches = iter(lambda: list(islice(rows, _ROWS_AT_ONCE)), [])
    # JSON and CSV go out as bytes, because they are UTF-8 whatever the locale is.
    if output == "csv":
        click.echo(as_csv([], columns), nl=False)
        for batch in batches:
            click.echo(as_csv(batch, columns, header=False), nl=False)
    elif output == "json":
        before = b"["
        for batch in batches:
            items = msgspec.json.format(msgspec.json.encode(batch))[1:-2]  # less "[" and "\n]"
            click.echo(before + items, nl=False)
            before = b","
        click.echo(b"[]" if before == b"[" else b"\n]")
    else:
        _stream_table(batches, columns)


def _stream_table(batches: Iterator[list[Mapping[str, object]]], columns: Sequence[str]) -> None:
    """Rich needs all of a table to draw it. Here a column widens when a later batch needs that."""
    lines, widths = [[column.upper() for column in columns]], [0] * len(columns)
    for batch in chain([next(batches, [])], batches):
        lines += (
            ["-" if row[key] in (None, "") else _cell(row[key]) for key in columns] for row in batch
        )
        by_column = zip(widths, *lines, strict=True)
        widths = [max(width, *map(cell_len, cells)) for width, *cells in by_column]
        click.echo("\n".join("  ".join(map(set_cell_size, line, widths)) for line in lines))
        lines = []


def draw(drawing: RenderableType) -> None:
    """Print it, wrapping rows only in a terminal. Elsewhere each is one line, as grep expects."""
    out = console()
    if not out.is_terminal:
        out.width = _UNWRAPPED
    out.print(drawing)


def table(rows: Sequence[Mapping[str, object]], columns: Sequence[str]) -> Table:
    drawn = Table(box=None, pad_edge=False)
    for column in columns:
        drawn.add_column(column.upper(), overflow="fold")
    for row in rows:
        # Text, because rich would read brackets in a plain string as markup.
        drawn.add_row(*(Text(_cell(row[column])) for column in columns))
    return drawn


def _cell(value: object) -> str:
    # Escaped here, so that its column is wide enough, and a line break cannot forge a row.
    text = (", ".join(map(str, value)) or "-") if isinstance(value, list) else str(value)
    return escaped(text, IN_A_LINE)


@contextmanager
def progress(title: str, total: int, *, shown: bool) -> Iterator[Callable[[int], None]]:
    """Show progress on standard error: a bar in a terminal, and a few plain lines in a log."""
    errors = console(stderr=True)
    if shown and errors.is_terminal:
        with Progress(console=errors, transient=True) as bar:
            task = bar.add_task(title, total=total)
            yield lambda done: bar.update(task, completed=done)
        return
    marks = [total * part // _PROGRESS_LINES for part in range(_PROGRESS_LINES)] if shown else []

    def reached(done: int) -> None:
        if marks and done >= marks[0]:
            marks[:] = [mark for mark in marks if mark > done]
            click.echo(f"{title}: {done} of {total}", err=True)

    yield reached
