"""Waits and utilisation, overall and by team."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from gpu_spawner.core.quota.tree import DEFAULT_TEAM
from gpu_spawner.core.scheduling.replay.records import Result
from gpu_spawner.core.scheduling.snapshot import Snapshot


@dataclass(frozen=True, slots=True)
class Figures:
    runs: int
    never_started: int
    wait_mean: float  # of those that started
    wait_p95: float
    utilisation: float  # the share of the whole cluster's GPU time that these runs held
    cut_short: int
    evicted: int


@dataclass(frozen=True, slots=True)
class Report:
    overall: Figures
    teams: Mapping[str, Figures]
    gpus: int
    span: float  # from the first submission to the last end, of the runs that started


def report(snapshot: Snapshot, results: Sequence[Result]) -> Report:
    gpus = sum(snapshot.settings.gpu_count(node.allocatable) for node in snapshot.nodes)
    started = [result for result in results if result.stints]
    first = min((result.run.submitted for result in started), default=0)
    span = max((result.stints[-1].end for result in started), default=0) - first
    by_team: dict[str, list[Result]] = {}
    for result in results:
        by_team.setdefault(result.run.team or DEFAULT_TEAM, []).append(result)
    teams = {team: _figures(by_team[team], gpus * span) for team in sorted(by_team)}
    return Report(_figures(results, gpus * span), teams, gpus, span)


def _figures(results: Sequence[Result], gpu_time: float) -> Figures:
    waits = sorted(wait for result in results if (wait := result.wait) is not None)
    held = sum(result.held * result.run.gpus for result in results)
    return Figures(
        runs=len(results),
        never_started=len(results) - len(waits),
        wait_mean=fmean(waits) if waits else 0,
        wait_p95=waits[math.ceil(len(waits) * 95 / 100) - 1] if waits else 0,
        utilisation=held / gpu_time if gpu_time else 0,
        cut_short=sum(result.cut_short for result in results),
        evicted=sum(len(result.stints) > 1 for result in results),
    )
