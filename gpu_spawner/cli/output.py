"""What commands print besides their results: errors, warnings and a server's log.

Names come from users, and a terminal obeys the control characters in them. So both standard streams
escape those, whoever writes to them. Only the styles of `tables.console` get through.
"""

import io
import logging
import sys
from typing import IO, Any

import click

from gpu_spawner.core.messages.phrases import IN_A_LINE, escaped


class BadInput(click.ClickException):
    exit_code = 2


def warn(message: str) -> None:
    click.echo(f"Warning: {message}", err=True)


def note(message: str) -> None:
    click.echo(f"Note: {message}", err=True)


class _EscapingStream:
    """A standard stream, or the buffer under it, to which commands write UTF-8."""

    def __init__(self, stream: IO[Any]) -> None:
        self.unescaped = stream

    def write(self, data: str | bytes) -> int:
        self.unescaped.write(
            escaped(data) if isinstance(data, str) else escaped(data.decode()).encode()
        )
        return len(data)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.unescaped, name)
        return _EscapingStream(found) if name == "buffer" else found


def escape_standard_streams() -> None:
    """Escape control characters, and those that the locale lacks, in all that is printed."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.stdout, sys.stderr = _EscapingStream(sys.stdout), _EscapingStream(sys.stderr)


class _OneLine(logging.Formatter):
    """A line break in a message cannot forge a record. A traceback keeps its lines."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return escaped(super().formatMessage(record), IN_A_LINE)


def log_as(process: str) -> None:
    """Turn logging on, in the hub's own format, since its log may be shared."""
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine(f"[%(levelname).1s %(asctime)s {process}] %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
