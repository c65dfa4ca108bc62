"""The GPU page: what is free and one's own place, and for admins, everything."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import TypeVar
from urllib.parse import quote

from jupyterhub.handlers.base import BaseHandler
from tornado.web import authenticated

from gpu_spawner.core.messages import admins, budgeting, phrases, users
from gpu_spawner.core.model.reservation import DEFAULT_GRACE, WEEK
from gpu_spawner.core.quota.tree import DEFAULT_TEAM
from gpu_spawner.formats.appwrapper.status import HELD, SUBMITTER_AWAY
from gpu_spawner.hub.clock import iso_minute, time_of_day
from gpu_spawner.hub.context import HubContext
from gpu_spawner.hub.monitoring.gpu_use import GpuUse
from gpu_spawner.hub.upstream.database import saved_servers
from gpu_spawner.hub.upstream.handlers import Polled
from gpu_spawner.hub.web import timeline, viewer
from gpu_spawner.hub.web.viewer import may_control
from gpu_spawner.queue import Queue, budgets, controls
from gpu_spawner.queue.backends.base import Capability
from gpu_spawner.queue.overview import Holder, Overview, Work, overview
from gpu_spawner.telemetry.use import Use, combine_pods

T = TypeVar("T")

_ROWS_AT_A_TIME = 50


class GpuPageHandler(Polled, BaseHandler):  # type: ignore[misc]
    @authenticated
    async def get(self) -> None:
        user, context = self.current_user, HubContext.of(self)
        queue, use_of = await context.connect(), partial(_use_of, context.use)
        answering = await queue.cluster.client.liveness.answering()
        namespace = user.spawner.namespace
        seen = await overview(queue, namespace)
        own, sees_all = viewer.own_work(seen, context, user), viewer.sees_all(self)
        holders = [
            (work, use_of(work)) async for work in _in_batches(seen.holders if sees_all else ())
        ]
        backend = await queue.selection.choose(namespace)
        rows = await timeline.shared_rows(queue, namespace, seen)
        needs_teams = not sees_all and (seen.budgets or any(row.reserved for row in rows))
        my_teams = await viewer.own_teams(user) if needs_teams else []
        shown = seen.budgets if sees_all else budgets.binding(seen.budgets, my_teams, user.name)
        page = await self.render_template(
            "gpu-spawner/gpus.html",
            models=seen.models,
            titles=partial(_titles, seen),
            timeline=rows,
            tracks=timeline.tracks,
            my_teams=my_teams,
            now=time.time(),
            week=WEEK,
            never=math.inf,
            answering=answering,
            troubled=bool(seen.problem),
            my_servers=[(work, use_of(work)) for work in own.holders if not work.job],
            gpus_of_my_jobs=sum(work.gpus for work in own.holders if work.job),
            holders=holders,
            measured=context.use.has_a_source,
            not_measured_because=context.use.problem,
            held=held_and_busy(holders),
            my_places=[work for work in own.line if not work.job],
            my_jobs_wait=any(work.job for work in own.line),
            line_age=seen.line_as_of and admins.line_is_old(time.time() - seen.line_as_of),
            in_batches=_in_batches,
            everything=seen if sees_all else None,
            may_stop="delete:servers" in self.expanded_scopes,
            may_control=may_control(self),
            controls_for=partial(self._controls_for, queue),
            on_hold=HELD,
            reservations=seen.reservations if backend.can(Capability.RESERVATIONS) else None,
            budgets=shown if backend.can(Capability.BUDGETS) else None,
            budgeting=budgeting,
            teams=sorted(backend.teams(namespace)) or [DEFAULT_TEAM],
            default_grace=DEFAULT_GRACE,
            is_ours=partial(viewer.is_ours, context),
            idle_for=self._idle_for,
            away=SUBMITTER_AWAY,
            words=users,
            phrases=phrases,
            ago=_ago,
            time_of_day=time_of_day,
            iso_minute=iso_minute,
            segment=partial(quote, safe=""),
        )
        self.finish(page)

    def _controls_for(self, queue: Queue, work: Work) -> list[controls.Control]:
        submission = queue.find(work.name, work.namespace) if may_control(self) else None
        return controls.offered(submission) if submission else []

    def _idle_for(self, work: Work) -> str:
        server = saved_servers(self.find_user(work.user)).get(work.server)
        return _ago(server.last_activity) if server else ""


def _titles(seen: Overview, models: Collection[str], between: str = ", ") -> str:
    return between.join(one.title for one in seen.models if one.model in models)


def _ago(moment: float | None) -> str:
    return phrases.rough_duration(time.time() - moment) if moment else ""


async def _in_batches(rows: Iterable[T]) -> AsyncIterator[T]:
    """An admin's tables may have thousands of rows. This lets the hub serve others in between."""
    for count, row in enumerate(rows, 1):
        yield row
        if not count % _ROWS_AT_A_TIME:
            await asyncio.sleep(0)


@dataclass(frozen=True, slots=True)
class HeldAndBusy:
    """In GPUs."""

    held: int
    busy: int
    idle: int
    mean: float | None  # the use of those that are measured, from 0 to 1

    @property
    def unknown(self) -> int:
        return self.held - self.busy - self.idle


def _use_of(use: GpuUse, holder: Holder) -> Use | None:
    """None unless every one of its pods is measured."""
    uses = [use.of(f"{holder.namespace}/{pod}") for pod in holder.pods]
    return combine_pods(list(filter(None, uses))) if uses and all(uses) else None


def held_and_busy(holders: Collection[tuple[Holder, Use | None]]) -> HeldAndBusy:
    measured = [(holder.gpus, use) for holder, use in holders if use and holder.gpus]
    counts = [gpus for gpus, _ in measured]
    busy = sum(round(gpus * use.at_work) for gpus, use in measured)
    return HeldAndBusy(
        held=sum(holder.gpus for holder, _ in holders),
        busy=busy,
        idle=sum(counts) - busy,
        mean=fmean([use.busy for _, use in measured], counts) if measured else None,
    )
