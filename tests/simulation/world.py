"""A scenario played out in virtual time.

The pass and the status transitions are the dispatcher's own, and wrappers are read as it reads
them. This file stands in for all that is around them: users, hubs, kubelets and a cloud.
"""

import asyncio
import math
from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush
from itertools import count
from random import Random

from gpu_spawner.core.fit.pod_defaults import as_created
from gpu_spawner.core.fit.room import copies
from gpu_spawner.core.messages.places import places_in
from gpu_spawner.core.model.budget import Budget, Every
from gpu_spawner.core.model.cluster import Membership, Mounts, Pod
from gpu_spawner.core.model.constraints import (
    NODE_NAME,
    NOT_READY,
    Access,
    Requirement,
    Selector,
    Taint,
    Volume,
)
from gpu_spawner.core.model.reservation import WEEK, Reservation
from gpu_spawner.core.model.resources import Resources, total
from gpu_spawner.core.model.settings import NamespaceRule, Settings
from gpu_spawner.core.model.workload import Phase
from gpu_spawner.core.quota.owner import RecentUse
from gpu_spawner.core.quota.tree import build_forest
from gpu_spawner.core.scheduling.admission.budgets import metered
from gpu_spawner.core.scheduling.endings import ItemState
from gpu_spawner.core.scheduling.reservations.limits import refusal
from gpu_spawner.core.scheduling.reservations.make_room import ReservedPools
from gpu_spawner.core.scheduling.scheduling_pass import Line
from gpu_spawner.core.scheduling.state.cluster_state import Changes, ClusterState
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.demo.stand_ins.nodes import DEVICE_CLASS, slice_manifest
from gpu_spawner.dispatch import transitions
from gpu_spawner.dispatch.assumed import Arrivals
from gpu_spawner.dispatch.reservations import stops
from gpu_spawner.dispatch.transitions import Transitions
from gpu_spawner.formats.appwrapper.pod_templates import place_gpu_pod, restrict_nodes
from gpu_spawner.formats.appwrapper.status import Controls, Status, moment
from gpu_spawner.formats.appwrapper.wrapper import (
    CONFIRMATION,
    EXTEND,
    FLEXIBLE,
    HOLD,
    REQUEUE,
    WRAPPERS,
)
from gpu_spawner.formats.files import Document, Files
from gpu_spawner.formats.k8s.dra_claims import GpuSource
from gpu_spawner.formats.k8s.pod import SPARE_ANNOTATION, read_teams
from gpu_spawner.formats.k8s.pod_spec import PodSpec
from gpu_spawner.formats.kind import convert, micro_time, seconds
from gpu_spawner.formats.snapshot import claims_of
from tests.simulation.scenario import DAY, HOUR, MINUTE, TEAMS, Work
from tests.support import manifests
from tests.support.records import node, node_of, pool, quota, with_nodes

BEGINNING = 1_799_107_200  # midnight, on Tuesday 5 January 2027 in UTC
NOTICE = 60
OFFER_HOLD = 5 * MINUTE
GRACE = 20  # that a pod takes to shut down
_BOOT = 3 * MINUTE
_RESTART = 30  # that a server takes to stop, before it asks again with its GPUs
_MOST_MISSED = 3
_VOLUMES = {
    (namespace, claim): Volume(claim, access=access)
    for namespace in ("hub", *TEAMS)
    for claim, access in (("disk", Access.ONE_NODE), ("solo", Access.ONE_POD))
}
_MOST_PASSES_AT_ONCE = 40


