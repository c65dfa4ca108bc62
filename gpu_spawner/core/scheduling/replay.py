"""Past runs, put through the dispatcher's own pass in virtual time, and figures on their waits.

Times are in seconds, from any origin.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush
from random import Random
from statistics import fmean
from typing import Literal, NamedTuple

from gpu_spawner.core.fit.default_scoring import choose_node
from gpu_spawner.core.fit.room import Spot
from gpu_spawner.core.model.budget import Spending
from gpu_spawner.core.model.cluster import Membership, Pod
from gpu_spawner.core.model.constraints import Placement, Taint, Toleration
from gpu_spawner.core.model.dra import DeviceKind, cards_on
from gpu_spawner.core.model.gpus import NVIDIA, GpuNeed, names_on
from gpu_spawner.core.model.reservation import WEEK
from gpu_spawner.core.model.resources import CPU, MEMORY, NOTHING, POD_SLOT, PODS, Resources, total
from gpu_spawner.core.model.verdict import Verdict
from gpu_spawner.core.model.workload import (
    Admission,
    Phase,
    PodSet,
    Queueing,
    Request,
    Submitter,
    Workload,
)
from gpu_spawner.core.quota.owner import TEAM_LABEL, RecentUse
from gpu_spawner.core.quota.tree import DEFAULT_TEAM
from gpu_spawner.core.scheduling.admission.allocations import Allocations
from gpu_spawner.core.scheduling.admission.budgets import Budgets, metered
from gpu_spawner.core.scheduling.admission.judge import judge
from gpu_spawner.core.scheduling.order.fair_share import use_at
from gpu_spawner.core.scheduling.queries.extension import STEP, extension
from gpu_spawner.core.scheduling.scheduling_pass import Line
from gpu_spawner.core.scheduling.state.cluster_state import Allocation, Changes, ClusterState
from gpu_spawner.core.scheduling.state.dra import ResolvedClaims
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.core.scheduling.time_limits import HANDOVER, SHUTDOWN

_NAMESPACE = "replay"
# To the pass, a time of 0 means "never".
_FIRST_SUBMISSION = 1
_LONGEST_PERIOD = 5 * WEEK  # of a budget

Kind = Literal["notebook", "job", "wrapper", "model"]


@dataclass(frozen=True, slots=True)
class Run:
    name: str
    submitted: float
    duration: float  # how long it runs if nothing stops it
    gpus: int
    user: str = ""
    team: str = ""
    models: tuple[str, ...] = ()  # any of these will do; empty allows every model
    cpu: int = 0  # millicores
    memory: int = 0  # bytes
    pods: int = 1  # which share those amounts, and start together
    spare: bool = False
    resource: str = ""  # of its GPUs, where the cluster has several
    gpu_memory: int = 0  # the least MiB of each GPU
    whole_cards: bool = False
    priority: int = 0
    time_limit: float | None = None  # its own, beside any in the settings
    extended: bool = False  # whether it was given more time, if it ran for longer than that
    first_submitted: float | None = None  # sets its place in line, if it has been there before
    kind: Kind = "job"  # decides which time limits in the settings it has
    requeues: bool = True  # whether it runs again after an eviction

    @property
    def in_line_since(self) -> float:
        """The time that sets its place."""
        first = self.first_submitted
        return self.submitted if first is None else min(first, self.submitted)


@dataclass(frozen=True, slots=True)
class Stint:
    """A time for which a run had a node."""

    node: str  # of its first pod
    start: float
    end: float


@dataclass(slots=True)
class Result:
    """What became of one run. Each stint but the last ended in an eviction."""

    run: Run
    stints: list[Stint] = field(default_factory=list)
    cut_short: bool = False  # by a time limit, a budget, or an end before a window
    evicted: bool = False
    verdict: Verdict | None = None  # why it never started

    @property
    def held(self) -> float:
        """How long it had its GPUs."""
        return sum(stint.end - stint.start for stint in self.stints)

    @property
    def wait(self) -> float | None:
        """All its time in line, or None if it never started."""
        if not self.stints:
            return None
        joined = (self.run.submitted, *(stint.end for stint in self.stints))
        return sum(stint.start - since for stint, since in zip(self.stints, joined, strict=False))


def replay(
    snapshot: Snapshot,
    runs: Sequence[Run],
    *,
    reclaim_notice: float = 60,
    seed: int = 0,
    progress: Callable[[int], object] = lambda started: None,
) -> list[Result]:
    """Return what becomes of each run, in the order given.

    `seed` settles the scheduler's ties between nodes. `progress` is told how many have started.
    """
    engine = _Engine(snapshot, runs, reclaim_notice, Random(seed))
    while engine.advance():
        progress(engine.started)
    return engine.finish()


class _Engine:
    """The clock of a replay, and what the dispatcher and the kubelets do between passes."""

    def __init__(
        self, snapshot: Snapshot, runs: Sequence[Run], notice: float, chance: Random
    ) -> None:
        self.started = 0
        origin = min((run.in_line_since for run in runs), default=0) - _FIRST_SUBMISSION
        # Weekly windows and budgets go by the calendar, so then the clock is set to the real time.
        origin = min(origin, 0) if snapshot.reservations or snapshot.budgets else origin
        self._reservations = [replace(r, start=r.start - origin) for r in snapshot.reservations]
        # A budget that was saved from a cluster is younger than the runs, and partly spent.
        self._budgets = [
            replace(one, created=0, until=one.until - origin, spending=Spending())
            for one in snapshot.budgets
        ]
        self._cluster = _VirtualCluster(
            replace(snapshot, reservations=self._reservations, budgets=self._budgets)
        )
        self._notice, self._chance = notice, chance
        submitted = [
            self._cluster.workload_for(run, number, run.in_line_since - origin)
            for number, run in enumerate(runs)
        ]
        self._submitted = {workload.key: workload for workload in submitted}
        self._results = {one.key: Result(run) for one, run in zip(submitted, runs, strict=True)}
        self._arrivals = {key: one.run.submitted - origin for key, one in self._results.items()}
        self._to_come = sorted(self._arrivals, key=self._arrivals.__getitem__)[::-1]
        self._come_in_order = len({run.priority for run in runs}) < 2 and all(
            run.in_line_since == run.submitted for run in runs
        )
        self._ends: list[tuple[float, str]] = []  # a heap
        self._stopping: list[tuple[float, str]] = []  # when evicted spare runs' pods go, in order
        self._on_notice: set[str] = set()
        self._cut: set[str] = set()  # running with less time than they need, because of a budget
        self._preempting: set[str] = set()
        closes = (r.start + (r.length if r.length < math.inf else 0) for r in self._reservations)
        self._last_first = max(closes, default=0)  # when the last of the first windows closes
        self._now = self._last_event = 0.0
        self._last: Line | None = None
        self._due = math.inf  # when a pass could decide otherwise, though nothing came or went

    def advance(self) -> bool:
        """Make a pass at the next moment at which anything can happen, if there is one."""
        arrival = self._arrivals[self._to_come[-1]] if self._to_come else math.inf
        leaves = min((*self._ends[:1], *self._stopping[:1]), default=(math.inf, ""))[0]
        now = min(arrival, leaves, self._due)
        if now == math.inf:
            return False
        is_needed = now >= min(self._due, leaves)
        self._now = now
        while self._stopping and self._stopping[0][0] <= now:
            self._cluster.delete_pods(self._stopping.pop(0)[1])
        while self._ends and self._ends[0][0] <= now:
            if not self._runs_on(key := heappop(self._ends)[1]):
                self._cluster.delete(key)
            self._last_event = now
        while self._to_come and self._arrivals[self._to_come[-1]] <= now:
            is_needed |= self._submit(self._submitted[self._to_come.pop()])
            self._last_event = now
        if is_needed:
            self._make_pass()
        return True

    def finish(self) -> list[Result]:
        for key, verdict in Line(self._cluster.state(), self._now).finish().verdicts.items():
            self._results[key].verdict = verdict
        return list(self._results.values())

    def _make_pass(self) -> None:
        state, now, self._due = self._cluster.state(), self._now, math.inf
        has_work = state.waiting or state.spare_waiting or state.spare
        line = self._last = Line(state, now).decide() if has_work else None
        if line:
            self._follow(line)
            self._wake_at_next_window(state.calendar.next_edge(now))
        if state.snapshot.half_life:
            # A run that has just started may end before the next pass, and must be on record.
            self._cluster.meter(now, line.recent_use if line and not line.admitted else None)
        victims = line.victims if line else {}
        self._give_notice({key: one for key, one in victims.items() if key not in state.spare})
        if line and state.spare:
            sure = (key for key, one in victims.items() if one.phase is Phase.PREEMPTING)
            for key in sorted(state.spare.keys() & {*sure, *line.spare.endings}):
                self._evict(key, grace=SHUTDOWN)
            self._wait_until(line.spare.due)
        if self._budgets:
            self._keep_budgets(line)

    def _keep_budgets(self, line: Line | None) -> None:
        """Meter them, and turn away each server that has no hours left. Other work waits."""
        self._cluster.meter_budgets(self._now)
        if not line:
            return
        budgets = Budgets(state := self._cluster.state(), self._now)
        for waiter in state.waiting:
            result = self._results[waiter.workload.key]
            if result.run.kind == "notebook" and (held := budgets.choice(waiter).held):
                result.verdict, self._due = held, self._now
                self._cluster.delete(waiter.workload.key)
        # After one whole period in which nothing has happened, only a budget's end could help.
        ends = (one.until for one in self._budgets if one.until > self._now)
        may_help = budgets.due <= self._last_event + _LONGEST_PERIOD
        if state.waiting:
            self._wait_until(budgets.due if may_help else min(ends, default=math.inf))

    def _runs_on(self, key: str) -> bool:
        """Give more time to a run that a budget has cut short, if there are hours again."""
        if key not in self._cut:
            return False
        state, result, workload = (
            self._cluster.state(),
            self._results[key],
            self._cluster.workloads[key],
        )
        had, in_full = workload.request.time_limit or 0, self._submitted[key].request.time_limit
        added = 0
        if Budgets(state, self._now).more_time(key) >= HANDOVER:
            most = min(STEP, (in_full or math.inf) - had)
            added = extension(Line(state, self._now).finish(), key, int(most)).added
        length, stint = min(had + added, result.run.duration), result.stints[-1]
        if not added or length == result.run.duration:
            self._cut.remove(key)
        if added:
            self._cluster.write(workload.with_request(time_limit=had + added))
            heappush(self._ends, (workload.admission.admitted_at + length, key))
            result.stints[-1] = replace(stint, end=stint.start + length)
            result.cut_short = length < result.run.duration
        return bool(added)

    def _submit(self, workload: Workload) -> bool:
        """Put a run in line or refuse it, and return whether a pass could decide anything new."""
        state = self._cluster.rules
        if not state.feasible.could_start(shape := state.shape_of(workload)):
            self._results[workload.key].verdict = judge(Allocations(state, self._now), workload)
            return False
        self._cluster.write(workload)
        last, snapshot = self._last, state.snapshot
        if not last or snapshot.reclaim or snapshot.budgets or not snapshot.settings.steers:
            return True
        may_reorder = snapshot.half_life or snapshot.forest.trees or snapshot.reservations
        if may_reorder or not self._come_in_order:
            return not last.state.room_filter.without_room(last.state.room, (shape,))
        # It is last in line, so it can have only what the last pass left over.
        return last.allocations.has_room(shape)

    def _follow(self, line: Line) -> None:
        # In a cluster the line goes on without such a workload, but here that would skew figures.
        for error in line.errors.values():
            raise error
        for allocation, spots in self._bindings(line):
            self._start(allocation, spots, line.verdicts[allocation.workload.key])
        for key in self._preempting ^ line.preempting:
            if (workload := self._cluster.workloads.get(key)) and workload.phase.in_line:
                phase = Phase.PREEMPTING if key in line.preempting else Phase.WAITING
                spots = line.allocation_of(key).spots if key in line.clearing else ()
                held = Admission(nodes=tuple(spot.node for spot in spots))
                self._write(replace(workload, phase=phase, admission=held))
        self._preempting = line.preempting

    def _wake_at_next_window(self, edge: float) -> None:
        """Ask for a pass then, unless two weeks have gone by with nothing else to come."""
        last_chance = max(self._last_event, self._last_first) + 2 * WEEK
        if self._ends or self._to_come or edge <= last_chance:
            self._wait_until(edge)

    def _bindings(self, line: Line) -> Iterator[tuple[Allocation, Sequence[Spot]]]:
        """Yield where kube-scheduler puts each pod. One that it has no room for stays in line."""
        admitted = [line.allocation_of(workload.key) for workload in line.admitted]
        if line.state.snapshot.settings.steers or not admitted:
            yield from ((one, one.spots) for one in admitted)
            return
        room = line.state.room.copy()
        room.take(spot for one in line.state.spare.values() for spot in one.spots)
        for one in admitted:
            pods = [
                pod for pod in line.flavors[one.workload.key].pod_sets for _ in range(pod.count)
            ]
            left, spots = room.copy() if len(pods) > 1 else room, []
            for pod in pods:
                if node := choose_node(left, pod, self._chance):
                    spots.append(Spot(node, pod.requests))
                    left.take(spots[-1:])
            if len(spots) == len(pods):
                room = left
                yield one, spots
            if {spot.node for spot in spots} != {spot.node for spot in one.spots}:
                self._due = self._now

    def _start(self, allocation: Allocation, spots: Sequence[Spot], verdict: Verdict) -> None:
        # The allocation has it as it was admitted, with its model's affinity and quota.
        workload, result = allocation.workload, self._results[allocation.workload.key]
        if given := verdict.time_given:
            workload = workload.with_request(time_limit=given)
            if not verdict.ends_before and given < result.run.duration:
                self._cut.add(workload.key)
        admission = Admission(allocation.owner.leaves, admitted_at=self._now)
        admitted = replace(workload, phase=Phase.RUNNING, admission=admission)
        self._cluster.write(admitted)
        self._cluster.bind(admitted, spots)
        length = min(result.run.duration, workload.request.time_limit or math.inf)
        heappush(self._ends, (self._now + length, workload.key))
        self.started += not result.stints
        start = result.run.submitted + (self._now - self._arrivals[workload.key])
        result.stints.append(Stint(spots[0].node, start, start + length))
        result.cut_short = length < result.run.duration

    def _give_notice(self, victims: Mapping[str, Workload]) -> None:
        running = self._cluster.workloads
        for key in (self._on_notice - victims.keys()) & running.keys():
            self._write(running[key].with_admission(evict_at=None))
        self._on_notice = set(victims)
        for key, preemptor in victims.items():
            if (at := running[key].admission.evict_at) is None:
                self._write(running[key].with_admission(evict_at=self._now + self._notice))
            elif self._wait_until(at) and preemptor.phase is Phase.PREEMPTING:
                self._evict(key)

    def _evict(self, key: str, grace: float = 0) -> None:
        """End a stint. A run that requeues goes back to its place, to run from the start."""
        result, began = self._results[key], self._cluster.workloads[key].admission.admitted_at
        end = self._now + grace
        if not result.run.requeues:
            end = min(end, *(at for at, other in self._ends if other == key))
        stint, result.evicted = result.stints[-1], True
        result.stints[-1] = replace(stint, end=stint.start + end - began)
        self._ends = sorted(one for one in self._ends if one[1] != key)
        self._on_notice.discard(key)
        self._cut.discard(key)
        if not result.run.requeues:
            heappush(self._ends, (end, key))
            return
        if grace:
            self._stopping.append((end, key))
        self._cluster.delete_pods(key, gone_by=end if grace else 0)
        self._write(self._submitted[key].with_queueing(was_evicted=True))

    def _write(self, workload: Workload) -> None:
        """Store a workload. As in a cluster, each write brings another pass."""
        self._cluster.write(workload)
        self._due = self._now

    def _wait_until(self, deadline: float) -> bool:
        """Return whether the deadline has come. If not, ask for a pass when it does."""
        if deadline > self._now:
            self._due = min(self._due, deadline)
        return deadline <= self._now


class _VirtualCluster:
    """Takes writes as an API server would, and gives the state that a dispatcher would have.

    It has the snapshot's present nodes and never any more. A run has no namespace, so rules
    and quotas for namespaces are left out.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._pods = {pod.key: pod for pod in lasting_pods(snapshot)}
        self.workloads: dict[str, Workload] = {}
        self._changed_pods: dict[str, Pod | None] = {}
        self._changed_workloads: dict[str, Workload | None] = {}
        self._recent_use, self._budgets = RecentUse(), snapshot.budgets
        self._state = ClusterState(
            replace(
                snapshot,
                pods=list(self._pods.values()),
                workloads=(),
                resolved_claims=ResolvedClaims(),
                dra_resources=frozenset(),
                pools=(),
                namespace_quotas=(),
                recent_use=self._recent_use,
                settings=replace(
                    snapshot.settings,
                    pools=(),
                    pools_complete=True,
                    namespaces={},
                    strict_namespaces=False,
                    trusted_user_namespaces=(_NAMESPACE,),
                ),
            )
        )
        self.rules = self._state  # with no work, for what does not depend on any
        self._supplies = _supplies(snapshot)

    def workload_for(self, run: Run, number: int, created: float) -> Workload:
        """Return a run as a workload. Names may repeat, so its number names it and breaks ties."""
        named = [one for name in run.models if (one := self._supplies.get(name.lower()))]
        own = self._supplies.get(run.resource) or self._supplies[""]
        resource = named[0].resource if named else own.resource
        kinds = [one.kind for one in named if one.kind] if len(named) == 1 else []
        # It ran on these models, so it must have tolerated any taint that all their nodes have.
        taints = sorted({(t.key, t.value, t.effect) for one in named for t in one.taints})
        placement = Placement(tuple(Toleration(k, "Equal", v, effect) for k, v, effect in taints))
        need = GpuNeed(run.models, run.gpu_memory, whole=run.whole_cards) if run.gpus else GpuNeed()
        rest = Resources({CPU: run.cpu // run.pods, MEMORY: run.memory // run.pods}).positive()
        each, larger = divmod(run.gpus, run.pods)
        # As `claimed`, its GPUs may come from a DRA driver as well as from a device plugin.
        pod_sets = tuple(
            PodSet(
                Resources(dict.fromkeys((resource, *kinds), gpus)).positive() + rest + POD_SLOT,
                count,
                placement,
                claimed=Resources({resource: gpus}).positive(),
                need=need,
            )
            for gpus, count in ((each + 1, larger), (each, run.pods - larger))
            if count
        )
        snapshot = self._state.snapshot
        usual = None if run.kind == "wrapper" else snapshot.settings.time_limit_for(run.team)
        return Workload(
            _NAMESPACE,
            str(number),
            Request(
                pod_sets,
                total(pods.requests * pods.count for pods in pod_sets),
                priority=run.priority,
                time_limit=_time_limit(run, snapshot),
                # A server's user is offered the time that a budget has left, and takes it.
                flexible=run.kind == "notebook" or run.time_limit in (None, usual),
                spare=run.spare,
            ),
            Submitter(run.user, {TEAM_LABEL: run.team} if run.team else {}),
            queueing=Queueing(created=created, arrival=number),
            exists=run.kind == "model",
        )

    def write(self, workload: Workload) -> None:
        self.workloads[workload.key] = self._changed_workloads[workload.key] = workload

    def bind(self, workload: Workload, spots: Sequence[Spot]) -> None:
        """Give a workload its running pods."""
        member = Membership(workload.name, teams=workload.admission.teams)
        # Only their number and their sum matter, so the first on a node holds the room of all.
        pods = (
            (node, NOTHING if later else requests)
            for node, requests in spots
            for later in range(requests[PODS])
        )
        for number, (node, requests) in enumerate(pods):
            pod = Pod(
                workload.namespace, f"{workload.name}-{number}", requests, node, member=member
            )
            self._pods[pod.key] = self._changed_pods[pod.key] = pod

    def delete(self, key: str) -> None:
        """Delete a workload and its pods."""
        del self.workloads[key]
        self._changed_workloads[key] = None
        self.delete_pods(key)

    def delete_pods(self, key: str, gone_by: float = 0) -> None:
        """Delete a workload's pods, or with `gone_by` have them begin to shut down."""
        number = 0
        while pod := self._pods.pop(f"{key}-{number}", None):
            self._changed_pods[pod.key], number = None, number + 1
            if gone_by:
                leaving = replace(pod, terminating=True, gone_by=gone_by)
                self._pods[pod.key] = self._changed_pods[pod.key] = leaving

    def meter(self, now: float, current: RecentUse | None) -> None:
        """Keep fair share's sums, as the dispatcher does. Give `current` if a pass has them."""
        self._recent_use = current or use_at(now, (state := self.state()).snapshot, state.running)

    def meter_budgets(self, now: float) -> None:
        state = self.state()
        self._budgets = [metered(state, one, now) for one in self._budgets]

    def state(self) -> ClusterState:
        pods, workloads = list(self._pods.values()), list(self.workloads.values())
        snapshot = replace(
            self._state.snapshot,
            pods=pods,
            workloads=workloads,
            recent_use=self._recent_use,
            budgets=self._budgets,
        )
        changes = Changes(self._changed_pods, self._changed_workloads)
        self._state = self._state.after(snapshot, changes)
        self._changed_pods, self._changed_workloads = {}, {}
        return self._state


def lasting_pods(snapshot: Snapshot) -> list[Pod]:
    """Return the pods that hold their room throughout a replay. Runs replace the queued work."""
    bound = (pod for pod in snapshot.pods if pod.node)
    return [pod for pod in bound if not (pod.member or pod.finished or pod.terminating)]


def _time_limit(run: Run, snapshot: Snapshot) -> float | None:
    """Return the lower of its own limit and the settings'. Only its own can have been extended."""
    settings = snapshot.settings
    if run.kind == "wrapper":
        most = settings.max_batch_time_limit if run.time_limit else snapshot.default_batch_limit
    else:
        most = settings.time_limit_for(run.team) or 0 if run.gpus and run.kind != "model" else 0
    if not run.time_limit or 0 < most < run.time_limit:
        return most or None
    in_all = (run.kind != "wrapper" and settings.max_total_time) or math.inf
    return max(run.time_limit, min(run.duration, in_all)) if run.extended else run.time_limit


class _Supply(NamedTuple):
    """What a pod needs in order to get one model."""

    resource: str
    taints: frozenset[Taint] = frozenset()  # that all its nodes have
    kind: str = ""  # under which it takes room, if a node has it beside other models


def _supplies(snapshot: Snapshot) -> dict[str, _Supply]:
    """Return the supply of each model and each resource. For "", it is of the commonest GPU."""
    counts = Counter[str]()
    found: dict[str, _Supply] = {}
    for node in snapshot.nodes:
        taints = frozenset(node.in_service().taints)
        for resource, count in snapshot.settings.gpus(node.allocatable).items():
            counts[resource] += count
            for card, labels in cards_on(node.labels, resource).items():
                kind = DeviceKind(resource, card).counted_as if card else ""
                for name in names_on(labels, resource):
                    known = found.get(name) or _Supply(resource, taints)
                    found[name] = _Supply(resource, known.taints & taints, known.kind or kind)
    usual = max(sorted(counts), key=counts.__getitem__, default=NVIDIA)
    return found | {resource: _Supply(resource) for resource in counts} | {"": _Supply(usual)}


@dataclass(frozen=True, slots=True)
class Figures:
    runs: int
    never_started: int
    wait_mean: float  # of those that started
    wait_p95: float
    utilisation: float  # the share of the whole cluster's GPU time that these runs held
    cut_short: int
    evicted: int


@dataclass(frozen=True, slots=True)
class Report:
    overall: Figures
    teams: Mapping[str, Figures]
    gpus: int
    span: float  # from the first submission to the last end, of the runs that started


def report(snapshot: Snapshot, results: Sequence[Result]) -> Report:
    """Return waits and utilisation, overall and by team."""
    gpus = sum(snapshot.settings.gpu_count(node.allocatable) for node in snapshot.nodes)
    started = [result for result in results if result.stints]
    first = min((result.run.submitted for result in started), default=0)
    span = max((result.stints[-1].end for result in started), default=0) - first
    by_team: dict[str, list[Result]] = {}
    for result in results:
        by_team.setdefault(result.run.team or DEFAULT_TEAM, []).append(result)
    teams = {team: _figures(by_team[team], gpus * span) for team in sorted(by_team)}
    return Report(_figures(results, gpus * span), teams, gpus, span)


def _figures(results: Sequence[Result], gpu_time: float) -> Figures:
    waits = sorted(wait for result in results if (wait := result.wait) is not None)
    held = sum(result.held * result.run.gpus for result in results)
    return Figures(
        runs=len(results),
        never_started=len(results) - len(waits),
        wait_mean=fmean(waits) if waits else 0,
        wait_p95=waits[math.ceil(len(waits) * 95 / 100) - 1] if waits else 0,
        utilisation=held / gpu_time if gpu_time else 0,
        cut_short=sum(result.cut_short for result in results),
        evicted=sum(result.evicted for result in results),
    )
