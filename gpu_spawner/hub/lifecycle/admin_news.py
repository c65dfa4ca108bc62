"""The news that an admin has changed a server's place, its estimate or its time."""

from gpu_spawner.formats.kind import seconds
from gpu_spawner.hub import wrappers
from gpu_spawner.hub.base import SpawnerBase
from gpu_spawner.hub.lifecycle.account_records import Account, News
from gpu_spawner.queue import Queue

# For how long a control is still news.
_FRESH = 30 * 60


async def add_to(account: Account, spawner: SpawnerBase, queue: Queue) -> None:
    ticket = wrappers.find(spawner, queue)
    if not (ticket and ticket.wrapper):
        return
    backend, workload, controls = ticket.backend, ticket.workload, ticket.wrapper.status.controls
    waits = workload.phase.in_line
    # Once it runs, what was done to its place in line is no longer of interest.
    since = max(account.now - _FRESH, 0 if waits else workload.admission.admitted_at)
    if controls and (at := seconds(controls.last_at)) > since:
        id_ = f"control:{workload.uid}:{at:.3f}"
        account.news.append(News(id_, "place" if waits else "time", controls.notice))
    place = (await backend.places(spawner.namespace)).of(workload) if waits else None
    if place and place.moved_at > since:
        account.news.append(
            News(f"moved:{workload.uid}:{place.moved_at:.3f}", "place", place.moved)
        )
