"""The options and the errors that commands share."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import click

from gpu_spawner.formats.files import Document, read_documents
from gpu_spawner.formats.kind import FormatError
from gpu_spawner.kube.client import ApiError
from gpu_spawner.kube.credentials import NoCluster
from gpu_spawner.queue import QueueError

files_option = click.option(
    "--filename",
    "-f",
    "files",
    type=click.File("rb"),
    multiple=True,
    metavar="FILE",
    help="YAML or JSON objects, or - for standard input. May be repeated, or followed by more.",
)
# So that `-f a.yaml b.yaml` and `-f *.yaml` work.
more_files_argument = click.argument("more", nargs=-1, type=click.File("rb"), metavar="[FILE]...")
namespace_option = click.option(
    "--namespace", "-n", default="", help="The hub's, if it is not that of your kubeconfig."
)
output_option = click.option(
    "--output", "-o", type=click.Choice(["table", "json"]), default="table", show_default=True
)


class BadInput(click.ClickException):
    exit_code = 2


def documents_in(files: Sequence[IO[bytes]]) -> list[Document]:
    return [
        document for file in files for document in read_documents(getattr(file, "name", "-"), file)
    ]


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


def log_as(process: str) -> None:
    """In the hub's own format, since its log may be shared."""
    logging.basicConfig(
        level=logging.INFO, format=f"[%(levelname).1s %(asctime)s {process}] %(message)s"
    )


def cannot_listen(host: str, port: int | None, error: OSError) -> click.ClickException:
    return click.ClickException(
        f"Cannot listen on {host}:{port} ({error.strerror}). Use another --port."
    )
