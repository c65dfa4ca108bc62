"""What autoscalers have said about our pending pods, and the statuses that follow from it."""

from gpu_spawner.core.messages import admins, users
from gpu_spawner.core.model.verdict import AtCeiling, Outcome, Verdict
from gpu_spawner.dispatch import statuses
from gpu_spawner.formats.appwrapper.status import Status
from gpu_spawner.formats.pools.scale_up_event import ANSWERS, last_words
from gpu_spawner.kube.cluster import Cluster

_AT_CEILING = Verdict(Outcome.WAITS_FOR_CAPACITY, AtCeiling())


def offered_machines(cluster: Cluster) -> dict[str, bool] | None:
    """By pod uid, or None if Events cannot be read. The first call starts watching them."""
    caches = [cluster.watch(kind) for kind in ANSWERS]
    if any(cache.trouble for cache in caches):
        return None
    return last_words(answer for cache in caches for answer in cache.records.values())


def at_ceiling(status: Status, ceiling: str) -> Status:
    """It stays at the scheduler, to be first for the next GPU or machine."""
    return status.but(
        ceiling=ceiling, message=admins.FIRST_AT_CEILING, notice=users.FIRST_AT_CEILING
    )


def unoffered(status: Status, ceiling: str) -> Status:
    """No node could hold it, and no machine has been offered for it or its like."""
    return at_ceiling(status, ceiling).but(notice=users.NO_MACHINE_OFFERED)


def recalled(status: Status, ceiling: str, now: float) -> Status:
    message = admins.explain(_AT_CEILING)
    return (
        statuses.back_in_line(status)
        .noting("Backoff", now, "AppWrapperNotRunnable.", message)
        .but(
            reason=_AT_CEILING.outcome.value,
            message=message,
            notice=users.explain(_AT_CEILING),
            ceiling=ceiling,
        )
    )
