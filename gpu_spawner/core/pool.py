"""Node pools: what a new node would be like, and how many more there can be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpu_spawner.core.cluster import Node
from gpu_spawner.core.placement import CORDON, Taint
from gpu_spawner.core.resources import Resources, is_extended

INSTANCE_TYPE = "node.kubernetes.io/instance-type"


@dataclass(frozen=True, slots=True)
class Machine:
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


@dataclass(frozen=True, slots=True)
class Learned:
    """What a pool's nodes turned out to be like."""

    shape: Resources  # what the pool promised at the time; if that changes, this is void
    room: Resources  # allocatable less DaemonSet and static pods
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()


@dataclass(frozen=True, slots=True)
class Pool:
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
        """The next node, with the room that it will really have."""
        if not self.learned:
            return self.shape
        taints = tuple(dict.fromkeys((*self.shape.taints, *self.learned.taints)))
        labels = {**self.learned.labels, **self.shape.labels}
        return replace(self.shape, allocatable=self.learned.room, labels=labels, taints=taints)

    def is_up(self, node: Node) -> bool:
        """Ready, with its devices advertised. That comes a while after Ready."""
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
        """The nodes that are on their way. One that has taken too long is not counted on."""
        late = sum(0 < created < now - patience for created in self.down.values())
        return max(0, self.missing - late)

    def headroom(self, now: float) -> int:
        return 0 if now < self.additions.paused_until else max(0, self.maximum - self.size)


def populate(
    pools: Sequence[Pool], nodes: Sequence[Node], machines: Sequence[Machine]
) -> list[Pool]:
    """Each pool with its nodes and machines, leaving out those that it has already given up."""
    by_node = {machine.node: machine for machine in machines}
    by_name = {f"{machine.namespace}/{machine.name}": machine for machine in machines}
    members: dict[str, list[Node]] = {pool.key: [] for pool in pools}
    for node in nodes if pools else ():
        machine = by_node.get(node.name) or by_name.get(node.machine)
        for pool in pools:
            if _belongs(node, machine, pool):
                members[pool.key].append(node)
                break
    return [
        _with_members(pool, members[pool.key], [m for m in machines if m.pool == pool.key])
        for pool in pools
    ]


def _with_members(pool: Pool, nodes: list[Node], machines: list[Machine]) -> Pool:
    names = {node.name: node.name for node in nodes}
    names |= {name: m.known_as for m in machines for name in (m.name, m.known_as)}
    # Clouds name a node after its address, so a name that has gone may come back as a new node.
    uncounted = tuple(names[name] for name in pool.additions.uncounted if name in names)
    return replace(
        pool,
        nodes=[node for node in nodes if node.name not in uncounted],
        machines=[m for m in machines if not m.leaving and m.known_as not in uncounted],
        uncounted=uncounted,
    )


def _belongs(node: Node, machine: Machine | None, pool: Pool) -> bool:
    if pool.ours and machine:
        return machine.pool == pool.key and not machine.leaving
    # A MachineSet names its machines after itself, with one more word.
    if pool.ours and node.machine:
        return node.machine.rpartition("-")[0] == pool.key.partition("/")[2]
    return bool(pool.selector) and pool.selector.items() <= node.labels.items()
