"""`gpu-spawner explain`: what a wrapper or a user has now, and what became of a user's runs."""

import time
from pathlib import Path

import click

from gpu_spawner.cli import inputs
from gpu_spawner.cli.connection import run_with_queue, submissions_called
from gpu_spawner.cli.history import HubConfig, history_options, located, receipt_for
from gpu_spawner.cli.output import BadInput, note, warn
from gpu_spawner.cli.status import explain_submission
from gpu_spawner.core.messages.phrases import plural
from gpu_spawner.core.model.workload import END_OF_TIME
from gpu_spawner.history import answers, gaps, store
from gpu_spawner.history.report import Period
from gpu_spawner.history.schema import Run, RunKind, runs
from gpu_spawner.queue import Queue
from gpu_spawner.queue.backends.base import Submission


@click.command()
@click.argument("name")
@inputs.namespace_option
@history_options
@click.option(
    "--last",
    type=click.IntRange(1, 100_000),
    default=5,
    show_default=True,
    help="How many of a user's past servers to show, and as many of their jobs.",
)
def explain(name: str, namespace: str, db: str | None, hub_config: Path | None, last: int) -> None:
    """Say why a wrapper or a hub user waits, what they have now, and how their last runs ended.

    A wait is explained node by node, with what would unblock it. Past runs come from the hub's
    history, if that is at hand. Times are in this shell's zone, which TZ sets.
    """
    if not name:
        raise click.UsageError("NAME is empty. Give a wrapper's name, or a user's.")
    try:
        found, unseen = run_with_queue(lambda queue: _present(queue, name, namespace)), None
    except click.ClickException as error:
        found, unseen = [], error
    if found and all(one.workload.submitter.user != name for one in found):
        return
    try:
        past, lacks = _past(name, db, hub_config, last, {one.meta.uid for one in found})
    except click.ClickException as error:
        if db is not None or hub_config:
            raise
        if found or isinstance(unseen, BadInput):
            note(f"Past runs are not shown. {error.message}")
        if unseen:
            raise unseen from None
        return
    if lacks:
        warn(f"The past runs are incomplete. {lacks}")
    if unseen and not past:
        raise type(unseen)(f'{unseen.message} The history has no run of "{name}".')
    if isinstance(unseen, BadInput):
        click.echo(f"{name} has nothing in the queue now, waiting or running.")
    elif unseen:
        warn(f"What they have now is not shown. {unseen.message}")
    click.echo("\nFrom the history, the latest first:" if past else "\nThey have no past runs.")
    for run in past:
        click.echo(f"- {answers.answer(run, time.time(), for_admin=True).line(None)}")


async def _present(queue: Queue, name: str, namespace: str) -> list[Submission]:
    """Print what is in the queue under this name, and return it."""
    found, cluster = await submissions_called(queue, name, namespace), queue.cluster
    for submission in found:
        await explain_submission(submission)
        workload = cluster.counted(submission.workload)
        if workload.phase.admitted and (since := workload.admission.admitted_at):
            gpus = plural(cluster.settings.gpu_count(workload.request.demand), "GPU")
            end = f", and its time is up at {answers.clock(at)}" if (at := workload.ends_at) else ""
            click.echo(f"It has had {gpus} since {answers.clock(since)}{end}.")
    return found


def _past(
    user: str, db: str | None, hub_config: Path | None, count: int, present: set[str]
) -> tuple[list[Run], str]:
    """Return a user's latest runs, and which runs the history lacks.

    Servers are counted apart, so that an array of jobs does not bury them.
    """
    is_server = runs.c.kind == RunKind.NOTEBOOK.value
    is_past = runs.c.ended.is_not(None) | runs.c.id.not_in(present)
    with located(db, HubConfig.find(hub_config)) as address:
        receipt = receipt_for(address)
        with store.open(address).reading() as connection:
            lacks = gaps.caveat(connection, Period(0, END_OF_TIME, time.time()), receipt)
            found = [
                run
                for kinds in (is_server, ~is_server)
                for run in answers.latest(connection, user, kinds, is_past, count=count)
            ]
    return sorted(found, key=lambda run: -(run.ended or END_OF_TIME)), lacks
