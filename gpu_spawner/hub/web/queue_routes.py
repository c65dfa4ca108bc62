"""The public routes under `/hub/api/gpus`: the overview, controls, reservations and budgets."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import msgspec
from jupyterhub.apihandlers.base import APIHandler
from tornado.web import HTTPError

from gpu_spawner.formats.kind import FieldError, FormatError, Json, convert
from gpu_spawner.formats.times import parse_change
from gpu_spawner.hub.context import HubContext
from gpu_spawner.hub.web.viewer import (
    limited_viewer,
    namespace_of,
    own_work,
    require_control,
    sees_all,
    without_details,
)
from gpu_spawner.kube.client import ApiError
from gpu_spawner.queue import QueueError, budgets, controls, reservations
from gpu_spawner.queue.controls import Control
from gpu_spawner.queue.custom_resources import NotFound, Refused
from gpu_spawner.queue.overview import overview


class OverviewHandler(APIHandler):  # type: ignore[misc]
    """What the caller may see of `gpu-spawner status -o json`."""

    async def get(self) -> None:
        context, viewer = HubContext.of(self), await limited_viewer(self)
        queue = await context.connect()
        namespace = namespace_of(self, queue)
        seen = await overview(queue, namespace)
        if viewer:
            nodes = queue.selection.last(namespace).quota_nodes(namespace, viewer.teams)
            own = budgets.binding(seen.budgets, viewer.teams, viewer.name)
            seen = without_details(own_work(seen, context, self.current_user), nodes)
            seen = replace(seen, budgets=own)
        self.set_header("Cache-Control", "no-store")
        self.write(msgspec.json.encode(seen))


class ControlHandler(APIHandler):  # type: ignore[misc]
    """`extend` takes the body {"by": "2h"}. Every answer has a `message`."""

    async def post(self, control: str, namespace: str, name: str) -> None:
        require_control(self)
        by = self._by() if control == Control.EXTEND else 0
        queue, caller = await HubContext.of(self).connect(), self.current_user
        if queue.trouble:
            raise HTTPError(503, "The queue cannot be read: %s", queue.trouble)
        if not (submission := queue.find(name, namespace)):
            raise HTTPError(404, "No request is called %s/%s.", namespace, name)
        who = f"JupyterHub {caller.kind} {caller.name}"
        try:
            done = await controls.apply(submission, Control(control), who, by)
        except QueueError as error:
            raise HTTPError(409, "%s", error) from None
        except ApiError as error:
            status = 503 if error.transient else 502
            raise HTTPError(status, "The hub could not do that. %s", error.advice) from None
        self.log.info("%s: %s", who, done)
        self.write({"message": done})

    def _by(self) -> int:
        body = self.get_json_body()
        if not (isinstance(body, dict) and "by" in body):
            raise HTTPError(400, 'Say by how much, as in {"by": "2h"} or {"by": "-30m"}.')
        try:
            return parse_change(body["by"])
        except ValueError as error:
            raise HTTPError(400, "by: %s", error) from None


class ReservationsHandler(APIHandler):  # type: ignore[misc]
    async def get(self) -> None:
        _require_sight(self)
        self.set_header("Cache-Control", "no-store")
        self.write(msgspec.json.encode(reservations.summaries(await HubContext.of(self).connect())))

    async def post(self) -> None:
        """The body is the resource's spec, with a `name`. `dryRun` only checks it."""
        spec, dry_run = _request(self)
        name = _name_in(spec, "Reservation")
        queue = await HubContext.of(self).connect()
        with _as_http_errors():
            summary = await reservations.reserve(
                queue, namespace_of(self, queue), name, spec, dry_run=dry_run
            )
        if not dry_run:
            self.log.info("%s made reservation %s", self.current_user.name, summary.name)
            self.set_status(201)
        self.write(msgspec.json.encode(summary))


class ReservationHandler(APIHandler):  # type: ignore[misc]
    async def delete(self, name: str) -> None:
        require_control(self)
        with _as_http_errors():
            await reservations.cancel(await HubContext.of(self).connect(), name)
        self.log.info("%s cancelled reservation %s", self.current_user.name, name)
        self.write({"message": f'Cancelled "{name}".'})


