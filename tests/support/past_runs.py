"""Rows for a history, as if a hub had recorded them."""

from dataclasses import replace
from uuid import uuid4

from gpu_spawner.history.schema import Run

HOUR = 3600
MARCH = 1_772_323_200  # the first moment of March 2026


def past_run(start: float = 1, hours: float = 1, wait: float = 0, **fields: object) -> Run:
    """It starts `start` hours into March, after a wait in seconds."""
    started = MARCH + start * HOUR
    ended = started + hours * HOUR
    run = Run(
        uuid4().hex, "wrapper", "job", "ada", "vision", 1, started - wait, ended, started, ended
    )
    return replace(run, **{"ending": "finished", "model": "T4", **fields})


def a_busy_march() -> list[Run]:
    """The month in the guide to reports: on each weekday, speech waits for vision's 8 GPUs."""
    runs = []
    for day in (day for day in range(31) if day % 7 not in (0, 6)):
        nine, speech = 24 * day + 9, {"team": "speech", "user": "bo", "gpus": 4}
        runs += [
            past_run(nine, 10, gpus=8, busy_seconds=8 * HOUR),
            past_run(nine + 10, 2, wait=9 * HOUR, busy_seconds=HOUR, **speech),
            past_run(nine + 10, 1, wait=8 * HOUR, busy_seconds=HOUR / 2, **speech),
        ]
    return runs
