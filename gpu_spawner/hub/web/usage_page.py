"""The Usage page, and the same figures as JSON and CSV."""

import codecs
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import partial
from operator import add
from typing import Any, TypeVar

import msgspec
from jupyterhub.apihandlers.base import APIHandler
from jupyterhub.handlers.base import BaseHandler
from sqlalchemy import Connection
from tornado.httputil import url_concat
from tornado.web import HTTPError, authenticated

from gpu_spawner.core.messages import phrases
from gpu_spawner.formats.kind import FormatError
from gpu_spawner.formats.spreadsheet import as_csv
from gpu_spawner.history import report
from gpu_spawner.history.database import HistoryError
from gpu_spawner.history.report import (
    GROUPINGS,
    STEPS,
    Demand,
    Period,
    Prices,
    Tally,
    Usage,
    demand,
    iso,
)
from gpu_spawner.history.schema import runs
from gpu_spawner.hub.context import HubContext
from gpu_spawner.hub.web.viewer import Viewer, limited_viewer, sees_all

T = TypeVar("T")

_UNAVAILABLE = "The history cannot be read right now. Try again later, or tell your admin."
DEFAULT_PRESET = "Last 30 days"
_DAY = 86400


@dataclass(frozen=True, slots=True)
class _Question:
    viewer: Viewer | None
    period: Period
    prices: Prices

    def tally(self, connection: Connection) -> list[Tally]:
        if not (viewer := self.viewer):
            return report.tally(connection, self.period)
        related = (runs.c.user == viewer.name) | runs.c.team.in_(viewer.teams)
        return report.tally(connection, self.period, related)

    def visible(self, tallies: list[Tally], by: str) -> list[Tally]:
        """A teammate's runs count only towards the team's total."""
        if not (viewer := self.viewer):
            return tallies
        if by == "team":
            return [one for one in tallies if one.team in viewer.teams]
        return [one for one in tallies if one.user == viewer.name]

    def rows(self, by: str, connection: Connection) -> list[Usage]:
        return report.grouped(self.visible(self.tally(connection), by), by, self.prices)

    def page(self, connection: Connection) -> dict[str, Any]:
        tallies = self.tally(connection)
        own = self.visible(tallies, "user")
        only = [runs.c.user == self.viewer.name] if self.viewer else []
        return {
            "tables": {
                by: report.grouped(self.visible(tallies, by), by, self.prices) for by in GROUPINGS
            },
            "total": report.summed("", own, self.prices),
            "caveat": self.prices.caveat(tallies),
            "chart": chart(demand(connection, self.period, *only)),
        }


class _Reporting(BaseHandler):  # type: ignore[misc]
    async def question(self, since: str, until: str) -> _Question:
        viewer = await limited_viewer(self)
        try:
            period = Period.parse(since, until, time.time())
        except FormatError as error:
            raise HTTPError(400, "%s", str(error)) from None
        prices = Prices(HubContext.of(self).configured("gpu_prices"))
        return _Question(viewer, period, prices)

    async def read(self, period: Period, ask: Callable[[Connection], T]) -> tuple[T, str]:
        """The answer, and which runs it lacks."""
        history = HubContext.of(self).history
        if not history.address:
            raise HTTPError(404, "This hub keeps no history of GPU use.")
        try:
            return await history.read(period, ask)
        except HistoryError as error:
            raise HTTPError(503, "%s", str(error) if sees_all(self) else _UNAVAILABLE) from None

    def choice(self, name: str, *choices: str) -> str:
        if (chosen := str(self.get_argument(name, "") or choices[0])) not in choices:
            raise HTTPError(400, "%s", f'{name} is "{chosen}". Use one of: {", ".join(choices)}.')
        return chosen

    async def send_report(self, *, as_file: bool) -> None:
        asked = await self.question(self.get_argument("since", ""), self.get_argument("until", ""))
        by, form = self.choice("by", *GROUPINGS), self.choice("format", "json", "csv")
        rows, lacks = await self.read(asked.period, partial(asked.rows, by))
        records = report.as_records(rows, asked.prices, bool(lacks))
        if lacks:
            # A report that has lost all its runs has no row to say so in.
            self.set_header("GPU-Usage-Incomplete", lacks)
        self.set_header("Cache-Control", "no-store")
        if as_file:
            self.set_header("Content-Disposition", f'attachment; filename="usage-by-{by}.{form}"')
        if form == "csv":
            self.set_header("Content-Type", "text/csv; charset=utf-8")
            # Excel reads a file as UTF-8 only if it has this mark, which would trip a script.
            mark = codecs.BOM_UTF8 if as_file else b""
            self.finish(mark + as_csv(records, report.columns(asked.prices)))
        else:
            self.set_header("Content-Type", "application/json")
            self.finish(msgspec.json.encode(records))


class UsageHandler(_Reporting, APIHandler):  # type: ignore[misc]
    async def get(self) -> None:
        await self.send_report(as_file=False)


class UsagePageHandler(_Reporting):
    @authenticated
    async def get(self) -> None:
        # The REST route would need the page's XSRF token in each link.
        if self.get_argument("format", ""):
            await self.send_report(as_file=True)
            return
        presets = _presets(time.time())
        edges = {edge: self.get_argument(edge, "") for edge in ("since", "until")}
        if "since" not in self.request.arguments and not edges["until"]:
            edges = presets[DEFAULT_PRESET]
        found: dict[str, Any]
        try:
            asked = await self.question(**edges)
            found, lacks = await self.read(asked.period, asked.page)
            found |= {"asked": asked, "lacks": lacks}
        except HTTPError as error:
            self.set_status(error.status_code)
            found = {"problem": str(error.log_message) % error.args}
        page = await self.render_template(
            "gpu-spawner/usage.html",
            **found,
            behind=sees_all(self) and HubContext.of(self).history.problem,
            edges=edges,
            presets=presets,
            link=partial(url_concat, self.request.path),
            iso=iso,
            phrases=phrases,
        )
        self.finish(page)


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


def _presets(now: float) -> dict[str, dict[str, str]]:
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
