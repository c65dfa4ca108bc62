"""Quota trees: their shape, how they are built from QuotaSubtrees, and what can be wrong with
them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from itertools import groupby

from gpu_spawner.core.model.resources import (
    CPU,
    MEMORY,
    PODS,
    Resources,
    format_amount,
    is_extended,
    model_of,
)
from gpu_spawner.core.model.spelling import suggest

DEFAULT_TEAM = "default"
MAX_DEPTH = 64

# A suggestion reads every name in its tree, and anyone who can write a QuotaSubtree can name
# thousands of missing parents. Each is reported, but only this many get a suggestion.
_MOST_SUGGESTIONS = 5

# Every kubelet has these, even where a pool's definition or a file leaves them out.
_ON_EVERY_NODE = frozenset({CPU, MEMORY, PODS, "ephemeral-storage"})


class CpuUnit(Enum):
    """How a node's CPU amount was written, which decides how its tree's bare integers are read."""

    BARE = auto()  # cores or millicores; held as cores until the tree is known
    QUANTITY = auto()
    MILLICORES = auto()  # by annotation


@dataclass(frozen=True, slots=True)
class QuotaNode:
    name: str
    amounts: Resources
    parent: str = ""
    hard: bool = False
    tree: str = ""
    source: str = ""  # namespace/name of its QuotaSubtree
    fault: str = ""  # while this is set, nothing is admitted below it
    cpu_unit: CpuUnit | None = None
    # Its parent when it was last a sound part of this tree, or None if it has never been one.
    last_parent: str | None = None


@dataclass(frozen=True, slots=True)
class Problem:
    source: str
    message: str
    warning: bool = False


@dataclass(frozen=True, slots=True)
class Tree:
    name: str
    root: str  # empty when every node names a parent
    nodes: Mapping[str, QuotaNode]
    resources: frozenset[str]
    leaves: Mapping[str, tuple[QuotaNode, ...]]  # each team's path, from its leaf up
    stray: bool = False  # it applies only to the teams that it names, and not to all work

    def path(self, name: str) -> tuple[QuotaNode, ...]:
        """Return the nodes that work admitted to `name` is charged to, even in a changed tree."""
        path = self.leaves.get(name) or _ancestry(self.nodes, name)
        if not self.root or (path and path[-1].name == self.root):
            return path
        # A mistyped parent must not free room at the hard nodes that were above it.
        above = (one for node in path for one in _ancestry(self.nodes, node.last_parent or ""))
        inner = {node.name: node for node in (*path, *above) if node.name != self.root}
        return (*inner.values(), self.nodes[self.root])

    def is_sound(self, name: str) -> bool:
        return name in self.nodes and not any(node.fault for node in _ancestry(self.nodes, name))

    @property
    def is_whole(self) -> bool:
        """Whether it has a root and a node with a parent, which no one QuotaSubtree can give it."""
        return bool(self.root) and any(node.parent for node in self.nodes.values())

    def counted_at(self, node: QuotaNode) -> list[str]:
        """Return the resources that are counted at this node.

        A resource that a node leaves out is zero there. A model that it leaves out is free.
        """
        return [name for name in self.resources if self.counts(node, name)]

    def counts(self, node: QuotaNode, resource: str) -> bool:
        return resource in node.amounts or (resource in self.resources and not model_of(resource))

    def limits(self, node: QuotaNode) -> bool:
        """Return whether this node's amounts are a limit, and not only a guarantee."""
        return node.hard or node.name == self.root


@dataclass(frozen=True)
class Forest:
    trees: Mapping[str, Tree] = field(default_factory=dict)
    problems: Sequence[Problem] = ()

    @cached_property
    def models(self) -> frozenset[str]:
        """The GPU models that have a quota of their own in any tree."""
        resources = (resource for tree in self.trees.values() for resource in tree.resources)
        return frozenset(filter(None, map(model_of, resources)))

    def models_for(self, teams: Iterable[tuple[str, str]]) -> tuple[str, ...]:
        """Return the GPU models that have a quota between these leaves and their roots."""
        if not self.models:
            return ()
        nodes = (node for tree, leaf in teams for node in self.trees[tree].path(leaf))
        return tuple(sorted({model_of(name) for node in nodes for name in node.amounts} - {""}))

    @cached_property
    def teams(self) -> frozenset[str]:
        return frozenset(leaf for tree in self.trees.values() for leaf in tree.leaves)

    @cached_property
    def binding(self) -> Sequence[Tree]:
        """The trees that all work must have a leaf in."""
        return [tree for tree in self.trees.values() if not tree.stray]


