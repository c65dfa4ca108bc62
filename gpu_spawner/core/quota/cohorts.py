"""Kueue's quota, for a preview: ClusterQueues and the cohorts that they lend within."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gpu_spawner.core.model.constraints import Taint, Toleration
from gpu_spawner.core.quota.tree import MAX_DEPTH

Slot = tuple[str, str]  # a flavor and a resource


@dataclass(frozen=True, slots=True)
class Flavor:
    name: str
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    tolerations: tuple[Toleration, ...] = ()


@dataclass(frozen=True, slots=True)
class Share:
    nominal: int = 0
    borrowing_limit: int | None = None
    lending_limit: int | None = None


@dataclass(frozen=True, slots=True)
class Member:
    """A ClusterQueue or a Cohort."""

    name: str
    parent: str = ""
    shares: Mapping[Slot, Share] = field(default_factory=dict)
    groups: tuple[tuple[frozenset[str], tuple[str, ...]], ...] = ()  # resources, and their flavors
    used: Mapping[Slot, int] = field(default_factory=dict)
    stopped: str = ""  # why it admits nothing


class Cohorts:
    def __init__(self, queues: Iterable[Member], cohorts: Iterable[Member]) -> None:
        queues, self._cohorts = list(queues), {cohort.name: cohort for cohort in cohorts}
        self._children: dict[str, list[tuple[Member, bool]]] = {}
        for member, is_cohort in [
            *((q, False) for q in queues),
            *((c, True) for c in self._cohorts.values()),
        ]:
            self._children.setdefault(member.parent, []).append((member, is_cohort))

    def available(self, queue: Member, slot: Slot, if_empty: bool = False) -> int:
        """Return what the queue could take now, or with `if_empty`, if all other work left."""
        chain = [(queue, False)]
        while chain[-1][0].parent and len(chain) <= MAX_DEPTH:
            name = chain[-1][0].parent
            chain.append((self._cohorts.get(name) or Member(name), True))
        above: int | None = None
        for member, is_cohort in reversed(chain):
            quota, kept, used = self._totals(member, is_cohort, slot, if_empty, MAX_DEPTH)
            if above is None:
                above = quota - used
                continue
            if (limit := member.shares.get(slot, Share()).borrowing_limit) is not None:
                above = min(above, quota - kept - max(0, used - kept) + limit)
            above = max(0, kept - used) + above
        return max(0, above or 0)

    def _totals(
        self, member: Member, is_cohort: bool, slot: Slot, if_empty: bool, depth: int
    ) -> tuple[int, int, int]:
        """Return a member's quota with all that it is lent, what it never lends, and its use."""
        share = member.shares.get(slot, Share())
        quota, used = share.nominal, 0 if if_empty else member.used.get(slot, 0)
        for child in self._children.get(member.name, ()) if is_cohort and depth else ():
            child_quota, child_kept, child_used = self._totals(*child, slot, if_empty, depth - 1)
            quota += child_quota - child_kept
            used += max(0, child_used - child_kept)
        kept = 0 if share.lending_limit is None else max(0, quota - share.lending_limit)
        return quota, kept, used
