"""The public routes under `/hub/api/gpus`: the overview, an admin's controls and reservations."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from jupyterhub.apihandlers.base import APIHandler
from tornado.web import HTTPError

from gpu_spawner.formats.kind import FormatError
from gpu_spawner.formats.reservation import FieldError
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
from gpu_spawner.queue import QueueError, controls, reservations
from gpu_spawner.queue.controls import Control
from gpu_spawner.queue.custom_resources import Refused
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
            seen = without_details(own_work(seen, context, self.current_user), nodes)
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
        if not sees_all(self):
            raise HTTPError(403, "This needs the scope read:servers, for all users.")
        self.set_header("Cache-Control", "no-store")
        self.write(msgspec.json.encode(reservations.summaries(await HubContext.of(self).connect())))

    async def post(self) -> None:
        """The body is the resource's spec, with a `name`. `dryRun` only checks it."""
        require_control(self)
        spec = self.get_json_body()
        if not (isinstance(spec, dict) and isinstance(name := spec.pop("name", None), str)):
            raise HTTPError(400, 'Send an object with a "name" and the fields of a Reservation.')
        if not isinstance(dry_run := spec.pop("dryRun", False), bool):
            raise HTTPError(400, "dryRun: write true or false.")
        queue = await HubContext.of(self).connect()
        with _as_http_errors(refused=409):
            summary = await reservations.reserve(
                queue, namespace_of(self, queue), name.strip(), spec, dry_run=dry_run
            )
        if not dry_run:
            self.log.info("%s made reservation %s", self.current_user.name, summary.name)
            self.set_status(201)
        self.write(msgspec.json.encode(summary))


class ReservationHandler(APIHandler):  # type: ignore[misc]
    async def delete(self, name: str) -> None:
        require_control(self)
        with _as_http_errors(refused=404):
            await reservations.cancel(await HubContext.of(self).connect(), name)
        self.log.info("%s cancelled reservation %s", self.current_user.name, name)
        self.write({"message": f'Cancelled "{name}".'})


@contextmanager
def _as_http_errors(refused: int) -> Iterator[None]:
    try:
        yield
    except FieldError as error:
        raise HTTPError(400, 'Check "%s": %s', error.field, error.problem) from None
    except FormatError as error:
        raise HTTPError(400, "%s", error) from None
    except Refused as error:
        raise HTTPError(refused, "%s", error) from None
    except QueueError as error:
        raise HTTPError(503, "%s", error) from None
