"""`gpu-spawner status`, and the part of `explain` that shows the live queue."""

import asyncio
import sys
import time
from contextlib import nullcontext, suppress

import click
import msgspec
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from gpu_spawner.cli import budget, inputs
from gpu_spawner.cli.connection import run_with_queue
from gpu_spawner.cli.tables import console, draw, table
from gpu_spawner.core.messages import admins, budgeting, controls
from gpu_spawner.core.messages.phrases import capitalised, rough_duration
from gpu_spawner.core.model.resources import format_amount
from gpu_spawner.core.model.verdict import OVER_BUDGET, Outcome
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.scheduling.queries.explain import (
    node_by_node,
    waits_for_window,
    who_must_leave,
)
from gpu_spawner.formats.appwrapper.status import SPARE_LEAVING
from gpu_spawner.kube.cluster import next_change
from gpu_spawner.queue import Queue, QueueError, Usage
from gpu_spawner.queue.backends.base import Capability, Submission
from gpu_spawner.queue.overview import Overview, Work, overview

_BAR = 12
_NODES_NAMED = 3
_REDRAW_AT_MOST_EVERY = 0.2
_REDRAW_AT_LEAST_EVERY = 10


@click.command()
@inputs.namespace_option
@inputs.output_option
@click.option("--watch", "-w", is_flag=True, help="Keep it up to date. As JSON, one line a change.")
def status(namespace: str, output: str, watch: bool) -> None:
    """Show the GPUs, each team's quota, who holds what, and the line."""
    with suppress(KeyboardInterrupt):
        run_with_queue(lambda queue: _show(queue, namespace, output, watch))


async def _show(queue: Queue, namespace: str, output: str, watch: bool) -> None:
    namespace = namespace or queue.cluster.client.namespace
    if unseen := queue.cluster.snapshot().capacity_unseen:
        raise QueueError(capitalised(unseen))
    # JSON goes out as bytes, because it is UTF-8 whatever the locale is.
    if watch:
        await _watch(queue, namespace, output)
    elif output == "json":
        click.echo(msgspec.json.format(msgspec.json.encode(await overview(queue, namespace))))
    else:
        draw(_tables(await overview(queue, namespace)))


async def _watch(queue: Queue, namespace: str, output: str) -> None:
    last = None
    # Live's stand-ins for the standard streams have no encoding, and obey escape sequences.
    screen = Live(
        console=console(), auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    )
    with (
        queue.cluster.changes() as changed,
        screen if output == "table" else nullcontext() as live,
    ):
        while True:
            seen = await overview(queue, namespace)
            if live:
                live.update(_tables(seen), refresh=True)
            elif seen != last:
                click.echo(msgspec.json.encode(last := seen))
            await next_change(changed, _REDRAW_AT_LEAST_EVERY)
            await asyncio.sleep(_REDRAW_AT_MOST_EVERY)


def _tables(seen: Overview) -> RenderableType:
    within = "expected within" if any(one.expected for one in seen.line) else "starts within"
    sections: dict[str, list[dict[str, object]]] = {
        "GPUs": [
            {
                "node": node.name + ("" if node.in_service else " (out of service)"),
                "model": node.title,
                "in use": f"{_bar(node.used, node.total)} {node.used} of {node.total}",
            }
            for node in seen.nodes
        ],
        "Quota": [
            {"quota": one.node, "resource": one.resource, "in use": _use(one)}
            for one in seen.quotas
            if one.quota or one.used
        ],
        "Holders": [
            _row(one) | {"node": one.nodes, "ends in": _until(one.ends_at)} for one in seen.holders
        ],
        "Line": [
            {"place": one.position or "-"}
            | _row(one)
            | {"reason": one.reason, within: _until(one.starts_by)}
            for one in seen.line
        ],
    }
    if seen.reservations:
        sections["Reservations"] = [
            {
                "name": one.name,
                "state": one.state,
                "what": one.message,
                "in its way": one.in_the_way,
            }
            for one in seen.reservations
        ]
    if seen.budgets:
        sections["Budgets"] = [budget.row(one) for one in seen.budgets]
    parts: list[RenderableType] = [Text(f"Back end: {seen.backend}")]
    parts += [Text(seen.problem, "yellow")] if seen.problem else []
    if seen.line_as_of:
        parts.append(Text(admins.line_is_old(time.time() - seen.line_as_of), "yellow"))
    for title, rows in sections.items():
        parts += [
            Text(f"\n{title}", "bold"),
            table(rows, list(rows[0])) if rows else Text("none", "dim"),
        ]
    return Group(*parts)


