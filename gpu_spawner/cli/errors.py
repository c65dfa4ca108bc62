"""Failures as one line and an exit status, with no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from gpu_spawner.formats.kind import FormatError
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.credentials import NoCluster
from gpu_spawner.queue import QueueError


class BadInput(click.ClickException):
    exit_code = 2


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise BadInput(str(error)) from None
    except (NoCluster, QueueError) as error:
        raise click.ClickException(str(error)) from None
    except ApiError as error:
        raise click.ClickException(error.advice) from None


def cannot_listen(host: str, port: int | None, error: OSError) -> click.ClickException:
    return click.ClickException(
        f"Cannot listen on {host}:{port} ({error.strerror}). Use another --port."
    )
