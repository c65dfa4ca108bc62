"""Nodes, pods and node pools, reduced to what decisions read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpu_spawner.core.model.constraints import CORDON, Placement, Taint, Toleration
from gpu_spawner.core.model.dra import ClaimUse
from gpu_spawner.core.model.gpu_catalog import INSTANCE_TYPE as INSTANCE_TYPE
from gpu_spawner.core.model.gpus import LARGEST_USUAL_NODE
from gpu_spawner.core.model.resources import NOTHING, Resources, is_extended

Teams = tuple[tuple[str, str], ...]  # a (tree, leaf) pair for each tree


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    allocatable: Resources
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()  # a cordon is among them
    unhealthy: Resources = NOTHING  # devices that it has but does not offer
    uncounted: tuple[str, ...] = ()  # those of them of which we know only that there is one
    created: float = 0
    machine: str = ""  # namespace/name
    leaving: bool = False  # we have cordoned it, to give it back
    # Nodes are sorted by this each time that room is counted, so it is worked out once.
    size: tuple[int, int, int] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", self.allocatable.size())

    def accepts(self, placement: Placement) -> bool:
        return (
            placement.untolerated(self.taints) is None
            and placement.selects(self.name, self.labels)
            and placement.unreachable(self.name, self.labels) is None
            and not placement.overshared(self.labels)
        )

    def in_service(self) -> "Node":
        """Return this node as it would be once uncordoned, ready and healthy."""
        lasting = self.taints and tuple(taint for taint in self.taints if not taint.passes)
        if lasting == self.taints and not self.unhealthy:
            return self
        allocatable = self.allocatable + self.unhealthy
        return replace(
            self, allocatable=allocatable, taints=lasting, unhealthy=NOTHING, uncounted=()
        )

    def at_best(self, largest: Resources) -> "Node":
        """Return this node in service, with as many of its uncounted devices as `largest` has."""
        node = self.in_service()
        if not self.uncounted:
            return node
        # A DRA driver may have taken the device plugin's place, and then they are counted.
        away = (device for device in self.uncounted if not self.allocatable[device])
        assumed = Resources({device: largest[device] or LARGEST_USUAL_NODE for device in away})
        return replace(node, allocatable=node.allocatable.at_least(assumed))


@dataclass(frozen=True, slots=True)
class Membership:
    """The workload that a pod came from. The pod may outlive it."""

    workload: str
    uid: str = ""
    item: str = ""
    teams: Teams = ()  # that it was admitted to
    spare: bool = False


@dataclass(frozen=True, slots=True)
class Rejection:
    """A kubelet's refusal to run a pod that the scheduler gave it."""

    node: str
    reason: str
    message: str

    @property
    def over_devices(self) -> bool:
        """Whether devices were the cause. A shortage reads OutOfcpu or OutOfnvidia.com/gpu."""
        return self.reason == "UnexpectedAdmissionError" or "/" in self.reason


@dataclass(frozen=True, slots=True)
class Mounts:
    """The PersistentVolumeClaims of a pod, and what it takes to join it on its node."""

    claims: tuple[str, ...]
    user: str = ""
    job: str = ""  # its id, if the pod is a background job
    tolerations: tuple[Toleration, ...] = ()
    labelled: bool = False  # a pod affinity can find it by its claims


@dataclass(frozen=True, slots=True)
class Pod:
    namespace: str
    name: str
    requests: Resources
    node: str = ""
    phase: str = "Running"
    priority: int = 0
    member: Membership | None = None
    resident: bool = False  # a DaemonSet's or a static pod: it stays as long as its node does
    terminating: bool = False
    gone_by: float = 0  # when its grace period ends, if it is terminating
    placement: Placement | None = None  # only while the scheduler is looking for its node
    uid: str = ""  # likewise
    unschedulable: str = ""  # the scheduler's reason
    unschedulable_since: float = 0
    rejection: Rejection | None = None
    device_claims: tuple[ClaimUse, ...] = ()
    overlaps: Resources = NOTHING  # devices that share a card with its own, and so are not free
    mounts: Mounts | None = None

    @property
    def room(self) -> Resources:
        """All that it keeps from other pods. It is charged only for `requests`."""
        return self.requests + self.overlaps if self.overlaps else self.requests

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def owner(self) -> str:
        """The key of the workload that this pod names, or "" for an unmanaged pod."""
        return f"{self.namespace}/{self.member.workload}" if self.member else ""

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    def counts_as(self, other: "Pod") -> bool:
        """Return whether no decision could tell the two apart.

        Of an unmanaged pod that has a node, only the room that it takes is read. It may start up
        or begin to shut down without anything being decided again. But a pod with volumes shows
        by starting that they are attached to its node.
        """
        has_attached = self.mounts and self.phase != other.phase
        if self.member or not self.node or has_attached or self.finished != other.finished:
            return self == other
        return (
            replace(other, phase=self.phase, terminating=self.terminating, gone_by=self.gone_by)
            == self
        )


