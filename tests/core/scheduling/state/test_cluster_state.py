"""A state that is kept up to date from events, and a pass that stops early, against a whole pass
from nothing."""

import random
from dataclasses import replace

import pytest

from gpu_spawner.core.fit.dra_inventory import Inventory
from gpu_spawner.core.messages.places import places_in
from gpu_spawner.core.model.cluster import Membership, Node, Pod
from gpu_spawner.core.model.constraints import CORDON, Placement
from gpu_spawner.core.model.dra import Claim, ClaimUse, DeviceRequest
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.model.workload import Phase, Workload
from gpu_spawner.core.quota.ledger import NamespaceQuota
from gpu_spawner.core.scheduling.scheduling_pass import Line, whole_pass
from gpu_spawner.core.scheduling.state.cluster_state import Changes, ClusterState
from gpu_spawner.core.scheduling.state.dra import ResourceClaims
from gpu_spawner.demo.stand_ins.nodes import DEVICE_CLASS, DRIVER, slice_manifest
from gpu_spawner.formats.k8s.dra_devices import DEVICE_CLASSES, RESOURCE_SLICES
from tests.support.manifests import GPU, model
from tests.support.records import (
    NAMESPACE,
    changed,
    node,
    pod,
    pod_set,
    pool,
    quota,
    snapshot,
    workload,
)

NOW = 10_000


class World:
    """A small cluster in which one object at a time changes at random, sensibly or not."""

    def __init__(self, seed):
        self.chance = random.Random(seed)
        self.records = {}
        self.fields = {"reclaim": seed % 3 == 0}
        if seed % 5 == 0:
            self.fields |= {"pools": [pool(gpus=4, maximum=2)], "scale_up": True}
        if seed % 4 == 1:
            self.fields["autoscaler"] = True
        for change in [self.node] * 4 + [self.tree] + [self.workload] * 8:
            change()

    def pick(self, *choices):
        return self.chance.choice(choices)

    def put(self, record):
        self.records[type(record), record.name] = record

    def all(self, kind):
        return [record for (found, _), record in self.records.items() if found is kind]

    def node(self):
        taints = self.pick((), (), (), (CORDON,))
        self.put(
            node(
                self.pick(*"mnop"),
                gpus=self.pick(1, 2, 4, 4),
                taints=taints,
                labels=model(self.pick(*"XY")),
            )
        )

    def tree(self):
        self.put(quota("root", gpus=self.pick(4, 8, 16)))
        for team in "ab":
            models, hard = self.pick({}, {}, {"X": 0}, {"X": 2, "Y": 4}), self.pick(0, 0, 1)
            self.put(quota(team, "root", gpus=self.pick(1, 3, 6), models=models, hard=hard))

    def rules(self):
        self.fields["settings"] = Settings(keep_room_after=self.pick(0, 5000, 99_999))
        cap = Resources({f"requests.{GPU}": self.pick(3, 6)})
        self.fields["namespace_quotas"] = self.pick(
            [], [], [NamespaceQuota(NAMESPACE, "cap", cap, Resources())]
        )

    def workload(self):
        pod_sets = [
            pod_set(
                gpus=self.pick(1, 1, 2, 4), count=self.pick(1, 1, 1, 2), priority=self.pick(0, 5)
            )
            for _ in range(self.pick(1, 1, 1, 1, 2))
        ]
        self.put(
            workload(
                *pod_sets,
                name=f"w{self.chance.randrange(16)}",
                uid=self.pick("first", "second"),
                team=self.pick("a", "b"),
                priority=self.pick(0, 0, 0, 1),
                created=self.chance.randrange(NOW),
                time_limit=self.pick(None, 600, 7200, 7200, 7200),
                max_size_node=self.pick("", "p", "p"),
                phase=Phase.AWAY if self.chance.random() < 0.05 else Phase.WAITING,
            )
        )

    def unmanaged_pod(self):
        seeking = {"on": "", "phase": "Pending", "placement": Placement()}
        fields = {"on": self.pick(*"mnop")} | self.pick({}, {}, {"resident": True}, seeking)
        name, priority = f"p{self.chance.randrange(4)}", self.pick(-1, 0, 9)
        self.put(pod(name=name, gpus=self.pick(0, 1), cpu=1, priority=priority, **fields))

    def bind(self):
        """One pod of admitted work gets a node."""
        for work in self.all(Workload):
            member = Membership(work.name, work.uid, teams=work.admission.teams)
            if work.phase.admitted and (Pod, work.name) not in self.records:
                requests = work.request.pod_sets[0].requests
                return self.put(
                    Pod(NAMESPACE, work.name, requests, self.pick(*"mnop"), member=member)
                )
        return None

    def end(self):
        if found := self.all(Workload) + self.all(Pod):
            one = self.pick(*found)
            self.put(replace(one, phase=Phase.ENDED if isinstance(one, Workload) else "Succeeded"))

    def delete(self):
        if found := self.all(Workload) + self.all(Pod) + self.all(Node)[:1]:
            one = self.pick(*found)
            del self.records[type(one), one.name]

    def carry_out(self, line):
        """Some of what a pass decided. The rest has not been written yet."""
        for work in line.admitted[: self.pick(0, 1, 9)]:
            teams = line.state.owner_of(work).leaves
            work = line.flavors[work.key].applied_to(work, line.state.snapshot)
            phase = Phase.UNSCHEDULED if line.verdicts[work.key].obstacle else Phase.STARTING
            self.put(changed(work, phase=phase, admitted_at=NOW - self.pick(1, 500), teams=teams))

    def change(self):
        often = [self.workload, self.bind, self.delete] * 4
        self.pick(*often, self.end, self.unmanaged_pod, self.node, self.tree, self.rules)()

    def snapshot(self):
        return snapshot(*self.records.values(), **self.fields)


