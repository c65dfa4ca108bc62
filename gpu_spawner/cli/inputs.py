"""The options that commands share, and reading the files that they name."""

from collections.abc import Collection, Sequence
from typing import IO

import click

from gpu_spawner.formats.files import Document, read_documents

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
    "--namespace",
    "-n",
    default="",
    help="The hub's. By default $GPU_SPAWNER_NAMESPACE, else your pod's or your kubeconfig's.",
)
output_option = click.option(
    "--output", "-o", type=click.Choice(["table", "json"]), default="table", show_default=True
)


def documents_in(files: Sequence[IO[bytes]]) -> list[Document]:
    return [document for file in files for document in read_documents(_name_of(file), file)]


def note_passed_over(kinds: Collection[str]) -> None:
    if kinds:
        click.echo(f"Note: these kinds were passed over: {', '.join(sorted(kinds))}", err=True)


def _name_of(file: IO[bytes]) -> str:
    name = getattr(file, "name", "<stdin>")
    return "standard input" if name == "<stdin>" else name
