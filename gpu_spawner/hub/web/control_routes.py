"""`POST /hub/api/gpus/{promote,hold,resume,extend}/{namespace}/{name}`: an admin's controls."""

from typing import Any

from jupyterhub.apihandlers.base import APIHandler
from tornado.web import HTTPError

from gpu_spawner.formats.duration import parse_change
from gpu_spawner.hub.connection import shared_queue
from gpu_spawner.kube.client import ApiError
from gpu_spawner.queue import QueueError, controls
from gpu_spawner.queue.controls import Control

ROUTE = rf"/api/gpus/(?P<control>{'|'.join(Control)})/(?P<namespace>[^/]+)/(?P<name>[^/]+)"


def may_control(handler: Any) -> bool:
    # With no filter: a control moves everybody's place, and not only that of the server it names.
    return "admin:servers" in handler.expanded_scopes


def require_control(handler: Any) -> None:
    if not may_control(handler):
        raise HTTPError(403, "Only an admin can do that. It needs the scope admin:servers.")


class ControlHandler(APIHandler):  # type: ignore[misc]
    """`extend` takes the body {"by": "2h"}. Every answer has a `message`."""

    async def post(self, control: str, namespace: str, name: str) -> None:
        require_control(self)
        by = self._by() if control == Control.EXTEND else 0
        queue, caller = await shared_queue(), self.current_user
        if queue.trouble:
            raise HTTPError(503, "The queue cannot be read: %s", queue.trouble)
        if not (ticket := queue.find(name, namespace)):
            raise HTTPError(404, "No request is called %s/%s.", namespace, name)
        who = f"JupyterHub {caller.kind} {caller.name}"
        try:
            done = await controls.apply(ticket, Control(control), who, by)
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