@dataclass
class Submitted:
    """One piece of work, and its wrapper as the API server has it."""

    work: Work
    manifest: dict
    wrapper: object = None
    pods: list = field(default_factory=list)
    done: bool = False  # its pods have succeeded
    answering: str = ""  # the offer that its submitter is about to answer

    @property
    def key(self):
        return self.wrapper.workload.key

    @property
    def status(self):
        return self.wrapper.status

    @property
    def gpus(self):
        return self.work.gpus * self.work.pods

    @property
    def is_sticking(self):
        return self.work.sticks and not self.done and any(pod.terminating for pod in self.pods)

    def annotate(self, annotations):
        merged = self.manifest["metadata"]["annotations"] | annotations
        self.manifest["metadata"]["annotations"] = {k: v for k, v in merged.items() if v != "-"}
        self.write(self.wrapper.status if self.wrapper else Status())

    def write(self, status):
        self.wrapper = WRAPPERS.from_json(self.manifest | {"status": status.to_json()})


class World:
    """`watch` is told of each thing that a check may care about."""

    def __init__(self, scenario, watch):
        self.scenario, self.watch, self.now = scenario, watch, BEGINNING
        machines = {f"n{n}": one for n, one in enumerate(scenario.machines)}
        self._dra = {name: one for name, one in machines.items() if one.dra}
        self._claims = _claims(self._dra)
        self.nodes = {n: self._claims.inventory.equip(_node(n, one)) for n, one in machines.items()}
        self.teams = {team.name: team for team in scenario.teams}
        self.submitted, self.reservations, self.outage_until = {}, [], 0
        self._pool = _pool(scenario.pool) if scenario.pool else None
        self._booting, self._idle_since = {}, {}
        self._agenda, self._serial, self._chance = [], count(), Random(0)
        self._use, self._state, self._due = RecentUse(), None, math.inf
        self._forest, self._settings = self._tree(), _settings(scenario)
        for number, window in enumerate(scenario.windows):
            self._after(window.made, self._reserve, f"r{number}", window)
        self.budgets = {}
        for number, grant in enumerate(scenario.grants):
            self._after(grant.made, self._grant, f"b{number}", grant)
        for number, work in enumerate(scenario.work):
            self._after(work.at + 1, self._submit, f"w{number}", work)
        for event in scenario.events:
            self._after(event.at + 2, getattr(self, event.what), event.target)

    def run(self):
        """Until all has ended, or three weeks have passed in which it has not."""
        while self._agenda or (self.submitted and self._due < math.inf):
            self.now = min(self._due, self._agenda[0][0] if self._agenda else math.inf)
            if self.now > BEGINNING + 3 * WEEK + len(self.scenario.work) * DAY:
                break
            while self._agenda and self._agenda[0][0] <= self.now:
                _, _, action, arguments = heappop(self._agenda)
                action(*arguments)
            assert any(self._settled() for _ in range(_MOST_PASSES_AT_ONCE)), "it never settles"
        self.watch.ended(self)

    def _after(self, delay, action, *arguments):
        heappush(self._agenda, (self.now + delay, next(self._serial), action, arguments))

    # The dispatcher

    def snapshot(self):
        pools = []
        if self._pool:
            own = [one for name, one in self.nodes.items() if name.startswith("pool")]
            sized = replace(self._pool, replicas=len(own) + len(self._booting))
            pools = [with_nodes(sized, *own, booting=self._booting)]
        return Snapshot(
            nodes=list(self.nodes.values()),
            pods=[pod for one in self.submitted.values() for pod in one.pods],
            workloads=[one.wrapper.workload for one in self.submitted.values()],
            forest=self._forest,
            settings=self._settings,
            claims=self._claims,
            volumes=_VOLUMES,
            pools=pools,
            recent_use=self._use,
            reservations=tuple(self.reservations),
            budgets=list(self.budgets.values()),
            reclaim=self.scenario.reclaim,
            scale_up=True,
            outage="nodes cannot be read" if self.now < self.outage_until else "",
        )

    def _settled(self):
        """Make one pass, and carry it out. The result is whether nothing changed."""
        snapshot, before = self.snapshot(), self._state
        whole = Line(ClusterState(snapshot), self.now).finish()
        self._state = (
            before.after(snapshot, _between(before.snapshot, snapshot)) if before else None
        )
        self._state = self._state or ClusterState(snapshot)
        self.watch.passed(Line(self._state, self.now).decide(), whole)
        self._use = whole.recent_use
        self.budgets = {n: metered(self._state, b, self.now) for n, b in self.budgets.items()}
        changed = self._step(whole) | self._bind() | self._scale(whole)
        if not changed:
            self.watch.settled(self, places_in(whole))
        return not changed

    def _step(self, line):
        wrappers, arrivals = [one.wrapper for one in self.submitted.values()], Arrivals()
        arrivals.note(one.workload for one in wrappers)
        answered = (
            asyncio.run(transitions.answer_extensions(line, wrappers))
            if any(w.open_request or (w.status.terms and w.status.terms.budget) for w in wrappers)
            else {}
        )
        to_stop = stops(line.state, self.now, NOTICE)
        steps, changed = Transitions(line, NOTICE, arrivals, {}, to_stop), False
        for one in list(self.submitted.values()):
            was = one.status
            if was.canrun:
                states = {
                    item.key: ItemState.SUCCEEDED for item in one.wrapper.workload.request.items
                }
                status = steps.admitted(
                    answered.get(one.key, one.wrapper), states if one.done else {}
                )
            else:
                status = steps.waiting(one.wrapper) if was.state == "Pending" else was
            if status != was:
                one.write(status)
                self.watch.written(self, one, was, line)
                self._follow(one, was)
                changed = True
        self._due = min(steps.due, line.due)
        return changed

    def _follow(self, one, was):
        status = one.status
        if status.canrun and not was.canrun:
            one.pods = list(_pods(one, self._settings, self._dra))
        elif was.canrun and not status.canrun:
            self._shut_down(one)
            one.write(status.but(objects=(), isdispatched=False))
        elif status.missed >= _MOST_MISSED:
            self._delete(one)
        elif status.offered_at and not status.canrun and not one.wrapper.answered:
            self._think_about(one)

    # kube-scheduler and the kubelets

    def free(self, name, with_spare=True):
        counted = (one for one in self.submitted.values() if with_spare or not one.work.spare)
        held = (pod for one in counted for pod in one.pods if pod.node == name)
        return self.nodes[name].allocatable - total(pod.requests for pod in held)

    def _bind(self):
        """A pod goes where it is steered if it can, and otherwise anywhere that it may."""
        changed = False
        for one in self.submitted.values():
            for index, pod in enumerate(one.pods):
                if pod.node:
                    continue
                able = [
                    name
                    for name, found in self.nodes.items()
                    if found.accepts(pod.placement) and copies(pod.requests, self.free(name))
                ]
                if not (able or pod.unschedulable):
                    self.watch.unschedulable(self, one)
                    stuck = {"unschedulable": "no room", "unschedulable_since": self.now}
                    one.pods[index], changed = replace(pod, **stuck), True
                elif able:
                    name = self._chance.choice([n for n in able if n in one.status.nodes] or able)
                    bound = {"node": name, "phase": "Running", "unschedulable": ""}
                    if one.work.volume:
                        bound["mounts"] = Mounts((one.work.volume,))
                        self.watch.mounted(self, one, name)
                    one.pods[index], changed = replace(pod, placement=None, **bound), True
                    if all(pod.node for pod in one.pods):
                        self._after(one.work.runs, self._succeed, one, one.status.requeues)
        return changed

    def _succeed(self, one, run):
        one.done = one.done or (one.status.canrun and one.status.requeues == run)

    def _shut_down(self, one):
        grace = 0 if one.done else GRACE
        leaving = {"terminating": True, "gone_by": self.now + grace}
        one.pods = [replace(pod, **leaving) for pod in one.pods if pod.node]
        self._after(grace + (HOUR if one.is_sticking else 0), self._collect, one)

    def _collect(self, one):
        one.pods = []
        if one.status.state != "Pending":
            self.submitted.pop(one.key, None)

    # The cloud

    def _scale(self, line):
        if not self._pool or line.state.snapshot.outage:
            return False
        buyers = [
            key
            for key in line.allocations.new_nodes
            if key in self.submitted
            and self.submitted[key].wrapper.workload.phase is Phase.PROVISIONING
        ]
        reserved = ReservedPools(line.state, self.now)
        wanted = sum((line.allocations.new_nodes[key] for key in buyers), Counter())
        for _ in range(added := (wanted | reserved.wanted).total()):
            self._booting[name := f"pool{next(self._serial)}"] = self.now
            self._after(_BOOT, self._join, name)
            self.watch.bought(name, buyers)
        busy = line.allocations.nodes_in_use() | reserved.kept
        idle = (name for name in self.nodes if name.startswith("pool") and name not in busy)
        self._idle_since = {name: self._idle_since.get(name, self.now) for name in idle}
        ends = {
            n: since + self._settings.idle_node_timeout for n, since in self._idle_since.items()
        }
        for name in (removed := [name for name, at in ends.items() if at <= self.now]):
            self.watch.given_back(self, name)
            del self.nodes[name]
        self._due = min([self._due, reserved.due, *(at for at in ends.values() if at > self.now)])
        return bool(added or removed)

    def _join(self, name):
        self.nodes[name] = node_of(self._pool, name, created=self._booting.pop(name))

    # Users and hubs

    def _submit(self, name, work):
        one = Submitted(work, _manifest(name, work, self.now, self.scenario.teams_by_namespace))
        arrived = moment(self.now + next(self._serial) * 1e-4)
        one.write(Status(state="Pending", controllerfirsttimestamp=arrived))
        self.submitted[one.key] = one
        self.watch.submitted(self, one)

    def _think_about(self, one):
        """A hub answers for a server at once. A person may take minutes, or never answer."""
        offer_id, by_hand = one.wrapper.offer_id, HOLD in one.wrapper.meta.annotations
        if one.answering == offer_id or (by_hand and not one.status.held_until):
            return
        one.answering, delay = offer_id, one.work.answers_after
        if one.work.kind == "meanwhile" and not by_hand:
            delay = 1
        if delay is not None:
            self._after(delay, self._answer, one)
        elif not by_hand:
            self._after(HOUR, self._delete, one)

    def _answer(self, one):
        if one.key not in self.submitted or one.status.canrun or not one.status.offered_at:
            return
        by_hand = HOLD in one.wrapper.meta.annotations
        if by_hand and not one.status.held_until:
            return
        one.annotate({CONFIRMATION: one.wrapper.offer_id})
        if by_hand:
            self._after(1, self._stop_server, one)

    def _stop_server(self, one):
        """Only once the dispatcher has answered by holding the offer for longer."""
        if seconds(one.status.held_until) > seconds(one.status.offered_at) + OFFER_HOLD + 1:
            self.watch.switching(self, one)
            self._after(_RESTART, self._ask_again, one)

    def _ask_again(self, one):
        one.annotate({HOLD: "-", CONFIRMATION: ""})
        one.answering = ""
        if one.status.offered_at:
            self._think_about(one)

    def _delete(self, one):
        if one.key in self.submitted:
            self.watch.disturbed(self)
            was_running = one.status.canrun
            one.write(one.status.but(state="Failed", canrun=False))
            self._shut_down(one) if was_running else self._after(GRACE, self._collect, one)

    def cancel(self, target):
        for one in self._target(target):
            self._delete(one)

    def extend(self, target):
        for one in self._target(target, running=True):
            one.annotate({EXTEND: str(self.now)})

    def _target(self, number, running=None):
        found = [
            one
            for one in self.submitted.values()
            if one.status.state
            == {True: "Running", False: "Pending", None: one.status.state}[running]
        ]
        return [found[number % len(found)]] if found else []

    # Admins and faults

    def _reserve(self, name, window):
        about = {"team": window.team, "gpus": window.gpus, "model": window.model}
        new = Reservation(
            name,
            BEGINNING + window.opens,
            window.length,
            **(about if window.node is None else {"node": f"n{window.node}"}),
            weekly=window.weekly,
            stops=window.stops,
            created=self.now,
        )
        if refusal(new, self.snapshot(), self.now):
            return
        self.reservations.append(new)
        self.watch.reserved(self, new)
        for number in range(new.gpus):
            student = Work(team=new.team, model=new.model, limit=2 * HOUR, kind="server")
            self._after(new.start - self.now, self._submit, f"student-{name}-{number}", student)
        self._after(new.start + 3 * MINUTE - self.now, self.watch.class_began, self, new)

    def _grant(self, name, grant):
        until, every = self.now + (grant.lasts or math.inf), Every(grant.every)
        self.budgets[name] = Budget(
            name, grant.team, 0, every, until, grant.each_user, grant.model, created=self.now
        )
        self._set_hours(name, grant.hours)
        for delay, hours in grant.edits:
            self._after(delay, self._set_hours, name, hours)

    def _set_hours(self, name, hours):
        self.budgets[name] = replace(self.budgets[name], hours=hours)
        self.watch.budget_changed(self, name)

    def promote(self, target):
        for one in self._target(target, running=False):
            asked = dict(one.wrapper.workload.request.demand)
            self._control(one, promoted_at=moment(self.now), promoted_for=asked)

    def hold(self, target):
        for one in self._target(target, running=False):
            given_up = {"offered_at": None, "held_until": None, "away": False, "reclaiming": False}
            one.write(one.status.but(**given_up))
            self._control(one, held_since=moment(self.now))
            self._after(HOUR, lambda one=one: self._control(one, held_since=None))

    def _control(self, one, **changes):
        one.write(one.status.but(controls=(one.status.controls or Controls()).but(**changes)))
        self.watch.disturbed(self)

    def revoke(self, target):
        """A team's quota becomes a hard 0, for three hours."""
        if team := self.teams.get(TEAMS[target % len(TEAMS)]):
            self._set_quota(replace(team, gpus=0, hard=True))
            original = next(one for one in self.scenario.teams if one.name == team.name)
            self._after(3 * HOUR, self._set_quota, original)

    def _set_quota(self, team):
        self.teams[team.name] = team
        self._forest = self._tree()
        self.watch.failed(self)

    def _tree(self):
        leaves = [
            quota(t.name, "root", gpus=t.gpus, hard=t.hard, models=dict(t.models))
            for t in self.teams.values()
        ]
        return build_forest([quota("root", gpus=self.scenario.root), *leaves] if leaves else [])

    def restart(self, _):
        self._state = None

    def outage(self, _):
        self.outage_until = self.now + 10 * MINUTE
        self.watch.failed(self)
        self._after(10 * MINUTE, self.watch.failed, self)

    def lose_node(self, target):
        """It takes no new pods for an hour."""
        name = f"n{target % len(self.scenario.machines)}"
        if NOT_READY not in (was := self.nodes[name]).taints:
            self._set_node(replace(was, taints=(*was.taints, NOT_READY)))
            self._after(HOUR, self._set_node, was)

    def _set_node(self, found):
        self.nodes[found.name] = found
        self.watch.failed(self)


