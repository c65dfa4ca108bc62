"""Users whom a hub has deleted: their waiting work ends, and fair share forgets their names."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from hashlib import sha256

from gpu_spawner.core.model.settings import Settings, covers
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.quota.owner import OwnerKey, RecentUse, Use, is_from_a_hub


@dataclass(frozen=True, slots=True)
class Deletion:
    at: float
    namespaces: str  # the pattern of those in which the hub runs its servers


def digest_of(user: str) -> str:
    return sha256(user.encode()).hexdigest()[:32]


def is_hubs_user(namespace: str, hubs: str, settings: Settings) -> bool:
    """Return whether a name there means the hub's user. Elsewhere it may be a stranger's."""
    of_any_hub = any(covers(one, namespace) for one in settings.hub_namespaces if one != "*")
    return covers(hubs, namespace) or (settings.trusts_users_in(namespace) and not of_any_hub)


@dataclass(frozen=True, slots=True)
class DeletedUsers:
    by_digest: Mapping[str, Deletion] = field(default_factory=dict)

    def submitted(self, workload: Workload, settings: Settings) -> bool:
        """Return whether this is batch work whose user has since been deleted.

        A model is its team's, and each hub clears up its own servers and jobs.
        """
        found = self._deletion(workload.submitter.user, workload.namespace, settings)
        is_theirs = found and workload.queueing.created <= found.at
        return bool(is_theirs and not (workload.exists or is_from_a_hub(workload, settings)))

    def owns(self, owner: OwnerKey, settings: Settings) -> bool:
        user = owner.user.removeprefix(f"{owner.namespace}/")
        return bool(self._deletion(user, owner.namespace, settings))

    def taken_out_of(self, use: RecentUse, settings: Settings) -> RecentUse:
        """Return the record with their sums left to their teams, once their last work has ended."""
        if not self.by_digest:
            return use
        gone = [o for o, one in use.by_owner.items() if not one.gpus and self.owns(o, settings)]
        by_owner = dict(use.by_owner)
        for owner in gone:
            nobody = owner._replace(user="")
            total = by_owner.get(nobody, Use())
            seconds = total.gpu_seconds + by_owner.pop(owner).gpu_seconds
            by_owner[nobody] = total._replace(gpu_seconds=seconds)
        return replace(use, by_owner=by_owner) if gone else use

    def _deletion(self, user: str, namespace: str, settings: Settings) -> Deletion | None:
        found = self.by_digest.get(digest_of(user)) if user and self.by_digest else None
        return found if found and is_hubs_user(namespace, found.namespaces, settings) else None