class BudgetsHandler(APIHandler):  # type: ignore[misc]
    async def get(self) -> None:
        _require_sight(self)
        queue = await HubContext.of(self).connect()
        with _as_http_errors():
            found = await budgets.current(queue, namespace_of(self, queue))
        self.set_header("Cache-Control", "no-store")
        self.write(msgspec.json.encode(found))

    async def post(self) -> None:
        """The body is the resource's spec, with a `name`. `dryRun` only checks it."""
        spec, dry_run = _request(self)
        name, queue = _name_in(spec, "Budget"), await HubContext.of(self).connect()
        with _as_http_errors():
            made = await budgets.save(
                queue, namespace_of(self, queue), name, spec, exists=False, dry_run=dry_run
            )
        self.set_status(200 if dry_run else 201)
        _answer(self, "made", made, dry_run)


class BudgetHandler(APIHandler):  # type: ignore[misc]
    async def patch(self, name: str) -> None:
        """The body has the fields to change."""
        fields, dry_run = _request(self)
        queue = await HubContext.of(self).connect()
        with _as_http_errors():
            changed = await budgets.save(
                queue, namespace_of(self, queue), name, fields, exists=True, dry_run=dry_run
            )
        _answer(self, "changed", changed, dry_run)

    async def delete(self, name: str) -> None:
        require_control(self)
        with _as_http_errors():
            await budgets.cancel(await HubContext.of(self).connect(), name)
        self.log.info("%s cancelled budget %s", self.current_user.name, name)
        self.write({"message": f'Cancelled "{name}".'})


class _TopUp(msgspec.Struct, forbid_unknown_fields=True):
    hours: float
    user: str = ""


class TopUpHandler(APIHandler):  # type: ignore[misc]
    async def post(self, name: str) -> None:
        body, dry_run = _request(self)
        queue = await HubContext.of(self).connect()
        with _as_http_errors():
            asked = convert(body, _TopUp, "the body")
            user = self.authenticator.normalize_username(asked.user.strip()) if asked.user else ""
            done = await budgets.top_up(
                queue, namespace_of(self, queue), name, asked.hours, user, dry_run=dry_run
            )
        _answer(self, "topped up", done, dry_run)


def _answer(handler: APIHandler, verb: str, budget: budgets.BudgetSummary, dry_run: bool) -> None:
    if not dry_run:
        who = handler.current_user.name
        handler.log.info("%s %s budget %s. %s", who, verb, budget.name, budget.message)
    handler.write(msgspec.json.encode(budget))


def _require_sight(handler: APIHandler) -> None:
    if not sees_all(handler):
        raise HTTPError(403, "This needs the scope read:servers, for all users.")


def _request(handler: APIHandler) -> tuple[Json, bool]:
    """Return the fields that an admin has sent, and whether they are only to be checked."""
    require_control(handler)
    if not isinstance(fields := handler.get_json_body(), dict):
        raise HTTPError(400, "Send the fields as a JSON object.")
    if not isinstance(dry_run := fields.pop("dryRun", False), bool):
        raise HTTPError(400, "dryRun: write true or false.")
    return fields, dry_run


def _name_in(fields: Json, kind: str) -> str:
    if not isinstance(name := fields.pop("name", None), str):
        raise HTTPError(400, 'Send an object with a "name" and the fields of a %s.', kind)
    return name.strip()


@contextmanager
def _as_http_errors() -> Iterator[None]:
    try:
        yield
    except FieldError as error:
        raise HTTPError(400, 'Check "%s": %s', error.field, error.problem) from None
    except FormatError as error:
        raise HTTPError(400, "%s", error) from None
    except NotFound as error:
        raise HTTPError(404, "%s", error) from None
    except Refused as error:
        raise HTTPError(409, "%s", error) from None
    except QueueError as error:
        raise HTTPError(503, "%s", error) from None