def _node(name, machine):
    labels = manifests.model(machine.model) | {"kubernetes.io/hostname": name}
    if machine.oddity == "shared":
        labels |= manifests.model(f"{machine.model}-SHARED")
    if machine.oddity == "mig":
        return node(name, labels=labels, resources={"nvidia.com/mig-1g.5gb": machine.gpus})
    taints = (Taint("dedicated", "others"),) if machine.oddity == "tainted" else ()
    return node(name, gpus=0 if machine.dra else machine.gpus, labels=labels, taints=taints)


def _claims(machines):
    slices = (slice_manifest(name, one.gpus, one.model, "16Gi") for name, one in machines.items())
    return claims_of(Files(Document("", one) for one in (DEVICE_CLASS, *slices)))


def _pool(model):
    plain = pool(gpus=2, maximum=2)
    labels = {**plain.shape.labels, **manifests.model(model)}
    return replace(plain, shape=replace(plain.shape, labels=labels))


def _settings(scenario):
    return Settings(
        placement="pack" if scenario.steers else "scheduler",
        pools_complete=True,
        fair_share_half_life=DAY if scenario.fair_share else 0,
        keep_room_after=scenario.keep_room_after,
        trusted_user_namespaces=("*",),
        namespaces={team: NamespaceRule((team,)) for team in TEAMS},
    )


