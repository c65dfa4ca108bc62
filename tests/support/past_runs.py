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
