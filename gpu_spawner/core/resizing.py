"""The next change to the size of a pool that we resize."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from gpu_spawner.core.cluster import Node
from gpu_spawner.core.pool import Additions, Pool


@dataclass(frozen=True, slots=True)
class Resize:
    additions: Additions  # with the new size
    remove: tuple[str, ...] = ()  # the nodes, or nodeless machines, that are to go


def standing_additions(pool: Pool) -> Additions:
    """What is still ours. The oldest requests are the ones that arrivals have met."""
    additions = pool.additions
    if additions.replicas != pool.size:
        return replace(additions, replicas=pool.size, added=0, asked=())
    return replace(additions, asked=additions.asked[max(0, len(additions.asked) - pool.missing) :])


def grow(pool: Pool, count: int, now: float) -> Resize:
    was = standing_additions(pool)
    asked = (*was.asked, *[now] * count)
    return Resize(replace(was, replicas=pool.size + count, added=was.added + count, asked=asked))


def withdraw(pool: Pool, busy: Collection[str], now: float, patience: float) -> Resize | None:
    """Take back the requests that no node has met in time, and leave the pool alone for a while."""
    was = standing_additions(pool)
    late = sum(asked + patience <= now for asked in was.asked)
    if not late:
        return None
    up = {node.name for node in pool.nodes if pool.is_up(node)}
    since = {node.name: node.created for node in pool.nodes}
    since |= {machine.node or machine.name: machine.created for machine in pool.machines}
    # An older machine that is down is not one of those that we asked for.
    down = sorted(
        (n for n in since.keys() - up if since[n] >= was.asked[0] - 60), key=since.__getitem__
    )
    count = min(was.added, late - sum(name in busy for name in down[:late]))
    remove = tuple(name for name in down[:late] if name not in busy)[:count]
    return _shrunk(
        pool, replace(was, asked=was.asked[late:], paused_until=now + patience), count, remove
    )


def added_nodes(pool: Pool) -> list[Node]:
    """The newest, as many as we have added."""
    was = standing_additions(pool)
    newest_first = sorted(filter(pool.is_up, pool.nodes), key=lambda n: n.created, reverse=True)
    return newest_first[: max(0, was.added - len(was.asked))]


def give_back(pool: Pool, idle: Collection[str]) -> Resize | None:
    remove = tuple(node.name for node in added_nodes(pool) if node.name in idle)
    # With no Machine to mark, the pool's controller picks the node, so every one must be idle.
    unmarked = set(remove) - {machine.node for machine in pool.machines}
    if not remove or (unmarked and any(node.name not in idle for node in pool.nodes)):
        return None
    return _shrunk(pool, standing_additions(pool), len(remove), remove)


def _shrunk(pool: Pool, was: Additions, count: int, remove: tuple[str, ...]) -> Resize:
    # A released node is long gone by the time that as many again have followed it.
    released = (*was.released[-max(pool.maximum, 1) :], *remove)
    additions = replace(was, replicas=pool.size - count, added=was.added - count, released=released)
    return Resize(additions, remove)
