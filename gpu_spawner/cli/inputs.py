"""The options that commands share, and reading the files that they name."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

import click

from gpu_spawner.cli.connection import one_line_errors
from gpu_spawner.core.messages import reserving
from gpu_spawner.core.scheduling.queries.explain import quota_problems
from gpu_spawner.core.scheduling.reservations.limits import Reservable, refusal
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats.files import Document, Files, read_documents
from gpu_spawner.formats.reservation import RESERVATIONS, ReservationState
from gpu_spawner.formats.snapshot import build_snapshot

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
reclaim_option = click.option(
    "--reclaim", is_flag=True, help="As if the dispatcher ran with --reclaim."
)


def snapshot_in(files: Sequence[IO[bytes]]) -> Snapshot:
    """The cluster that these files describe. What is amiss in it goes to standard error."""
    if not files:
        raise click.UsageError("Name at least one file with -f.")
    with one_line_errors():
        source = Files(documents_in(files))
    note_passed_over(source.passed_over)
    snapshot = build_snapshot(source)
    for problem in quota_problems(snapshot):
        click.echo(f"Warning: {problem.message}", err=True)
    return _with_reservations(snapshot, source)


def _with_reservations(snapshot: Snapshot, source: Files) -> Snapshot:
    """Those that no dispatcher has judged are checked here, in order, as if made long ago."""
    reservable = Reservable(replace(snapshot, scale_up=True))
    for one in source.records(RESERVATIONS):
        if one.status.state != ReservationState.PENDING or not (record := one.reservation):
            continue
        if why := refusal(record, snapshot, 0, reservable):
            problem = reserving.refused(record, why)
            click.echo(f"Warning: Reservation {record.name} is refused. {problem}", err=True)
        else:
            snapshot = replace(snapshot, reservations=[*snapshot.reservations, record])
    return snapshot


def documents_in(files: Sequence[IO[bytes]]) -> list[Document]:
    return [document for file in files for document in read_documents(name_of(file), file)]


def note_passed_over(kinds: Collection[str]) -> None:
    if kinds:
        click.echo(f"Note: these kinds were passed over: {', '.join(sorted(kinds))}", err=True)


def name_of(file: IO[bytes]) -> str:
    name = getattr(file, "name", "<stdin>")
    return "standard input" if name == "<stdin>" else name


def own_zone() -> str:
    """The name of this machine's time zone. The standard library gives only today's offset."""
    linked = str(Path("/etc/localtime").resolve()).partition("zoneinfo/")[2]
    return os.environ.get("TZ", linked).removeprefix(":")