def _ancestry(nodes: Mapping[str, QuotaNode], name: str) -> tuple[QuotaNode, ...]:
    path: dict[str, QuotaNode] = {}
    while name in nodes and name not in path and len(path) <= MAX_DEPTH:
        path[name] = nodes[name]
        name = nodes[name].parent
    return tuple(path.values())


def build_forest(nodes: Iterable[QuotaNode]) -> Forest:
    """Return the forest that these nodes describe. A fault stops only the work below it."""
    problems: list[Problem] = []
    ordered = sorted(nodes, key=lambda node: (node.tree, node.source))
    defined = {(node.tree, node.name) for node in ordered}
    missing = {(node.tree, node.parent) for node in ordered if node.parent} - defined
    suggested = sorted(missing)[:_MOST_SUGGESTIONS]
    trees = {
        name: _build_tree(name, list(members), suggested, problems)
        for name, members in groupby(ordered, key=lambda node: node.tree)
    }
    for tree in _strays(trees, ordered):
        trees[tree.name] = replace(tree, stray=True)
        if not any(node.fault for node in tree.nodes.values()):
            problems.extend(map(_lone_root, tree.nodes.values()))
    return Forest(trees, tuple(dict.fromkeys(problems)))


def _strays(trees: Mapping[str, Tree], nodes: list[QuotaNode]) -> list[Tree]:
    """Return the trees that have never been whole.

    One that has been still binds all work when it breaks, or its teams could leave their names out
    and have no limit.
    """
    binding = {node.tree for node in nodes if node.last_parent is not None}
    binding |= {name for name, tree in trees.items() if tree.is_whole}
    # With no other tree all work is the default team's, which an unreadable one may name too.
    binding = binding or {
        name for name, tree in trees.items() if DEFAULT_TEAM in tree.nodes or not tree.nodes
    }
    return [tree for name, tree in trees.items() if name not in binding]


def _lone_root(root: QuotaNode) -> Problem:
    message = (
        f'QuotaSubtree {root.source}: tree "{root.tree}" has nothing below its root, so it limits '
        f'only the team "{root.name}". Add the rest of the tree, or correct the label `tree`.'
    )
    return Problem(root.source, message, warning=True)


def _build_tree(
    name: str, members: list[QuotaNode], suggested: list[tuple[str, str]], problems: list[Problem]
) -> Tree:
    problems.extend(Problem(node.source, node.fault) for node in members if node.fault)
    nodes = _without_duplicates([node for node in members if node.name], problems)
    paths = {node: _ancestry(nodes, node) for node in nodes}
    tops = Counter(path[-1].name for path in paths.values() if not path[-1].parent)
    # A stray node without a parent must not take the place of the root that work runs under.
    root = min(tops, key=lambda top: (nodes[top].last_parent != "", -tops[top], top), default="")
    parents = {node.parent for node in nodes.values()}
    missing = {
        parent: _fix_for(parent, nodes if (name, parent) in suggested else {})
        for parent in parents - nodes.keys() - {""}
    }
    for path in paths.values():
        if fault := _fault_of(path, missing, root):
            problems.append(Problem(path[0].source, fault))
            nodes[path[0].name] = replace(path[0], fault=fault)
    sound = {name for name in nodes if not any(step.fault for step in _ancestry(nodes, name))}
    if _means_millicores(members, root, sound, problems):
        nodes = {name: _in_millicores(node) for name, node in nodes.items()}
    leaves = {leaf: _ancestry(nodes, leaf) for leaf in nodes if leaf not in parents}
    # Naming a resource leaves every other node with none of it, which a broken node must not do.
    naming = (*(nodes[name] for name in sound), *(node for node in members if node.name == root))
    resources = frozenset(resource for node in naming for resource in node.amounts)
    return Tree(name, root, nodes, resources, leaves)


def _fix_for(parent: str, nodes: Mapping[str, QuotaNode]) -> str:
    others = (node.name for node in nodes.values() if node.parent != parent)
    return suggest(parent, others) or " Create it or fix spec.parent."


def _fault_of(path: tuple[QuotaNode, ...], missing: Mapping[str, str], root: str) -> str:
    node = path[0]
    about = f"QuotaSubtree {node.source}:"
    if len(path) > MAX_DEPTH:
        return f'{about} "{node.name}" is more than {MAX_DEPTH} levels deep. Flatten the tree.'
    if not node.parent and node.name != root:
        return (
            f'{about} "{node.name}" has no parent, but tree "{node.tree}" already has the root '
            f'"{root}". Set spec.parent.'
        )
    if node.parent in missing:
        return f'{about} parent "{node.parent}" does not exist.{missing[node.parent]}'
    if path[-1].parent == node.name:
        cycle = " -> ".join(step.name for step in (*path, node))
        return f"{about} the parents form a cycle ({cycle}). Point spec.parent towards the root."
    return ""


