"""`gpu-spawner promote`, `hold`, `resume` and `extend`."""

import asyncio

import click

from gpu_spawner.cli import inputs
from gpu_spawner.cli.connection import BadInput, one_line_errors, submissions_called
from gpu_spawner.formats.times import parse_change
from gpu_spawner.queue import connect, controls
from gpu_spawner.queue.backends.base import Submission
from gpu_spawner.queue.controls import Control


@click.command()
@click.argument("name")
@inputs.namespace_option
def promote(name: str, namespace: str) -> None:
    """Move a wrapper, or a user's requests, to the front of the line."""
    _run(Control.PROMOTE, name, namespace)


@click.command()
@click.argument("name")
@inputs.namespace_option
def hold(name: str, namespace: str) -> None:
    """Keep a wrapper, or a user's requests, from starting. Each keeps its place."""
    _run(Control.HOLD, name, namespace)


@click.command()
@click.argument("name")
@inputs.namespace_option
def resume(name: str, namespace: str) -> None:
    """End the hold on a wrapper, or on a user's requests."""
    _run(Control.RESUME, name, namespace)


@click.command()
@click.argument("name")
@click.option(
    "--by",
    type=parse_change,
    required=True,
    metavar="DURATION",
    help="Such as 2h. A negative one, such as -30m, shortens the time.",
)
@inputs.namespace_option
def extend(name: str, by: int, namespace: str) -> None:
    """Change the time limit of a running wrapper, or of a user's running servers."""
    _run(Control.EXTEND, name, namespace, by)


def _run(control: Control, name: str, namespace: str, by: int = 0) -> None:
    with one_line_errors():
        asyncio.run(_apply(control, name, namespace, by))


async def _apply(control: Control, name: str, namespace: str, by: int) -> None:
    async with connect() as queue:
        submissions = _meant(await submissions_called(queue, name, namespace), name, control)
        who = await queue.cluster.client.username()
        # The latest promotion goes first, so this keeps one user's requests in their order.
        for submission in sorted(submissions, key=lambda one: one.workload.rank, reverse=True):
            click.echo(await controls.apply(submission, control, who, by))


def _meant(found: list[Submission], name: str, control: Control) -> list[Submission]:
    """Any author can use another's name, so one that could mean two things is refused."""
    found = [submission for submission in found if submission.workload.key == name] or found
    fit = [submission for submission in found if not controls.refusal(submission, control)]
    if not fit:
        raise click.ClickException(" ".join(controls.refusal(one, control) for one in found))
    if len({(one.workload.namespace, one.workload.submitter.user) for one in fit}) > 1:
        keys = ", ".join(sorted(one.workload.key for one in fit))
        raise BadInput(f'"{name}" could mean any of {keys}. Give one of those as the name.')
    return fit
