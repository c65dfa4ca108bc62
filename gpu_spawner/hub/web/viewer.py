"""Who is asking, and so which work and which teams they may see."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tornado.web import HTTPError

from gpu_spawner.core.messages import jobs, users
from gpu_spawner.core.quota.tree import DEFAULT_TEAM
from gpu_spawner.hub.context import HubContext
from gpu_spawner.hub.options.teams import teams_of
from gpu_spawner.hub.server_record import ServerRecord
from gpu_spawner.hub.upstream.database import saved_servers
from gpu_spawner.queue import Queue
from gpu_spawner.queue.overview import Overview, Work

W = TypeVar("W", bound=Work)

_OWN_SERVERS = {"read:servers", "access:servers"}


@dataclass(frozen=True, slots=True)
class Viewer:
    """Somebody who may see only their own work, and the totals of their teams."""

    name: str
    teams: list[str]


def sees_all(handler: Any) -> bool:
    # With no filter such as "!user=", this scope is the right to see everybody's servers.
    return "read:servers" in handler.expanded_scopes


async def limited_viewer(handler: Any) -> Viewer | None:
    """None for a caller who may see everything."""
    if sees_all(handler):
        return None
    user = handler.current_user
    # The hub's `needs_scope` takes a filter such as "!user=" only on a route that names a user.
    if not (user and user.kind == "user" and handler.parsed_scopes.keys() & _OWN_SERVERS):
        raise HTTPError(
            403, "This needs the scope read:servers, or a user's token with access:servers."
        )
    return Viewer(user.name, await own_teams(user))


async def own_teams(user: Any) -> list[str]:
    spawner, queue = user.spawner, await user.spawner.context.connect()
    backend = await queue.selection.choose(spawner.namespace)
    return await teams_of(spawner, backend.teams(spawner.namespace)) or [DEFAULT_TEAM]


def namespace_of(handler: Any, queue: Queue) -> str:
    """The namespace in which the caller's servers run, or for a service, the hub's."""
    if handler.current_user.kind == "user":
        namespace = handler.current_user.spawner.namespace
    else:
        namespace = HubContext.of(handler).configured("namespace")
    return str(namespace or queue.cluster.client.namespace)


def is_ours(context: HubContext, work: Work) -> bool:
    submission = context.queue.find(work.name, work.namespace) if work.user else None
    return submission is not None and context.owns(submission)


def own_work(seen: Overview, context: HubContext, user: Any) -> Overview:
    """With only this user's work, and no reservations or budgets, which name other people."""

    def mine(works: list[W]) -> list[W]:
        # Another hub on this cluster may have a user of the same name.
        return [work for work in works if work.user == user.name and is_ours(context, work)]

    # A place that was given up during an outage is deleted only once that is over.
    saved = saved_servers(user).items()
    left = {name for name, one in saved if ServerRecord.from_state(one.state, one.active).left_line}
    line = [
        replace(work, notice=jobs.reworded(work.notice)) if work.job else work
        for work in mine(seen.line)
        if work.job or work.server not in left
    ]
    return replace(seen, holders=mine(seen.holders), line=line, reservations=[], budgets=[])


def without_details(own: Overview, own_quotas: set[str]) -> Overview:
    """Less the nodes, other teams' quota, and an admin's sentences, which may name others' work."""
    return replace(
        own,
        problem=own.problem and users.PARTLY_UNSEEN,
        nodes=[],
        quotas=[quota for quota in own.quotas if quota.node in own_quotas],
        line=[
            replace(work, message=users.in_line(work.position) if work.position else "")
            for work in own.line
        ],
    )


def may_control(handler: Any) -> bool:
    # With no filter: a control moves everybody's place, and not only that of the server it names.
    return "admin:servers" in handler.expanded_scopes


def require_control(handler: Any) -> None:
    if not may_control(handler):
        raise HTTPError(403, "Only an admin can do that. It needs the scope admin:servers.")
