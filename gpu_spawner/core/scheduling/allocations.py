"""Who holds what: room and quota as a snapshot has them, plus what a pass has promised since."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gpu_spawner.core.fit.room import Room, Spot, copies
from gpu_spawner.core.model.cluster import Pod, Teams
from gpu_spawner.core.model.resources import NOTHING, Resources, total
from gpu_spawner.core.model.verdict import Verdict
from gpu_spawner.core.model.workload import Phase, PodSet, Workload
from gpu_spawner.core.quota.ledger import Ledger
from gpu_spawner.core.quota.namespace_quota import NamespaceLedger
from gpu_spawner.core.quota.teams import teams_of
from gpu_spawner.core.scaling.growth import Growth, Plan
from gpu_spawner.core.scheduling.snapshot import Snapshot


@dataclass(frozen=True, slots=True)
class Holding:
    """What one workload would give back by leaving."""

    workload: Workload
    teams: Teams
    charge: Resources
    spots: Sequence[Spot]
    pods: Sequence[Pod] = ()
    unplaced: tuple[PodSet, ...] = ()
    homeless: Sequence[PodSet] = ()  # admitted pods for which no node has room

    @property
    def leaving(self) -> bool:
        """Whether only pods on their way out are left."""
        return self.workload.phase is not Phase.ADMITTED


class Allocations:
    def __init__(self, snapshot: Snapshot, now: float = 0) -> None:
        self.snapshot = snapshot
        self.room = Room(snapshot.nodes, snapshot.pods)
        self.ledger = Ledger(snapshot.forest)
        self.namespaces = NamespaceLedger(snapshot.namespace_quotas)
        self.growth = Growth.at(now, snapshot.growable, snapshot.settings)
        self.new_nodes: dict[str, Counter[str]] = {}  # what each workload adds to each pool
        self.holdings: dict[str, Holding] = {}
        # Why each shape of pods does not fit. Thousands of waiting workloads share a few shapes.
        self.misfits: dict[tuple[PodSet, ...], Verdict] = {}
        self.kept_nodes: set[str] = set()
        self._awaited: set[str] = set()  # present nodes that wait for others to arrive
        self._able: dict[tuple[PodSet, ...], frozenset[str]] = {}
        self._nearest: dict[PodSet, Iterator[str]] = {}
        for workload in sorted(snapshot.workloads, key=lambda workload: workload.admitted_at):
            pods = snapshot.pods_of(workload)
            if workload.phase is Phase.ADMITTED or any(not pod.finished for pod in pods):
                self.hold(workload, pods)
        for pod in snapshot.leftovers:
            if pod.member and not pod.finished:
                name, teams = f"pod/{pod.name}", pod.member.teams
                self.hold(Workload(pod.namespace, name, phase=Phase.ENDED, teams=teams), [pod])

    @cached_property
    def vacant(self) -> Room:
        """The nodes at their best: in service, with nothing on them but DaemonSets."""
        nodes = (node.in_service() for node in self.snapshot.nodes)
        return Room(nodes, (pod for pod in self.snapshot.pods if pod.resident))

    def able_nodes(self, pod_sets: tuple[PodSet, ...]) -> frozenset[str]:
        """The nodes in service that could hold one of these pods, once others have left."""
        if pod_sets not in self._able:
            self._able[pod_sets] = frozenset(
                name
                for pods in pod_sets
                for name in self.room.usable(pods, self.vacant.candidates(pods))
                if copies(pods.requests, self.vacant.free(pods)[name])
            )
        return self._able[pod_sets]

    def teams(self, workload: Workload) -> Teams:
        return teams_of(workload, self.snapshot.forest, self.snapshot.settings)

    def admit(self, workload: Workload) -> None:
        self.hold(replace(workload, phase=Phase.ADMITTED), ())

    def hold(self, workload: Workload, pods: Sequence[Pod]) -> None:
        """Admitted work holds its room until its pods are bound, and quota until they are gone."""
        live = [pod for pod in pods if not pod.finished]
        charge = total(pod.requests for pod in live)
        spots = [Spot(pod.node, pod.requests) for pod in live if pod.node]
        homeless: list[PodSet] = []
        unplaced: tuple[PodSet, ...] = ()
        if workload.phase is Phase.ADMITTED:
            charge = charge.at_least(workload.demand)
            if unplaced := self.snapshot.resolve(workload.namespace, workload.unplaced(pods)):
                promised, homeless = self._promise_room(workload, unplaced)
                spots += promised
                if not pods:
                    self.namespaces.charge(workload.namespace, self.namespace_demand(workload))
        teams = self.teams(workload)
        self.ledger.charge(teams, charge)
        self.holdings[workload.key] = Holding(
            workload, teams, charge, spots, live, unplaced, homeless
        )

    def _promise_room(
        self, workload: Workload, pod_sets: tuple[PodSet, ...]
    ) -> tuple[list[Spot], list[PodSet]]:
        spots = self.room.place(pod_sets)
        left_over: list[tuple[PodSet, int]] = []
        if spots is None:
            spots, left_over = self.room.fill(pod_sets)
        self.room.take(spots)
        homeless = [replace(pod_set, count=count) for pod_set, count in left_over]
        # An autoscaler is adding nodes for these, which leaves its pools less to give.
        plan = self.growth.plan(self.room, homeless) if homeless else None
        if plan and plan.autoscaled:
            self._grow(workload, plan)
        return spots, homeless

    def await_nodes(self, workload: Workload) -> None:
        """Hold its quota and its part of the new nodes, so that none is bought in vain."""
        plan = self.growth.plan(
            self.room, self.snapshot.resolve(workload.namespace, workload.pod_sets)
        )
        assert plan, "only for a workload that was just judged to need a scale-up"
        self._grow(workload, plan)
        self.room.take(plan.spots)
        self._awaited.update(spot.node for spot in plan.spots)
        self.ledger.charge(self.teams(workload), workload.demand)
        self.namespaces.charge(workload.namespace, self.namespace_demand(workload))

    def _grow(self, workload: Workload, plan: Plan) -> None:
        self.growth.commit(plan)
        if purchases := plan.purchases:
            self.new_nodes[workload.key] = purchases

    def nodes_in_use(self) -> set[str]:
        """Those that run work, or that work is about to be put on."""
        running = {pod.node for pod in self.snapshot.pods if not (pod.resident or pod.finished)}
        promised = {spot.node for holding in self.holdings.values() for spot in holding.spots}
        return running | promised | self._awaited | self.kept_nodes

    def free(self, holding: Holding) -> None:
        self.ledger.refund(holding.teams, holding.charge)
        self.room.give_back(holding.spots)
        self.misfits.clear()

    def restore(self, holding: Holding) -> None:
        """Undo `free`."""
        self.ledger.charge(holding.teams, holding.charge)
        self.room.take(holding.spots)

    def keep_room(self, workload: Workload) -> None:
        """Set room aside on the nodes that are nearest to holding it, so that they drain."""
        for pod_set in self.snapshot.resolve(workload.namespace, workload.pod_sets):
            vacant = self.vacant.free(pod_set)
            remaining = pod_set.count
            for name in self._nearest_nodes(replace(pod_set, count=1)):
                if name not in self.kept_nodes:
                    count = min(remaining, copies(pod_set.requests, vacant[name]))
                    self.room.take([Spot(name, pod_set.requests * count)])
                    self.kept_nodes.add(name)
                    if not (remaining := remaining - count):
                        break

    def _nearest_nodes(self, pod: PodSet) -> Iterator[str]:
        if pod not in self._nearest:
            free, resources = self.room.free(pod), pod.requests.scarcest_first()

            def lack(name: str) -> tuple[list[int], str]:
                return [max(0, pod.requests[r] - free[name].get(r, 0)) for r in resources], name

            self._nearest[pod] = iter(sorted(self.able_nodes((pod,)), key=lack))
        return self._nearest[pod]

    def namespace_demand(self, workload: Workload) -> Resources:
        """What a ResourceQuota would count for it."""
        if workload.exists or not self.namespaces.limits(workload.namespace):
            return NOTHING
        limits = total(pod_set.limits * pod_set.count for pod_set in workload.pod_sets)
        return workload.demand + Resources({f"limits.{name}": n for name, n in limits.items()})
