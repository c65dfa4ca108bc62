"""`gpu-spawner simulate` and `replay`, which run the scheduler on files, with no cluster."""

import json
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import IO

import click

from gpu_spawner.cli import inputs
from gpu_spawner.cli.inputs import OpenFiles
from gpu_spawner.cli.output import note, warn
from gpu_spawner.cli.tables import draw, progress, show, table
from gpu_spawner.core.messages import admins
from gpu_spawner.core.messages.phrases import exact_duration, plural, rough_duration
from gpu_spawner.core.model.cluster import Pool
from gpu_spawner.core.model.gpus import GpuModel, model_on
from gpu_spawner.core.model.resources import total
from gpu_spawner.core.quota.tree import DEFAULT_TEAM
from gpu_spawner.core.scheduling import replay as replaying
from gpu_spawner.core.scheduling.queries import preview
from gpu_spawner.core.scheduling.replay import Figures, Report, Result, Run, lasting_pods
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats.run_list import read_runs

_LONG_LIST = 1000
_REASONS_IN_TABLE = 10


@click.command()
@inputs.files_option
@inputs.output_option
@click.option("--scale-up", is_flag=True, help="As if the dispatcher ran with --scale-up.")
@inputs.reclaim_option
def simulate(files: OpenFiles, more: OpenFiles, output: str, scale_up: bool, reclaim: bool) -> None:
    """Say what would become of the AppWrappers in these files, submitted in order.

    The Nodes, Pods, quota and settings come from the files too. No cluster is needed.
    """
    snapshot = inputs.snapshot_in(files + more)
    predictions = preview.simulate(
        replace(snapshot, reclaim=reclaim, scale_up=scale_up), time.time()
    )
    if not predictions:
        warn("these files hold no AppWrapper to submit.")
    pools = {pool.key: pool for pool in snapshot.pools}
    rows = [_prediction_row(one, pools) for one in predictions.values()]
    show(rows, ["name", "outcome", "message"], output)
    if output == "table":
        for key, count in sum((one.adds for one in predictions.values()), Counter[str]()).items():
            pool = pools[key]
            click.echo(f"Pool {pool.name} grows from {pool.size} to {pool.size + count} nodes.")


def _prediction_row(one: preview.Prediction, pools: dict[str, Pool]) -> dict[str, object]:
    message = admins.explain(one.verdict)
    if one.evicted_for:
        message = f"It is evicted for {one.evicted_for}. {message}"
    elif one.workload.phase.admitted:
        message = "It is already admitted."
    if one.evicts:
        message += f" It evicts {', '.join(one.evicts)}."
    row: dict[str, object] = {
        "name": one.workload.name,
        "outcome": one.verdict.outcome.value,
        "message": message,
    }
    if one.adds:
        row["adds"] = {pools[key].name: count for key, count in one.adds.items()}
    return row


@click.command()
@click.option(
    "--runs",
    "run_list",
    type=click.File("rb"),
    required=True,
    metavar="FILE.csv",
    help="One row for each run, with the columns name, submitted, duration and gpus. "
    "Or the output of Slurm's `sacct -P`.",
)
@inputs.files_option
@inputs.output_option
@inputs.reclaim_option
def replay(
    run_list: IO[bytes], files: OpenFiles, more: OpenFiles, output: str, reclaim: bool
) -> None:
    """Say how long past runs would have waited on the cluster in these files.

    The Nodes, quota, Budgets and settings come from the files. No cluster is needed.
    """
    snapshot = replace(inputs.snapshot_in(files + more), reclaim=reclaim)
    runs, notes = read_runs(inputs.name_of(run_list), run_list, _teams(snapshot), _models(snapshot))
    for message in (*notes, *_notes(snapshot)):
        note(message)
    if not runs:
        warn("the list holds no run.")
    for problem in _idle_budgets(snapshot, runs):
        warn(problem)
    with progress("Runs started", len(runs), shown=len(runs) >= _LONG_LIST) as reached:
        results = replaying.replay(snapshot, runs, progress=reached)
    report, reasons = replaying.report(snapshot, results), _reasons(results)
    if output == "json":
        teams = {team: asdict(figures) for team, figures in report.teams.items()}
        found = asdict(report.overall) | {"teams": teams, "reasons": reasons}
        click.echo(json.dumps(found, indent=2))
    else:
        _draw(report, reasons, "A time limit or a budget" if snapshot.budgets else "A time limit")


