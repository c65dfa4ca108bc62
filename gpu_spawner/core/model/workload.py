"""Work that asks the queue for room: a notebook, a batch job or a model server's replica."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

from gpu_spawner.core.model.cluster import Pod, Teams
from gpu_spawner.core.model.constraints import Placement
from gpu_spawner.core.model.dra import ClaimUse, Value
from gpu_spawner.core.model.gpus import ANY_GPU, GpuNeed
from gpu_spawner.core.model.resources import NOTHING, PODS, Resources, is_extended, total

_POD_PREFIX = "pod:"
_UNLABELLED = "TrainJob/"  # its pod templates are in its runtime
# No time that we keep or show is later than this, in the year 2242. Dates end at 9999.
END_OF_TIME = 2**33
# How much longer an offer is held once a person accepts, for what they were running to stop.
SWITCH_WITHIN = 120

Rank = tuple[float, int, float, int, float, str]


class Phase(Enum):
    """Where a workload is in its life. `TRANSITIONS` says where it may go from there."""

    WAITING = auto()
    HELD = auto()  # by an admin. It keeps its place and lets others pass
    AWAY = auto()  # its submitter did not answer an offer. Likewise
    MISSED_OFFER = auto()  # a person let an offer lapse, and is back at the front for the next
    OFFERED = auto()  # room is held while its submitter is asked to confirm
    PROVISIONING = auto()  # a pool is adding nodes for it
    PREEMPTING = auto()  # others are leaving to make room for it
    UNSCHEDULED = auto()  # admitted with no room in sight. Its time limit has not begun
    STARTING = auto()  # admitted, and its pods are still to get their nodes
    RUNNING = auto()
    ENDED = auto()

    @property
    def in_line(self) -> bool:
        return not (self.admitted or self is Phase.ENDED)

    @property
    def admitted(self) -> bool:
        """Whether work in this phase is charged to its quota, and may have pods."""
        return self in _ADMITTED

    @property
    def lets_others_pass(self) -> bool:
        return self in _PASSED

    @property
    def holds_room(self) -> bool:
        """Whether such work waits with room of its own, so that nobody may go before it."""
        return self in _HOLDS_ROOM


_ADMITTED = (Phase.UNSCHEDULED, Phase.STARTING, Phase.RUNNING)
_PASSED = (Phase.HELD, Phase.AWAY, Phase.MISSED_OFFER)
_HOLDS_ROOM = (Phase.OFFERED, Phase.PREEMPTING)

_GRANTED = {Phase.OFFERED, Phase.PROVISIONING, Phase.PREEMPTING, Phase.UNSCHEDULED, Phase.STARTING}
_UNANSWERED = {Phase.AWAY, Phase.MISSED_OFFER}

# The moves that the dispatcher may make. Besides these, an admin holds and resumes work that is in
# line, a submitter's answer ends AWAY and MISSED_OFFER, deleting a workload ends it, and so does
# deleting the user of one that is in line.
TRANSITIONS: Mapping[Phase, Set[Phase]] = {
    Phase.WAITING: {Phase.AWAY, *_GRANTED},
    Phase.HELD: set(),
    Phase.AWAY: set(),
    Phase.MISSED_OFFER: {Phase.WAITING, Phase.PROVISIONING},
    Phase.OFFERED: {Phase.WAITING, *_GRANTED, *_UNANSWERED},
    Phase.PROVISIONING: {Phase.WAITING, *_GRANTED},
    Phase.PREEMPTING: {Phase.WAITING, *_GRANTED, *_UNANSWERED},
    Phase.UNSCHEDULED: {Phase.RUNNING, Phase.WAITING, Phase.ENDED},
    Phase.STARTING: {Phase.RUNNING, Phase.WAITING, Phase.ENDED},
    Phase.RUNNING: {Phase.WAITING, Phase.ENDED},
    Phase.ENDED: set(),
}


@dataclass(frozen=True, slots=True)
class GpuClaim:
    """A claim that gets a pod the GPUs which it asked for by a limit."""

    device_class: str
    count: int
    facts: tuple[tuple[str, Value], ...] = ()  # that each device must have
    picks_model: bool = False  # those do, so the pod need not select a node for it


@dataclass(frozen=True)
class PodSet:
    """Identical pods that must all run at once."""

    requests: Resources
    count: int = 1
    placement: Placement = field(default_factory=Placement)
    priority: int | None = None  # None until its priority class has been looked up
    priority_class: str = ""
    preempts: bool = True
    limits: Resources = NOTHING  # only a ResourceQuota looks at these
    claims: tuple[str, ...] = ()
    instance_type: str = ""  # of any node that is added for it
    item: str = ""
    completions: int | None = None  # None for pods that run until they are deleted
    device_claims: tuple[ClaimUse, ...] = ()
    growth: int = 0  # how many more such pods their owner may add, if they have device claims
    claimed: Resources | None = None  # the part of `requests` that is claimed, once that is known
    room_unseen: bool = False  # only the scheduler can tell whether their claims can be met
    need: GpuNeed = ANY_GPU  # of whichever GPUs they have
    takes_affinity: bool = (
        True  # False if they have no pod template that a node affinity could go in
    )
    claimable: bool = False  # whether their spec would mean the same with a claim for its limit
    selected_model: str = ""  # the GPU model that their nodeSelector names
    claim: GpuClaim | None = None  # that stands in for their limit, in that flavor
    as_written: "PodSet | None" = None  # the same pods with that limit

    @cached_property
    def scarcest(self) -> str:
        """The resource that most narrows the search for a node."""
        return next(iter(self.requests.positive().scarcest_first()), PODS)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Answers are remembered by pod set, and working this out would cost more than most."""
        return hash((self.requests, self.count, self.placement, self.priority))


