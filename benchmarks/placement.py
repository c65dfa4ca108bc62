"""What steering does to the waits of a production trace, and how true the scheduler's model is."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from random import Random

from benchmarks import trace
from benchmarks.plane import new_cluster
from gpu_spawner.core.fit.default_scoring import best_nodes, choose_node, fitting_nodes
from gpu_spawner.core.fit.room import Room, Spot
from gpu_spawner.core.model.cluster import Node
from gpu_spawner.core.model.gpus import NVIDIA, model_on
from gpu_spawner.core.model.resources import CPU, MEMORY
from gpu_spawner.core.model.settings import Settings
from gpu_spawner.core.scheduling.replay import Run, replay, report
from gpu_spawner.core.scheduling.state.snapshot import Snapshot
from gpu_spawner.formats.k8s.pod_spec import PodSpec
from gpu_spawner.formats.kind import Json, convert
from tests.support import manifests
from tests.support.cluster import Cluster
from tests.support.waiting import eventually

_SEEDS = range(10)
# Some tasks accept just one of these, so each cluster has them all.
_MODELS = ("G2", "G3", "P100", "T4", "V100M16", "V100M32")
_TARGET = 1 / 3
_COMPARED = 300
_RUNNING_AT_ONCE = 30


def draw(seed: int) -> list[Node]:
    """A node of each model, and then any others, to make 11 to 16."""
    nodes, chance = trace.nodes(), Random(seed)
    chance.shuffle(nodes)
    drawn = [next(node for node in nodes if _model(node) == model) for model in _MODELS]
    return [*drawn, *(node for node in nodes if node not in drawn)][: chance.randint(11, 16)]


def _model(node: Node) -> str:
    return model_on(node.labels, NVIDIA).name


def _mean_wait(nodes: list[Node], runs: Sequence[Run], settings: Settings) -> float:
    """At least a second, so that one cluster where nobody waits cannot decide a geometric mean."""
    snapshot = Snapshot(nodes=nodes, settings=settings)
    return max(1, report(snapshot, replay(snapshot, runs)).overall.wait_mean)


def _waits(title: str, runs: Sequence[Run]) -> None:
    print(f"\nMean wait in seconds: {title}")
    print(f"  {'seed':>4}{'nodes':>7}{'GPUs':>6}{'scheduler':>12}{'ours':>12}{'share':>8}")
    shares = []
    for seed in _SEEDS:
        nodes = draw(seed)
        theirs = _mean_wait(nodes, runs, Settings(placement="scheduler"))
        ours, gpus = _mean_wait(nodes, runs, Settings()), sum(n.allocatable[NVIDIA] for n in nodes)
        shares.append(ours / theirs)
        waits = f"{theirs:12,.0f}{ours:12,.0f}{shares[-1]:8.3f}"
        print(f"  {seed:4}{len(nodes):7}{gpus:6}{waits}", flush=True)
    for name, share, target in (
        ("geometric mean", statistics.geometric_mean(shares), _TARGET),
        ("worst", max(shares), 1),
    ):
        verdict = "MISSED" if share > target else "met"
        print(f"  {name:41}{share:8.3f}  at most {target:.2f}: {verdict}")


def _pod(run: Run) -> Json:
    pod = manifests.pod(run.name, run.gpus, cpu=f"{run.cpu}m", memory=str(run.memory))
    pod["spec"]["terminationGracePeriodSeconds"] = 0
    if run.models:
        models = {"key": "nvidia.com/gpu.product", "operator": "In", "values": list(run.models)}
        terms = {"nodeSelectorTerms": [{"matchExpressions": [models]}]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": terms}
        pod["spec"]["affinity"] = {"nodeAffinity": required}
    return pod


def _bound(cluster: Cluster, pod: Json) -> str:
    name = cluster.create(pod)["metadata"]["name"]
    return eventually(lambda: cluster.get("Pod", name)["spec"].get("nodeName"))


def _choices(cluster: Cluster, nodes: list[Node], runs: Sequence[Run]):
    """For each task that has a choice: the real node, the model's, and those that tie with that.

    The model is always shown the pods where the real scheduler put them.
    """
    for node in nodes:
        amounts = node.allocatable
        cluster.add_node(
            node.name, f"{amounts[CPU]}m", str(amounts[MEMORY]), amounts[NVIDIA], node.labels
        )
    # The scheduler learns of nodes in order, so once it has used this one it knows the rest.
    cluster.add_node("last")
    _bound(cluster, manifests.pod("last", nodeSelector={"kubernetes.io/hostname": "last"}))
    room, chance, running = Room(nodes), Random(0), {}
    for run in runs:
        if len(running) == _RUNNING_AT_ONCE:
            cluster.delete("Pod", leaving := chance.choice(list(running)))
            room.give_back([running.pop(leaving)])
        pod = _pod(run)
        asked = convert(pod["spec"], PodSpec).pod_set()
        if fitting := fitting_nodes(room, asked):
            real = _bound(cluster, pod)
            if len(fitting) > 1:
                yield real, choose_node(room, asked, chance), best_nodes(room, asked, fitting)
            running[run.name] = Spot(real, asked.requests)
            room.take([running[run.name]])


def _agreement(runs: Sequence[Run]) -> None:
    with new_cluster() as cluster:
        choices = list(islice(_choices(cluster, draw(0), runs), _COMPARED))
    tied = [(real, best) for real, _, best in choices if len(best) > 1]
    clear = [(real, best) for real, _, best in choices if len(best) == 1]
    print(f"\nThe model beside kube-scheduler, on {len(choices)} tasks that fit several nodes")
    print(f"  the same node, ties drawn by lot: {sum(real == ours for real, ours, _ in choices)}")
    for title, cases in (("one node scores highest", clear), ("several tie", tied)):
        agreed = sum(real in best for real, best in cases)
        print(f"  {title}: {len(cases)}, and the real choice has that score in {agreed}")


def main() -> None:
    runs = trace.runs()
    print(f"\n{len(runs):,} tasks from {trace.CREDIT}")
    _waits("the tasks as traced", runs)
    _waits("every task takes any model", [replace(run, models=()) for run in runs])
    _agreement(runs)


if __name__ == "__main__":
    main()
