"""An AppWrapper's status: MCAD's fields, and those that let a restart rebuild the ledger."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated

import msgspec

from gpu_spawner.core.model.constraints import Placement, Requirement, Selector, Toleration
from gpu_spawner.core.model.dra import ClaimUse, Narrowing
from gpu_spawner.core.model.gpus import GpuNeed
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.model.workload import END_OF_TIME, GpuClaim, Item, PodSet, Workload
from gpu_spawner.formats.kind import (
    MAX_INT,
    MAX_REPLICAS,
    MIN_INT,
    Json,
    clamped,
    micro_time,
    seconds,
)

PENDING = "Pending"
RUNNING = "Running"
COMPLETED = "Completed"
FAILED = "Failed"

# Values of `reason`, beside the outcomes and the causes.
SUBMITTER_AWAY = "submitter-away"
OFFER_HELD = "turn-held"
SPARE_LEAVING = "spare-leaving"
HELD = "held"  # by an admin

_Int = Annotated[int, msgspec.Meta(ge=0, le=MAX_INT)]
_Term = tuple[tuple[str, str, tuple[str, ...]], ...]  # each key, operator and values
StoredSelector = tuple[_Term, ...]


class _Stored(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """The base of our stored formats, which do not follow the records in `core` as those change."""


class _Claim(_Stored, frozen=True):
    device_class: str
    count: _Int
    facts: tuple[tuple[str, str | int | bool], ...] = ()
    picks_model: bool = False


class _Pods(_Stored, frozen=True):
    item: str
    count: Annotated[int, msgspec.Meta(ge=0, le=MAX_REPLICAS)]
    requests: dict[str, int]
    limits: dict[str, int] = {}
    completions: int | None = None
    tolerations: tuple[tuple[str, str, str, str], ...] = ()
    selectors: tuple[StoredSelector, ...] = ()
    priority: int | None = None
    priority_class: str = ""
    preempts: bool = True
    claims: tuple[str, ...] = ()
    instance_type: str = ""
    claimed: dict[str, int] | None = None
    shared_claims: tuple[str, ...] = ()
    room_unseen: bool = False
    narrowed: tuple[tuple[str, int, str], ...] = ()  # template, request, selector
    gpu_models: tuple[str, ...] = ()
    gpu_memory: _Int = 0
    only_model: str = ""
    never_models: tuple[str, ...] = ()
    whole_cards: bool = False
    claimable: bool = False
    selected_model: str = ""
    claim: _Claim | None = None
    as_written: "_Pods | None" = None


class _StoredItem(_Stored, frozen=True):
    api_version: str
    kind: str
    name: str
    done_when: tuple[str, ...] = ()
    cleans_up: bool = False
    largest: dict[str, int] | None = None


class Until(_Stored, frozen=True):
    """Why a time limit is less than was asked for: the work is to end before a window."""

    reservation: str
    maintenance: bool = False
    asked: _Int = 0  # its own time limit, if it has one


class BudgetCut(_Stored, frozen=True):
    """Why a time limit is less than was asked for: it is all that a budget had left."""

    name: str
    asked: _Int = 0  # its own time limit, if it has one


class Terms(_Stored, frozen=True):
    """What a wrapper was admitted with. It is kept in the status, where an edit cannot reach it."""

    items: tuple[_StoredItem, ...] = ()
    pod_sets: tuple[_Pods, ...] = ()
    labels: dict[str, str] = {}  # they name its team in a tree that is added later
    time_limit: _Int = 0
    min_available: _Int = 0
    start_within: _Int = 0
    max_requeues: _Int = 0
    requeue: bool = True
    spare: bool = False
    until: Until | None = None
    budget: BudgetCut | None = None

    @classmethod
    def of(cls, workload: Workload, max_requeues: int) -> "Terms":
        return cls(
            items=tuple(map(_write_item, workload.request.items)),
            pod_sets=tuple(map(_write_pods, workload.request.pod_sets)),
            labels=dict(workload.submitter.labels),
            time_limit=int(workload.request.time_limit or 0),
            min_available=workload.request.min_available,
            start_within=int(workload.request.start_within),
            max_requeues=max_requeues,
            requeue=workload.submitter.requeues,
            spare=workload.request.spare,
        )

    def applied_to(self, workload: Workload) -> Workload:
        workload = workload.with_request(
            items=tuple(map(_read_item, self.items)),
            pod_sets=tuple(map(_read_pods, self.pod_sets)),
            time_limit=self.time_limit or None,
            min_available=self.min_available,
            start_within=self.start_within,
            spare=self.spare,
            fault="",
        )
        submitter = replace(workload.submitter, labels=self.labels, requeues=self.requeue)
        return replace(workload, submitter=submitter)


def _write_item(item: Item) -> _StoredItem:
    largest = None if item.largest is None else dict(item.largest)
    return _StoredItem(
        item.api_version, item.kind, item.name, item.done_when, item.cleans_up, largest
    )


def _read_item(item: _StoredItem) -> Item:
    return Item(
        item.api_version,
        item.kind,
        item.name,
        done_when=item.done_when,
        cleans_up=item.cleans_up,
        largest=None if item.largest is None else Resources(item.largest),
    )


def _write_pods(pods: PodSet) -> _Pods:
    placement = pods.placement
    return _Pods(
        item=pods.item,
        count=pods.count,
        requests=dict(pods.requests),
        limits=dict(pods.limits),
        completions=pods.completions,
        tolerations=tuple((t.key, t.operator, t.value, t.effect) for t in placement.tolerations),
        selectors=tuple(map(write_selector, placement.selectors)),
        priority=pods.priority,
        priority_class=pods.priority_class,
        preempts=pods.preempts,
        claims=pods.claims,
        instance_type=pods.instance_type,
        claimed=None if pods.claimed is None else dict(pods.claimed),
        shared_claims=tuple(use.claim for use in pods.device_claims if use.shared),
        narrowed=placement.narrowed,
        room_unseen=pods.room_unseen,
        gpu_models=pods.need.models,
        gpu_memory=pods.need.memory,
        only_model=pods.need.only,
        never_models=pods.need.never,
        whole_cards=pods.need.whole,
        claimable=pods.claimable,
        selected_model=pods.selected_model,
        claim=msgspec.convert(pods.claim, _Claim | None, from_attributes=True),
        as_written=_write_pods(pods.as_written) if pods.as_written else None,
    )


def _read_pods(pods: _Pods) -> PodSet:
    selectors = map(read_selector, pods.selectors)
    return PodSet(
        item=pods.item,
        count=pods.count,
        requests=Resources(pods.requests),
        limits=Resources(pods.limits),
        claimed=None if pods.claimed is None else Resources(pods.claimed),
        device_claims=tuple(map(ClaimUse, pods.shared_claims)),
        room_unseen=pods.room_unseen,
        need=GpuNeed(
            pods.gpu_models, pods.gpu_memory, pods.only_model, pods.never_models, pods.whole_cards
        ),
        completions=pods.completions,
        placement=Placement(
            tuple(Toleration(*one) for one in pods.tolerations),
            tuple(selectors),
            narrowed=tuple(Narrowing(*one) for one in pods.narrowed),
        ),
        priority=pods.priority,
        priority_class=pods.priority_class,
        preempts=pods.preempts,
        claims=pods.claims,
        instance_type=pods.instance_type,
        claimable=pods.claimable,
        selected_model=pods.selected_model,
        claim=msgspec.convert(pods.claim, GpuClaim | None, from_attributes=True),
        as_written=_read_pods(pods.as_written) if pods.as_written else None,
    )


def write_selector(selector: Selector) -> StoredSelector:
    return tuple(tuple((r.key, r.operator, r.values) for r in term) for term in selector.terms)


def read_selector(terms: StoredSelector) -> Selector:
    return Selector(tuple(tuple(Requirement(*one) for one in term) for term in terms))


class Controls(_Stored, frozen=True):
    """What admins have done to a wrapper. It is in the status, which its author cannot write."""

    promoted_at: datetime | None = None
    promoted_for: dict[str, int] = {}  # its demand at that time
    held_since: datetime | None = None
    held_for: int = 0  # seconds, in the holds that are over
    shortened: bool = False
    extended: bool = False
    last_at: datetime | None = None
    notice: str = ""  # the last control, in a notebook user's words

    def but(self, **changes: object) -> "Controls":
        return msgspec.structs.replace(self, **changes)

    def applied_to(self, workload: Workload) -> Workload:
        workload = workload.with_queueing(
            promoted=seconds(self.promoted_at), promoted_for=Resources(self.promoted_for)
        ).within_promotion()
        return workload.with_admission(shortened=self.shortened, extended=self.extended)


class Condition(_Stored, frozen=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_update_micro_time: str = ""
    last_transition_micro_time: str = ""


class Extension(_Stored, frozen=True):
    """The answer to a request for more time."""

    request: str = ""
    added: int = 0  # seconds, which `terms` includes
    notice: str = ""


class Status(msgspec.Struct, frozen=True, omit_defaults=True):
    """Each field is stored under its own name or its `name`. As in MCAD, zeros are left out."""

    state: str = ""
    queuejobstate: str = ""
    canrun: bool = False
    isdispatched: bool = False  # its objects exist
    message: str = ""
    pending: int = 0
    running: int = 0
    succeeded: int = msgspec.field(default=0, name="Succeeded")
    failed: int = 0
    systempriority: float = 0  # its priority at admission
    totalgpu: int = 0
    controllerfirsttimestamp: datetime | None = None
    requeues: int = msgspec.field(default=0, name="numberOfRequeueings")
    conditions: tuple[Condition, ...] = ()

    reason: str = ""  # an outcome while it waits, a cause once a run has ended
    notice: str = ""  # `message` in a notebook user's words
    user: str | None = None  # whom it named when first seen, which no later edit changes
    team: str = ""
    teams: str = ""  # tree=leaf pairs, fixed at admission
    charged: dict[str, int] = {}  # its demand at admission
    terms: Terms | None = None  # all else that is fixed at admission
    gpumodel: str = ""  # that it was admitted for, and then that its pods have
    nodes: tuple[str, ...] = ()  # that its GPU pods are steered to, or that it is offered
    # The nodes that its GPU pods are held to, by the model that their own selector names, if any.
    model_affinity: dict[str, StoredSelector] = msgspec.field(default_factory=dict, name="pins")
    # The nodes that are left to all its pods by maintenance, and to its GPU pods by reservations.
    excluded_nodes: StoredSelector = msgspec.field(default=(), name="fence")
    excluded_gpu_nodes: StoredSelector = msgspec.field(default=(), name="gpufence")
    volumenodes: dict[str, str] = {}  # by claim: the node where another pod had it attached
    generation: int = 0  # of the spec that was admitted
    objects: tuple[str, ...] = ()  # apiVersion/kind/name of each that may exist
    admittedat: datetime | None = None
    placed: bool = False  # every pod has a node
    released: bool = False  # it was admitted with no room in sight
    startedat: datetime | None = None  # when work that was admitted with no room first got a node
    # The newest node that could hold it, when no more were found to be coming.
    max_size_node: str = msgspec.field(default="", name="ceiling")
    finisheditems: tuple[str, ...] = ()
    notbefore: datetime | None = None
    requeuedat: datetime | None = None
    offered_at: datetime | None = msgspec.field(default=None, name="invitedat")
    away: bool = msgspec.field(default=False, name="absent")  # the offer went unanswered
    # The end of an offer that is held while a person decides.
    held_until: datetime | None = msgspec.field(default=None, name="helduntil")
    missed: int = 0  # how many such offers have lapsed
    evictat: datetime | None = None
    evicted: bool = False
    reclaiming: bool = False
    forfeited: bool = False  # it was reclaiming, and then did not answer
    extension: Extension | None = None  # the answer to the last request for more time
    controls: Controls | None = None  # the one field that admins write

    def but(self, **changes: object) -> "Status":
        return msgspec.structs.replace(self, **changes)

    def in_range(self, earliest: float = 0) -> "Status":
        """Return it with its times and numbers clamped.

        A tenant can write a gated pod's status, and a wrapper's under MCAD's oldest CRD.
        """
        times = {
            field: moment(min(max(at, earliest), END_OF_TIME))
            for field in self.__struct_fields__
            if isinstance(found := getattr(self, field), datetime)
            and not earliest <= (at := seconds(found)) <= END_OF_TIME
        }
        priority = clamped(self.systempriority, MIN_INT)
        return self.but(requeues=clamped(self.requeues), systempriority=priority, **times)

    def with_condition(
        self, type_: str, now: float, reason: str = "", message: str = ""
    ) -> "Status":
        """Return it with this as its latest condition. It keeps one of each type."""
        stamp = micro_time(now)
        old = next((found for found in self.conditions if found.type == type_), None)
        latest = self.queuejobstate == type_
        if old and latest and (old.reason, old.message) == (reason, message):
            return self
        since = old.last_transition_micro_time if old and latest else stamp
        others = (found for found in self.conditions if found is not old)
        new = Condition(type_, "True", reason, message, stamp, since)
        return self.but(conditions=(*others, new), queuejobstate=type_)

    def to_json(self) -> Json:
        found: Json = msgspec.to_builtins(self)
        return found


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