@dataclass(frozen=True, slots=True)
class PriorityClass:
    name: str
    value: int
    preempts: bool = True
    default: bool = False


@dataclass(frozen=True, slots=True)
class Machine:
    """One member of a pool in a machine API, from before it has a node until after."""

    namespace: str
    name: str
    pool: str  # the pool's key
    node: str = ""
    created: float = 0
    leaving: bool = False
    marked: bool = False  # we have put it first to go when its pool shrinks

    @property
    def known_as(self) -> str:
        return self.node or self.name


@dataclass(frozen=True, slots=True)
class Additions:
    """What we have done to a pool's size. It is stored in the same write as the size itself."""

    replicas: int = 0  # as we left it; any other value is an admin's, and all of it is theirs
    added: int = 0
    asked: tuple[float, ...] = ()  # when each node that has not come yet was asked for
    uncounted: tuple[str, ...] = ()  # nodes that are off the size: given back, or only look-alikes
    paused_until: float = 0
    tried: float = 0  # when we last asked for a node for work that its earlier ones did not suit


@dataclass(frozen=True, slots=True)
class Learned:
    """What a pool's nodes turned out to be like."""

    shape: Resources  # what the pool promised at the time; if that changes, this is void
    room: Resources  # allocatable less DaemonSet and static pods
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()


@dataclass(frozen=True, slots=True)
class Pool:
    """Nodes that grow as a group: what the next will be like, and how many more there can be."""

    key: str
    name: str
    shape: Node  # a node as the pool's definition promises it
    maximum: int
    replicas: int | None = None  # None where an autoscaler owns the size
    selector: Mapping[str, str] = field(default_factory=dict)  # for nodes that name no machine
    additions: Additions = field(default_factory=Additions)
    fault: str = ""

    nodes: Sequence[Node] = ()
    machines: Sequence[Machine] = ()
    uncounted: tuple[str, ...] = ()  # those of `additions.uncounted` that still exist
    shrinking: bool = False  # its controller has yet to act on a machine that we gave back
    learned: Learned | None = None

    @property
    def ours(self) -> bool:
        """Whether we resize it, rather than an autoscaler."""
        return self.replicas is not None

    @property
    def size(self) -> int:
        return len(self.nodes) if self.replicas is None else self.replicas

    @property
    def template(self) -> Node:
        """The next node, as it is offered: no taint or lost GPU of an earlier one counts."""
        if not self.learned:
            return self.shape
        devices = {name: n for name, n in self.shape.allocatable.items() if is_extended(name)}
        room = self.learned.room.at_least(Resources(devices))
        labels = {**self.learned.labels, **self.shape.labels}
        return replace(self.shape, allocatable=room, labels=labels)

    def is_up(self, node: Node) -> bool:
        """Return whether the node is ready and advertises its devices, which comes later."""
        devices = filter(is_extended, self.shape.allocatable.positive())
        starting = any(taint.passes and taint != CORDON for taint in node.taints)
        return not starting and all(node.allocatable[device] for device in devices)

    @property
    def missing(self) -> int:
        return max(0, self.size - sum(map(self.is_up, self.nodes)))

    @property
    def down(self) -> dict[str, float]:
        """When each node or nodeless machine that is not up was created."""
        up = {node.name for node in self.nodes if self.is_up(node)}
        since = {node.name: node.created for node in self.nodes}
        since |= {machine.known_as: machine.created for machine in self.machines}
        return {name: created for name, created in since.items() if name not in up}

    def arriving(self, now: float, patience: float) -> int:
        """Return how many nodes are on their way. One that has taken too long is not counted on."""
        late = sum(0 < created < now - patience for created in self.down.values())
        return max(0, self.missing - late)

    def headroom(self, now: float) -> int:
        return 0 if now < self.additions.paused_until else max(0, self.maximum - self.size)
