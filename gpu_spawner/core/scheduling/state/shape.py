"""All that a verdict reads of a workload. Thousands that wait come in a few shapes."""

from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakValueDictionary

from gpu_spawner.core.fit.nodes import Exclusion
from gpu_spawner.core.model.cluster import Teams
from gpu_spawner.core.model.dra import DeviceKind
from gpu_spawner.core.model.resources import NOTHING, Resources, total
from gpu_spawner.core.model.verdict import Blind, Fault, Unseen
from gpu_spawner.core.model.workload import SWITCH_WITHIN, Phase, PodSet, Workload
from gpu_spawner.core.quota.owner import Owner, owner_of
from gpu_spawner.core.quota.validity import find_fault
from gpu_spawner.core.scheduling.flavors.quota_by_model import (
    ModelAffinity,
    Quotas,
    could_mean,
    empty_sets,
    known_cards,
    model_affinities,
    with_model_affinity,
)
from gpu_spawner.core.scheduling.flavors.sources import from_either, may_claim, with_claim
from gpu_spawner.core.scheduling.flavors.whole_cards import WholeCards, with_whole_cards
from gpu_spawner.core.scheduling.state.dra import device_kinds, held_to
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.core.scheduling.time_limits import too_long, with_default_limit

_NO_VOLUME = Fault("Another pod has one of its volumes.")


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class Shape:
    """What workloads that are alike share. It is compared and hashed by identity."""

    pod_sets: tuple[PodSet, ...]  # resolved
    leaves: Teams  # where quota is charged
    demand: Resources
    gpus: int  # in that demand
    fault: Fault | Unseen | None = None  # what keeps it out, whatever is free
    namespace: str = ""  # only if that has a ResourceQuota
    namespace_demand: Resources = NOTHING  # what the ResourceQuota would count
    time_limit: float | None = None
    delay: float = 0  # the most that may pass between an offer and the start
    accepts_end: bool = False  # whether it may be given an end that comes before a window
    avoids_end: bool = False  # whether it would sooner wait, if it can ever have all its time
    has_held_offer: bool = False  # its user may have stopped a server in order to start it
    priority: int = 0
    may_preempt: bool = True
    reserving_teams: frozenset[str] = frozenset()  # those of its teams that have a reservation
    whole: tuple[int, ...] = ()  # which of its request's pod sets are held to whole cards
    budgeted_models: Quotas = ()
    model_affinity: ModelAffinity = ()  # if it is one of another shape's flavors
    by_claim: bool | None = None  # in a flavor that settles it: whether claims stand in for limits
    flavors: tuple["Shape", ...] = ()  # with a choice of model or source, it starts as one of these
    exclusion: Exclusion | None = None  # if it is another shape, kept off some nodes
    device_kind: DeviceKind | None = None  # in a flavor that holds its claims to one
    unattached: "Shape | None" = None  # if another pod has one of its volumes: itself without that

    @property
    def one_pod(self) -> PodSet | None:
        """The shape's pod, if it has only one."""
        sets = self.pod_sets
        return sets[0] if len(sets) == 1 and sets[0].count == 1 else None

    @property
    def meant(self) -> list["Shape"]:
        """The flavors that are not ruled out by the models that its pods name."""
        return [one for one in self.flavors if all(map(could_mean, one.pod_sets))]

    @property
    def is_unsure(self) -> bool:
        """Whether we cannot tell where there is room for its claims."""
        return isinstance(self.fault, Unseen) or any(pods.room_unseen for pods in self.pod_sets)

    @property
    def waits_for_volume(self) -> bool:
        return self.fault is _NO_VOLUME

    def without_volume(self) -> "Shape":
        """Return the shape as one that can be given nothing, until it can have its volumes."""
        free = self.unattached or self
        return self if free.fault else replace(free, fault=_NO_VOLUME, flavors=(), unattached=free)

    def excluded_by(self, exclusion: Exclusion, snapshot: Snapshot) -> "Shape":
        pod_sets = exclusion.applied_to(self.pod_sets, snapshot.settings)
        return replace(self, pod_sets=pod_sets, exclusion=exclusion)

    def applied_to(self, workload: Workload, snapshot: Snapshot) -> Workload:
        """Return the workload as it is when it starts in this shape."""
        workload = with_default_limit(workload, snapshot)
        if self.by_claim:
            workload = with_claim(workload, snapshot) or workload
        if self.device_kind:
            workload = held_to(workload, self.device_kind)
        workload = with_whole_cards(workload, self.whole)
        if self.model_affinity:
            models = _limited_models(snapshot, self.leaves, self.budgeted_models)
            workload = with_model_affinity(workload, self.model_affinity, models, snapshot)
        if self.exclusion:
            pod_sets = self.exclusion.applied_to(workload.request.pod_sets, snapshot.settings)
            workload = workload.with_request(pod_sets=pod_sets)
        return workload


