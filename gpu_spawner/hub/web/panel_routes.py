"""The private routes for jobs in JupyterLab: the form that submits one, and the panel's list."""

from typing import Annotated

import msgspec
from tornado.web import HTTPError

from gpu_spawner.formats.kind import Json
from gpu_spawner.hub.errors import Refusal
from gpu_spawner.hub.jobs.form import form_for
from gpu_spawner.hub.jobs.panel import panel_of
from gpu_spawner.hub.upstream.handlers import Polled
from gpu_spawner.hub.web.job_routes import JobsBase
from gpu_spawner.hub.web.server_routes import ServerHandler


class _Query(msgspec.Struct, frozen=True):
    options: Json = {}
    spare: bool = False
    limit: Annotated[int, msgspec.Meta(ge=1)] = 20
    kept: frozenset[int] = frozenset()


def _query_of(handler: ServerHandler) -> _Query:
    """Return the argument `query`, which is JSON."""
    try:
        return msgspec.json.decode(handler.get_argument("query", "{}"), type=_Query)
    except msgspec.DecodeError as error:
        raise Refusal(f'The argument "query" cannot be read: {error}.') from None


class FormHandler(Polled, ServerHandler):
    async def get(self, user_name: str, server_name: str = "") -> None:
        if not (self.current_user and self.may_act(user_name, server_name)):
            raise HTTPError(403, "Only the owner of this server, or an admin, can do that.")
        query, server = _query_of(self), await self.spawner(user_name, server_name)
        self.answer(await form_for(server, query.options, query.spare))


class PanelHandler(JobsBase):
    async def get(self, user_name: str, server_name: str = "") -> None:
        query, jobs = _query_of(self), await self.jobs_of(user_name, "read:servers")
        self.answer(await panel_of(self.controller, jobs, query.limit, query.kept))
