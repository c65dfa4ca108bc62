"""What the scheduler promises, checked against the world's own sums and not the scheduler's."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from gpu_spawner.core.model.constraints import NOT_READY
from gpu_spawner.core.model.verdict import Outcome
from gpu_spawner.core.scheduling.admission.budgets import accounts
from gpu_spawner.core.scheduling.scheduling_pass import whole_pass
from gpu_spawner.formats.kind import seconds
from tests.simulation.scenario import DAY, HOUR, MINUTE
from tests.simulation.world import BEGINNING, GRACE, NOTICE, OFFER_HOLD, World
from tests.support.manifests import GPU

_REFUSALS = {outcome.value for outcome in Outcome if outcome.refused}


class Broken(AssertionError):
    def __init__(self, promise, detail):
        super().__init__(f"{promise}: {detail}")
        self.promise = promise


def broken_in(scenario):
    """The first promise that is broken, if any is."""
    try:
        World(scenario, Promises()).run()
    except Broken as broken:
        return broken
    except Exception as error:
        return Broken("The pass ends", repr(error))
    return None


@dataclass
class _Run:
    work: object
    models: Counter  # its GPUs
    began: float
    ended: float = math.inf


class Promises:
    def __init__(self):
        self._due = {}  # by key: when it must have started, and the promise that says so
        self._evictions, self._warnings = Counter(), Counter()
        self._bought_for = {}  # by node, until something has run on it
        self._dependable = set()  # the reservations whose GPUs nothing has put at risk
        self._last_pass = None
        self._runs = {}  # by key and attempt
        self._allowed = {}  # by budget: when its hours were set, and what each account had used

    def _check(self, world, holds, promise, detail):
        if not holds:
            raise Broken(promise, f"{detail}, {world.now - BEGINNING:g} s after the beginning")

    def _expect(self, key, by, promise):
        self._due[key] = min((by, promise), self._due.get(key, (math.inf,)))

    # What excuses a promise

    def disturbed(self, world):
        """An admin has acted, or somebody has left."""
        self._due.clear()
        self._evictions.clear()
        self._warnings.clear()
        self._bought_for.clear()

    def failed(self, world):
        self.disturbed(world)
        self._dependable.clear()

    def submitted(self, world, one):
        if _sharing(world, one):
            self.disturbed(world)  # it may take a volume that earlier work was counting on
        if one.work.priority and not one.work.spare:
            self.disturbed(world)

    def reserved(self, world, reservation):
        self.disturbed(world)
        if reservation.node and world.submitted:
            self._dependable.clear()
        healthy = all(NOT_READY not in node.taints for node in world.nodes.values())
        as_drawn = tuple(world.teams.values()) == world.scenario.teams
        if healthy and as_drawn and (reservation.stops or not world.submitted):
            self._dependable.add(reservation.name)

    def budget_changed(self, world, name):
        self.failed(world)
        self._allowed[name] = world.now, self._spent(world, world.budgets[name])

    # After each pass

    def passed(self, quick, whole):
        for error in (*quick.errors.values(), *whole.errors.values()):
            raise error
        if _decisions(quick) != _decisions(whole):
            raise Broken("The quick decision equals the whole pass", _decisions(quick))
        self._last_pass = whole

    def _check_against_no_spare_work(self, whole):
        snapshot = whole.state.snapshot
        spare = {one.key for one in snapshot.workloads if one.request.spare}
        mounting = {one.key for one in snapshot.workloads if one.request.pod_sets[0].claims}
        if spare and spare.isdisjoint(mounting):
            others = [one for one in snapshot.workloads if one.key not in spare]
            pods = [pod for pod in snapshot.pods if pod.owner not in spare]
            without = whole_pass(replace(snapshot, workloads=others, pods=pods), whole.now)
            if _outlook(whole, spare) != _outlook(without, spare):
                raise Broken("Spare work changes nothing for others", _outlook(whole, spare))
            if for_spare := spare & whole.allocations.new_nodes.keys():
                raise Broken("No pool grows for spare work", for_spare)

    def _check_against_stuck_pods(self, world, line):
        leaving = any(pod.gone_by + MINUTE > world.now for pod in line.state.snapshot.pods)
        in_vain = line.clearing and not (line.victims or leaving)
        self._check(world, not in_vain, "Nobody waits for a stuck pod", line.clearing)

    def written(self, world, one, was, line):
        status = one.status
        if status.placed and not was.placed and not one.work.spare:
            labels = (world.nodes[pod.node].labels for pod in one.pods)
            models = Counter([found["nvidia.com/gpu.product"] for found in labels] * one.work.gpus)
            self._runs[one.key, status.requeues] = _Run(one.work, models, world.now)
        if status.canrun and not was.canrun:
            self._admitted(world, one)
        if status.held_until and not was.held_until and one.key in self._due:
            # Its offer is its start, as far as the queue has any say.
            self._due = {k: due for k, due in self._due.items() if k != one.key}
        if status.reclaiming and not was.reclaiming and one.key in line.clearing:
            by = world.now + (OFFER_HOLD if status.held_until else GRACE)
            self._expect(one.key, by, "Spare work holds nobody up for longer than its notice")
        if status.reclaiming:
            self._bought_for.clear()  # a guarantee outranks the work that they were for
        if status.away and not was.away:
            self._due.pop(one.key, None)
        if was.canrun and not status.canrun:
            self._stopped(world, one, line)
        if status.evictat and not was.evictat:
            preemptor = line.victims.get(one.key)
            warning = one.key, status.requeues, preemptor and preemptor.key
            self._warnings[warning] += 1
            once = self._warnings[warning] == 1 or not preemptor
            self._check(world, once, "A warning is given once", warning)
        if status.extension != was.extension and status.extension.added:
            left = _limits(world, one, with_spare=False)
            over = [name for name, spare in left.items() if spare < 0]
            self._check(world, not over, "No time is added beyond a hard limit", one.key)

    def _admitted(self, world, one):
        self._due.pop(one.key, None)
        over = [name for name, spare in _limits(world, one).items() if spare < 0]
        self._check(world, not (over and one.gpus), "No hard limit is passed", over)

    def _stopped(self, world, one, line):
        cause = one.status.reason
        if cause == "preempted":
            self._check(world, one.work.spare, "Only spare work goes with no warning", one.key)
        if cause == "preempted" and one.key not in line.victims:
            stuck = any(pod.unschedulable for pod in line.state.snapshot.pods)
            paid = any(pod.node.startswith("pool") for pod in one.pods)
            self._check(world, stuck or paid, "Spare work is evicted for a reason", one.key)
        elif cause in ("reclaimed", "preempted"):
            preemptor = line.victims[one.key].key
            run = world.submitted[preemptor].status.requeues if one.work.spare else 0
            self._evictions[one.key, preemptor, run] += 1
            once = self._evictions[one.key, preemptor, run] == 1
            self._check(world, once, "Nothing is evicted twice for one preemptor", one.key)
            by = world.now + NOTICE + 4 * MINUTE
            self._expect(preemptor, by, "Somebody starts in the room of what is evicted")
        elif cause == "reserved":
            named = (
                r for r in world.reservations if f"Reservation {r.name}." in one.status.message
            )
            own = next(named).team == one.work.team and one.gpus and not world.teams
            self._check(world, not own, "A reservation does not evict its own team", one.key)
        elif cause == "over-budget":
            self._check(world, _budgets(world, one.work), "Only a budget's work is cut", one.key)
        elif cause == "unschedulable":
            self.failed(world)

    def unschedulable(self, world, one):
        """Unsteered, the scheduler may give the room of one new pod to another."""
        is_ours = world.scenario.steers and all(o.gpus for o in world.submitted.values())
        is_ours = is_ours and all(o.work.pods == 1 for o in world.submitted.values())
        self._check(world, not is_ours, "No node is over-committed", one.key)
        self.failed(world)

    def mounted(self, world, one, node):
        held_on = {pod.node for other in _sharing(world, one) for pod in other.pods if pod.node}
        allowed = {node} if one.work.volume == "disk" else set()
        self._check(world, held_on <= allowed, "No pod hangs for a volume", one.key)

    def switching(self, world, one):
        self._expect(one.key, world.now + OFFER_HOLD, "A confirmed switch is kept")

    def bought(self, node, buyers):
        self._bought_for[node] = buyers

    def given_back(self, world, node):
        waiting = {one.key for one in _ready(world) if not one.status.missed}
        in_vain = waiting.intersection(self._bought_for.pop(node, ()))
        self._check(world, not in_vain, "A pool grows only for work that gets the node", in_vain)

    def class_began(self, world, reservation):
        if reservation.name not in self._dependable:
            return
        team = [one for one in world.submitted.values() if one.work.team == reservation.team]
        waiting = [one for one in team if f"student-{reservation.name}" in one.key]
        waiting = [one for one in waiting if one.status.reason != "needs-scale-up"]
        waiting = [one.key for one in waiting if one.status.state == "Pending"]
        held = sum(one.gpus for one in team if one.pods or one.status.offered_at)
        # The team's own work may have taken the CPUs that go with its GPUs.
        enough = held >= reservation.gpus or any(one.work.cpu > 1 and one.pods for one in team)
        self._check(world, enough or not waiting, "A team can start its reserved GPUs", waiting)

    def settled(self, world, places):
        if any(one.is_sticking for one in world.submitted.values()):
            self.failed(world)
            self._check_against_stuck_pods(world, self._last_pass)
            return
        self._check_against_no_spare_work(self._last_pass)
        self._check_budgets(world, places)
        for key, (by, promise) in self._due.items():
            self._check(world, world.now <= by or key not in world.submitted, promise, key)
        for one in world.submitted.values():
            for pod in one.pods:
                self._bought_for.pop(pod.node, None)
        if world.now < world.outage_until:
            return
        ready = [one for one in _ready(world) if places[one.key].reason not in _REFUSALS]
        for one in ready:
            place = places[one.key]
            if place.starts_by and not place.expected:
                self._expect(one.key, place.starts_by, "An estimate is kept")
            idle = _could_start(world, one, ready, places)
            self._check(world, not idle, "No GPU stays free that somebody could use", one.key)
        told = Counter(
            (one.work.model, one.work.gpus, one.work.cpu, places[one.key].position)
            for one in world.submitted.values()
            if one.key in places and places[one.key].position
            if one in ready or one.work.kind == "meanwhile"
        )
        twice = [place for place, count in told.items() if count > 1]
        self._check(world, not twice, "No two who want the same have one place", twice)

    def _spent(self, world, budget):
        """Each account's GPU-seconds in the present period."""
        spent, since = Counter(), max(budget.created, _period_start(budget, world.now))
        for run in self._runs.values():
            if run.work.team == budget.team:
                gpus = run.models[budget.model] if budget.model else run.models.total()
                held = min(run.ended, world.now) - max(run.began, since)
                spent[run.work.user if budget.each_user else ""] += gpus * max(0, held)
        return spent

    def _check_budgets(self, world, places):
        for (key, attempt), run in self._runs.items():
            status = key in world.submitted and world.submitted[key].status
            if not (status and status.canrun and status.requeues == attempt):
                run.ended = min(run.ended, world.now)
        in_force = [one for one in world.budgets.values() if world.now < one.until]
        spent = {budget.name: self._spent(world, budget) for budget in in_force}
        gpus = sum(machine.gpus for machine in world.scenario.machines) + 4
        for budget in in_force:
            found = accounts(self._last_pass.state, budget, world.now)
            metered, own = Counter({a.user: a.used * HOUR for a in found}), spent[budget.name]
            agree = all(abs(metered[user] - own[user]) < 1 for user in {*metered, *own})
            self._check(world, agree, "A budget is charged what has run", (metered, own))
            set_at, before = self._allowed[budget.name]
            for user, used in own.items():
                earlier = before[user] if set_at >= _period_start(budget, world.now) else 0
                most = max(budget.hours * HOUR, earlier) + gpus * (NOTICE + GRACE)
                self._check(world, used <= most, "No budget is overspent", (budget.name, used))
        for one in world.submitted.values():
            if one.key in places and places[one.key].reason == "over-budget":
                budgets = [b for b in _budgets(world, one.work) if b.name in spent]
                short = any(_is_short(world, one, b, spent[b.name]) for b in budgets)
                self._check(world, short, "Only a lack of hours holds work back", one.key)

    def ended(self, world):
        left = [
            one.key
            for one in _ready(world)
            if one.status.reason not in _REFUSALS and not one.status.missed
            if not (one.work.spare and world.scenario.pool)
        ]
        self._check(world, not left, "All that can run does run in the end", left)


