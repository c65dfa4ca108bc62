"""The My runs page, and the route that lists runs."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import tzinfo
from functools import partial
from itertools import islice
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection
from tornado.httputil import url_concat
from tornado.iostream import StreamClosedError
from tornado.web import HTTPError, authenticated

from gpu_spawner.core.messages.phrases import IN_A_LINE, escaped
from gpu_spawner.core.model.workload import END_OF_TIME
from gpu_spawner.formats.kind import FormatError
from gpu_spawner.formats.times import parse_zone
from gpu_spawner.history import answers, report
from gpu_spawner.history.database import HistoryError
from gpu_spawner.history.report import Period
from gpu_spawner.history.schema import Run, RunKind, runs
from gpu_spawner.hub.clock import iso_minute
from gpu_spawner.hub.context import HubContext
from gpu_spawner.hub.server_record import ServerRecord
from gpu_spawner.hub.upstream.database import saved_servers
from gpu_spawner.hub.web.server_routes import ServerHandler
from gpu_spawner.hub.web.usage_page import UNAVAILABLE, Reporting, check_query
from gpu_spawner.hub.web.viewer import limited_viewer, sees_all
from gpu_spawner.threads import in_thread

ON_A_PAGE = 50
_AT_ONCE = 500
_KINDS = {"": "All", RunKind.NOTEBOOK.value: "Servers", RunKind.JOB.value: "Jobs"}
_ONLY_OWN = "You may see only your own runs. Those of others need the scope read:servers."


class RunsPageHandler(Reporting):
    @authenticated
    async def get(self) -> None:
        own, now = self.current_user.name, time.time()
        user, kind = self.get_argument("user", "") or own, self.get_argument("kind", "")
        try:
            found = await self._page(user, now)
        except HTTPError as error:
            self.set_status(error.status_code)
            found = {"problem": str(error.log_message) % error.args}
        shown = {"user": user * (user != own), "kind": kind}
        self.set_header("Cache-Control", "no-store")
        page = await self.render_template(
            "gpu-spawner/runs.html",
            **found,
            other_user=shown["user"] if sees_all(self) else "",
            sees_all=sees_all(self),
            kind=kind,
            kinds=_KINDS,
            link=lambda **change: url_concat(
                self.request.path, {key: value for key, value in (shown | change).items() if value}
            ),
            now=now,
            iso_minute=iso_minute,
            clock=answers.clock,
        )
        self.finish(page)

    async def _page(self, user: str, now: float) -> dict[str, Any]:
        check_query(self, "user", "kind", "page")
        if user != self.current_user.name and not sees_all(self):
            raise HTTPError(403, _ONLY_OWN)
        kind = self.get_argument("kind", "") and self.choice("kind", *RunKind)
        number = self.get_argument("page", "") or "1"
        if not (number.isdecimal() and len(number) < 7 and int(number)):
            raise HTTPError(400, "%s", f'page is "{number}". Give a number, 1 or more.')

        def latest(connection: Connection) -> list[answers.Answer]:
            only, skip = [runs.c.kind == kind] * bool(kind), (int(number) - 1) * ON_A_PAGE
            found = answers.latest(connection, user, *only, count=ON_A_PAGE + 1, skip=skip)
            return [answers.answer(run, now, for_admin=for_admin) for run in found]

        history, for_admin = HubContext.of(self).history, sees_all(self)
        if not history.address:
            return self._without_history(user, "This hub keeps no history of past runs.")
        try:
            found, lacks = await history.read(Period(0, END_OF_TIME, now), latest, brief=True)
        except HistoryError as error:
            return self._without_history(user, str(error) if for_admin else UNAVAILABLE)
        return {
            "answers": found[:ON_A_PAGE],
            "lacks": lacks,
            "number": int(number),
            "has_more": len(found) > ON_A_PAGE,
        }

    def _without_history(self, name: str, why: str) -> dict[str, Any]:
        """The hub still knows why each server was last stopped."""
        saved = saved_servers(self.find_user(name))
        endings = {
            server: ServerRecord.from_state(one.state, one.active).last_ending
            for server, one in saved.items()
        }
        return {"problem": why, "last_endings": endings}


class RunsHandler(Reporting, ServerHandler):
    """The rows of `usage --runs`, or with `format=text` the sentences of `explain`."""

    async def get(self) -> None:
        viewer = await limited_viewer(self)
        check_query(self, "user", "since", "until", "format", "time_zone")
        user = self.get_argument("user", "") or (viewer.name if viewer else "")
        if viewer and user != viewer.name:
            raise HTTPError(403, _ONLY_OWN)
        period, only = self._period(), [runs.c.user == user] * bool(user)
        if self.choice("format", "json", "text") == "text":
            lines = partial(_lines, period, only, self._zone(), not viewer)
            await self._send("text/plain; charset=utf-8", period, lines)
        elif self.get_argument("time_zone", ""):
            raise HTTPError(400, "time_zone is for format=text. The times in JSON are in UTC.")
        else:
            await self._send("application/json", period, partial(_json, period, only, not viewer))

    def _period(self) -> Period:
        since, until = self.get_argument("since", ""), self.get_argument("until", "")
        try:
            return Period.parse(since, until, time.time())
        except FormatError as error:
            raise HTTPError(400, "%s", str(error)) from None

    def _zone(self) -> tzinfo:
        try:
            return parse_zone(self.get_argument("time_zone", ""))
        except ValueError as error:
            raise HTTPError(400, "%s", f"time_zone: {error}") from None

    async def _send(
        self, content_type: str, period: Period, ask: Callable[[Connection], Iterator[bytes]]
    ) -> None:
        """Send a body of any length. Each part is made in a thread, once the last has gone."""
        pieces, lacks = await self.read(period, ask)
        self.set_header("Content-Type", content_type)
        if lacks:
            self.set_header("GPU-Usage-Incomplete", lacks)
        with suppress(StreamClosedError):
            while part := await in_thread(b"".join, islice(pieces, _AT_ONCE)):
                self.write(part)
                await self.flush()


_Filters = list[ColumnElement[bool]]


def _json(
    period: Period, only: _Filters, for_admin: bool, connection: Connection
) -> Iterator[bytes]:
    rows = report.list_runs(connection, period, *only)

    def pieces() -> Iterator[bytes]:
        yield b"["
        for count, row in enumerate(rows):
            # Another team's name, or a reservation's, may be a person's.
            if not (for_admin or row["made_way_for_name"] == row["team"]):
                row["made_way_for_name"] = ""
            yield b",\n" * bool(count) + msgspec.json.encode(row)
        yield b"]\n"

    return pieces()


def _lines(
    period: Period, only: _Filters, zone: tzinfo, for_admin: bool, connection: Connection
) -> Iterator[bytes]:
    def line(run: Run) -> bytes:
        whose = "" if only else f"{escaped(run.user or '-', IN_A_LINE)}: "
        return (
            f"{whose}{answers.answer(run, period.now, for_admin=for_admin).line(zone)}\n".encode()
        )

    return map(line, answers.in_period(connection, period, *only))