def _row(work: Work) -> dict[str, object]:
    user = work.user or ("-" if work.queued else "(not queued)")
    marks = [f"job {work.job}"] * bool(work.job) + ["spare"] * work.spare
    return {
        "name": f"{work.namespace}/{work.name}",
        "user": f"{user} ({', '.join(marks)})" if marks else user,
        "team": work.team or "-",
        "gpus": work.gpus,
        "for": rough_duration(time.time() - work.since) if work.since else "-",
    }


def _until(moment: float | None) -> str:
    return rough_duration(moment - time.time()) if moment else "-"


def _use(usage: Usage) -> str:
    used, quota, borrowed = (
        format_amount(usage.resource, n) for n in (usage.used, usage.quota, usage.borrowed)
    )
    return f"{_bar(usage.used, usage.quota)} {used} of {quota}" + (
        f" ({borrowed} borrowed)" if usage.borrowed else ""
    )


def _bar(used: int, total: int) -> str:
    filled = round(_BAR * used / max(used, total, 1))
    full, empty = ("█", "░") if sys.stdout.encoding.lower().startswith("utf") else ("#", ".")
    return full * filled + empty * (_BAR - filled)


async def explain_submission(submission: Submission) -> None:
    workload, backend, progress = submission.workload, submission.backend, submission.progress
    click.echo(f"{workload.key} is {progress.state}.")
    if not workload.phase.in_line:
        click.echo(progress.message, nl=bool(progress.message))
        return
    state = await backend.state(workload.namespace)
    places = await backend.places(workload.namespace)
    place = places.of(workload)
    # Kueue has no line of ours, and gives its own reason. A wrapper that has only just come has
    # no place yet.
    if place:
        click.echo(f"{place.message}\n")
    elif backend.can(Capability.LINE):
        click.echo(f"{admins.explain(await backend.judge(workload))}\n")
    else:
        click.echo(f"{(await backend.progress(submission)).message}\n")
    if place and places.as_of:
        click.echo(f"{admins.line_is_old(time.time() - places.as_of)}\n")
    by_reason: dict[str, list[str]] = {}
    for node, obstacle in node_by_node(state, workload).items():
        by_reason.setdefault(admins.on_one_node(obstacle), []).append(node)
    rows = [{"node": _some(nodes), "for its largest pod": why} for why, nodes in by_reason.items()]
    draw(table(rows, ["node", "for its largest pod"]))

    if backend.stalled(workload.namespace):
        none = "Start `gpu-spawner dispatcher`: none serves this namespace."
        fix = backend.fault(workload.namespace) or none
    elif workload.phase is Phase.HELD:
        fix = controls.TO_RESUME
    elif workload.has_held_offer or workload.phase is Phase.MISSED_OFFER:
        fix = "Its user is working without a GPU, and must agree to switch."
    elif workload.phase.lets_others_pass:
        fix = "Its submitter must come back. A hub user does so by pressing Start."
    elif progress.reason == SPARE_LEAVING:
        fix = "It starts as soon as that spare work has stopped."
    elif place and place.reason == OVER_BUDGET:
        fix = budgeting.TO_UNBLOCK
    elif place and workload.request.spare and Outcome(place.reason).waits:
        fix = "It starts once all other work has what it needs, and room and quota are left."
    elif place and waits_for_window(state, workload, time.time()):
        fix = "No other work's ending would help. `gpu-spawner status` lists the reservations."
    elif place and Outcome(place.reason).waits:
        blockers = who_must_leave(state, workload, time.time())
        fix = admins.unblocked_by(blockers, (place.position or 1) - 1)
    else:
        return
    click.echo(f"\n{fix}")


def _some(nodes: list[str]) -> str:
    others = len(nodes) - _NODES_NAMED
    return ", ".join(nodes[:_NODES_NAMED]) + (f" and {others} more" if others > 0 else "")
