"""Whether a workload may ask for what it asks, whatever is free."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum

from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.spelling import suggest
from gpu_spawner.core.model.verdict import Fault
from gpu_spawner.core.model.workload import Item, Workload
from gpu_spawner.core.quota.owner import TEAM_LABEL, is_from_a_hub, leaves_for, rule_of
from gpu_spawner.core.quota.tree import DEFAULT_TEAM, Forest, Tree

# What we believe in our own namespace, and what the chart runs with. Each is "Kind/name".
_OURS = frozenset(
    {
        "ConfigMap/gpu-spawner",
        "ConfigMap/gpu-spawner-deleted-users",
        "ConfigMap/gpu-spawner-history",
        "ConfigMap/gpu-spawner-hub-reports",
        "ConfigMap/gpu-spawner-line",
        "ConfigMap/gpu-spawner-pools",
        "ConfigMap/gpu-spawner-use",
        "ConfigMap/servingruntimes-config",
        "Lease/gpu-spawner",
        "Secret/gpu-spawner-webhook",
        "Secret/hub",  # Zero to JupyterHub's, with which one could act as the hub
        "ServiceAccount/gpu-spawner-dispatcher",
        "ServiceAccount/gpu-spawner-webhook",
    }
)
_ITEMS = "spec.resources.GenericItems"

_OR_ASK = "or ask an admin to allow it in the setting `namespaces`."


class Allows(StrEnum):
    """Which wrappers may run in our own namespace."""

    NOTHING = "nothing"
    LABELLED_SERVERS = "labelled-servers"  # as below, but only with a hub's label
    SERVERS = "servers"  # one Pod to a wrapper, as a hub sends
    ANY_WORK = "any-work"


@dataclass(frozen=True, slots=True)
class OwnNamespace:
    """The namespace that has the settings and the Lease, where a wrapper could take our rights."""

    name: str
    allows: Allows
    credentials: frozenset[str] = frozenset()  # the dispatcher's account, as Kind/name

    def objection(self, workload: Workload, from_a_hub: bool) -> str:
        """Return why this workload may not run, or "". A gated pod has no items, and is let be."""
        if workload.namespace != self.name or not workload.request.items:
            return ""
        kinds = [(item.api_version, item.kind) for item in workload.request.items]
        unlabelled = self.allows is Allows.LABELLED_SERVERS and not from_a_hub
        if self.allows is Allows.NOTHING or unlabelled:
            return (
                f'metadata.namespace: "{self.name}" is the queue\'s own namespace. Submit this in '
                f"another. If a hub's servers run here, an admin must start the dispatcher with "
                f"--namespace={self.name}."
            )
        if self.allows is not Allows.ANY_WORK and kinds != [("v1", "Pod")]:
            return (
                f'{_ITEMS}: "{self.name}" is the queue\'s own namespace, where a wrapper may hold '
                f"only one Pod, as a hub's does. Submit this in another namespace."
            )
        found = (self._uses_ours(item, index) for index, item in enumerate(workload.request.items))
        return next(filter(None, found), "")

    def _uses_ours(self, item: Item, index: int) -> str:
        where, ours = f"{_ITEMS}[{index}].generictemplate", _OURS | self.credentials
        if item.key in ours:
            return f"{where}.metadata.name: {item.key} belongs to the queue. Choose another name."
        for used, field in item.credentials:
            if used in ours:
                return (
                    f"{where}{field}: {used} is the queue's own, and no wrapper in namespace "
                    f"{self.name} may use it. Give this work one of its own."
                )
        return ""


def find_fault(
    workload: Workload, forest: Forest, settings: Settings, own: OwnNamespace | None = None
) -> Fault | None:
    """Return what makes the workload invalid, or None."""
    text = (
        workload.request.fault
        or (own and own.objection(workload, is_from_a_hub(workload, settings)))
        or _bad_item(workload, settings)
        or _bad_team_or_priority(workload, forest, settings)
    )
    return Fault(text) if text else None


def _bad_item(workload: Workload, settings: Settings) -> str:
    for index, item in enumerate(workload.request.items):
        where = f"{_ITEMS}[{index}].generictemplate"
        if f"{item.api_version}/{item.kind}" not in settings.allowed_kinds:
            return (
                f"{where}: {item.api_version}/{item.kind} is not an allowed kind. Remove it, or "
                f"ask an admin to add it to the setting allowedKinds."
            )
        if item.namespace not in ("", workload.namespace):
            return (
                f'{where}.metadata.namespace: "{item.namespace}" is not the wrapper\'s own '
                f'namespace. Write "{workload.namespace}" or leave it out.'
            )
        if item.fault:
            return item.fault
    return ""


def _bad_team_or_priority(workload: Workload, forest: Forest, settings: Settings) -> str:
    rule, labels = rule_of(workload, forest, settings), workload.submitter.labels
    namespace, priority = workload.namespace, workload.request.priority
    if rule.max_priority is not None and priority > rule.max_priority:
        return (
            f"spec.priority: {priority} is more than namespace {namespace} may claim. "
            f"Use {rule.max_priority} or less, {_OR_ASK}"
        )
    leaves = dict(leaves_for(labels, rule, forest, {}))
    # A label that is only named like a stray tree, such as `app`, names no team.
    by_tree = [leaf for tree, leaf in leaves.items() if labels.get(tree) == leaf]
    team = labels.get(TEAM_LABEL)
    for named in filter(None, (team, *by_tree)):
        if rule.teams and named not in rule.teams:
            usable = [one for one in rule.teams if one in forest.teams] or rule.teams
            return (
                f'Namespace {namespace} may not use team "{named}". '
                f"Use {' or '.join(usable)}, {_OR_ASK}"
            )
    # A mistyped team must not fall through to `default`, which the namespace may be denied.
    implied = () if by_tree or DEFAULT_TEAM in rule.teams else rule.teams
    wanted = (team,) if team else implied
    if wanted and forest.binding and forest.teams.isdisjoint(wanted):
        return f'No quota tree has a team "{wanted[0]}".{_choices(wanted[0], forest.teams)}'
    faults = (_bad_leaf(forest.trees[tree], leaf) for tree, leaf in leaves.items())
    return next(filter(None, faults), "")


def _bad_leaf(tree: Tree, leaf: str) -> str:
    if fault := next((node.fault for node in tree.path(leaf) if node.fault), ""):
        return fault
    if leaf in tree.leaves:
        return ""
    if leaf == DEFAULT_TEAM:
        return (
            f'No team is named for quota tree "{tree.name}", which has no "{DEFAULT_TEAM}" team. '
            f'Set the label "{tree.name}", or ask an admin for a team.'
        )
    problem = "is not a leaf" if leaf in tree.nodes else "does not exist"
    return f'Team "{leaf}" {problem} in quota tree "{tree.name}".{_choices(leaf, tree.leaves)}'


def _choices(name: str, teams: Collection[str]) -> str:
    if not teams:
        return " Ask an admin to check the QuotaSubtrees."
    return suggest(name, teams) or f" Use one of: {', '.join(sorted(teams)[:10])}."