def demand_of(pod_sets: Iterable[PodSet]) -> Resources:
    return total(pod_set.requests * pod_set.count for pod_set in pod_sets)


@dataclass(frozen=True, slots=True)
class Item:
    """One object that a workload creates."""

    api_version: str
    kind: str
    name: str
    namespace: str = ""
    done_when: tuple[str, ...] = ()  # condition types, in lower case
    cleans_up: bool = False  # it deletes itself when it is done
    # The service accounts and Secrets that its pods hold, as ("Kind/name", the field).
    credentials: tuple[tuple[str, str], ...] = ()
    largest: Resources | None = None  # the most that its pods may take, where it is held to that
    fault: str = ""  # why the API server would reject it

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.name}"

    @property
    def finite(self) -> bool:
        return self.kind in ("Pod", "Job") or bool(self.done_when)


@dataclass(frozen=True, slots=True)
class Request:
    """What a workload asks for."""

    pod_sets: tuple[PodSet, ...] = ()
    demand: Resources = NOTHING  # what quota is charged
    items: tuple[Item, ...] = ()
    priority: int = 0
    time_limit: float | None = None
    flexible: bool = False  # that limit is only a default, so a budget may give it less
    min_available: int = 0
    start_within: float = 300  # how long `min_available` pods may take to start
    spare: bool = False  # it runs only in room that nobody else wants
    serving: bool = False  # it stands for a model server's pods, which do not exist yet
    fault: str = ""  # why it could not be read
    uncounted: str = ""  # why it is not yet known what its claims come to


@dataclass(frozen=True, slots=True)
class Submitter:
    """Who asks, in their own words. `owner_of` works out whose the workload is from this."""

    user: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    needs_confirmation: bool = False  # it starts only once its submitter has confirmed
    offer_hold: int = 0  # seconds for which each offer is held, where it is a person who confirms
    requeues: bool = True  # whether it may be run again after an eviction


@dataclass(frozen=True, slots=True)
class Queueing:
    """What sets a workload's place in line, apart from its priority."""

    created: float = 0
    # `created` has whole seconds. Ties are broken by when the dispatcher first saw it, and until
    # that is on record, by the resourceVersion that it arrived with.
    first_seen: float = 0
    arrival: int = 0
    promoted: float = 0  # when an admin moved it to the front
    promoted_for: Resources = NOTHING  # its demand at that time
    not_before: float = 0  # it was sent back to the queue, and pauses until then
    requeued_at: float = 0
    was_evicted: bool = False
    forfeited: bool = False  # work was evicted for it, and its submitter then did not take the room
    # The newest node that could hold it, when no more were found to be coming.
    max_size_node: str = ""


@dataclass(frozen=True, slots=True)
class Admission:
    """What a workload has been given."""

    teams: Teams = ()
    offered_at: float = 0
    offer_held: bool = False  # it stays so once the offer has been accepted
    nodes: tuple[str, ...] = ()  # that it was offered, or that its pods are steered to
    admitted_at: float = 0  # or, if it then had to wait at the scheduler, when that wait ended
    without_room: bool = False  # it was admitted for the scheduler or an autoscaler to find some
    shortened: bool = False  # an admin has cut its time limit, so its user may not extend it
    extended: bool = False  # an admin has added to it, so no budget stops it
    evict_at: float | None = None
    evict_for: str = ""  # the cause, while it is on notice