def _decisions(line):
    admitted = [(one.key, line.flavors[one.key].pod_sets) for one in line.admitted]
    victims = {key: preemptor.key for key, preemptor in line.victims.items()}
    return admitted, victims, line.preempting, line.allocations.new_nodes, line.spare.endings


def _outlook(line, spare):
    """Who is given room first. It may be other room, so only with nobody is the rest compared."""
    given = {one.key for one in line.admitted} | line.clearing
    others = [one.workload.key for one in line.considered if one.workload.key not in spare]
    if first := next((key for key in others if key in given), None):
        return others, first
    told = [(line.verdicts[k], line.positions.by_key.get(k), line.estimates.get(k)) for k in others]
    return others, told, line.victims.keys() - spare, line.allocations.new_nodes


def _sharing(world, one):
    """The other work that has the same volume."""
    claim = one.wrapper.workload.namespace, one.work.volume
    others = (other for other in world.submitted.values() if other is not one and other.work.volume)
    return [o for o in others if (o.wrapper.workload.namespace, o.work.volume) == claim]


def _ready(world):
    """Those that wait, and would accept an offer."""
    return [
        one
        for one in world.submitted.values()
        if one.status.state == "Pending"
        and not (one.pods or one.status.away or one.status.held_until)
        and not (one.status.controls and one.status.controls.held_since)
        and seconds(one.status.notbefore) <= world.now
        and one.status.reason != "over-budget"
    ]


