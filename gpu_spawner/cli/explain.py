"""`gpu-spawner explain`."""

import asyncio
import time

import click

from gpu_spawner.cli import inputs
from gpu_spawner.cli.errors import one_line_errors
from gpu_spawner.cli.names import tickets_called
from gpu_spawner.cli.output import show
from gpu_spawner.core.messages import admins, controls
from gpu_spawner.core.model.phase import Phase
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.scheduling import diagnosis
from gpu_spawner.queue import connect
from gpu_spawner.queue.backends.base import Capability, Ticket

_NODES_NAMED = 3


@click.command()
@click.argument("name")
@inputs.namespace_option
def explain(name: str, namespace: str) -> None:
    """Say why a wrapper, or a hub user, waits: node by node, and what would unblock it."""
    with one_line_errors():
        asyncio.run(_explain(name, namespace))


async def _explain(name: str, namespace: str) -> None:
    async with connect() as queue:
        for ticket in await tickets_called(queue, name, namespace):
            await _explain_ticket(ticket)


async def _explain_ticket(ticket: Ticket) -> None:
    workload, backend, progress = ticket.workload, ticket.backend, ticket.progress
    click.echo(f"{workload.key} is {progress.state}.")
    if not workload.phase.in_line:
        click.echo(progress.message, nl=bool(progress.message))
        return
    state, places = (
        await backend.state(workload.namespace),
        await backend.places(workload.namespace),
    )
    place = places.of(workload)
    # Kueue has no line of ours, and gives its own reason. A wrapper that has only just come has
    # no place yet.
    if place:
        click.echo(f"{place.message}\n")
    elif backend.can(Capability.LINE):
        click.echo(f"{admins.explain(await backend.judge(workload))}\n")
    else:
        click.echo(f"{(await backend.progress(ticket)).message}\n")
    if place and places.as_of:
        click.echo(f"{admins.line_is_old(time.time() - places.as_of)}\n")
    by_reason: dict[str, list[str]] = {}
    for node, obstacle in diagnosis.node_by_node(state.snapshot, workload).items():
        by_reason.setdefault(admins.on_one_node(obstacle), []).append(node)
    show(
        [{"node": _some(nodes), "for its largest pod": why} for why, nodes in by_reason.items()],
        ["node", "for its largest pod"],
        "table",
    )

    if backend.stalled(workload.namespace):
        none = "Start `gpu-spawner dispatcher`: none serves this namespace."
        fix = backend.fault(workload.namespace) or none
    elif workload.phase is Phase.HELD:
        fix = controls.TO_RESUME
    elif workload.has_turn or workload.phase is Phase.MISSED_TURN:
        fix = "Its user is working without a GPU, and must agree to switch."
    elif workload.phase.lets_others_pass:
        fix = "Its submitter must come back. A hub user does so by pressing Start."
    elif place and diagnosis.waits_for_window(state, workload, time.time()):
        fix = "No other work's ending would help. `gpu-spawner status` lists the reservations."
    elif place and Outcome(place.reason).waits:
        blockers = diagnosis.blockers(state, workload, time.time())
        fix = admins.unblocked_by(blockers, (place.position or 1) - 1)
    else:
        return
    click.echo(f"\n{fix}")


def _some(nodes: list[str]) -> str:
    others = len(nodes) - _NODES_NAMED
    return ", ".join(nodes[:_NODES_NAMED]) + (f" and {others} more" if others > 0 else "")
