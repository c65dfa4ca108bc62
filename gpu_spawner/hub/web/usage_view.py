"""What the Usage page draws: its ready-made periods, and the shapes of its chart."""

import math
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from operator import add

from gpu_spawner.history.report_demand import STEPS, Demand

DEFAULT_PRESET = "Last 30 days"
_DAY = 86400


@dataclass(frozen=True, slots=True)
class Chart:
    """The paths are in SVG's syntax, with x in steps, and y in GPUs below `top`."""

    steps: int
    step: float  # in seconds
    top: int
    peak: float
    held: str
    wanted: str  # held or waited for
    capacity: str
    times: list[str]  # of the left edge, the middle and the right edge


def presets(now: float) -> dict[str, dict[str, str]]:
    today = datetime.fromtimestamp(now, UTC).date()
    month = today.replace(day=1)

    def edges(since: date | None, until: date | None = None) -> dict[str, str]:
        return {"since": str(since or ""), "until": str(until or "")}

    return {
        "Last 7 days": edges(today - timedelta(7)),
        DEFAULT_PRESET: edges(today - timedelta(30)),
        "This month": edges(month),
        "Last month": edges((month - timedelta(1)).replace(day=1), month),
        "All": edges(None),
    }


def chart(demand: Demand | None) -> Chart | None:
    if not demand:
        return None
    wanted = list(map(add, demand.held, demand.waiting))
    # An even number, so that the middle of the axis is a whole one.
    top = 2 * math.ceil(max(*wanted, *demand.capacity, 1) * 1.05 / 2)

    def stairs(levels: list[float]) -> str:
        return f"M0 {top - levels[0]:.2f}" + "".join(f"V{top - one:.2f}h1" for one in levels)

    span = demand.end - demand.start
    form = "%d %b %Y" if span > 7 * _DAY else "%d %b %H:%M"
    moments = (demand.start, demand.start + span / 2, demand.end)
    return Chart(
        steps=STEPS,
        step=span / STEPS,
        top=top,
        peak=max(wanted),
        held=f"{stairs(demand.held)}V{top}H0z",
        wanted=f"{stairs(wanted)}V{top}H0z",
        capacity=stairs(demand.capacity),
        times=[datetime.fromtimestamp(one, UTC).strftime(form).lstrip("0") for one in moments],
    )