class Shapes:
    """Gives equal shapes one identity, for as long as any workload has that shape.

    Flavors and whole cards depend on the nodes and pools. Start afresh when those change.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.whole_cards = WholeCards(snapshot)
        self._known: WeakValueDictionary[object, Shape] = WeakValueDictionary()
        self._cards: set[frozenset[str]] = set()

    def of(
        self,
        workload: Workload,
        snapshot: Snapshot,
        affinity: ModelAffinity = (),
        by_claim: bool | None = None,
    ) -> Shape:
        workload = with_default_limit(workload, snapshot)
        limited = workload.namespace in snapshot.limited_namespaces
        owner = owner_of(workload, snapshot.forest, snapshot.settings)
        whole = self.whole_cards.due(workload, owner)
        if self.whole_cards.mixed and not whole and may_claim(workload, snapshot):
            whole = self.whole_cards.due(with_claim(workload, snapshot) or workload, owner)
        workload = with_whole_cards(workload, whole)
        request, submitter = workload.request, workload.submitter
        undecided = submitter.offer_hold and workload.phase is not Phase.OFFERED
        # Somebody must see the end and accept it, or else the work must be free to run again.
        runs_again = submitter.requeues and not (request.time_limit or workload.exists)
        budgeted = snapshot.budgeted_models(owner.teams) if snapshot.limited_models else ()
        # These are `Shape`'s fields, in order. A tuple is much quicker to make and to look up.
        fields = (
            snapshot.resolve(workload.namespace, request.pod_sets),
            owner.leaves,
            request.demand,
            snapshot.settings.gpu_count(request.demand),
            find_fault(workload, snapshot.forest, snapshot.settings, snapshot.own_namespace)
            or too_long(workload, snapshot)
            or (Unseen(Blind.CLAIM, request.uncounted) if request.uncounted else None),
            workload.namespace if limited else "",
            namespace_demand(workload) if limited else NOTHING,
            request.time_limit,
            submitter.offer_hold + SWITCH_WITHIN if undecided else 0,
            submitter.needs_confirmation or runs_again,
            # Work that is cut short again and again might never finish.
            bool(request.time_limit or workload.queueing.requeued_at),
            workload.has_held_offer,
            request.priority,
            # Otherwise evictions could go round for ever.
            not (workload.queueing.was_evicted or workload.queueing.forfeited),
            snapshot.reserving_teams.intersection(owner.teams),
            whole,
            budgeted,
            affinity,
            by_claim,
        )
        settled = affinity or not workload.phase.in_line or not snapshot.sets_model_affinity
        models = () if settled else _limited_models(snapshot, owner.leaves, budgeted)
        has_choice = by_claim is None and not affinity and may_claim(workload, snapshot)
        selected = tuple(pods.selected_model for pods in request.pod_sets) if has_choice else ()
        key = fields, models, empty_sets(workload) if models else (), selected
        if not (shape := self._known.get(key)):
            if has_choice and (claiming := with_claim(workload, snapshot)):
                shape = self._by_source(workload, claiming, snapshot)
            elif snapshot.sets_model_affinity and device_kinds(workload):
                shape = Shape(*fields, self._by_device(workload, snapshot, by_claim))
            else:
                flavors = self._by_model(workload, models, snapshot, by_claim) if models else ()
                shape = Shape(*fields, flavors)
            self._known[key] = shape
        return shape

    def attached(self, free: Shape, on_node: Shape | None) -> Shape:
        """Return `free` as it is while another pod has its volume: on that node, or on none."""
        if not (shape := self._known.get((free, on_node))):
            shape = replace(on_node, unattached=free) if on_node else free.without_volume()
            self._known[free, on_node] = shape
        return shape

    def narrowed(self, whole: Shape, flavors: tuple[Shape, ...]) -> Shape:
        """Return `whole` with only some of its flavors."""
        if not (shape := self._known.get((whole, flavors))):
            shape = self._known[whole, flavors] = replace(whole, flavors=flavors)
        return shape

    def _by_source(self, workload: Workload, claiming: Workload, snapshot: Snapshot) -> Shape:
        """Return a shape that could use the nodes of both sources, and has the flavors of both."""
        limits = self.of(workload, snapshot, by_claim=False)
        claims = self.of(claiming, snapshot, by_claim=True)
        flavors = *(limits.flavors or (limits,)), *(claims.flavors or (claims,))
        pod_sets = from_either(limits.pod_sets, claims.pod_sets)
        return replace(limits, pod_sets=pod_sets, by_claim=None, flavors=flavors)

    def _by_device(
        self, workload: Workload, snapshot: Snapshot, by_claim: bool | None
    ) -> tuple[Shape, ...]:
        flavors: list[Shape] = []
        for kind in device_kinds(workload):
            held = self.of(held_to(workload, kind), snapshot, by_claim=by_claim)
            flavors += (replace(one, device_kind=kind) for one in held.flavors or (held,))
        return tuple(flavors)

    def _by_model(
        self, workload: Workload, models: Quotas, snapshot: Snapshot, by_claim: bool | None
    ) -> tuple[Shape, ...]:
        self._cards = self._cards or known_cards(snapshot)
        return tuple(
            self.of(with_model_affinity(workload, one, models, snapshot), snapshot, one, by_claim)
            for one in model_affinities(workload, models, self._cards, snapshot)
        )


def _limited_models(snapshot: Snapshot, leaves: Teams, budgeted: Quotas) -> Quotas:
    with_quota = snapshot.forest.models_for(leaves)
    return tuple(sorted({*with_quota, *budgeted})) if budgeted else with_quota


def namespace_demand(workload: Workload) -> Resources:
    """Return what a ResourceQuota will count of the workload, and has not counted yet."""
    if workload.exists:
        return NOTHING
    limits = total(pod_set.limits * pod_set.count for pod_set in workload.request.pod_sets)
    return workload.request.demand + Resources({f"limits.{name}": n for name, n in limits.items()})


class Waiter(NamedTuple):
    """A workload in line, with what a pass needs of it worked out once."""

    workload: Workload
    shape: Shape
    owner: Owner
    # Room that was freed or is being held for a workload is its own, so it goes first.
    rank: tuple[bool, float, int, float, int, float, str]


by_rank = attrgetter("rank")
