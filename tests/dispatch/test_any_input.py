"""Whatever the CRDs let people write, the pass and the statuses that follow never raise."""

import random
from dataclasses import replace

import pytest

from gpu_spawner.core.messages.places import places_in
from gpu_spawner.core.scheduling.scheduling_pass import Line
from gpu_spawner.core.scheduling.state.cluster_state import ClusterState
from gpu_spawner.dispatch.assumed import Arrivals
from gpu_spawner.dispatch.transitions import Transitions
from gpu_spawner.formats import dispatcher_state as published
from gpu_spawner.formats.appwrapper.quota_subtree import QUOTA_SUBTREES
from gpu_spawner.formats.appwrapper.wrapper import WRAPPERS
from gpu_spawner.formats.files import Files
from gpu_spawner.formats.k8s.node import NODES
from gpu_spawner.formats.settings import KEYS, SETTINGS
from gpu_spawner.formats.snapshot import build_snapshot
from gpu_spawner.hub.clock import time_of_day
from tests.support.manifests import GPU, deployment, job, pod, settings, subtree, wrapper

NOW = 1_800_000_000
NUMBERS = [0, 0, 1, 1, 2, 3, -1, 10_000, 2**31 - 1, 10**12, 2**63 - 1]
AMOUNTS = [*NUMBERS, "0", "1", "500m", "1e9", "1Ei", "", "many", 0.5, None, [], {}]
NAMES = ["root", "a", "b", "default", ""]
VALUES = ["0", "1s", "2h", "999999999d", "true", "[]", "{}", "x", "{a: 1h}", "{'*': {teams: [b]}}"]
POOLS = (
    "[{name: p, maxNodes: 2, labels: {p: p}, resources: {cpu: 4, memory: 8Gi, nvidia.com/gpu: 1}}]"
)


class Input(random.Random):
    def pick(self, usual, unusual):
        return self.choice(unusual) if self.random() < 0.12 else usual

    def amounts(self):
        resources = self.sample(
            [GPU, GPU, "cpu", "memory", "pods", "example.com/x"], self.randrange(3)
        )
        return {name: self.pick(self.choice([0, 1, 2]), AMOUNTS) for name in resources}

    def item(self, name):
        count = self.pick(self.choice([0, 1, 2]), NUMBERS)
        made = self.choice(
            [pod(name), job(name, 0, count, self.pick(2, NUMBERS)), deployment(name, 0, count)]
        )
        spec = made["spec"].get("template", made)["spec"]
        spec["containers"][0]["resources"] = {self.choice(["limits", "requests"]): self.amounts()}
        spec |= self.pick({}, [{"containers": []}, {"priority": -5}, {"nodeName": "n0"}])
        return self.pick(made, [settings(), {}, made | {"spec": {}}])

    def wrapper(self, name):
        fields = ("timeInSeconds", "maxTimeInSeconds", "maxNumRequeuings")
        scheduling = {
            "minAvailable": self.pick(0, NUMBERS),
            "dispatchDuration": {"limit": self.pick(600, NUMBERS)},
            "requeuing": {field: self.pick(1, NUMBERS) for field in fields},
        }
        items = (self.item(f"{name}-{n}") for n in range(self.choice([1, 1, 2])))
        team, priority = self.pick(self.choice("ab"), NAMES), self.pick(0, [-(2**31), 2**31 - 1])
        made = wrapper(name, *items, team=team, priority=priority, schedulingSpec=scheduling)
        made["metadata"] |= {"uid": name, "resourceVersion": str(self.randrange(99))}
        declared = {"replicas": self.pick(1, NUMBERS), "requests": self.amounts()}
        made["spec"]["resources"]["GenericItems"][0] |= self.pick(
            {}, [{"custompodresources": [declared]}]
        )
        return made

    def trees(self):
        for tree in self.choice([[], ["teams"], ["teams"], ["teams", "funds"]]):
            for parent, names in ((None, ["root"]), ("root", "ab")):
                children = {
                    self.pick(n, NAMES): self.pick({GPU: 2}, [self.amounts()]) for n in names
                }
                hard = self.sample(NAMES, 1)
                yield subtree(f"{tree}-{parent}", children, self.pick(parent, NAMES), hard, tree)

    def nodes(self):
        for index in range(self.randrange(3)):
            labels = self.choice([{}, {}, {"karpenter.sh/nodepool": "x"}])
            room = {GPU: self.choice([0, 1, 2]), "cpu": 4, "memory": "8Gi", "pods": 9}
            yield {
                "metadata": {"name": f"n{index}", "labels": labels},
                "status": {"capacity": room},
            }

    def settings(self):
        chosen = {key: self.choice(VALUES) for key in self.sample(sorted(KEYS), self.randrange(3))}
        return settings(**chosen | self.choice([{}, {}, {"pools": POOLS}]))


class Stored(Files):
    """As a cache holds them: an object with a fault is kept, where a file's would be an error."""

    def __init__(self, objects):
        super().__init__(())
        for kind, manifests in objects.items():
            self._records[kind] = dict(enumerate(map(kind.from_json, manifests)))


@pytest.mark.parametrize("seed", range(10))
def test_no_wrapper_tree_or_setting_raises(seed):
    chance, admitted = Input(seed), 0
    for _ in range(25):
        wrappers = [chance.wrapper(f"w{n}") for n in range(8)]
        objects = {NODES: [*chance.nodes()], QUOTA_SUBTREES: [*chance.trees()]}
        objects |= {SETTINGS: [chance.settings()], WRAPPERS: wrappers}
        flags = {"reclaim": chance.random() < 0.3, "scale_up": chance.random() < 0.3}
        for now in (NOW, NOW + 1, NOW + 5000):
            source = Stored(objects)
            line = Line(ClusterState(replace(build_snapshot(source), **flags)), now).finish()
            places = places_in(line)
            assert not line.errors
            assert published.line_manifest("hub", "leader", places)
            assert all(time_of_day(one.starts_by) for one in places.values() if one.starts_by)
            admitted += len(line.admitted)

            arrivals = Arrivals()
            arrivals.note(one.workload for one in source.records(WRAPPERS))
            steps = Transitions(line, 60, arrivals, {})
            for manifest, one in zip(wrappers, source.records(WRAPPERS), strict=True):
                running = one.workload.phase.admitted
                status = steps.admitted(one, {}) if running else steps.waiting(one)
                manifest["status"] = status.to_json()
    assert admitted