def _manifest(name, work, now, by_namespace):
    fields = {"cpu": work.cpu}
    if work.model:
        fields["nodeSelector"] = {"nvidia.com/gpu.product": work.model}
    if work.volume:
        fields["volumes"] = [{"name": "home", "persistentVolumeClaim": {"claimName": work.volume}}]
    one = manifests.pod(name, work.gpus, **fields)
    if work.pods > 1:
        one = manifests.job(name, work.gpus, work.pods, **fields)
    limit = {"schedulingSpec": {"dispatchDuration": {"limit": work.limit}}} if work.limit else {}
    annotations = {"gpu-spawner/user": work.user}
    annotations |= {CONFIRMATION: "", REQUEUE: "false"} if work.kind != "batch" else {}
    annotations |= {HOLD: str(OFFER_HOLD)} if work.kind == "meanwhile" else {}
    annotations |= {SPARE_ANNOTATION: "true"} if work.spare else {}
    annotations |= {FLEXIBLE: "true"} if work.flexible else {}
    manifest = manifests.wrapper(
        name, one, annotations=annotations, priority=work.priority, **limit
    )
    manifest["metadata"] |= {
        "namespace": work.team if by_namespace else "hub",
        "labels": {} if by_namespace else {"gpu-spawner/team": work.team},
        "uid": name,
        "creationTimestamp": micro_time(now),
    }
    return manifest