def _budgets(world, work):
    mine = (one for one in world.budgets.values() if one.team == work.team)
    return list(mine) if work.gpus and not work.spare else []


def _period_start(budget, now):
    today = datetime.fromtimestamp(now, UTC)
    days = {"week": today.weekday(), "month": today.day - 1}.get(budget.every)
    return 0 if days is None else now - now % DAY - days * DAY


def _is_short(world, one, budget, spent):
    """Whether the budget may lack its hours, if all that has been given room runs to its limit."""
    left = budget.hours * HOUR - spent[one.work.user if budget.each_user else ""]
    for other in world.submitted.values():
        status, work = other.status, other.work
        if budget not in _budgets(world, work) or (budget.each_user and work.user != one.work.user):
            continue
        if status.canrun and status.terms.time_limit:
            ends = other.wrapper.workload.ends_at or world.now + status.terms.time_limit
            left -= other.gpus * (ends - world.now)
        elif status.offered_at or status.reclaiming or status.reason == "needs-scale-up":
            left -= other.gpus * (work.limit or math.inf)
    return left < one.gpus * (one.work.limit if one.work.limit and not one.work.flexible else 61)


def _limits(world, one, also=(), with_spare=True):
    """What is left of each hard limit on this work's team, once `also` has started too."""
    if not world.teams:
        return {}
    team = world.teams[one.work.team]
    holders = [o for o in world.submitted.values() if o.pods or o.status.canrun or o in also]
    holders = [other for other in holders if with_spare or not other.work.spare]
    own = [other for other in holders if other.work.team == team.name]
    left = {"root": world.scenario.root - sum(other.gpus for other in holders)}
    if team.hard:
        left[team.name] = team.gpus - sum(other.gpus for other in own)
        for model, most in team.models:
            on_it = (o for o in own if o.status.gpumodel == model or o in also)
            mine = one.status.gpumodel == model or one in also
            left[model] = most - sum(other.gpus for other in on_it) if mine else 0
    return left


