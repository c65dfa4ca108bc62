"""Whose a workload is, and what each owner has used lately.

Quota, fair share, reservations and reports all go by the one answer of `owner_of`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpu_spawner.core.model.cluster import Teams
from gpu_spawner.core.model.settings import NamespaceRule, Settings, covers
from gpu_spawner.core.model.workload import Workload
from gpu_spawner.core.quota.tree import DEFAULT_TEAM, Forest, Tree

# Names the team in every tree that has such a leaf. A tree's own label takes precedence.
TEAM_LABEL = "gpu-spawner/team"

_LONGEST_NAME = 128

HUB_LABEL = "gpu-spawner/hub"


class OwnerKey(NamedTuple):
    """An owner as fair share tells them apart, and stores them."""

    team: str
    namespace: str
    user: str = ""  # empty for work that names nobody

    @property
    def is_vouched_for(self) -> bool:
        """Whether the user is believed. Other names get their namespace, as in `batch/ann`."""
        return bool(self.user) and not self.user.startswith(f"{self.namespace}/")


class Owner(NamedTuple):
    leaves: Teams  # where quota is charged. Empty where there is no tree
    teams: tuple[str, ...]  # those leaves, or with no tree the one team that it names
    key: OwnerKey  # whom fair share charges

    @property
    def team(self) -> str:
        """The teams as one name, for a person to read."""
        return ",".join(self.teams)

    @property
    def quota_team(self) -> str:
        """The same as `team`, but empty where there is no tree."""
        return self.key.team


def owner_of(workload: Workload, forest: Forest, settings: Settings) -> Owner:
    """Return a workload's owner. Admission fixes the team, so relabelling gains nothing."""
    admitted, rule = dict(workload.admission.teams), rule_of(workload, forest, settings)
    # Only the dispatcher can write a wrapper's status. A pod records its teams in an annotation
    # that its tenant could forge, so keep only those that the namespace may use.
    if rule.teams and workload.is_self_reported:
        admitted = {tree: leaf for tree, leaf in admitted.items() if leaf in rule.teams}
    leaves = leaves_for(workload.submitter.labels, rule, forest, admitted)
    teams = tuple(dict.fromkeys(leaf for _, leaf in leaves))
    named = _named_team(workload.submitter.labels, rule)
    key = OwnerKey(",".join(teams), workload.namespace, _user(workload, settings))
    return Owner(leaves, teams or (named,), key)


def rule_of(workload: Workload, forest: Forest, settings: Settings) -> NamespaceRule:
    """Return the teams and the priority that a workload may ask for. A hub checks its own."""
    namespace = workload.namespace
    if listed := settings.listed_rule(namespace):
        return listed
    if not settings.strict_namespaces or is_from_a_hub(workload, settings):
        return NamespaceRule()
    teams = (namespace, DEFAULT_TEAM) if namespace in forest.teams else (DEFAULT_TEAM, namespace)
    return NamespaceRule(tuple(dict.fromkeys(teams)), max_priority=0)


def is_from_a_hub(workload: Workload, settings: Settings) -> bool:
    """Return whether a hub submitted this workload.

    Anybody can write a hub's label, so it counts only where a hub's servers run. There, the chart's
    policy gpu-spawner-hubs keeps it from other authors.
    """
    return HUB_LABEL in workload.submitter.labels and any(
        covers(pattern, workload.namespace) for pattern in settings.hub_namespaces
    )


def leaves_of(team: str, forest: Forest) -> Teams:
    """Return where work that names this team is charged."""
    return leaves_for({TEAM_LABEL: team}, NamespaceRule(), forest, {})


def leaves_for(
    labels: Mapping[str, str], rule: NamespaceRule, forest: Forest, admitted: Mapping[str, str]
) -> Teams:
    """Return a leaf in each binding tree, even a missing one, and in each stray that names one."""
    leaves = {
        tree.name: admitted.get(tree.name) or _leaf_in(tree, labels, rule)
        for tree in forest.binding
    }
    for tree in forest.trees.values() if len(leaves) < len(forest.trees) else ():
        own = (admitted.get(tree.name), labels.get(tree.name), labels.get(TEAM_LABEL))
        teams = leaves.values() if forest.binding else [_named_team(labels, rule)]
        if tree.stray and (leaf := next((one for one in (*own, *teams) if one in tree.nodes), "")):
            leaves[tree.name] = leaf
    return tuple(sorted(leaves.items()))


def _leaf_in(tree: Tree, labels: Mapping[str, str], rule: NamespaceRule) -> str:
    if named := labels.get(tree.name):
        return named
    choices = (team, *rule.teams) if (team := labels.get(TEAM_LABEL)) else rule.teams
    return next((choice for choice in choices if choice in tree.leaves), DEFAULT_TEAM)


def _named_team(labels: Mapping[str, str], rule: NamespaceRule) -> str:
    """Return the team that work names, for where no tree has a say."""
    return labels.get(TEAM_LABEL) or next(iter(rule.teams), DEFAULT_TEAM)


def _user(workload: Workload, settings: Settings) -> str:
    """Return the user's name. Any author can write any, so an unchecked one gets its namespace."""
    name, namespace = workload.submitter.user[:_LONGEST_NAME], workload.namespace
    if not name or is_from_a_hub(workload, settings) or settings.trusts_users_in(namespace):
        return name
    return f"{namespace}/{name}"


class Use(NamedTuple):
    """One owner's GPU time, which counts for less as it ages."""

    gpu_seconds: float = 0
    gpus: int = 0  # that it holds, and so the rate at which `gpu_seconds` grows
    overdue_gpus: int = 0  # those of them that it got only after a very long wait
    relieved_at: float = 0  # when such work last started or ended


@dataclass(frozen=True, slots=True)
class RecentUse:
    """What fair share remembers: each owner's sum as of one moment, and its rate of growth.

    The sum at any later moment follows from those. So the record changes only when work starts or
    ends, and no run can be counted twice.
    """

    at: float = 0
    half_life: float = 1
    by_owner: Mapping[OwnerKey, Use] = field(default_factory=dict)


def accrued(seconds: float, half_life: float) -> float:
    """Return what one GPU that has been held for the last `seconds` counts for now."""
    rate = math.log(2) / half_life
    return -math.expm1(-rate * max(0, seconds)) / rate
