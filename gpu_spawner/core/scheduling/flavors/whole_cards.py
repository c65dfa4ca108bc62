"""Batch work gets whole cards, where one resource name means a share or a slice on other nodes.

kube-scheduler cannot tell them apart, so such work is given a node affinity as it is admitted.
Work that could never run on the whole cards is left to the shares, as is work that selects them.
"""

from dataclasses import replace
from functools import cached_property, lru_cache

from gpu_spawner.core.fit.nodes import SHAPES_REMEMBERED
from gpu_spawner.core.fit.pod_defaults import as_created
from gpu_spawner.core.fit.room import Room, Vacant
from gpu_spawner.core.model.cluster import Teams
from gpu_spawner.core.model.constraints import Placement
from gpu_spawner.core.model.gpus import model_on, names_on
from gpu_spawner.core.model.resources import BY_MODEL, Resources
from gpu_spawner.core.model.workload import PodSet, Workload
from gpu_spawner.core.quota.ledger import Ledger
from gpu_spawner.core.quota.owner import Owner
from gpu_spawner.core.scaling.growth import Growth
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.core.scheduling.time_limits import is_batch


class WholeCards:
    """Decides which pods are held to whole cards. It holds until nodes or rules change."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        pools = (pool.template for pool in snapshot.growable if pool.maximum)
        nodes = (*snapshot.nodes, *pools) if snapshot.sets_model_affinity else ()
        self._nodes = [node.in_service() for node in nodes]
        found = {
            (resource, model_on(node.labels, resource).whole)
            for node in self._nodes
            for resource in snapshot.settings.gpus(node.allocatable)
        }
        # The resources that are whole cards on some nodes, and parts of one on others.
        self.mixed = {resource for resource, whole in found if whole and (resource, False) in found}
        self._has_a_node = lru_cache(SHAPES_REMEMBERED)(self._find_a_node)
        self._could_run = lru_cache(SHAPES_REMEMBERED)(self._try_to_run)

    def due(self, workload: Workload, owner: Owner) -> tuple[int, ...]:
        """Return the indexes of the workload's pod sets that are to have whole cards."""
        snapshot = self._snapshot
        waits_unattended = workload.phase.in_line and not workload.submitter.needs_confirmation
        if not (self.mixed and waits_unattended and is_batch(workload, snapshot.settings)):
            return ()
        pod_sets = [*workload.request.pod_sets]
        if due := [index for index, pods in enumerate(pod_sets) if pods.need.whole]:
            return tuple(due)
        denied = self._denied(workload, owner.leaves)
        for index, pods in enumerate(pod_sets):
            held = replace(pods, need=replace(pods.need, whole=True, never=denied))
            asked = frozenset(self.mixed.intersection(pods.requests.positive()))
            # Pods that give a least memory have said how much of a card is enough.
            may_be_held = asked and pods.takes_affinity and not pods.need.memory
            if may_be_held and self._has_a_node(
                asked, as_created(held, snapshot.settings).placement
            ):
                pod_sets[index] = held
                due.append(index)
        # Several shares are no substitute for several cards, even if no node has that many.
        if any(self.mixed.intersection(pod_sets[index].placement.several) for index in due):
            return tuple(due)
        if not due or not self._reserving_shares.isdisjoint(owner.teams):
            return ()
        return tuple(due) if self._could_run(snapshot.resolve(workload.namespace, pod_sets)) else ()

    @cached_property
    def _reserving_shares(self) -> set[str]:
        """The teams whose reservations may be kept in shares, which they must be able to use."""
        shares = (
            names_on(node.labels, resource) | {""}
            for node in self._nodes
            for resource in self.mixed
            if node.allocatable[resource] and model_on(node.labels, resource).shared
        )
        names = set[str]().union(*shares)
        return {one.team for one in self._snapshot.reservations if one.model.lower() in names}

    def _denied(self, workload: Workload, leaves: Teams) -> tuple[str, ...]:
        """Return the models of which the team's quota could never cover this workload."""
        forest = self._snapshot.forest
        gpus = self._snapshot.settings.gpu_count(workload.request.demand)
        return tuple(
            model
            for model in forest.models_for(leaves)
            if any(Ledger(forest).shortfalls(leaves, Resources({BY_MODEL + model: gpus})))
        )

    def _find_a_node(self, asked: frozenset[str], placement: Placement) -> bool:
        equipped = (node for node in self._nodes if any(node.allocatable[one] for one in asked))
        return any(node.accepts(placement) for node in equipped)

    def _try_to_run(self, pod_sets: tuple[PodSet, ...]) -> bool:
        if self._room.place(pod_sets) is not None:
            return True
        growth = Growth.at_best(self._snapshot.growable, self._snapshot.settings)
        return bool(growth.plan(self._room, pod_sets))

    @cached_property
    def _room(self) -> Room:
        return Vacant(self._snapshot.nodes, ()).room


def with_whole_cards(workload: Workload, indexes: tuple[int, ...]) -> Workload:
    """Return the workload with these of its pod sets held to whole cards."""
    if not indexes:
        return workload
    pod_sets = tuple(
        replace(pods, need=replace(pods.need, whole=True)) if index in indexes else pods
        for index, pods in enumerate(workload.request.pod_sets)
    )
    return workload.with_request(pod_sets=pod_sets)