def _could_start(world, one, ready, places):
    """Whether it has room and quota, and plainly would delay nobody. It may miss subtler cases."""
    work = one.work
    if not work.gpus or work.pods > 1 or one.status.offered_at or _sharing(world, one):
        return False
    delay = 2 * OFFER_HOLD if work.kind == "meanwhile" else 0
    ends = world.now + (work.limit or math.inf) + delay + 2 * MINUTE
    # Work with no time limit can be given an end, if that is a long way off.
    clear_until = (
        ends if work.limit or one.status.requeues else world.now + DAY + delay + 2 * MINUTE
    )
    if any(any(r.windows(world.now, clear_until)) for r in world.reservations):
        return False
    offered = [o for o in world.submitted.values() if o.status.offered_at and not o.status.away]
    offered += (o for o in world.submitted.values() if o.status.reclaiming)
    outlasted = [o for o in ready if o is not one and (places[o.key].starts_by or 0) < ends]
    # Spare work takes any gap, and is in nobody's way.
    rivals = offered if work.spare else [o for o in (*offered, *outlasted) if not o.work.spare]
    spare = _limits(world, one, also=[one, *rivals], with_spare=work.spare)
    # A root with a GPU for each in the cluster never stops anybody who has found room.
    if world.scenario.root >= sum(m.gpus for m in world.scenario.machines) + 4 * bool(
        world.scenario.pool
    ):
        spare.pop("root", None)
    if any(left < 0 for left in spare.values()):
        return False
    unplaced = any(not pod.node for other in world.submitted.values() for pod in other.pods)
    for name, node in world.nodes.items():
        model, free = node.labels["nvidia.com/gpu.product"], world.free(name, work.spare)
        fits = free[GPU] >= work.gpus and free["cpu"] >= work.cpu * 1000 and not node.taints
        fits = fits and not (work.kind == "batch" and model.endswith("-SHARED"))
        fits = fits and not (work.spare and name.startswith("pool"))
        fits = fits and all(budget.model != model for budget in _budgets(world, work))
        wanted = unplaced or any(other.work.model in ("", model) for other in rivals)
        if fits and work.model in ("", model) and not wanted:
            return True
    return False
