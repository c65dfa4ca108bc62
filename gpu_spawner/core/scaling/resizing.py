"""The next change to the size of a pool that we resize."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from gpu_spawner.core.model.cluster import Additions, Node, Pool

# Our requests for nodes are timed by our clock, and Machines by the API server's. Allow for this
# much difference when matching the two.
_CLOCK_SKEW = 60


@dataclass(frozen=True, slots=True)
class Resize:
    additions: Additions  # with the new size
    remove: tuple[str, ...] = ()  # the nodes, or nodeless machines, that are to go


def current_additions(pool: Pool) -> Additions:
    """Return what is still ours of the pool's size. Arrivals meet the oldest requests first."""
    additions = replace(pool.additions, uncounted=pool.uncounted)
    if additions.replicas != pool.size:
        return replace(additions, replicas=pool.size, added=0, asked=())
    unmet = max(0, pool.missing - (len(pool.down) - len(_starting(pool))))
    return replace(additions, asked=additions.asked[max(0, len(additions.asked) - unmet) :])


def grow(pool: Pool, count: int, now: float, trial: bool = False) -> Resize:
    was = current_additions(pool)
    return Resize(
        replace(
            was,
            replicas=pool.size + count,
            added=was.added + count,
            asked=(*was.asked, *[now] * count),
            uncounted=(*was.uncounted, *_look_alikes(pool)),
            tried=now if trial else was.tried,
        )
    )


def withdraw(pool: Pool, busy: Collection[str], now: float, patience: float) -> Resize | None:
    """Take back the requests that no node has met in time, and leave the pool alone for a while."""
    was = current_additions(pool)
    late = sum(asked + patience <= now for asked in was.asked)
    if not late:
        return None
    overdue = _starting(pool)[:late]
    count = min(was.added, late - sum(name in busy for name in overdue))
    remove = tuple(name for name in overdue if name not in busy)[:count]
    # A node that never came has shown nothing, so its work may try again.
    tried = 0 if was.tried in was.asked[:late] else was.tried
    paused = replace(was, asked=was.asked[late:], paused_until=now + patience, tried=tried)
    return _shrunk(paused, count, remove)


def give_back(pool: Pool, idle: Collection[str]) -> Resize | None:
    """Return the change that removes the idle nodes that we added, if there is one."""
    remove = tuple(node.name for node in added_nodes(pool) if node.name in idle)
    # With no Machine to mark, the pool's controller picks the node, so every one must be idle.
    unmarked = set(remove) - {machine.node for machine in pool.machines}
    if not remove or (unmarked and any(node.name not in idle for node in pool.nodes)):
        return None
    return _shrunk(current_additions(pool), len(remove), remove)


def _starting(pool: Pool) -> list[str]:
    """Return the machines that our requests are starting, oldest first. Older ones are not ours."""
    down, asked = pool.down, pool.additions.asked
    young = (name for name in down if asked and down[name] >= asked[0] - _CLOCK_SKEW)
    return sorted(young, key=lambda name: (down[name], name))


def _look_alikes(pool: Pool) -> list[str]:
    """Return the surplus nodes that only a label ties to the pool. They would pass for new."""
    certain = {machine.node for machine in pool.machines}
    doubtful = [node for node in pool.nodes if not (node.machine or node.name in certain)]
    oldest_first = sorted(doubtful, key=lambda node: node.created)
    return [node.name for node in oldest_first[: max(0, len(pool.nodes) - pool.size)]]


def added_nodes(pool: Pool) -> list[Node]:
    """Return the newest nodes, as many as we have added and have come."""
    was, starting = current_additions(pool), _starting(pool)
    come = (node for node in pool.nodes if node.name not in starting)
    newest_first = sorted(come, key=lambda node: node.created, reverse=True)
    return newest_first[: max(0, was.added - len(was.asked))]


def _shrunk(was: Additions, count: int, remove: tuple[str, ...]) -> Resize:
    replicas, added = was.replicas - count, was.added - count
    uncounted = (*was.uncounted, *remove)
    return Resize(replace(was, replicas=replicas, added=added, uncounted=uncounted), remove)
