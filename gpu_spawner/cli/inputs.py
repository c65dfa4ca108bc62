"""The options that commands share, and reading the files that they name."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, TypeVar

import click

from gpu_spawner.cli.output import note, warn
from gpu_spawner.core.messages import reserving
from gpu_spawner.core.scheduling.queries.explain import quota_problems
from gpu_spawner.core.scheduling.reservations.limits import Reservable, refusal
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats.files import Document, Files, read_documents
from gpu_spawner.formats.reservation import RESERVATIONS, ReservationState
from gpu_spawner.formats.snapshot import build_snapshot

Command = TypeVar("Command", bound=Callable[..., Any])
OpenFiles = tuple[IO[bytes], ...]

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


def files_option(command: Command) -> Command:
    """Add `-f`, as `files`. So that `-f a.yaml b.yaml` works, what follows it comes as `more`."""
    option = click.option(
        "--filename",
        "-f",
        "files",
        type=click.File("rb"),
        multiple=True,
        metavar="FILE",
        help="YAML or JSON objects, or - for standard input. May be repeated, or followed by more.",
    )
    more = click.argument("more", nargs=-1, type=click.File("rb"), metavar="[FILE]...")
    return option(more(command))


def snapshot_in(files: Sequence[IO[bytes]]) -> Snapshot:
    """Return the cluster that these files describe, and warn of what is amiss in it."""
    if not files:
        raise click.UsageError("Name at least one file with -f.")
    source = Files(documents_in(files))
    note_passed_over(source.passed_over)
    snapshot = build_snapshot(source)
    for problem in quota_problems(snapshot):
        warn(problem.message)
    return _with_reservations(snapshot, source)


def _with_reservations(snapshot: Snapshot, source: Files) -> Snapshot:
    """Add the reservations that no dispatcher has judged, checking each as if made long ago."""
    reservable = Reservable(replace(snapshot, scale_up=True))
    for one in source.records(RESERVATIONS):
        if one.status.state != ReservationState.PENDING or not (record := one.reservation):
            continue
        if why := refusal(record, snapshot, 0, reservable):
            problem = reserving.refused(record, why)
            warn(f"Reservation {record.name} is refused. {problem}")
        else:
            snapshot = replace(snapshot, reservations=[*snapshot.reservations, record])
    return snapshot


def documents_in(files: Sequence[IO[bytes]]) -> list[Document]:
    return [document for file in files for document in read_documents(name_of(file), file)]


def note_passed_over(kinds: Collection[str]) -> None:
    if kinds:
        note(f"these kinds were passed over: {', '.join(sorted(kinds))}")


def name_of(file: IO[bytes]) -> str:
    name = getattr(file, "name", "<stdin>")
    return "standard input" if name == "<stdin>" else name


def own_zone() -> str:
    """Return the name of this machine's time zone. The standard library gives only its offset."""
    linked = str(Path("/etc/localtime").resolve()).partition("zoneinfo/")[2]
    return os.environ.get("TZ", linked).removeprefix(":")