def _teams(snapshot: Snapshot) -> set[str]:
    reserved = (one.team for one in snapshot.reservations)
    limited = (*snapshot.settings.team_time_limits, *snapshot.budgets_by_team)
    return {DEFAULT_TEAM, *snapshot.forest.teams, *limited, *reserved}


def _models(snapshot: Snapshot) -> set[GpuModel]:
    gpus = snapshot.settings.gpus
    return {model_on(node.labels, one) for node in snapshot.nodes for one in gpus(node.allocatable)}


def _notes(snapshot: Snapshot) -> Iterator[str]:
    """Yield a note on each thing in the files that does not count as their reader might expect."""
    if snapshot.pools or snapshot.may_grow_unseen:
        yield "a replay has only the Nodes in these files. No pool grows."
    if snapshot.workloads:
        yield "the queued work in these files was left out. The runs take its place."
    if held := sum(snapshot.settings.gpu_count(pod.requests) for pod in lasting_pods(snapshot)):
        yield f"Pods from outside the queue hold {plural(held, 'GPU')} throughout."
    if snapshot.reservations and not snapshot.settings.time_limit:
        yield "a run with no time limit is cut short if a reservation needs its GPUs."
    yield from _roots_below_capacity(snapshot)


def _idle_budgets(snapshot: Snapshot, runs: Sequence[Run]) -> Iterator[str]:
    """Yield a warning for each budget that is for another team, or that ended before its runs."""
    for one in snapshot.budgets:
        teams = {run.team or DEFAULT_TEAM for run in runs if run.submitted < one.until}
        if one.team not in teams:
            yield f'Budget {one.name} has no effect: no run of team "{one.team}" is in its time.'


def _roots_below_capacity(snapshot: Snapshot) -> Iterator[str]:
    # Whoever adds a Node to see what more cards would do may forget to raise the quota.
    present = snapshot.settings.gpus(total(node.allocatable for node in snapshot.nodes))
    for tree in snapshot.forest.trees.values():
        root = tree.nodes.get(tree.root)
        for resource, count in present.items():
            if root and tree.counts(root, resource) and root.amounts[resource] < count:
                yield (
                    f"quota allows {root.amounts[resource]} of the {plural(count, 'GPU')}. To use "
                    f'them all, raise {resource} on "{root.name}" in tree "{tree.name}".'
                )


def _reasons(results: Sequence[Result]) -> list[dict[str, object]]:
    """Return why runs never started, the commonest reason first."""
    names: dict[tuple[str, str], list[str]] = {}
    for result in results:
        if verdict := result.verdict:
            reason = verdict.outcome.value, admins.explain(verdict)
            names.setdefault(reason, []).append(result.run.name)
    return [
        {"runs": len(runs), "first": runs[0], "outcome": outcome, "message": message}
        for (outcome, message), runs in sorted(names.items(), key=lambda one: -len(one[1]))
    ]


def _draw(report: Report, reasons: Sequence[dict[str, object]], limit: str) -> None:
    overall = report.overall
    rows = [_row(team, figures) for team, figures in report.teams.items()]
    draw(table([*rows, last := _row("(all)", overall)], list(last)))
    click.echo(f"\nOn {plural(report.gpus, 'GPU')}, over {rough_duration(report.span)}.")
    if overall.cut_short:
        click.echo(f"{limit} cut {plural(overall.cut_short, 'run')} short.")
    if overall.evicted:
        click.echo(f"Reclaiming quota evicted {plural(overall.evicted, 'run')}.")
    if reasons:
        click.echo("\nThese never started, and are not in the waits:")
        draw(table(reasons[:_REASONS_IN_TABLE], list(reasons[0])))
    if unshown := len(reasons[_REASONS_IN_TABLE:]):
        click.echo(f"-o json gives {plural(unshown, 'more reason')}.")


def _row(team: str, figures: Figures) -> dict[str, object]:
    started = figures.runs > figures.never_started
    return {
        "team": team,
        "runs": figures.runs,
        "never started": figures.never_started,
        "mean wait": exact_duration(figures.wait_mean) if started else "-",
        "p95 wait": exact_duration(figures.wait_p95) if started else "-",
        "utilisation": f"{figures.utilisation:.1%}",
    }