def _without_duplicates(members: list[QuotaNode], problems: list[Problem]) -> dict[str, QuotaNode]:
    nodes: dict[str, QuotaNode] = {}
    for node in members:
        first = nodes.setdefault(node.name, node)
        if first is node:
            continue
        message = (
            f'QuotaSubtree {node.source}: duplicate node "{node.name}", which QuotaSubtree '
            f"{first.source} defines too. Rename or remove one."
        )
        problems.extend(Problem(source, message) for source in (first.source, node.source))
        # If both definitions have the same parent, the stricter of their amounts is safe to apply.
        # If the parents differ, no reading is safe, so the node gets a fault.
        # A resource that either omits is zero, so it is left out. An omitted model is free.
        both = [resource for resource in node.amounts if resource in first.amounts]
        stricter = {r: n for r, n in (first.amounts | node.amounts).items() if model_of(r)}
        stricter |= {r: min(first.amounts[r], node.amounts[r]) for r in both}
        nodes[node.name] = replace(
            first,
            amounts=Resources(stricter),
            hard=first.hard or node.hard,
            cpu_unit=node.cpu_unit if node.cpu_unit is CpuUnit.BARE else first.cpu_unit,
            fault=first.fault or node.fault or (message if first.parent != node.parent else ""),
        )
    return nodes


def _means_millicores(
    members: list[QuotaNode], root: str, sound: set[str], problems: list[Problem]
) -> bool:
    """Return whether bare integers are millicores, as the first users of ibm.com/v1 wrote them."""
    belonging = (node for node in members if node.name in sound or node.last_parent is not None)
    if any(node.cpu_unit is CpuUnit.MILLICORES for node in belonging):
        return True
    bare = [node for node in members if node.cpu_unit is CpuUnit.BARE]
    large = next((n for n in bare if n.name == root and n.amounts[CPU] >= 1000 * 1000), None)
    # One node that writes a real quantity, such as 500m, makes the tree's bare integers mean cores.
    # Ignore broken and duplicate nodes here, or one typo could raise every limit a thousandfold.
    deciding = sound - {node.name for node in bare}
    if not large or any(n.cpu_unit is CpuUnit.QUANTITY and n.name in deciding for n in members):
        return False
    message = (
        f'QuotaSubtree {large.source}: CPU amounts in tree "{large.tree}" are read as millicores, '
        f"because all are bare integers and the root has 1000 or more. To mean cores, set the "
        f"annotation gpu-spawner/cpu-unit: cores."
    )
    problems.append(Problem(large.source, message, warning=True))
    return True


def _in_millicores(node: QuotaNode) -> QuotaNode:
    if node.cpu_unit is not CpuUnit.BARE:
        return node
    return replace(node, amounts=Resources({**node.amounts, CPU: node.amounts[CPU] // 1000}))


def overcommitted(tree: Tree) -> Iterator[Problem]:
    """Warn of each node that has less of a resource than its children are guaranteed in all."""
    promised: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for node in tree.nodes.values():
        if not node.fault:
            promised[node.parent].update(node.amounts)
    for parent in tree.nodes.values():
        for resource, amount in promised[parent.name].items():
            over = amount > parent.amounts[resource] and tree.counts(parent, resource)
            if over and not parent.fault:
                wanted, has = (
                    format_amount(resource, n) for n in (amount, parent.amounts[resource])
                )
                message = (
                    f'QuotaSubtree {parent.source}: the guarantees under "{parent.name}" add up to '
                    f"{wanted} {resource}, but it has {has}, so they cannot all be kept. "
                    f'Lower them, or raise "{parent.name}" to {wanted}.'
                )
                yield Problem(parent.source, message, warning=True)


def unsupplied(tree: Tree, supplied: Set[str]) -> Iterator[Problem]:
    """Warn of each resource that the tree limits, and that the cluster does not have."""
    known = supplied | _ON_EVERY_NODE
    models = {resource.lower() for resource in known if model_of(resource)}
    sources: dict[str, str] = {}
    for node in tree.nodes.values():
        for resource in sorted(node.amounts.keys() - known):
            if not (model_of(resource) and resource.lower() in models):
                sources.setdefault(resource, node.source)
    for resource, source in sources.items():
        alike = {one for one in known if bool(model_of(one)) == bool(model_of(resource))}
        devices = ", ".join(sorted(filter(is_extended, alike)))
        fix = f" Remove it, or use one of: {devices}." if devices else " Correct or remove it."
        message = (
            f'QuotaSubtree {source}: no node or pool has "{resource}", so the quota on it in tree '
            f'"{tree.name}" limits nothing.{suggest(resource, alike) or fix}'
        )
        yield Problem(source, message, warning=True)