def _pods(one, settings, dra):
    """With the source and the affinity that the dispatcher gives them as it creates them."""
    workload, (manifest,) = one.wrapper.workload, deepcopy(one.wrapper.objects())
    spec = manifest["spec"].get("template", manifest)["spec"]
    claim = workload.request.pod_sets[0].claim
    GpuSource(claim).give(spec, settings)
    if one.work.gpus:
        place_gpu_pod(spec, one.status)
    restrict_nodes(manifest, one.status)
    asked = convert(spec, PodSpec).pod_set()
    # A claim is met only by a driver's devices, and a limit only by a device plugin's.
    source = Requirement(NODE_NAME, "NotIn", tuple(dra) if one.work.gpus else ())
    if claim:
        able = (n for n in dra if all(dra[n].model == model for _, model in claim.facts))
        source = Requirement(NODE_NAME, "In", tuple(able))
        asked = replace(asked, requests=asked.requests + Resources({manifests.GPU: claim.count}))
    selectors = (*asked.placement.selectors, Selector(((source,),)))
    placement = replace(asked.placement, selectors=selectors)
    asked = as_created(replace(asked, placement=placement), settings)
    (item,) = workload.request.items
    teams = read_teams(one.status.teams)
    member = Membership(workload.name, workload.uid, item.key, teams, workload.request.spare)
    for number in range(one.work.pods):
        name = f"{workload.name}-{number}"
        yield Pod(
            workload.namespace,
            name,
            asked.requests,
            phase="Pending",
            member=member,
            placement=asked.placement,
        )


def _between(before, after):
    def changed(old, new):
        old, new = ({one.key: one for one in records} for records in (old, new))
        return {key: new.get(key) for key in old | new if old.get(key) is not new.get(key)}

    return Changes(changed(before.pods, after.pods), changed(before.workloads, after.workloads))
