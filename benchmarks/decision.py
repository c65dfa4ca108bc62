"""How one pass down the line grows with the cluster and the line."""

import random
import time
import tracemalloc

from benchmarks.samples import Samples
from gpu_spawner.core.fit.devices import NVIDIA
from gpu_spawner.core.model.cluster import Membership, Node, Pod
from gpu_spawner.core.model.resources import Resources
from gpu_spawner.core.model.workload import Phase, PodSet, Workload
from gpu_spawner.core.quota.forest import build_forest
from gpu_spawner.core.quota.teams import TEAM_LABEL
from gpu_spawner.core.quota.tree import QuotaNode
from gpu_spawner.core.scheduling.line import walk
from gpu_spawner.core.scheduling.snapshot import Snapshot

_NOW = 100_000
_RUNS = 9
_TEAMS = 10


def _requests(gpus: int, cores: int) -> Resources:
    return Resources(
        {NVIDIA: gpus, "cpu": cores * 1000, "memory": cores << 32, "pods": 1}
    ).positive()


def _snapshot(node_count: int) -> Snapshot:
    """Nearly every GPU is held, and half of those who wait have waited long enough to keep room."""
    chance = random.Random(0)

    def workload(name: str, requests: Resources, **fields: object) -> Workload:
        labels = {TEAM_LABEL: f"team-{chance.randrange(_TEAMS)}"}
        return Workload(
            "hub", name, (PodSet(requests),), requests, name, labels, time_limit=28800, **fields
        )

    size = Resources({NVIDIA: 4, "cpu": 64_000, "memory": 256 << 30, "pods": 110})
    nodes = [Node(f"node-{index}", size) for index in range(node_count)]
    pods, workloads = [], []
    for node in nodes:
        pods += (Pod("other", f"{node.name}-{n}", _requests(0, 1), node.name) for n in range(8))
        for half in range(1 if chance.random() < 0.05 else 2):
            name, held = f"{node.name}-holder-{half}", _requests(2, 8)
            since = _NOW - chance.randrange(28000)
            workloads.append(workload(name, held, phase=Phase.ADMITTED, admitted_at=since))
            pods.append(Pod("hub", name, held, node.name, member=Membership(name)))
    for index in range(2 * node_count):
        asked = _requests(chance.choice((1, 1, 2, 4)), chance.choice((2, 4, 8)))
        workloads.append(workload(f"waiting-{index}", asked, created=_NOW - chance.randrange(3600)))
    quota = [QuotaNode("root", Resources({NVIDIA: 8 * node_count}), tree="teams")]
    share = Resources({NVIDIA: 4 * node_count // _TEAMS})
    quota += (QuotaNode(f"team-{n}", share, "root", tree="teams") for n in range(_TEAMS))
    return Snapshot(nodes, pods, workloads, build_forest(quota))


def _pass(node_count: int) -> tuple[float, float]:
    snapshot = _snapshot(node_count)
    start = time.process_time()
    line = walk(snapshot, _NOW)
    elapsed = time.process_time() - start
    assert line.admitted
    assert line.held_up
    snapshot = _snapshot(node_count)
    tracemalloc.start()
    walk(snapshot, _NOW)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return elapsed * 1000, peak / 1e6


def main() -> None:
    samples = Samples("A decision pass")
    for _ in range(_RUNS):
        costs = zip(("CPU ms", "MB"), (15, 10), _pass(100), _pass(1000), strict=True)
        for unit, target, small, large in costs:
            samples.add(f"100 nodes and 200 waiting ({unit})", small)
            samples.add(f"1,000 nodes and 2,000 waiting ({unit})", large)
            samples.add(f"the larger as a multiple ({unit})", large / small, at_most=target)
    samples.show()


if __name__ == "__main__":
    main()
