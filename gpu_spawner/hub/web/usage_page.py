"""The Usage page, and the same figures as JSON and CSV."""

import codecs
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import partial
from itertools import permutations
from operator import add
from typing import Any, TypeVar

import msgspec
from jupyterhub.apihandlers.base import APIHandler
from jupyterhub.handlers.base import BaseHandler
from sqlalchemy import Connection
from tornado.httputil import url_concat
from tornado.web import HTTPError, authenticated

from gpu_spawner.core.messages import phrases
from gpu_spawner.core.model.spelling import suggest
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
    Summary,
    Tally,
    demand,
    iso,
)
from gpu_spawner.history.schema import runs
from gpu_spawner.hub.context import HubContext
from gpu_spawner.hub.web.viewer import Viewer, limited_viewer, sees_all
from gpu_spawner.threads import in_thread

T = TypeVar("T")

UNAVAILABLE = "The history cannot be read right now. Try again later, or tell your admin."
DEFAULT_PRESET = "Last 30 days"
_DAY = 86400
_COMBINATIONS = [",".join(keys) for count in (1, 2, 3) for keys in permutations(GROUPINGS, count)]
# What other APIs call our parameters.
_SYNONYMS = {"from": "since", "start": "since", "to": "until", "end": "until", "group_by": "by"}


def check_query(handler: BaseHandler, *known: str) -> None:
    """Refuse a query of which some part would be ignored, and so answer another question."""
    for name in handler.request.query_arguments:
        values = list(dict.fromkeys(handler.get_query_arguments(name)))
        # A browser that calls the REST API proves with `_xsrf` which page it is on.
        if name not in (*known, "_xsrf"):
            hint = suggest(_SYNONYMS.get(name.lower(), name.lower()), known)
            problem = (
                f'There is no parameter "{name}".{hint} The parameters are: {", ".join(known)}.'
            )
        elif len(values) > 1:
            fix = f"Write by={','.join(values)}." if name == "by" else "Give it once."
            problem = f'The parameter "{name}" is repeated. {fix}'
        else:
            continue
        raise HTTPError(400, "%s", problem)


@dataclass(frozen=True, slots=True)
class _Question:
    viewer: Viewer | None
    period: Period
    by: str
    prices: Prices

    def tally(self, connection: Connection) -> list[Tally]:
        if not (viewer := self.viewer):
            return report.tally(connection, self.period)
        related = (runs.c.user == viewer.name) | runs.c.team.in_(viewer.teams)
        return report.tally(connection, self.period, related)

    def summary(self, tallies: list[Tally], by: str) -> Summary:
        """A teammate's runs count only towards the team's total, and not in any part of that."""
        if self.viewer and by == "team":
            tallies = [one for one in tallies if one.team in self.viewer.teams]
        elif self.viewer:
            tallies = [one for one in tallies if one.user == self.viewer.name]
            # Or one's own use of each model would pass for the team's.
            by = report.parse_by(f"{by},user") if "team" in by else by
        return report.summary(tallies, by, self.period, self.prices)

    def answer(self, connection: Connection) -> Summary:
        return self.summary(self.tally(connection), self.by)

    def page(self, groupings: Iterable[str], connection: Connection) -> dict[str, Any]:
        tallies = self.tally(connection)
        only = [runs.c.user == self.viewer.name] if self.viewer else []
        return {
            "tables": {by: self.summary(tallies, by) for by in groupings},
            "overall": self.summary(tallies, "model"),
            "chart": chart(demand(connection, self.period, *only)),
        }


class Reporting(BaseHandler):  # type: ignore[misc]
    async def question(self, since: str, until: str) -> _Question:
        viewer = await limited_viewer(self)
        check_query(self, "by", "since", "until", "format")
        try:
            period = Period.parse(since, until, time.time())
            by = report.parse_by(self.get_argument("by", ""))
        except FormatError as error:
            raise HTTPError(400, "%s", str(error)) from None
        prices = Prices(HubContext.of(self).configured("gpu_prices"))
        return _Question(viewer, period, by, prices)

    async def read(self, period: Period, ask: Callable[[Connection], T]) -> tuple[T, str]:
        """The answer, and which runs it lacks."""
        history = HubContext.of(self).history
        if not history.address:
            raise HTTPError(404, "This hub keeps no history of GPU use.")
        try:
            return await history.read(period, ask)
        except HistoryError as error:
            raise HTTPError(503, "%s", str(error) if sees_all(self) else UNAVAILABLE) from None

    def choice(self, name: str, *choices: str) -> str:
        if (chosen := str(self.get_argument(name, "") or choices[0])) not in choices:
            raise HTTPError(400, "%s", f'{name} is "{chosen}". Use one of: {", ".join(choices)}.')
        return chosen

    async def send_report(self, *, as_file: bool) -> None:
        asked = await self.question(self.get_argument("since", ""), self.get_argument("until", ""))
        form = self.choice("format", "json", "csv")
        summary, lacks = await self.read(asked.period, asked.answer)
        # Each row's waits are worked out only now, and there may be thousands of rows.
        rows = summary.records(incomplete=bool(lacks), labelled=form == "csv")
        records = await in_thread(lambda: list(rows))
        if lacks:
            # A report that has lost all its runs has no row to say so in.
            self.set_header("GPU-Usage-Incomplete", lacks)
        self.set_header("Cache-Control", "no-store")
        if as_file:
            name = f"usage-by-{'-'.join(summary.by)}.{form}"
            self.set_header("Content-Disposition", f'attachment; filename="{name}"')
        if form == "csv":
            self.set_header("Content-Type", "text/csv; charset=utf-8")
            # Excel reads a file as UTF-8 only if it has this mark, which would trip a script.
            mark = codecs.BOM_UTF8 if as_file else b""
            self.finish(mark + await in_thread(as_csv, records, summary.columns))
        else:
            self.set_header("Content-Type", "application/json")
            self.finish(msgspec.json.encode(records))


class UsageHandler(Reporting, APIHandler):  # type: ignore[misc]
    async def get(self) -> None:
        await self.send_report(as_file=False)


class UsagePageHandler(Reporting):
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
        by = ""
        try:
            asked = await self.question(**edges)
            by = self.get_argument("by", "") and asked.by
            tables = partial(asked.page, [by] if by else GROUPINGS)
            found, lacks = await self.read(asked.period, tables)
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
            chosen=by,
            combinations=_COMBINATIONS,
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