class WorldWithClaims(World):
    """Its claims, templates and slices change by themselves, with no event for any pod."""

    def __init__(self, seed):
        self.claims, self.templates = {}, {}
        super().__init__(seed)
        self.put(node("d"))
        self.slices()

    def slices(self):
        found = RESOURCE_SLICES.from_json(slice_manifest("d", self.pick(0, 2, 4, 4)))
        self.inventory = Inventory([DEVICE_CLASSES.from_json(DEVICE_CLASS)], [found])

    def claim(self):
        name, count = self.pick(*"xy"), self.pick(1, 2)
        devices = tuple((DRIVER, "d", f"gpu-{n}") for n in range(self.pick(0, count)))
        claim = Claim(NAMESPACE, name, ((DeviceRequest(DRIVER, count),),), devices)
        known = self.pick(self.claims, self.templates)
        known[NAMESPACE, name] = claim
        if self.chance.random() < 0.2:
            del known[NAMESPACE, name]

    def workload_with_claim(self):
        name, one = f"c{self.chance.randrange(5)}", self.pick(*"xy")
        uses = (self.pick(ClaimUse(one), ClaimUse(template=one)),)
        work = workload(pod_set(device_claims=uses), name=name, team="a", uid="first")
        member = self.pick(None, Membership(name))
        self.put(self.pick(work, work, pod("d", name=name, member=member, device_claims=uses)))

    def change(self):
        self.pick(*[super().change, self.claim, self.workload_with_claim] * 3, self.slices)()

    def snapshot(self):
        plain = super().snapshot()
        self.before, self.plain = getattr(self, "plain", plain), plain
        claims = ResourceClaims(self.inventory, dict(self.claims), dict(self.templates))
        equipped = replace(plain, nodes=list(map(self.inventory.equip, plain.nodes)))
        return equipped.with_claims(claims)


def between(before, after):
    def differing(old, new):
        old, new = ({one.key: one for one in records} for records in (old, new))
        return {key: new.get(key) for key in old | new if old.get(key) != new.get(key)}

    return Changes(differing(before.pods, after.pods), differing(before.workloads, after.workloads))


def decisions(line):
    return line.admitted, line.victims, line.preempting, line.allocations.new_nodes


@pytest.mark.parametrize("seed", range(30))
def test_a_pass_on_a_kept_state_equals_a_pass_from_nothing(seed):
    world = World(seed)
    state = ClusterState(world.snapshot())
    for _ in range(50):
        world.change()
        now = world.snapshot()
        state = state.after(now, between(state.snapshot, now))

        quick, whole = Line(state, NOW).decide(), whole_pass(now, NOW)

        assert decisions(quick) == decisions(whole)
        assert list(places_in(Line(state, NOW).finish()).items()) == list(places_in(whole).items())
        world.carry_out(whole)


@pytest.mark.parametrize("seed", range(10))
def test_the_same_holds_as_claims_and_slices_change(seed):
    world = WorldWithClaims(seed)
    state = ClusterState(world.snapshot())
    for _ in range(50):
        world.change()
        now = world.snapshot()
        state = state.after(now, between(world.before, world.plain))

        quick, whole = Line(state, NOW).finish(), whole_pass(now, NOW)

        assert state.allocations == whole.state.allocations
        assert list(places_in(quick).items()) == list(places_in(whole).items())
        world.carry_out(whole)


def test_a_state_is_not_changed_by_its_successor_or_by_a_pass():
    holder = workload(gpus=1, name="holder", team="a", phase=Phase.RUNNING)
    rest = [node("n", gpus=1), quota("a", gpus=1), workload(gpus=1, team="a")]
    before, after = (
        snapshot(*rest, holder, pod("n", gpus=1, member=Membership("holder"))),
        snapshot(*rest),
    )
    state = ClusterState(before)

    assert Line(state.after(after, between(before, after)), NOW).decide().admitted
    assert places_in(Line(state, NOW).finish()) == places_in(whole_pass(before, NOW))


def test_blocked_work_is_left_alone():
    line = [workload(gpus=1, created=at) for at in range(1000)]
    decided = Line(ClusterState(snapshot(node(gpus=2), *line)), NOW).decide()

    assert [one.workload for one in decided.considered] == decided.admitted == line[:2]


@pytest.mark.parametrize(
    ("fields", "change", "counts_as_before"),
    [
        ({"on": "n", "phase": "Pending"}, {"phase": "Running"}, True),
        ({"on": "n"}, {"terminating": True, "gone_by": 5}, True),
        ({"on": "n"}, {"phase": "Succeeded"}, False),
        ({"on": "n"}, {"requests": Resources({GPU: 2})}, False),
        ({"on": ""}, {"node": "n"}, False),
        ({"on": ""}, {"terminating": True}, False),
        ({"on": "n", "member": Membership("ours")}, {"terminating": True}, False),
    ],
)
def test_which_changes_to_a_pod_no_decision_reads(fields, change, counts_as_before):
    before = pod(gpus=1, **fields)
    assert before.counts_as(replace(before, **change)) is counts_as_before