@dataclass(frozen=True, slots=True)
class Workload:
    namespace: str
    name: str
    request: Request = Request()
    submitter: Submitter = field(default_factory=Submitter)
    phase: Phase = Phase.WAITING
    queueing: Queueing = Queueing()
    admission: Admission = Admission()
    uid: str = ""
    exists: bool = False  # it is a pod already, so a ResourceQuota has counted it
    key: str = field(init=False, repr=False, compare=False)  # namespace/name

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", f"{self.namespace}/{self.name}")

    def with_request(self, **changes: Any) -> "Workload":
        return replace(self, request=replace(self.request, **changes))

    def with_queueing(self, **changes: Any) -> "Workload":
        return replace(self, queueing=replace(self.queueing, **changes))

    def with_admission(self, **changes: Any) -> "Workload":
        return replace(self, admission=replace(self.admission, **changes))

    @property
    def has_held_offer(self) -> bool:
        """Whether room is being held for it while a person decides, or switches to it."""
        return (
            bool(self.submitter.offer_hold or self.admission.offer_held) and self.phase.holds_room
        )

    @property
    def ends_at(self) -> float | None:
        """When it reaches its time limit, if that has begun."""
        since, limit = self.admission.admitted_at, self.request.time_limit
        running = self.phase in (Phase.STARTING, Phase.RUNNING)
        return since + limit if running and since and limit else None

    @property
    def is_self_reported(self) -> bool:
        """Whether only a pod's own metadata tells of it: it is gated, or its wrapper has gone."""
        return self.exists or not self.uid

    @property
    def is_model_server(self) -> bool:
        return self.exists or self.request.serving

    @property
    def hides_pods(self) -> bool:
        """Whether it has pods that we cannot label, and so will never see as its own."""
        return any(pod_set.item.startswith(_UNLABELLED) for pod_set in self.request.pod_sets)

    @property
    def has_claims_to_count(self) -> bool:
        return any(pods.device_claims and pods.claimed is None for pods in self.request.pod_sets)

    @property
    def object_name(self) -> str:
        return self.name.removeprefix(_POD_PREFIX)

    @property
    def title(self) -> str:
        return f"{'Pod' if self.exists else 'AppWrapper'} {self.namespace}/{self.object_name}"

    @property
    def rank(self) -> Rank:
        """Its place in line: the latest promotion, then priority, then age."""
        own, priority = self.queueing, self.request.priority
        return -own.promoted, -priority, own.created, own.arrival, own.first_seen, self.key

    def within_promotion(self) -> "Workload":
        """Return this workload without its promotion, if it has since asked for more devices."""
        devices = (one for one in self.request.demand.items() if is_extended(one[0]))
        promoted, asked = self.queueing.promoted, self.queueing.promoted_for
        lapsed = promoted and any(count > asked[name] for name, count in devices)
        return self.with_queueing(promoted=0) if lapsed else self

    def unplaced(self, pods: Sequence[Pod]) -> tuple[PodSet, ...]:
        """Return the pods that this workload still expects to put on nodes, given those it has."""
        placed: dict[str, int] = {}
        succeeded: dict[str, int] = {}
        for pod in pods:
            item = pod.member.item if pod.member else ""
            if pod.phase == "Succeeded":
                succeeded[item] = succeeded.get(item, 0) + 1
            elif pod.node and not pod.finished:
                placed[item] = placed.get(item, 0) + 1
        missing = []
        for pod_set in self.request.pod_sets:
            # By now such pods exist, and take their room as unmanaged pods.
            hidden = self.phase is Phase.RUNNING and pod_set.item.startswith(_UNLABELLED)
            expected = 0 if hidden else pod_set.count
            if pod_set.completions is not None:
                expected = min(expected, pod_set.completions - succeeded.get(pod_set.item, 0))
            # Pods that another controller created do not say which item they came from.
            item = pod_set.item if pod_set.item in placed else ""
            found = max(0, min(expected, placed.get(item, 0)))
            placed[item] = placed.get(item, 0) - found
            if expected > found:
                missing.append(replace(pod_set, count=expected - found))
        return tuple(missing)


def own_workload(pod_name: str) -> str:
    """Return the name of the workload that a gated pod is. No wrapper can have that name."""
    return _POD_PREFIX + pod_name
